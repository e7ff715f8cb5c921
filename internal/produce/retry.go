package produce

import (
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
	// tried holds where the ranges end that were sent from the current position. Pinned is true if the latest of them
	// was given by an earlier attempt, not by the limit.
	tried  []int
	pinned bool
	// unsendable is the end of a range in doubt, from the current position, that is now too large to send again.
	unsendable int
	// probe is where the next piece starts while probing, and 0 otherwise. Probing sends the pieces after one that was
	// rejected as out of order, in search of one that the broker has. Rejection is that error.
	probe     int
	rejection errcode.Response
	// trustsAppend is true if a new append at probe shows the records before it to be stored, as a duplicate does.
	trustsAppend bool
}

func (d *delivery) history() ledger.History {
	return d.session.History(&d.batch.PartitionBatch, d.position)
}

func (d *delivery) contentOf(from, to int, piece bool) ledger.Content {
	c := ledger.Content{CRC: d.batch.CRC, Piece: piece}
	if piece && d.batch.Idempotent() {
		c.Digest = d.cutter.Digest(from, to)
	}
	return c
}

// holds reports whether some content is the batch's own, for that many records from a position.
func (d *delivery) holds(from int, count int32, c ledger.Content) bool {
	to := from + int(count)
	return to <= d.batch.Count && d.contentOf(from, to, c.Piece).Same(c)
}

// isAhead reports whether the ledger knows more of this very batch to be stored than the delivery does.
func (d *delivery) isAhead(known ledger.Progress) bool {
	return int(known.Count) > d.position && d.holds(0, known.Count, known.Content)
}

// retryPiece returns the next piece, if probing or an earlier attempt dictates it.
func (d *delivery) retryPiece(limit limits.Limit) (piece split.Piece, ok bool) {
	if d.retry.pinned = false; d.retry.probe > 0 {
		return d.cutter.Next(limit, d.retry.probe), true
	}
	for to := d.pinnedEnd(); to > 0; to = d.pinnedEnd() {
		if piece = d.cutter.Build(limit, d.position, to); !limit.Unsendable(len(piece.Data)) {
			d.retry.pinned = true
			return piece, true
		}
		// With other timestamps or another codec, the same records can take more bytes.
		d.retry.tried, d.retry.unsendable = append(d.retry.tried, to), to
	}
	return piece, false
}

// pinnedEnd returns where the next piece must end because of earlier attempts, or 0.
func (d *delivery) pinnedEnd() int {
	if !d.batch.Idempotent() {
		return 0
	}
	history := d.history()
	if d.position == 0 && len(d.retry.tried) == 0 && d.isAhead(history.Stored) {
		// The broker is asked first, so that a fenced producer or a recreated topic gets the broker's response and not
		// the ledger's. One record is the cheapest way to ask.
		return 1
	}
	// Only its exact range makes the broker say whether a piece in doubt is stored.
	for _, doubt := range history.InDoubt {
		if end := d.position + int(doubt.Count); !slices.Contains(d.retry.tried, end) && d.holds(d.position, doubt.Count, doubt.Content) {
			return end
		}
	}
	return 0
}

// skipTo takes the beginning of the batch as stored.
func (d *delivery) skipTo(known ledger.Progress, latest errcode.Response) {
	d.first, d.recovered = latest, true
	d.first.ErrorCode, d.first.ErrorMessage = 0, nil
	d.first.BaseOffset, d.first.LogAppendTime = known.Offset, known.AppendTime
	if known.Offset < 0 { // the broker only ever said that it is a duplicate
		d.first.ErrorCode = kerr.DuplicateSequenceNumber.Code
	}
	d.moveTo(int(known.Count), d.contentOf(0, int(known.Count), true).Digest, latest)
}

// outOfOrder checks whether pieces that are already stored explain OUT_OF_ORDER_SEQUENCE_NUMBER. If not, the client
// gets that error.
func (d *delivery) outOfOrder(resp errcode.Response) {
	if !d.open() {
		d.fail(resp)
		return
	}
	b, history := d.batch, d.history()
	isForeign := func(doubt ledger.Doubt) bool {
		return doubt.Authorized && !d.holds(d.position, doubt.Count, doubt.Content)
	}
	if d.retry.probe == 0 {
		if d.retry.rejection.ErrorCode == 0 && d.wholeRejection != nil {
			// A broker checks size before duplicates, so that try did not show whether an earlier attempt is stored.
			d.retry.tried = slices.DeleteFunc(d.retry.tried, func(end int) bool { return end == b.Count })
		}
		d.retry.rejection = resp
	}
	switch {
	case d.isAhead(history.Stored):
		d.skipTo(history.Stored, resp)
	case d.retry.probe > 0:
		d.probeFrom(b.sent.To, false)
	case d.pinnedEnd() > 0: // another range in doubt is tried next
	case history.Position == ledger.Conflicts, slices.ContainsFunc(history.InDoubt, isForeign):
		d.fail(resp)
	case d.retry.unsendable > 0 && (history.Position == ledger.Follows || b.Sequence == 0):
		// All before is stored, so the error shows that something from here on is too, and that can only be the
		// range in doubt. If the broker accepts what follows that range, all of it is stored.
		d.probeFrom(d.retry.unsendable, true)
	case b.limit.Configs != nil && !b.limit.Configs.CreateTime: // no duplicate would echo the piece's timestamp
		d.fail(resp)
	default:
		// Pieces may have been stored before the proxy restarted. The last of them is still in the broker's
		// deduplication window.
		d.probeFrom(b.sent.To, false)
	}
}

func (d *delivery) probeFrom(record int, trustsAppend bool) {
	if d.retry.probe, d.retry.trustsAppend = record, trustsAppend; record == d.batch.Count {
		d.fail(d.retry.rejection)
	}
}

// probed takes a success for a probe. The proof that all before it is stored is a duplicate that echoes the
// piece's own timestamp. A new append proves nothing: the sequence numbers before it may be those of other
// records, and a broker that has no state for the producer accepts any.
func (d *delivery) probed(resp errcode.Response) {
	b, sent := d.batch, d.batch.sent
	echoes := resp.ErrorCode == 0 && resp.LogAppendTime > 0 && resp.LogAppendTime == d.attempt.MaxTimestamp
	if echoes && d.again && !d.retry.trustsAppend {
		d.probeFrom(sent.To, false) // an earlier probe may have appended it
		return
	}
	var reached ledger.Progress
	if resp.BaseOffset >= int64(sent.From) && (echoes || d.retry.trustsAppend) {
		reached = ledger.Progress{Range: b.Range(0, sent.To), Content: d.contentOf(0, sent.To, true), Offset: resp.BaseOffset - int64(sent.From), AppendTime: -1}
		if d.position > 0 {
			reached.Offset, reached.AppendTime = d.first.BaseOffset, d.first.LogAppendTime
		}
	}
	if !d.session.Responded(&b.PartitionBatch, d.attempt, &resp, b.limit.Configs.KeepsTimestamps(), reached) || reached.Count == 0 {
		d.fail(d.retry.rejection)
		return
	}
	d.skipTo(reached, resp)
}
