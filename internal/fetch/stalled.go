package fetch

import (
	"context"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
)

// This file keeps an object for which the store hangs from holding up every response of its consumers. Each is waited for once,
// and from then on only checked in the background.

const (
	// stalledAfter is how long a read must have taken to fail. One that fails sooner costs little to try again.
	stalledAfter = time.Second
	// stalledFor is how long that says something of the object. Each check that fails renews it.
	stalledFor = 5 * time.Minute
	maxStalled = 1024
)

type stall struct {
	cause string
	at    time.Time
}

type stalled struct {
	mu      sync.Mutex // guards objects
	objects map[stub.Object]stall
}

// note takes the end of a read that was not cancelled, and reports whether it has stalled.
func (s *stalled) note(object stub.Object, took time.Duration, err error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if responded(err) || took < stalledAfter {
		delete(s.objects, object)
		return false
	}
	if s.objects == nil || len(s.objects) >= maxStalled { // those that nobody fetches again would stay for ever
		s.objects = map[stub.Object]stall{}
	}
	s.objects[object] = stall{err.Error(), time.Now()}
	return true
}

func (s *stalled) causeOf(object stub.Object) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if stall := s.objects[object]; time.Since(stall.at) < stalledFor {
		return stall.cause
	}
	return ""
}

// hasStalled gives an entry its result if its object has.
func (w *resolution) hasStalled(ctx context.Context, e *entry) bool {
	cause := w.shared.stalled.causeOf(e.stub.Object)
	if cause == "" {
		return false
	}
	e.result, e.cause = observe.StubUnreachable, cause
	w.check(ctx, e.stub)
	return true
}
