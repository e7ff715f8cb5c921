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
	answered := r.expectsAnswer()
	for i := range p.parts {
		pt := &p.parts[i]
		answered = answered && pt.answered
		if !pt.measured || len(pt.brokerErrors) > 0 || pt.size.Bytes > pt.limit.Bytes {
			pt.measure(room, now) // the answer may have taught something
		}
		b := observe.Batch{
			Time: now, ClientID: r.clientID, Client: c.peer, Topic: pt.topic.Name, Partition: pt.name.index,
			Acks: p.request.Acks, Magic: pt.Batch.Magic, Codec: pt.Batch.Codec, CompressedWith: pt.result.Codec, Bytes: pt.size.Bytes, Records: pt.Batch.Count,
			Limit: pt.limit.Bytes, LimitSource: pt.limit.Source,
			Outcome: p.outcome(pt), Cause: pt.result.Unsplittable,
			Pieces: pt.result.Pieces, Interleaved: pt.result.Interleaved, Recovered: pt.result.Recovered,
			Error: pt.result.Answer.ErrorCode, Unanswered: !pt.answered && !p.sentBlind, BrokerErrors: pt.brokerErrors,
		}
		if p.bridged {
			b.Magic = pt.sentMagic
		}
		if b.Outcome.Oversized() {
			b.LargestIndex, b.LargestRecord = pt.largestRecord(room)
		}
		c.proxy.observe(&b)
		if pt.noRoom {
			c.proxy.fault(observe.DecompressionLimit, c.peer, r.clientID,
				fmt.Errorf("a batch of %d bytes takes more than the %d that --max-decompressed allows", len(pt.Data), room.maxBytes))
		}
	}
	if answered {
		c.proxy.metrics.Produced(now.Sub(p.readAt))
	}
}

func (p *produce) outcome(pt *part) observe.Outcome {
	code := pt.result.Answer.ErrorCode
	// The broker's verdict outranks the proxy's, except on the operator's own limit.
	oversized := split.TooLarge(code) || pt.size.Bytes > pt.limit.Cap ||
		pt.size.Bytes > pt.limit.Bytes && (!pt.answered || !split.Stored(code))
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

// largestRecord opens the batch if it has not been. It returns zeros for one that cannot be read.
func (pt *part) largestRecord(room *room) (index, bytes int) {
	if pt.result.LargestBytes > 0 || pt.noRoom {
		return pt.result.LargestIndex, pt.result.LargestBytes
	}
	records, err := protocol.OpenRecords(pt.Data, room)
	if err != nil {
		pt.noRoom = errors.Is(err, protocol.ErrNoRoom)
		return 0, 0
	}
	defer records.Close()
	return records.Largest(0, records.Count)
}
