package split

import (
	"cmp"
	"iter"
	"slices"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/protocol"
)

// This file holds the records that are offloaded. Each is a piece by itself, so no cut depends on a stub's bytes.

// bytesPerOffloaded is about what an Offloaded takes, with its object's name.
const bytesPerOffloaded = 256

// Offloading lets a record that is too large even alone be replaced by a stub.
type Offloading struct {
	MaxValue int
	// Longest stands in for a stub until its value is stored.
	Longest stub.Stub
	// NoHeaders is true if the broker has only message formats without headers.
	NoHeaders bool
}

// Offloaded is a record that goes as a stub.
type Offloaded struct {
	Index int
	// Stub is nil until the caller has put the value in the store.
	Stub *stub.Stub
}

// findOffloaded returns the place of the first offloaded record from i on, and whether that is i.
func (c *Cutter) findOffloaded(i int) (at int, found bool) {
	return slices.BinarySearchFunc(c.offloaded, i, func(o *Offloaded, i int) int { return cmp.Compare(o.Index, i) })
}

func (c *Cutter) isOffloaded(i int) bool {
	_, found := c.findOffloaded(i)
	return found
}

// OffloadedIn returns the offloaded records of a run, in order.
func (c *Cutter) OffloadedIn(from, to int) []*Offloaded {
	first, _ := c.findOffloaded(from)
	end, _ := c.findOffloaded(to)
	return c.offloaded[first:end]
}

// runEnd returns the furthest that a piece from a record can reach.
func (c *Cutter) runEnd(from int) int {
	if at, _ := c.findOffloaded(from); at < len(c.offloaded) {
		return min(max(c.offloaded[at].Index, from+1), c.LongestRun(from))
	}
	return c.LongestRun(from)
}

// Offload has record i go as a stub from now on, and reports whether it can. If not, Obstacle may say why.
func (c *Cutter) Offload(limit limits.Limit, i int) bool {
	at, found := c.findOffloaded(i)
	if found || c.offloading == nil {
		return false
	}
	if obstacle := c.obstacle(limit, i); obstacle != "" {
		c.Obstacle = obstacle
		return false
	}
	_ = c.Take(bytesPerOffloaded) // the proxy's budget does not fail once a batch is open
	c.offloaded, c.last, c.ahead = slices.Insert(c.offloaded, at, &Offloaded{Index: i}), Piece{}, false
	return true
}

func (c *Cutter) obstacle(limit limits.Limit, i int) observe.Obstacle {
	switch fields := c.Fields(i); {
	case c.offloading.NoHeaders, limit.Configs != nil && limit.Configs.OldFormat:
		return observe.NoHeaders
	case len(fields.Value) > c.offloading.MaxValue:
		return observe.OverOffloadMax
	case fields.Value == nil, fields.BytesBesideValue() > stub.MaxBytes:
		return observe.LargeKeyOrHeader
	}
	if p := c.stubPiece(limit, i, &c.offloading.Longest); p.Size.Bytes > stub.MaxBytes || p.Size.Bytes > largestSendable(limit) {
		return observe.LargeKeyOrHeader
	}
	return ""
}

// largestSendable returns the largest size that is not known to be rejected.
func largestSendable(limit limits.Limit) int {
	return min(limit.Rejected-1, cmp.Or(limit.MaxSent, limits.Unbounded))
}

// OffloadUnfit offloads the records that the broker is known to reject even alone. One that is only over the operator's
// limit stays as it is.
func (c *Cutter) OffloadUnfit(limit limits.Limit) {
	if c.offloading != nil {
		c.offloadOver(limit, limit.Rejected-1)
	}
}

// offloadOver offloads the records that take more than so many bytes alone, and reports whether it could for all.
func (c *Cutter) offloadOver(limit limits.Limit, bytes int) bool {
	for i := range c.recordsOver(limit, bytes) {
		if !c.Offload(limit, i) {
			return false
		}
	}
	return true
}

// recordsOver yields the records, other than offloaded ones, that take more than so many bytes alone or cannot be sent at all.
func (c *Cutter) recordsOver(limit limits.Limit, bytes int) iter.Seq[int] {
	return func(yield func(int) bool) {
		floor := min(bytes, largestSendable(limit))
		for i := range c.Count {
			if !c.mayBeOver(i, floor) || c.isOffloaded(i) {
				continue
			}
			var sent int
			if c.Codec == protocol.None && c.Magic == 2 { // that spares a copy
				sent = c.PlainSize(i, i+1)
			} else {
				sent = len(c.Build(limit, i, i+1).Data)
			}
			if (limit.Unsendable(sent) || limit.MeasureRun(c.Records, i, i+1, sent).Bytes > bytes) && !yield(i) {
				return
			}
		}
	}
}

// offloadUnencodable offloads the records that there is no memory to encode, and reports whether it could for all.
func (c *Cutter) offloadUnencodable(limit limits.Limit) bool {
	for i := range c.Count {
		if !c.CanEncode(i) && !c.Offload(limit, i) {
			return false
		}
	}
	return true
}

// SetStub gives an offloaded record its stub, or with nil takes that back.
func (c *Cutter) SetStub(o *Offloaded, s *stub.Stub) { o.Stub, c.last, c.ahead = s, Piece{}, false }

// buildStub is Build for an offloaded record.
func (c *Cutter) buildStub(limit limits.Limit, o *Offloaded) Piece {
	c.out.Release()
	p := c.stubPiece(limit, o.Index, cmp.Or(o.Stub, &c.offloading.Longest))
	if c.out = nil; o.Stub == nil {
		p.Data = nil
	}
	c.count(len(p.Data))
	return p
}

func (c *Cutter) stubPiece(limit limits.Limit, i int, s *stub.Stub) Piece {
	fields := s.For(c.Fields(i))
	before, after := c.BatchAround(i, fields)
	data := slices.Concat(before, fields.Value, after)
	size := limits.Size{Bytes: len(data), Least: len(data), Most: len(data)}
	if limit.Configs.StoredCodec(protocol.None) != protocol.None {
		size.Most = limits.WorstCase(len(data))
	}
	return Piece{From: i, To: i + 1, Data: data, Size: size, IsStub: true}
}
