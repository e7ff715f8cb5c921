package produce

import (
	"cmp"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/split"
)

// This file holds what a delivery does when its batch is the retry of one that is partly or wholly stored.

// retry is a delivery's state in finding out how much of its batch is stored.
type retry struct {
	// tried holds the ranges that were sent since the position last moved. Pinned is true if the latest of them was given
	// by an earlier attempt, not by the limit.
	tried  []ledger.Range
	pinned bool
	// probe is where the next piece starts while probing, and 0 otherwise. Probing sends the pieces after one that was
	// rejected as out of order, in search of one that the broker accepts. Rejection is that error.
	probe     int
	rejection errcode.Response
	// trusted is true if only an earlier delivery of this batch can have stored what lies before probe.
	trusted      bool
	lowestOffset int64
	// whole is true once all else has failed, and the batch is tried unsplit.
	whole bool
}

func (d *delivery) history() ledger.History {
	return d.session.History(&d.batch.PartitionBatch, d.intent.plan)
}

// owns reports whether the content of a range is the batch's own. It may open the batch.
func (d *delivery) owns(r ledger.Range, c ledger.Content) bool {
	from := d.batch.IndexOf(r)
	switch to := from + int(r.Count); {
	case from < 0 || to > d.batch.Count:
		return false
	case !c.Piece:
		return c.CRC == d.batch.CRC
	case r == d.attempt.Range && d.attempt.Piece:
		return c.Digest == d.attempt.Digest
	default:
		return d.open() && c.Digest == d.cutter.Digest(from, to)
	}
}

// storedAhead returns how much of this very batch the ledger knows to be stored, if that is more than the delivery does.
func (d *delivery) storedAhead(history ledger.History) (known ledger.Progress, ahead bool) {
	for _, known := range history.Stored {
		if d.batch.IndexOf(known.Range) == 0 && int(known.Count) > d.position && d.owns(known.Range, known.Content) {
			return known, true
		}
	}
	return known, false
}

// hasPlanInOrder reports whether an earlier delivery of this batch meant to go on in order from the position.
func (d *delivery) hasPlanInOrder(history ledger.History) bool {
	return slices.ContainsFunc(history.InDoubt, func(doubt ledger.Doubt) bool {
		return doubt.InOrder && d.batch.IndexOf(doubt.Range) == d.position && d.owns(doubt.Range, doubt.Content)
	})
}

// retryPiece returns the next piece, if probing or an earlier attempt dictates it.
func (d *delivery) retryPiece(limit limits.Limit) (piece split.Piece, ok bool) {
	if d.retry.pinned = false; !d.batch.Idempotent() {
		return piece, false
	}
	history, from := d.history(), max(d.position, d.retry.probe)
	if d.position == 0 && len(d.retry.tried) == 0 {
		if _, ahead := d.storedAhead(history); ahead {
			// The broker is asked first, so that a fenced producer or a recreated topic gets the broker's response and not
			// the ledger's. One record is the cheapest way to ask.
			return d.cutter.Build(limit, 0, 1), true
		}
	}
	for to := d.pinnedEnd(history, from); to > 0; to = d.pinnedEnd(history, from) {
		if piece = d.cutter.Build(limit, from, to); !limit.Unsendable(len(piece.Data)) {
			d.retry.pinned = true
			return piece, true
		}
		// With other timestamps or another codec, the same records can take more bytes.
		d.retry.tried = append(d.retry.tried, d.batch.Range(from, to))
	}
	if d.retry.probe > 0 {
		return d.cutter.Next(limit, from), true
	}
	return piece, false
}

// pinnedEnd returns where a range in doubt ends that starts at a record and has not been tried, or 0. Only its exact range
// makes the broker say whether it is stored.
func (d *delivery) pinnedEnd(history ledger.History, from int) int {
	for _, doubt := range history.InDoubt {
		if d.batch.IndexOf(doubt.Range) == from && !slices.Contains(d.retry.tried, doubt.Range) && d.owns(doubt.Range, doubt.Content) {
			return from + int(doubt.Count)
		}
	}
	return 0
}

// skipTo takes the beginning of the batch as stored.
func (d *delivery) skipTo(known ledger.Progress, latest errcode.Response) {
	d.first, d.recovered, d.derived, d.inexact = latest, true, known.Derived, known.Derived || known.End-known.Offset > int64(known.Count)
	d.first.ErrorCode, d.first.ErrorMessage = 0, nil
	d.first.BaseOffset, d.first.LogAppendTime = known.Offset, known.AppendTime
	if known.Offset < 0 { // the broker only ever said that it is a duplicate
		d.first.ErrorCode, d.inexact = kerr.DuplicateSequenceNumber.Code, false
	}
	d.moveTo(int(known.Count), known.Digest, latest)
}

