package ledger

import (
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/errcode"
)

// Session is one connection's use of the ledger. It belongs to that connection's pipeline. Its methods take only
// idempotent batches, unless they say otherwise.
type Session struct {
	ledger   *Ledger
	id       uint64
	together bool // it holds the ledger's lock
	// openedAt is when the connection's first idempotent batch was read. CaughtUp is true once the journal has been
	// read to its end since then.
	openedAt time.Time
	caughtUp bool
	// authorized holds the topics for which this connection has passed the broker's ACL check. Until then it may be
	// anyone's, and what it sends must not harm what the ledger knows of a producer.
	authorized map[string]bool
	// lastAuthorized is one of them, or empty.
	lastAuthorized string
	gaps           map[Partition]gap
}

// NewSession returns the session of a new connection.
func (l *Ledger) NewSession() *Session {
	return &Session{ledger: l, id: l.lastID.Add(1), authorized: map[string]bool{}, gaps: map[Partition]gap{}}
}

// Together runs work under one hold of the ledger's lock, which saves a request with many partitions taking it for each.
// Work must not wait, or use the ledger but through this session.
func (s *Session) Together(work func()) {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	s.together = true
	defer func() { s.together = false }()
	work()
}

func (s *Session) lock() {
	if !s.together {
		s.ledger.mu.Lock()
	}
}

func (s *Session) unlock() {
	if !s.together {
		s.ledger.mu.Unlock()
	}
}

// InCluster names the connection's cluster, unless that gives no id. Journal entries of other clusters are left alone.
func (s *Session) InCluster(id string) {
	s.lock()
	defer s.unlock()
	if id != "" {
		s.ledger.cluster = id
	}
}

func (s *Session) isAuthorized(b *PartitionBatch) bool {
	if topic := b.Partition.Topic; topic == "" || topic != s.lastAuthorized {
		if !s.authorized[topic] {
			return false
		}
		s.lastAuthorized = topic
	}
	return true
}

func (s *Session) open(b *PartitionBatch) *producer {
	return s.ledger.open(b, s.isAuthorized(b))
}

// CanForward reports whether any batch may be sent unsplit with no further look at the ledger or the journal.
func (s *Session) CanForward(b *PartitionBatch, now time.Time) bool {
	if s.isBehindUnsent(b) {
		return false
	}
	if !b.Idempotent() || s.caughtUp && !s.ledger.hasPieces.Load() {
		return true
	}
	s.lock()
	defer s.unlock()
	wait, err := s.load(b, time.Time{}, now)
	p := s.ledger.find(b)
	// Without the journal, only the end of a run shows that no unknown pieces lie ahead.
	beyondRun := p.run.session == s.id && p.run.next.epoch == b.ProducerEpoch && b.IndexOf(p.run.next) <= 0
	return wait == nil && (err == nil || beyondRun) && !p.hasPiecesIn(b.all()) && !p.oldestUnwritten().hasPiecesBehind && !s.crowdsGap(p, b)
}

// Sending notes any batch before it is sent unsplit. Floor is an offset that the log has reached; 0 will do unless
// pieces of other records may have the batch's range.
func (s *Session) Sending(b *PartitionBatch, floor int64) {
	if b.Idempotent() {
		s.lock()
		defer s.unlock()
		s.open(b).sending(b, floor, s.isAuthorized(b))
	}
}

// Withdraw takes back an unsplit batch that was not sent after all, or was rejected.
func (s *Session) Withdraw(b *PartitionBatch) {
	s.lock()
	defer s.unlock()
	s.ledger.find(b).withdraw(b)
}

// Responded notes that the broker has responded to a batch or piece.
func (s *Session) Responded(b *PartitionBatch, code int16) {
	if !s.isAuthorized(b) && errcode.Authorized(code) {
		s.authorized[b.Partition.Topic] = true
	}
}

// Forwarded notes the response to any unsplit batch. It returns false, and notes nothing, for a success that may be a
// duplicate of a piece.
func (s *Session) Forwarded(b *PartitionBatch, resp *errcode.Response) (final bool) {
	if !b.Idempotent() {
		return true
	}
	if s.Responded(b, resp.ErrorCode); !errcode.Stored(resp.ErrorCode) {
		if !errcode.MayBeStored(resp.ErrorCode) {
			s.Withdraw(b)
		}
		return true
	}
	s.lock()
	defer s.unlock()
	p, whole := s.open(b), b.Whole()
	if p.hasPiecesIn(whole.Range) || s.ledger.isLoadable(p) {
		return false
	}
	s.store(p, b, &Success{Attempt: whole, Offset: resp.BaseOffset, Reached: whole.StoredAt(resp)})
	return true
}

