package fetch

import (
	"context"
	"hash/maphash"
	"math/rand/v2"
	"time"

	"github.com/batchfit/batchfit/internal/stub"
)

// This file decides what a Fetch response keeps. Each partition loses whole batches from its end, which its consumer then
// fetches again.

// fit gives the budget to the partitions in turn, and calls keep with where each one's records end. Entries that are open
// count if wants says so.
func (w *resolution) fit(wants func(e *entry, first bool) bool, keep func(p *partition, end int)) {
	used := 0
	fits := func(bytes int) bool { return used == 0 || used+bytes <= w.budget }
	// plain takes batches that are no stubs, and returns how far it got.
	plain := func(records []byte, from, to int) int {
		if used+to-from <= w.budget {
			used, from = used+to-from, to
		}
		for batch, _ := stub.NextBatch(records[from:to]); batch != nil && fits(len(batch)); batch, _ = stub.NextBatch(records[from:to]) {
			used, from = used+len(batch), from+len(batch)
		}
		return from
	}
	for _, p := range w.byTurn {
		at, until := 0, p.end
		for _, e := range p.entries {
			at = plain(p.Records, at, e.start)
			if at < e.start || !e.isOpen() && !e.isDelivered() || !fits(e.bytes) || e.isOpen() && !wants(e, used == 0) {
				until = at
				break
			}
			used, at = used+e.bytes, at+len(e.batch)
		}
		keep(p, plain(p.Records, at, until))
	}
}

// readWhatFits reads objects until the budget or the time is spent. What one that fails would have taken goes to the next.
func (w *resolution) readWhatFits(ctx context.Context) {
	const leastRounds = 2 // for a converted stub: one to ask the broker, and one to read
	hasRead := false
	for round := 0; ctx.Err() == nil && (round < leastRounds && !hasRead || time.Since(w.startedAt) < readingTime); round++ {
		reads, replan := w.nextReads(ctx)
		if len(reads) == 0 && !replan {
			return
		}
		w.read(ctx, reads)
		w.dropBehindFailures(reads)
		hasRead = hasRead || len(reads) > 0
	}
}

// nextReads returns the next entries that fit, with their memory taken. Replan is true if it stopped at one whose size may have
// changed, so that the budget has to be given out anew.
func (w *resolution) nextReads(ctx context.Context) (reads []*entry, replan bool) {
	w.fit(func(e *entry, first bool) bool {
		switch {
		case replan, e.skipped, len(reads) == concurrentReads:
		case len(reads) > 0 && reads[len(reads)-1].of == e.of && w.turns.stopped[e.of.turn.key]: // it will probably stop there again
		case e.stored == nil:
			w.askForStored(e)
			replan = true
		case !w.owns(e):
			replan = true
		case w.hasStalled(ctx, e):
		case w.reserve(ctx, e, first):
			reads = append(reads, e)
			return true
		default:
			e.skipped = true
		}
		return false
	}, func(*partition, int) {})
	return reads, replan
}

// dropBehindFailures frees the records that cannot be delivered, as a stub before them cannot. Each partition's are together.
func (w *resolution) dropBehindFailures(reads []*entry) {
	var stopped *partition
	for _, e := range reads {
		if e.of == stopped && e.value != nil {
			w.free(e)
			e.result, e.before, e.after, e.skipped = "", nil, nil, true
		} else if !e.isDelivered() {
			stopped = e.of
		}
		w.turns.noteStopped(e.of.turn, e.of == stopped)
	}
}

// maxTurns bounds the partitions whose turns a connection remembers.
const maxTurns = 1024

var turnSeed = maphash.MakeSeed()

// turns holds when a connection last served each partition, counted in responses with stubs.
type turns struct {
	servedIn  map[uint64]uint32
	responses uint32
	// stopped holds the partitions whose latest read failed.
	stopped map[uint64]bool
}

// turn is a partition's place in that order.
type turn struct{ key, rank uint64 }

// of ranks partitions that were served together, or never, at random.
func (t *turns) of(topic stub.Topic, partition int32) turn {
	key := maphash.Comparable(turnSeed, struct {
		stub.Topic
		int32
	}{topic, partition})
	return turn{key, uint64(t.servedIn[key])<<32 | uint64(rand.Uint32())}
}

func (t *turns) noteStopped(p turn, stopped bool) {
	const maxStopped = maxTurns / 4
	if !stopped {
		delete(t.stopped, p.key)
		return
	}
	if t.stopped == nil || len(t.stopped) >= maxStopped {
		t.stopped = map[uint64]bool{}
	}
	t.stopped[p.key] = true
}

func (t *turns) served(p turn) {
	if t.servedIn == nil {
		t.servedIn = map[uint64]uint32{}
	}
	if _, known := t.servedIn[p.key]; !known && len(t.servedIn) >= maxTurns {
		for other := range t.servedIn { // a random one
			delete(t.servedIn, other)
			break
		}
	}
	t.servedIn[p.key] = t.responses
}
