//go:build integration

package integration

import (
	"fmt"
	"math"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

var timestampTypes = []string{"CreateTime", "LogAppendTime"}

// sixRecords makes the strict producers' batches take over twenty pieces.
const sixRecords = "max.message.bytes=6500"

// withoutEcho is tapAt for a broker that echoes no timestamp for a duplicate.
func (c cluster) withoutEcho(decide func(stored int) k.Verdict) string {
	tap := k.NewTap(c.t, decide)
	tap.NoEcho = true
	return tap.For(c.Nodes[0].Address).String()
}

func pass(int) k.Verdict { return k.Pass }

func TestSequenceNumbersThatAreUsedAgainAfterTheProxyForgotAreNeverFalselyAcknowledged(t *testing.T) {
	t.Parallel()
	forgetters := map[string]func(c cluster, p *realkafka.Process){
		"SIGTERM": func(c cluster, p *realkafka.Process) { k.Must(c.t, p.Restart(syscall.SIGTERM)) },
		"eviction": func(c cluster, p *realkafka.Process) {
			topic, client := c.topic(tenRecords), k.Dial(c.t, p.Address)
			for id := range int64(2100) { // more than linger after their eviction
				k.WantCode(c.t, c.produce(client, topic, batchAt(k.Producer{ID: 1<<40 + id}, 0, k.Noise(1, 1, 10))), nil)
			}
			k.Eventually(c.t, "the eviction is logged", func() bool { return strings.Contains(p.Output(math.MaxInt32), "evicted") })
		},
	}
	for _, run := range []struct {
		forgetter, state string
		echo             bool
	}{{"SIGTERM", "folder", true}, {"SIGTERM", "topic", false}, {"SIGTERM", "none", false}, {"eviction", "folder", false}, {"eviction", "topic", true}} {
		t.Run(fmt.Sprintf("%s/%s/echo=%t", run.forgetter, run.state, run.echo), func(t *testing.T) {
			t.Parallel()
			c := newKafka(t)
			topic, brokers := c.topic("cleanup.policy=compact"), c.Addr()
			if c.denyConfigs(topic); !run.echo {
				brokers = c.withoutEcho(pass)
			}
			state := map[string]string{"folder": t.TempDir(), "topic": journalTopic(), "none": "none"}[run.state]
			p := proxyProcess(t, brokers, "--state", state, "--grace", "0s", "--max-producers", "1")
			producer := startDriver(t, oldFranzGo(t), "produce", p.Address, topic, "none", "batch=8000000", "linger=3000", "keyless=4000").send(lines(0, 4500, 1000)...)
			k.Eventually(t, "the first records fail", func() bool { return len(producer.printed("error")) == 4500 })
			halfStored := c.end(topic, 0)
			k.Equal(t, "some of them are stored", halfStored > 3000, true)

			forgetters[run.forgetter](c, p)
			producer.send(lines(4500, 4500, 1000)...).finish()
			k.Equal(t, "acknowledged", len(producer.printed("ok")), 0)
			k.Contains(t, producer.printed("error")[8999], "OUT_OF_ORDER_SEQUENCE_NUMBER")
			k.Equal(t, "stored", c.end(topic, 0), halfStored)
		})
	}
}

func TestRetryOfFiveBatchesAfterAKillIsCleanWithoutTimestamps(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		for i, piece := range []int{1, 2, 9, 14, 22, 27} {
			topic, producer, records := c.topic(tenRecords, "message.timestamp.type=LogAppendTime"), c.newProducer(), k.Noise(1, 370, 1000)
			starts := []int{0, 5, 125, 130, 250, 370}
			send := func(client *k.Client) *k.Client {
				for i := range 5 {
					client.Send(c.request(topic, batchAt(producer, int32(starts[i]), records[starts[i]:starts[i+1]])))
				}
				return client
			}
			var reached atomic.Bool
			p := proxyProcess(t, c.withoutEcho(func(stored int) k.Verdict {
				if stored == piece {
					reached.Store(true)
					return k.Stall
				}
				return k.Pass
			}), "--state", []string{t.TempDir(), journalTopic()}[i%2])
			waitForJournal(t, p)
			send(k.Dial(t, p.Address))
			k.Eventually(t, "the piece is stored", reached.Load)
			k.Must(t, p.Restart(os.Kill))

			retry := send(k.Dial(t, p.Address))
			for i := range 5 {
				response := retry.Response()
				k.WantCode(t, response, nil)
				k.Equal(t, "offset", response.BaseOffset, int64(starts[i]))
			}
			c.wantStored(topic, k.Values(records))
			p.Stop(os.Kill)
		}
	})
}

// atPieces has a fault follow some pieces that lie deep in their batches. The response to each is lost.
func atPieces(fault func()) func(int) k.Verdict {
	return func(stored int) k.Verdict {
		if stored != 15 && stored != 70 && stored != 131 {
			return k.Pass
		}
		fault()
		return k.Cut
	}
}

