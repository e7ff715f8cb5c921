//go:build integration

package integration

import (
	"bytes"
	"cmp"
	"context"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

var awaitEnd = flag.Bool("await-end", false, "after a remedy, wait the five minutes that end its finding")

// troubledProducer is a real client whose records a topic with a limit of 50000 bytes rejects.
type troubledProducer struct {
	name, library string
	client        string // its row of the matrix
	codec         string
	settings      []string
	topicCodec    string
	mode          config.Mode
	values        [][]byte
	// kind is that of the finding whose options are followed, and options their number.
	kind    string
	options int
}

func compressibleLine(number, size int) []byte {
	return append(line(number, 2000), bytes.Repeat([]byte("."), size-2000)...)
}

var troubledProducers = []troubledProducer{
	{
		name: "with its own client id", library: "Java", client: "Java 1.1.1", codec: "none", settings: []string{"client.id=billing"},
		mode: config.Flag, values: lines(0, 200, 1000), kind: "oversized_batches", options: 3,
	},
	{
		name: "on a topic that decompresses", library: "Java", client: "Java 4.4.0", codec: "gzip", topicCodec: "uncompressed",
		mode: config.Split, values: [][]byte{compressibleLine(0, 105_000)}, kind: "record_too_large", options: 4,
	},
	{
		name: "on a topic that recompresses", library: "librdkafka", client: "librdkafka", codec: "zstd", topicCodec: "lz4", settings: []string{"enable.idempotence=false"},
		mode: config.Flag, values: lines(0, 200, 1000), kind: "oversized_batches", options: 3,
	},
	{
		name: "with a large record among many", library: "Sarama", client: "Sarama", codec: "none",
		mode: config.Flag, values: append(lines(0, 100, 1000), line(100, 70_000)), kind: "record_too_large", options: 3,
	},
	{
		name: "with a record that compresses", library: "franz-go", client: "franz-go", codec: "none",
		mode: config.Reject, values: append(lines(0, 3, 1000), compressibleLine(3, 105_000)), kind: "record_too_large", options: 5,
	},
	{
		name: "with acks=0", library: "kafka-go", client: "kafka-go", codec: "snappy", settings: []string{"acks=0"},
		mode: config.Flag, values: lines(0, 200, 1000), kind: "unseen_loss", options: 3,
	},
	{library: "kafka-python", client: "kafka-python 2.0.2", codec: "lz4", mode: config.Reject, values: lines(0, 200, 1000), kind: "oversized_batches", options: 3},
	{library: "KafkaJS", client: "KafkaJS", codec: "gzip", mode: config.Flag, values: lines(0, 200, 1000), kind: "oversized_batches", options: 3},
}

func TestRealClientsThatFollowARemedyGetTheirRecordsStored(t *testing.T) {
	t.Parallel()
	for _, producer := range troubledProducers {
		for option := range producer.options {
			t.Run(strings.TrimSpace(fmt.Sprintf("%s %s", producer.client, producer.name))+fmt.Sprint("/option ", option+1), func(t *testing.T) {
				t.Parallel()
				producer.follow(t, option)
			})
		}
	}
}

func (p troubledProducer) follow(t *testing.T, option int) {
	client := matrix[slices.IndexFunc(matrix, func(c matrixClient) bool { return strings.HasPrefix(c.name, p.client) })]
	c := client.kafka(t)
	topic := c.topic("max.message.bytes=50000", "compression.type="+cmp.Or(p.topicCodec, "producer"))
	var settings config.Config
	proxy := proxytest.Start(t, c.Addr(), proxytest.Mode(p.mode), func(c *config.Config) { settings = *c })
	produce := func() *driver {
		d := startDriver(t, client.command(t, "produce"), slices.Concat([]string{proxy.Addr(), topic, p.codec}, client.settings, p.settings)...).send(p.values...)
		_ = d.in.Close()
		return d
	}
	finding := func() (f diagnosis.Finding) {
		findings := proxy.Report().Findings
		if i := slices.IndexFunc(findings, func(f diagnosis.Finding) bool { return f.Kind == p.kind && f.Topic == topic }); i >= 0 {
			return findings[i]
		}
		return f
	}

	failing := produce()
	k.Eventually(t, "every record has been sent, and there is a finding", func() bool {
		return proxy.Report().Records >= len(p.values) && finding().State == diagnosis.Active
	})
	failing.kill() // Java would go on for ever
	proxy.WaitIdle()
	before, stored := finding(), c.end(topic, 0)
	t.Log(before.Evidence, before.Remedy)
	k.Equal(t, "options", len(before.Options), p.options)

	for _, change := range before.Options[option].Changes {
		switch {
		case change.Library != "" && change.Library != p.library:
		case change.Where == "topic":
			c.changeConfig(topic, change.Setting, change.Value)
		case change.Setting == "--mode":
			settings.Mode = config.Mode(change.Value)
		case change.Setting == "--compress":
			settings.Compress = config.Compression(change.Value)
		case change.Setting == "--offload":
			settings.Offload = change.Value + "-" + topic // tests share the cluster
		default:
			p.change(t, change)
		}
	}
	if settings.Offloads() {
		proxy.Stop()
		proxy = proxytest.Start(t, c.Addr(), proxytest.Mode(settings.Mode), func(c *config.Config) { c.Offload = settings.Offload })
		produce().wantAcknowledged(len(p.values))
		k.SameValues(t, valuesThrough(t, proxy, topic, stored, len(p.values)), p.values)
		k.Equal(t, "records offloaded", proxy.Metric("batchfit_offloaded_records_total"), 1)
		k.Equal(t, "records not stored", proxy.Report().RecordsNotStored, 0)
		return
	}
	k.Must(t, proxy.Reload(settings))
	produce().wantAcknowledged(len(p.values))
	k.Eventually(t, "the records are stored", func() bool { return c.end(topic, 0) >= stored+int64(len(p.values)) })
	k.SameValues(t, valuesOf(c.read(topic, 0)[stored:]), p.values)

	k.Equal(t, "records not stored", finding().RecordsNotStored <= before.RecordsNotStored, true)
	if byClient := before.Options[option].Changes[0].Where != "topic" && finding().State == diagnosis.Active; byClient && !*awaitEnd {
		k.Equal(t, "last seen", finding().LastSeen, before.LastSeen)
		return
	} else if byClient {
		time.Sleep(5 * time.Minute)
	}
	for _, f := range proxy.Report().Findings {
		k.Equal(t, f.Kind+" is active", f.State == diagnosis.Active && f.Kind != "recompression" && f.Kind != "no_journal" && f.Kind != "refused_by_kafka_4", false)
	}
}

// valuesThrough consumes so many records of a topic's first partition through the proxy.
func valuesThrough(t *testing.T, proxy *proxytest.Proxy, topic string, from int64, n int) (values [][]byte) {
	t.Helper()
	consumer, err := kgo.NewClient(kgo.SeedBrokers(proxy.Addr()), kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: {0: kgo.NewOffset().At(from)}}))
	k.Must(t, err)
	defer consumer.Close()
	ctx, cancel := context.WithTimeout(t.Context(), k.Patience)
	defer cancel()
	for len(values) < n {
		fetches := consumer.PollFetches(ctx)
		k.Must(t, fetches.Err())
		fetches.EachRecord(func(r *kgo.Record) { values = append(values, r.Value) })
	}
	return values
}

