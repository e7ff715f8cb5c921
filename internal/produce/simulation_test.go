package produce_test

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// The simulation drives produce.Pipeline with Kafka's own bytes, between a model of a producer and a model of a
// broker. A schedule is a seeded interleaving of their steps, the pipeline's events, and faults.

var (
	schedules    = flag.Int("schedules", 6000, "how many fault schedules the simulation runs")
	onlySchedule = flag.Int("schedule", -1, "run only this schedule, and print its steps")
)

type fault string

const (
	connectionBreaks  fault = "the connection breaks"     // what it had sent may still arrive
	clientTimesOut    fault = "the client times out"      // it retries on a new connection, and may leave the old one open
	errorBeforeAppend fault = "a retriable error"         //
	errorAfterAppend  fault = "an error after the append" //
	permanentError    fault = "a permanent error"         //
	shortThrottle     fault = "a short throttle"          //
	longThrottle      fault = "a throttle of 40 s"        // it outlasts any delivery
	slowLink          fault = "two seconds pass"          //
	otherProducer     fault = "another producer writes"   //
	burst             fault = "a burst of acks=0"         // it spends the connection's share of acks=1
	stranger          fault = "a stranger forges"         // a connection without ACLs sends the producer's id and sequence
	limitRaised       fault = "the limit is raised"
	limitLowered      fault = "the limit is lowered"
	proxyKilled       fault = "the proxy is killed"
	clientGivesUp     fault = "the client gives up" // on a batch whose fate is unknown
	killedMeanwhile   fault = "the client gives up while the proxy is down"
	transactionEnds   fault = "the client ends its transaction" // without closing the connection of its batches
	producerForgotten fault = "the broker forgets the producer" // whatever its timestamps, as when records are deleted
	producerExpires   fault = "the broker expires producers by their timestamps"
	topicRecreated    fault = "the topic is recreated"
	brokerRestarts    fault = "the broker restarts" // it keeps only each producer's last batch
	journalSlow       fault = "the journal is slow" // for one replica, and perhaps for longer than anything waits
	journalFails      fault = "the journal is full" // for some seconds; a write that has failed may still land
	journalTorn       fault = "the proxy is killed in the middle of a write"
	ledgerForgets     fault = "the producer is dropped from memory"
	journalLost       fault = "the journal is lost, and the proxy killed"
)

var (
	everydayFaults = []fault{connectionBreaks, clientTimesOut, errorBeforeAppend, errorAfterAppend, shortThrottle, longThrottle, slowLink, otherProducer, stranger, limitRaised}
	journalFaults  = []fault{proxyKilled, proxyKilled, journalSlow, journalFails, journalTorn}
	reuseFaults    = []fault{permanentError, permanentError, clientGivesUp, limitLowered}
	// Under harmlessFaults no batch may fail, unless it could only be stored out of order.
	harmlessFaults = []fault{limitLowered, limitLowered, limitRaised, shortThrottle, slowLink, otherProducer}
)

// guarantee is what a schedule is held to. Each includes those before it.
type guarantee int

const (
	honest      guarantee = iota // no acknowledgement, error or observation is false
	exactlyOnce                  // the log ends up as the acknowledged records, each once and in order
	noRetry                      // and the client never has to send a batch again
)

// profile is a kind of schedule. Tune narrows the random choice of client and topic to the guarantee's conditions.
type profile struct {
	name      string
	faults    []fault
	guarantee guarantee
	tune      func(*world)
}

// withJournal gives a schedule one replica with a folder, or two that share a topic.
func withJournal(w *world) { w.state = []state{folder, topic, topic}[w.IntN(3)] }

func backfill(w *world) {
	w.strictStart, w.appendTime, w.client.backfills, w.client.renewsTimestamps = false, 0, true, false
}

