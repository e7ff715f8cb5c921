package proxy

import (
	"errors"
	"fmt"
	"time"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

// observe describes the batches of a request, once. It runs before the answer is written, so that a client
// which has its answer finds its batch in the metrics.
func (c *conn) observe(r *request, room *room) {
	p := r.produce
	if p == nil || p.observed {
		return
	}
	p.observed = true
	now := time.Now()
	responded := r.expectsResponse()
	for i := range p.parts {
		pt := &p.parts[i]
		responded = responded && pt.responded
		if !pt.measured || len(pt.brokerErrors) > 0 || pt.size.Bytes > pt.limit.Bytes {
			pt.measure(room, now) // the answer may have taught something
		}
		b := observe.Batch{
			Time: now, ClientID: r.clientID, Client: c.peer, Host: c.peerHost, Topic: pt.topic.Name, Partition: pt.name.index, Acks: p.request.Acks,
			Outcome: p.outcome(pt), Cause: pt.result.Unsplittable, CompressedWith: pt.result.Codec,
			Pieces: pt.result.Pieces, Interleaved: pt.result.Interleaved, Recovered: pt.result.Recovered,
			Error: pt.result.Response.ErrorCode, NoResponse: !pt.responded && !p.sentBlind, BrokerErrors: pt.brokerErrors,
		}
		b.Describe(pt.Batch, pt.Data, pt.size, pt.limit)
		if p.bridged {
			b.Magic = pt.sentMagic
		}
		if b.Outcome.Oversized() {
			e := pt.examine(room)
			b.LargestIndex, b.LargestRecord, b.UnfitIndex, b.UnfitRecord = e.LargestIndex, e.LargestBytes, e.UnfitIndex, e.UnfitBytes
		}
		c.proxy.observe(&b)
		if pt.noRoom {
			c.proxy.fault(observe.DecompressionLimit, c.peer, r.clientID,
				fmt.Errorf("a batch of %d bytes takes more than the %d that --max-decompressed allows", len(pt.Data), room.maxBytes))
		}
	}
	if responded {
		c.proxy.metrics.Produced(now.Sub(p.readAt))
	}
}

func (p *produce) outcome(pt *part) observe.Outcome {
	code := pt.result.Response.ErrorCode
	// The broker's verdict outranks the proxy's, except on the operator's own limit.
	oversized := split.TooLarge(code) || pt.size.Bytes > pt.limit.Cap ||
		pt.size.Bytes > pt.limit.Bytes && (!pt.responded || !split.Stored(code))
	switch {
	case pt.ended:
		return observe.Ended
	case pt.rejected:
		return observe.Rejected
	case pt.result.Unsplittable != "":
		return observe.Unsplittable
	case pt.result.Compressed:
		return observe.Compressed
	case pt.result.Cut:
		return observe.Split
	case !oversized && p.bridged:
		return observe.Bridged
	case !oversized && p.regrouped:
		return observe.Regrouped
	case !oversized:
		return observe.Fit
	case pt.mode == config.Split && split.TooLarge(code):
		return observe.Unsplittable
	}
	return observe.Flagged
}

// examine opens an oversized batch, unless its delivery has shown that its records fit. It returns zeros for one
// that cannot be read.
func (pt *part) examine(room *room) split.Examination {
	if pt.result.Cut && pt.result.Unsplittable == "" || pt.noRoom {
		return split.Examination{LargestIndex: pt.result.LargestIndex, LargestBytes: pt.result.LargestBytes}
	}
	e, err := split.Examine(pt.Data, pt.limit, room)
	pt.noRoom = errors.Is(err, protocol.ErrNoRoom)
	return e
}
