//go:build integration

package integration

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

func jsonOf(bytes int) []byte {
	document := []byte("[")
	for i := 0; len(document) < bytes; i++ {
		document = fmt.Appendf(document, `{"id":%d,"service":"checkout","status":"ok","region":"north","tags":["a","b"]},`, i)
	}
	return append(document, "{}]"...)
}

func TestLargeJSONRecordIsSavedByEveryCodec(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		records := []k.Record{{Value: jsonOf(3 << 20), Timestamp: time.Now().UnixMilli()}}
		for _, batch := range c.formats() {
			if batch.Records = records; batch.Codec != k.None {
				continue
			}
			k.WantCode(t, c.produce(k.Dial(t, c.Addr()), c.topic(), batch), kerr.MessageTooLarge)
			for _, codec := range k.Codecs[1:] {
				topic := c.topic()
				p := proxytest.Start(t, c.Addr(), func(cfg *config.Config) { cfg.Compress = config.Compression(codec) })
				k.WantCode(t, c.produce(p.Dial(), topic, batch), nil)
				stored := c.read(topic, 0)
				k.SameValues(t, valuesOf(stored), k.Values(records))
				if codec == "zstd" && c.isOld() {
					codec = "gzip"
				}
				k.Equal(t, "codec", k.Codecs[stored[0].Attrs.CompressionType()], codec)
				k.Equal(t, "compressed", p.Batches("compressed"), 1)
			}
		}
	})
}

func TestCompressedBatchesStayExactlyOnce(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	for _, records := range []int{30, 600} { // one compressed batch, and about ten compressed pieces
		batch := batchAt(c.newProducer(), 0, k.Noise(1, records, 1000))
		for _, r := range batch.Records {
			clear(r.Value[150:])
		}
		topic := c.topic(tenRecords)
		p := proxytest.Start(t, c.tapAt(min(records/30, 8), cut), func(cfg *config.Config) { cfg.Compress = "lz4" })
		first := p.Dial()
		first.Send(c.request(topic, batch))
		first.WantClosed()
		k.WantCode(t, c.produce(p.Dial(), topic, batch), nil)
		c.wantStored(topic, k.Values(batch.Records))
	}
}

func TestCompressionIsNotTriedWhereTheTopicForbidsIt(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	client := proxytest.Start(t, c.Addr(), func(cfg *config.Config) { cfg.Compress = "zstd" }).Dial()
	batch := k.Uncompressed(slices.Repeat([]k.Record{{Value: jsonOf(5000)}}, 20))
	for _, topicConfig := range []string{"compression.type=uncompressed", "max.decompressed.message.bytes=2000"} {
		topic := c.topic(tenRecords, topicConfig)
		k.WantCode(t, c.produce(client, topic, batch), nil)
		c.wantStored(topic, k.Values(batch.Records))
	}
}

func TestBrokerThatClosesOnLargeRequests(t *testing.T) {
	t.Parallel()
	const requestLimit = 1046528
	c := shared(realkafka.Options{Version: "4.4.0", Brokers: 1, Properties: []string{fmt.Sprint("socket.request.max.bytes=", requestLimit)}})(t)
	values := lines(0, 300, 1000)
	produce := func(p *proxytest.Proxy, topic string) (errs chan error) {
		var records []*kgo.Record
		for partition := range int32(9) {
			// The last partition's batch is too large for a request even alone.
			records = append(records, toRecords(topic, partition, slices.Repeat(values, 1+4*int(partition/8)))...)
		}
		errs = make(chan error, len(records))
		client := c.accumulate(p.Addr(), records, func(_ *kgo.Record, err error) { errs <- err }, kgo.RetryBackoffFn(func(int) time.Duration { return 50 * time.Millisecond }))
		go func() { _ = client.Flush(t.Context()) }()
		return errs
	}

	unaware := proxytest.Start(t, c.Addr())
	produce(unaware, c.topicOf(9))
	unaware.WantLog(`"fault":"request_too_large"`, "--max-request-size")
	k.Contains(t, fmt.Sprint(unaware.Report().Findings), "request_too_large", "BrokerMaxWriteBytes")
	unaware.Stop()

	topic := c.topicOf(9)
	p := proxytest.Start(t, c.Addr(), func(cfg *config.Config) { cfg.MaxRequestSize = requestLimit })
	errs := produce(p, topic)
	for range 13 * len(values) {
		k.Must(t, <-errs)
	}
	for partition := range int32(9) {
		k.SameValues(t, valuesOf(c.read(topic, partition)), slices.Repeat(values, 1+4*int(partition/8)))
	}
	k.Equal(t, "faults", p.Metric("batchfit_connection_faults_total"), 0)
	k.Equal(t, "requests were regrouped", p.Batches("regrouped") > 0, true)
}

