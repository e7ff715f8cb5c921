//go:build integration

package integration

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// request returns a Produce request at the newest version that suits both the batch and the broker.
func (c cluster) request(topic string, batches ...k.Batch) *kmsg.ProduceRequest {
	req := k.Produce(topic, batches...)
	if c.isOld() {
		req.Version = min(req.Version, 6)
	}
	return req
}

func (c cluster) produce(client *k.Client, topic string, batch k.Batch) k.Response {
	c.t.Helper()
	client.Send(c.request(topic, batch))
	return client.Response()
}

// formats returns an empty batch of each format and codec that the broker takes.
func (c cluster) formats() []k.Batch {
	var all []k.Batch
	for magic := range int8(3) {
		for codec := range int8(5) {
			if codec == k.Zstd && c.isOld() || magic < 2 && !c.isOld() {
				continue
			}
			all = append(all, k.Batch{Magic: magic, Codec: codec})
			if codec == k.Snappy {
				all = append(all, k.Batch{Magic: magic, Codec: codec, Xerial: true})
			}
		}
	}
	return all
}

func describeFormat(b k.Batch) string {
	return fmt.Sprintf("magic %d, %s, xerial %t", b.Magic, k.Codecs[b.Codec], b.Xerial)
}

// varied returns records that half compress, with keys, nulls, headers and timestamps out of order.
func varied(seed uint64, n int) []k.Record {
	records := k.Noise(seed, n, 400)
	now := time.Now().UnixMilli()
	for i := range records {
		r := &records[i]
		r.Value, r.Timestamp = append(r.Value, bytes.Repeat([]byte("text "), i%160)...), now-int64(i*7919%1000)
		switch i % 5 {
		case 1:
			r.Key = fmt.Append(nil, "key", i)
		case 2:
			r.Key, r.Value = []byte{}, nil
		case 3:
			r.Headers = []kmsg.Header{{Key: "trace", Value: []byte{byte(i)}}, {Key: "null"}}
		}
	}
	return records
}

func TestEveryFormatCodecAndAcksArrivesFaithfully(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		p := proxytest.Start(t, c.Addr())
		client := p.Dial()
		for _, batch := range c.formats() {
			t.Log(describeFormat(batch))
			topic := c.topic("max.message.bytes=20000")
			var sent []k.Record
			for _, acks := range []int16{0, 1, -1} {
				batch.Records = varied(uint64(acks+1), 300)
				req := c.request(topic, batch)
				req.Acks = acks
				if client.Send(req); acks != 0 {
					response := client.Response()
					k.WantCode(t, response, nil)
					k.Equal(t, "offset", response.BaseOffset, int64(len(sent)))
				}
				sent = append(sent, batch.Records...)
			}
			stored := c.read(topic, 0)
			k.Equal(t, "records", len(stored), len(sent))
			for i, got := range stored {
				want := sent[i]
				if batch.Magic < 2 {
					want.Headers = nil
				}
				if batch.Magic == 0 {
					want.Timestamp = got.Timestamp.UnixMilli()
				}
				k.Equal(t, "record", fmt.Sprintf("%#v %#v %v %d", got.Key, got.Value, got.Headers, got.Timestamp.UnixMilli()),
					fmt.Sprintf("%#v %#v %v %d", want.Key, want.Value, want.Headers, want.Timestamp))
				k.Equal(t, "codec", int8(got.Attrs.CompressionType()), batch.Codec)
			}
		}
		k.Equal(t, "split", p.Batches("split"), 3*len(c.formats()))
		k.Equal(t, "broker errors", p.Metric("batchfit_broker_errors_total"), 0)
	})
}

func TestSizeIsCountedToTheByteAsTheBrokerCountsIt(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		for _, batch := range c.formats() {
			if batch.Magic < 2 && batch.Codec != k.None {
				continue // the broker compresses these again, which can only be estimated
			}
			t.Log(describeFormat(batch))
			batch.Records = varied(1, 50)
			p := proxytest.Start(t, c.Addr(), proxytest.Mode(config.Flag))
			k.WantCode(t, c.produce(p.Dial(), c.topic(), batch), nil)
			size := p.Metric("batchfit_batch_size_bytes_sum")
			direct := k.Dial(t, c.Addr())
			k.WantCode(t, c.produce(direct, c.topic(fmt.Sprint("max.message.bytes=", size)), batch), nil)
			k.WantCode(t, c.produce(direct, c.topic(fmt.Sprint("max.message.bytes=", size-1)), batch), kerr.MessageTooLarge)
		}
	})
}

func TestEveryProduceVersionOfTheNewestKafkaIsSplit(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	topic := c.topicOf(2, "max.message.bytes=20000")
	id, client := c.describe(topic).TopicID, proxytest.Start(t, c.Addr()).Dial()
	var large, small []k.Record
	for version := int16(13); version >= 3; version-- { // v13 first, while the proxy does not know the id
		batches := []k.Batch{k.Uncompressed(varied(uint64(version), 100)), k.Uncompressed(varied(0, 2))}
		req := k.Produce(topic, batches...)
		req.Version, req.Topics[0].TopicID = version, id
		for _, response := range k.Ask[*kmsg.ProduceResponse](client, req).Topics[0].Partitions {
			k.WantCode(t, response, nil)
		}
		large, small = append(large, batches[0].Records...), append(small, batches[1].Records...)
	}
	c.wantStored(topic, k.Values(large))
	k.SameValues(t, valuesOf(c.read(topic, 1)), k.Values(small))
}

