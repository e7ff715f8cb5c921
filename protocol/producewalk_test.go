package protocol_test

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

type visitedRecords struct {
	name    protocol.ProducePartition
	records []byte
}

type visitedEntry struct {
	name  protocol.ProducePartition
	entry kmsg.ProduceResponseTopicPartition
}

func admitAll(int) error { return nil }

// produceRequests returns a frame as clients send it, and one with every field that kmsg knows.
func produceRequests(version int16) (usual, full []byte) {
	format := kmsg.NewRequestFormatter(kmsg.FormatterClientID("client"))
	req := &kmsg.ProduceRequest{Version: version, Acks: -1, TimeoutMillis: 1500, Topics: []kmsg.ProduceRequestTopic{
		{Topic: "first", TopicID: [16]byte{1}, Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: 3, Records: make([]byte, 200)}, {Partition: 1}}},
		{Topic: "empty", TopicID: [16]byte{2}},
		{Topic: "last", TopicID: [16]byte{3}, Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: 7, Records: []byte("records")}}},
	}}
	usual = format.AppendRequest(nil, req, 1)
	fill(reflect.ValueOf(req))
	req.Version = version
	return usual, format.AppendRequest(nil, req, 1)
}

// produceResponses returns a frame as brokers send it, and those with one unusual field each and with all.
func produceResponses(version int16) (usual []byte, unusual [][]byte) {
	frameWith := func(change func(*kmsg.ProduceResponse)) []byte {
		resp := &kmsg.ProduceResponse{ThrottleMillis: 250}
		for i, name := range []string{"first", "last"} {
			topic := kmsg.ProduceResponseTopic{Topic: name, TopicID: [16]byte{byte(i + 1)}}
			for n := range int64(3) {
				entry := kmsg.NewProduceResponseTopicPartition()
				entry.Partition, entry.ErrorCode, entry.BaseOffset, entry.LogAppendTime, entry.LogStartOffset = int32(5-n), int16(n-1), 1<<40+n, 1<<41+n, 1<<33+n
				topic.Partitions = append(topic.Partitions, entry)
			}
			resp.Topics = append(resp.Topics, topic)
		}
		change(resp)
		resp.Version = version
		return k.ResponseFrame(1, resp)
	}
	return frameWith(func(*kmsg.ProduceResponse) {}), [][]byte{
		frameWith(func(r *kmsg.ProduceResponse) { r.Topics[1].Partitions[2].ErrorMessage = new("") }),
		frameWith(func(r *kmsg.ProduceResponse) { fill(reflect.ValueOf(&r.Topics[1].Partitions[2].ErrorRecords)) }),
		frameWith(func(r *kmsg.ProduceResponse) { r.Topics[1].Partitions[2].CurrentLeader.LeaderID = 2 }),
		frameWith(func(r *kmsg.ProduceResponse) { r.Topics[1].UnknownTags.Set(9, nil) }),
		frameWith(func(r *kmsg.ProduceResponse) { fill(reflect.ValueOf(&r.Brokers)) }),
		frameWith(func(r *kmsg.ProduceResponse) { fill(reflect.ValueOf(r)) }),
	}
}

func checkProduceWalk(t *testing.T, frame []byte) {
	h, err := protocol.ParseRequestHeader(frame)
	if err != nil || h.Version > protocol.MaxVersion(kmsg.Produce) {
		return
	}
	var decoded, walked kmsg.ProduceRequest
	var want, got []visitedRecords
	admitted := 0
	wantHeader, wantErr := protocol.DecodeProduce(frame, h, &decoded, admitAll)
	header, err := protocol.WalkProduce(frame, h, &walked, func(entries int) error { admitted = entries; return nil },
		func(name protocol.ProducePartition, records []byte) { got = append(got, visitedRecords{name, records}) })
	if k.Equal(t, "the error", fmt.Sprint(err), fmt.Sprint(wantErr)); err != nil {
		return
	}
	for _, topic := range decoded.Topics {
		for _, p := range topic.Partitions {
			want = append(want, visitedRecords{protocol.ProducePartition{Topic: topic.Topic, TopicID: topic.TopicID, Index: p.Partition}, p.Records})
		}
	}
	decoded.Topics = nil
	if string(header) != string(wantHeader) || !reflect.DeepEqual(got, want) || !reflect.DeepEqual(walked, decoded) || admitted < len(got) {
		t.Fatalf("v%d: walked %+v with %v, and kmsg gives %+v with %v", h.Version, walked, got, decoded, want)
	}
}

