//go:build integration

package integration

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// Failures that people reported, each shown first without the proxy.

func TestJavaProducerThatResendsForEverSendsEachRecordOnce(t *testing.T) {
	t.Parallel()
	sizes := rand.New(rand.NewPCG(1, 1))
	spans := make([][]byte, 5000)
	for i := range spans {
		spans[i] = line(i, min(200+int(sizes.ExpFloat64()*2560), 9600))
	}
	for _, batchSize := range []string{"batch.size=5000000", "batch.size=1048576"} {
		t.Run(batchSize, func(t *testing.T) {
			t.Parallel()
			c := oldKafka(t)
			produce := func(bootstrap, topic string, values [][]byte) *driver {
				producer := startDriver(t, java(t, "1.1.1", "Produce"), bootstrap, topic, "none", batchSize, "linger.ms=5000", "retries=3")
				for tenth := range slices.Chunk(values, 100) { // 1000 records a second
					producer.send(tenth...)
					time.Sleep(100 * time.Millisecond)
				}
				return producer
			}

			topic := c.topic()
			direct := produce(c.Addr(), topic, spans[:2000])
			k.Eventually(t, "each record was sent ten times", func() bool { return direct.sends() > 10*2000 })
			direct.kill()
			t.Logf("directly, %d of 2000 records were stored after ten sends of each", c.end(topic, 0))

			topic = c.topic()
			p := proxytest.Start(t, c.Addr())
			proxied := produce(p.Addr(), topic, spans).call("flush")
			k.Equal(t, "records sent", proxied.sends(), len(spans))
			proxied.wantAcknowledged(len(spans))
			c.wantStored(topic, spans)
			k.Equal(t, "broker errors", p.Metric("batchfit_broker_errors_total"), 0)
			k.Equal(t, "limit", p.Metric("batchfit_topic_limit_bytes", `source="broker"`), 1000012)
			t.Logf("through the proxy, %d batches were split into %d pieces", p.Batches("split"), p.Metric("batchfit_pieces_total"))
		})
	}
}

func TestLibrdkafkaWithItsDefaultsOnASmallLimit(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		burst := lines(0, 2000, 500)
		produce := func(bootstrap string) (topic string, succeeded bool) {
			topic = c.topic("max.message.bytes=32768")
			kcat := startDriver(t, []string{"kcat", "-P", "-b", bootstrap, "-t", topic}).send(burst...).finish()
			return topic, kcat.cmd.ProcessState.Success()
		}
		topic, succeeded := produce(c.Addr())
		k.Equal(t, "success without the proxy", succeeded, false)
		t.Logf("directly, %d of 2000 records were stored", c.end(topic, 0))

		p := proxytest.Start(t, c.Addr())
		topic, succeeded = produce(p.Addr())
		k.Equal(t, "success", succeeded, true)
		c.wantStored(topic, burst)
		t.Logf("through the proxy, all were, in %d pieces", p.Metric("batchfit_pieces_total"))
	})
}

func TestSmallMessagesThatTheBrokerMergesIntoOneBatch(t *testing.T) {
	t.Parallel()
	c := oldKafka(t)
	client := proxytest.Start(t, c.Addr()).Dial()
	for version := range int16(3) {
		topic := c.topic()
		batch := k.Batch{Magic: int8(version / 2), Records: k.Noise(1, 2048, 3000)}
		req := k.Produce(topic, batch)
		req.Version = version
		direct := k.Dial(t, c.Addr())
		direct.Send(req)
		k.WantCode(t, direct.Response(), kerr.MessageTooLarge)
		client.Send(req)
		k.WantCode(t, client.Response(), nil)
		c.wantStored(topic, k.Values(batch.Records))
	}
}

func TestProducerWithoutAcksThatClosesAtOnce(t *testing.T) {
	t.Parallel()
	c := oldKafka(t)
	topic := c.topic()
	batch := k.Batch{Codec: k.Snappy, Xerial: true, Records: k.Noise(1, 1000, 3000)}
	req := k.Produce(topic, batch)
	req.Version, req.Acks = 0, 0
	direct := k.Dial(t, c.Addr())
	direct.Send(req)
	direct.WantClosed()
	k.Equal(t, "stored without the proxy", c.end(topic, 0), 0)

	client := proxytest.Start(t, c.Addr()).Dial()
	client.Send(req)
	k.Must(t, client.Close())
	c.waitStored(topic, k.Values(batch.Records))
}

func TestBareKafkaGoWriterLosesNothing(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	burst := lines(0, 2000, 500)
	topic := c.topic("max.message.bytes=32768")
	startDriver(t, goClients(t), "kafka-go", "produce", c.Addr(), topic, "none").send(burst...).finish()
	k.Equal(t, "stored without the proxy", c.end(topic, 0), 0)

	startDriver(t, goClients(t), "kafka-go", "produce", proxytest.Start(t, c.Addr()).Addr(), topic, "none").send(burst...).wantAcknowledged(len(burst))
	k.Eventually(t, "the records are stored", func() bool { return c.end(topic, 0) >= int64(len(burst)) })
	// As a set: without acks, kafka-go spreads a partition's batches over connections, between which there is no order.
	k.SameValues(t, slices.SortedFunc(slices.Values(valuesOf(c.read(topic, 0))), bytes.Compare), burst)
}