var profiles = []profile{
	{"everyday faults", everydayFaults, exactlyOnce, nil},
	{"the limit changes", []fault{limitLowered, limitRaised, errorBeforeAppend, longThrottle, slowLink, otherProducer}, exactlyOnce, nil},
	{"nothing that the client should notice", harmlessFaults, noRetry, func(w *world) { w.client.idempotent = w.IntN(2) == 0 }},
	{"producer state expires", []fault{producerExpires, limitRaised, shortThrottle, otherProducer}, noRetry, backfill},
	{"it expires, and pieces are rejected", []fault{producerExpires, limitLowered, limitLowered, shortThrottle, otherProducer}, noRetry, func(w *world) {
		// As without a proxy, an unsplit batch can be stored behind a rejected one.
		backfill(w)
		w.client.alwaysOversized = true
	}},
	{"kills and a troubled journal", slices.Concat(everydayFaults, journalFaults, journalFaults), exactlyOnce, withJournal},
	{"kills, and a broker that restarts", slices.Concat([]fault{brokerRestarts, brokerRestarts, brokerRestarts, connectionBreaks, otherProducer}, journalFaults), exactlyOnce, withJournal},
	{"a kill without a journal", []fault{proxyKilled, otherProducer}, exactlyOnce, func(w *world) {
		w.state, w.client.maxInFlight, w.client.renewsTimestamps, w.appendTime, w.noEcho, w.configsDenied, w.faultsLeft = noJournal, 1, false, 0, false, false, 1
	}},
	{"sequence numbers are used again", slices.Concat(everydayFaults, reuseFaults), honest, func(w *world) { w.client.reusesSequences = true }},
	{"they are used again across kills", slices.Concat(everydayFaults, reuseFaults, reuseFaults, journalFaults, []fault{killedMeanwhile, killedMeanwhile, brokerRestarts, ledgerForgets}), honest,
		func(w *world) {
			withJournal(w)
			w.client.reusesSequences = true
		}},
	{"they are used again across a kill without a journal", []fault{permanentError, clientGivesUp, connectionBreaks, connectionBreaks, proxyKilled, killedMeanwhile, killedMeanwhile, longThrottle}, honest,
		func(w *world) {
			w.state, w.client.reusesSequences, w.appendTime, w.noEcho, w.configsDenied, w.needsConfigs, w.killsLeft = noJournal, true, 0, false, false, true, 1
			w.client.distinctTimestamps, w.client.renewsTimestamps = true, false
		}},
	{"anything", slices.Concat(everydayFaults, journalFaults, []fault{limitLowered, permanentError, clientGivesUp, producerForgotten, topicRecreated, brokerRestarts, journalLost, ledgerForgets}), honest, nil},
	{"transactions", slices.Concat(everydayFaults, []fault{transactionEnds, transactionEnds, transactionEnds, transactionEnds, limitLowered}), honest,
		func(w *world) { w.client.transactional, w.client.timeout = true, time.Second }},
	{"no idempotence, in any mode", slices.Concat(everydayFaults, []fault{limitLowered, permanentError, proxyKilled}), honest, func(w *world) {
		w.client.idempotent, w.client.acks = false, int16(w.IntN(3)-1)
		w.mode = []config.Mode{config.Split, config.Split, config.Flag, config.Reject}[w.IntN(4)]
	}},
	{"acks=0", append([]fault{longThrottle, burst, burst}, harmlessFaults...), noRetry, func(w *world) { w.client.idempotent, w.client.acks = false, 0 }},
}

func TestSimulatedFaultsNeverLoseOrDoubleARecord(t *testing.T) {
	anyFailed := t.Failed
	for i, p := range profiles {
		t.Run(p.name, func(t *testing.T) {
			t.Parallel()
			var ran, split, recovered, pipelined, offloaded int
			for seed := i; seed < max(*schedules, *onlySchedule+1) && !anyFailed(); seed += len(profiles) {
				if *onlySchedule >= 0 && seed != *onlySchedule {
					continue
				}
				w := newWorld(uint64(seed), p)
				if w.run(); w.failure != "" || w.trace != nil {
					t.Fatalf("schedule %d (-schedule shows its steps): %s\n%s", seed, w.failure, strings.Join(w.trace, "\n"))
				}
				ran, split, recovered, pipelined = ran+1, split+w.split, recovered+w.recovered, pipelined+w.fullWindows
				offloaded += w.offload.offloaded
			}
			t.Logf("%d schedules, %d batches split, %d offloaded, %d retries recovered, %d times five sends in flight", ran, split, offloaded, recovered, pipelined)
			k.Equal(t, "batches were split", ran < 100 || split > 0, true)
			k.Equal(t, "records were offloaded", ran < 100 || offloaded > 0, true)
			idempotent := newWorld(0, p).client.idempotent
			k.Equal(t, "pieces were pipelined", ran < 100 || pipelined > 0 || !idempotent, true)
			retried := p.guarantee != noRetry && idempotent
			k.Equal(t, "retries reached the ledger", ran < 100 || recovered > 0 || !retried, true)
		})
	}
}