func checkProduceResponseWalk(t *testing.T, frame []byte, version int16) {
	decoded, walked := kmsg.ProduceResponse{Version: version}, kmsg.ProduceResponse{Version: version}
	var want, got []visitedEntry
	wantErr := protocol.DecodeResponse(frame, &decoded)
	err := protocol.WalkProduceResponse(frame, &walked, func(name protocol.ProducePartition, entry kmsg.ProduceResponseTopicPartition) {
		got = append(got, visitedEntry{name, entry})
	})
	if k.Equal(t, "the error", fmt.Sprint(err), fmt.Sprint(wantErr)); err != nil {
		k.Equal(t, "entries visited in a malformed response", len(got), 0)
		return
	}
	for _, topic := range decoded.Topics {
		for _, entry := range topic.Partitions {
			want = append(want, visitedEntry{protocol.ProducePartition{Topic: topic.Topic, TopicID: topic.TopicID, Index: entry.Partition}, entry})
		}
	}
	if len(decoded.Brokers) == 0 {
		decoded.Topics, walked.Topics = nil, nil
	}
	if !reflect.DeepEqual(got, want) || !reflect.DeepEqual(walked, decoded) {
		t.Fatalf("v%d: walked %+v with %v, and kmsg gives %+v with %v", version, walked, got, decoded, want)
	}
}

func TestProduceIsWalkedAsKmsgDecodesItAtEveryVersionAndLength(t *testing.T) {
	for version := range protocol.MaxVersion(kmsg.Produce) + 1 {
		usual, full := produceRequests(version)
		for _, frame := range [][]byte{usual, full} {
			for length := range len(frame) + 1 {
				checkProduceWalk(t, frame[:length])
			}
		}
		usual, unusual := produceResponses(version)
		for _, frame := range append(unusual, usual) {
			for length := range len(frame) + 1 {
				checkProduceResponseWalk(t, frame[:length], version)
			}
		}
	}
}

func TestWalkingTheUsualProduceAllocatesNothing(t *testing.T) {
	for version := range protocol.MaxVersion(kmsg.Produce) + 1 {
		request, _ := produceRequests(version)
		response, _ := produceResponses(version)
		h, err := protocol.ParseRequestHeader(request)
		k.Must(t, err)
		req, resp, visited := new(kmsg.ProduceRequest), &kmsg.ProduceResponse{Version: version}, 0
		allocations := testing.AllocsPerRun(10, func() {
			visited = 0
			_, _ = protocol.WalkProduce(request, h, req, admitAll, func(protocol.ProducePartition, []byte) { visited++ })
			_ = protocol.WalkProduceResponse(response, resp, func(protocol.ProducePartition, kmsg.ProduceResponseTopicPartition) { visited++ })
		})
		k.Equal(t, fmt.Sprint("allocations at v", version), allocations, 0)
		k.Equal(t, "partitions visited", visited, 3+6)
	}
}

func FuzzWalkProduce(f *testing.F) {
	for version := range protocol.MaxVersion(kmsg.Produce) + 1 {
		usual, full := produceRequests(version)
		f.Add(usual)
		f.Add(full)
	}
	f.Fuzz(checkProduceWalk)
}

func FuzzWalkProduceResponse(f *testing.F) {
	for version := range protocol.MaxVersion(kmsg.Produce) + 1 {
		usual, unusual := produceResponses(version)
		for _, frame := range append(unusual, usual) {
			f.Add(frame, uint8(version))
		}
	}
	f.Fuzz(func(t *testing.T, frame []byte, version uint8) {
		checkProduceResponseWalk(t, frame, int16(version)%(protocol.MaxVersion(kmsg.Produce)+1))
	})
}

func TestBatchHeaderIsReadAsKmsgWould(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	valid := 0
	for range 5000 {
		data := make([]byte, 18+random.IntN(80))
		for i := range data {
			data[i] = byte(random.Uint32())
		}
		binary.BigEndian.PutUint32(data[8:], uint32(random.IntN(100)-10))
		if data[16] = 2; len(data) > 22 {
			data[22] &^= 4 // a codec that exists
		}
		var want kmsg.RecordBatch
		got, err := protocol.ParseBatch(data)
		if k.Equal(t, "it is read", err == nil, want.ReadFrom(data) == nil); err == nil {
			valid++
			k.Equal(t, "header", got, protocol.Batch{
				Magic: 2, Codec: protocol.Codec(want.Attributes & 7), Count: max(int(want.NumRecords), 0), ProducerID: want.ProducerID, ProducerEpoch: want.ProducerEpoch,
				Sequence: want.FirstSequence, Transactional: want.Attributes&0x10 != 0, CRC: uint32(want.CRC), MaxTimestamp: want.MaxTimestamp,
			})
		}
	}
	k.Equal(t, "some were whole", valid > 100, true)
}
