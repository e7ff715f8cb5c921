//go:build integration

package integration

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/reals3"
)

// startS3 starts the server that the tests with real clients share. It sets AWS's variables for the whole test binary and
// its children, since parallel tests cannot set their own.
var startS3 = sync.OnceValues(func() (*reals3.Server, error) {
	server, err := reals3.Start()
	if err != nil {
		return nil, err
	}
	atExit(server.Close)
	for _, variable := range server.Env() {
		name, value, _ := strings.Cut(variable, "=")
		if err := os.Setenv(name, value); err != nil {
			return nil, err
		}
	}
	return server, nil
})

func sharedS3(t testing.TB) *reals3.Server {
	t.Helper()
	server, err := startS3()
	k.Must(t, err)
	return server
}

// newBucket returns the --offload value of a new bucket.
func newBucket(t testing.TB) string {
	t.Helper()
	name := fmt.Sprint("bucket-", topicsMade.Add(1))
	k.Must(t, sharedS3(t).MakeBucket(t.Context(), name))
	return "s3://" + name + "/large"
}

// beforeS3 puts a relay in front of the server, and returns the variables that send a proxy through it. The relay gives each
// request to handle, which may pass it on to the server.
func beforeS3(t testing.TB, handle func(w http.ResponseWriter, r *http.Request, server http.Handler)) (env []string) {
	t.Helper()
	endpoint, err := url.Parse(sharedS3(t).Endpoint)
	k.Must(t, err)
	server := httputil.NewSingleHostReverseProxy(endpoint) // it keeps the Host header, which is signed
	transport := new(http.Transport)
	server.Transport, server.ErrorLog = transport, log.New(io.Discard, "", 0)
	relay := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handle(w, r, server) }))
	t.Cleanup(func() {
		relay.Close()
		transport.CloseIdleConnections()
	})
	return reals3.Env(relay.URL)
}

// hangUp ends a relay's handler, and closes its connection without a response.
func hangUp() { panic(http.ErrAbortHandler) }
