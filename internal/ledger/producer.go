package ledger

import (
	"container/list"
	"slices"
	"time"
	"unsafe"
)

const (
	// keptBatches covers the five batches that a client can still retry, and one that it has given up half stored.
	keptBatches = 6
	// These cover five batches in flight, and what earlier connections left in doubt.
	keptUnsplit, keptUnauthorizedUnsplit = 12, 8
	keptPlans, keptUnauthorizedPlans     = 12, 4
)

// producer is what is known of one producer id on one partition.
type producer struct {
	key    producerKey
	pool   *pool // nil once it is forgotten
	place  *list.Element
	bytes  int // as counted in pool
	usedAt time.Time

	// stored tells how much of each of the client's latest batches is stored, in the order of the log.
	stored []Progress
	// unsplit and plans hold what may be stored or not, oldest first. Only stored and plans are journaled.
	unsplit []unsplit
	plans   []*Plan
	// owner is the latest batch of the one session, ownedBy, that may send pieces.
	owner   *PartitionBatch
	ownedBy uint64
	run     run
	// inJournal is true once it has had an entry. LoadedBy is the session that last asked for that.
	inJournal bool
	loadedBy  uint64

	// loaded is true if the producer holds what the journal has of it, dirty if it has to be written, and queued while
	// it is in the journal's queue. Writing is the entry under way.
	loaded, dirty, queued bool
	unwritten             unwritten
	writing               *writing
}

// unsplit sums up the sends of an unsplit batch. KafkaJS renews timestamps when it retries, but the CRC then differs too.
type unsplit struct {
	Range
	crc                 uint32
	maxTimestamp, floor int64
	// open counts the sends that were not rejected for certain.
	open int32
	// authorized is true once a connection that has passed the broker's ACL check has sent it.
	authorized bool
}

func (p *producer) weigh() {
	const listAndMapBytes = 110
	if p.pool == nil {
		return
	}
	bytes := int(unsafe.Sizeof(*p)) + listAndMapBytes + cap(p.stored)*int(unsafe.Sizeof(Progress{})) + cap(p.unsplit)*int(unsafe.Sizeof(unsplit{}))
	for _, plan := range p.plans {
		bytes += int(unsafe.Sizeof(*plan)) + cap(plan.Pieces)*int(unsafe.Sizeof(Attempt{}))
	}
	p.pool.bytes, p.bytes = p.pool.bytes+bytes-p.bytes, bytes
}

func (p *producer) unsplitOf(b *PartitionBatch) int {
	whole := b.all()
	for i := range p.unsplit {
		if u := &p.unsplit[i]; u.Range == whole && u.crc == b.CRC {
			return i
		}
	}
	return -1
}

// sending notes an unsplit batch before it is sent.
func (p *producer) sending(b *PartitionBatch, floor int64, authorized bool) {
	if i := p.unsplitOf(b); i >= 0 {
		u := &p.unsplit[i]
		u.open, u.floor, u.authorized = u.open+1, min(u.floor, floor), u.authorized || authorized
		return
	}
	kept := keptUnauthorizedUnsplit
	if authorized {
		kept = keptUnsplit
	}
	if len(p.unsplit) >= kept {
		p.unsplit = dropOldest(p.unsplit, kept-1, func(u unsplit) bool { return u.authorized == authorized })
	}
	p.unsplit = append(p.unsplit, unsplit{b.all(), b.CRC, b.MaxTimestamp, floor, 1, authorized})
}

// withdraw takes back a send of an unsplit batch that is certain not to be stored.
func (p *producer) withdraw(b *PartitionBatch) {
	if i := p.unsplitOf(b); i >= 0 {
		if p.unsplit[i].open--; p.unsplit[i].open == 0 {
			p.unsplit = slices.Delete(p.unsplit, i, i+1)
		}
	}
}

// dropOldest leaves at most the last kept of the items that match.
func dropOldest[T unsplit | *Plan](items []T, kept int, matches func(T) bool) []T {
	for i := len(items) - 1; i >= 0; i-- {
		if matches(items[i]) {
			if kept--; kept < 0 {
				items = slices.Delete(items, i, i+1)
			}
		}
	}
	return items
}

