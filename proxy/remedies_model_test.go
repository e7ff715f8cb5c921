//go:build !race

package proxy_test

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// This file models what remedies change: the settings of client libraries, and the configs of a topic.

// library is what a client library's own docs say of its settings.
type library struct {
	name, clientID string
	// software and version are given in ApiVersions, unless they are empty.
	software, version string
	// batchCaps bound a batch, and a larger record goes alone. RecordCaps bound a record before compression.
	batchCaps, recordCaps []string
	// countsCompressed is true if its caps apply to a batch's compressed size.
	countsCompressed bool
	// least holds the lowest value that a setting takes.
	least map[string]int
	// compression is a setting, and codecs its values in the order of the codecs' numbers.
	compression string
	codecs      []string
}

var (
	javaLibrary = library{
		name: "Java", clientID: "producer-1", batchCaps: []string{"batch.size"}, recordCaps: []string{"max.request.size"}, countsCompressed: true,
		compression: "compression.type", codecs: k.Codecs,
	}
	oldLibrdkafka = library{
		name: "librdkafka", clientID: "rdkafka", batchCaps: []string{"message.max.bytes"}, recordCaps: []string{"message.max.bytes"},
		least: map[string]int{"message.max.bytes": 1000}, compression: "compression.codec", codecs: k.Codecs,
	}
	saramaLibrary = library{
		name: "Sarama", clientID: "sarama", batchCaps: []string{"Producer.MaxMessageBytes", "sarama.MaxRequestSize"}, recordCaps: []string{"Producer.MaxMessageBytes"},
		compression: "Producer.Compression", codecs: []string{"CompressionNone", "CompressionGZIP", "CompressionSnappy", "CompressionLZ4", "CompressionZSTD"},
	}
	libraries = []library{
		javaLibrary, javaLibrary.renamed("", ""), javaLibrary.renamed("apache-kafka-java", "7.6.0-ccs"),
		oldLibrdkafka, oldLibrdkafka.renamed("", ""), oldLibrdkafka.renamed("librdkafka", "1.4.4"),
		{
			name: "librdkafka", clientID: "billing", software: "confluent-kafka-python", version: "2.6.0-rdkafka-2.6.0",
			batchCaps: []string{"batch.size", "message.max.bytes"}, recordCaps: []string{"message.max.bytes"},
			least: oldLibrdkafka.least, compression: "compression.codec", codecs: k.Codecs,
		},
		saramaLibrary, saramaLibrary.renamed("", ""),
		{
			name: "franz-go", clientID: "billing", software: "kgo", version: "v1.20.6",
			batchCaps: []string{"ProducerBatchMaxBytes", "BrokerMaxWriteBytes"}, recordCaps: []string{"ProducerBatchMaxBytes"},
			least:       map[string]int{"ProducerBatchMaxBytes": 512, "BrokerMaxWriteBytes": 1024},
			compression: "ProducerBatchCompression", codecs: []string{"NoCompression()", "GzipCompression()", "SnappyCompression()", "Lz4Compression()", "ZstdCompression()"},
		},
		{
			name: "kafka-go", batchCaps: []string{"Writer.BatchBytes"}, recordCaps: []string{"Writer.BatchBytes"},
			compression: "Writer.Compression", codecs: []string{"0", "kafka.Gzip", "kafka.Snappy", "kafka.Lz4", "kafka.Zstd"},
		},
		{
			name: "kafka-python", clientID: "kafka-python-producer-1", batchCaps: []string{"batch_size"}, recordCaps: []string{"max_request_size"},
			compression: "compression_type", codecs: []string{"None", "gzip", "snappy", "lz4", "zstd"},
		},
		{name: "KafkaJS", clientID: "kafkajs", compression: "compression", codecs: []string{"CompressionTypes.None", "CompressionTypes.GZIP"}},
	}
)

// renamed gives it a client id of the application's own.
func (l library) renamed(software, version string) library {
	l.clientID, l.software, l.version = "billing", software, version
	return l
}

func (l library) String() string {
	return strings.Join(strings.Fields(l.name+" "+l.version+" as "+cmp.Or(l.clientID, "nobody")), " ")
}

