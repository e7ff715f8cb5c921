//go:build integration

package integration

import (
	"fmt"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// slowTap is a tap behind a slow link, so that the proxy has sent the pieces that follow the one at which it acts.
type slowTap struct {
	*k.Tap
	c cluster
	// seed leads through it.
	seed  string
	acted atomic.Bool
}

func (c cluster) slowTapAt(piece int, act func() k.Verdict) *slowTap {
	tap := &slowTap{c: c}
	tap.Tap = k.NewTap(c.t, func(stored int) k.Verdict {
		if stored != piece {
			return k.Pass
		}
		tap.acted.Store(true)
		return act()
	})
	tap.RoundTrip = roundTrip
	tap.seed = tap.For(c.Nodes[0].Address).String()
	return tap
}

// wantPipelined fails the test unless the tap has acted, and five sends but never six have been in flight.
func (tap *slowTap) wantPipelined() {
	tap.c.t.Helper()
	k.Equal(tap.c.t, "the fault was placed", tap.acted.Load(), true)
	k.Equal(tap.c.t, "most sends in flight", tap.MostInFlight(), 5)
}

// forgetfulKafka drops a producer's state within moments if its last records are over an hour old.
var forgetfulKafka = shared(realkafka.Options{Version: "4.4.0", Brokers: 1, Properties: []string{
	"producer.id.expiration.ms=3600000", "producer.id.expiration.check.interval.ms=50",
}})

func backfill(seed uint64, n int) []k.Record {
	return k.Stamped(time.Now().Add(-2*time.Hour), k.Noise(seed, n, 1000))
}

func current(seed uint64, n int) []k.Record { return k.Stamped(time.Now(), k.Noise(seed, n, 1000)) }

func (c cluster) knowsProducer(topic string, producer k.Producer) bool {
	c.t.Helper()
	resp := k.Ask[*kmsg.DescribeProducersResponse](k.Dial(c.t, c.Addr()), &kmsg.DescribeProducersRequest{
		Topics: []kmsg.DescribeProducersRequestTopic{{Topic: topic, Partitions: []int32{0}}},
	}).Topics[0].Partitions[0]
	k.Must(c.t, kerr.ErrorForCode(resp.ErrorCode))
	for _, active := range resp.ActiveProducers {
		if active.ProducerID == producer.ID {
			return true
		}
	}
	return false
}

func (c cluster) waitForgotten(topic string, producer k.Producer) {
	c.t.Helper()
	k.Eventually(c.t, "the broker has forgotten the producer", func() bool { return !c.knowsProducer(topic, producer) })
}

func TestBrokerForgetsAProducerOfOldRecordsAndThenLeavesAHoleForARejectedBatch(t *testing.T) {
	t.Parallel()
	c := forgetfulKafka(t)
	topic, client, live, backfiller := c.topic(tenRecords), k.Dial(t, c.Addr()), c.newProducer(), c.newProducer()
	recent, old := current(1, 40), backfill(2, 40)
	k.WantCode(t, c.produce(client, topic, batchAt(live, 0, recent[:10])), nil)
	k.WantCode(t, c.produce(client, topic, batchAt(backfiller, 0, old[:10])), nil)
	c.waitForgotten(topic, backfiller)

	k.WantCode(t, c.produce(client, topic, batchAt(live, 10, recent[10:30])), kerr.MessageTooLarge)
	k.WantCode(t, c.produce(client, topic, batchAt(live, 30, recent[30:])), kerr.OutOfOrderSequenceNumber)
	k.WantCode(t, c.produce(client, topic, batchAt(backfiller, 10, old[10:30])), kerr.MessageTooLarge)
	k.WantCode(t, c.produce(client, topic, batchAt(backfiller, 30, old[30:])), nil)
	c.wantStored(topic, k.Values(recent[:10], old[:10], old[30:]))
}

// The limit falls below the fourth piece, but not below the short last one, which a broker without the producer's state would
// store if it were in flight.
func TestRejectedPieceLeavesNoHoleInABackfillAndOnlyRecentRecordsArePipelined(t *testing.T) {
	t.Parallel()
	for name, run := range map[string]struct {
		records  func(seed uint64, n int) []k.Record
		forgets  bool
		inFlight int
	}{"old records": {backfill, true, 1}, "recent records": {current, false, 5}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := forgetfulKafka(t)
			topic, producer, third := c.topic(tenRecords), c.newProducer(), k.NewGate(t)
			tap := c.slowTapAt(3, func() k.Verdict { third.Hold(); return k.Pass })
			p := proxytest.Start(t, tap.seed)
			client, records := p.Dial(), run.records(1, 62)
			client.Send(c.request(topic, batchAt(producer, 0, records)))
			<-third.Reached
			if c.setLimit(topic, 5000); run.forgets {
				c.waitForgotten(topic, producer)
			}
			k.Equal(t, "the broker knows the producer", c.knowsProducer(topic, producer), !run.forgets)
			third.Open()

			response := client.Response()
			k.WantCode(t, response, nil)
			k.Equal(t, "offset", response.BaseOffset, 0)
			c.wantStored(topic, k.Values(records))
			k.Equal(t, "a piece was rejected", p.Metric("batchfit_broker_errors_total", "MESSAGE_TOO_LARGE") > 0, true)
			k.Equal(t, "most sends in flight", tap.MostInFlight(), run.inFlight)
		})
	}
}

