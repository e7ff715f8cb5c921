package limits

import (
	"math"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/protocol"
)

// Configs are the topic configs that decide whether a broker accepts a batch.
type Configs struct {
	// Bytes is the lower of max.message.bytes and segment.bytes.
	Bytes  int
	Source Source
	// MaxMessageBytes and SegmentBytes are those two. The second is 0 where it does not apply.
	MaxMessageBytes, SegmentBytes int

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

	// stopsAtFirstError is true before Kafka 2.4, which reports only the first invalid record.
	stopsAtFirstError bool
}

// ConfigsRequest asks for the configs of topics. A broker ignores the config names that it does not know.
func (b Broker) ConfigsRequest(topics []string) *kmsg.DescribeConfigsRequest {
	names := []string{
		"max.message.bytes", "segment.bytes", "compression.type", "message.format.version", "cleanup.policy",
		"message.timestamp.type", "message.timestamp.difference.max.ms", "message.timestamp.before.max.ms",
		"message.timestamp.after.max.ms", "max.decompressed.message.bytes",
	}
	req := &kmsg.DescribeConfigsRequest{Version: b.DescribeConfigs}
	for _, topic := range topics {
		req.Resources = append(req.Resources, kmsg.DescribeConfigsRequestResource{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: names})
	}
	return req
}

// ParseConfigs reads a topic's entries in the broker's DescribeConfigs response. It fails if they give no limit.
func (b Broker) ParseConfigs(entries []kmsg.DescribeConfigsResponseResourceConfig) (Configs, bool) {
	c := Configs{Source: SourceBroker, MaxAgeMillis: math.MaxInt64, MaxAheadMillis: math.MaxInt64, MaxRecordBytes: math.MaxInt64, stopsAtFirstError: b.before24}
	values := make(map[string]string, len(entries))
	for _, e := range entries {
		if e.Value != nil {
			values[e.Name] = *e.Value
		}
		// Version 0 has no source, only IsDefault.
		if e.Name == "max.message.bytes" && (e.Source == kmsg.ConfigSourceDynamicTopicConfig || e.Source <= 0 && !e.IsDefault) {
			c.Source = SourceTopic
		}
	}
	// first returns the first of the named configs that sets a bound.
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
		return c, false
	}
	c.Bytes, c.CreateTime = int(min(limit, math.MaxInt32-1)), values["message.timestamp.type"] == "CreateTime"
	if c.MaxMessageBytes = c.Bytes; b.redpanda { // it lists Kafka's other configs, but does not validate a batch against them as Kafka does
		return c, true
	}
	if c.SegmentBytes = int(min(first("segment.bytes"), math.MaxInt32)); c.SegmentBytes < c.Bytes {
		c.Bytes, c.Source = c.SegmentBytes, SourceSegment
	}
	c.Codec, c.Recompresses = topicCodec(values["compression.type"])
	for _, old := range []string{"0.8.", "0.9.", "0.10."} {
		c.OldFormat = c.OldFormat || strings.HasPrefix(values["message.format.version"], old)
	}
	c.Compacted = strings.Contains(values["cleanup.policy"], "compact")
	c.MaxRecordBytes = first("max.decompressed.message.bytes")
	if values["message.timestamp.type"] != "LogAppendTime" {
		// Kafka 3.6 to 3.9 fall back on the older config, which the newer two replace (KIP-937).
		c.MaxAgeMillis = first("message.timestamp.before.max.ms", "message.timestamp.difference.max.ms")
		c.MaxAheadMillis = first("message.timestamp.after.max.ms", "message.timestamp.difference.max.ms")
	}
	return c, true
}

func topicCodec(name string) (codec protocol.Codec, forced bool) {
	for codec := protocol.Gzip; codec <= protocol.Zstd; codec++ {
		if name == codec.String() {
			return codec, true
		}
	}
	return protocol.None, name == "uncompressed"
}

// StoredCodec returns the codec with which the topic stores a batch that was sent with another. Nil configs keep the
// producer's codec, as Kafka's default does.
func (c *Configs) StoredCodec(sent protocol.Codec) protocol.Codec {
	if c == nil || !c.Recompresses {
		return sent
	}
	return c.Codec
}

// KeepsTimestamps reports whether the topic is known to use CreateTime.
func (c *Configs) KeepsTimestamps() bool { return c != nil && c.CreateTime }

// Equal reports whether both are unknown, or both are known and the same.
func (c *Configs) Equal(other *Configs) bool {
	return c == other || c != nil && other != nil && *c == *other
}
