package produce_test

import (
	"runtime"
	"slices"
	"testing"
	"time"
	"weak"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// journaled is a connection with a journal, whose broker takes a Produce request only when it is told to.
type journaled struct {
	*connection
	t        *testing.T
	entries  [][]byte
	stalled  bool // the journal is
	inFlight []sentFrame
	codes    []int16 // those that the client got
}

type sentFrame struct {
	produce.Send
	frame []byte
}

// connectJournaled starts a process on the entries of an earlier one. Four records of 100 bytes make a piece.
func connectJournaled(t *testing.T, log k.Log, entries [][]byte) *journaled {
	c := &journaled{connection: connect(500), t: t, entries: entries}
	c.log = log
	c.shared.Ledger.UseJournal(ledger.JournalOptions{Retention: time.Hour, Random: uint64(len(entries)) << 32})
	for position, entry := range entries {
		k.Must(t, c.shared.Ledger.Read(int64(position), entry, start))
	}
	c.round(true)
	c.send(k.Batch{Magic: 2, Records: k.Noise(9, 1, 100)}) // so that the topic's configs are known
	c.finish()
	c.codes = nil
	return c
}

func (c *journaled) round(all bool) {
	l := c.shared.Ledger
	r := l.NextRound(all, start)
	for i, position := range r.Loads {
		l.Loaded(r, i, c.entries[position])
	}
	for _, entry := range r.Entries {
		k.Must(c.t, l.Read(int64(len(c.entries)), entry, start))
		c.entries = append(c.entries, entry)
	}
	l.EndRound(r, nil)
	c.pipeline.Timer()
}

func idempotent(seed uint64, sequence int32, records int) k.Batch {
	b := k.Batch{Magic: 2, Producer: &k.Producer{ID: 1, Sequence: sequence}, Records: k.Noise(seed, records, 100)}
	for i := range b.Records {
		b.Records[i].Timestamp = start.UnixMilli()
	}
	return b
}

func (c *journaled) send(batches ...k.Batch) {
	for _, b := range batches {
		c.write(c.pipeline.Add(start, decode(c.shared, requestFrame(k.Produce("events", b), 0), memory, start)))
	}
	c.work()
}

func (c *journaled) write(out produce.Output) {
	for i, frame := range framesOf(out) {
		c.inFlight = append(c.inFlight, sentFrame{out.Sends[i], slices.Concat(frame...)})
	}
	c.pipeline.Written()
}

// work goes on until the pipeline waits for a Produce response, or for a journal that is stalled.
func (c *journaled) work() {
	for {
		finished := c.pipeline.Finished()
		for _, r := range finished {
			var o observe.Batch
			r.Observe(0, &o, memory, start)
			c.codes = append(c.codes, o.Error)
		}
		if len(finished) > 0 {
			c.pipeline.Retire()
		}
		if len(c.inFlight) > 0 && c.inFlight[0].Key != kmsg.Produce {
			c.respondWith(nil)
			return
		}
		if !c.pipeline.HasWork() {
			return
		}
		out := c.pipeline.Step(start)
		if c.write(out); out.Journal != nil && !c.stalled {
			c.round(false)
		}
	}
}

// respondWith rejects the oldest request in flight, or with nil leaves it to the log.
func (c *journaled) respondWith(rejection *kerr.Error) {
	var resp kmsg.Response
	if sent := c.inFlight[0]; rejection == nil {
		resp = c.respond(sent.Send, [][]byte{sent.frame})
	} else {
		resp = k.RespondToEach(k.ParseExchange(sent.frame[4:]).Produce(), func(kmsg.ProduceRequestTopic, kmsg.ProduceRequestTopicPartition) k.Response {
			return k.Rejection(rejection)
		})
	}
	c.inFlight = c.inFlight[1:]
	k.Must(c.t, takeResponse(c.pipeline, k.ResponseFrame(0, resp), start))
	c.work()
}

// finish responds until nothing is in flight, and returns the most that was.
func (c *journaled) finish() (most int) {
	for len(c.inFlight) > 0 {
		most = max(most, len(c.inFlight))
		c.respondWith(nil)
	}
	return most
}

func (c *journaled) wantCodes(want ...*kerr.Error) {
	c.t.Helper()
	k.Equal(c.t, "responses", len(c.codes), len(want))
	for i, code := range c.codes {
		k.Equal(c.t, "error", kerr.TypedErrorForCode(code), want[i])
	}
	c.codes = nil
}

func TestRejectionIsHeldUntilTheJournalHasIt(t *testing.T) {
	c := connectJournaled(t, k.Log{}, nil)
	c.send(idempotent(1, 0, 40))
	c.stalled = true
	c.respondWith(kerr.InvalidRecord)
	c.wantCodes()
	c.round(false)
	c.work()
	c.wantCodes(kerr.InvalidRecord)
	k.Equal(t, "entries: the plan, and that it was rejected", len(c.entries), 2)
	k.Equal(t, "pieces after the rejection", len(c.inFlight), 0)
}

func TestPiecesGoOneAtATimeAmongOtherRecordsInDoubt(t *testing.T) {
	c := connectJournaled(t, k.Log{}, nil)
	c.send(idempotent(1, 0, 8))
	c.finish()
	c.send(idempotent(2, 8, 20))
	k.Equal(t, "pieces that are lost", len(c.inFlight), 5)

	c = connectJournaled(t, c.log, c.entries)
	c.send(idempotent(3, 8, 20))
	k.Equal(t, "most in flight", c.finish(), 1)
	c.wantCodes(nil)
}

func TestUnsplitBatchWaitsUntilTheJournalHasTheResultThatItPushesOut(t *testing.T) {
	c := connectJournaled(t, k.Log{}, nil)
	c.send(idempotent(1, 0, 8))
	c.finish()
	c.round(true)
	c.send(idempotent(2, 8, 8), idempotent(3, 16, 8))
	c.stalled = true
	k.Equal(t, "most in flight", c.finish(), 4)
	c.wantCodes(nil, nil, nil)

	// The last piece of the second batch has the third's two behind it, and then these.
	c.send(idempotent(4, 24, 1), idempotent(5, 25, 1), idempotent(6, 26, 1))
	c.finish()
	c.wantCodes(nil, nil)
	c.stalled = false
	c.round(false)
	c.work()
	c.finish()
	c.wantCodes(nil)
}

func TestOneJournalEntryServesEachPipelinedBatch(t *testing.T) {
	const batches, records = 20, 20
	c := connectJournaled(t, k.Log{}, nil)
	for sent := 0; len(c.codes) < batches; c.respondWith(nil) {
		for ; sent < min(len(c.codes)+5, batches); sent++ {
			c.send(idempotent(uint64(sent), int32(sent*records), records))
		}
	}
	k.Equal(t, "records", len(c.log.Records), 1+batches*records)
	k.Equal(t, "entries, at most two more than batches", len(c.entries) <= batches+2, true)
}

// growingBatches sends five batches on a topic whose limit is not known, each larger than any that it has accepted.
func growingBatches(t *testing.T) *journaled {
	c := &journaled{connection: connect(1 << 20), t: t}
	c.configsDenied = true
	c.send(idempotent(1, 0, 1))
	c.finish()
	var batches []k.Batch
	for records, sequence := 2, 1; records < 7; records, sequence = records+1, sequence+records {
		batches = append(batches, idempotent(uint64(records), int32(sequence), records))
	}
	c.send(batches...)
	return c
}

func TestWholeBatchesThatAreNotKnownToFitArePipelined(t *testing.T) {
	c := growingBatches(t)
	k.Equal(t, "most in flight", c.finish(), 4) // the first goes alone
	c.wantCodes(nil, nil, nil, nil, nil, nil)
}

func TestLedgerKeepsNothingOfAClosedConnection(t *testing.T) {
	c := growingBatches(t)
	c.finish()
	c.pipeline.Close(start)
	shared, pipeline := c.shared, weak.Make(c.pipeline)
	runtime.GC()
	k.Equal(t, "the pipeline is collected", pipeline.Value() == nil, true)
	runtime.KeepAlive(shared)
}

func TestTopicThatWasEvictedBetweenTwoRequestsIsNotLookedUpWithoutEnd(t *testing.T) {
	c := &journaled{connection: connect(500), t: t}
	c.shared.Topics = limits.NewTableWithin(800)
	frame := requestFrame(k.Produce("events", k.Batch{Magic: 2, Records: k.Noise(1, 400, 100)}), 0)
	first := decode(c.shared, frame, memory, start)
	c.shared.Topics.Topic("other")
	c.write(c.pipeline.Add(start, first, decode(c.shared, frame, memory, start)))
	for i := 0; i < 100 && c.pipeline.HasWork(); i++ {
		c.write(c.pipeline.Step(start))
	}
	k.Equal(t, "lookups before any response", len(c.inFlight), 2)
}

func TestSuccessThatIsYetToBeCheckedWhenTheConnectionEndsCountsAsNoResponse(t *testing.T) {
	c := connectJournaled(t, k.Log{}, nil)
	c.send(idempotent(1, 0, 1))
	c.finish()
	other := idempotent(2, 0, 1)
	other.Records[0].Timestamp++
	c.send(other)
	sent := c.inFlight[0]
	k.Must(t, takeResponse(c.pipeline, k.ResponseFrame(0, c.respond(sent.Send, [][]byte{sent.frame})), start))

	var o observe.Batch
	c.pipeline.Close(start)[0].Observe(0, &o, memory, start)
	k.Equal(t, "no response", o.NoResponse, true)
}
