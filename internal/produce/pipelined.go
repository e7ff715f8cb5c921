package produce

import (
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
)

// This file holds how a delivery sends while earlier sends of its partition are in flight, and what becomes of those behind
// one that fails. Only records that nobody has tried to store go so; a retry goes one send at a time.

// pipelined is a delivery's state in that.
type pipelined struct {
	// behind are the pieces that were sent after the batch's sent, in order.
	behind   []flight
	upcoming upcoming
	// sentError is the broker's error for the batch's sent, if that ends the delivery.
	sentError int16
	// hasHole is set when the delivery ends.
	hasHole bool
}

// flight is a piece that has been sent. Its response means nothing until respondedAt is set.
type flight struct {
	send
	attempt     ledger.Attempt
	response    errcode.Response
	respondedAt time.Time
}

// upcoming is the piece after the last that was sent. It has been cut under limit if it isPiece.
type upcoming struct {
	flight
	limit     limits.Limit
	journaled bool
}

const behindFailureReason = "it was in flight behind a send that failed"

// isUnresolved reports whether a send that got this code is, or may be, in the log.
func isUnresolved(code int16) bool { return errcode.Stored(code) || errcode.MayBeStored(code) }

func (f flight) isUnresolved() bool {
	return f.respondedAt.IsZero() || isUnresolved(f.response.ErrorCode)
}
func (f flight) isStored() bool {
	return !f.respondedAt.IsZero() && errcode.Stored(f.response.ErrorCode)
}

func (d *delivery) lastSent() *send {
	if n := len(d.behind); n > 0 {
		return &d.behind[n-1].send
	}
	return &d.batch.sent
}

func (d *delivery) awaitsResponses() bool {
	return len(d.behind) > 0 && d.behind[len(d.behind)-1].respondedAt.IsZero()
}

func (d *delivery) oldestTimestamp() int64 {
	oldest := d.attempt.MaxTimestamp
	for _, f := range d.behind {
		oldest = min(oldest, f.attempt.MaxTimestamp)
	}
	return oldest
}

// attempts returns the batch's sent, and the first n of those behind it.
func (d *delivery) attempts(n int) []ledger.Attempt {
	attempts := []ledger.Attempt{d.attempt}
	for _, f := range d.behind[:n] {
		attempts = append(attempts, f.attempt)
	}
	return attempts
}

// isUncontested reports whether no other delivery, past or present, has a part in the rest of the batch.
func (d *delivery) isUncontested() bool {
	history := d.history()
	if !d.batch.isPiece() { // the ledger has had it since it became ready
		history.InDoubt = slices.DeleteFunc(history.InDoubt, func(doubt ledger.Doubt) bool { return doubt.Attempt == d.attempt })
	}
	return history.IsClear(d.position) && d.session.Claim(&d.batch.PartitionBatch) == ""
}

// chooseAhead chooses the first send of a batch that is not the first in its lane.
func (b *partition) chooseAhead(p *Pipeline, oversized bool, now time.Time) {
	w, guarded := b.windowBefore(p.session, now)
	if !guarded || !p.canOpen() || !p.session.History(&b.PartitionBatch, nil).IsClear(0) || p.session.Claim(&b.PartitionBatch) != "" {
		return
	}
	b.provisional, b.delivery = false, newDelivery(b, p)
	b.delivery.intent.ends = ends{floor: w.floor, hasFloor: true, follows: true}
	b.delivery.next(oversized, now)
}

// prepareUpcoming cuts the next piece while the broker stores the last and, if it may follow that at once, has it journaled.
// It reports whether it did either. While the limit is being learned, the response will change it.
func (d *delivery) prepareUpcoming(now time.Time) bool {
	b, last, next := d.batch, d.lastSent(), &d.upcoming
	switch {
	case last.To == b.Count, d.rejections > 0, d.retry.pinned, d.retry.probe > 0, b.limit.Configs == nil && last.Size.Bytes > b.limit.Safe:
		return false
	case !next.isPiece || next.limit != b.limit:
		*next = upcoming{flight: flight{send: send{d.cutter.Next(b.limit, last.To), true, b.limit.Configs}}, limit: b.limit}
		return true
	case next.journaled, next.IsStub && next.Data == nil:
		return false
	}
	if _, guarded := b.windowBefore(d.session, now); !guarded {
		return false
	}
	if _, planned := d.intent.plan.Piece(b.Range(next.From, next.To)); !planned || !d.intent.plan.InOrder {
		if !d.isUncontested() {
			return false
		}
		d.intent.limit = b.limit
		d.replan(append(d.attempts(len(d.behind)), d.attemptOf(next.From, next.To)), true)
	}
	wait, err := d.session.WriteAhead(&b.PartitionBatch, d.intent.plan, now)
	next.attempt, next.journaled = d.attemptOf(next.From, next.To), !d.pipeline.waits(wait) && err == nil
	return next.journaled
}

func (d *delivery) sendUpcoming() {
	d.behind, d.upcoming = append(d.behind, d.upcoming.flight), upcoming{}
}

// keepResponse takes a response to a piece behind the batch's sent.
func (d *delivery) keepResponse(resp errcode.Response, now time.Time) {
	f := &d.behind[slices.IndexFunc(d.behind, func(f flight) bool { return f.respondedAt.IsZero() })]
	f.response, f.respondedAt = resp, now
}

