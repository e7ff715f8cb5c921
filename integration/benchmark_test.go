//go:build integration

package integration

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

func benchmarkCluster(b *testing.B) cluster {
	started, err := realkafka.Start(realkafka.Options{Version: "4.4.0", Brokers: 1})
	k.Must(b, err)
	b.Cleanup(started.Close)
	c := cluster{started, b}
	c.rate(c.Addr(), 1_000_000) // warms the broker up
	return c
}

// rate has an idempotent franz-go producer send 200 MB to a new topic, and returns the MB a second.
func (c cluster) rate(bootstrap string, batchBytes int32) float64 {
	const records, recordBytes = 200_000, 1000
	topic, value := c.topic(), line(0, recordBytes)
	client := c.client(bootstrap, kgo.ProducerBatchMaxBytes(batchBytes), kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.MaxBufferedRecords(50_000))
	defer client.Close()
	k.Must(c.t, client.ProduceSync(c.ctx(), &kgo.Record{Topic: topic}).FirstErr())
	start := time.Now()
	for range records {
		client.Produce(c.t.Context(), &kgo.Record{Topic: topic, Value: value}, nil)
	}
	k.Must(c.t, client.Flush(c.t.Context()))
	took := time.Since(start)
	k.Equal(c.t, "stored", c.end(topic, 0), records+1)
	_, err := c.Admin.DeleteTopic(c.ctx(), topic)
	k.Must(c.t, err)
	return records * recordBytes / 1e6 / took.Seconds()
}

func reportMedians(b *testing.B, figures map[string][]float64) {
	for unit, values := range figures {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
	}
}

// BenchmarkThroughput compares a real client's throughput to a real broker: directly, through the proxy, and with
// batches that the proxy has to split. Each iteration is one round of all three.
func BenchmarkThroughput(b *testing.B) {
	c := benchmarkCluster(b)
	proxy := proxyProcess(b, c.Addr()).Address
	var direct, through, split []float64
	for b.Loop() {
		direct = append(direct, c.rate(c.Addr(), 1_000_000))
		through = append(through, c.rate(proxy, 1_000_000)/direct[len(direct)-1])
		split = append(split, c.rate(proxy, 5_000_000)/direct[len(direct)-1])
	}
	reportMedians(b, map[string][]float64{"direct-MB/s": direct, "through/direct": through, "split/direct": split})
}

// BenchmarkJournal compares the proxy's CPU and the throughput with each kind of journal to those with none, for batches
// that fit, that take two pieces, and that take five. Each iteration is one round of all three.
func BenchmarkJournal(b *testing.B) {
	c := benchmarkCluster(b)
	kinds, proxies := []string{"none", "folder", "topic"}, []*realkafka.Process{}
	for _, state := range []string{"none", b.TempDir(), journalTopic()} {
		proxies = append(proxies, proxyProcess(b, c.Addr(), "--state", state))
	}
	for _, batchBytes := range []int32{1_000_000, 2_000_000, 5_000_000} {
		b.Run(fmt.Sprint(batchBytes/1e6, "MB"), func(b *testing.B) {
			c, figures := cluster{c.Cluster, b}, map[string][]float64{}
			for round := 0; b.Loop(); round++ {
				var cpu, rate [3]float64
				for turn := range proxies {
					i := (round + turn) % len(proxies)
					before := proxies[i].CPU()
					rate[i] = c.rate(proxies[i].Address, batchBytes)
					cpu[i] = (proxies[i].CPU() - before).Seconds()
				}
				for i := 1; i < len(proxies); i++ {
					figures[kinds[i]+"-CPU"] = append(figures[kinds[i]+"-CPU"], cpu[i]/cpu[0])
					figures[kinds[i]+"-rate"] = append(figures[kinds[i]+"-rate"], rate[i]/rate[0])
				}
			}
			reportMedians(b, figures)
		})
	}
}
