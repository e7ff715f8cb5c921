//go:build integration

package integration

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// onlyThrough makes a client fail the test if it dials anything but the proxy.
func onlyThrough(t *testing.T, p *proxytest.Proxy) kgo.Opt {
	return kgo.Dialer(func(ctx context.Context, network, address string) (net.Conn, error) {
		if target, err := net.ResolveTCPAddr(network, address); err != nil || target.Port < p.Port() || target.Port > p.Port()+7 {
			t.Errorf("the client dialled %s, past the proxy", address)
			return nil, net.ErrClosed
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	})
}

// largeBatches makes franz-go send 4 MB at a time, uncompressed, to the partition that a record names.
func largeBatches(more ...kgo.Opt) []kgo.Opt {
	return append(more, kgo.ProducerBatchMaxBytes(4<<20), kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.ProducerLinger(50*time.Millisecond), kgo.RecordPartitioner(kgo.ManualPartitioner()))
}

// batchedRecords is a hook that counts the records which franz-go has appended to batches.
type batchedRecords struct{ atomic.Int64 }

func (b *batchedRecords) OnProduceRecordPartitioned(*kgo.Record, int32) { b.Add(1) }

// accumulate returns a producer that has put all the records in batches and has sent none. Records wait for their topic's
// metadata outside any batch, so a flush straight after Produce can send part of a batch.
func (c cluster) accumulate(address string, records []*kgo.Record, promise func(*kgo.Record, error), options ...kgo.Opt) *kgo.Client {
	c.t.Helper()
	var batched batchedRecords
	producer := c.client(address, largeBatches(append(options, kgo.ManualFlushing(), kgo.WithHooks(&batched))...)...)
	for _, record := range records {
		producer.Produce(c.ctx(), record, promise)
	}
	k.Eventually(c.t, "the records are in batches", func() bool { return batched.Load() == int64(len(records)) })
	return producer
}

func toRecords(topic string, partition int32, values [][]byte) []*kgo.Record {
	records := make([]*kgo.Record, len(values))
	for i, value := range values {
		records[i] = &kgo.Record{Topic: topic, Partition: partition, Value: value}
	}
	return records
}

func (c cluster) consume(consumer *kgo.Client, n int) [][]byte {
	c.t.Helper()
	var values [][]byte
	for len(values) < n {
		fetches := consumer.PollFetches(c.ctx())
		k.Must(c.t, fetches.Err())
		values = append(values, valuesOf(fetches.Records())...)
	}
	return values
}

func TestClientsFollowALeaderWithoutLeavingTheProxy(t *testing.T) {
	t.Parallel()
	c := threeBrokers(t)
	topic := c.topic("max.message.bytes=100000")
	p := proxytest.Start(t, c.Addr())
	producer := c.client(p.Addr(), largeBatches(onlyThrough(t, p))...)
	consumer := c.client(p.Addr(), onlyThrough(t, p), kgo.ConsumeTopics(topic), kgo.ConsumerGroup(topic), kgo.FetchMaxWait(100*time.Millisecond))
	var sent [][]byte
	for round := range 4 {
		values := lines(1000*round, 1000, 1000)
		k.Must(t, producer.ProduceSync(c.ctx(), toRecords(topic, 0, values)...).FirstErr())
		k.SameValues(t, c.consume(consumer, len(values)), values)
		sent = append(sent, values...)
		c.moveLeader(topic)
	}
	c.wantStored(topic, sent)
	k.Equal(t, "the producer met the old leader", p.Metric("batchfit_broker_errors_total", "NOT_LEADER") > 0, true)
}

func TestAdminCallsTransactionsAndGroupsPass(t *testing.T) {
	t.Parallel()
	for name, kafka := range map[string]func(*testing.T) cluster{"one old broker": oldKafka, "three new brokers": threeBrokers} {
		t.Run(name, func(t *testing.T) {
			c := kafka(t)
			p := proxytest.Start(t, c.Addr())
			admin, topic := kadm.NewClient(c.client(p.Addr(), onlyThrough(t, p))), fmt.Sprint("made-through-", p.Port())
			_, err := admin.CreateTopic(c.ctx(), 3, 1, map[string]*string{"max.message.bytes": new("100000")}, topic)
			k.Must(t, err)

			producer := c.client(p.Addr(), largeBatches(onlyThrough(t, p), kgo.TransactionalID(topic))...)
			for _, end := range []kgo.TransactionEndTry{kgo.TryAbort, kgo.TryCommit} {
				k.Must(t, producer.BeginTransaction())
				for partition := range int32(3) {
					k.Must(t, producer.ProduceSync(c.ctx(), toRecords(topic, partition, lines(0, 500, 1000))...).FirstErr())
				}
				k.Must(t, producer.EndTransaction(c.ctx(), end))
			}

			consumer := c.client(p.Addr(), onlyThrough(t, p), kgo.ConsumeTopics(topic), kgo.ConsumerGroup(topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
			k.Equal(t, "records consumed", len(c.consume(consumer, 1500)), 1500)
			k.Must(t, consumer.CommitUncommittedOffsets(c.ctx()))
			offsets, err := admin.FetchOffsets(c.ctx(), topic)
			k.Must(t, err)
			k.Equal(t, "partitions committed", len(offsets[topic]), 3)
			c.wantStored(topic, lines(0, 500, 1000))
			k.Equal(t, "batches were split", p.Batches("split") >= 6, true)
		})
	}
}
