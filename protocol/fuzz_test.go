package protocol_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// countingBudget checks that all that is taken is given back.
type countingBudget struct{ held int }

func (*countingBudget) MaxBytes() int      { return 1 << 20 }
func (r *countingBudget) Take(n int) error { r.held += n; return nil }
func (r *countingBudget) Give(n int)       { r.held -= n }

// reseal corrects the outer length and checksum, which the fuzzer would hardly ever get past.
func reseal(data []byte) []byte {
	data = slices.Clone(data)
	switch {
	case len(data) > 21 && data[16] == 2:
		return k.Seal(data)
	case len(data) > 17 && data[17]&7 != 0:
		binary.BigEndian.PutUint32(data[8:], uint32(len(data)-12))
		binary.BigEndian.PutUint32(data[12:], crc32.ChecksumIEEE(data[16:]))
	}
	return data
}

func FuzzOpenRecords(f *testing.F) {
	records := k.Noise(1, 3, 8)
	records[1].Key, records[2].Headers = []byte("key"), []kmsg.Header{{Key: "h", Value: []byte("v")}}
	for magic := range int8(3) {
		for codec := range int8(5) {
			f.Add(k.Batch{Magic: magic, Codec: codec, Xerial: magic == 1, Records: records}.Encode())
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		budget := new(countingBudget)
		defer func() { k.Equal(t, "bytes still held", budget.held, 0) }()
		opened, err := protocol.OpenRecords(reseal(data), budget)
		if err != nil {
			_, named := errors.AsType[*protocol.BatchError](err)
			k.Equal(t, "the error is a BatchError", named, true)
			return
		}
		defer opened.Close()
		// What was let in must come out as a valid batch with the same records.
		again, err := protocol.OpenRecords(opened.AppendBatch(nil, 0, opened.Count), protocol.FixedRoom(4<<20))
		k.Must(t, err)
		defer again.Close()
		k.Equal(t, "records", again.Count, opened.Count)
		k.Equal(t, "digest", again.Magic < 2 || again.Digest(0, again.Count) == opened.Digest(0, opened.Count), true)
	})
}

func FuzzRequest(f *testing.F) {
	for version := range int16(14) {
		req := k.Produce("events", k.Uncompressed(k.Noise(1, 1, 4)), k.Uncompressed(k.Noise(2, 1, 4)))
		req.Version, req.TransactionID = version, new("transaction")
		req.UnknownTags.Set(7, []byte("tag"))
		f.Add(kmsg.NewRequestFormatter(kmsg.FormatterClientID("client")).AppendRequest(nil, req, 1))
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		h, err := protocol.ParseRequestHeader(frame)
		if err != nil || h.Key != kmsg.Produce || h.Version > protocol.MaxVersion(h.Key) {
			return
		}
		var req kmsg.ProduceRequest
		counted := 0
		header, err := protocol.DecodeProduce(frame, h, &req, func(entries int) error { counted = entries; return nil })
		if err != nil {
			return
		}
		decoded := len(req.Topics)
		for _, topic := range req.Topics {
			decoded += len(topic.Partitions)
		}
		k.Equal(t, "no more entries than were counted", decoded <= counted, true)
		for _, topic := range req.Topics {
			for i, p := range topic.Partitions {
				topic.Partitions[i].Records = append([]byte{}, p.Records...) // a null batch is sent as an empty one
			}
		}
		parts, length := protocol.ProduceFrame(header, &req)
		encoded := bytes.Join(parts, nil)
		k.Equal(t, "the frame that kmsg makes", len(encoded) == length && bytes.Equal(encoded, protocol.AppendRequest(nil, header, &req)), true)
		again := k.ParseExchange(encoded[4:]).Produce()
		k.Equal(t, "the same request", again != nil && bytes.Equal(again.AppendTo(nil), req.AppendTo(nil)), true)
	})
}

func FuzzResponse(f *testing.F) {
	keys := []kmsg.Key{kmsg.ApiVersions, kmsg.Metadata, kmsg.FindCoordinator, kmsg.Produce, kmsg.Fetch, kmsg.DescribeCluster, kmsg.ShareFetch}
	for i, key := range keys {
		resp := key.Response()
		plantHosts(reflect.ValueOf(resp))
		resp.SetVersion(resp.MaxVersion())
		f.Add(uint8(i), uint8(resp.MaxVersion()), k.ResponseFrame(1, resp))
	}
	f.Fuzz(func(t *testing.T, api, version uint8, frame []byte) {
		resp := keys[int(api)%len(keys)].Response()
		resp.SetVersion(int16(version) % (resp.MaxVersion() + 1))
		if versions, err := protocol.DecodeAPIVersions(frame, resp.GetVersion()); resp.Key() == kmsg.ApiVersions.Int16() && err == nil {
			protocol.LowerVersions(versions)
			k.Equal(t, "anything left to lower", protocol.LowerVersions(versions), false)
		}
		if protocol.DecodeResponse(frame, resp) != nil {
			return
		}
		again := kmsg.ResponseForKey(resp.Key())
		again.SetVersion(resp.GetVersion())
		k.Must(t, protocol.DecodeResponse(protocol.AppendResponse(nil, 1, resp), again))
		k.Equal(t, "addresses", len(protocol.Addresses(again)), len(protocol.Addresses(resp)))
	})
}

// sliceStream is a protocol.Stream over bytes in memory.
type sliceStream struct{ kbin.Reader }

func (s *sliceStream) Pass(n int) { s.Span(n) }

func FuzzFetchStream(f *testing.F) {
	for _, hostLength := range []int{1, 5, 6, 7, 133, 134, 135, 136} {
		resp := kmsg.NewPtrFetchResponse()
		plantHosts(reflect.ValueOf(resp))
		resp.Version, resp.Brokers[0].Host = resp.MaxVersion(), strings.Repeat("h", hostLength)
		f.Add(k.ResponseFrame(1, resp))
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		frame = slices.Clone(frame)
		version := protocol.MaxVersion(kmsg.Fetch)
		before, after := &kmsg.FetchResponse{Version: version}, &kmsg.FetchResponse{Version: version}
		stream := &sliceStream{kbin.Reader{Src: frame}}
		protocol.PassFetchBody(stream)
		if protocol.DecodeResponse(frame, before) != nil || !bytes.Equal(k.ResponseFrame(1, before)[8:], frame[8:]) {
			return
		}
		k.Equal(t, "what kmsg writes is passed", stream.Ok(), true)
		k.Must(t, protocol.RewriteFetchTags(stream.Src, version, func(resp *kmsg.FetchResponse) {
			for i := range resp.Brokers {
				resp.Brokers[i].Host = "proxy"
			}
		}))
		k.Must(t, protocol.DecodeResponse(frame, after))
		k.Equal(t, "topics", len(after.Topics), len(before.Topics))
		for _, broker := range after.Brokers {
			k.Equal(t, "host", broker.Host, "proxy")
		}
	})
}
