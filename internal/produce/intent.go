package produce

import (
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
)

// This file holds what a delivery makes sure of before a send of an idempotent batch leaves, and what it tells the ledger
// afterwards.

// intent is a delivery's state in that.
type intent struct {
	ends

	// plan is the latest that was made. Forecast is how many pieces the next may hold, cut under limit.
	plan     *ledger.Plan
	forecast int
	limit    limits.Limit
}

const unwritableReason = "the journal cannot be written; the proxy's log has the cause"

func usedSequence() errcode.Response {
	return errcode.New(kerr.OutOfOrderSequenceNumber.Code, "these sequence numbers were used for other records, which may be stored")
}

// prepare makes the chosen send ready. It leaves it chosen while it waits for the journal.
func (d *delivery) prepare(now time.Time) {
	b := d.batch
	if b.Idempotent() {
		wait, unread := d.session.Load(&b.PartitionBatch, time.Time{}, now)
		if d.pipeline.waits(wait) {
			return
		}
		history := d.history()
		if b.before != nil && (unread != nil || !history.IsClear(0)) {
			return // it starts afresh when its turn comes
		}
		rival, _ := history.Rival(d.attempt, d.owns)
		startsRun := b.behind != nil && !b.limit.Admits(b.size) // so that those behind it need not go one at a time
		if needsFloor := b.sent.isPiece || rival || unread != nil || startsRun; needsFloor && !d.findEnds(history) {
			return
		}
		if b.sent.isPiece && !d.writeAhead(history, now) {
			return
		}
	}
	if !b.sent.isPiece {
		d.session.Sending(&b.PartitionBatch, d.intent.floor)
	}
	b.state, d.inDoubt, d.retry.tried = ready, true, append(d.retry.tried, d.attempt.Range)
}

// writeAhead reports whether the journal has the chosen piece, and otherwise has it written or ends the delivery.
func (d *delivery) writeAhead(history ledger.History, now time.Time) (written bool) {
	b, in := d.batch, &d.intent
	if !d.avoidRivals(history) {
		d.fail(usedSequence())
		return false
	}
	inOrder := d.retry.trusted || d.retry.probe == 0 && (d.position > 0 || in.follows || d.hasPlanInOrder(history))
	if _, planned := in.plan.Piece(d.attempt.Range); !planned || in.plan.InOrder && !inOrder {
		d.replan([]ledger.Attempt{d.attempt}, inOrder)
	}
	if b.before != nil && !b.before.hasSentAll() { // the write of an earlier batch's result will probably do for both
		d.session.Announce(&b.PartitionBatch, in.plan)
		return false
	}
	wait, err := d.session.WriteAhead(&b.PartitionBatch, in.plan, now)
	if err != nil {
		d.timeOut(unwritableReason)
	}
	return !d.pipeline.waits(wait) && err == nil
}

// avoidRivals shortens the piece while other records may be stored under its exact range, since a success would then say
// nothing. It returns false if such records are left that came from a connection that may write.
func (d *delivery) avoidRivals(history ledger.History) bool {
	for b, limit := d.batch, d.intent.limit; ; {
		found, authorized := history.Rival(d.attempt, d.owns)
		from, to := b.sent.From, b.sent.To
		if !found || d.retry.pinned || d.retry.probe > 0 || to-from == 1 {
			return !authorized
		}
		if d.choose(d.cutter.Build(limit, from, to-1), limit); limit.Unsendable(len(b.sent.Data)) { // compressed, it can grow
			d.choose(d.cutter.Build(limit, from, from+1), limit)
		}
	}
}

// replan makes a plan of some pieces and, if they are in order, of those that will probably follow. So one write usually serves
// a whole batch. Otherwise the next plan brings the journal their result, and a retry after a kill knows that the batch had begun.
func (d *delivery) replan(pieces []ledger.Attempt, inOrder bool) {
	b, in, last := d.batch, &d.intent, pieces[len(pieces)-1]
	if in.plan != nil && in.plan.InOrder && b.IndexOf(in.plan.Pieces[len(in.plan.Pieces)-1].Range) >= b.IndexOf(last.Range) {
		in.forecast = max(in.forecast/4, 2) // the last one was wrong, and each piece costs a digest
	}
	most := min(len(pieces)-1+in.forecast, ledger.MaxPlanPieces)
	if !inOrder || d.hasStrayProbe(d.history()) { // a retry trusts no forecast while such a range lies ahead
		most = 0
	}
	for from := b.IndexOf(last.Range) + int(last.Count); from < b.Count && len(pieces) < most; {
		to := d.cutter.LikelyEnd(in.limit, from)
		pieces, from = append(pieces, d.attemptOf(from, to)), to
	}
	in.plan = d.session.Replan(&b.PartitionBatch, in.plan, ledger.Plan{Pieces: pieces, Floor: in.floor, InOrder: inOrder})
}

