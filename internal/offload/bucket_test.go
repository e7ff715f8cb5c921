package offload_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/reals3"
	st "github.com/batchfit/batchfit/internal/testkit/storetest"
)

// These tests script the failures of an S3 server. The shared behaviour runs on a real one, in integration.

const bucketFlag = "s3://bucket/some/prefix"

func serveS3(t *testing.T, handle http.HandlerFunc) *httptest.Server {
	server := httptest.NewServer(handle)
	t.Cleanup(server.Close)
	reals3.Setenv(t, server.URL)
	return server
}

func s3Error(w http.ResponseWriter, status int, code string) {
	w.WriteHeader(status)
	fmt.Fprintf(w, "<Error><Code>%s</Code><Message>not for the key %s</Message></Error>", code, reals3.AccessKey)
}

func TestPutSendsTheBareValueSignedWithTheStubsDigest(t *testing.T) {
	requests := make(chan string, 10)
	var attempts atomic.Int32
	serveS3(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		requests <- fmt.Sprintf("%s %s %s %t %s", r.Method, r.URL.Path, r.Header.Get("X-Amz-Content-Sha256"), strings.Contains(r.Header.Get("Authorization"), "/us-east-1/"), body)
		if attempts.Add(1) == 1 {
			s3Error(w, http.StatusServiceUnavailable, "SlowDown")
		}
	})
	t.Setenv("AWS_REGION", "")
	t.Setenv("AWS_DEFAULT_REGION", "")
	store := st.Open(t, bucketFlag+"/")
	k.Equal(t, "requests of Open", len(requests), 0)
	s := st.StubOf(store, st.NewTopic(), []byte("value"))
	s.SHA256[0]++ // one that was computed again would differ
	k.Must(t, store.Put(t.Context(), s, []byte("value")))
	k.Equal(t, "URI", s.URI(), bucketFlag+"/"+s.Object.Path())
	for range 2 {
		k.Equal(t, "request", <-requests, fmt.Sprintf("PUT /bucket/some/prefix/%s %x true value", s.Object.Path(), s.SHA256))
	}
	k.Equal(t, "URI without a prefix", st.Open(t, "s3://bucket").URI(), "s3://bucket/")
}

func TestOnlyNoSuchKeyMakesAnObjectMissing(t *testing.T) {
	for _, c := range []struct {
		status       int
		code, remedy string
	}{
		{404, "NoSuchKey", ""}, {404, "NoSuchBucket", "create the bucket"}, {404, "", "HTTP 404"}, {403, "AccessDenied", "s3:ListBucket"},
		{403, "InvalidAccessKeyId", "check the AWS credentials"}, {301, "PermanentRedirect", "AWS_REGION"}, {500, "InternalError", "HTTP 500"},
	} {
		serveS3(t, func(w http.ResponseWriter, _ *http.Request) { s3Error(w, c.status, c.code) })
		store := st.Open(t, bucketFlag)
		s := st.StubOf(store, st.NewTopic(), []byte("value"))
		if c.remedy == "" {
			st.WantMissing(t, store, s)
			continue
		}
		for _, dst := range [][]byte{nil, make([]byte, s.Size)} {
			err := store.Get(t.Context(), s, dst)
			st.WantDoubt(t, err, "the store's bucket bucket", c.remedy)
			k.Equal(t, "the error quotes the key", strings.Contains(err.Error(), reals3.AccessKey), false)
		}
	}
}

func TestBodyThatBreaksOffIsNotAMissingObject(t *testing.T) {
	serveS3(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "5")
		fmt.Fprint(w, "val")
	})
	store := st.Open(t, bucketFlag)
	st.WantDoubt(t, store.Get(t.Context(), st.StubOf(store, st.NewTopic(), []byte("value")), make([]byte, 5)), "unexpected EOF")
}

func TestServerThatIsDownOrSilentIsUnreachable(t *testing.T) {
	released := make(chan struct{})
	server := serveS3(t, func(http.ResponseWriter, *http.Request) { <-released })
	store, value := st.Open(t, bucketFlag), st.Noise(8<<20)
	s := st.StubOf(store, st.NewTopic(), value)
	for _, err := range []error{store.Put(briefly(t), s, value), store.Get(briefly(t), s, value)} {
		k.Equal(t, "the deadline ended it", errors.Is(err, context.DeadlineExceeded), true)
	}
	close(released)
	server.Close()
	st.WantDoubt(t, store.Get(t.Context(), s, nil), "refused", "AWS_ENDPOINT_URL_S3")
}

