package fetch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
)

// This file reads objects, and makes records of them.

// valueBytes returns how much of an entry's object is read. Of one that is too large, the store is only asked whether it has it.
func (w *resolution) valueBytes(e *entry) int {
	if e.stub.Size > w.shared.MaxValue {
		return 0
	}
	return e.stub.Size
}

func (w *resolution) memoryFor(e *entry) int {
	return buffer.Capacity(w.valueBytes(e)) + 2*(e.bytes-e.stub.Size)
}

// reserve takes the memory for an entry's record. It waits for that only if the record must be in the response.
func (w *resolution) reserve(e *entry, must bool) bool {
	if must {
		w.memory.Take(w.memoryFor(e))
	}
	return must || w.memory.TryBegin(w.memoryFor(e))
}

func (w *resolution) free(e *entry) {
	e.value.Release()
	e.value = nil
	w.memory.Give(w.memoryFor(e))
}

// read finds the results of entries that have their memory.
func (w *resolution) read(ctx context.Context, entries []*entry) {
	errs := make([]error, len(entries))
	var reading sync.WaitGroup
	for i, e := range entries {
		e.value = buffer.Get(w.valueBytes(e))
		e.value.B = e.value.B[:w.valueBytes(e)]
		reading.Go(func() {
			start := time.Now()
			errs[i] = w.shared.Store.Get(ctx, &e.stub, e.value.B)
			if !errors.Is(errs[i], context.Canceled) {
				w.shared.stalls.note(start, responded(errs[i]))
			}
		})
	}
	reading.Wait()
	for i, e := range entries {
		if errs[i] == nil && len(e.value.B) == e.stub.Size {
			w.restore(e)
			continue
		}
		switch w.free(e); {
		case errs[i] == nil:
			e.result, e.cause = observe.StubTooLarge, fmt.Sprintf("its value has %d bytes, and --offload-max is %d", e.stub.Size, w.shared.MaxValue)
		case responded(errs[i]):
			w.miss(e, errs[i].Error())
		default:
			e.result, e.cause = observe.StubUnreachable, errs[i].Error()
		}
	}
}

func responded(err error) bool { return err == nil || errors.Is(err, offload.ErrMissing) }

// restore builds the record's batch from the stub's as it was fetched, since the topic may have changed that.
func (w *resolution) restore(e *entry) {
	records, _ := stub.Open(e.stored, room{w.memory}) // it has been opened before
	defer records.Close()
	_, record, _ := stub.Read(records.Fields(0))
	if record.Value, e.result = e.value.B, observe.StubResolved; stub.IsMessage(e.batch) {
		e.before = records.MessageBefore(stub.Magic(e.batch), record)
	} else {
		e.before, e.after = records.BatchAround(0, record)
	}
}

// A store has stalled if a read failed after stalledAfter, and none has had a response since that began. One response in each
// stalledPause then waits for it, and the others go on with the records that they have.
const stalledAfter, stalledPause = 3 * time.Second, 10 * time.Second

type stalls struct {
	mu                   sync.Mutex // guards the rest
	respondedAt, retryAt time.Time
	// trial is the one response that may read before retryAt.
	trial *Request
}

func (s *stalls) note(start time.Time, responded bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch now := time.Now(); {
	case responded:
		s.respondedAt, s.retryAt, s.trial = now, time.Time{}, nil
	case now.Sub(start) < stalledAfter: // it costs little to try again
		s.retryAt, s.trial = time.Time{}, nil
	case s.respondedAt.Before(start):
		s.retryAt, s.trial = now.Add(stalledPause), nil
	}
}

func (s *stalls) mayRead(w *resolution) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if now := time.Now(); !s.retryAt.IsZero() && now.After(s.retryAt) {
		s.retryAt, s.trial = now.Add(stalledPause), w.request
	}
	return s.retryAt.IsZero() || s.trial == w.request
}
