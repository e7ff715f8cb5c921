package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// The sink is a broker that stores nothing and checks nothing, so that it takes little from the proxy beside it.

const (
	produceVersion = 9
	// topicFormat gives names of one length, so that an answer is made by patching the name into it.
	topicFormat = "topic-%05d"
)

var (
	firstTopic    = fmt.Sprintf(topicFormat, 0)
	produceAnswer = kafkatest.ResponseFrame(0, &kmsg.ProduceResponse{Version: produceVersion, Topics: []kmsg.ProduceResponseTopic{{
		Topic: firstTopic, Partitions: []kmsg.ProduceResponseTopicPartition{kmsg.NewProduceResponseTopicPartition()},
	}}})
	topicAt = bytes.Index(produceAnswer, []byte(firstTopic))
	errorAt = topicAt + len(firstTopic) + 1 + 4 // after the count and the partition
)

func succeeded(answer []byte) bool { return binary.BigEndian.Uint16(answer[errorAt:]) == 0 }

func startSink() (address string, err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	own, _ := listener.Addr().(*net.TCPAddr)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serveSink(newPeer(conn), own)
		}
	}()
	return own.String(), nil
}

func serveSink(c peer, own *net.TCPAddr) {
	defer c.Close()
	produced, fetched := slices.Clone(produceAnswer), map[uint16][]byte{}
	for offset := uint64(0); ; {
		length, head, err := c.next(1024)
		if err != nil {
			return
		}
		var answer []byte
		switch version := binary.BigEndian.Uint16(head[6:]); kmsg.Key(binary.BigEndian.Uint16(head[4:])) {
		case kmsg.Produce:
			answer, offset = produced, offset+1_000_000
			binary.BigEndian.PutUint64(answer[errorAt+2:], offset)
			copy(answer[topicAt:][:len(firstTopic)], head[max(bytes.Index(head, []byte("topic-")), 0):])
		case kmsg.Fetch:
			if fetched[version] == nil {
				partition := kmsg.NewFetchResponseTopicPartition()
				partition.RecordBatches = kafkatest.Plain(kafkatest.Noise(1, 1000, 990)).Encode()
				fetched[version] = kafkatest.ResponseFrame(0, &kmsg.FetchResponse{
					Version: int16(version), Topics: []kmsg.FetchResponseTopic{{Topic: firstTopic, Partitions: []kmsg.FetchResponseTopicPartition{partition}}},
				})
			}
			answer = fetched[version]
		default:
			answer = kafkatest.ResponseFrame(0, describe(kafkatest.ParseExchange(head[4:]).Request, own))
		}
		copy(answer[4:8], head[8:])
		if _, err := c.in.Discard(length); err != nil {
			return
		}
		if _, err := c.Write(answer); err != nil {
			return
		}
	}
}

// describe answers the proxy's own questions.
func describe(request kmsg.Request, own *net.TCPAddr) kmsg.Response {
	switch req := request.(type) {
	case *kmsg.MetadataRequest:
		return &kmsg.MetadataResponse{Version: req.Version, Brokers: []kmsg.MetadataResponseBroker{{NodeID: 1, Host: own.IP.String(), Port: int32(own.Port)}}}
	case *kmsg.DescribeConfigsRequest:
		return &kmsg.DescribeConfigsResponse{Version: req.Version, Resources: []kmsg.DescribeConfigsResponseResource{{
			ResourceName: req.Resources[0].ResourceName,
			Configs:      []kmsg.DescribeConfigsResponseResourceConfig{{Name: "max.message.bytes", Value: new(fmt.Sprint(limits.Default))}},
		}}}
	}
	return &kmsg.ApiVersionsResponse{ApiKeys: []kmsg.ApiVersionsResponseApiKey{{ApiKey: kmsg.DescribeConfigs.Int16(), MaxVersion: 4}}}
}