func TestRealProducersLoseAndDoubleNothingWhenTheProxyIsKilled(t *testing.T) {
	t.Parallel()
	for client, start := range strictProducers {
		t.Run(client, func(t *testing.T) {
			t.Parallel()
			c := newKafka(t)
			topic, values := c.topic(sixRecords, "message.timestamp.type=LogAppendTime"), lines(0, 2000, 1000)
			c.denyConfigs(topic)
			var p atomic.Pointer[realkafka.Process]
			p.Store(proxyProcess(t, k.NewTap(t, atPieces(func() {
				if err := p.Load().Restart(os.Kill); err != nil {
					t.Error(err)
				}
			})).For(c.Nodes[0].Address).String()))
			start(t, p.Load().Address, topic).send(values...).wantAcknowledged(len(values))
			c.wantStored(topic, values)
			k.Equal(t, "starts", strings.Count(p.Load().Output(math.MaxInt32), `"listening"`), 4)
		})
	}
}

func TestRealProducersLoseAndDoubleNothingWhenTheyMoveBetweenReplicas(t *testing.T) {
	t.Parallel()
	for client, start := range strictProducers {
		for _, timestamps := range timestampTypes {
			t.Run(client+"/"+timestamps, func(t *testing.T) {
				t.Parallel()
				c := newKafka(t)
				topic, values := c.topic(sixRecords, "message.timestamp.type="+timestamps), lines(0, 2000, 1000)
				proxies := c.twoReplicas(k.NewTap(t, atPieces(func() {})).For(c.Nodes[0].Address).String())
				start(t, proxies.address, topic).send(values...).wantAcknowledged(len(values))
				c.wantStored(topic, values)
				k.Contains(t, proxies.log(), `"recovered":true`)
			})
		}
	}
}

func TestProducersThatBootstrapAgainFinishOnTheOtherReplica(t *testing.T) {
	t.Parallel()
	for _, client := range []string{"Java", "librdkafka"} {
		t.Run(client, func(t *testing.T) {
			t.Parallel()
			c := newKafka(t)
			topic, values, state := c.topic(sixRecords, "message.timestamp.type=LogAppendTime"), lines(0, 1000, 1000), journalTopic()
			var processes [2]atomic.Pointer[realkafka.Process]
			var killed atomic.Bool
			for i := range processes { // whichever replica the client chooses dies for good, in the middle of a batch
				processes[i].Store(proxyProcess(t, c.tapAt(15, func() k.Verdict {
					if killed.Swap(true) {
						return k.Pass
					}
					processes[i].Load().Stop(os.Kill)
					return k.Cut
				}), "--state", state))
			}
			strictProducers[client](t, processes[0].Load().Address+","+processes[1].Load().Address, topic).send(values...).wantAcknowledged(len(values))
			c.wantStored(topic, values)
			k.Equal(t, "a replica was killed", killed.Load(), true)
		})
	}
}

func TestRetryIsCleanAfterBothTheProxyIsKilledAndTheBrokerRestarts(t *testing.T) {
	t.Parallel()
	c := shared(realkafka.Options{Version: "4.4.0", Brokers: 1})(t)
	topic, batch := c.topic(tenRecords, "message.timestamp.type=LogAppendTime"), batchAt(c.newProducer(), 0, k.Noise(1, 120, 1000))
	p := proxyProcess(t, c.tapAt(4, stall))
	k.Dial(t, p.Address).Send(c.request(topic, batch))
	k.Eventually(t, "the piece is stored", func() bool { return c.end(topic, 0) == 40 })
	p.Stop(os.Kill)
	k.Must(t, c.Nodes[0].Restart(os.Interrupt))
	k.Equal(t, "stored", c.end(topic, 0), 40)
	first := batch
	first.Records = batch.Records[:10]
	k.WantCode(t, c.produce(k.Dial(t, c.Addr()), topic, first), kerr.OutOfOrderSequenceNumber) // the broker remembers one batch

	k.Must(t, p.Restart(os.Kill))
	response := c.produce(k.Dial(t, p.Address), topic, batch)
	k.WantCode(t, response, nil)
	k.Equal(t, "offset", response.BaseOffset, 0)
	c.wantStored(topic, k.Values(batch.Records))
}