// outOfOrder checks whether pieces that are already stored explain OUT_OF_ORDER_SEQUENCE_NUMBER. If not, the client
// gets that error.
func (d *delivery) outOfOrder(resp errcode.Response) {
	if !d.open() {
		d.fail(resp)
		return
	}
	b, history, from := d.batch, d.history(), max(d.position, d.retry.probe)
	if d.retry.probe == 0 {
		if d.retry.rejection.ErrorCode == 0 && d.wholeRejection != nil {
			// A broker checks size before duplicates, so that try did not show whether an earlier attempt is stored.
			d.retry.tried = slices.DeleteFunc(d.retry.tried, func(r ledger.Range) bool { return r == b.Range(0, b.Count) })
		}
		d.retry.rejection = resp
	}
	known, ahead := d.storedAhead(history)
	switch {
	case d.intent.isTruncated():
		d.fail(d.retry.rejection)
	case ahead && d.isOfEndedTransaction(known.End-1):
		d.fail(usedSequence())
	case ahead:
		d.skipTo(known, resp)
	case d.retry.whole:
		d.fail(d.retry.rejection)
	case d.pinnedEnd(history, from) > 0: // another range in doubt is tried next
	case d.hasOtherRecords(history):
		d.fail(d.retry.rejection)
	case d.hasPlanInOrder(history) && !d.hasStrayProbe(history):
		// All before the position is stored, so the error shows that something after it is too, and that can only be the
		// planned pieces. Wherever the broker accepts one, they are stored up to there.
		d.retry.lowestOffset = d.lowestOffset(history)
		d.probeFrom(d.nextCut(history, from), true)
	case d.retry.trusted, history.HasReach && history.Reach != d.position, d.timestamps() == ledger.LogAppendTime:
		d.tryWhole()
	default:
		// Pieces of which there is no entry may be stored. The last of them is still in the broker's deduplication window,
		// and its duplicate would echo its timestamp.
		d.probeFrom(b.sent.To, false)
	}
}

// hasOtherRecords reports whether records of another batch are, or may be, stored under the rest of this one's sequence numbers.
func (d *delivery) hasOtherRecords(history ledger.History) bool {
	isOther := func(r ledger.Range, c ledger.Content) bool {
		return d.batch.IndexOf(r)+int(r.Count) > d.position && !d.owns(r, c)
	}
	return slices.ContainsFunc(history.Stored, func(s ledger.Progress) bool { return isOther(s.Range, s.Content) }) ||
		slices.ContainsFunc(history.InDoubt, func(doubt ledger.Doubt) bool { return doubt.Authorized && isOther(doubt.Range, doubt.Content) })
}

// hasStrayProbe reports whether an earlier probe may have appended a piece with a hole before it.
func (d *delivery) hasStrayProbe(history ledger.History) bool {
	return slices.ContainsFunc(history.InDoubt, d.isStray)
}

func (d *delivery) isStray(doubt ledger.Doubt) bool {
	return !doubt.InOrder && d.batch.IndexOf(doubt.Range) > d.position && d.owns(doubt.Range, doubt.Content)
}

// nextCut returns the first record after from at which a range in doubt ends.
func (d *delivery) nextCut(history ledger.History, from int) int {
	cut := d.batch.Count
	for _, doubt := range history.InDoubt {
		if end := d.batch.IndexOf(doubt.Range) + int(doubt.Count); from < end && end < cut && d.owns(doubt.Range, doubt.Content) {
			cut = end
		}
	}
	return cut
}

func (d *delivery) probeFrom(record int, trusted bool) {
	if d.retry.probe, d.retry.trusted = record, trusted; record == d.batch.Count {
		d.tryWhole()
	}
}

// tryWhole is the last resort. Another process may have seen a higher limit and sent the batch unsplit, which leaves no entry.
func (d *delivery) tryWhole() {
	b := d.batch
	if d.position > 0 || slices.Contains(d.retry.tried, b.Range(0, b.Count)) || b.limit.Unsendable(len(b.data)) {
		d.fail(d.retry.rejection)
		return
	}
	d.retry.whole, d.retry.probe, d.retry.trusted = true, 0, false
}

// lowestOffset returns the lowest base offset that the batch can have, given a history with ranges in doubt.
func (d *delivery) lowestOffset(history ledger.History) int64 {
	if d.position > 0 && d.first.BaseOffset >= 0 && !d.derived {
		return d.first.BaseOffset
	}
	earliest := slices.MinFunc(history.InDoubt, func(a, b ledger.Doubt) int { return cmp.Compare(a.Floor, b.Floor) })
	return max(earliest.Floor-int64(d.position), history.EndBefore)
}

// probed takes a success for a probe. Unless that is trusted, the proof that all before it is stored is a duplicate that
// echoes the piece's own timestamp. A new append proves nothing: the sequence numbers before it may be those of other
// records, and a broker that has no state for the producer accepts any.
func (d *delivery) probed(resp errcode.Response) {
	sent := d.batch.sent
	switch echoes := resp.ErrorCode == 0 && resp.LogAppendTime > 0 && resp.LogAppendTime == d.attempt.MaxTimestamp; {
	case d.retry.trusted && 0 <= resp.BaseOffset && resp.BaseOffset < d.retry.lowestOffset+int64(sent.From):
		// The records before it have no space. A broker without the producer's state rejected a piece and stored the next,
		// and those responses were lost.
		d.fail(d.retry.rejection)
		return
	case d.retry.trusted:
	case !echoes:
		d.fail(d.retry.rejection)
		return
	case slices.ContainsFunc(d.history().InDoubt, func(doubt ledger.Doubt) bool { return doubt.Range == d.attempt.Range && d.isStray(doubt) }):
		d.inDoubt = false // that earlier probe's plan keeps it in doubt
		d.probeFrom(sent.To, false)
		return
	}
	switch d.recovered = true; {
	case d.position > 0 && d.first.BaseOffset >= 0:
		d.inexact = d.inexact || resp.BaseOffset != d.first.BaseOffset+int64(sent.From)
	case resp.BaseOffset < 0:
		d.first = resp
	default:
		d.deriveOffset(resp)
	}
	d.storedUpTo(d.cutter.Digest(0, sent.To), resp)
}
