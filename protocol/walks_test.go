package protocol_test

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// fill gives every field of v a value, every list two elements and every struct an unknown tag, so that a walk which
// misses a field of a new kmsg goes astray.
func fill(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer:
		if v.IsNil() {
			v.Set(reflect.New(v.Type().Elem()))
		}
		fill(v.Elem())
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 2, 2))
		fill(v.Index(0))
		fill(v.Index(1))
	case reflect.String:
		v.SetString("some text")
	case reflect.Int8, reflect.Int16, reflect.Int32, reflect.Int64:
		v.SetInt(77)
	case reflect.Struct:
		if tags, ok := reflect.TypeAssert[*kmsg.Tags](v.Addr()); ok {
			tags.Set(99, []byte("unknown"))
			return
		}
		for _, value := range v.Fields() {
			fill(value)
		}
	default:
	}
}

func TestMetadataHeadIsRewrittenAsKmsgWouldAtEveryVersion(t *testing.T) {
	for version := range protocol.MaxVersion(kmsg.Metadata) + 1 {
		for _, host := range []string{"h", strings.Repeat("long", 100)} {
			resp := new(kmsg.MetadataResponse)
			fill(reflect.ValueOf(resp))
			resp.Version, resp.Brokers[1].Rack = version, nil
			frame := k.ResponseFrame(42, resp)
			length, ok := protocol.MetadataHeadLength(frame, version)
			k.Equal(t, "the head is found", ok, true)
			for cut := range length {
				_, ok = protocol.MetadataHeadLength(frame[:cut], version)
				k.Equal(t, "a head that is cut off is found", ok, false)
			}
			head, err := protocol.RewriteMetadataHead(frame[:length], version, func(head *kmsg.MetadataResponse) error {
				k.Equal(t, "it has the cluster id", head.ClusterID != nil, version >= 2)
				k.Equal(t, "topics", len(head.Topics), 0)
				head.Brokers[0].Host, head.Brokers[1].Port = host, 1
				return nil
			})
			k.Must(t, err)
			resp.Brokers[0].Host, resp.Brokers[1].Port = host, 1
			k.Equal(t, fmt.Sprint("the same at v", version), bytes.Equal(slices.Concat(head, frame[length:]), k.ResponseFrame(42, resp)), true)
		}
	}
}

func FuzzMetadataHead(f *testing.F) {
	for version := range protocol.MaxVersion(kmsg.Metadata) + 1 {
		f.Add(k.ResponseFrame(1, &kmsg.MetadataResponse{Version: version, Brokers: []kmsg.MetadataResponseBroker{{Host: "broker"}}}), version)
	}
	f.Fuzz(func(t *testing.T, frame []byte, version int16) {
		length, ok := protocol.MetadataHeadLength(frame, version)
		if !ok || version < 0 || version > protocol.MaxVersion(kmsg.Metadata) {
			return
		}
		protocol.PassMetadataTopics(&skipper{kbin.Reader{Src: frame[length:]}}, version, func([16]byte, []byte) {})
		if head, err := protocol.RewriteMetadataHead(frame[:length], version, func(*kmsg.MetadataResponse) error { return nil }); err == nil {
			again, ok := protocol.MetadataHeadLength(head, version)
			k.Equal(t, "what comes out is a whole head", ok && again == len(head), true)
		}
	})
}

type skipper struct{ kbin.Reader }

func (s *skipper) Pass(n int) { s.Span(n) }
func (s *skipper) Byte() byte { return byte(s.Int8()) }

func TestMetadataTopicsAreNamedAsKmsgWouldAtEveryVersion(t *testing.T) {
	for version := range protocol.MaxVersion(kmsg.Metadata) + 1 {
		resp := new(kmsg.MetadataResponse)
		fill(reflect.ValueOf(resp))
		failed := resp.Topics[0]
		resp.Version, resp.Topics = version, nil
		for i, name := range []string{"first", strings.Repeat("x", 250), "last"} {
			topic := failed
			topic.ErrorCode, topic.Topic, topic.TopicID = 0, &name, [16]byte{200, 15: byte(i)}
			resp.Topics = append(resp.Topics, failed, topic)
		}
		frame := k.ResponseFrame(1, resp)
		head, _ := protocol.MetadataHeadLength(frame, version)
		var named []string
		s := &skipper{kbin.Reader{Src: frame[head:]}}
		protocol.PassMetadataTopics(s, version, func(id [16]byte, name []byte) { named = append(named, fmt.Sprint(id[0], id[15], " ", string(name))) })
		if version < 10 {
			k.Equal(t, "names without topic ids", len(named), 0)
			continue
		}
		k.Equal(t, fmt.Sprint("names at v", version), strings.Join(named, ","), "200 0 first,200 2 last")
		resp.Topics = nil
		k.Equal(t, "bytes after the topics", len(s.Src), len(k.ResponseFrame(1, resp))-head-1)
	}
}

func TestShareFetchTailIsRewrittenAtTheSameLengthAtEveryVersion(t *testing.T) {
	for version := range protocol.MaxVersion(kmsg.ShareFetch) + 1 {
		for host, kept := range map[string]bool{"short": true, "same size": true, "a longer host": false} {
			resp := new(kmsg.ShareFetchResponse)
			fill(reflect.ValueOf(resp))
			resp.Version = version
			frame := k.ResponseFrame(42, resp)
			body := &skipper{kbin.Reader{Src: frame}}
			protocol.PassShareFetchBody(body, version)
			k.Equal(t, "the walk succeeds", body.Ok(), true)
			k.Must(t, protocol.RewriteShareFetchTail(body.Src, version, func(tail *kmsg.ShareFetchResponse) {
				tail.NodeEndpoints[0].Host, tail.NodeEndpoints[1].Host = host, host
			}))

			got := &kmsg.ShareFetchResponse{Version: version}
			k.Must(t, protocol.DecodeResponse(frame, got))
			if resp.NodeEndpoints[0].Host, resp.NodeEndpoints[1].Host = host, host; !kept {
				resp.NodeEndpoints = nil
			}
			resp.UnknownTags = got.UnknownTags // with the padding
			k.Equal(t, fmt.Sprint("the same at v", version, " with ", host), bytes.Equal(frame, k.ResponseFrame(42, resp)), true)
		}
	}
}
