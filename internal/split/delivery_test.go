package split_test

import (
	"bytes"
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/split"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestMain(m *testing.M) { k.RunSeeded(m) }

var now = time.UnixMilli(1_700_000_000_000)

const room = protocol.FixedRoom(1 << 30)

func batchOf(data []byte, readAt time.Time) *split.PartitionBatch {
	batch, _ := protocol.ParseBatch(data)
	return &split.PartitionBatch{Partition: split.Partition{Topic: "events"}, Batch: batch, Data: data, ReadAt: readAt}
}

func configsWithLimit(bytes int) limits.Configs {
	return limits.Configs{Bytes: bytes, CreateTime: true, MaxAgeMillis: math.MaxInt64, MaxAheadMillis: math.MaxInt64, MaxRecordBytes: math.MaxInt64}
}

func topicWithLimit(bytes int) *limits.Topic {
	topic := limits.NewTable().Topic("events")
	topic.Read(now, configsWithLimit(bytes))
	return topic
}

// deliver runs a delivery against a model partition, and teaches the topic as the proxy does.
func deliver(data []byte, topic *limits.Topic, log *k.Log, realLimit int) split.Result {
	return deliverIn(split.NewLedger(1).NewSession(), data, topic, log, realLimit)
}

func deliverIn(session *split.Session, data []byte, topic *limits.Topic, log *k.Log, realLimit int) split.Result {
	d := session.Deliver(batchOf(data, now), room)
	for {
		limit := topic.Limit(now)
		_, size, _ := limit.Measure(data, room)
		send, ok := d.Next(limit, size, now)
		if !ok {
			return d.Result()
		}
		response := log.Append(slices.Clone(send.Data), realLimit)
		if response.ErrorCode == 0 {
			topic.Accepted(now, send.Size)
		} else if split.TooLarge(response.ErrorCode) {
			topic.Rejected(now, send.Size, limit)
		}
		d.Response(response, limit.Configs)
	}
}

func TestBatchIsStoredWholeAndInOrderOrNotAtAll(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		batch, limit := k.AnyBatch().Draw(t, "batch"), rapid.IntRange(200, 20_000).Draw(t, "limit")
		var log k.Log
		result := deliver(batch.Encode(), topicWithLimit(limit), &log, limit)
		want := k.Values(batch.Records)
		if result.Response.ErrorCode != 0 {
			if want = nil; limit > 1600 || result.Unsplittable == "" {
				t.Fatalf("every record fits, or no cause is given: %+v", result)
			}
		}
		if !slices.EqualFunc(k.Values(log.Records), want, bytes.Equal) {
			t.Fatalf("stored %d records, want %d", len(log.Records), len(want))
		}
	})
}

func TestUnknownLimitIsFoundFromRejections(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		batch, limit := k.AnyBatch().Draw(t, "batch"), rapid.IntRange(3000, 20_000).Draw(t, "limit")
		var log k.Log
		result := deliver(batch.Encode(), limits.NewTable().Topic("events"), &log, limit)
		if result.Response.ErrorCode != 0 || !slices.EqualFunc(k.Values(log.Records), k.Values(batch.Records), bytes.Equal) {
			t.Fatalf("stored %d of %d records: %+v", len(log.Records), len(batch.Records), result)
		}
	})
}

func TestUncompressedPiecesAreAsFewAsCanBe(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		batch, limit := k.Uncompressed(k.AnyBatch().Draw(t, "batch").Records), rapid.IntRange(1600, 20_000).Draw(t, "limit")
		fewest := 1
		for from, to := 0, 1; to <= len(batch.Records); to++ {
			if len(k.Uncompressed(batch.Records[from:to]).Encode()) > limit {
				from, fewest = to-1, fewest+1
			}
		}
		var log k.Log
		if deliver(batch.Encode(), topicWithLimit(limit), &log, limit); len(log.Sizes) != fewest {
			t.Fatalf("%d pieces, want %d", len(log.Sizes), fewest)
		}
	})
}

func TestCompressedPiecesAreWellFilledAndAlwaysCutAlike(t *testing.T) {
	const limit = 50_000
	records := k.Noise(1, 3000, 600)
	for i := range records { // stretches that compress well, badly and not at all
		clear(records[i].Value[:[]int{0, 550, 300}[i/400%3]])
	}
	for codec := int8(k.Gzip); codec <= k.Zstd; codec++ {
		data := k.Batch{Magic: 2, Codec: codec, Records: records}.Encode()
		var log, again k.Log
		deliver(data, topicWithLimit(limit), &log, limit)
		deliver(data, topicWithLimit(limit), &again, limit)
		k.Equal(t, "the same cuts", slices.Equal(log.Sizes, again.Sizes), true)
		total, full := 0, log.Sizes[:len(log.Sizes)-1]
		for _, size := range full {
			total += size
		}
		fill := 100 * total / len(full) / limit
		t.Logf("%s: %d%% full", k.Codecs[codec], fill)
		k.Equal(t, "at least 80% full", fill >= 80, true)
	}
}

func TestRecordIsJudgedOnceCompressed(t *testing.T) {
	records := k.Noise(1, 100, 1000)
	records[50].Value = make([]byte, 200_000)
	var log k.Log
	result := deliver(k.Batch{Magic: 2, Codec: k.Zstd, Records: records}.Encode(), topicWithLimit(20_000), &log, 20_000)
	k.WantCode(t, result.Response, nil)
	k.SameValues(t, k.Values(log.Records), k.Values(records))
}
