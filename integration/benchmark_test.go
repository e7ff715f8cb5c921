//go:build integration

package integration

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

func benchmarkCluster(b *testing.B) cluster {
	started, err := realkafka.Start(realkafka.Options{Version: "4.4.0", Brokers: 1, RoundTrip: roundTrip, Properties: []string{
		"log.segment.delete.delay.ms=0",    // or the disk is busy with the topics of earlier rounds
		"log.index.size.max.bytes=1048576", // each partition maps two such files
	}})
	k.Must(b, err)
	b.Cleanup(started.Close)
	c := cluster{started, b}
	c.stream(c.Addr(), 1_000_000, false) // warms the broker up
	return c
}

// journals are the kinds with which the proxy is measured. A topic is reached over the same link as the producer's.
var journals = []string{"folder", "topic"}

func (c cluster) proxyWithJournal(brokers, kind string) *realkafka.Process {
	c.t.Helper()
	p := proxyProcess(c.t, brokers, "--state", map[string]string{"none": "none", "folder": c.t.TempDir(), "topic": journalTopic()}[kind])
	if kind != "none" {
		waitForJournal(c.t, p)
	}
	return p
}

// figures are each round's results, by unit.
type figures map[string][]float64

func (f figures) add(unit string, value float64) { f[unit] = append(f[unit], value) }

func (f figures) report(b *testing.B) {
	b.ReportMetric(0, "ns/op")
	for unit, values := range f {
		b.ReportMetric(median(values), unit)
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// meter measures a producer's steady rate, from one acknowledged batch to another within a window of time.
type meter struct {
	from, to time.Time

	mu             sync.Mutex // guards the rest
	first, last    time.Time
	bytes, batches int
}

func (m *meter) OnProduceBatchWritten(_ kgo.BrokerMetadata, _ string, _ int32, batch kgo.ProduceBatchMetrics) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch now := time.Now(); {
	case now.Before(m.from), now.After(m.to):
	case m.first.IsZero():
		m.first = now
	default:
		m.last, m.bytes, m.batches = now, m.bytes+batch.UncompressedBytes, m.batches+1
	}
}

// streamed is what a stream achieved: its MB a second, its mean batch in MB, and its MB in all.
type streamed struct{ rate, batch, total float64 }

// streamValues are used in turn, since making noise would take the CPU that is being measured. The keys number the records.
var streamValues = sync.OnceValue(func() [][]byte { return lines(0, 1009, 1000) })

// stream has an idempotent franz-go producer, with five requests in flight, send to a new topic as fast as it can.
func (c cluster) stream(bootstrap string, batchBytes int, readBack bool) streamed {
	const warmUp, window = 500 * time.Millisecond, 1500 * time.Millisecond
	topic, values := c.topic(), streamValues()
	m := &meter{from: time.Now().Add(warmUp), to: time.Now().Add(warmUp + window)}
	// It lingers, so that every batch is full.
	client := c.client(bootstrap, kgo.ProducerBatchMaxBytes(int32(batchBytes)), kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.ProducerLinger(time.Second),
		kgo.MaxBufferedRecords(10*batchBytes/len(values[0])), kgo.StopProducerOnDataLossDetected(), kgo.WithHooks(m))
	defer client.Close()
	sent := 0
	for ; sent%100 != 0 || time.Now().Before(m.to); sent++ {
		client.Produce(c.t.Context(), &kgo.Record{Topic: topic, Key: binary.BigEndian.AppendUint32(nil, uint32(sent)), Value: values[sent%len(values)]}, nil)
	}
	k.Must(c.t, client.Flush(c.ctx()))

	k.Equal(c.t, "stored", c.end(topic, 0), int64(sent))
	if readBack {
		c.scan(topic, 0, func(r *kgo.Record) {
			if int64(binary.BigEndian.Uint32(r.Key)) != r.Offset || !bytes.Equal(r.Value, values[int(r.Offset)%len(values)]) {
				c.t.Fatalf("offset %d does not hold the record that was sent for it", r.Offset)
			}
		})
	}
	_, err := c.Admin.DeleteTopic(c.ctx(), topic)
	k.Must(c.t, err)
	m.mu.Lock()
	defer m.mu.Unlock()
	k.Equal(c.t, "batches were acknowledged in the window", m.batches > 0, true)
	megabytes := float64(m.bytes) / 1e6
	return streamed{rate: megabytes / m.last.Sub(m.first).Seconds(), batch: megabytes / float64(m.batches), total: float64(sent*len(values[0])) / 1e6}
}

// BenchmarkThroughput gives a real producer's throughput through the proxy, with each kind of journal, as a share of its
// throughput straight to the broker in batches of 1 MB. Each iteration is one round of all three.
func BenchmarkThroughput(b *testing.B) {
	c := benchmarkCluster(b)
	for _, shape := range []struct {
		name, brokers string
		batchBytes    int
	}{
		{"5MB-40ms", c.DistantAddr(), 5_000_000},
		{"1.1MB-40ms", c.DistantAddr(), 1_100_000},
		{"5MB-loopback", c.Addr(), 5_000_000},
		{"1MB-loopback", c.Addr(), 1_000_000},
	} {
		b.Run(shape.name, func(b *testing.B) {
			c, results, proxies := cluster{c.Cluster, b}, figures{}, map[string]string{}
			for _, kind := range journals {
				proxies[kind] = c.proxyWithJournal(shape.brokers, kind).Address
			}
			for round := 0; b.Loop(); round++ {
				direct := c.stream(shape.brokers, 1_000_000, false)
				results.add("direct-MB/s", direct.rate)
				for turn := range journals {
					kind := journals[(round+turn)%len(journals)]
					through := c.stream(proxies[kind], shape.batchBytes, round == 0)
					results.add(kind+"/direct", through.rate/direct.rate)
					results.add("MB/batch", through.batch)
				}
			}
			results.report(b)
		})
	}
}

// BenchmarkJournal compares the proxy's CPU for each MB and the throughput with each kind of journal to those with none, for
// batches that fit, that take two pieces, and that take five. Each iteration is one round of all three.
func BenchmarkJournal(b *testing.B) {
	c := benchmarkCluster(b)
	kinds, proxies := append([]string{"none"}, journals...), []*realkafka.Process{}
	for _, kind := range kinds {
		proxies = append(proxies, c.proxyWithJournal(c.Addr(), kind))
	}
	for _, batchBytes := range []int{1_000_000, 2_000_000, 5_000_000} {
		b.Run(fmt.Sprint(batchBytes/1e6, "MB"), func(b *testing.B) {
			c, results := cluster{c.Cluster, b}, figures{}
			for round := 0; b.Loop(); round++ {
				var cpu, rate [3]float64
				for turn := range proxies {
					i := (round + turn) % len(proxies)
					before := proxies[i].CPU()
					s := c.stream(proxies[i].Address, batchBytes, false)
					cpu[i], rate[i] = (proxies[i].CPU()-before).Seconds()/s.total, s.rate
				}
				for i := 1; i < len(proxies); i++ {
					results.add(kinds[i]+"-CPU", cpu[i]/cpu[0])
					results.add(kinds[i]+"-rate", rate[i]/rate[0])
				}
			}
			results.report(b)
		})
	}
}
