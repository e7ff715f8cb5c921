//go:build integration

package integration

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/loadtest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// inAndOut has franz-go send a value some times, each once the last is acknowledged, and then read them all. It returns the
// seconds that each way took. A small record first opens the connections.
func (c cluster) inAndOut(address, topic string, value []byte, times int) (in, out float64) {
	producer := c.largeProducer(address, kgo.ProducerLinger(0))
	defer producer.Close()
	consumer := c.client(address, kgo.ConsumeTopics(topic), kgo.FetchMaxWait(10*time.Millisecond))
	defer consumer.Close()
	send := func(value []byte) {
		k.Must(c.t, producer.ProduceSync(c.ctx(), &kgo.Record{Topic: topic, Value: value}).FirstErr())
	}
	send(line(0, 100))
	c.consume(consumer, 1)
	consumer.PauseFetchTopics(topic)
	time.Sleep(100 * time.Millisecond) // until its last Fetch has ended

	began := time.Now()
	for range times {
		send(value)
	}
	in, began = time.Since(began).Seconds(), time.Now()
	consumer.ResumeFetchTopics(topic)
	consumed := c.consume(consumer, times)
	out = time.Since(began).Seconds()

	for _, got := range consumed {
		k.Equal(c.t, "the record is the one that was sent", bytes.Equal(got, value), true)
	}
	_, err := c.Admin.DeleteTopic(c.ctx(), topic)
	k.Must(c.t, err)
	return in, out
}

// BenchmarkOffloadSpeed gives the speed of records of 20 MB through the proxy and each store, as a share of their speed
// straight to a topic whose limit was raised for them. Each iteration is one round of both.
func BenchmarkOffloadSpeed(b *testing.B) {
	const times = 5
	c, value := benchmarkCluster(b), k.Noise(1, 1, 20_000_000)[0].Value
	for _, kind := range storeKinds {
		b.Run(kind, func(b *testing.B) {
			c, results := cluster{c.Cluster, b}, figures{}
			p := proxyProcess(b, c.Addr(), "--offload", storeOf(b, kind))
			direct := func() (in, out float64) {
				return c.inAndOut(c.Addr(), c.topic("max.message.bytes=21000000"), value, times)
			}
			direct() // these two warm the broker, the proxy and the store up
			c.inAndOut(p.Address, c.topic(), value, times)
			for b.Loop() {
				directIn, directOut := direct()
				in, out := c.inAndOut(p.Address, c.topic(), value, times)
				results.add("direct-in-MB/s", times*float64(len(value))/1e6/directIn)
				results.add("direct-out-MB/s", times*float64(len(value))/1e6/directOut)
				results.add("in/direct", directIn/in)
				results.add("out/direct", directOut/out)
				results.add("both/direct", (directIn+directOut)/(in+out))
			}
			results.report(b)
		})
	}
}

// peakGrowth starts a proxy, and returns the MB by which its peak resident memory grows between two pieces of work.
func (c cluster) peakGrowth(store string, warmUp, work func(p *realkafka.Process)) float64 {
	p := proxyProcess(c.t, c.Addr(), "--offload", store)
	defer p.Stop(os.Kill)
	warmUp(p)
	before := loadtest.PeakOf(p.PID())
	work(p)
	k.Equal(c.t, "the proxy runs", loadtest.PeakOf(p.PID()) > 0, true)
	return math.Round(float64(loadtest.PeakOf(p.PID())-before) / 1e6)
}

// BenchmarkOffloadMemory gives what one record adds to the peak resident memory of a new proxy, in MB and as a multiple of
// the record's size. One proxy takes it in, and another gives it out.
func BenchmarkOffloadMemory(b *testing.B) {
	c := benchmarkCluster(b)
	for _, kind := range storeKinds {
		for _, name := range []string{"none", "zstd"} {
			codec := map[string]kgo.CompressionCodec{"none": kgo.NoCompression(), "zstd": kgo.ZstdCompression()}[name]
			for _, megabytes := range []int{5, 20, 50, 95} {
				b.Run(fmt.Sprintf("%s/%s/%dMB", kind, name, megabytes), func(b *testing.B) {
					c, results, store := cluster{c.Cluster, b}, figures{}, storeOf(b, kind)
					write := func(topic string, values [][]byte) func(*realkafka.Process) {
						return func(p *realkafka.Process) {
							producer := c.largeProducer(p.Address, kgo.ProducerBatchCompression(codec))
							defer producer.Close()
							k.Must(b, producer.ProduceSync(c.ctx(), toRecords(topic, 0, values)...).FirstErr())
							if len(values[0]) >= overDefaultLimit {
								k.Eventually(b, "the proxy logs the codec", func() bool { return strings.Contains(p.Output(math.MaxInt32), `"codec":"`+name+`"`) })
							}
						}
					}
					read := func(topic string, values [][]byte) func(*realkafka.Process) {
						return func(p *realkafka.Process) { k.SameValues(b, valuesOf(c.readAt(p.Address, topic, 0)), values) }
					}
					small, large := lines(0, 1, 100), thinned(lines(0, 1, megabytes*1e6))
					for b.Loop() {
						first, topic := c.topic(), c.topic()
						in := c.peakGrowth(store, write(first, small), write(topic, large))
						out := c.peakGrowth(store, read(first, small), read(topic, large))
						results.add("in-MB", in)
						results.add("out-MB", out)
						results.add("in/size", in/float64(megabytes))
						results.add("out/size", out/float64(megabytes))
					}
					results.report(b)
				})
			}
		}
	}
}
