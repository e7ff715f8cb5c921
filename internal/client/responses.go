package client

import (
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/budget"
	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/fetch"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
)

// This file decides whether a response is passed on as it arrives, or held whole. It never waits for memory, since only
// responses free it. Those that may hold stubs have a pool of their own.

const (
	// streamFrom is the length from which a response is passed on as it arrives, if its API allows.
	streamFrom = 64 << 10
	// smallResponse is the length up to which a response counts with its request.
	smallResponse = 1 << 10
	// responseAllowance is what a connection may hold of larger ones though the pool is spent.
	responseAllowance = 8 << 10
	// decodedFactor is how many times its length a response takes while it is decoded and encoded again.
	decodedFactor = 4
)

// heldResponse is the memory of a response that the client does not have yet.
type heldResponse struct {
	to       *produce.Request
	memory   *budget.Holder
	resolved *fetch.Response // nil unless it had stubs
}

func (h heldResponse) release() {
	h.resolved.Release()
	h.memory.Release()
}

// takeResponse takes the response that the link has found. It returns nil if it has passed that to the client.
func (d *driver) takeResponse(key kmsg.Key, length int) (*buffer.Buffer, error) {
	if d.shared.Fetch != nil && (key == kmsg.Fetch || key == kmsg.ShareFetch) {
		if r, first := d.awaited(); r.Fetch != nil {
			return d.takeFetched(r, first, length)
		}
	}
	// The responses to Produce and to lookups count with the partitions that they are for.
	if key == kmsg.Produce || length <= smallResponse {
		return d.link.Read(length, nil)
	}
	r, first := d.awaited()
	if r == nil {
		return d.link.Read(length, nil)
	}
	streams, bytes := apiOf(r.Key).streams(), buffer.Capacity(length)
	if !streams {
		bytes *= decodedFactor
	}
	if length < streamFrom && d.hold(r, bytes, d.memory.responses, d.shared.Memory.Responses) {
		return d.link.Read(length, nil)
	}
	if !first {
		first = d.writeEarlierResponses()
	}
	switch {
	case first && streams:
		return nil, d.stream(r, length)
	case d.hold(r, bytes, d.memory.responses, d.shared.Memory.Responses), d.hold(r, bytes, d.memory.frames, d.shared.Memory.Frames):
		return d.link.Read(length, nil)
	}
	err := fmt.Errorf("a %s response of %d bytes cannot be passed on as it arrives, and there is no memory to hold it; raise --memory", r.Key.Name(), length)
	d.failWith(observe.ResponseNotHeld, err)
	return nil, err
}

func (d *driver) awaited() (r *produce.Request, first bool) {
	d.locked(func(p *produce.Pipeline) { r, first = p.Awaited() })
	return r, first
}

// writeEarlierResponses reports whether the client then has all that come before the awaited one. It does not if one of
// them is for a batch that has to be sent again.
func (d *driver) writeEarlierResponses() (first bool) {
	d.respond(nil)
	d.responding.Lock() // another goroutine may be writing them
	defer d.responding.Unlock()
	_, first = d.awaited()
	return first
}

// hold takes memory for the response to r until r is retired, if the pool has it.
func (d *driver) hold(r *produce.Request, bytes int, account *budget.Account, pool *budget.Budget) bool {
	memory := new(account.Holder())
	if bytes > max(pool.Largest(), responseAllowance) || !memory.TryBegin(bytes) {
		return false
	}
	d.keep(r, memory)
	return true
}

func (d *driver) keep(r *produce.Request, memory *budget.Holder) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.held = append(d.held, heldResponse{to: r, memory: memory})
}

// releaseResponses runs under the lock.
func (d *driver) releaseResponses(written []*produce.Request) {
	released := 0
	for _, r := range written {
		if released < len(d.held) && d.held[released].to == r {
			d.held[released].release()
			released++
		}
	}
	d.held = slices.Delete(d.held, 0, released)
}

func (d *driver) stream(r *produce.Request, length int) error {
	var edit func(*frame.Relay) error
	if stream := apiOf(r.Key).stream; stream != nil {
		edit = func(relay *frame.Relay) error { return stream(d.Conn, r, relay) }
	}
	d.streaming.Begin()
	err := d.link.Stream(length, d.socket, edit)
	if err == nil {
		d.streaming.End()
	}
	return err
}
