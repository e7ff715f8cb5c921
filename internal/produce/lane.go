package produce

import (
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
)

// recentState is how far a producer's StateTime may lie back for the broker to be sure to have its state. That lasts for
// producer.id.expiration.ms, which is a day by default, and no use to any producer if it is below delivery.timeout.ms.
// It covers librdkafka's default of that, so that a producer which has fallen behind in an outage catches up at full speed.
const recentState = 5 * time.Minute

// lane holds a connection's unfinished batches of one partition, in the client's order. They are sent in that order, and only
// the first deals with responses. Lanes do not wait for each other.
type lane struct {
	first, last *partition
	// hasDeliveries is true once any of its batches has had one.
	hasDeliveries bool
}

// joinLanes puts each unfinished batch of a request at the end of its lane.
func (p *Pipeline) joinLanes(r *Request) {
	for i := 0; r.Key == kmsg.Produce && i < len(r.produce.partitions); i++ {
		b := &r.produce.partitions[i]
		if r.produce.linked = true; b.state >= omitted {
			continue
		}
		if b.lane = p.lanes[b.Partition]; b.lane == nil {
			b.lane = &lane{first: b}
			p.lanes[b.Partition] = b.lane
		} else {
			b.before, b.lane.last.behind = b.lane.last, b
		}
		b.lane.last = b
	}
}

// dropLanes is for when all that they hold is forwarded.
func (p *Pipeline) dropLanes() {
	for _, l := range p.lanes {
		for b := l.first; b != nil; {
			next := b.behind
			b.lane, b.before, b.behind, b = nil, nil, nil, next
		}
	}
	p.lanes = nil
}

// leaveLane takes a batch whose response is final. It leaves as soon as those before it have, so that the ledger reviews
// the responses in order.
func (p *Pipeline) leaveLane(b *partition) {
	for b != nil && b.before == nil && b.state >= omitted {
		if b.state == done && b.policy.Mode == config.Split {
			b.review(p.session)
		}
		next := b.behind
		if b.state == done && !errcode.Stored(b.response.ErrorCode) {
			b.unwind()
		} else if next != nil && next.isUnsent() && !next.stillFollows() {
			next.rewind()
		}
		b.quitLane(p)
		b = next
	}
}

// review gives the ledger the batch's final response, and notes whether that is due to the offload store.
func (b *partition) review(session *ledger.Session) {
	behind := session.IsBehindStoreFailure(&b.PartitionBatch)
	session.Review(&b.PartitionBatch, &b.response)
	if b.delivery != nil && b.delivery.hasStubs {
		session.HoldBehind(&b.PartitionBatch)
	}
	b.behindStoreFailure = behind && ledger.IsForGap(&b.response)
	if b.behindStoreFailure || b.delivery != nil && b.delivery.offloaded.StoreError != "" {
		session.BlameStore(&b.PartitionBatch)
	}
}

// quitLane takes out a batch that will never be sent.
func (b *partition) quitLane(p *Pipeline) {
	switch l := b.lane; {
	case l == nil:
	case b.before == nil && b.behind == nil:
		delete(p.lanes, b.Partition)
	case b.before == nil:
		l.first, b.behind.before = b.behind, nil
	case b.behind == nil:
		l.last, b.before.behind = b.before, nil
	default:
		b.before.behind, b.behind.before = b.behind, b.before
	}
	b.lane, b.before, b.behind = nil, nil, nil
}

// isQuiet reports whether all sends have their responses.
func (l *lane) isQuiet() bool {
	for b := l.first; b != nil; b = b.behind {
		if b.state == awaited || b.delivery != nil && b.delivery.awaitsResponses() {
			return false
		}
	}
	return true
}

// unwind takes back what the batches behind this one have begun, since a send of it has failed.
func (b *partition) unwind() {
	for later := b.behind; later != nil; later = later.behind {
		later.takeBack()
	}
}

// followsAnotherRequest reports whether an unfinished batch of an earlier request is directly before this one.
func (b *partition) followsAnotherRequest() bool { return b.before != nil && b.before.of != b.of }

// isNextToSend reports whether the batch before it, if there is one, has begun to be sent and has met no error.
func (b *partition) isNextToSend() bool { return b.before == nil || b.before.state == awaited }

// hasSentAll reports whether the last of the batch's records are in flight.
func (b *partition) hasSentAll() bool {
	return b.state == awaited && (b.delivery == nil || b.delivery.lastSent().To == b.Count)
}

// window describes the sends that are in flight before a batch's next.
type window struct {
	sends     int
	hasPieces bool
	// floor is the offset after the last send that was stored before them.
	floor int64
}

// windowBefore returns those sends, if the broker would reject all that follow a rejected one. It does so by the producer's
// state. A broker that has none accepts any sequence number, and it expires the state by the records' timestamps, so that a
// backfill has none within minutes.
func (b *partition) windowBefore(session *ledger.Session, now time.Time) (w window, guarded bool) {
	first := b.lane.first
	if !b.Idempotent() || first.state != awaited {
		return w, false
	}
	end, found := session.RunEnd(&b.PartitionBatch, first.Range(first.sent.From, first.sent.From))
	oldest := end.StateTime
	for earlier := first; found && earlier != b.behind; earlier = earlier.behind {
		switch d := earlier.delivery; {
		case earlier.before != nil && !earlier.Follows(&earlier.before.PartitionBatch), earlier.policy.Mode != config.Split:
			return w, false
		case earlier == b && b.state < awaited:
		case earlier.state != awaited, d != nil && d.retry.pinned: // the rejection of a piece that is sent again shows no hole
			return w, false
		case d == nil:
			w.sends, oldest = w.sends+1, min(oldest, earlier.StateTime(earlier.MaxTimestamp))
		default:
			w.sends, w.hasPieces, oldest = w.sends+1+len(d.behind), w.hasPieces || earlier.isPiece(), min(oldest, earlier.StateTime(d.oldestTimestamp()))
		}
	}
	w.floor = end.Offset
	return w, found && oldest > now.Add(-recentState).UnixMilli()
}

// followsClientsOwn reports whether the batch and all before it go as the client sent them, and are known to fit.
func (b *partition) followsClientsOwn() bool {
	for earlier := b.before; earlier != nil; earlier = earlier.before {
		if earlier.state != awaited || earlier.delivery != nil || earlier.provisional && earlier.policy.Mode == config.Split {
			return false
		}
	}
	return b.delivery == nil
}

// mayLeave reports whether the batch's next send can go now. If the journal stands in the way for good, and nothing else does,
// it ends the delivery.
func (b *partition) mayLeave(p *Pipeline, now time.Time) bool {
	var w window
	alone := b.before == nil && b.state != awaited
	switch {
	case b.followsClientsOwn(), alone && !b.Idempotent():
		return true
	case !alone:
		var guarded bool
		w, guarded = b.windowBefore(p.session, now)
		if !guarded || w.sends >= ledger.Window || b.before != nil && !b.before.hasSentAll() || b.delivery != nil && !b.delivery.isUncontested() {
			return false
		}
	}
	wait, err := p.session.MakeRoom(&b.PartitionBatch, w.sends, w.hasPieces || b.delivery != nil && b.isPiece(), now)
	if err != nil && alone {
		b.stop(unwritableReason, p)
	}
	return !p.waits(wait) && err == nil
}
