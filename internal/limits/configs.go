package limits

import (
	"math"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/protocol"
)

// Configs are the topic's settings that decide whether a broker takes a batch.
type Configs struct {
	// Bytes is the lower of max.message.bytes and segment.bytes.
	Bytes  int
	Source Source

	// Recompresses is true if the topic stores every batch with Codec, whatever the producer used.
	Recompresses bool
	Codec        protocol.Codec
	// OldFormat is true if the topic stores magic 0 or 1, and so does not merge messages into a batch.
	OldFormat bool

	Compacted bool
	// CreateTime is true if the topic is known to keep its producers' timestamps.
	CreateTime bool
	// MaxAgeMillis and MaxAheadMillis bound a record's timestamp around the broker's clock.
	MaxAgeMillis, MaxAheadMillis int64
	// MaxRecordBytes bounds each record of a compressed batch, once decompressed.
	MaxRecordBytes int64
}

// ConfigsRequest asks for the settings of topics. A broker ignores the names that it does not know.
func ConfigsRequest(version int16, topics []string) *kmsg.DescribeConfigsRequest {
	names := []string{
		"max.message.bytes", "segment.bytes", "compression.type", "message.format.version", "cleanup.policy",
		"message.timestamp.type", "message.timestamp.difference.max.ms", "message.timestamp.before.max.ms",
		"message.timestamp.after.max.ms", "max.decompressed.message.bytes",
	}
	req := &kmsg.DescribeConfigsRequest{Version: version}
	for _, topic := range topics {
		req.Resources = append(req.Resources, kmsg.DescribeConfigsRequestResource{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: names})
	}
	return req
}

// ParseConfigs reads a topic's part of a DescribeConfigs answer. It fails if that has no usable limit.
func ParseConfigs(configs []kmsg.DescribeConfigsResponseResourceConfig) (Configs, bool) {
	s := Configs{Source: SourceBroker}
	values := make(map[string]string, len(configs))
	for _, c := range configs {
		if c.Value != nil {
			values[c.Name] = *c.Value
		}
		// Version 0 has no source, only IsDefault.
		if c.Name == "max.message.bytes" && (c.Source == kmsg.ConfigSourceDynamicTopicConfig || c.Source <= 0 && !c.IsDefault) {
			s.Source = SourceTopic
		}
	}
	// first returns the first of the named numbers that sets a bound.
	first := func(names ...string) int64 {
		for _, name := range names {
			if n, err := strconv.ParseInt(values[name], 10, 64); err == nil && n >= 0 && n != math.MaxInt64 {
				return n
			}
		}
		return math.MaxInt64
	}

	limit := first("max.message.bytes")
	if limit == math.MaxInt64 {
		return s, false
	}
	if segment := first("segment.bytes"); segment < limit {
		limit, s.Source = segment, SourceSegment
	}
	s.Bytes = int(min(limit, math.MaxInt32-1))

	s.Codec, s.Recompresses = topicCodec(values["compression.type"])
	for _, old := range []string{"0.8.", "0.9.", "0.10."} {
		s.OldFormat = s.OldFormat || strings.HasPrefix(values["message.format.version"], old)
	}
	s.Compacted = strings.Contains(values["cleanup.policy"], "compact")
	s.MaxRecordBytes = first("max.decompressed.message.bytes")
	s.MaxAgeMillis, s.MaxAheadMillis = math.MaxInt64, math.MaxInt64
	s.CreateTime = values["message.timestamp.type"] == "CreateTime"
	if values["message.timestamp.type"] != "LogAppendTime" {
		// Kafka 3.6 to 3.9 fall back on the older setting, which the newer two replace (KIP-937).
		s.MaxAgeMillis = first("message.timestamp.before.max.ms", "message.timestamp.difference.max.ms")
		s.MaxAheadMillis = first("message.timestamp.after.max.ms", "message.timestamp.difference.max.ms")
	}
	return s, true
}

func topicCodec(name string) (codec protocol.Codec, forced bool) {
	for codec := protocol.Gzip; codec <= protocol.Zstd; codec++ {
		if name == codec.String() {
			return codec, true
		}
	}
	return protocol.None, name == "uncompressed"
}

// StoredCodec returns the codec with which the topic stores a batch that was sent with another.
// Nil settings are taken to keep it, as Kafka's default does.
func (s *Configs) StoredCodec(sent protocol.Codec) protocol.Codec {
	if s == nil || !s.Recompresses {
		return sent
	}
	return s.Codec
}

// DefaultOf returns the default limit of a broker, whose age shows in its versions.
func DefaultOf(broker *kmsg.ApiVersionsResponse) int {
	const initProducerIDOfKafka25 = 3
	if version, _ := protocol.NewestVersion(broker, kmsg.InitProducerID); version >= initProducerIDOfKafka25 {
		return Default
	}
	return DefaultBefore25
}