// change makes a change to the client or its application, in its driver's terms.
func (p *troubledProducer) change(t *testing.T, c diagnosis.Change) {
	driversNames := map[string]string{"Producer.MaxMessageBytes": "MaxMessageBytes", "ProducerBatchMaxBytes": "batch", "Writer.BatchBytes": "BatchBytes"}
	switch {
	case c.Setting == "ProducerBatchCompression":
		p.codec = strings.ToLower(strings.TrimSuffix(c.Value, "Compression()"))
	case strings.Contains(c.Text, "records like these"):
		p.settings = append(slices.Clip(p.settings), "messages="+c.Value)
	case c.Setting != "":
		p.settings = append(slices.Clip(p.settings), cmp.Or(driversNames[c.Setting], c.Setting)+"="+c.Value)
	default:
		k.Contains(t, c.Text, "keep each record")
		most, err := strconv.Atoi(c.Value)
		k.Must(t, err)
		p.values = slices.Clone(p.values)
		for i, value := range p.values {
			p.values[i] = value[:min(len(value), most)]
		}
	}
}

// changeConfig keeps the topic's other configs, which AlterConfigs would reset. Kafka 2.0 has no other way.
func (c cluster) changeConfig(topic, name, value string) {
	c.t.Helper()
	described, err := c.Admin.DescribeTopicConfigs(c.ctx(), topic)
	k.Must(c.t, err)
	configs := []kadm.AlterConfig{{Name: name, Value: &value}}
	for _, old := range described[0].Configs {
		if old.Key != name && (old.Key == "max.message.bytes" || old.Key == "compression.type") {
			configs = append(configs, kadm.AlterConfig{Name: old.Key, Value: old.Value})
		}
	}
	results, err := c.Admin.AlterTopicConfigsState(c.ctx(), configs, topic)
	k.Must(c.t, err)
	k.Must(c.t, results[0].Err)
	settle()
	settle() // and the proxy trusts what it has read for a second
}
