package limits_test

import (
	"strings"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

var lz4Topic = limits.Configs{Bytes: 10_000, Source: limits.SourceTopic, Recompresses: true, Codec: protocol.LZ4}

// steady returns gzip of n KB, which takes a little over a tenth of that in any codec.
func steady(n int) k.Batch {
	records := k.Noise(1, n, 1000)
	for _, r := range records {
		clear(r.Value[100:])
	}
	return k.Batch{Magic: 2, Codec: k.Gzip, Records: records}
}

// twoLetters returns gzip of n KB, which is about three times as large in lz4.
func twoLetters(n int) k.Batch {
	records := k.Noise(1, n, 1000)
	for _, r := range records {
		for i := range r.Value {
			r.Value[i] &= 1
		}
	}
	return k.Batch{Magic: 2, Codec: k.Gzip, Records: records}
}

// watchedRoom notes whether a batch was opened.
type watchedRoom struct {
	protocol.FixedRoom
	used bool
}

func (r *watchedRoom) Take(int) error { r.used = true; return nil }

func measure(t *testing.T, limit limits.Limit, data []byte) limits.Size {
	t.Helper()
	room := &watchedRoom{FixedRoom: 1 << 30}
	_, size, err := limit.Measure(data, room)
	k.Must(t, err)
	k.Equal(t, "it is opened unless it is predicted", room.used, !size.Predicted())
	return size
}

// warmTopic has seen enough of steady(40) to predict the next 64, if it ever does.
func warmTopic(t *testing.T, configs limits.Configs) *limits.Topic {
	topic, data := limits.NewTable().Topic("events"), steady(40).Encode()
	topic.Read(start, configs)
	for range 71 {
		measure(t, topic.Limit(start), data)
	}
	return topic
}

func TestSteadyContentIsSampledEverMoreRarely(t *testing.T) {
	topic, data := limits.NewTable().Topic("events"), steady(40).Encode()
	topic.Read(start, lz4Topic)
	var pattern strings.Builder
	for range 1000 {
		pattern.WriteString(map[bool]string{true: ".", false: "M"}[measure(t, topic.Limit(start), data).Predicted()])
	}
	k.Equal(t, "at first", pattern.String()[:21], "MM.M..M....M........M")
	k.Contains(t, pattern.String(), "M"+strings.Repeat(".", 128)+"M")
	k.Equal(t, "more than 128 in a row", strings.Contains(pattern.String(), strings.Repeat(".", 129)), false)
}

func TestPredictedSizeClaimsNothingCertain(t *testing.T) {
	limit, data := warmTopic(t, lz4Topic).Limit(start), steady(50).Encode()
	size, own := measure(t, limit, data), measure(t, limit.WithoutPredictions(), data)
	k.Equal(t, "predicted", size.Predicted() && !own.Predicted(), true)
	k.Equal(t, "exact or admitted", size.Exact() || limit.Admits(size), false)
	k.Equal(t, "its bounds hold", size.Least == own.Least && size.Most >= own.Most, true)
	k.Equal(t, "it is within 3% of the estimate", 97*own.Bytes < 100*size.Bytes && 100*size.Bytes < 103*own.Bytes, true)
}

func TestOnlyWhatClearlyFitsIsPredicted(t *testing.T) {
	otherCodec, oldFormat := steady(40), steady(40)
	otherCodec.Codec, oldFormat.Magic = k.Zstd, 1
	for name, batch := range map[string]k.Batch{
		"close": steady(75), "over": steady(120), "fits even uncompressed": steady(5), "another codec": otherCodec, "magic 1": oldFormat,
	} {
		limit := warmTopic(t, lz4Topic).Limit(start)
		k.Equal(t, name, measure(t, limit, batch.Encode()).Predicted(), false)
	}

	data, limit := steady(40).Encode(), warmTopic(t, lz4Topic).Limit(start)
	k.Equal(t, "under a lower limit of the operator", measure(t, limit.Capped(9000), data).Predicted(), false)
	k.Equal(t, "under a higher one", measure(t, limit.Capped(11_000), data).Predicted(), true)
	k.Equal(t, "too large for a request", measure(t, limit.Within(3000, len(data)), data).Predicted(), false)

	uncompressed := limits.Configs{Bytes: 100_000, Recompresses: true}
	k.Equal(t, "exact on a topic that stores it uncompressed", measure(t, warmTopic(t, uncompressed).Limit(start), data).Exact(), true)
}

func TestHigherRatioStopsPredictionsUntilItHasFaded(t *testing.T) {
	limit, data := warmTopic(t, lz4Topic).Limit(start), steady(40).Encode()
	k.Equal(t, "over", limit.Exceeds(measure(t, limit, twoLetters(60).Encode()).Bytes), true)
	measured := 0
	for measured < 100 && !measure(t, limit, data).Predicted() {
		measured++
	}
	k.Equal(t, "it takes some batches", 5 < measured && measured < 100, true)
}

func TestBatchesThatCouldBePipelinedAreNotPredictedForLong(t *testing.T) {
	topic, data := warmTopic(t, lz4Topic), k.Batch{Magic: 2, Codec: k.Gzip, Records: k.Noise(1, 4, 1000)}.Encode()
	k.Equal(t, "by the earlier ratio", measure(t, topic.Limit(start), data).Predicted(), true)
	topic.Read(start, lz4Topic)
	for range 200 {
		k.Equal(t, "admitted after a sample", topic.Limit(start).Admits(measure(t, topic.Limit(start), data)), true)
	}
}

func TestRatiosAreDroppedWhenConfigsChange(t *testing.T) {
	topic, changed, data := warmTopic(t, lz4Topic), lz4Topic, steady(40).Encode()
	changed.Codec = protocol.Snappy
	topic.Read(start, changed)
	for range 2 { // reading the same configs again has only the first measured
		k.Equal(t, "predicted", measure(t, topic.Limit(start), data).Predicted(), false)
	}
}

func TestRejectedPredictionHasTheBatchMeasuredAndLeavesTheLimit(t *testing.T) {
	for _, readable := range []bool{true, false} {
		topic, data := warmTopic(t, lz4Topic), twoLetters(30).Encode()
		before := topic.Limit(start)
		size := measure(t, before, data)
		k.Equal(t, "predicted", size.Predicted(), true)
		if !readable {
			topic.Unreadable(start, true, limits.Default)
		}
		topic.Rejected(start, size, before.Configs)
		after := topic.Limit(start)
		k.Equal(t, "the limit", reported(topic, start), "10000 topic")
		k.Equal(t, "the configs are new", after.Configs != before.Configs, true)
		k.Equal(t, "it is found to be over", after.Exceeds(measure(t, after, data).Bytes), true)
	}
}

func TestRejectedEstimateRaisesTheTopicsEstimatesForAMinute(t *testing.T) {
	topic, data := limits.NewTable().Topic("events"), steady(40).Encode()
	topic.Read(start, lz4Topic)
	before := topic.Limit(start)
	size, record := measure(t, before, data), k.Batch{Magic: 2, Codec: k.Gzip, Records: []k.Record{{Value: make([]byte, 40_000)}}}.Encode()
	alone := measure(t, before, record)
	topic.Rejected(start, size, before.Configs)
	topic.Rejected(start, size, before.Configs) // a second that was in flight tells nothing new
	after := topic.Limit(start)
	k.Equal(t, "the limit", reported(topic, start), "10000 topic")
	k.Equal(t, "the estimate, in hundreds", measure(t, after, data).Bytes/100, 112)
	k.Equal(t, "a single record's", measure(t, after, record), alone)
	k.Equal(t, "one that no response would correct", measure(t, after.WithoutPredictions(), data), size)

	later := start.Add(61 * time.Second)
	topic.Read(later, lz4Topic)
	k.Equal(t, "a minute later", measure(t, topic.Limit(later), data), size)
}
