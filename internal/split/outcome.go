package split

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// This file holds what a Delivery makes of the broker's answers.

// maxRejections ends a delivery to a broker whose refusals follow no limit. Halving reaches one byte sooner.
const maxRejections = 40

// Response takes the broker's answer to the last Send, and the topic's settings, which may be nil. If the answer
// has a LogAppendTime, they should have been read since it came.
func (d *Delivery) Response(a Response, configs *limits.Configs) {
	createTime := configs != nil && configs.CreateTime
	switch code := a.ErrorCode; {
	case Stored(code) && d.flight.Whole:
		d.storedWhole(a, createTime)
	case Stored(code) && d.retry.probe > 0:
		d.probed(a, createTime)
	case Stored(code):
		d.stored(a, createTime)
	default:
		d.session.settle(d.parcel, d.flight.attempt, &a, false, progress{})
		switch {
		case TooLarge(code):
			d.rejected(a)
		case code == kerr.OutOfOrderSequenceNumber.Code && d.parcel.idempotent():
			d.outOfOrder(a, configs)
		default:
			d.failed(a)
		}
	}
}

func (d *Delivery) storedWhole(a Response, createTime bool) {
	at := d.flight.attempt
	if createTime && Suspicious(d.parcel, &a) { // some clients leave the header's timestamp for the broker to mend
		if d.open(); d.cutter != nil {
			at.timestamp = d.cutter.records.MaxTimestampOf(0, d.parcel.Batch.Count)
		}
	}
	d.session.settleWhole(d.parcel, at, &a, createTime && d.cutter != nil)
	d.result.Cut, d.result.Compressed, d.result.Codec = false, false, protocol.None
	d.finish(a)
}

func (d *Delivery) stored(a Response, createTime bool) {
	f := &d.flight
	if d.position == 0 {
		d.first = a
	}
	sofar := content{crc: d.parcel.Batch.CRC, digest: d.digest + f.attempt.digest, cut: true}
	if !d.session.settle(d.parcel, f.attempt, &a, createTime, progress{d.parcel.span(0, f.to), sofar, d.first.BaseOffset, d.first.LogAppendTime}) {
		d.failed(a)
		return
	}
	if d.first.BaseOffset >= 0 && a.BaseOffset >= 0 && a.BaseOffset != d.first.BaseOffset+int64(d.position) {
		d.result.Interleaved = true
	}
	if !d.result.Compressed {
		d.result.Pieces++
	}
	d.advance(f.to, sofar.digest, a)
	if f.again && !d.done { // a duplicate, so the ledger may know of more; sending those again would only cost time
		if known, ok := d.recall(); ok && known.offset == d.first.BaseOffset {
			d.skipTo(known, a)
		}
	}
}

func (d *Delivery) advance(to int, digest uint64, latest Response) {
	d.position, d.digest, d.retry = to, digest, retry{}
	if to == d.cutter.records.Count {
		d.first.LogStartOffset = latest.LogStartOffset
		d.finish(d.first)
	}
}

func (d *Delivery) rejected(a Response) {
	f := &d.flight
	d.rejections++
	d.rejectedSize, d.rejectedUnder = f.Size.Bytes, f.under
	if f.pinned {
		d.retry.unsendable = f.to
	}
	switch {
	case f.Whole:
		d.wholeRejection = &a
		d.rejectedSize = max(d.rejectedSize, len(f.Data)) // segment.bytes counts a message set as sent
		return
	case f.to-f.from == 1:
		d.fault = recordTooLarge(f.from, f.Size.Bytes)
	case d.rejections >= maxRejections:
		d.fault = &fault{code: a.ErrorCode, reason: fmt.Sprintf("the broker refused %d ever smaller pieces", d.rejections)}
	default:
		return
	}
	d.result.Unsplittable = d.fault.reason
	if d.position == 0 {
		fail(&a, a.ErrorCode, d.fault.reason)
	}
	d.failed(a)
}

// giveUp answers a batch that cannot be cut, and that the broker refused whole or must not be sent. The refusal
// for size hides any other fault, so that fault takes its place.
func (d *Delivery) giveUp() {
	a := Failure(kerr.MessageTooLarge.Code, "")
	if d.wholeRejection != nil {
		a = *d.wholeRejection
	}
	if TooLarge(d.fault.code) {
		fail(&a, a.ErrorCode, d.fault.reason)
	} else {
		fail(&a, d.fault.code, d.fault.reason)
	}
	a.ErrorRecords = d.fault.records
	d.result.Unsplittable = d.fault.reason
	d.finish(a)
}

func (d *Delivery) failed(a Response) {
	if !d.flight.Whole {
		for i := range a.ErrorRecords {
			a.ErrorRecords[i].RelativeOffset += int32(d.flight.from)
		}
		slices.SortFunc(a.ErrorRecords, func(x, y kmsg.ProduceResponseTopicPartitionErrorRecord) int {
			return cmp.Compare(x.RelativeOffset, y.RelativeOffset)
		})
		a.BaseOffset = -1 // a timed-out piece has an offset, which is not the batch's
	}
	if code := afterPartialWrite(a.ErrorCode); d.position > 0 && code != a.ErrorCode {
		fail(&a, code, fmt.Sprintf("%s, then the broker answered %s", d.progress(), kerr.TypedErrorForCode(a.ErrorCode).Message))
	}
	d.finish(a)
}

// Stop ends a delivery, in place of sending what Next last returned, with "unknown, retry".
func (d *Delivery) Stop(reason string) {
	d.session.with(d.parcel, func(a *account) { a.withdraw(d.flight.attempt) })
	d.stop(reason)
}

func (d *Delivery) stop(reason string) {
	a := TimedOut(reason)
	if d.position > 0 {
		fail(&a, a.ErrorCode, d.progress()+", then "+reason)
		a.LogStartOffset = d.first.LogStartOffset
	}
	d.finish(a)
}

func (d *Delivery) progress() string {
	return fmt.Sprintf("%d of %d records were stored", d.position, d.cutter.records.Count)
}

func (d *Delivery) finish(a Response) {
	d.done, d.result.Response = true, a
	d.Close()
}
