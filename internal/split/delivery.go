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
	session *Session
	parcel  *Parcel
	room    protocol.Room
	whole   limits.Size

	cutter *cutter // nil until the batch has to be opened
	// fault forbids cutting. The batch then goes up whole, so that the broker still has the last word.
	fault *fault

	flight   Send
	position int    // the first record that is not yet stored
	digest   uint64 // of the records before it
	first    Answer
	retry    retry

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
	attempt  attempt
	// again is true if an earlier attempt with the same range may have been stored.
	again bool
	// pinned is true if the range was given by an earlier attempt, not by the limit.
	pinned bool
}

// Result is how a delivery ended.
type Result struct {
	// Answer is for the client. Its Partition is not set.
	Answer Answer
	// Cut is true if pieces were sent; Pieces counts those that were stored.
	Cut    bool
	Pieces int
	// Codec is the one that the proxy applied, if any. Compressed is true if that made cutting needless.
	Codec      protocol.Codec
	Compressed bool
	// Interleaved is true if another producer wrote between the pieces, so that the offsets which the client
	// derives from the answer are inexact.
	Interleaved bool
	// Recovered is true if records that an earlier attempt had stored were skipped.
	Recovered bool
	// Unsplittable names the cause if the batch failed for its size and cutting could not help.
	Unsplittable string
	// LargestIndex and LargestBytes describe the largest record, if the batch was opened.
	LargestIndex, LargestBytes int
}

// Deliver starts the delivery of a batch. It keeps the parcel until Close, and decompresses it in room.
func (s *Session) Deliver(p *Parcel, room protocol.Room) *Delivery {
	return &Delivery{session: s, parcel: p, room: room}
}

// Resume starts the delivery of a batch that already went up whole, under the given limit, and whose answer the
// session has not been given. Answer comes next.
func (s *Session) Resume(p *Parcel, room protocol.Room, size limits.Size, under limits.Limit) *Delivery {
	d := s.Deliver(p, room)
	d.whole = size
	d.flight = d.sendWhole(under)
	d.retry.tried = []int{d.flight.to}
	return d
}

// Done reports whether the Result is final.
func (d *Delivery) Done() bool { return d.done }

// Opened reports whether the delivery holds its batch decompressed.
func (d *Delivery) Opened() bool { return d.cutter != nil }

// Result returns the outcome so far.
func (d *Delivery) Result() Result { return d.result }

// Close frees the delivery's buffers. It may be called more than once.
func (d *Delivery) Close() {
	if d.cutter != nil {
		d.cutter.close()
		d.cutter = nil
		d.session.with(d.parcel, func(a *account) {
			if a.runner == d {
				a.runner = nil
			}
		})
	}
}

// Next returns what to send, given the topic's limit and the size of the whole batch under it. It returns false
// if the delivery is done.
func (d *Delivery) Next(limit limits.Limit, whole limits.Size, now time.Time) (Send, bool) {
	if d.done {
		return Send{}, false
	}
	if d.whole = whole; d.refusals > 0 && d.refusedUnder == limit.Settings {
		limit = limit.Below(d.refusedSize)
	}
	p, cut := d.nextPiece(limit, now)
	switch {
	case cut:
		d.result.Cut = true
		if reason := d.session.mayCut(d); reason != "" {
			d.stop(reason)
			return Send{}, false
		}
		d.flight = d.sendPiece(p, limit)
		d.result.Compressed = d.result.Codec != protocol.None && p.to-p.from == d.cutter.records.Count
	case d.wholeRefusal != nil || limit.Unsendable(len(d.parcel.Data)):
		d.giveUp()
		return Send{}, false
	default:
		d.flight = d.sendWhole(limit)
	}
	if d.retry.probe == 0 {
		d.retry.tried = append(d.retry.tried, d.flight.to)
	}
	d.flight.again = d.session.announce(d.parcel, d.flight.attempt)
	return d.flight, true
}

