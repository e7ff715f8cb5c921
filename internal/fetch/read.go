package fetch

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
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

// reserve takes the memory for an entry's record. It waits for that only if the response would have nothing else.
func (w *resolution) reserve(ctx context.Context, e *entry, first bool) bool {
	if !first {
		return w.memory.TryBegin(w.memoryFor(e))
	}
	if !w.request.isShare() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, w.startedAt.Add(memoryTime))
		defer cancel()
	}
	return w.memory.BeginAside(ctx, w.memoryFor(e)) == nil
}

func (w *resolution) free(e *entry) {
	e.value.Release()
	e.value = nil
	w.memory.Give(w.memoryFor(e))
}

// read finds the results of entries that have their memory.
func (w *resolution) read(ctx context.Context, entries []*entry) {
	errs := make([]error, len(entries))
	untilStall, giveUp := context.WithCancel(ctx) // the larger objects would be waited for longer
	defer giveUp()
	var reading sync.WaitGroup
	for i, e := range entries {
		e.value = buffer.Get(w.valueBytes(e))
		e.value.B = e.value.B[:w.valueBytes(e)]
		reading.Go(func() {
			took, err := w.shared.get(untilStall, &e.stub, e.value.B)
			if errs[i] = err; !errors.Is(err, context.Canceled) && w.shared.stalled.note(e.stub.Object, took, err) {
				giveUp()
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
		case errors.Is(errs[i], context.Canceled) && ctx.Err() == nil:
			e.skipped = true
		case responded(errs[i]):
			w.miss(e, errs[i].Error())
		default:
			e.result, e.cause = observe.StubUnreachable, errs[i].Error()
		}
	}
}

// get is for a goroutine that no connection guards.
func (s *Shared) get(ctx context.Context, of *stub.Stub, dst []byte) (took time.Duration, err error) {
	start := time.Now()
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	err = s.Store.Get(ctx, of, dst)
	return time.Since(start), err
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
