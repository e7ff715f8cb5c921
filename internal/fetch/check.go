package fetch

import (
	"context"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/stub"
)

// This file reads an object in the background, only to learn whether that works again. A store can say that it has one, and
// then deny it or hang. Such a read holds the object's size for as long as it hangs, so the whole proxy makes one at a time:
// with one for each consumer that is stuck, the others would get no memory.

type checks struct {
	mu sync.Mutex // guards objects, and the making of reading
	// objects holds those that are being checked.
	objects map[stub.Object]bool
	// reading holds a value while one is read.
	reading chan struct{}
}

// begin fails if the object is being checked.
func (c *checks) begin(object stub.Object) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.objects == nil {
		c.objects, c.reading = map[stub.Object]bool{}, make(chan struct{}, 1)
	}
	begun := c.objects[object]
	c.objects[object] = true
	return !begun
}

func (c *checks) end(object stub.Object) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.objects, object)
}

// check returns a channel that is closed at its end. That is at once if the connection or the object has a check already.
func (r *Resolver) check(ctx context.Context, of stub.Stub) <-chan struct{} {
	ended, shared := make(chan struct{}), r.shared
	select {
	case r.checking <- struct{}{}:
	default:
		close(ended)
		return ended
	}
	go func() {
		defer close(ended)
		defer func() { <-r.checking }()
		if !shared.checks.begin(of.Object) {
			return
		}
		defer shared.checks.end(of.Object)
		if took, err := shared.try(ctx, &of); ctx.Err() == nil {
			shared.stalled.note(of.Object, took, err)
			shared.gates.note(of.Object, err)
		}
	}()
	return ended
}

// try returns the result of the last request to the store, and how long that took.
func (s *Shared) try(ctx context.Context, of *stub.Stub) (time.Duration, error) {
	if took, err := s.get(ctx, of, nil); err != nil || of.Size > s.MaxValue {
		return took, err
	}
	select {
	case s.checks.reading <- struct{}{}:
		defer func() { <-s.checks.reading }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	memory := s.Pool.Holder()
	defer memory.Release()
	if err := memory.BeginAside(ctx, buffer.Capacity(of.Size)); err != nil {
		return 0, err
	}
	value := buffer.Get(of.Size)
	defer value.Release()
	return s.get(ctx, of, value.B[:of.Size])
}
