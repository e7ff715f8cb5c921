package proxy

import (
	"context"

	"github.com/batchfit/batchfit/internal/budget"
)

// The memory budget is in two halves, one for frames and one for decompressing. Were it one, frames that wait to
// be decompressed could fill it, and never leave.

const (
	// smallRequest is how much a connection with little in hand may read though the budget is spent, so that
	// heartbeats and metadata get through.
	smallRequest = 16 << 10
	// bytesPerEntry is about what one decoded topic or partition of a Produce request takes.
	bytesPerEntry = 512
)

// reserve waits for room for more of a request.
func (c *conn) reserve(r *request, bytes int) error {
	if r.memory.Held()+bytes <= smallRequest && r.alone {
		r.memory.Seize(bytes)
		return nil
	}
	if r.memory.TryTake(bytes) {
		return nil
	}
	if err := c.flush(&c.outbox, &c.readerRoom); err != nil {
		return err
	}
	// Meanwhile it is not the client that stalls.
	if c.stalls.clientRead.end() {
		defer c.stalls.clientRead.begin()
	}
	return r.memory.Take(c.ctx, bytes)
}

// room is the protocol.Room of one goroutine of a connection.
type room struct {
	budget.Holder
	ctx      context.Context
	maxBytes int
}

func (c *conn) newRoom() room {
	return room{c.proxy.decompressing.Holder(), c.ctx, int(c.proxy.config.MaxDecompressed)}
}

func (r *room) MaxBytes() int        { return r.maxBytes }
func (r *room) Take(bytes int) error { return r.Holder.Take(r.ctx, bytes) }

// isFull reports whether further batches should wait until those that are open are done.
func (r *room) isFull() bool { return r.Held() >= r.maxBytes/2 }

// memoryUsage returns the bytes that count against the budget, and how many connections wait for it.
func (p *Proxy) memoryUsage() (used, waiting int) {
	used, waiting = p.frames.Usage()
	moreUsed, moreWaiting := p.decompressing.Usage()
	return used + moreUsed, waiting + moreWaiting
}
