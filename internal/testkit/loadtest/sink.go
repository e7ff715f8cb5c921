package loadtest

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

const (
	// Limit is every topic's.
	Limit = 1048588
	// SlowTopic gets each response after slowResponse.
	SlowTopic    = "slow"
	slowResponse = 2500 * time.Millisecond
)

// Sink is a broker that counts what it is sent, and stores next to nothing. It never responds to JoinGroup.
type Sink struct {
	// Records and Bytes are those that were accepted, and Joins the JoinGroup requests.
	Records, Bytes, Joins atomic.Int64

	// lone is the latest batch of one record. A Fetch gets it as often as its fetch offset says.
	lone atomic.Pointer[[]byte]

	t         testing.TB
	listener  net.Listener
	roundTrip time.Duration
}

// NewSink starts a Sink at the far end of a link with that round trip. It stops when the test ends.
func NewSink(t testing.TB, roundTrip time.Duration) *Sink {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	k.Must(t, err)
	s := &Sink{t: t, listener: listener, roundTrip: roundTrip}
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go s.serve(conn)
		}
	}()
	return s
}

// Addr returns its address.
func (s *Sink) Addr() string { return s.listener.Addr().String() }

type delayed struct {
	at    time.Time
	frame net.Buffers
}

func (s *Sink) serve(conn net.Conn) {
	responses := make(chan delayed, 1024)
	defer close(responses)
	go func() {
		defer conn.Close()
		for r := range responses {
			time.Sleep(time.Until(r.at))
			_, _ = r.frame.WriteTo(conn)
		}
	}()
	var frame []byte
	for in := bufio.NewReader(conn); ; {
		var prefix [4]byte
		if _, err := io.ReadFull(in, prefix[:]); err != nil {
			return
		}
		length := int(binary.BigEndian.Uint32(prefix[:]))
		frame = slices.Grow(frame[:0], length)[:length]
		if _, err := io.ReadFull(in, frame); err != nil {
			return
		}
		if response := s.respond(k.ParseExchange(frame)); response != nil {
			responses <- delayed{time.Now().Add(s.roundTrip), response}
		}
	}
}

func (s *Sink) respond(e *k.Exchange) net.Buffers {
	var resp kmsg.Response
	switch req := e.Request.(type) {
	case *kmsg.JoinGroupRequest:
		s.Joins.Add(1)
		return nil
	case *kmsg.ProduceRequest:
		if req.Topics[0].Topic == SlowTopic {
			time.Sleep(slowResponse)
		}
		resp = k.RespondToEach(req, s.accept)
	case *kmsg.FetchRequest:
		partition := kmsg.FetchResponseTopicPartition{RecordBatches: bytes.Repeat(*s.lone.Load(), int(req.Topics[0].Partitions[0].FetchOffset))}
		resp = &kmsg.FetchResponse{Version: req.Version, Topics: []kmsg.FetchResponseTopic{{Topic: req.Topics[0].Topic, Partitions: []kmsg.FetchResponseTopicPartition{partition}}}}
	case *kmsg.MetadataRequest:
		own, _ := s.listener.Addr().(*net.TCPAddr)
		resp = &kmsg.MetadataResponse{Version: req.Version, Brokers: []kmsg.MetadataResponseBroker{{NodeID: 1, Host: own.IP.String(), Port: int32(own.Port)}}}
		if req.Version == AllTopics.Version && req.Topics == nil {
			head := k.ResponseFrame(e.CorrelationID, resp)
			head = head[:len(head)-4] // without its count of no topics
			binary.BigEndian.PutUint32(head, uint32(len(head)-4+len(manyTopics())))
			return net.Buffers{head, manyTopics()}
		}
	case *kmsg.DescribeConfigsRequest:
		configs := &kmsg.DescribeConfigsResponse{Version: req.Version}
		for _, topic := range req.Resources {
			configs.Resources = append(configs.Resources, kmsg.DescribeConfigsResponseResource{
				ResourceName: topic.ResourceName, Configs: []kmsg.DescribeConfigsResponseResourceConfig{{Name: "max.message.bytes", Value: new(fmt.Sprint(Limit))}},
			})
		}
		resp = configs
	default:
		resp = &kmsg.ApiVersionsResponse{ApiKeys: []kmsg.ApiVersionsResponseApiKey{{ApiKey: kmsg.DescribeConfigs.Int16(), MaxVersion: 4}, {ApiKey: kmsg.Metadata.Int16(), MaxVersion: 4}}}
	}
	return net.Buffers{k.ResponseFrame(e.CorrelationID, resp)}
}

func (s *Sink) accept(_ kmsg.ProduceRequestTopic, p kmsg.ProduceRequestTopicPartition) k.Response {
	var batch kmsg.RecordBatch
	if batch.UnsafeReadFrom(p.Records) != nil || len(p.Records) > Limit {
		return k.Rejection(kerr.MessageTooLarge)
	}
	if batch.NumRecords == 1 {
		s.lone.Store(new(slices.Clone(p.Records)))
	}
	resp := kmsg.NewProduceResponseTopicPartition()
	resp.BaseOffset = s.Records.Add(int64(batch.NumRecords)) - int64(batch.NumRecords)
	s.Bytes.Add(int64(len(p.Records)))
	return resp
}

// FetchTimes returns a request for the latest batch of one record, so many times over.
func FetchTimes(times int) *kmsg.FetchRequest {
	req := kmsg.NewPtrFetchRequest()
	req.Version, req.Topics = 11, []kmsg.FetchRequestTopic{{Topic: "events", Partitions: []kmsg.FetchRequestTopicPartition{{FetchOffset: int64(times)}}}}
	return req
}

// AllTopics gets a response of 4.5 MB with 10000 topics.
var AllTopics = &kmsg.MetadataRequest{Version: 5}

// manyTopics returns the end of that response, from the count of its topics.
var manyTopics = sync.OnceValue(func() []byte {
	resp := kmsg.MetadataResponse{Version: AllTopics.Version}
	head := len(resp.AppendTo(nil)) - 4
	partitions := slices.Repeat([]kmsg.MetadataResponseTopicPartition{{Replicas: []int32{1, 2, 3}, ISR: []int32{1, 2, 3}}}, 9)
	for i := range 10_000 {
		resp.Topics = append(resp.Topics, kmsg.MetadataResponseTopic{Topic: new(fmt.Sprintf("topic-number-%014d", i)), Partitions: partitions})
	}
	return resp.AppendTo(nil)[head:]
})