// Success is a send that is known to be stored.
type Success struct {
	// Attempt is the send, and Offset its base offset or -1.
	Attempt
	Offset int64
	// Reached is the batch's progress with it, apart from End.
	Reached Progress
	// Appended is true if it lies above a floor that this connection found.
	Appended bool
	// Truncated is true if the log had ended short of what the ledger holds of the batch.
	Truncated bool
}

// Stored notes a success.
func (s *Session) Stored(b *PartitionBatch, success Success) {
	s.lock()
	defer s.unlock()
	s.store(s.open(b), b, &success)
}

func (s *Session) store(p *producer, b *PartitionBatch, success *Success) {
	if success.Truncated || p.isTruncated(success.Range, success.Offset) {
		p.stored = p.stored[:0]
	}
	reached := &success.Reached
	if reached.End = success.Offset + int64(success.Count); success.Offset < 0 && len(p.stored) > 0 {
		reached.End = p.stored[len(p.stored)-1].End
	}
	if p.store(reached); !reached.Piece {
		p.withdraw(b) // if the ledger knew it to be stored already
	}
	if s.continuesRun(p, success.Range) || success.Appended {
		p.run = run{s.id, reached.next(), RunEnd{reached.End, b.StateTime(success.MaxTimestamp)}, b.ReadAt.UnixMilli()}
	}
	if s.ledger.journal != nil {
		p.countInWindow(success.Piece, int(reached.Count) == b.Count)
	}
	if len(p.plans) > 0 {
		p.dropPlans()
		s.ledger.changed(p, false)
	}
}

// History returns what is known of a batch's sequence numbers. Own is the plan of its delivery, or nil.
func (s *Session) History(b *PartitionBatch, own *Plan) History {
	s.lock()
	defer s.unlock()
	p := s.ledger.find(b)
	h := p.history(b, own)
	if s.continuesRun(p, b.Range(0, 0)) && p.run.lastsUntil(b) {
		h.Floor, h.Follows = p.run.Offset, len(h.Stored) == 0 && !slices.ContainsFunc(h.InDoubt, func(d Doubt) bool { return d.Authorized })
	}
	return h
}

// Claim makes this the one connection that sends pieces for any batch's producer and partition, until Release or until a
// later request of another claims that. It returns the reason if no piece of b may be sent now.
func (s *Session) Claim(b *PartitionBatch) (reason string) {
	if !b.Idempotent() {
		return ""
	}
	if s.isBehindGap(b) {
		return gapReason // its pieces would push that batch out of the deduplication window before the retry
	}
	if s.isAuthorized(b) {
		s.lock()
		defer s.unlock()
		if p := s.open(b); p.owner == nil || !p.owner.ReadAt.After(b.ReadAt) {
			p.owner, p.ownedBy = b, s.id
		} else if p.ownedBy != s.id {
			return "a later request of the producer took over"
		}
	}
	return ""
}

// Release ends any batch's claim, if it has one.
func (s *Session) Release(b *PartitionBatch) {
	s.lock()
	defer s.unlock()
	if p := s.ledger.find(b); p.owner == b {
		p.owner = nil
	}
}

// Replan returns the plan that takes the place of a delivery's last, which is nil at first. The ledger gets it through
// WriteAhead or Settle.
func (s *Session) Replan(b *PartitionBatch, last *Plan, next Plan) *Plan {
	if next.authorized = s.isAuthorized(b); last != nil {
		next.delivery, next.begun = last.delivery, last.begun
	} else {
		next.delivery = s.ledger.lastID.Add(1)
	}
	return &next
}

// Settle takes a delivery's last plan, which holds only the pieces that it leaves in doubt. The journal gets it
// at once if urgent is true, and otherwise with the producer's next plan or within a second.
func (s *Session) Settle(b *PartitionBatch, last *Plan, urgent bool) {
	s.lock()
	defer s.unlock()
	if last.settled = true; !last.begun {
		return
	}
	p := s.open(b)
	// A client that retries for minutes leaves the same pieces in doubt each time. The first such plan has the lowest floor.
	if len(last.Pieces) > 0 && slices.ContainsFunc(p.plans, func(old *Plan) bool { return old.settled && old.covers(last) }) {
		last.Pieces = nil
	}
	s.ledger.setPlan(p, last, urgent)
}