// modelProducer batches records as its library does.
type modelProducer struct {
	library
	codec    int8
	acks     int16
	settings map[string]int
	// mostRecords and mostBytes bound what the application passes in one call.
	mostRecords, mostBytes int
}

// set fails the test if the library lacks the setting, or would not take the value.
func (p *modelProducer) set(t *testing.T, name, value string) {
	t.Helper()
	if name == p.compression {
		k.Equal(t, p.name+" has the codec "+value, slices.Contains(p.codecs, value), true)
		p.codec = int8(slices.Index(p.codecs, value))
		return
	}
	bytes, err := strconv.Atoi(value)
	k.Must(t, err)
	k.Equal(t, p.name+" has the setting "+name, slices.Contains(slices.Concat(p.batchCaps, p.recordCaps), name), true)
	k.Equal(t, p.name+" takes "+value, bytes >= max(p.least[name], 1), true)
	p.settings[name] = bytes
}

func (p *modelProducer) isOver(settings []string, bytes int) bool {
	return slices.ContainsFunc(settings, func(name string) bool { return p.settings[name] > 0 && bytes > p.settings[name] })
}

// batches leaves out the records that the library rejects.
func (p *modelProducer) batches(records []k.Record) (all []k.Batch) {
	for _, r := range records {
		if p.isOver(p.recordCaps, len(k.Uncompressed([]k.Record{r}).Encode())) {
			continue
		}
		if last := len(all) - 1; last >= 0 && p.hasRoom(append(slices.Clip(all[last].Records), r)) {
			all[last].Records = append(all[last].Records, r)
		} else {
			all = append(all, k.Batch{Magic: 2, Codec: p.codec, Records: []k.Record{r}})
		}
	}
	return all
}

func (p *modelProducer) hasRoom(records []k.Record) bool {
	if len(p.settings) == 0 && p.mostRecords == 0 && p.mostBytes == 0 {
		return true
	}
	batch := k.Uncompressed(records)
	if p.countsCompressed {
		batch.Codec = p.codec
	}
	bytes := len(batch.Encode())
	return !p.isOver(p.batchCaps, bytes) && len(records) <= cmp.Or(p.mostRecords, len(records)) && bytes <= cmp.Or(p.mostBytes, bytes)
}

// modelCluster is a broker that applies the topic configs which remedies change, and socket.request.max.bytes.
type modelCluster struct {
	*k.Broker
}

const requestLimitConfig = "socket.request.max.bytes"

func (c modelCluster) configure(name, value string) {
	c.Set(func(s *k.BrokerState) {
		if name == "max.message.bytes" {
			s.Limit, _ = strconv.Atoi(value)
		} else {
			s.Configs[name] = value
		}
	})
}

func (c modelCluster) validate(e *k.Exchange) {
	if e.Key != kmsg.Produce {
		return
	}
	batch, _ := k.Decode(e.Produce().Topics[0].Partitions[0].Records)
	if len(batch.Records) == 0 { // a probe, which the broker rejects by itself
		return
	}
	c.Set(func(s *k.BrokerState) {
		isOver := func(config string, n int) bool {
			most, err := strconv.Atoi(s.Configs[config])
			return err == nil && n > most
		}
		if codec := slices.Index(k.Codecs, strings.Replace(s.Configs["compression.type"], "uncompressed", "none", 1)); codec >= 0 {
			batch.Codec = int8(codec)
		}
		switch stored := len(batch.Encode()); {
		case isOver(requestLimitConfig, len(e.Frame)):
			e.Hangup = true
		case stored > s.Limit:
			e.Reject(kerr.MessageTooLarge)
		case isOver("segment.bytes", stored):
			e.Reject(kerr.RecordListTooLarge)
		case s.Configs["cleanup.policy"] == "compact" && slices.ContainsFunc(batch.Records, func(r k.Record) bool { return r.Key == nil }):
			e.Reject(kerr.InvalidRecord)
		case s.Configs["message.timestamp.type"] != "LogAppendTime" && isOver("message.timestamp.after.max.ms", int(batch.Records[0].Timestamp-time.Now().UnixMilli())):
			e.Reject(kerr.InvalidTimestamp)
		}
	})
}
