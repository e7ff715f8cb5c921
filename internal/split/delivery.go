package split

import (
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// Delivery takes one partition's batch to the broker, whole if that may work and otherwise in pieces, one at a
// time. The caller alternates Next and Answer until Done, then reads Result and calls Close.
type Delivery struct {
	session *Session
	parcel  *PartitionBatch
	room    protocol.Room
	whole   limits.Size

	cutter *cutter // nil until the batch has to be opened
	// fault forbids cutting. The batch then goes up whole, so that the broker still has the last word.
	fault *fault

	flight   Send
	position int    // the first record that is not yet stored
	digest   uint64 // of the records before it
	first    Response
	retry    retry

	// wholeRejection is the broker's answer to the whole batch, if that was a refusal for size.
	wholeRejection *Response
	rejections     int
	rejectedSize   int
	rejectedUnder  *limits.Configs

	done   bool
	result Result
}

// Send is one batch to put in a request.
type Send struct {
	// Data lasts until the next call of Prepare, Answer, Next or Close.
	Data []byte
	Size limits.Size
	// Whole is true if Data is the client's batch, untouched.
	Whole bool

	from, to int
	under    *limits.Configs
	attempt  attempt
	// again is true if an earlier attempt with the same range may have been stored.
	again bool
	// pinned is true if the range was given by an earlier attempt, not by the limit.
	pinned bool
}

// Result is how a delivery ended.
type Result struct {
	// Response is for the client. Its Partition is not set.
	Response Response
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
func (s *Session) Deliver(p *PartitionBatch, room protocol.Room) *Delivery {
	return &Delivery{session: s, parcel: p, room: room}
}

// Resume starts the delivery of a batch that already went up whole, under the given limit, and whose answer the
// session has not been given. Answer comes next.
func (s *Session) Resume(p *PartitionBatch, room protocol.Room, size limits.Size, under limits.Limit) *Delivery {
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
	if d.whole = whole; d.rejections > 0 && d.rejectedUnder == limit.Configs {
		limit = limit.Below(d.rejectedSize)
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
	case d.wholeRejection != nil || limit.Unsendable(len(d.parcel.Data)):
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

// Prepare cuts the following piece while the broker works on the last Send, whose Data it overwrites. Calling it
// changes nothing but the time that Next takes.
func (d *Delivery) Prepare(limit limits.Limit) {
	// Where the limit is being learned, the answer will change it.
	if !d.flight.Whole && d.flight.to < d.cutter.records.Count && limit.Configs != nil && d.rejections == 0 {
		d.cutter.prepare(limit, d.flight.to)
	}
}

// nextPiece returns false if the batch goes up whole, or cannot be cut.
func (d *Delivery) nextPiece(limit limits.Limit, now time.Time) (piece, bool) {
	oversized := d.wholeRejection != nil || limit.Exceeds(d.whole.Bytes)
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
		return d.cutter.next(limit, d.retry.probe), true
	}
	for to, pinned := d.pinnedEnd(); pinned; to, pinned = d.pinnedEnd() {
		p := d.cutter.build(limit, d.position, to)
		if p.pinned = true; !limit.Unsendable(len(p.data)) {
			return p, true
		}
		// With other timestamps or another codec, the same records can take more room.
		d.retry.tried, d.retry.unsendable = append(d.retry.tried, to), to
	}
	if d.position > 0 {
		return d.cutter.next(limit, d.position), true
	}
	var p piece
	if d.fault == nil {
		p, d.fault = d.cutter.first(limit, now)
	}
	return p, d.fault == nil
}

func (d *Delivery) sendWhole(limit limits.Limit) Send {
	return Send{Data: d.parcel.Data, Size: d.whole, Whole: true, to: d.parcel.Batch.Count, under: limit.Configs, attempt: d.parcel.whole()}
}

func (d *Delivery) sendPiece(p piece, limit limits.Limit) Send {
	at := attempt{d.parcel.span(p.from, p.to), d.contentOf(p.from, p.to, true), d.cutter.records.MaxTimestampOf(p.from, p.to)}
	return Send{Data: p.data, Size: p.size, from: p.from, to: p.to, under: limit.Configs, attempt: at, pinned: p.pinned}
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
