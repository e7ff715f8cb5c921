package split_test

import (
	"bytes"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/split"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// The simulation runs the delivery logic against a model of the broker's sequence rules and of the clients' ways
// of retrying. Each schedule is a seeded interleaving of their steps and of faults.

var (
	schedules    = flag.Int("schedules", 6000, "how many fault schedules the simulation runs")
	onlySchedule = flag.Int("schedule", -1, "run only this schedule, and print its steps")
)

type fault int

const (
	responseLost      fault = iota // the connection breaks; what it had sent may still arrive
	clientTimesOut                 // the client retries on a new connection, and the old one lives on
	rejectedBefore                 // a retriable error, with nothing appended
	rejectedAfter                  // a retriable error, though the batch was appended
	timeoutSpent                   // a throttle outlasts the request
	otherProducer                  // another producer writes
	stranger                       // a connection without rights sends the producer's id and sequence
	limitRaised                    //
	limitLowered                   //
	proxyKilled                    //
	permanentError                 // the client fails the batch
	clientGivesUp                  // the client fails a batch whose fate is unknown
	killedMeanwhile                // the client gives a batch up while the proxy is down
	producerForgotten              // the broker loses the producer's state
	topicRecreated                 //
)

var everydayFaults = []fault{responseLost, clientTimesOut, rejectedBefore, rejectedAfter, timeoutSpent, otherProducer, stranger, limitRaised}

// profile is a kind of schedule, and the guarantee that holds under it.
type profile struct {
	name   string
	faults []fault
	// exact promises no error and every record once, in order. Otherwise only that no acknowledgement is false.
	exact bool
	// tune narrows the random choice of client and topic to the conditions of the guarantee.
	tune func(*world)
}

var profiles = []profile{
	{name: "everyday faults", faults: everydayFaults, exact: true},
	{name: "the limit changes", faults: []fault{limitLowered, limitRaised, rejectedBefore, timeoutSpent, otherProducer}, exact: true},
	{name: "the proxy is killed", faults: []fault{proxyKilled, otherProducer}, exact: true, tune: func(w *world) {
		w.client.maxInFlight, w.client.renewsTimestamps, w.log.AppendTime, w.configsDenied, w.faultsLeft = 1, false, 0, false, 1
	}},
	{name: "sequence numbers are used again", faults: slices.Concat(everydayFaults, []fault{permanentError, permanentError, clientGivesUp, limitLowered}),
		tune: func(w *world) { w.client.reusesSequences = true }},
	{name: "they are used again across a kill", faults: []fault{permanentError, clientGivesUp, responseLost, responseLost, proxyKilled, killedMeanwhile, killedMeanwhile, timeoutSpent},
		tune: func(w *world) {
			w.client.reusesSequences, w.log.AppendTime, w.configsDenied, w.killsLeft = true, 0, false, 1
			w.client.distinctTimestamps, w.client.renewsTimestamps = true, false
		}},
	{name: "anything", faults: slices.Concat(everydayFaults, []fault{limitLowered, proxyKilled, permanentError, clientGivesUp, producerForgotten, topicRecreated})},
}

func TestSimulatedFaultsNeverLoseOrDoubleARecord(t *testing.T) {
	for i, p := range profiles {
		t.Run(p.name, func(t *testing.T) {
			t.Parallel()
			ran, recovered := 0, 0
			for seed := i; seed < max(*schedules, *onlySchedule+1); seed += len(profiles) {
				if *onlySchedule >= 0 && seed != *onlySchedule {
					continue
				}
				w := newWorld(uint64(seed), p)
				if err := w.run(); err != nil || w.tracing {
					t.Fatalf("schedule %d (-schedule shows its steps): %v\n%s", seed, err, w.trace.String())
				}
				ran, recovered = ran+1, recovered+w.recovered
			}
			t.Logf("%d schedules, %d retries recovered", ran, recovered)
			k.Equal(t, "the schedules reach the ledger", ran < 100 || recovered > 0, true)
		})
	}
}

type batchRange struct {
	k.Producer
	count int
}

// world is one schedule.
type world struct {
	*rand.Rand
	profile
	clock                 time.Time
	faultsLeft, killsLeft int

	log           k.Log
	limit         int
	configsDenied bool
	// compress and maxSent are the proxy's settings.
	compress protocol.Codec
	maxSent  int
	// deleted holds the logs of the topic's earlier lives.
	deleted [][]k.Record
	// unsplit holds the first value of each batch that went up whole, by its range.
	unsplit map[batchRange][]string
	// strays are requests on their way to the broker whose answers nobody will read.
	strays [][]byte
	// nextAppend is a fault that waits for the next request to reach the broker.
	nextAppend *fault

	proxy  *simProxy
	client simClient

	recovered int
	tracing   bool
	trace     strings.Builder
}

func newWorld(seed uint64, p profile) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 1)), profile: p, clock: now, killsLeft: math.MaxInt, unsplit: map[batchRange][]string{}, tracing: *onlySchedule >= 0}
	w.faultsLeft = 1 + w.IntN(8)
	w.configsDenied, w.log.StrictStart = w.IntN(4) == 0, w.IntN(4) == 0
	if w.IntN(4) == 0 {
		w.log.AppendTime = 5
	}
	w.client = simClient{world: w, maxInFlight: 1 + 4*w.IntN(2), batchesLeft: 4 + w.IntN(8), evenSizes: w.IntN(2) == 0}
	w.client.renewsTimestamps = w.client.maxInFlight == 1 && w.IntN(2) == 0
	if w.client.noiseMask = 0xff; w.IntN(4) == 0 {
		w.compress, w.client.noiseMask = protocol.Snappy, byte(0xff*w.IntN(2))
	}
	if w.limit = w.anyLimit(); w.IntN(4) == 0 {
		w.maxSent = 120 + w.IntN(300)
	}
	if w.IntN(8) == 0 {
		w.client.codec = k.Snappy
	}
	if !w.log.StrictStart && w.IntN(4) == 0 {
		w.client.sequence = math.MaxInt32 - int32(w.IntN(100))
	}
	if p.tune != nil {
		p.tune(w)
	}
	// A client that renews timestamps changes the CRC, which is all that is known of an unsplit batch.
	if w.client.renewsTimestamps && p.exact {
		w.client.alwaysOversized, w.compress = true, protocol.None
	}
	w.proxy = newSimProxy(w)
	w.client.start()
	return w
}

