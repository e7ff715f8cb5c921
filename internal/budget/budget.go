// Package budget bounds the memory that all connections hold together.
package budget

import (
	"context"
	"sync"
)

// Budget is a number of bytes that holders take from as their needs grow.
//
// Holders that each have a part and wait for more would wait for ever. So when the budget is spent, one of them
// at a time may overdraw it, until it has given everything back. The most that is ever held is therefore the
// budget plus what one holder needs.
type Budget struct {
	size int

	mu        sync.Mutex // guards the rest, and the holders' counts
	used      int
	overdrawn *Holder
	waiting   int
	// freed is closed when something is given back. It is nil while nobody waits.
	freed chan struct{}
}

// New returns a budget of size bytes.
func New(size int) *Budget { return &Budget{size: size} }

// Usage returns the bytes held, and how many holders wait for more.
func (b *Budget) Usage() (used, waiting int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used, b.waiting
}

// Holder is one user's share. It must not be copied once used.
type Holder struct {
	budget *Budget
	held   int
}

// Holder returns a share that holds nothing yet.
func (b *Budget) Holder() Holder { return Holder{budget: b} }

// Take waits until n more bytes may be held, or ctx ends.
func (h *Holder) Take(ctx context.Context, n int) error {
	b := h.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.used+n > b.size && b.overdrawn != h {
		if b.overdrawn == nil {
			b.overdrawn = h
			break
		}
		if b.freed == nil {
			b.freed = make(chan struct{})
		}
		freed := b.freed
		b.waiting++
		b.mu.Unlock()
		select {
		case <-freed:
		case <-ctx.Done():
		}
		b.mu.Lock()
		if b.waiting--; ctx.Err() != nil {
			return ctx.Err()
		}
	}
	b.used += n
	h.held += n
	return nil
}

// TryTake takes n bytes if they are free.
func (h *Holder) TryTake(n int) bool {
	b := h.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used+n > b.size {
		return false
	}
	b.used += n
	h.held += n
	return true
}

// Seize holds n more bytes without waiting, for memory that is bounded in another way.
func (h *Holder) Seize(n int) { h.Give(-n) }

// Give gives n bytes back.
func (h *Holder) Give(n int) {
	h.budget.mu.Lock()
	defer h.budget.mu.Unlock()
	h.give(n)
}

func (h *Holder) give(n int) {
	b := h.budget
	b.used -= n
	if h.held -= n; h.held == 0 && b.overdrawn == h {
		b.overdrawn = nil
	}
	if b.freed != nil && n >= 0 {
		close(b.freed)
		b.freed = nil
	}
}

// Held returns the bytes held. Only the goroutine that takes and gives may call it.
func (h *Holder) Held() int { return h.held }

// Release gives everything back.
func (h *Holder) Release() {
	h.budget.mu.Lock()
	defer h.budget.mu.Unlock()
	h.give(h.held)
}