func TestOneRecordThatCannotFitStoresNothingAndIsNamed(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		topic := c.topic("max.message.bytes=2000")
		p := proxytest.Start(t, c.Addr())
		batch := k.Uncompressed(slices.Concat(k.Noise(1, 3, 100), k.Noise(2, 1, 3000), k.Noise(3, 2, 100)))
		req := k.Produce(topic, batch)
		req.Version = 5
		k.WantCode(t, k.Ask[*kmsg.ProduceResponse](p.Dial(), req).Topics[0].Partitions[0], kerr.MessageTooLarge)
		k.Equal(t, "stored", c.end(topic, 0), 0)
		p.WantLog(`"outcome":"unsplittable"`, `"largest_record_index":3`, `"largest_record_bytes":3007`)
	})
}

func TestNewJavaStillSavesTheRecordsBesideOneThatCannotFit(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	topic := c.topic("max.message.bytes=2000")
	producer := startDriver(t, java(t, "4.4.0", "Produce"), proxytest.Start(t, c.Addr()).Addr(), topic, "none", "linger.ms=1000")
	producer.send(line(0, 3000)).send(lines(1, 5, 100)...).finish()
	k.Equal(t, "errors", len(producer.printed("error")), 1)
	k.Contains(t, producer.printed("error")[0], "RecordTooLargeException")
	c.wantStored(topic, lines(1, 5, 100))
}

func TestKafkaJSCallWithOneLargeAndOneSmallPartition(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	values := lines(0, 3010, 1000)
	topic := c.topicOf(2)
	direct := startDriver(t, kafkaJS(t), "produce", c.Addr(), topic, "none", "second=10").send(values...).finish()
	k.Equal(t, "errors without the proxy", len(direct.printed("error")), 3010)

	topic = c.topicOf(2)
	startDriver(t, kafkaJS(t), "produce", proxytest.Start(t, c.Addr()).Addr(), topic, "none", "second=10").send(values...).wantAcknowledged(3010)
	c.wantStored(topic, values[:3000])
	k.SameValues(t, valuesOf(c.read(topic, 1)), values[3000:])
}

func TestFranzGoWithLargeRecordsFromManyGoroutines(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	values := lines(0, 8, 500_000)
	produce := func(bootstrap, topic string) (failed int32) {
		client := c.client(bootstrap, kgo.ProducerBatchMaxBytes(256<<20), kgo.BrokerMaxWriteBytes(256<<20), kgo.ProducerLinger(time.Second))
		var failures atomic.Int32
		var writers sync.WaitGroup
		for _, record := range toRecords(topic, 0, values) {
			writers.Add(1)
			go client.Produce(c.ctx(), record, func(_ *kgo.Record, err error) {
				if err != nil {
					failures.Add(1)
				}
				writers.Done()
			})
		}
		writers.Wait()
		return failures.Load()
	}
	k.Equal(t, "failed without the proxy", produce(c.Addr(), c.topic()), 8)
	topic := c.topic()
	k.Equal(t, "failed", produce(proxytest.Start(t, c.Addr()).Addr(), topic), 0)
	k.SameValues(t, slices.SortedFunc(slices.Values(valuesOf(c.read(topic, 0))), bytes.Compare), values)
}

func TestSaramaWithRecordsThatFitOnlyOnceCompressed(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	var values [][]byte
	for i := range 10 {
		values = append(values, append(line(100*i, 400_000), bytes.Repeat([]byte{'.'}, 1_600_000)...))
		values = append(values, lines(100*i+1, 20, 1000)...)
	}
	direct := startDriver(t, goClients(t), "sarama", "produce", c.Addr(), c.topic(), "zstd").send(values...).finish()
	k.Equal(t, "small records fail without the proxy", len(direct.printed("error")) > 10, true)

	topic, p := c.topic(), proxytest.Start(t, c.Addr())
	startDriver(t, goClients(t), "sarama", "produce", p.Addr(), topic, "zstd").send(values...).wantAcknowledged(len(values))
	c.wantStored(topic, values)
	k.Contains(t, p.Report().Findings[0].Remedy, "Leave Sarama's Producer.MaxMessageBytes as it is")
}

func TestCommittedTransactionIsSeenOnceAndAnAbortedOneNever(t *testing.T) {
	t.Parallel()
	for version, kafka := range map[string]func(*testing.T) cluster{"1.1.1": oldKafka, "3.9.1": newKafka, "4.4.0": newKafka} {
		t.Run("Java "+version, func(t *testing.T) {
			t.Parallel()
			c := kafka(t)
			topic, values := c.topic(), lines(0, 3000, 1000)
			p := proxytest.Start(t, c.Addr())
			startDriver(t, java(t, version, "Produce"), p.Addr(), topic, "none", "transactional.id="+topic, "batch.size=4000000", "linger.ms=2000").
				call("initTransactions", "beginTransaction").send(values...).call("commitTransaction", "beginTransaction").
				send(values...).call("flush", "abortTransaction").wantAcknowledged(6000)
			k.Eventually(t, "both transactions have ended", func() bool { return c.end(topic, 0) == 6002 })
			c.wantStored(topic, values)
			k.Equal(t, "batches were split", p.Batches("split") > 0, true)
		})
	}
}

func TestMetricsSatisfyPromtool(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	p := proxytest.Start(t, c.Addr())
	client, topic := p.Dial(), c.topic("max.message.bytes=10000")
	client.ID = "not \xff UTF-8"
	k.WantCode(t, client.Produce(topic, k.Uncompressed(k.Noise(1, 50, 1000))), nil)
	k.WantCode(t, client.Produce(topic, k.Uncompressed(k.Noise(1, 1, 50000))), kerr.MessageTooLarge)
	client.SendRaw([]byte("GET /"))
	client.WantClosed()

	_, body := p.Get("/metrics")
	promtool := realkafka.Command("promtool", "check", "metrics")
	promtool.Stdin = strings.NewReader(body)
	if out, err := promtool.CombinedOutput(); err != nil {
		t.Fatalf("promtool: %v\n%s", err, out)
	}
}