// promote makes the next piece in flight the batch's sent, once that is stored.
func (d *delivery) promote() {
	if len(d.behind) == 0 {
		return
	}
	b, f := d.batch, d.behind[0]
	d.behind = slices.Delete(d.behind, 0, 1)
	b.state, b.sent, d.attempt, d.inDoubt, d.retry.tried = awaited, f.send, f.attempt, true, []ledger.Range{f.attempt.Range}
	if !f.respondedAt.IsZero() {
		b.take(&f.response, f.respondedAt)
	}
}

// failsWithThoseBehind is for a send that has failed, once all behind it have their responses. If the broker rejected them all,
// it is as if they had never left. Otherwise it reports whether that has ended the delivery.
func (d *delivery) failsWithThoseBehind(resp errcode.Response) bool {
	b, code := d.batch, resp.ErrorCode
	overtaken := slices.ContainsFunc(d.behind, flight.isStored)
	for later := b.behind; later != nil && d.position+len(d.behind) > 0; later = later.behind {
		overtaken = overtaken || later.isStoredAhead()
	}
	d.sentError = code
	b.unwind()
	rejected := !isUnresolved(code)
	overtaken = overtaken && rejected && !errcode.OutOfOrder(code)
	switch unresolved := slices.ContainsFunc(d.behind, flight.isUnresolved); {
	case overtaken && d.history().IsClear(d.position): // or else another attempt may have stored it
		d.fail(errcode.New(kerr.OutOfOrderSequenceNumber.Code, "the broker rejected a piece with "+kerr.TypedErrorForCode(code).Message+" and stored later records"))
	case overtaken, unresolved && rejected:
		d.timeOut("a piece was rejected, and later ones may be stored")
	case unresolved:
		return false
	default:
		d.behind, d.sentError = nil, 0
		return false
	}
	return true
}

// isStoredAhead reports whether the broker has accepted any send of a batch that is not the first in its lane.
func (b *partition) isStoredAhead() bool {
	return !b.respondedAt.IsZero() && errcode.Stored(b.response.ErrorCode) || b.delivery != nil && slices.ContainsFunc(b.delivery.behind, flight.isStored)
}

// leavesHole reports whether a send with this code may be missing though a later one is stored. A broker appends a batch before
// it times out, and an out-of-order error may mean that another attempt is ahead.
func (d *delivery) leavesHole(code int16) bool {
	return !errcode.Stored(code) && !errcode.InDoubt(code) && (!errcode.OutOfOrder(code) || d.history().IsClear(d.position))
}

// findsHole reports whether a piece was appended behind one that may be missing, or may be stored behind one that is missing.
// Offsets cannot rule a hole out, since another producer may have filled it.
// Two that may each be stored or not, as after a leader change, are no sign that the broker had lost the producer's state.
func (d *delivery) findsHole() bool {
	var mayBeMissing, missing bool
	before := d.sentError
	for _, f := range d.behind {
		if d.leavesHole(before) {
			mayBeMissing, missing = true, missing || !errcode.MayBeStored(before) && !errcode.OutOfOrder(before)
		}
		before = f.response.ErrorCode
		if mayBeMissing && (f.isStored() || errcode.InDoubt(before)) || missing && f.isUnresolved() {
			return true
		}
	}
	return false
}

// unresolved returns the sends from the batch's sent up to the last that may be stored.
func (d *delivery) unresolved() []ledger.Attempt {
	n := len(d.behind)
	for n > 0 && !d.behind[n-1].isUnresolved() {
		n--
	}
	if n == 0 && !d.inDoubt {
		return nil
	}
	return d.attempts(n)
}

// isUnsent reports whether the first send of a batch that is not the first in its lane is chosen, and has not left.
func (b *partition) isUnsent() bool {
	return b.state == offloading || b.state == chosen || b.state == ready
}

// stillFollows reports whether a send that was chosen ahead is still right, now that the batch before it is stored.
func (b *partition) stillFollows() bool {
	if b.delivery == nil {
		return true
	}
	history := b.delivery.history()
	return history.Follows && history.IsClear(0) || !b.isPiece() && b.state == ready
}

// takeBack is for a batch behind a send that has failed. It starts afresh if nothing of it can be stored. If pieces can be,
// the client's retry finds out which. The response to an unsplit batch waits for its turn.
func (b *partition) takeBack() {
	switch d := b.delivery; {
	case b.isUnsent():
		b.rewind()
	case d == nil, b.state != responded && b.state != rechecking:
	case !isUnresolved(b.response.ErrorCode) && !slices.ContainsFunc(d.behind, flight.isUnresolved):
		b.rewind()
	case b.isPiece():
		d.sentError = b.response.ErrorCode
		d.timeOut(behindFailureReason)
	default:
		d.close() // the batches before it may need the memory
	}
}

func (b *partition) rewind() {
	if d := b.delivery; d != nil {
		if d.inDoubt && !b.isPiece() {
			d.session.Withdraw(&b.PartitionBatch)
		}
		d.inDoubt = false
		d.close()
	}
	b.state, b.delivery, b.sent, b.response, b.respondedAt = pending, nil, send{}, errcode.Response{}, time.Time{}
}
