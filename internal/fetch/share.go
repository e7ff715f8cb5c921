package fetch

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/protocol"
)

// This file holds ShareFetch (KIP-932). A consumer acknowledges an acquired offset without a record as a gap, which loses
// it, and the broker drops a record that has been acquired too often.

const (
	// sharePause is the time between the tries of a response that is held.
	sharePause = 500 * time.Millisecond
	maxGates   = 1024
)

// gate is the stub for which a share group waits, and its observation.
type gate struct {
	stub stub.Stub
	met  observe.Stub
}

// gates holds the share groups that acquire nothing until the store responds.
type gates struct {
	mu     sync.Mutex // guards closed
	closed map[string]gate
}

func (g *gates) of(group string) (s gate, closed bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	s, closed = g.closed[observe.Text(group)]
	return s, closed
}

func (g *gates) close(group string, s gate) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed == nil || len(g.closed) >= maxGates { // those of groups that have gone would stay for ever
		g.closed = map[string]gate{}
	}
	g.closed[strings.Clone(observe.Text(group))] = s
}

func (g *gates) open(group string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.closed, observe.Text(group))
}

// note takes the result of checking an object, for the groups that wait for it.
func (g *gates) note(object stub.Object, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for group, s := range g.closed {
		switch {
		case s.stub.Object != object:
		case responded(err):
			delete(g.closed, group)
		default:
			s.met.Cause = err.Error()
			g.closed[group] = s
		}
	}
}

// deliveries returns how often an entry has been acquired, or 0 if this response has not acquired it.
func (e *entry) deliveries() int {
	for _, a := range e.of.acquired {
		if a.FirstOffset <= e.offset() && e.offset() <= a.LastOffset {
			return max(int(a.DeliveryCount), 1)
		}
	}
	return 0
}

// readAcquired reads the objects of all acquired stubs, for as long as that takes.
func (w *resolution) readAcquired(ctx context.Context) {
	group := w.request.ShareGroup
	w.tryGate(ctx)
	for due := w.acquiredStubs(); len(due) > 0 && ctx.Err() == nil; sleep(ctx, sharePause) {
		for entries := range slices.Chunk(due, concurrentReads) {
			w.read(ctx, slices.DeleteFunc(slices.Clone(entries), func(e *entry) bool { return !w.owns(e) || !w.reserve(ctx, e, true) }))
			if slices.ContainsFunc(entries, isUnreachable) {
				break
			}
		}
		if due = slices.DeleteFunc(due, func(e *entry) bool { return !e.isOpen() && !isUnreachable(e) }); len(due) == 0 {
			w.shared.gates.open(group)
			return
		}
		for _, e := range due {
			if isUnreachable(e) {
				w.waitFor(ctx, e)
			}
			e.result, e.cause = "", ""
		}
	}
}

// waitFor closes the group's gate even if the consumer has given up: it would acquire the record again when it is back.
func (w *resolution) waitFor(ctx context.Context, e *entry) {
	met := w.describe(e)
	if met.GroupWaits = e.isOwned; met.GroupWaits {
		w.shared.gates.close(w.request.ShareGroup, gate{e.stub, met})
	}
	if ctx.Err() == nil {
		w.shared.Observe(&met)
	}
}

// tryGate has the object checked for which the group waits, and reports if it still does.
func (w *resolution) tryGate(ctx context.Context) {
	g, closed := w.shared.gates.of(w.request.ShareGroup)
	if !closed {
		return
	}
	select {
	case <-w.check(ctx, g.stub):
	case <-time.After(longestHold):
	}
	if g, closed = w.shared.gates.of(w.request.ShareGroup); closed && ctx.Err() == nil {
		g.met.Time, g.met.Client = time.Now(), w.request.Client
		w.shared.Observe(&g.met)
	}
}

func isUnreachable(e *entry) bool { return e.result == observe.StubUnreachable }

// acquiredStubs returns those that are to be read. They all fit, unless the broker has acquired more than max_records.
func (w *resolution) acquiredStubs() (due []*entry) {
	bytes := 0
	for _, p := range w.byTurn {
		p.acquired = p.Acquired(w.frame)
		for _, e := range p.entries {
			switch {
			case !e.isOpen(), e.deliveries() == 0:
			case bytes > 0 && bytes+w.memoryFor(e) > w.shared.Pool.Size()+2*stub.MaxBytes: // a buffer can be twice its value
				e.result, e.cause = observe.StubUnreachable, "the broker acquired more records than fit in memory; raise --memory"
			default:
				due, bytes = append(due, e), bytes+w.memoryFor(e)
			}
		}
	}
	return due
}

// stillAcquired returns the ranges without the offsets from first to last. The consumer then does not acknowledge those, and they
// are delivered again once their locks expire.
func stillAcquired(ranges []protocol.Acquired, first, last int64) (left []protocol.Acquired) {
	for _, a := range ranges {
		if a.FirstOffset < first {
			left = append(left, protocol.Acquired{FirstOffset: a.FirstOffset, LastOffset: min(a.LastOffset, first-1), DeliveryCount: a.DeliveryCount})
		}
		if a.LastOffset > last {
			left = append(left, protocol.Acquired{FirstOffset: max(a.FirstOffset, last+1), LastOffset: a.LastOffset, DeliveryCount: a.DeliveryCount})
		}
	}
	return left
}
