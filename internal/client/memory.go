package client

import (
	"context"
	"errors"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/budget"
	"github.com/batchfit/batchfit/internal/footprint"
	"github.com/batchfit/batchfit/internal/frame"
)

const (
	// Reading pauses while a connection holds this much, or a quarter of the frames pool. That covers the five batches
	// that a producer keeps in flight, so that its closing is seen behind them.
	maxUnfinishedBytes    = 64 << 20
	maxUnfinishedRequests = 1024
	// frameAllowance is what a connection may read though the pool is spent, so that heartbeats and Metadata get through.
	frameAllowance = frame.FirstAllocation + 4<<10

	// bytesPerEntry is about what one decoded topic or partition takes, with its delivery and its response.
	bytesPerEntry = 1536
	// A connection's unfinished requests beyond freeRequests count bytesPerRequest each, with a small response.
	freeRequests, bytesPerRequest = 8, 2 << 10
)

// Pools is the memory that all connections share. A request takes frames first and working memory second, and nothing
// that holds working memory waits for frames. Were they one pool, frames that wait to be opened could fill it for good.
type Pools struct {
	// Frames holds requests. Working holds batches that are opened, and the pieces made of them. Responses holds those
	// that cannot be passed on as they arrive; nothing waits for it. Fetched holds consumers' responses while offload is on, and
	// the records of their stubs.
	Frames, Working, Responses, Fetched *budget.Budget
}

// NewPools returns the pools that the settings allow.
func NewPools(cfg *config.Config) Pools {
	return Pools{budget.New(footprint.Frames(cfg)), budget.New(footprint.Working(cfg)), budget.New(footprint.Responses(cfg)), budget.New(footprint.Fetched(cfg))}
}

// accounts is one connection's part of the Pools.
type accounts struct {
	frames, working, responses, fetched *budget.Account
	// share is the size of the frames at which it stops reading.
	share int
	slow  bool // the watchdog's
}

func (p Pools) open(ctx context.Context) accounts {
	return accounts{
		frames: p.Frames.Account(ctx, frameAllowance), working: p.Working.Account(ctx, 0), responses: p.Responses.Account(ctx, responseAllowance),
		fetched: p.Fetched.Account(ctx, responseAllowance), share: max(min(p.Frames.Size()/4, maxUnfinishedBytes), frameAllowance),
	}
}

func (a *accounts) held() int {
	return a.frames.Held() + a.working.Held() + a.responses.Held() + a.fetched.Held()
}

func (a *accounts) setSlow(slow bool) {
	if slow != a.slow {
		a.slow = slow
		a.frames.SetSlow(slow)
		a.working.SetSlow(slow)
	}
}

var errWorkingMemorySpent = errors.New("the working memory is spent")

// working is a share of the working memory, as a produce.Budget. The reader, the pipeline and the writer each have
// their own.
type working struct {
	budget.Holder
	pool       *budget.Budget
	maxBytes   int
	neverWaits bool
}

func newWorking(c *Conn) working {
	return working{Holder: c.memory.working.Holder(), pool: c.shared.Memory.Working, maxBytes: int(c.shared.Config.MaxDecompressed)}
}

func (w *working) MaxBytes() int { return w.maxBytes }
func (w *working) Full() bool    { return w.Held() >= footprint.OpenBatches(w.maxBytes) }

func (w *working) Scarce() bool { return w.pool.Scarce() }

func (w *working) Take(bytes int) error {
	switch begun := w.Held() > 0; {
	case w.neverWaits && w.TryTake(bytes):
		return nil
	case w.neverWaits:
		return errWorkingMemorySpent
	case begun:
		w.Holder.Take(bytes)
		return nil
	}
	return w.Begin(bytes)
}
