package protocol_test

import (
	"fmt"
	"reflect"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func requestFrame(t testing.TB, req kmsg.Request) ([]byte, protocol.RequestHeader) {
	frame := kmsg.NewRequestFormatter(kmsg.FormatterClientID("client")).AppendRequest(nil, req, 1)
	h, err := protocol.ParseRequestHeader(frame)
	k.Must(t, err)
	return frame, h
}

func TestFetchRequestIsWalkedAsKmsgReadsItAtEveryVersion(t *testing.T) {
	for version := range protocol.MaxVersion(kmsg.Fetch) + 1 {
		req := new(kmsg.FetchRequest)
		fill(reflect.ValueOf(req))
		req.Version, req.MaxBytes, req.Topics[1].TopicID = version, 5000, [16]byte{9}
		last := &req.Topics[1].Partitions[1]
		last.Partition, last.FetchOffset, last.PartitionMaxBytes = 3, 1<<40, 600
		var seen []protocol.FetchPosition
		frame, h := requestFrame(t, req)
		maxBytes := protocol.WalkFetchRequest(frame, h, func(p *protocol.FetchPosition) { seen = append(seen, *p) })
		k.Equal(t, fmt.Sprint("partitions in v", version), len(seen), 4)
		p := seen[3]
		k.Equal(t, "position", fmt.Sprint(p.Partition, p.Offset, p.MaxBytes), fmt.Sprint(3, 1<<40, 600))
		k.Equal(t, "max bytes", maxBytes == 5000, version >= protocol.FirstWholeFetch)
		k.Equal(t, "by name", string(p.Topic.Name()) == "some text", version < 13)
		k.Equal(t, "by id", p.Topic.ID[0] == 9, version >= 13)
	}
}

func TestFetchResponseIsWalkedAsKmsgReadsItAtEveryVersion(t *testing.T) {
	for version := range protocol.MaxVersion(kmsg.Fetch) + 1 {
		resp := new(kmsg.FetchResponse)
		fill(reflect.ValueOf(resp))
		resp.Version = version
		last := &resp.Topics[1].Partitions[1]
		last.Partition, last.ErrorCode, last.HighWatermark, last.RecordBatches = 3, -1, 1<<40, []byte{7: 50, 10: 1, 16: 2, 26: 9, 29: 0}
		var seen []protocol.Fetched
		c := protocol.CursorIn(k.ResponseFrame(1, resp))
		protocol.WalkFetchResponse(&c, version, func(p *protocol.Fetched) { seen = append(seen, *p) })
		k.Equal(t, fmt.Sprint("partitions in v", version), len(seen), 4)
		p := seen[3]
		k.Equal(t, "the last", fmt.Sprint(c.Ok(), p.Partition, p.Error, p.HighWatermark, p.Bytes, p.FirstBatch), fmt.Sprint(true, 3, -1, 1<<40, 30, 12+256))
		k.Equal(t, "its first batch's offsets", fmt.Sprint(p.FirstOffsets, p.NextOffset), "10 60")
		k.Equal(t, "a batch without its length", seen[0].FirstBatch, 0)
	}
}

func TestGroupsAndTheirErrorsAreReadAsKmsgDoesAtEveryVersion(t *testing.T) {
	for _, key := range []kmsg.Key{kmsg.OffsetCommit, kmsg.TxnOffsetCommit, kmsg.JoinGroup, kmsg.SyncGroup} {
		for version := range key.Request().MaxVersion() + 1 {
			what, req, resp := fmt.Sprint(key.Name(), " v", version), key.Request(), key.Response()
			fill(reflect.ValueOf(req))
			fill(reflect.ValueOf(resp))
			req.SetVersion(version)
			resp.SetVersion(version)
			reflect.ValueOf(req).Elem().FieldByName("Group").SetString("billing")
			k.Equal(t, what, string(protocol.GroupOf(requestFrame(t, req))), "billing")
			switch resp := resp.(type) {
			case *kmsg.SyncGroupResponse:
				resp.ErrorCode = -1
				k.Equal(t, what, protocol.SyncGroupError(new(protocol.CursorIn(k.ResponseFrame(1, resp))), version), -1)
			case *kmsg.OffsetCommitResponse, *kmsg.TxnOffsetCommitResponse:
				var codes []int16
				protocol.WalkCommitResponse(new(protocol.CursorIn(k.ResponseFrame(1, resp))), key, version, func(_ *protocol.TopicRef, code int16) { codes = append(codes, code) })
				k.Equal(t, what, fmt.Sprint(codes), "[77 77 77 77]")
			}
		}
	}
}

func FuzzConsumerWalks(f *testing.F) {
	for _, req := range []kmsg.Request{&kmsg.FetchRequest{}, &kmsg.TxnOffsetCommitRequest{}} {
		fill(reflect.ValueOf(req))
		req.SetVersion(3)
		frame, _ := requestFrame(f, req)
		f.Add(frame, int16(3))
		f.Add(frame[:len(frame)/2], int16(16))
	}
	f.Fuzz(func(_ *testing.T, frame []byte, version int16) {
		if h, err := protocol.ParseRequestHeader(frame); err == nil {
			protocol.GroupOf(frame, h)
			protocol.WalkFetchRequest(frame, h, func(*protocol.FetchPosition) {})
			var exchange protocol.SASLExchange
			for _, mechanism := range []string{"PLAIN", "OAUTHBEARER", "SCRAM-SHA-256"} {
				exchange.Handshake(mechanism)
				exchange.Request(frame)
			}
		}
		protocol.WalkFetchResponse(new(protocol.CursorIn(frame)), version, func(*protocol.Fetched) {})
		protocol.WalkCommitResponse(new(protocol.CursorIn(frame)), kmsg.OffsetCommit, version, func(*protocol.TopicRef, int16) {})
	})
}
