package produce

import (
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

// Observe describes each batch of a request that Finished or Close has returned. It fills in all of o but the client's
// address, and calls report. It needs no pipeline, and opens an oversized batch to find its largest record.
func (r *Request) Observe(o *observe.Batch, budget protocol.Room, now time.Time, report func(*observe.Batch)) {
	for i := 0; r.Key == kmsg.Produce && i < len(r.produce.partitions); i++ {
		b := &r.produce.partitions[i]
		if len(b.brokerErrors) > 0 || b.size.Bytes > b.limit.Bytes || b.state < awaited || b.provisional {
			b.measure(budget, now) // more may be known of the limit by now
		}
		var result result
		if b.delivery != nil {
			result = b.delivery.result
		}
		*o = observe.Batch{
			Time: now, ClientID: r.ClientID, Client: o.Client, Host: o.Host, Topic: b.topic.Name, Partition: b.name.Index, Acks: b.of.request.Acks,
			SplitMode: b.policy.Mode == config.Split, Outcome: outcomeOf(b, &result), Cause: b.cause, CompressedWith: result.codec,
			Pieces: result.pieces, Interleaved: result.inexact, Recovered: result.recovered,
			Error: b.response.ErrorCode, NoResponse: b.state < done, BrokerErrors: b.brokerErrors,
		}
		if o.Describe(b.Batch, b.data, b.size, b.limit); b.of.bridged {
			o.Magic = b.sentMagic
		}
		if e := result.largest; o.Outcome.Oversized() {
			if shownToFit := result.cut && b.cause == ""; !shownToFit && !errors.Is(b.openErr, protocol.ErrNoRoom) {
				e, b.openErr = split.Examine(b.data, b.limit, budget)
			}
			o.LargestIndex, o.LargestRecord, o.UnfitIndex, o.UnfitRecord = e.LargestIndex, e.LargestBytes, e.UnfitIndex, e.UnfitBytes
		}
		o.OverDecompressionLimit = errors.Is(b.openErr, protocol.ErrNoRoom)
		report(o)
	}
}

func outcomeOf(b *partition, result *result) observe.Outcome {
	switch code := b.response.ErrorCode; {
	case b.outcome != "":
		return b.outcome
	case b.cause != "":
		return observe.Unsplittable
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
