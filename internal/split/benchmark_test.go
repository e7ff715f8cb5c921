package split_test

import (
	"encoding/hex"
	"fmt"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/split"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// jsonRecords returns records of about 1 KB, which snappy and lz4 halve.
func jsonRecords(n int) []k.Record {
	records := k.Noise(1, n, 200)
	for i, r := range records {
		records[i].Value = nil
		for field := range 10 {
			records[i].Value = fmt.Appendf(records[i].Value, `{"service":"checkout","step":%d,"status":"ok","trace":"%s"},`, field, hex.EncodeToString(r.Value[20*field:][:20]))
		}
	}
	return records
}

// BenchmarkCutter does for an idempotent batch of about 5 MB what a delivery does, without the pipeline.
func BenchmarkCutter(b *testing.B) {
	for _, shape := range []struct {
		name  string
		batch k.Batch
	}{
		{"uncompressed", k.Batch{Records: k.Noise(1, 5000, 990)}},
		{"tiny records", k.Batch{Records: k.Noise(1, 200_000, 12)}},
		{"snappy", k.Batch{Codec: k.Snappy, Records: jsonRecords(10_000)}},
		{"snappy as Java frames it", k.Batch{Codec: k.Snappy, Xerial: true, Records: jsonRecords(10_000)}},
		{"lz4", k.Batch{Codec: k.LZ4, Records: jsonRecords(10_000)}},
	} {
		b.Run(shape.name, func(b *testing.B) {
			shape.batch.Magic, shape.batch.Producer = 2, &k.Producer{ID: 1}
			data, now, budget := shape.batch.Encode(), time.UnixMilli(0), protocol.FixedRoom(256<<20)
			topic := limits.NewTable().Topic("events")
			configs, _ := limits.Broker{}.ParseConfigs(nil)
			configs.Bytes, configs.MaxAheadMillis, configs.MaxRecordBytes = limits.Default, 1<<62, 1<<62
			topic.Read(now, configs)
			limit := topic.Limit(now)
			b.SetBytes(int64(len(data)))
			b.ReportAllocs()
			for b.Loop() {
				_, size, _ := limit.Measure(data, budget)
				c, err := split.Open(data, size, budget)
				k.Must(b, err)
				c.Largest(0, c.Count)
				piece, violation := c.First(limit, now)
				k.Equal(b, "it can be cut", violation, nil)
				for from := piece.To; from < c.Count; {
					from = c.LikelyEnd(limit, from)
				}
				for ; ; piece = c.Next(limit, piece.To) {
					c.Digest(piece.From, piece.To)
					if c.MaxTimestampOf(piece.From, piece.To); piece.To == c.Count {
						break
					}
				}
				c.Close()
			}
		})
	}
}