func TestTopicThatRecompressesIsMeasuredAsStored(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		records := k.Noise(1, 400, 500)
		for i := range records { // gzip halves hexadecimal noise; the other codecs cannot shrink it
			records[i].Value = hex.AppendEncode(nil, records[i].Value)
		}
		for _, stored := range []string{"uncompressed", "snappy", "lz4"} {
			t.Log(stored)
			batch := k.Batch{Magic: 2, Codec: k.Gzip, Records: records}
			topic := c.topic(fmt.Sprint("max.message.bytes=", len(batch.Encode())+100), "compression.type="+stored)
			k.WantCode(t, c.produce(k.Dial(t, c.Addr()), topic, batch), kerr.MessageTooLarge)
			k.WantCode(t, c.produce(proxytest.Start(t, c.Addr()).Dial(), topic, batch), nil)
			c.wantStored(topic, k.Values(records))
		}
	})
}

func TestSegmentSizeLimitsABatchToo(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		topic := c.topic("segment.bytes=1048576", "max.message.bytes=5000000")
		batch := k.Uncompressed(k.Noise(1, 3000, 1000))
		k.WantCode(t, c.produce(k.Dial(t, c.Addr()), topic, batch), kerr.RecordListTooLarge)
		p := proxytest.Start(t, c.Addr())
		k.WantCode(t, c.produce(p.Dial(), topic, batch), nil)
		c.wantStored(topic, k.Values(batch.Records))
		k.Equal(t, "limit", p.Metric("batchfit_topic_limit_bytes", `source="segment"`), 1048576)
	})
}

func TestLimitIsFollowedWhenLoweredAndRaised(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		topic := c.topic("max.message.bytes=100000")
		p := proxytest.Start(t, c.Addr())
		client := p.Dial()
		var sent []k.Record
		produceFive := func() {
			for range 5 {
				batch := k.Uncompressed(k.Noise(uint64(len(sent)), 50, 1000))
				client.Send(c.request(topic, batch))
				sent = append(sent, batch.Records...)
			}
			for range 5 {
				k.WantCode(t, client.Response(), nil)
			}
		}
		produceFive()
		c.setLimit(topic, 20000)
		produceFive()
		k.Equal(t, "limit", p.Metric("batchfit_topic_limit_bytes", `source="topic"`), 20000)
		c.setLimit(topic, 200000)
		settle()
		produceFive()
		k.Equal(t, "limit", p.Metric("batchfit_topic_limit_bytes", `source="topic"`), 200000)
		k.Equal(t, "split", p.Batches("split"), 5)
		c.wantStored(topic, k.Values(sent))
	})
}

func TestClientThatMayNotDescribeConfigsStillGetsThrough(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	for _, limit := range []int{30_000, 1_048_588, 3_000_000} {
		topic := c.topic(fmt.Sprint("max.message.bytes=", limit))
		c.denyConfigs(topic)
		p := proxytest.Start(t, c.Addr())
		client := p.Dial()
		var sent []k.Record
		for i := range uint64(4) {
			batch := k.Uncompressed(k.Noise(i, 5000, 1000))
			k.WantCode(t, c.produce(client, topic, batch), nil)
			sent = append(sent, batch.Records...)
		}
		c.wantStored(topic, k.Values(sent))
		learned := p.Metric("batchfit_topic_limit_bytes", `source="learned"`)
		t.Logf("limit %d: learned %d from %d rejections", limit, learned, p.Metric("batchfit_broker_errors_total"))
		k.Equal(t, "learned closely", learned <= limit && learned > limit*8/10, true)
	}
}

func TestRecordThatTheTopicRejectsLeavesNothingStored(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		topic := c.topic("max.message.bytes=20000", "cleanup.policy=compact")
		records := k.Noise(1, 100, 1000)
		for i := range 99 {
			records[i].Key = []byte{byte(i)}
		}
		k.WantCode(t, c.produce(proxytest.Start(t, c.Addr()).Dial(), topic, k.Uncompressed(records)), kerr.InvalidRecord)
		k.Equal(t, "stored", c.end(topic, 0), 0)
	})
}

func TestFlagAndRejectModesStoreNothingOversized(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		for mode, outcome := range map[config.Mode]string{config.Flag: "flagged", config.Reject: "rejected"} {
			topic := c.topicOf(2, "max.message.bytes=20000")
			p := proxytest.Start(t, c.Addr(), proxytest.Mode(mode))
			resp := k.Ask[*kmsg.ProduceResponse](p.Dial(), c.request(topic, k.Uncompressed(k.Noise(1, 50, 1000)), k.Uncompressed(k.Noise(2, 5, 1000))))
			for _, response := range resp.Topics[0].Partitions {
				k.WantCode(t, response, []*kerr.Error{kerr.MessageTooLarge, nil}[response.Partition])
				k.Equal(t, "stored", c.end(topic, response.Partition), 5*int64(response.Partition))
			}
			p.WantLog(`"outcome":"`+outcome+`"`, `"limit_bytes":20000`, `"limit_source":"topic"`)
		}
	})
}
