//go:build integration

package integration

import (
	"fmt"
	"io"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/check"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// Situations in which a proxy could do worse than none.

func TestKafkaNodeWithItsTimeoutOf100MillisecondsStoresEverythingOnce(t *testing.T) {
	t.Parallel()
	c := oldKafka(t)
	values := lines(0, 40_000, 300)
	topic := c.topicOf(4)
	direct := startDriver(t, node(t, "with_kafka_node.js"), "produce", c.Addr(), topic, "4").send(values...).finish()
	k.Equal(t, "errors without the proxy", len(direct.printed("error")), len(values))

	// The tap makes sure that the pieces take longer than the timeout.
	topic = c.topicOf(4)
	p := proxytest.Start(t, c.tapAt(1, func() k.Verdict { time.Sleep(300 * time.Millisecond); return k.Pass }))
	startDriver(t, node(t, "with_kafka_node.js"), "produce", p.Addr(), topic, "4").send(values...).wantAcknowledged(len(values))
	for partition, run := range slices.Collect(slices.Chunk(values, 10_000)) {
		k.SameValues(t, valuesOf(c.read(topic, int32(partition))), run)
	}
}

func TestRuleAppliesToRequestsThatQueueBeforeTheirTopicIDIsKnown(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	topic, producer, records := c.topic(tenRecords), c.newProducer(), k.Noise(1, 360, 1000)
	id := c.describe(topic).TopicID
	client := proxytest.Start(t, c.Addr(), func(cfg *config.Config) {
		cfg.Mode, cfg.Rules = config.Flag, []config.Rule{{Topic: topic, Mode: config.Split}}
	}).Dial()
	var requests []kmsg.Request
	for from := 0; from < len(records); from += 120 {
		req := k.Produce("", batchAt(producer, int32(from), records[from:from+120]))
		req.Version, req.Topics[0].TopicID = 13, id
		requests = append(requests, req)
	}
	client.Send(requests...)
	for range requests {
		k.WantCode(t, client.Response(), nil)
	}
	c.wantStored(topic, k.Values(records))
}

func TestWritesNeverMoveToASecondClusterWhenTheFirstDies(t *testing.T) {
	t.Parallel()
	first, second := shared(realkafka.Options{Version: "4.4.0", Brokers: 1})(t), newKafka(t)
	const topic = "in-both-clusters"
	for _, c := range []cluster{first, second} {
		_, err := c.Admin.CreateTopic(c.ctx(), 1, 1, nil, topic)
		k.Must(t, err)
	}
	cfg := config.Default()
	cfg.Brokers = []string{first.Addr(), second.Addr()}
	k.Contains(t, fmt.Sprint(check.Run(t.Context(), cfg, "", io.Discard)), "more than one cluster")

	p := proxytest.Start(t, first.Addr()+","+second.Addr())
	p.WantLog("serving this cluster", first.Addr())
	producer := first.client(p.Addr(), kgo.DisableIdempotentWrite(), kgo.RecordDeliveryTimeout(5*time.Second))
	k.Must(t, producer.ProduceSync(first.ctx(), &kgo.Record{Topic: topic}).FirstErr())
	first.Nodes[0].Stop(os.Kill)
	k.Equal(t, "the write fails", producer.ProduceSync(first.ctx(), &kgo.Record{Topic: topic}).FirstErr() != nil, true)
	k.Equal(t, "records in the second cluster", second.end(topic, 0), 0)
	p.WantLog("rejecting a broker", second.Addr())
	k.Equal(t, "finding", p.Report().Findings[0].Kind, "another_cluster")
}

func TestWithoutAcksABatchOverALimitThatWasJustLoweredIsStored(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		// The proxy trusts the old limit for a second. On a busy machine, lowering it can take longer.
		k.Eventually(t, "the proxy has met a limit that it had not seen", func() bool {
			topic, records := c.topic(), k.Noise(1, 100, 1000)
			p := proxytest.Start(t, c.Addr())
			client := p.Dial()
			send := func(records []k.Record) {
				req := c.request(topic, k.Uncompressed(records))
				req.Acks = 0
				client.Send(req)
			}
			send(records[:50])
			c.waitStored(topic, k.Values(records[:50]))
			c.setLimit(topic, 10_500)
			send(records[50:])
			c.waitStored(topic, k.Values(records))
			k.Eventually(t, "the batch is counted", func() bool { return p.Batches("split") == 1 })
			return p.Metric("batchfit_broker_errors_total", "MESSAGE_TOO_LARGE") == 1
		})
	})
}

// Kafka 2.0 does not check that a batch's transaction is still open, as Kafka 4 does.
func TestPiecesOfAnAbortedTransactionAreNotCommittedWithTheNext(t *testing.T) {
	t.Parallel()
	c := oldKafka(t)
	topic := c.topic(tenRecords)
	producerID, epoch, err := c.client(c.Addr(), kgo.TransactionalID(topic)).ProducerID(c.ctx())
	k.Must(t, err)
	producer := k.Producer{ID: producerID, Epoch: epoch, Transactional: true}
	piece := k.NewGate(t)
	tap := c.slowTapAt(3, func() k.Verdict { piece.Hold(); return k.Pass })
	p := proxytest.Start(t, tap.seed)
	coordinator, leader := p.Dial(), p.Dial()
	begin := func() {
		k.Eventually(t, "the transaction has begun", func() bool {
			return k.Ask[*kmsg.AddPartitionsToTxnResponse](coordinator, &kmsg.AddPartitionsToTxnRequest{
				TransactionalID: topic, ProducerID: producerID, ProducerEpoch: epoch, Topics: []kmsg.AddPartitionsToTxnRequestTopic{{Topic: topic, Partitions: []int32{0}}},
			}).Topics[0].Partitions[0].ErrorCode == 0
		})
	}
	send := func(sequence int32, records []k.Record) {
		req := c.request(topic, batchAt(producer, sequence, records))
		req.TransactionID = &topic
		leader.Send(req)
	}
	end := &kmsg.EndTxnRequest{TransactionalID: topic, ProducerID: producerID, ProducerEpoch: epoch}

	begin()
	send(0, k.Noise(1, 120, 1000))
	<-piece.Reached
	const sent = 10 * (2 + 5)
	settle() // the second piece's response is still on the link
	k.Eventually(t, "the third piece has four behind it", func() bool { return tap.InFlight() == 5 })
	coordinator.Send(end) // as KafkaJS does: it has given the batch up, and leaves its connection open
	settle()
	k.Equal(t, "offsets while the abort waits for the pieces", c.end(topic, 0), 30)
	piece.Open()
	k.Equal(t, "the abort's error", k.Receive[*kmsg.EndTxnResponse](coordinator).ErrorCode, 0)
	begin()
	k.WantCode(t, leader.Response(), kerr.RequestTimedOut)

	next := k.Noise(2, 25, 1000)
	send(sent, next)
	k.WantCode(t, leader.Response(), nil)
	end.Commit = true
	k.Equal(t, "the commit's error", k.Ask[*kmsg.EndTxnResponse](coordinator, end).ErrorCode, 0)
	k.Eventually(t, "both markers are written", func() bool { return c.end(topic, 0) == sent+1+25+1 })
	c.wantStored(topic, k.Values(next))
}
