package limits_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

var start = time.Unix(1_700_000_000, 0)

func exactly(bytes int) limits.Size { return limits.Size{Bytes: bytes, Least: bytes, Most: bytes} }

func reported(topic *limits.Topic, at time.Time) string {
	limit := topic.Limit(at)
	return fmt.Sprint(limit.Bytes, " ", limit.Source)
}

func TestLimitComesFromTheBestSource(t *testing.T) {
	topic := limits.NewTable().Topic("events")
	topic.Unreadable(start, true, limits.DefaultBefore25)
	k.Equal(t, "at first", reported(topic, start), "1000012 assumed")
	topic.Rejected(start, exactly(50_000), nil)
	topic.Accepted(start, exactly(45_000))
	k.Equal(t, "after a rejection", reported(topic, start), "45000 learned")
	topic.Read(start, limits.Configs{Bytes: 48_000, Source: limits.SourceTopic})
	k.Equal(t, "with configs", reported(topic, start), "48000 topic")

	k.Equal(t, "under a lower limit of the operator", topic.Limit(start).Capped(30_000).Source, limits.SourceOperator)
	k.Equal(t, "under a higher one", topic.Limit(start).Capped(60_000).Source, limits.SourceTopic)
}

func TestRejectionsExpire(t *testing.T) {
	topic := limits.NewTable().Topic("events")
	topic.Rejected(start, exactly(50_000), nil)
	k.Equal(t, "too large now", topic.Limit(start).Exceeds(60_000), true)
	k.Equal(t, "too large later", topic.Limit(start.Add(2*time.Minute)).Exceeds(60_000), false)
}

func TestDeniedConfigsAreAskedForEverMoreRarely(t *testing.T) {
	topic, asked := limits.NewTable().Topic("events"), 0
	for now := start; now.Before(start.Add(time.Hour)); now = now.Add(time.Second) {
		if topic.Due(now, 0) {
			topic.Unreadable(now, true, limits.Default)
			asked++
		}
	}
	k.Equal(t, "times asked in an hour", asked, 7)
}

func TestConfigsAreReadAsBrokersGiveThem(t *testing.T) {
	parse := func(lines ...string) (limits.Configs, bool) {
		var configs []kmsg.DescribeConfigsResponseResourceConfig
		for _, line := range lines {
			name, value, _ := strings.Cut(line, "=")
			configs = append(configs, kmsg.DescribeConfigsResponseResourceConfig{Name: name, Value: &value, Source: kmsg.ConfigSourceDefaultConfig})
		}
		return limits.Broker{}.ParseConfigs(configs)
	}
	s, _ := parse("max.message.bytes=5000", "segment.bytes=9000", "compression.type=producer")
	k.Equal(t, "inherited", fmt.Sprint(s.Bytes, s.Source, s.Recompresses), fmt.Sprint(5000, limits.SourceBroker, false))
	s, _ = parse("max.message.bytes=5000", "segment.bytes=4000", "compression.type=uncompressed", "cleanup.policy=delete,compact")
	k.Equal(t, "small segments", fmt.Sprint(s.Bytes, s.Source, s.Recompresses, s.Compacted), fmt.Sprint(4000, limits.SourceSegment, true, true))
	_, ok := parse("max.message.bytes=lots")
	k.Equal(t, "usable without a limit", ok, false)
}
