package ledger

import "time"

// This file holds what the ledger knows of a broker's state for a producer: whether it has any, and what is about to leave
// its deduplication window.

const (
	// Window is how many of a producer's batches a broker remembers, and so how many sends may be in flight.
	Window = 5

	// runLife is how long the end of a run is trusted. Using its sequence numbers elsewhere and giving them up again takes
	// a client longer.
	runLife = 5 * time.Second
)

// run is an unbroken series of sends that one connection has seen appended. Nothing unknown can lie at its end.
type run struct {
	session uint64
	next    Range
	RunEnd
	readAt int64 // of its last batch, in Unix milliseconds
}

// RunEnd is the latest send of a run.
type RunEnd struct {
	// Offset is the one after its last record.
	Offset int64
	// StateTime is as the batch's method of that name returns it.
	StateTime int64
}

// StateTime returns the time from which a broker counts producer.id.expiration.ms, once it has stored records of the batch
// with a max timestamp. It keeps the state of an open transaction, and the marker that ends one has its own clock's time.
func (b *PartitionBatch) StateTime(maxTimestamp int64) int64 {
	if b.Transactional {
		return b.ReadAt.UnixMilli()
	}
	return maxTimestamp
}

func (r *run) lastsUntil(b *PartitionBatch) bool {
	return b.ReadAt.UnixMilli()-r.readAt < runLife.Milliseconds()
}

func (s *Session) continuesRun(p *producer, r Range) bool {
	return p.run.session == s.id && p.run.next.startsWith(r)
}

// RunEnd returns the send that this connection has seen appended just before a range, a moment before b was read.
func (s *Session) RunEnd(b *PartitionBatch, before Range) (end RunEnd, found bool) {
	s.lock()
	defer s.unlock()
	p := s.ledger.find(b)
	return p.run.RunEnd, s.continuesRun(p, before) && p.run.lastsUntil(b)
}

// unwritten describes the oldest batch that is wholly stored, and whose result the journal lacks. While its last send is
// in the broker's window, a retry finds that. Unsplit batches push it out only once the client cannot retry it any more.
type unwritten struct {
	exists, hasPiecesBehind bool
	// behind counts the sends that were stored after it, up to Window.
	behind int8
}

func (u *unwritten) count(piece bool) {
	if u.exists {
		u.behind, u.hasPiecesBehind = min(u.behind+1, Window), u.hasPiecesBehind || piece
	}
}

// countInWindow notes a send that is stored, and may be the last of its batch.
func (p *producer) countInWindow(piece, last bool) {
	if p.writing != nil {
		p.writing.unwritten.count(piece)
	}
	p.unwritten.count(piece)
	p.unwritten.exists = p.unwritten.exists || last
}

func (p *producer) oldestUnwritten() unwritten {
	if p.writing != nil && p.writing.unwritten.exists {
		return p.writing.unwritten
	}
	return p.unwritten
}

// pushedOutBy reports whether one more send, behind so many in flight, could push the batch out while the client can retry it.
func (u unwritten) pushedOutBy(inFlight int, withPieces bool) bool {
	return u.exists && (withPieces || u.hasPiecesBehind) && int(u.behind)+inFlight+1 >= Window
}

// MakeRoom makes sure that the journal has the result of every batch that one more send would push out of the broker's window.
// WithPieces is true if that send, or one of those in flight, is a piece.
func (s *Session) MakeRoom(b *PartitionBatch, inFlight int, withPieces bool, now time.Time) (*Wait, error) {
	l, j := s.ledger, s.ledger.journal
	if j == nil {
		return nil, nil
	}
	s.lock()
	defer s.unlock()
	p := l.find(b)
	needsEntry := p.unwritten.pushedOutBy(inFlight, withPieces)
	if !needsEntry && (p.writing == nil || !p.writing.unwritten.pushedOutBy(inFlight, withPieces)) {
		return nil, nil
	}
	if needsEntry {
		l.changed(p, false)
	}
	wait, err := j.await(!needsEntry, now)
	if err != nil && !withPieces && now.Sub(j.troubledAt) >= longOutage {
		return nil, nil
	}
	return wait, err
}
