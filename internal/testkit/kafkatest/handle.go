package kafkatest

import (
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Handle does what the broker does with the request, and sets Response.
func (e *Exchange) Handle() {
	b := e.broker
	b.mu.Lock()
	defer b.mu.Unlock()
	switch req := e.Request.(type) {
	case nil:
		if e.Hangup = e.Key != kmsg.ApiVersions; !e.Hangup { // KIP-511
			e.Response = &kmsg.ApiVersionsResponse{ErrorCode: kerr.UnsupportedVersion.Code}
		}
	case *kmsg.ApiVersionsRequest:
		resp := &kmsg.ApiVersionsResponse{Version: req.Version}
		for key := range kmsg.MaxKey + 1 {
			if api := kmsg.RequestForKey(int16(key)); api != nil {
				resp.ApiKeys = append(resp.ApiKeys, kmsg.ApiVersionsResponseApiKey{ApiKey: api.Key(), MaxVersion: api.MaxVersion()})
			}
		}
		resp.ApiKeys[kmsg.Fetch].MinVersion = b.state.OldestFetch
		e.Response = resp
	case *kmsg.MetadataRequest:
		resp := &kmsg.MetadataResponse{Version: req.Version, Brokers: slices.Clone(b.state.Nodes), ClusterID: b.state.ClusterID}
		for _, t := range req.Topics {
			topic := kmsg.MetadataResponseTopic{Topic: t.Topic, TopicID: t.TopicID}
			if name, ok := b.ids[t.TopicID]; ok {
				topic.Topic = &name
			} else if t.Topic == nil {
				topic.ErrorCode = kerr.UnknownTopicID.Code
			}
			resp.Topics = append(resp.Topics, topic)
		}
		e.Response = resp
	case *kmsg.DescribeConfigsRequest:
		e.Response = b.describeConfigs(req)
	case *kmsg.ListOffsetsRequest:
		e.Response = ListEnds(req, b.log)
	case *kmsg.ProduceRequest:
		e.Response = RespondToEach(req, func(t kmsg.ProduceRequestTopic, p kmsg.ProduceRequestTopicPartition) Response {
			if t.Topic == "" {
				if t.Topic = b.ids[t.TopicID]; t.Topic == "" {
					return Rejection(kerr.UnknownTopicID)
				}
			}
			return b.log(t.Topic, p.Partition).Append(p.Records, b.state.Limit)
		})
	default:
		e.Response = req.ResponseKind()
	}
}

func (b *Broker) describeConfigs(req *kmsg.DescribeConfigsRequest) kmsg.Response {
	resp := &kmsg.DescribeConfigsResponse{Version: req.Version}
	for _, asked := range req.Resources {
		resource := kmsg.DescribeConfigsResponseResource{ResourceType: asked.ResourceType, ResourceName: asked.ResourceName}
		add := func(name, value string) {
			resource.Configs = append(resource.Configs, kmsg.DescribeConfigsResponseResourceConfig{
				Name: name, Value: &value, Source: kmsg.ConfigSourceDynamicTopicConfig,
			})
		}
		if b.state.DenyConfigs {
			resource.ErrorCode = kerr.TopicAuthorizationFailed.Code
		} else {
			add("max.message.bytes", strconv.Itoa(b.state.Limit))
			add("message.timestamp.type", "CreateTime")
			for name, value := range b.state.Configs {
				add(name, value)
			}
		}
		resp.Resources = append(resp.Resources, resource)
	}
	return resp
}

// ListEnds responds with the log end offsets. Where there is no log, the client is not authorized.
func ListEnds(req *kmsg.ListOffsetsRequest, logOf func(topic string, index int32) *Log) *kmsg.ListOffsetsResponse {
	resp := &kmsg.ListOffsetsResponse{Version: req.Version}
	for _, t := range req.Topics {
		topic := kmsg.ListOffsetsResponseTopic{Topic: t.Topic}
		for _, p := range t.Partitions {
			end := kmsg.ListOffsetsResponseTopicPartition{Partition: p.Partition, ErrorCode: kerr.TopicAuthorizationFailed.Code, Offset: -1}
			if log := logOf(t.Topic, p.Partition); log != nil {
				end.ErrorCode, end.Offset = 0, log.End(req.IsolationLevel == 1 && req.ReplicaID == -1)
			}
			topic.Partitions = append(topic.Partitions, end)
		}
		resp.Topics = append(resp.Topics, topic)
	}
	return resp
}

// RespondToEach returns a response with an entry for each partition of a request. It lists the partitions backwards, since brokers keep no order.
func RespondToEach(req *kmsg.ProduceRequest, response func(kmsg.ProduceRequestTopic, kmsg.ProduceRequestTopicPartition) Response) *kmsg.ProduceResponse {
	resp := &kmsg.ProduceResponse{Version: req.Version}
	for _, t := range req.Topics {
		topic := kmsg.ProduceResponseTopic{Topic: t.Topic, TopicID: t.TopicID}
		for _, p := range slices.Backward(t.Partitions) {
			a := response(t, p)
			a.Partition = p.Partition
			topic.Partitions = append(topic.Partitions, a)
		}
		resp.Topics = append(resp.Topics, topic)
	}
	return resp
}
