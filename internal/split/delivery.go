package split

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// maxRefusals ends a delivery to a broker whose refusals follow no limit. Halving reaches one byte sooner.
const maxRefusals = 40

// Delivery takes one partition's batch to the broker, whole if that may work and otherwise in pieces, one at a
// time. The caller alternates Next and Answer until Done, then reads Result and calls Close.
type Delivery struct {
	data   []byte
	cutter *cutter // nil until the batch has to be cut
	// fault forbids cutting. The batch then goes up whole, so that the broker still has the last word.
	fault *fault

	flight   Send
	position int // the first record that is not yet stored
	first    Answer

	// wholeRefusal is the broker's answer to the whole batch, if that was a refusal for size.
	wholeRefusal *Answer
	refusals     int
	refusedSize  int
	refusedUnder *limits.Settings

	done   bool
	result Result
}

// Send is one batch to put in a request.
type Send struct {
	// Data lasts until the next call of Next or Close.
	Data []byte
	Size limits.Size
	// Whole is true if Data is the client's batch, untouched.
	Whole bool

	from, to int
	under    *limits.Settings
}

// Result is how a delivery ended.
type Result struct {
	// Answer is for the client. Its Partition is not set.
	Answer Answer
	// Cut is true if pieces were sent; Pieces counts those that were stored.
	Cut    bool
	Pieces int
	// Interleaved is true if another producer wrote between the pieces, so that the offsets which the client
	// derives from the answer are inexact.
	Interleaved bool
	// Unsplittable names the cause if the batch failed for its size and cutting could not help.
	Unsplittable string
	// LargestIndex and LargestBytes describe the largest record, if the batch was opened.
	LargestIndex, LargestBytes int
}

// NewDelivery starts the delivery of a batch. It keeps data until Close.
func NewDelivery(data []byte) *Delivery { return &Delivery{data: data} }

// Resume starts the delivery of a batch that was already sent whole, under the given limit. Answer comes next.
func Resume(data []byte, size limits.Size, under limits.Limit) *Delivery {
	return &Delivery{data: data, flight: Send{Data: data, Size: size, Whole: true, under: under.Settings}}
}

// Done reports whether the Result is final.
func (d *Delivery) Done() bool { return d.done }

// Result returns the outcome so far.
func (d *Delivery) Result() Result { return d.result }

// Close frees the delivery's buffers.
func (d *Delivery) Close() {
	if d.cutter != nil {
		d.cutter.close()
		d.cutter = nil
	}
}

// Next returns what to send, given the topic's limit and the size of the whole batch under it. It returns false
// if the delivery is done.
func (d *Delivery) Next(limit limits.Limit, whole limits.Size, now time.Time) (Send, bool) {
	if d.done {
		return Send{}, false
	}
	if d.refusals > 0 && d.refusedUnder == limit.Settings {
		limit = limit.Below(d.refusedSize)
	}

	if d.position > 0 {
		return d.launch(d.cutter.cut(limit, d.position, limit.PieceSize()), limit), true
	}
	if d.wholeRefusal != nil || d.result.Cut || limit.Exceeds(whole.Bytes) {
		if p, ok := d.firstPiece(limit, whole, now); ok {
			return d.launch(p, limit), true
		}
		if d.wholeRefusal != nil {
			d.giveUp()
			return Send{}, false
		}
	}
	d.flight = Send{Data: d.data, Size: whole, Whole: true, under: limit.Settings}
	return d.flight, true
}

func (d *Delivery) launch(p piece, limit limits.Limit) Send {
	d.result.Cut = true
	d.flight = Send{Data: p.data, Size: p.size, from: p.from, to: p.to, under: limit.Settings}
	return d.flight
}

// firstPiece cuts the first piece, unless a later one would be refused: pieces stored ahead of a refusal are
// stored again at each of the client's retries.
func (d *Delivery) firstPiece(limit limits.Limit, whole limits.Size, now time.Time) (piece, bool) {
	if d.cutter == nil && d.fault == nil {
		d.open(whole)
	}
	if d.fault == nil {
		d.fault = checkRecords(d.cutter.records, limit.Settings, now)
	}
	if d.fault != nil {
		return piece{}, false
	}

	// A first piece is over half the target, so once it is stored, no record up to that size is in doubt.
	target := limit.PieceSize()
	index, alone := d.cutter.largestAlone(limit, max(limit.Safe, target/2))
	if alone >= limit.Refused {
		d.fault = recordTooLarge(index, alone)
		return piece{}, false
	}
	if p := d.cutter.cut(limit, 0, target); p.size.Bytes >= alone {
		return p, true
	}
	// The limit is not known closely enough to tell whether that record fits. A first piece of its size either
	// proves that it does, or is refused while nothing is stored yet.
	if p := d.cutter.firstOfAtLeast(limit, alone, index); p.size.Bytes < limit.Refused {
		return p, true
	}
	// No piece can prove it. Go on only if the odds are good.
	if alone > limit.Refused/3*2 || alone > limits.Default {
		d.fault = recordTooLarge(index, alone)
		return piece{}, false
	}
	return d.cutter.cut(limit, 0, target), true
}

