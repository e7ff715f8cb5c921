package protocol_test

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
	"pgregory.net/rapid"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestRecordsAreReplacedAsKmsgWouldAtEveryVersion(t *testing.T) {
	other := bytes.Repeat([]byte("other"), 100)
	acquired := []protocol.Acquired{{FirstOffset: 3, LastOffset: 4, DeliveryCount: 2}}
	for _, key := range []kmsg.Key{kmsg.Fetch, kmsg.ShareFetch} {
		for version := range protocol.MaxVersion(key) + 1 {
			resp := key.Response()
			fill(reflect.ValueOf(resp))
			resp.SetVersion(version)
			frame := k.ResponseFrame(42, resp)
			for cut := range len(frame) / 2 {
				k.Equal(t, "a response that is cut off is sound", protocol.WalkHeldRecords(frame[:cut], key, version, func(*protocol.TopicRef, *protocol.HeldRecords) {}), false)
			}

			spliced, visited := protocol.Resplice(frame, key, version), 0
			k.Equal(t, "sound", protocol.WalkHeldRecords(frame, key, version, func(_ *protocol.TopicRef, p *protocol.HeldRecords) {
				if k.Equal(t, "records", len(p.Records), 2); key == kmsg.ShareFetch {
					k.Equal(t, "acquired", fmt.Sprint(p.Acquired(frame)[1].LastOffset, p.Acquired(frame)[1].DeliveryCount), "77 77")
				}
				if visited++; visited == 3 {
					spliced.Replace(p, [][]byte{other[:7], other[7:]}, acquired, 87)
				}
			}), true)
			switch resp := resp.(type) {
			case *kmsg.FetchResponse:
				p := &resp.Topics[1].Partitions[0]
				p.RecordBatches, p.ErrorCode = other, 87
			case *kmsg.ShareFetchResponse:
				p := &resp.Topics[1].Partitions[0]
				p.Records, p.AcquiredRecords, p.ErrorCode = other, acquired, 87
			}
			k.Equal(t, fmt.Sprint("the same in ", key.Name(), " v", version), bytes.Equal(slices.Concat(spliced.Parts()...), k.ResponseFrame(42, resp)), true)
		}
	}
}

func limited(t *testing.T, req kmsg.Request) (protocol.FetchTerms, []byte) {
	frame := kmsg.NewRequestFormatter(kmsg.FormatterClientID("test")).AppendRequest(nil, req, 1)
	header, err := protocol.ParseRequestHeader(frame)
	k.Must(t, err)
	for cut := len("test") + 14; cut < len(frame); cut++ { // none panics
		protocol.LimitFetch(slices.Clone(frame[:cut]), header, 50, func(string) int { return 0 })
	}
	terms, ok := protocol.LimitFetch(frame, header, 50, func(group string) int { return len(group) })
	k.Equal(t, "sound", ok, true)
	return terms, frame
}

func TestOnlyAConsumersFetchIsLimited(t *testing.T) {
	for version := range protocol.MaxVersion(kmsg.Fetch) + 1 {
		for _, replica := range []int32{-2, -1, 0, 5} {
			req := kmsg.NewPtrFetchRequest()
			fill(reflect.ValueOf(req))
			req.Version, req.ReplicaID, req.ReplicaState.ID = version, replica, replica
			terms, frame := limited(t, req)
			want := protocol.FetchTerms{FromReplica: replica >= 0, MaxWait: 77 * time.Millisecond}
			if version >= protocol.FirstWholeFetch {
				if want.MaxBytes = 77; replica < 0 {
					req.MinBytes, req.MaxBytes = 50, 50
				}
			}
			k.Equal(t, fmt.Sprint("terms at v", version), terms, want)
			k.Equal(t, "the request", bytes.Equal(frame, kmsg.NewRequestFormatter(kmsg.FormatterClientID("test")).AppendRequest(nil, req, 1)), true)
		}
	}
}

func TestAShareFetchIsLimitedInRecordsToo(t *testing.T) {
	for version := int16(1); version <= protocol.MaxVersion(kmsg.ShareFetch); version++ {
		req := kmsg.NewPtrShareFetchRequest()
		fill(reflect.ValueOf(req))
		req.Version, req.GroupID = version, new("queue")
		terms, frame := limited(t, req)
		k.Equal(t, "terms", terms, protocol.FetchTerms{MaxWait: 77 * time.Millisecond, MaxBytes: 77, ShareGroup: "queue", MaxRecords: 5})
		req.MinBytes, req.MaxBytes, req.MaxRecords, req.BatchSize = 50, 50, 5, 5
		k.Equal(t, "the request", bytes.Equal(frame, kmsg.NewRequestFormatter(kmsg.FormatterClientID("test")).AppendRequest(nil, req, 1)), true)
	}
}

func TestARecordWithOtherContentsKeepsAllElse(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		batch := k.AnyBatch().Draw(t, "batch")
		records, err := protocol.OpenRecords(batch.Encode(), protocol.FixedRoom(1<<20))
		if err != nil {
			t.Fatal(err)
		}
		defer records.Close()
		i := rapid.IntRange(0, records.Count-1).Draw(t, "record")
		fields := records.Fields(i).WithHeader("added", []byte("1"))
		if _, value, found := fields.CutHeader("added"); !found || string(value) != "1" {
			t.Fatal("the last header is not found")
		}
		fields.Value = []byte("another value")
		before, after := records.BatchAround(i, fields)

		record := batch.Records[i]
		switch batch.Magic {
		case 0:
			record.Timestamp, record.Headers = protocol.NoTimestamp, nil
		case 1:
			record.Headers = nil
		}
		record.Value, record.Headers = fields.Value, append(slices.Clip(record.Headers), kmsg.Header{Key: "added", Value: []byte("1")})
		want := k.Uncompressed([]k.Record{record})
		if batch.Producer != nil {
			want.Producer = new(*batch.Producer)
			want.Producer.Sequence = records.SequenceAt(i)
		}
		if !bytes.Equal(slices.Concat(before, fields.Value, after), want.Encode()) {
			t.Fatal("the batch is not what a producer would have sent")
		}
	})
}