func TestPutThatIsRejectedEarlyLetsGoOfTheValue(t *testing.T) {
	serveS3(t, func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		w.Header().Set("Content-Length", "0")
		w.WriteHeader(http.StatusForbidden)
		_ = http.NewResponseController(w).Flush()
		if body, _ := io.ReadAll(r.Body); bytes.IndexByte(body, 'x') >= 0 {
			t.Error("bytes were sent that the buffer got after Put had returned")
		}
	})
	store, value := st.Open(t, bucketFlag), make([]byte, 16<<20)
	st.WantDoubt(t, store.Put(t.Context(), st.StubOf(store, st.NewTopic(), value), value))
	copy(value, bytes.Repeat([]byte("x"), len(value)))
}

func TestMissingCredentialsAreNamed(t *testing.T) {
	serveS3(t, func(http.ResponseWriter, *http.Request) { t.Error("a request was sent") })
	for _, name := range []string{"ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "WEB_IDENTITY_TOKEN_FILE", "CONTAINER_CREDENTIALS_FULL_URI", "CONTAINER_CREDENTIALS_RELATIVE_URI"} {
		t.Setenv("AWS_"+name, "")
	}
	st.WantDoubt(t, tryPut(t.Context(), st.Open(t, bucketFlag), 1), "set AWS_ACCESS_KEY_ID")
}

// serveBucket keeps objects, and has lifecycle rules. Without s3:ListBucket, a missing key is denied.
func serveBucket(t *testing.T, rules string, mayList bool) {
	var objects sync.Map
	serveS3(t, func(w http.ResponseWriter, r *http.Request) {
		switch object, found := objects.Load(r.URL.Path); {
		case r.URL.Query().Has("lifecycle") && rules != "":
			fmt.Fprintf(w, "<LifecycleConfiguration>%s</LifecycleConfiguration>", rules)
		case r.Method == http.MethodPut:
			body, _ := io.ReadAll(r.Body)
			objects.Store(r.URL.Path, body)
		case r.Method == http.MethodDelete:
			objects.Delete(r.URL.Path)
		case found:
			_, _ = w.Write(object.([]byte))
		case mayList && len(r.URL.Path) > len("/bucket/"):
			s3Error(w, http.StatusNotFound, "NoSuchKey")
		default:
			s3Error(w, http.StatusForbidden, "AccessDenied")
		}
	})
}

func TestCheckWarnsOfTheLifecycleRulesThatReachThePrefix(t *testing.T) {
	rule := func(id, status, filter, action string) string {
		return fmt.Sprintf("<Rule><ID>%s</ID><Status>%s</Status>%s%s</Rule>", id, status, filter, action)
	}
	const expires = "<Expiration><Days>30</Days></Expiration>"
	serveBucket(t, rule("all", "Enabled", "<Filter></Filter>", expires)+
		rule("off", "Disabled", "<Filter></Filter>", expires)+
		rule("beside", "Enabled", "<Filter><Prefix>some/prefix2/</Prefix></Filter>", expires)+
		rule("old form beside", "Enabled", "<Prefix>logs/</Prefix>", expires)+
		rule("tagged", "Enabled", "<Filter><Tag><Key>a</Key><Value>b</Value></Tag></Filter>", expires)+
		rule("below", "Enabled", "<Filter><And><Prefix>some/prefix/cluster/</Prefix></And></Filter>", "<Expiration><Date>2040-01-01T00:00:00Z</Date></Expiration>")+
		rule("versions", "Enabled", "", "<NoncurrentVersionExpiration><NoncurrentDays>1</NoncurrentDays></NoncurrentVersionExpiration>")+
		rule("cheaper", "Enabled", "", "<Transition><Days>30</Days><StorageClass>STANDARD_IA</StorageClass></Transition>")+
		rule("cold", "Enabled", "<Prefix>so</Prefix>", "<Transition><Days>30</Days><StorageClass>GLACIER</StorageClass></Transition>"), true)
	wantWarnings(t, check(t, bucketFlag), `"all" for the prefix "" deletes objects after 30 days`, `"below" for the prefix "some/prefix/cluster/" deletes objects from 2040-01-01`, `"cold"`)

	serveBucket(t, "", false)
	wantWarnings(t, check(t, bucketFlag), "allow s3:ListBucket", "s3:GetLifecycleConfiguration")
}

func TestCheckSoonGivesUpOnASilentS3Server(t *testing.T) {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	k.Must(t, err)
	defer silent.Close()
	reals3.Setenv(t, "http://"+silent.Addr().String())
	began := time.Now()
	_, err = tryCheck(t, "s3://bucket")
	k.Equal(t, "error", fmt.Sprint(err), "--offload s3://bucket: writing to the store's bucket bucket: no response in time; is the server up, and AWS_ENDPOINT_URL_S3 or AWS_REGION right?")
	k.Equal(t, "it took under 20 s", time.Since(began) < 20*time.Second, true)
}
