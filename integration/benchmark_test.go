//go:build integration

package integration

import (
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// BenchmarkThroughput compares a real client's throughput to a real broker: directly, through the proxy, and with
// batches that the proxy has to split. Each iteration is one round of all three.
func BenchmarkThroughput(b *testing.B) {
	const records, recordBytes = 200_000, 1000
	started, err := realkafka.Start(realkafka.Options{Version: "4.4.0", Brokers: 1})
	k.Must(b, err)
	defer started.Close()
	c := cluster{started, b}
	proxy, value := proxyProcess(b, c.Addr()).Address, line(0, recordBytes)
	rate := func(bootstrap string, batchBytes int32) float64 {
		topic := c.topic()
		client := c.client(bootstrap, kgo.ProducerBatchMaxBytes(batchBytes), kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.MaxBufferedRecords(50_000))
		defer client.Close()
		k.Must(b, client.ProduceSync(c.ctx(), &kgo.Record{Topic: topic}).FirstErr())
		start := time.Now()
		for range records {
			client.Produce(b.Context(), &kgo.Record{Topic: topic, Value: value}, nil)
		}
		k.Must(b, client.Flush(b.Context()))
		took := time.Since(start)
		k.Equal(b, "stored", c.end(topic, 0), records+1)
		_, err := c.Admin.DeleteTopic(c.ctx(), topic)
		k.Must(b, err)
		return records * recordBytes / 1e6 / took.Seconds()
	}
	rate(c.Addr(), 1_000_000) // warms the broker up

	var direct, through, split []float64
	for b.Loop() {
		direct = append(direct, rate(c.Addr(), 1_000_000))
		through = append(through, rate(proxy, 1_000_000)/direct[len(direct)-1])
		split = append(split, rate(proxy, 5_000_000)/direct[len(direct)-1])
	}
	for unit, values := range map[string][]float64{"direct-MB/s": direct, "through/direct": through, "split/direct": split} {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
	}
}
