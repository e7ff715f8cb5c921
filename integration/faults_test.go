//go:build integration

package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// Faults are placed at a chosen piece by a tap between the proxy and the brokers. At this limit, a batch of 120
// records of 1000 bytes takes twelve pieces.
const tenRecords = "max.message.bytes=10500"

// tapAt returns a seed address that leads through a tap, which acts when the given piece has been stored.
func (c cluster) tapAt(piece int, act func() k.Verdict) string {
	return k.NewTap(c.t, func(stored int) k.Verdict {
		if stored == piece {
			return act()
		}
		return k.Pass
	}).For(c.Nodes[0].Address).String()
}

func cut() k.Verdict   { return k.Cut }
func stall() k.Verdict { return k.Stall }

// newProducer returns the state of a new idempotent producer.
func (c cluster) newProducer() k.Producer {
	c.t.Helper()
	id, epoch, err := c.client(c.Addr()).ProducerID(c.ctx())
	k.Must(c.t, err)
	return k.Producer{ID: id, Epoch: epoch}
}

func batchAt(producer k.Producer, sequence int32, records []k.Record) k.Batch {
	producer.Sequence = sequence
	return k.Batch{Magic: 2, Producer: &producer, Records: records}
}

// proxyProcess starts the real binary. Unless the flags say otherwise, it has a journal in a folder of its own.
func proxyProcess(t testing.TB, brokers string, flags ...string) *realkafka.Process {
	t.Helper()
	return proxyProcessAt(t, realkafka.FreeAddress(brokerPorts), brokers, flags...)
}

const brokerPorts = 7

func proxyProcessAt(t testing.TB, address, brokers string, flags ...string) *realkafka.Process {
	t.Helper()
	return proxyProcessWith(t, nil, address, brokers, flags...)
}

// proxyProcessWith also gives it variables, each as NAME=VALUE.
func proxyProcessWith(t testing.TB, env []string, address, brokers string, flags ...string) *realkafka.Process {
	t.Helper()
	p := &realkafka.Process{Address: address, LogFile: filepath.Join(t.TempDir(), "log")}
	p.Args = slices.Concat([]string{"env"}, env, batchfit(t), []string{"serve", "--brokers", brokers, "--listen", address, "--broker-ports", fmt.Sprint(brokerPorts), "--admin", "127.0.0.1:0", "--state", t.TempDir()}, flags)
	k.Must(t, p.Restart(os.Kill))
	t.Cleanup(func() {
		if p.Stop(os.Kill); t.Failed() {
			t.Logf("the end of the proxy's log:\n%s", p.Output(8000))
		}
	})
	return p
}

func TestRetryAfterALostResponseToAnyPieceStoresNothingTwice(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		for piece := 1; piece <= 12; piece++ {
			topic, batch := c.topic(tenRecords), batchAt(c.newProducer(), 0, k.Noise(1, 120, 1000))
			p := proxytest.Start(t, c.tapAt(piece, cut))
			first := p.Dial()
			first.Send(c.request(topic, batch))
			first.WantClosed()
			k.Equal(t, "stored before the retry", c.end(topic, 0), int64(10*piece))

			response := c.produce(p.Dial(), topic, batch)
			k.WantCode(t, response, nil)
			k.Equal(t, "offset", response.BaseOffset, 0)
			c.wantStored(topic, k.Values(batch.Records))
			p.Stop()
		}
	})
}

func TestFiveBatchesAreRetriedWhileTheOldConnectionStillLives(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		topic, producer, records := c.topic(tenRecords), c.newProducer(), k.Noise(1, 370, 1000)
		var requests []kmsg.Request
		starts := []int{0, 5, 125, 130, 250, 370}
		for i := range 5 {
			requests = append(requests, c.request(topic, batchAt(producer, int32(starts[i]), records[starts[i]:starts[i+1]])))
		}
		p := proxytest.Start(t, c.tapAt(22, stall))
		p.Dial().Send(requests...)
		k.Eventually(t, "the fourth batch is half stored", func() bool { return c.end(topic, 0) == 210 })

		second := p.Dial()
		second.Send(requests...)
		for i := range 5 {
			response := second.Response()
			k.WantCode(t, response, nil)
			k.Equal(t, "offset", response.BaseOffset, int64(starts[i]))
		}
		c.wantStored(topic, k.Values(records))
		k.Equal(t, "recovered", p.Metric("batchfit_recovered_batches_total"), 4)
	})
}

