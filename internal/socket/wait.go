package socket

import (
	"sync/atomic"
	"time"
)

// TickInterval is how often a watchdog calls Tick.
const TickInterval = time.Second

// Wait times one kind of waiting for a peer. It counts a watchdog's ticks, so beginning it reads no clock and sets no
// timer, which every request would pay for.
type Wait struct {
	ticks    atomic.Int32 // 0 while nothing waits
	progress uint64       // the watchdog's
}

// Begin starts the wait, or starts it again.
func (w *Wait) Begin() { w.ticks.Store(1) }

// End ends the wait, and reports whether it had begun.
func (w *Wait) End() bool { return w.ticks.Swap(0) != 0 }

// Running reports whether the wait has begun and not ended.
func (w *Wait) Running() bool { return w.ticks.Load() != 0 }

// Tick returns the least time for which the wait has run without progress on the connection, which may be nil.
func (w *Wait) Tick(conn *Conn) time.Duration {
	before := w.ticks.Load()
	if before == 0 {
		return 0
	}
	ticks := before
	if conn != nil {
		if progress := conn.Progress(); progress != w.progress {
			w.progress, ticks = progress, 1
		}
	}
	if !w.ticks.CompareAndSwap(before, ticks+1) {
		return 0
	}
	return time.Duration(ticks-1) * TickInterval
}