// world is one schedule.
type world struct {
	*rand.Rand
	profile
	clock                 time.Time
	faultsLeft, killsLeft int
	// needsConfigs lets every DescribeConfigs finish. After one that is cut off, the proxy does without for a second.
	needsConfigs bool

	// latency is that of the link to the broker, each way. Without it the window is seldom full.
	latency time.Duration

	// The broker's and the topic's configs.
	limit                              int
	appendTime                         int64
	configsDenied, strictStart, noEcho bool
	// The proxy's settings.
	mode           config.Mode
	compress       config.Compression
	maxRequestSize int
	state          state
	offloads       bool

	offload  simObjects
	client   simClient
	replicas []*simProxy
	lives    int
	journal  simJournal
	broker   simBroker
	conns    []*simConn

	split, recovered, fullWindows int
	failure                       string
	trace                         []string // nil unless one schedule is shown
}

func newWorld(seed uint64, p profile) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 1)), profile: p, clock: start, killsLeft: math.MaxInt, mode: config.Split}
	w.faultsLeft, w.latency = 1+w.IntN(8), time.Duration(5*w.IntN(3))*time.Millisecond
	w.configsDenied, w.strictStart, w.noEcho, w.state = w.IntN(4) == 0, w.IntN(4) == 0, w.IntN(3) == 0, state(w.IntN(3))
	if w.IntN(4) == 0 {
		w.appendTime = 5
	}
	c := &w.client
	*c = simClient{world: w, idempotent: true, acks: -1, maxInFlight: 1 + 4*w.IntN(2), evenSizes: w.IntN(2) == 0, noiseMask: 0xff}
	c.version, c.timeout = []int16{5, 9, 13, 13}[w.IntN(4)], []time.Duration{100 * time.Millisecond, 30 * time.Second}[w.IntN(2)]
	c.renewsTimestamps = c.maxInFlight == 1 && w.IntN(2) == 0
	c.distinctTimestamps = !c.renewsTimestamps && w.IntN(2) == 0
	if w.IntN(4) == 0 {
		w.compress, c.noiseMask = "snappy", byte(0xff*w.IntN(2))
	}
	if w.IntN(8) == 0 {
		c.codec = k.Snappy
	}
	if w.IntN(4) == 0 {
		w.maxRequestSize = 230 + w.IntN(400)
	}
	c.backfills = !c.renewsTimestamps && w.IntN(8) == 0
	if p.tune != nil {
		p.tune(w)
	}
	if !c.idempotent && w.IntN(3) == 0 {
		c.version = int16(w.IntN(3)) // for the bridge
	}
	c.renewsTimestamps = c.renewsTimestamps && c.idempotent
	if c.alwaysOversized {
		w.compress = ""
	}
	if int(seed)/len(profiles)%3 == 2 {
		withOffload(w)
	}
	if *onlySchedule >= 0 {
		w.trace = []string{fmt.Sprintf("state %d, no echo %t, mode %s, compress %q, max request %d, configs denied %t, append time %d, v%d, acks %d, %d in flight, renews timestamps %t",
			w.state, w.noEcho, w.mode, w.compress, w.maxRequestSize, w.configsDenied, w.appendTime, c.version, c.acks, c.maxInFlight, c.renewsTimestamps)}
	}
	w.limit, w.replicas, w.broker = w.anyLimit(), []*simProxy{newSimProxy(w)}, simBroker{world: w}
	if w.state == topic {
		w.replicas = append(w.replicas, newSimProxy(w))
	}
	c.start(1 + w.IntN(2)*w.IntN(len(partitions)))
	return w
}

// anyLimit returns a limit at which a piece holds one to six records.
func (w *world) anyLimit() int {
	const codecFraming = 40 // so that a record still fits alone once it is compressed
	if w.offloads {
		return 400 + w.IntN(400)
	}
	if w.compress != "" || w.client.codec != k.None && !w.client.idempotent {
		return 120 + codecFraming + w.IntN(110)
	}
	return 120 + w.IntN(110)
}

func (w *world) note(step func() string) {
	if w.trace != nil {
		w.trace = append(w.trace, fmt.Sprintf("%6d %s", w.clock.Sub(start).Milliseconds(), step()))
	}
}

// require ends the schedule unless something holds.
func (w *world) require(holds bool, otherwise string) {
	if !holds && w.failure == "" {
		w.failure = otherwise
	}
}

