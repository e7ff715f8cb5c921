package split

import (
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/limits"
)

// This file holds what a Delivery does when its batch is the retry of one that is partly or wholly stored.

// retry is a delivery's state in finding out how much of its batch is stored.
type retry struct {
	// tried holds where the ranges end that were sent from the current position.
	tried []int
	// unsendable is the end of a range in doubt, from the current position, that is now too large to send again.
	unsendable int
	// probe is where the next piece starts while probing, and 0 otherwise. Refusal is the error that started it.
	probe     int
	rejection Response
	// anyProof is true if a new append at probe proves as much as a duplicate does.
	anyProof bool
}

// holds reports whether some content is the batch's own, for that many records from a position.
func (d *Delivery) holds(from int, count int32, c content) bool {
	to := from + int(count)
	return to <= d.parcel.Batch.Count && d.contentOf(from, to, c.cut).same(c)
}

func (d *Delivery) contentOf(from, to int, cut bool) content {
	c := content{crc: d.parcel.Batch.CRC, cut: cut}
	if cut && d.parcel.idempotent() {
		c.digest = d.cutter.records.Digest(from, to)
	}
	return c
}

// recall returns what the ledger knows to be stored of this very batch, if that is more than the delivery knows.
func (d *Delivery) recall() (known progress, ok bool) {
	d.session.with(d.parcel, func(a *account) {
		if p := a.progressAt(d.parcel.span(0, 0)); p != nil {
			known = *p
		}
	})
	return known, int(known.count) > d.position && d.holds(0, known.count, known.content)
}

// doubts returns the ends of the ranges from the current position whose fate is unknown. Foreign is true if there
// is also such a range with other records.
func (d *Delivery) doubts() (ends []int, foreign bool) {
	var open []note
	here := d.parcel.span(d.position, d.position)
	d.session.with(d.parcel, func(a *account) {
		for _, n := range a.notes {
			if !n.stored && n.startsWith(here) {
				open = append(open, n)
			}
		}
	})
	for _, n := range open {
		if d.holds(d.position, n.count, n.content) {
			ends = append(ends, d.position+int(n.count))
		} else if n.proven {
			foreign = true
		}
	}
	return ends, foreign
}

// pinnedEnd returns where the next piece must end, if earlier attempts leave no choice.
func (d *Delivery) pinnedEnd() (to int, pinned bool) {
	if !d.parcel.idempotent() {
		return 0, false
	}
	if d.position == 0 && len(d.retry.tried) == 0 {
		if _, ok := d.recall(); ok {
			// The broker must be asked first, so that a fenced producer or a new topic is not answered from
			// memory. One record is the cheapest question.
			return 1, true
		}
	}
	// Only its exact range makes the broker say whether a piece in doubt is stored.
	ends, _ := d.doubts()
	i := slices.IndexFunc(ends, func(end int) bool { return !slices.Contains(d.retry.tried, end) })
	if i < 0 {
		return 0, false
	}
	return ends[i], true
}

// skipTo takes the beginning of the batch as stored.
func (d *Delivery) skipTo(known progress, latest Response) {
	d.first = latest
	d.first.ErrorCode, d.first.ErrorMessage = 0, nil
	d.first.BaseOffset, d.first.LogAppendTime = known.offset, known.appendTime
	if known.offset < 0 { // all that the broker said was that it is a duplicate
		d.first.ErrorCode = kerr.DuplicateSequenceNumber.Code
	}
	d.result.Recovered = true
	d.advance(int(known.count), d.contentOf(0, int(known.count), true).digest, latest)
}

// outOfOrder looks for an innocent reason for that refusal. Without one, it stands.
func (d *Delivery) outOfOrder(a Response, configs *limits.Configs) {
	if d.open(); d.cutter == nil {
		d.failed(a)
		return
	}
	if known, ok := d.recall(); ok {
		d.skipTo(known, a)
		return
	}
	if d.retry.probe > 0 {
		d.probeFrom(d.flight.to, false)
		return
	}
	if _, pinned := d.pinnedEnd(); pinned {
		return
	}

	count := d.parcel.Batch.Count
	var standing standing
	d.session.with(d.parcel, func(a *account) { standing = a.standingOf(d.parcel.span(d.position, count)) })
	_, foreign := d.doubts()
	d.retry.rejection = a
	switch {
	case foreign || standing == conflicts:
		d.failed(a)
	case d.retry.unsendable > 0 && (standing == follows || d.parcel.Batch.Sequence == 0):
		// All before is stored, so the refusal shows that something from here is, and that can only be the
		// range in doubt. If the broker takes what follows that range, it is all there.
		d.probeFrom(d.retry.unsendable, true)
	case configs != nil && !configs.CreateTime: // no duplicate would echo a timestamp
		d.failed(a)
	default:
		// An earlier life of the proxy may have stored some pieces. The last of them is still known to the broker.
		d.probeFrom(d.flight.to, false)
	}
}

func (d *Delivery) probeFrom(record int, anyProof bool) {
	d.retry.probe, d.retry.anyProof = record, anyProof
	if record == d.parcel.Batch.Count {
		d.failed(d.retry.rejection)
	}
}

// probed takes a success for a probe. The proof that all before it is stored is a duplicate that echoes the
// piece's own timestamp. A new append proves nothing: the sequence numbers before it may be those of other
// records, and a broker that has no state for the producer takes any.
func (d *Delivery) probed(a Response, createTime bool) {
	f := &d.flight
	echoes := a.ErrorCode == 0 && a.LogAppendTime > 0 && a.LogAppendTime == f.attempt.timestamp
	if echoes && f.again && !d.retry.anyProof {
		d.probeFrom(f.to, false) // an earlier probe may have appended it
		return
	}
	var reached progress
	if a.BaseOffset >= int64(f.from) && (echoes || d.retry.anyProof) {
		reached = progress{d.parcel.span(0, f.to), d.contentOf(0, f.to, true), a.BaseOffset - int64(f.from), -1}
		if d.position > 0 {
			reached.offset, reached.appendTime = d.first.BaseOffset, d.first.LogAppendTime
		}
	}
	if !d.session.settle(d.parcel, f.attempt, &a, createTime, reached) || reached.count == 0 {
		d.failed(d.retry.rejection)
		return
	}
	d.skipTo(reached, a)
}
