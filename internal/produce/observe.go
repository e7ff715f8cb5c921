package produce

import (
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

// Batches returns how many batches a request has.
func (r *Request) Batches() int {
	if r.Key != kmsg.Produce {
		return 0
	}
	return len(r.produce.partitions)
}

// Observe describes a batch of a request that Finished or Close has returned. It fills in all of o but the client's
// address. It needs no pipeline, and opens an oversized batch to find its largest record.
func (r *Request) Observe(batch int, o *observe.Batch, budget protocol.Room, now time.Time) {
	b, result := &r.produce.partitions[batch], &noResult
	if len(b.brokerErrors) > 0 || b.size.Bytes > b.limit.Bytes || b.state < awaited || b.provisional {
		b.measure(budget, now) // more may be known of the limit by now
	}
	*o = observe.Batch{}
	if b.delivery != nil {
		result = &b.delivery.result
		o.CompressedWith, o.Pieces, o.Interleaved, o.Recovered = result.codec, result.pieces, result.inexact, result.recovered
		o.StoredRecords, o.Offload = b.delivery.position, result.offloaded
	}
	if o.Offload.Forged = o.Offload.Forged || b.forged; b.cause == "" { // the broker took it whole after all
		o.Offload.Forged, o.Offload.Obstacle = false, ""
	}
	o.Offload.BehindStoreFailure = b.behindStoreFailure
	o.Offload.Interrupted = b.state == offloading && o.StoredRecords == 0 && len(b.brokerErrors) == 0
	o.Time, o.ClientID, o.Topic, o.Partition, o.Acks = now, r.ClientID, b.topic.Name, b.name.Index, b.of.request.Acks
	o.SplitMode, o.Outcome, o.Cause = b.policy.Mode == config.Split, outcomeOf(b, result), b.cause
	o.InLongRequest = b.of.tooLong
	o.Error, o.NoResponse, o.BrokerErrors = b.response.ErrorCode, b.state < done, b.brokerErrors
	if o.Describe(&b.Batch, b.data, b.size, &b.limit); b.of.bridged {
		o.Magic = b.sentMagic
	}
	if o.LimitSource == limits.SourceOperator || o.LimitSource == limits.SourceRequest {
		own := b.topic.Limit(now)
		o.TopicLimit, o.TopicSource = own.Bytes, own.Source
	}
	if o.Outcome.Oversized() {
		e := result.largest
		if shownToFit := result.cut && b.cause == ""; !shownToFit && !errors.Is(b.openErr, protocol.ErrNoRoom) {
			e, b.openErr = split.Examine(b.data, b.limit, budget, now)
		}
		e.Describe(o)
	}
	o.OverDecompressionLimit = b.openErr != nil && errors.Is(b.openErr, protocol.ErrNoRoom)
}

// TryCodecs adds to the observation of a batch with a record that is too large.
func (r *Request) TryCodecs(batch int, o *observe.Batch, budget protocol.Room) {
	b := &r.produce.partitions[batch]
	split.TryCodecs(b.data, b.limit, budget, &o.Alone)
}

// HoldsOversizedAcks0 reports whether a batch that is yet to be observed has acks=0 and is over its topic's limit.
func (p *Pipeline) HoldsOversizedAcks0() bool {
	for _, r := range p.requests {
		for i := 0; r.produce != nil && r.produce.request.Acks == 0 && i < len(r.produce.partitions); i++ {
			if b := &r.produce.partitions[i]; b.policy.Mode == config.Flag && b.size.Bytes >= b.limit.Rejected && b.limit.Rejected > 0 {
				return true
			}
		}
	}
	return false
}

// noResult is that of a batch without a delivery.
var noResult result

func outcomeOf(b *partition, result *result) observe.Outcome {
	switch code := b.response.ErrorCode; {
	case b.outcome != "":
		return b.outcome
	case b.cause != "":
		return observe.Unsplittable
	case result.cut && result.hasStubs:
		return observe.Offloaded
	case result.compressed:
		return observe.Compressed
	case result.cut:
		return observe.Split
	case b.policy.Mode == config.Split && errcode.TooLarge(code):
		return observe.Unsplittable
	case b.limit.Oversized(b.size.Bytes, code, b.state == done):
		if b.state < awaited && len(b.brokerErrors) == 0 {
			return observe.Unsent
		}
		return observe.Flagged
	case b.of.bridged:
		return observe.Bridged
	case b.of.regrouped:
		return observe.Regrouped
	}
	return observe.Fit
}