func (d *delivery) attemptOf(from, to int) ledger.Attempt {
	r := d.batch.Range(from, to)
	if piece, planned := d.intent.plan.Piece(r); planned || !d.batch.Idempotent() {
		return piece
	}
	return ledger.Attempt{Range: r, Content: ledger.Content{CRC: d.batch.CRC, Digest: d.cutter.Digest(from, to), Piece: true}, MaxTimestamp: d.cutter.MaxTimestampOf(from, to)}
}

// consult holds a success or an out-of-order error against the ledger, once that has what the journal knows. Believed is true
// for a success of the send's own records. Unread is why the journal could not be asked.
func (d *delivery) consult(resp *errcode.Response, now time.Time) (believed, waits bool, unread error) {
	b, success := d.batch, errcode.Stored(resp.ErrorCode)
	// Only a response that is in question is worth reading what other replicas have written up to now.
	for _, since := range []time.Time{{}, b.respondedAt} {
		var wait *ledger.Wait
		if wait, unread = d.session.Load(&b.PartitionBatch, since, now); d.pipeline.waits(wait) {
			return false, true, nil
		}
		if success && d.believes(resp, unread == nil) {
			return true, false, unread
		}
	}
	if success || unread != nil {
		return false, false, unread
	}
	history := d.history() // what explains the error is checked against the ends of the log
	return false, (len(history.Stored) > 0 || history.HasPieces()) && !d.findEnds(history), nil
}

// believes reports whether a success shows that the send's own records are stored. Loaded is false if the journal
// could not be read.
func (d *delivery) believes(resp *errcode.Response, loaded bool) bool {
	b := d.batch
	if in := &d.intent; in.follows && resp.BaseOffset >= 0 { // below the batch before, it shows a log that was truncated since
		in.floor = min(in.floor, resp.BaseOffset)
	}
	if !b.sent.isPiece && b.echoesOtherTimestamp() && d.open() { // some clients leave the header's max timestamp for the broker to set
		d.attempt.MaxTimestamp = d.cutter.MaxTimestampOf(0, b.Count)
	}
	history, floor := d.history(), d.intent.floor
	if rival, _ := history.Rival(d.attempt, d.owns); !b.sent.isPiece && !rival && loaded {
		floor = 0 // it can only be the duplicate of another unsplit batch, as without a proxy
	}
	return !d.isOfEndedTransaction(resp.BaseOffset) && history.Believes(d.attempt, resp, floor, d.timestamps(), d.owns)
}

func (d *delivery) timestamps() ledger.Timestamps {
	switch configs := d.batch.limit.Configs; {
	case configs == nil, d.cutter == nil: // only the records themselves tell which echo is right
		return ledger.UnknownTimestamps
	case configs.CreateTime:
		return ledger.CreateTime
	}
	return ledger.LogAppendTime
}

// noteStored tells the ledger that the latest send is stored, and how far its batch is with that.
func (d *delivery) noteStored(resp errcode.Response, reached ledger.Progress) {
	b, in := d.batch, &d.intent
	if d.inDoubt = false; !b.Idempotent() {
		return
	}
	appended := in.hasFloor && resp.BaseOffset >= in.floor
	d.recovered = d.recovered || in.hasFloor && !appended
	d.session.Stored(&b.PartitionBatch, ledger.Success{Attempt: d.attempt, Offset: resp.BaseOffset, Reached: reached, Appended: appended, Truncated: appended && in.isTruncated()})
	if appended {
		in.knownEnd = 0
	}
}

// settle replaces the plan with what the delivery leaves in doubt.
func (d *delivery) settle() {
	b, in := d.batch, &d.intent
	if in.plan == nil {
		return
	}
	d.hasHole = d.findsHole()
	last := ledger.Plan{Floor: in.floor, InOrder: in.plan.InOrder && !d.hasHole}
	if slices.Contains(in.plan.Pieces, d.attempt) {
		last.Pieces = d.unresolved()
	}
	in.plan = d.session.Replan(&b.PartitionBatch, in.plan, last)
	d.session.Settle(&b.PartitionBatch, in.plan, d.position < b.Count)
}

// journalsRejection reports whether an error is held back until the journal knows that the rest of the plan was not sent, or
// was stored out of order. The client may use those sequence numbers again at once, on another replica.
func (d *delivery) journalsRejection(now time.Time) bool {
	if code := d.batch.response.ErrorCode; d.intent.plan == nil || errcode.Stored(code) || errcode.Retriable(code) && !d.hasHole {
		return false
	}
	wait, _ := d.session.WriteAhead(&d.batch.PartitionBatch, d.intent.plan, now) // without it, they only get an error
	return d.pipeline.waits(wait)
}