func TestRetryAfterAKillWithoutAJournalGoesOnFromThePieceThatTheBrokerRemembers(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		for _, piece := range []int{2, 8, 12} {
			topic, batch := c.topic(tenRecords), batchAt(c.newProducer(), 0, k.Noise(1, 120, 1000))
			p := proxyProcess(t, c.tapAt(piece, stall), "--state", "none")
			k.Dial(t, p.Address).Send(c.request(topic, batch))
			k.Eventually(t, "the piece is stored", func() bool { return c.end(topic, 0) == int64(10*piece) })
			k.Must(t, p.Restart(os.Kill))

			response := c.produce(k.Dial(t, p.Address), topic, batch)
			k.WantCode(t, response, nil)
			k.Equal(t, "offset", response.BaseOffset, 0)
			c.wantStored(topic, k.Values(batch.Records))
		}
	})
}

func TestRetryAfterARestartWithoutAJournalIsAnErrorWhereNothingCanBeProved(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		topic, batch := c.topic(tenRecords, "message.timestamp.type=LogAppendTime"), batchAt(c.newProducer(), 0, k.Noise(1, 120, 1000))
		k.WantCode(t, c.produce(proxytest.Start(t, c.Addr()).Dial(), topic, batch), nil)
		k.WantCode(t, c.produce(proxytest.Start(t, c.Addr()).Dial(), topic, batch), kerr.OutOfOrderSequenceNumber)
		c.wantStored(topic, k.Values(batch.Records))
	})
}

func TestOtherRecordsUnderUsedSequenceNumbersAreNeverAcknowledged(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		topic, producer := c.topic(tenRecords), c.newProducer()
		p := proxytest.Start(t, c.tapAt(3, cut))
		first, records := p.Dial(), k.Noise(1, 120, 1000)
		first.Send(c.request(topic, batchAt(producer, 0, records)))
		first.WantClosed()

		others := k.Noise(2, 120, 1000)
		for i := range others {
			others[i].Timestamp += 5000
		}
		k.WantCode(t, c.produce(k.Dial(t, c.Addr()), topic, batchAt(producer, 0, others[:10])), nil) // the broker is fooled
		for _, proxy := range []*proxytest.Proxy{p, proxytest.Start(t, c.Addr())} {                  // the second has no ledger
			for _, batch := range []k.Batch{batchAt(producer, 0, others), batchAt(producer, 0, others[:10]), batchAt(producer, 20, others[:10])} {
				k.WantCode(t, c.produce(proxy.Dial(), topic, batch), kerr.OutOfOrderSequenceNumber)
			}
		}
		c.wantStored(topic, k.Values(records[:30]))
	})
}

func TestTrueGapsFencedProducersAndNewTopicsAreNotAcknowledgedFromTheLedger(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	topic, producer, records := c.topic(tenRecords), c.newProducer(), k.Noise(1, 120, 1000)
	client := proxytest.Start(t, c.Addr()).Dial()
	k.WantCode(t, c.produce(client, topic, batchAt(producer, 0, records)), nil)
	k.WantCode(t, c.produce(client, topic, batchAt(producer, 130, records)), kerr.OutOfOrderSequenceNumber)

	_, err := c.Admin.DeleteTopic(c.ctx(), topic)
	k.Must(t, err)
	settle()
	_, err = c.Admin.CreateTopic(c.ctx(), 1, 1, map[string]*string{"max.message.bytes": new("10500")}, topic)
	k.Must(t, err)
	settle()
	k.WantCode(t, c.produce(client, topic, batchAt(producer, 0, records)), nil)
	c.wantStored(topic, k.Values(records))

	successor := producer
	successor.Epoch++
	k.WantCode(t, c.produce(k.Dial(t, c.Addr()), topic, batchAt(successor, 0, records[:1])), nil)
	k.WantCode(t, c.produce(client, topic, batchAt(producer, 0, records)), kerr.InvalidProducerEpoch)
}

