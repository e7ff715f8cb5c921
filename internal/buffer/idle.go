package buffer

import (
	"slices"
	"sync"
	"time"
)

const (
	// MaxExcess is how far the large buffers, in use and idle, can be above the most that were ever in use at once,
	// unless they are within what Keep allows.
	MaxExcess = 8 << 20
	// idleFor is how long a large buffer is kept for reuse.
	idleFor = 10 * time.Second
)

// idle keeps the large buffers. A sync.Pool would keep each size's peak for two collections, so that traffic which
// changes its sizes would have several times the budget resident. Here idle buffers make way for new ones, and their
// pages go back to the system at once.
var idle idleBuffers

type idleBuffers struct {
	mu      sync.Mutex // guards the rest
	buffers []idleBuffer
	// bytes counts those, and inUse the large buffers that are not idle.
	bytes, inUse, keep int
	// owed is what has been allocated and not yet made up for.
	owed int
}

type idleBuffer struct {
	*Buffer
	since time.Time
}

func (l *idleBuffers) put(b *Buffer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.buffers, l.bytes, l.inUse = append(l.buffers, idleBuffer{b, time.Now()}), l.bytes+cap(b.B), max(l.inUse-cap(b.B), 0)
}

func (l *idleBuffers) get(size int) *Buffer {
	if b := l.reuse(size); b != nil {
		return b
	}
	l.makeWay(size)
	return &Buffer{B: make([]byte, 0, size)}
}

func (l *idleBuffers) reuse(size int) *Buffer {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inUse += size
	for i, b := range slices.Backward(l.buffers) {
		if cap(b.B) == size {
			l.buffers, l.bytes = slices.Delete(l.buffers, i, i+1), l.bytes-size
			return b.Buffer
		}
	}
	return nil
}

// makeWay drops idle buffers for n bytes that are about to be allocated.
func (l *idleBuffers) makeWay(n int) {
	const mostOwed = 1 << largestClass // one small buffer is not worth a large one
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.owed += n; l.owed < mostOwed {
		return
	}
	for l.owed > 0 && l.bytes > MaxExcess-mostOwed && l.bytes+l.inUse > l.keep {
		l.owed -= l.dropOldest()
	}
	l.owed = 0
}

func (l *idleBuffers) dropOldest() (size int) {
	b := l.buffers[0].B
	discard(b[:cap(b)])
	l.buffers, l.bytes = slices.Delete(l.buffers, 0, 1), l.bytes-cap(b)
	return cap(b)
}

// Keep lets the large buffers, in use and idle, take so many bytes before any has to make way. Faulting a new buffer's
// pages in costs more than splitting a batch of its size, and batches come in many sizes.
func Keep(bytes int) {
	idle.mu.Lock()
	defer idle.mu.Unlock()
	idle.keep = bytes
}

// Expire drops the large buffers that have not been used for a while.
func Expire(now time.Time) {
	idle.mu.Lock()
	defer idle.mu.Unlock()
	for len(idle.buffers) > 0 && now.Sub(idle.buffers[0].since) > idleFor {
		idle.dropOldest()
	}
}

// DropIdle drops all the large buffers that are not in use. It is for when a proxy stops, as nothing calls Expire then.
func DropIdle() {
	idle.mu.Lock()
	defer idle.mu.Unlock()
	for len(idle.buffers) > 0 {
		idle.dropOldest()
	}
}