// nextPiece returns false if the batch goes up whole, or cannot be cut.
func (d *Delivery) nextPiece(limit limits.Limit, now time.Time) (piece, bool) {
	oversized := d.wholeRefusal != nil || limit.Exceeds(d.whole.Bytes)
	if d.cutter == nil && !oversized {
		return piece{}, false
	}
	if d.open(); d.cutter == nil {
		return piece{}, false
	}
	if oversized && !d.result.Cut && d.result.Codec == protocol.None && d.cutter.compress(d.parcel.Compression, limit, d.whole, now) {
		d.result.Codec = d.cutter.records.Codec
	}
	if d.retry.probe > 0 {
		return d.cutter.cut(limit, d.retry.probe, limit.PieceSize()), true
	}
	if to, pinned := d.pinnedEnd(); pinned {
		p := d.cutter.build(limit, d.position, to)
		p.pinned = true
		return p, true
	}
	if d.position > 0 {
		return d.cutter.cut(limit, d.position, limit.PieceSize()), true
	}
	var p piece
	if d.fault == nil {
		p, d.fault = d.cutter.first(limit, now)
	}
	return p, d.fault == nil
}

func (d *Delivery) sendWhole(limit limits.Limit) Send {
	return Send{Data: d.parcel.Data, Size: d.whole, Whole: true, to: d.parcel.Batch.Count, under: limit.Settings, attempt: d.parcel.whole()}
}

func (d *Delivery) sendPiece(p piece, limit limits.Limit) Send {
	at := attempt{d.parcel.span(p.from, p.to), d.contentOf(p.from, p.to, true), d.cutter.records.MaxTimestampOf(p.from, p.to)}
	return Send{Data: p.data, Size: p.size, from: p.from, to: p.to, under: limit.Settings, attempt: at, pinned: p.pinned}
}

// open leaves either cutter or fault set.
func (d *Delivery) open() {
	if d.cutter != nil || d.fault != nil {
		return
	}
	records, err := protocol.OpenRecords(d.parcel.Data, d.room)
	if err != nil {
		d.fault = &fault{code: kerr.CorruptMessage.Code, reason: err.Error()}
		if bad, ok := errors.AsType[*protocol.BatchError](err); ok {
			d.fault.code = bad.Code
		}
		return
	}
	d.cutter = newCutter(records, d.whole)
	d.result.LargestIndex, d.result.LargestBytes = records.Largest(0, records.Count)
}

// Answer takes the broker's answer to the last Send, and the topic's settings, which may be nil. If the answer
// has a LogAppendTime, they should have been read since it came.
func (d *Delivery) Answer(a Answer, settings *limits.Settings) {
	createTime := settings != nil && settings.CreateTime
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
			d.refused(a)
		case code == kerr.OutOfOrderSequenceNumber.Code && d.parcel.idempotent():
			d.outOfOrder(a, settings)
		default:
			d.failed(a)
		}
	}
}

func (d *Delivery) storedWhole(a Answer, createTime bool) {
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

func (d *Delivery) stored(a Answer, createTime bool) {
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

func (d *Delivery) advance(to int, digest uint64, latest Answer) {
	d.position, d.digest, d.retry = to, digest, retry{}
	if to == d.cutter.records.Count {
		d.first.LogStartOffset = latest.LogStartOffset
		d.finish(d.first)
	}
}

func (d *Delivery) refused(a Answer) {
	f := &d.flight
	d.refusals++
	d.refusedSize, d.refusedUnder = f.Size.Bytes, f.under
	if f.pinned {
		d.retry.unsendable = f.to
	}
	switch {
	case f.Whole:
		d.wholeRefusal = &a
		d.refusedSize = max(d.refusedSize, len(f.Data)) // segment.bytes counts a message set as sent
		return
	case f.to-f.from == 1:
		d.fault = recordTooLarge(f.from, f.Size.Bytes)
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

// giveUp answers a batch that cannot be cut, and that the broker refused whole or must not be sent. The refusal
// for size hides any other fault, so that fault takes its place.
func (d *Delivery) giveUp() {
	a := Failure(kerr.MessageTooLarge.Code, "")
	if d.wholeRefusal != nil {
		a = *d.wholeRefusal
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

func (d *Delivery) failed(a Answer) {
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

func (d *Delivery) finish(a Answer) {
	d.done, d.result.Answer = true, a
	d.Close()
}