// strictProducers fail on an out-of-order error, or show it by writing records twice.
var strictProducers = map[string]func(t *testing.T, bootstrap, topic string) *driver{
	"Java": func(t *testing.T, bootstrap, topic string) *driver {
		return startDriver(t, java(t, "4.4.0", "Produce"), bootstrap, topic, "none", "batch.size=130000", "linger.ms=500", "request.timeout.ms=5000",
			"delivery.timeout.ms=300000", "max.block.ms=300000", "client.id="+topic)
	},
	"librdkafka": func(t *testing.T, bootstrap, topic string) *driver {
		return startDriver(t, librdkafka(t), "produce", bootstrap, topic, "lz4", "enable.idempotence=true", "batch.size=130000", "linger.ms=500",
			"socket.timeout.ms=5000", "request.timeout.ms=4000", "reconnect.backoff.max.ms=500", "client.id="+topic)
	},
	"franz-go": func(t *testing.T, bootstrap, topic string) *driver {
		return startDriver(t, goClients(t), "franz-go", "produce", bootstrap, topic, "zstd", "batch=130000")
	},
}

func TestRealProducersLoseAndDoubleNothingThroughAFaultAtAPiece(t *testing.T) {
	t.Parallel()
	faults := map[string]func(c cluster, topic string) k.Verdict{
		"the response is lost": func(cluster, string) k.Verdict { return k.Cut },
		"the client times out": func(cluster, string) k.Verdict { return k.Stall },
		"the leader moves":     func(c cluster, topic string) k.Verdict { c.moveLeader(topic); return k.Pass },
		"the limit is lowered": func(c cluster, topic string) k.Verdict { c.setLimit(topic, 5000); return k.Pass },
		"the limit is raised":  func(c cluster, topic string) k.Verdict { c.setLimit(topic, 500000); settle(); return k.Cut },
	}
	for name, fault := range faults {
		for client, start := range strictProducers {
			t.Run(name+"/"+client, func(t *testing.T) {
				t.Parallel()
				c := threeBrokers(t)
				topic, values := c.topic(tenRecords), lines(0, 1000, 1000)
				p := proxytest.Start(t, c.tapAt(8, func() k.Verdict { return fault(c, topic) }))
				start(t, p.Addr(), topic).send(values...).wantAcknowledged(len(values))
				c.wantStored(topic, values)
			})
		}
	}
}

func TestTransactionsSurviveALostResponse(t *testing.T) {
	t.Parallel()
	// Java 3.9 uses the old transaction protocol, and 4.4 that of KIP-890.
	for _, version := range []string{"3.9.1", "4.4.0"} {
		t.Run("Java "+version, func(t *testing.T) {
			t.Parallel()
			c := newKafka(t)
			topic, values := c.topic(tenRecords), lines(0, 600, 1000)
			p := proxytest.Start(t, c.tapAt(8, cut))
			startDriver(t, java(t, version, "Produce"), p.Addr(), topic, "none", "transactional.id="+topic, "batch.size=130000", "linger.ms=500").
				call("initTransactions", "beginTransaction").send(values...).call("commitTransaction").wantAcknowledged(len(values))
			c.waitStored(topic, values)
			k.Equal(t, "recovered", p.Metric("batchfit_recovered_batches_total"), 1)
		})
	}
}