func TestRealProducersLoseAndDoubleNothingThroughAFaultAmongPipelinedPieces(t *testing.T) {
	t.Parallel()
	faults := map[string]func(c cluster, topic string, p *realkafka.Process) k.Verdict{
		"the connection is cut": func(cluster, string, *realkafka.Process) k.Verdict { return k.Cut },
		"the leader moves":      func(c cluster, topic string, _ *realkafka.Process) k.Verdict { c.moveLeader(topic); return k.Pass },
		"the limit is lowered":  func(c cluster, topic string, _ *realkafka.Process) k.Verdict { c.setLimit(topic, 5000); return k.Pass },
		// The pieces that were in flight reach the broker after that, beside the retry.
		"the proxy is killed": func(c cluster, _ string, p *realkafka.Process) k.Verdict {
			if err := p.Restart(os.Kill); err != nil {
				c.t.Error(err)
			}
			return k.Pass
		},
	}
	for name, fault := range faults {
		for client, start := range strictProducers {
			t.Run(name+"/"+client, func(t *testing.T) {
				t.Parallel()
				c := threeBrokers(t)
				topic, values := c.topic(tenRecords, "message.timestamp.type=LogAppendTime"), lines(0, 1000, 1000)
				var p atomic.Pointer[realkafka.Process]
				tap := c.slowTapAt(24, func() k.Verdict { return fault(c, topic, p.Load()) })
				p.Store(proxyProcess(t, tap.seed))
				start(t, p.Load().Address, topic).send(values...).wantAcknowledged(len(values))
				c.wantStored(topic, values)
				tap.wantPipelined()
			})
		}
	}
}

func TestRetryOfFiveBatchesAfterAKillAmongPipelinedPiecesIsClean(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		// With the four behind it, each of these pieces lies across the end of a batch.
		for i, piece := range []int{11, 14, 23} {
			topic, producer, records := c.topic(tenRecords, "message.timestamp.type=LogAppendTime"), c.newProducer(), current(1, 370)
			starts := []int{0, 5, 125, 130, 250, 370}
			send := func(client *k.Client) *k.Client {
				for i := range 5 {
					client.Send(c.request(topic, batchAt(producer, int32(starts[i]), records[starts[i]:starts[i+1]])))
				}
				return client
			}
			held := k.NewGate(t)
			tap := c.slowTapAt(piece, func() k.Verdict { held.Hold(); return k.Pass })
			p := proxyProcess(t, tap.seed, "--state", []string{t.TempDir(), journalTopic()}[i%2])
			waitForJournal(t, p)
			send(k.Dial(t, p.Address))
			<-held.Reached
			k.Eventually(t, "five sends are in flight", func() bool { return tap.InFlight() == 5 })
			k.Must(t, p.Restart(os.Kill))
			held.Open()

			retry := send(k.Dial(t, p.Address))
			for i := range 5 {
				response := retry.Response()
				k.WantCode(t, response, nil)
				k.Equal(t, "offset", response.BaseOffset, int64(starts[i]))
			}
			c.wantStored(topic, k.Values(records))
			tap.wantPipelined()
			p.Stop(os.Kill)
		}
	})
}

func TestPipelinedTransactionsAreSeenOnceOrNeverThroughAFault(t *testing.T) {
	t.Parallel()
	faults := map[string]func(c cluster, topic string) k.Verdict{
		"the connection is cut": func(cluster, string) k.Verdict { return k.Cut },
		"the limit is lowered":  func(c cluster, topic string) k.Verdict { c.setLimit(topic, 5000); return k.Pass },
	}
	for name, fault := range faults {
		// Java 3.9 uses the old transaction protocol, and 4.4 that of KIP-890.
		for _, version := range []string{"3.9.1", "4.4.0"} {
			t.Run(fmt.Sprint(name, "/Java ", version), func(t *testing.T) {
				t.Parallel()
				c := newKafka(t)
				topic, first, aborted, last := c.topic(tenRecords), lines(0, 400, 1000), lines(400, 200, 1000), lines(600, 200, 1000)
				tap := c.slowTapAt(24, func() k.Verdict { return fault(c, topic) })
				startDriver(t, java(t, version, "Produce"), proxytest.Start(t, tap.seed).Addr(), topic, "none", "transactional.id="+topic, "batch.size=130000", "linger.ms=500").
					call("initTransactions", "beginTransaction").send(first...).call("commitTransaction").
					call("beginTransaction").send(aborted...).call("flush", "abortTransaction").
					call("beginTransaction").send(last...).call("commitTransaction").wantAcknowledged(800)
				k.Eventually(t, "all markers are written", func() bool { return c.end(topic, 0) >= 800+3 })
				c.wantStored(topic, append(first, last...))
				tap.wantPipelined()
			})
		}
	}
}