func TestEndlessRetryOfJavaIsEndedAndLaterRecordsFlow(t *testing.T) {
	t.Parallel()
	for version, kafka := range map[string]func(*testing.T) cluster{"1.1.1": oldKafka, "3.9.1": newKafka} {
		for _, mode := range []config.Mode{config.Flag, config.Split, config.Reject} {
			t.Run(fmt.Sprintf("Java %s, %s", version, mode), func(t *testing.T) {
				t.Parallel()
				c := kafka(t)
				topic := c.topic("max.message.bytes=2000")
				p := proxytest.Start(t, c.Addr(), proxytest.Mode(mode))
				producer := startDriver(t, java(t, version, "Produce"), p.Addr(), topic, "none", "linger.ms=300", "retries=3")
				producer.send(line(0, 3000)).send(lines(1, 5, 100)...)
				if mode == config.Flag { // as without a proxy
					k.Eventually(t, "the batch has come 100 times", func() bool { return p.Batches("flagged") > 100 })
					k.Equal(t, "errors that the application heard of", len(producer.printed("error")), 0)
					return
				}
				k.Eventually(t, "the batch has come", func() bool { return p.Metric("batchfit_batches_total") > 0 })
				came := time.Now()
				k.Eventually(t, "the application hears of it", func() bool { return len(producer.printed("error")) == 6 })
				t.Logf("the application heard of it after %s", time.Since(came).Round(10*time.Millisecond))
				k.Contains(t, producer.printed("error")[0], "RecordBatchTooLargeException")
				producer.send(lines(6, 5, 100)...).finish()
				c.wantStored(topic, lines(6, 5, 100))
				k.Equal(t, "ended", p.Batches("ended"), 1)
			})
		}
	}
}

func TestLegacyProducersWriteToKafka4ThroughTheBridge(t *testing.T) {
	t.Parallel()
	pythonSettings := func(version string) []string {
		return []string{"api_version=" + version, "batch_size=1000000", "linger_ms=500"}
	}
	for row, client := range []matrixClient{
		javaClient("0.8.2.2", newKafka, beforeZstd), javaClient("0.9.0.1", newKafka, beforeZstd),
		javaClient("0.10.0.0", newKafka, beforeZstd), javaClient("0.10.2.2", newKafka, beforeZstd),
		{"Sarama as 0.8.2", newKafka, withJob(goClients, "sarama"), k.Codecs[:k.LZ4], []string{"version=0.8.2.0"}},
		{"kafka-python as 0.8.2", newKafka, kafkaPython("2.0.2"), beforeZstd, pythonSettings("(0,8,2)")},
		{"kafka-python as 0.10", newKafka, kafkaPython("2.0.2"), beforeZstd, pythonSettings("(0,10)")},
	} {
		for _, codec := range client.codecsToTry(row) {
			t.Run(client.name+"/"+codec, func(t *testing.T) {
				t.Parallel()
				c := client.kafka(t)
				client.produce(t, c, proxytest.Start(t, c.Addr(), func(cfg *config.Config) { cfg.Bridge = true }), codec)
			})
		}
	}
}

func TestLegacyProducerIsToldAboutTheBridgeOnce(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	topic, batch := c.topic(), k.Batch{Records: k.Noise(1, 3, 100)}
	p := proxytest.Start(t, c.Addr())
	for acks := range int16(3) {
		client, req := p.Dial(), k.Produce(topic, batch)
		req.Version, req.Acks = 0, acks-1
		client.Send(req)
		client.WantClosed()
	}
	k.Equal(t, "faults", p.Faults("legacy_produce"), 3)
	k.Equal(t, "lines", strings.Count(p.Log(), "--bridge"), 1)

	k.WantCode(t, proxytest.Start(t, c.Addr(), func(cfg *config.Config) { cfg.Bridge = true }).Dial().Produce(topic, batch), nil)
	stored := c.read(topic, 0)
	k.Equal(t, "the same value", bytes.Equal(stored[2].Value, batch.Records[2].Value), true)
	k.Equal(t, "timestamp", stored[2].Timestamp.UnixMilli(), -1)
}