func TestQuotaThatOutlastsTheRequestLosesAndDoublesNothing(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	topic, values := c.topic(tenRecords), lines(0, 600, 1000)
	_, err := c.Admin.AlterClientQuotas(c.ctx(), []kadm.AlterClientQuotaEntry{{
		Entity: kadm.ClientQuotaEntity{{Type: "client-id", Name: &topic}},
		Ops:    []kadm.AlterClientQuotaOp{{Key: "producer_byte_rate", Value: 30_000}},
	}})
	k.Must(t, err)
	settle()
	p := proxytest.Start(t, c.Addr())
	producer := c.client(p.Addr(), largeBatches(kgo.ClientID(topic), kgo.ProduceRequestTimeout(2e9), kgo.RequestTimeoutOverhead(time.Second), kgo.StopProducerOnDataLossDetected())...)
	k.Must(t, producer.ProduceSync(c.ctx(), toRecords(topic, 0, values)...).FirstErr())
	c.wantStored(topic, values)
	k.Equal(t, "deliveries stopped when the client gave up", p.Metric("batchfit_failed_batches_total", "REQUEST_TIMED_OUT") > 0, true)
}

func TestBrokerRestartAtAPieceLosesAndDoublesNothing(t *testing.T) {
	t.Parallel()
	c := shared(realkafka.Options{Version: "4.4.0", Brokers: 1, Properties: []string{"broker.session.timeout.ms=3000", "broker.heartbeat.interval.ms=500"}})(t)
	for _, signal := range []os.Signal{os.Interrupt, os.Kill} {
		topic, values := c.topic(tenRecords), lines(0, 1000, 1000)
		p := proxytest.Start(t, c.tapAt(8, func() k.Verdict {
			if err := c.Nodes[0].Restart(signal); err != nil {
				t.Error(err)
			}
			return k.Cut
		}))
		strictProducers["librdkafka"](t, p.Addr(), topic).send(values...).wantAcknowledged(len(values))
		c.wantStored(topic, values)
		k.Contains(t, strings.Join(p.Series("batchfit_recovered_batches_total"), ""), fmt.Sprintf("%q", topic))
	}
}

func TestRollingRestartUnderLoadLosesAndDoublesNothingEvenWithoutIdempotence(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	topic := c.topic(tenRecords)
	p := proxyProcess(t, c.Addr(), "--grace", "300ms")
	producer := startDriver(t, java(t, "4.4.0", "Produce"), p.Address, topic, "none", "batch.size=130000", "linger.ms=20", "enable.idempotence=false",
		"max.in.flight.requests.per.connection=1")
	var restarts sync.WaitGroup
	var done atomic.Bool
	restarts.Go(func() {
		defer done.Store(true)
		for range 5 {
			before := len(producer.printed("ok"))
			k.Eventually(t, "records flow", func() bool { return len(producer.printed("ok")) > before+500 })
			if err := p.Restart(syscall.SIGTERM); err != nil {
				t.Error(err)
			}
		}
	})
	var sent [][]byte
	for ; !done.Load(); time.Sleep(20 * time.Millisecond) {
		producer.send(lines(len(sent), 100, 1000)...)
		sent = append(sent, lines(len(sent), 100, 1000)...)
	}
	restarts.Wait()
	producer.wantAcknowledged(len(sent))
	c.wantStored(topic, sent)
}

func TestApplicationThatIsStillFlushingOutlivesSIGTERM(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	topic, values := c.topic(tenRecords), lines(0, 500, 1000)
	p := proxyProcess(t, c.Addr())
	producer := c.client(p.Address, largeBatches()...)
	k.Must(t, producer.ProduceSync(c.ctx(), toRecords(topic, 0, values[:1])...).FirstErr())
	var stopping sync.WaitGroup
	stopping.Go(func() { p.Stop(syscall.SIGTERM) })
	k.Eventually(t, "the grace period has begun", func() bool { return strings.Contains(p.Output(1000), "draining") })
	k.Must(t, producer.ProduceSync(c.ctx(), toRecords(topic, 0, values[1:])...).FirstErr())
	producer.Close()
	stopping.Wait()
	c.wantStored(topic, values)
	k.Contains(t, p.Output(1000), `"stopped"`)
}