func (w *world) run() {
	const maxSteps = 100_000
	var enabled []func()
	for step := 0; w.failure == ""; step++ {
		w.require(step < maxSteps, "there is no end")
		w.clock = w.clock.Add(200 * time.Microsecond)
		enabled = w.client.steps(enabled[:0])
		var alarm time.Time
		setAlarm := func(at time.Time) {
			if at.After(w.clock) && (alarm.IsZero() || at.Before(alarm)) {
				alarm = at
			}
		}
		w.conns = slices.DeleteFunc(w.conns, (*simConn).isOver)
		for _, c := range w.conns {
			// Connections that the client has left run slower, so that their requests meet its retries.
			if steps := c.steps(enabled); c == w.client.conn || len(enabled) == 0 || w.IntN(3) == 0 {
				enabled = steps
			}
			setAlarm(c.wakeAt)
			setAlarm(c.arrivesAt())
			setAlarm(c.returnsAt())
		}
		for _, p := range w.replicas {
			if p.store != nil {
				enabled = p.store.steps(enabled)
				setAlarm(p.store.stalledUntil)
			}
		}
		setAlarm(w.client.backoffUntil)
		setAlarm(w.offload.slowUntil)
		switch {
		case w.faultsLeft > 0 && !w.client.done() && w.IntN(80) == 0:
			w.faultsLeft--
			w.inject(w.faults[w.IntN(len(w.faults))])
		case len(enabled) > 0:
			enabled[w.IntN(len(enabled))]()
		case !alarm.IsZero():
			w.clock = alarm
		default:
			w.finish()
			return
		}
	}
}

func (w *world) finish() {
	w.require(w.client.done(), "the client waits for ever")
	for _, c := range w.conns {
		w.require(c.closed || len(c.requests) == 0, "a request is held for ever")
		c.close()
	}
	for _, p := range w.replicas {
		w.require(p.held == 0, "decompression memory is not given back")
	}
	w.client.checkLogs()
}

// kill starts a replica again. What it had sent to the broker or the journal may still arrive.
func (w *world) kill(replica int) {
	dead := w.replicas[replica]
	if dead.store != nil {
		dead.store.abandon()
	}
	for _, c := range w.conns {
		if c.simProxy == dead {
			c.close()
		}
	}
	if w.replicas[replica] = newSimProxy(w); w.client.conn.closed {
		w.client.reconnect()
	}
}

func (w *world) inject(f fault) {
	w.note(func() string { return "FAULT: " + string(f) })
	switch f {
	case connectionBreaks:
		if !w.needsConfigs || !w.client.conn.isLookingUp() {
			w.client.conn.close()
		}
	case clientTimesOut:
		w.client.conn.clientClosed = w.IntN(2) == 0
		w.client.reconnect()
	case errorBeforeAppend, errorAfterAppend, permanentError:
		w.broker.nextAppend = f
	case shortThrottle:
		w.broker.nextThrottle = time.Duration(1+w.IntN(1500)) * time.Millisecond
	case longThrottle:
		w.broker.nextThrottle = 40 * time.Second
	case slowLink:
		w.clock = w.clock.Add(2 * time.Second)
	case burst:
		w.client.conn.pipeline.SpendAcks(w.IntN(3), w.clock)
	case otherProducer:
		w.broker.logs[w.IntN(len(w.broker.logs))].Append(k.Uncompressed([]k.Record{{}}).Encode(), math.MaxInt)
	case stranger:
		if w.client.idempotent {
			w.client.impersonate(w.connect(false))
		}
	case limitRaised:
		w.limit += 1 + w.IntN([]int{60, 2000}[w.IntN(2)])
	case limitLowered:
		w.limit, w.broker.loweredAt = min(w.limit, w.anyLimit()), w.clock
	case proxyKilled:
		if w.killsLeft--; w.killsLeft >= 0 {
			w.kill(w.IntN(len(w.replicas)))
		}
	case brokerRestarts:
		for _, c := range w.conns {
			c.close()
			c.toBroker = nil
		}
		for at, log := range w.broker.logs {
			log.Restart()
			w.client.streams[at].noteRestart(log)
		}
	case journalSlow, journalFails, journalTorn, journalLost, ledgerForgets:
		if w.state != noJournal {
			w.injectInJournal(f)
		}
	case storeSlow, storeDown, storeFailsAfter, killedUploading:
		w.injectInStore(f)
	case clientGivesUp:
		w.client.giveUp(w.client.streams[w.IntN(len(w.client.streams))])
	case killedMeanwhile:
		w.inject(clientGivesUp)
		w.inject(proxyKilled)
	case transactionEnds:
		w.client.endTransaction()
	case producerForgotten:
		for _, log := range w.broker.logs {
			log.ForgetProducers()
		}
	case producerExpires:
		w.broker.expires = true
	case topicRecreated:
		w.offload.topicLife++
		for _, log := range w.broker.logs {
			log.deleted = append(log.deleted, log.Records)
			log.Log = w.broker.newLog()
		}
	}
}