func (d *Delivery) open(whole limits.Size) {
	records, err := protocol.OpenRecords(d.data, limits.MaxDecompressedBytes)
	if err != nil {
		d.fault = &fault{code: kerr.CorruptMessage.Code, reason: err.Error()}
		if bad, ok := errors.AsType[*protocol.BatchError](err); ok {
			d.fault.code = bad.Code
		}
		return
	}
	d.cutter = newCutter(records, whole)
	d.result.LargestIndex, d.result.LargestBytes = records.Largest(0, records.Count)
}

// Answer takes the broker's answer to the last Send.
func (d *Delivery) Answer(a Answer) {
	switch {
	case TooLarge(a.ErrorCode):
		d.refused(a)
	case d.flight.Whole:
		d.result.Cut = false
		d.finish(a)
	case Stored(a.ErrorCode):
		d.stored(a)
	default:
		d.failed(a)
	}
}

func (d *Delivery) stored(a Answer) {
	if d.position == 0 {
		d.first = a
	} else if d.first.BaseOffset >= 0 && a.BaseOffset >= 0 && a.BaseOffset != d.first.BaseOffset+int64(d.position) {
		d.result.Interleaved = true
	}
	d.position = d.flight.to
	d.result.Pieces++
	if d.position == d.cutter.records.Count {
		d.first.LogStartOffset = a.LogStartOffset
		d.finish(d.first)
	}
}

func (d *Delivery) refused(a Answer) {
	d.refusals++
	d.refusedSize, d.refusedUnder = d.flight.Size.Bytes, d.flight.under
	switch {
	case d.flight.Whole:
		d.wholeRefusal = &a
		d.refusedSize = max(d.refusedSize, len(d.data)) // segment.bytes counts a message set as sent
		return
	case d.flight.to-d.flight.from == 1:
		d.fault = recordTooLarge(d.flight.from, d.flight.Size.Bytes)
	case d.refusals >= maxRefusals:
		d.fault = &fault{code: a.ErrorCode, reason: fmt.Sprintf("the broker refused %d ever smaller pieces", d.refusals)}
	default:
		return
	}
	d.result.Unsplittable = d.fault.reason
	if d.position == 0 {
		fail(&a, a.ErrorCode, d.fault.reason)
	}
	d.failed(a)
}

// giveUp answers a batch that the broker refused whole and that cannot be cut. The refusal for size hides any
// other fault, so that fault takes its place.
func (d *Delivery) giveUp() {
	a := *d.wholeRefusal
	if TooLarge(d.fault.code) {
		fail(&a, a.ErrorCode, d.fault.reason)
	} else {
		fail(&a, d.fault.code, d.fault.reason)
	}
	a.ErrorRecords = d.fault.records
	d.result.Unsplittable = d.fault.reason
	d.finish(a)
}

func (d *Delivery) failed(a Answer) {
	for i := range a.ErrorRecords {
		a.ErrorRecords[i].RelativeOffset += int32(d.flight.from)
	}
	slices.SortFunc(a.ErrorRecords, func(x, y kmsg.ProduceResponseTopicPartitionErrorRecord) int {
		return cmp.Compare(x.RelativeOffset, y.RelativeOffset)
	})
	if code := afterPartialWrite(a.ErrorCode); d.position > 0 && code != a.ErrorCode {
		fail(&a, code, fmt.Sprintf("%s, then the broker answered %s", d.progress(), kerr.TypedErrorForCode(a.ErrorCode).Message))
	}
	a.BaseOffset = -1 // a timed-out piece has an offset, which is not the batch's
	d.finish(a)
}

// Stop ends a delivery that is not done, for the given reason, with "unknown, retry".
func (d *Delivery) Stop(reason string) {
	if d.done {
		return
	}
	a := Failure(kerr.RequestTimedOut.Code, reason)
	if d.position > 0 {
		fail(&a, a.ErrorCode, d.progress()+", then "+reason)
		a.LogStartOffset = d.first.LogStartOffset
	}
	d.finish(a)
}

func (d *Delivery) progress() string {
	return fmt.Sprintf("%d of %d records were stored", d.position, d.cutter.records.Count)
}

func (d *Delivery) finish(a Answer) { d.done, d.result.Answer = true, a }
