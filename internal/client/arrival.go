package client

import (
	"sync/atomic"
	"time"

	"github.com/batchfit/batchfit/internal/socket"
)

// While others wait for memory, a request that holds some must arrive at leastPace bytes a second, over paceWindow.
const leastPace, paceWindow = 64_000, 5 * time.Second

// arrival measures how fast a large request arrives, once it has its memory. Like socket.Wait it reads no clock.
type arrival struct {
	ticks atomic.Int64 // 0 while no such request is arriving
	bytes atomic.Int64
	// earlier holds bytes as it was at the latest ticks. It is the watchdog's.
	earlier [paceWindow / socket.TickInterval]int64
}

func (a *arrival) begin()        { a.ticks.Store(1) }
func (a *arrival) end()          { a.ticks.Store(0) }
func (a *arrival) add(bytes int) { a.bytes.Add(int64(bytes)) }

// tick returns the bytes that arrived in the last paceWindow, if one request has been arriving for all of it.
func (a *arrival) tick() (bytes int, measured bool) {
	ticks, window := a.ticks.Load(), int64(len(a.earlier))
	if ticks == 0 || !a.ticks.CompareAndSwap(ticks, ticks+1) {
		return 0, false
	}
	now, then := a.bytes.Load(), &a.earlier[ticks%window]
	bytes, *then = int(now-*then), now
	return bytes, ticks > window
}
