package produce_test

import (
	"fmt"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/produce"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// BenchmarkSplit shows that time and memory grow in line with a batch's bytes and with its records.
func BenchmarkSplit(b *testing.B) {
	for _, shape := range []struct{ records, bytes int }{{5000, 1000}, {50_000, 1000}, {5000, 10}, {500_000, 10}} {
		b.Run(fmt.Sprintf("%d records of %d bytes", shape.records, shape.bytes), func(b *testing.B) {
			req := k.Produce("events", k.Batch{Magic: 2, Producer: &k.Producer{ID: 1}, Records: k.Noise(1, shape.records, shape.bytes)})
			frame := requestFrame(req, 0)
			stored := k.RespondToEach(req, func(kmsg.ProduceRequestTopic, kmsg.ProduceRequestTopicPartition) k.Response {
				return k.Response{BaseOffset: -1}
			})
			b.SetBytes(int64(len(frame)))
			b.ReportAllocs()
			for b.Loop() {
				b.StopTimer() // while the frame is copied, since the pipeline frees it
				c := connect(min(limits.Default, len(frame)/5))
				r := decode(c.shared, frame, memory, start)
				b.StartTimer()
				o := c.run(r, func(send produce.Send, frame [][]byte) kmsg.Response {
					if send.Key == kmsg.Produce {
						return stored
					}
					return c.respond(send, frame)
				})
				k.Equal(b, "split", o.Pieces >= 5 && o.Error == 0, true)
			}
		})
	}
}
