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
	// topicFormat gives names of one length, so that a response is made by patching the name into it.
	topicFormat = "topic-%05d"
)

var (
	firstTopic      = fmt.Sprintf(topicFormat, 0)
	produceResponse = kafkatest.ResponseFrame(0, &kmsg.ProduceResponse{Version: produceVersion, Topics: []kmsg.ProduceResponseTopic{{
		Topic: firstTopic, Partitions: []kmsg.ProduceResponseTopicPartition{kmsg.NewProduceResponseTopicPartition()},
	}}})
	topicAt = bytes.Index(produceResponse, []byte(firstTopic))
	errorAt = topicAt + len(firstTopic) + 1 + 4 // after the count and the partition
)

func succeeded(response []byte) bool { return binary.BigEndian.Uint16(response[errorAt:]) == 0 }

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
	produced, fetched := slices.Clone(produceResponse), map[uint16][]byte{}
	for offset := uint64(0); ; {
		length, head, err := c.next(1024)
		if err != nil {
			return
		}
		var response []byte
		switch version := binary.BigEndian.Uint16(head[6:]); kmsg.Key(binary.BigEndian.Uint16(head[4:])) {
		case kmsg.Produce:
			response, offset = produced, offset+1_000_000
			binary.BigEndian.PutUint64(response[errorAt+2:], offset)
			copy(response[topicAt:][:len(firstTopic)], head[max(bytes.Index(head, []byte("topic-")), 0):])
		case kmsg.Fetch:
			if fetched[version] == nil {
				partition := kmsg.NewFetchResponseTopicPartition()
				partition.RecordBatches = kafkatest.Uncompressed(kafkatest.Noise(1, 1000, 990)).Encode()
				fetched[version] = kafkatest.ResponseFrame(0, &kmsg.FetchResponse{
					Version: int16(version), Topics: []kmsg.FetchResponseTopic{{Topic: firstTopic, Partitions: []kmsg.FetchResponseTopicPartition{partition}}},
				})
			}
			response = fetched[version]
		default:
			response = kafkatest.ResponseFrame(0, describe(kafkatest.ParseExchange(head[4:]).Request, own))
		}
		copy(response[4:8], head[8:])
		if _, err := c.in.Discard(length); err != nil {
			return
		}
		if _, err := c.Write(response); err != nil {
			return
		}
	}
}

// describe responds to the proxy's own requests.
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