func TestPiecesOfAnAbortedTransactionAreNotAcknowledgedInTheNext(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		topic := c.topic(tenRecords)
		coordinator := c.client(c.Addr(), kgo.MaxVersions(kversion.V2_8_0())) // as for KafkaJS, an abort leaves the epoch
		id := new(kmsg.InitProducerIDResponse)
		k.Eventually(t, "the producer has an id", func() bool {
			var err error
			id, err = (&kmsg.InitProducerIDRequest{TransactionalID: &topic, TransactionTimeoutMillis: 60_000, ProducerID: -1, ProducerEpoch: -1}).RequestWith(c.ctx(), coordinator)
			return err == nil && id.ErrorCode == 0
		})
		begin := func() {
			k.Eventually(t, "the transaction has begun", func() bool {
				resp, err := (&kmsg.AddPartitionsToTxnRequest{TransactionalID: topic, ProducerID: id.ProducerID, ProducerEpoch: id.ProducerEpoch,
					Topics: []kmsg.AddPartitionsToTxnRequestTopic{{Topic: topic, Partitions: []int32{0}}}}).RequestWith(c.ctx(), coordinator)
				return err == nil && resp.Topics[0].Partitions[0].ErrorCode == 0
			})
		}
		request := c.request(topic, batchAt(k.Producer{ID: id.ProducerID, Epoch: id.ProducerEpoch, Transactional: true}, 0, k.Noise(1, 120, 1000)))
		request.TransactionID = &topic
		p := proxytest.Start(t, c.tapAt(8, cut))
		begin()
		first := p.Dial()
		first.Send(request)
		first.WantClosed()
		aborted, err := (&kmsg.EndTxnRequest{TransactionalID: topic, ProducerID: id.ProducerID, ProducerEpoch: id.ProducerEpoch}).RequestWith(c.ctx(), coordinator)
		k.Must(t, err)
		k.Equal(t, "error of the abort", aborted.ErrorCode, 0)

		begin()
		next := p.Dial()
		next.Send(request)
		k.WantCode(t, next.Response(), kerr.OutOfOrderSequenceNumber)
		k.Equal(t, "records and the marker", c.end(topic, 0), 80+1)
	})
}

func TestWriteAloneIsEnoughToTellADuplicateOfOtherRecords(t *testing.T) {
	s := secureKafka(t)
	const topic = "write-only"
	_, err := s.Admin.CreateTopic(s.ctx(), 1, 2, map[string]*string{"max.message.bytes": new("10500"), "message.timestamp.type": new("LogAppendTime")}, topic)
	k.Must(t, err)
	_, err = s.Admin.CreateACLs(s.ctx(), kadm.NewACLs().Allow("User:app").Operations(kadm.OpWrite).Topics(topic).ResourcePatternType(kadm.ACLPatternLiteral))
	k.Must(t, err)
	s.awaitMetadata(topic)
	settle()
	producer, leader := s.newProducer(), s.Nodes[s.describe(topic).Partitions[0].Leader-1]
	for seed, want := range []*kerr.Error{nil, kerr.OutOfOrderSequenceNumber} { // neither proxy has a journal
		p := proxytest.Start(t, leader.Listeners["SASL_PLAINTEXT"], func(c *config.Config) {
			c.SASLMechanism, c.SASLUser, c.SASLPasswordFile, c.Limit = "plain", "app", k.SecretFile(t, password), 10500
		})
		k.WantCode(t, s.produce(p.Dial(), topic, batchAt(producer, 0, k.Noise(uint64(seed), 30, 1000))), want)
	}
	s.wantStored(topic, k.Values(k.Noise(0, 30, 1000)))
}

func TestJournalTopicHasAnAccountOfItsOwn(t *testing.T) {
	s := secureKafka(t)
	_, err := s.Admin.AlterUserSCRAMs(s.ctx(), nil, []kadm.UpsertSCRAM{{User: "journal", Mechanism: kadm.ScramSha256, Iterations: 4096, Password: password}})
	k.Must(t, err)
	_, err = s.Admin.CreateACLs(s.ctx(), kadm.NewACLs().Allow("User:journal").Operations(kadm.OpRead, kadm.OpWrite, kadm.OpCreate).Topics("state").ResourcePatternType(kadm.ACLPatternLiteral))
	k.Must(t, err)
	settle()
	start := func(user, secret string) *proxytest.Proxy {
		return proxytest.Start(t, s.seed("SASL_SSL"), func(c *config.Config) {
			if c.BrokerTLSCA, c.State = s.ca.CertFile, "kafka://state"; user != "" {
				c.ServiceSASLMechanism, c.ServiceSASLUser, c.ServiceSASLPasswordFile = "SCRAM-SHA-256", user, k.SecretFile(t, secret)
			}
		})
	}
	start("", "").WantLog("the journal has failed", "set --service-sasl-mechanism")
	start("journal", "wrong").WantLog("the journal has failed", "rejected the credentials")
	start("app", password).WantLog("the journal has failed", "needs READ and WRITE")

	p := start("journal", password)
	s.produceFor(5e9, p, kgo.SASL(plain.Auth{User: "app", Pass: password}.AsMechanism())) // for longer than a session lasts
	k.Equal(t, "the journal failed", strings.Contains(p.Log(), "the journal has failed"), false)
	k.Equal(t, "replicas of the journal's topic", len(s.describe("state").Partitions[0].Replicas), 2)
	k.Equal(t, "entries", s.end("state", 0) > 0, true)
	stranger := p.Dial()
	stranger.Send(k.Produce("state", k.Uncompressed(k.Noise(1, 1, 10))))
	stranger.WantClosed() // the account is not lent
}