// anyLimit returns a limit at which a piece holds one to six records.
func (w *world) anyLimit() int {
	const codecFraming = 40 // so that a record still fits alone once it is compressed
	if w.compress != protocol.None {
		return 120 + codecFraming + w.IntN(110)
	}
	return 120 + w.IntN(110)
}

func (w *world) note(format string, step fmt.Stringer) {
	if w.tracing {
		fmt.Fprintf(&w.trace, format+"\n", step)
	}
}

func (w *world) run() error {
	const maxSteps = 20_000
	for step := 0; !w.client.done(); step++ {
		if step == maxSteps {
			return fmt.Errorf("no end after %d steps", step)
		}
		w.clock = w.clock.Add(time.Millisecond)
		switch choice := w.IntN(40); {
		case choice == 0 && w.faultsLeft > 0:
			w.faultsLeft--
			w.inject(w.faults[w.IntN(len(w.faults))])
		case choice == 1 && len(w.strays) > 0:
			w.landStray()
		case choice < 12:
			if err := w.client.step(); err != nil {
				return err
			}
		default:
			w.proxy.step()
		}
	}
	for len(w.strays) > 0 || w.proxy.busy() {
		if w.proxy.step(); len(w.strays) > 0 {
			w.landStray()
		}
	}
	if got := w.producersValues(w.log.Records); w.exact && !slices.EqualFunc(got, w.client.acknowledged, bytes.Equal) {
		return fmt.Errorf("the log has %d records, and %d were acknowledged", len(got), len(w.client.acknowledged))
	}
	return nil
}

func (w *world) landStray() {
	i := w.IntN(len(w.strays))
	w.append(w.strays[i])
	w.strays = slices.Delete(w.strays, i, i+1)
}

func (w *world) producersValues(records []k.Record) [][]byte {
	return slices.DeleteFunc(k.Values(records), func(value []byte) bool { return value == nil })
}

// holds reports whether the values are in the log, in order, or were when the topic was deleted.
func (w *world) holds(values [][]byte) bool {
	for _, log := range append(w.deleted, w.log.Records) {
		for _, r := range log {
			if len(values) > 0 && bytes.Equal(r.Value, values[0]) {
				values = values[1:]
			}
		}
	}
	return len(values) == 0
}

func (w *world) sentUnsplit(data []byte) {
	if b, err := k.Decode(data); err == nil && w.client.reusesSequences {
		key := batchRange{*b.Producer, len(b.Records)}
		w.unsplit[key] = slices.Compact(append(w.unsplit[key], string(b.Records[0].Value)))
	}
}

// brokerMistook reports whether two unsplit batches shared a range, which misleads a broker without any proxy.
func (w *world) brokerMistook(b *k.Batch) bool {
	return len(w.unsplit[batchRange{*b.Producer, len(b.Records)}]) > 1
}

func (f fault) String() string { return fmt.Sprint("fault ", int(f)) }

func (w *world) inject(f fault) {
	w.note("%s", f)
	switch f {
	case responseLost:
		w.client.conn.close()
		w.client.reconnect()
	case clientTimesOut:
		w.client.reconnect()
	case rejectedBefore, rejectedAfter, permanentError:
		w.nextAppend = &f
	case timeoutSpent:
		w.client.conn.throttled = true
	case otherProducer:
		w.log.Append(k.Uncompressed([]k.Record{{}}).Encode(), math.MaxInt)
	case stranger:
		if w.log.AppendTime == 0 || !w.exact { // without the echo of a timestamp, it can cause an error
			w.client.impersonate(w.proxy.connect(false))
		}
	case limitRaised:
		w.limit += 1 + w.IntN([]int{60, 2000}[w.IntN(2)])
	case limitLowered:
		w.limit = min(w.limit, w.anyLimit())
	case proxyKilled:
		if w.killsLeft--; w.killsLeft >= 0 {
			w.proxy.kill()
			w.proxy = newSimProxy(w)
			w.client.reconnect()
		}
	case clientGivesUp:
		w.client.giveUp()
	case killedMeanwhile:
		w.client.giveUp()
		w.inject(proxyKilled)
	case producerForgotten:
		w.log.ForgetProducers()
	case topicRecreated:
		w.deleted = append(w.deleted, w.log.Records)
		w.log = k.Log{StrictStart: w.log.StrictStart, AppendTime: w.log.AppendTime}
	}
}

type described struct {
	data     []byte
	response split.Response
}

func (d described) String() string {
	b, _ := k.Decode(d.data)
	return fmt.Sprintf("%+v, %d records from %x: error %d, offset %d, time %d", b.Producer, len(b.Records), b.Records[0].Value[:3], d.response.ErrorCode, d.response.BaseOffset, d.response.LogAppendTime)
}
