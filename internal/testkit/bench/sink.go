package main

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"net"
	"sync"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// zstdTopic has compression.type=zstd.
const zstdTopic = "stored-as-zstd"

// sink is a broker that stores nothing and checks nothing, so that it takes little from the proxy beside it. Every topic
// exists. It counts records, so that its offsets are those of a real log.
type sink struct {
	net.Listener
	logs logs
}

type logs struct {
	mu     sync.Mutex // guards topics
	topics map[string]*topicLog
}

type topicLog struct {
	mu   sync.Mutex // guards ends
	ends []int64
}

func (l *logs) topic(name []byte) *topicLog {
	l.mu.Lock()
	defer l.mu.Unlock()
	topic := l.topics[string(name)]
	if topic == nil {
		topic = new(topicLog)
		l.topics[string(name)] = topic
	}
	return topic
}

// append returns the base offset of a batch with that many records.
func (t *topicLog) append(partition, records int32) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.ends) <= int(partition) {
		t.ends = append(t.ends, 0)
	}
	t.ends[partition] += int64(records)
	return t.ends[partition] - int64(records)
}

// startSink serves TLS if it is given settings for that.
func startSink(secure *tls.Config) (*sink, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	if secure != nil {
		listener = tls.NewListener(listener, secure)
	}
	s := &sink{Listener: listener, logs: logs{topics: map[string]*topicLog{}}}
	go func() {
		for conn, err := s.Accept(); err == nil; conn, err = s.Accept() {
			go s.serve(newPeer(conn, largeBuffer))
		}
	}()
	return s, nil
}

func (s *sink) serve(c peer) {
	defer c.Close()
	var produced []byte
	for fetched := map[string][]byte{}; ; {
		length, head, err := c.next(12)
		if err != nil {
			return
		}
		var response []byte
		switch kmsg.Key(binary.BigEndian.Uint16(head[4:])) {
		case kmsg.Produce:
			produced, err = respondToProduce(produced[:0], c.in, length, &s.logs)
			response = produced
		case kmsg.Fetch:
			var frame []byte
			if frame, err = k.ReadFrame(c.in); err != nil {
				return
			}
			correlationID := binary.BigEndian.Uint32(frame[4:])
			clear(frame[4:8])
			if fetched[string(frame)] == nil {
				req, _ := k.ParseExchange(frame).Request.(*kmsg.FetchRequest)
				fetched[string(frame)] = fetchResponse(req)
			}
			response = fetched[string(frame)]
			binary.BigEndian.PutUint32(response[4:], correlationID)
		default:
			var frame []byte
			if frame, err = k.ReadFrame(c.in); err == nil {
				e := k.ParseExchange(frame)
				response = k.ResponseFrame(e.CorrelationID, s.describe(e.Request))
			}
		}
		if err == nil {
			_, err = c.Write(response)
		}
		if err != nil {
			return
		}
	}
}

// describe responds to the proxy's own requests, those for a journal in a topic included.
func (s *sink) describe(request kmsg.Request) kmsg.Response {
	switch req := request.(type) {
	case *kmsg.MetadataRequest:
		return s.metadata(req)
	case *kmsg.DescribeConfigsRequest:
		return configs(req)
	case *kmsg.ListOffsetsRequest:
		return s.offsets(req)
	}
	return &kmsg.ApiVersionsResponse{Version: request.GetVersion(), ApiKeys: []kmsg.ApiVersionsResponseApiKey{
		{ApiKey: kmsg.Produce.Int16(), MaxVersion: produceVersion}, {ApiKey: kmsg.ListOffsets.Int16(), MaxVersion: 7},
		{ApiKey: kmsg.Metadata.Int16(), MaxVersion: 9}, {ApiKey: kmsg.ApiVersions.Int16(), MaxVersion: 3},
		{ApiKey: kmsg.InitProducerID.Int16(), MaxVersion: 4}, {ApiKey: kmsg.DescribeConfigs.Int16(), MaxVersion: 4},
	}}
}

func (s *sink) metadata(req *kmsg.MetadataRequest) kmsg.Response {
	const node = 1
	own, _ := s.Addr().(*net.TCPAddr)
	resp := &kmsg.MetadataResponse{Version: req.Version, ClusterID: new("sink"), ControllerID: node, Brokers: []kmsg.MetadataResponseBroker{{NodeID: node, Host: own.IP.String(), Port: int32(own.Port)}}}
	for _, topic := range req.Topics {
		resp.Topics = append(resp.Topics, kmsg.MetadataResponseTopic{Topic: topic.Topic, Partitions: []kmsg.MetadataResponseTopicPartition{{Leader: node}}})
	}
	return resp
}

func configs(req *kmsg.DescribeConfigsRequest) kmsg.Response {
	resp := &kmsg.DescribeConfigsResponse{Version: req.Version}
	for _, topic := range req.Resources {
		compression := "producer"
		if topic.ResourceName == zstdTopic {
			compression = "zstd"
		}
		resp.Resources = append(resp.Resources, kmsg.DescribeConfigsResponseResource{
			ResourceType: topic.ResourceType, ResourceName: topic.ResourceName, Configs: []kmsg.DescribeConfigsResponseResourceConfig{
				{Name: "max.message.bytes", Value: new(fmt.Sprint(limits.Default))}, {Name: "compression.type", Value: &compression},
				{Name: "message.timestamp.type", Value: new("CreateTime")},
			},
		})
	}
	return resp
}

// offsets gives the log end offset for the earliest too: to a journal that opens, retention has deleted all before it.
func (s *sink) offsets(req *kmsg.ListOffsetsRequest) kmsg.Response {
	resp := &kmsg.ListOffsetsResponse{Version: req.Version}
	for _, asked := range req.Topics {
		topic := kmsg.ListOffsetsResponseTopic{Topic: asked.Topic}
		for _, p := range asked.Partitions {
			end := s.logs.topic([]byte(asked.Topic)).append(p.Partition, 0)
			topic.Partitions = append(topic.Partitions, kmsg.ListOffsetsResponseTopicPartition{Partition: p.Partition, Offset: end})
		}
		resp.Topics = append(resp.Topics, topic)
	}
	return resp
}
