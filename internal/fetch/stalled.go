package fetch

import (
	"context"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
)

// This file keeps an object for which the store hangs from holding up every response of its consumers. Each is waited for once,
// and from then on only checked in the background.

const (
	// stalledAfter is how long a read must have taken to fail. One that fails sooner costs little to try again.
	stalledAfter = time.Second
	maxStalled   = 1024
)

type stalled struct {
	mu     sync.Mutex // guards causes
	causes map[stub.Object]string
}

func (s *stalled) add(object stub.Object, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.causes == nil || len(s.causes) >= maxStalled { // those that nobody fetches again would stay for ever
		s.causes = map[stub.Object]string{}
	}
	s.causes[object] = err.Error()
}

func (s *stalled) causeOf(object stub.Object) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.causes[object]
}

func (s *stalled) remove(object stub.Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.causes, object)
}

// hasStalled gives an entry its result if its object has.
func (w *resolution) hasStalled(ctx context.Context, e *entry) bool {
	cause := w.shared.stalled.causeOf(e.stub.Object)
	if cause == "" {
		return false
	}
	e.result, e.cause = observe.StubUnreachable, cause
	select {
	case w.checking <- struct{}{}:
		go w.check(ctx, e.stub)
	default:
	}
	return true
}

func (r *Resolver) check(ctx context.Context, s stub.Stub) {
	defer func() { <-r.checking }()
	start, memory := time.Now(), r.shared.Pool.Holder()
	defer memory.Release()
	if responded(r.shared.try(ctx, &s, &memory)) || time.Since(start) < stalledAfter && ctx.Err() == nil {
		r.shared.stalled.remove(s.Object)
	}
}

// try reads an object only to learn whether that works. A store can say that it has one, and then deny it or hang.
func (s *Shared) try(ctx context.Context, of *stub.Stub, memory Memory) error {
	if err := s.get(ctx, of, nil); err != nil || of.Size > s.MaxValue {
		return err
	}
	if err := memory.BeginAside(ctx, buffer.Capacity(of.Size)); err != nil {
		return err
	}
	defer memory.Give(buffer.Capacity(of.Size))
	value := buffer.Get(of.Size)
	defer value.Release()
	return s.get(ctx, of, value.B[:of.Size])
}
