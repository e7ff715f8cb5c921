package split_test

import (
	"fmt"
	"testing"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/split"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// BenchmarkSplit shows that time and memory grow in line with a batch's bytes and with its records.
func BenchmarkSplit(b *testing.B) {
	for _, shape := range []struct{ records, bytes int }{{5000, 1000}, {50_000, 1000}, {5000, 10}, {500_000, 10}} {
		b.Run(fmt.Sprintf("%d records of %d bytes", shape.records, shape.bytes), func(b *testing.B) {
			data := k.Batch{Magic: 2, Producer: &k.Producer{ID: 1}, Records: k.Noise(1, shape.records, shape.bytes)}.Encode()
			limit := topicWithLimit(min(limits.Default, len(data)/5)).Limit(now)
			_, size, _ := limit.Measure(data, room)
			b.SetBytes(int64(len(data)))
			b.ReportAllocs()
			for b.Loop() {
				d := split.NewLedger(1).NewSession().Deliver(batchOf(data, now), room)
				for _, ok := d.Next(limit, size, now); ok; _, ok = d.Next(limit, size, now) {
					d.Response(split.Response{BaseOffset: -1}, limit.Configs)
				}
			}
		})
	}
}