// setPlan adds a plan, in place of its delivery's earlier one.
func (p *producer) setPlan(plan *Plan) {
	p.plans = append(slices.DeleteFunc(p.plans, func(old *Plan) bool { return old.delivery == plan.delivery }), plan)
	p.dropPlans()
}

// dropPlans drops the plans that leave nothing in doubt, once the journal knows so, and bounds the rest.
func (p *producer) dropPlans() {
	p.plans = slices.DeleteFunc(p.plans, func(plan *Plan) bool {
		return plan.journaled && !slices.ContainsFunc(plan.Pieces, func(piece Attempt) bool { return p.isInDoubt(plan, piece) })
	})
	p.plans = dropOldest(p.plans, keptPlans, func(plan *Plan) bool { return plan.authorized })
	p.plans = dropOldest(p.plans, keptUnauthorizedPlans, func(plan *Plan) bool { return !plan.authorized })
}

// isInDoubt reports whether a planned piece may be stored without the ledger knowing. It cannot be if records were stored
// under any of its sequence numbers after the plan was made, and it no longer matters once a client cannot retry it.
func (p *producer) isInDoubt(plan *Plan, piece Attempt) bool {
	later := 0
	for i := range p.stored {
		switch s := &p.stored[i]; {
		case s.End <= plan.Floor:
		case s.overlaps(piece.Range):
			return false
		case s.epoch > piece.epoch, s.epoch == piece.epoch && piece.distanceTo(s.sequence) > 0:
			later++
		}
	}
	return later < keptBatches
}

// hasPiecesIn reports whether a piece is, or may be, stored under any of a range's sequence numbers.
func (p *producer) hasPiecesIn(r Range) bool {
	for _, plan := range p.plans {
		if slices.ContainsFunc(plan.Pieces, func(piece Attempt) bool { return piece.overlaps(r) && p.isInDoubt(plan, piece) }) {
			return true
		}
	}
	for i := range p.stored {
		if s := &p.stored[i]; s.Piece && s.overlaps(r) {
			return true
		}
	}
	return false
}

// store notes a batch's progress. Of two accounts of the same sequence numbers, that which reaches further into the log
// holds: the other is either a part of it, or from before the broker forgot the producer.
func (p *producer) store(reached *Progress) {
	replaces := false
	for i := range p.stored {
		if s := &p.stored[i]; s.overlaps(reached.Range) {
			if s.End > reached.End || s.End == reached.End && s.Count >= reached.Count && (!s.Derived || reached.Derived) {
				return
			}
			replaces = true
		}
	}
	for i := len(p.unsplit) - 1; i >= 0; i-- {
		if p.unsplit[i].overlaps(reached.Range) {
			p.unsplit = append(p.unsplit[:i], p.unsplit[i+1:]...)
		}
	}
	if replaces {
		p.stored = slices.DeleteFunc(p.stored, func(s Progress) bool { return s.overlaps(reached.Range) })
	}
	at := len(p.stored)
	for at > 0 && p.stored[at-1].End > reached.End {
		at--
	}
	switch n := len(p.stored); {
	case n < keptBatches && n == cap(p.stored):
		p.stored = append(make([]Progress, 0, min(2*n+1, keptBatches)), p.stored...)
	case n == keptBatches && at == 0:
		return
	case n == keptBatches:
		copy(p.stored, p.stored[1:at])
		p.stored[at-1] = *reached
		return
	}
	p.stored = slices.Insert(p.stored, at, *reached)
}

// isTruncated reports whether a range that is stored at an offset shows that the log no longer holds what the ledger
// remembers: the topic was recreated, or the log truncated.
func (p *producer) isTruncated(r Range, offset int64) bool {
	for i := len(p.stored) - 1; i >= 0 && offset >= 0 && offset < p.stored[i].End; i-- {
		s := &p.stored[i]
		later := r.epoch > s.epoch || r.epoch == s.epoch && s.distanceTo(r.sequence) >= s.Count
		if later || s.overlaps(r) && !s.Derived && offset < s.Offset {
			return true
		}
	}
	return false
}

func (p *producer) progressAt(r Range) *Progress {
	if i := slices.IndexFunc(p.stored, func(s Progress) bool { return s.startsWith(r) }); i >= 0 {
		return &p.stored[i]
	}
	return nil
}
