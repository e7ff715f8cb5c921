package ledger

import (
	"math"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
)

const (
	// maxBehind is how many batches an idempotent producer can have in flight behind one.
	maxBehind = 4
	// maxGaps bounds the partitions with a gap on one connection.
	maxGaps = 10_000

	gapReason = "the batch before this one has to be sent again"
)

// Session is one connection's use of the ledger. It belongs to that connection's pipeline.
type Session struct {
	ledger *Ledger
	// authorized holds the topics for which this connection has passed the broker's ACL check. Until then it may be
	// anyone's, and what it sends must not harm what the ledger knows of a producer.
	authorized map[string]bool
	gaps       map[Partition]gap
}

// gap is left by a batch that the client was told to retry. It follows the batches in flight behind that one.
type gap struct {
	producerID int64
	next       Range // starts where the next of them must
	behind     int
}

// NewSession returns the session of a new connection.
func (l *Ledger) NewSession() *Session {
	return &Session{ledger: l, authorized: map[string]bool{}, gaps: map[Partition]gap{}}
}

// Sending notes an attempt before it is sent, and reports whether an earlier one like it may have been stored.
func (s *Session) Sending(b *PartitionBatch, at Attempt) (again bool) {
	if !b.Idempotent() {
		return false
	}
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	authorized := s.authorized[b.Partition.Topic]
	return s.ledger.open(b, authorized).add(at, authorized)
}

// Withdraw takes back an attempt that was not sent after all.
func (s *Session) Withdraw(b *PartitionBatch, at Attempt) {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	s.ledger.find(b).withdraw(at)
}

// Responded notes the broker's response to an attempt; reached is the batch's progress if that is a success. If the
// success may be a duplicate of other records, it replaces it with an error and returns false. CreateTime says that
// the attempt's MaxTimestamp is what the topic would have stored.
func (s *Session) Responded(b *PartitionBatch, at Attempt, resp *errcode.Response, createTime bool, reached Progress) (believed bool) {
	if !b.Idempotent() {
		return true
	}
	if !s.authorized[b.Partition.Topic] && errcode.Authorized(resp.ErrorCode) {
		s.authorized[b.Partition.Topic] = true
	}
	if !errcode.Stored(resp.ErrorCode) {
		if !errcode.MayBeStored(resp.ErrorCode) {
			s.Withdraw(b, at)
		}
		return true
	}
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	p := s.ledger.open(b, true)
	if p.duplicatesOthers(at, resp, createTime) {
		*resp = errcode.New(kerr.OutOfOrderSequenceNumber.Code, "these sequence numbers were used for other records, which may be stored")
		return false
	}
	p.stored(at, resp.BaseOffset, reached)
	return true
}

// RespondedWhole is Responded for an unsplit batch.
func (s *Session) RespondedWhole(b *PartitionBatch, at Attempt, resp *errcode.Response, createTime bool) (believed bool) {
	return s.Responded(b, at, resp, createTime, Progress{at.Range, at.Content, resp.BaseOffset, resp.LogAppendTime})
}

// History returns what is known about a batch from one of its records on.
func (s *Session) History(b *PartitionBatch, record int) History {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	return s.ledger.find(b).history(b.Range(0, 0), b.Range(record, record))
}

// Claim makes b the one batch of its producer and partition whose pieces are sent, until Release or until a later
// request claims that. It returns the reason if no piece of b may be sent now.
func (s *Session) Claim(b *PartitionBatch) (reason string) {
	if !b.Idempotent() {
		return ""
	}
	if s.isBehindGap(b) {
		return gapReason // its pieces would push that batch out of the deduplication window before the retry
	}
	if s.authorized[b.Partition.Topic] {
		s.ledger.mu.Lock()
		defer s.ledger.mu.Unlock()
		p := s.ledger.open(b, true)
		if p.owner != nil && p.owner.ReadAt.After(b.ReadAt) {
			return "a later request of the producer took over"
		}
		p.owner = b
	}
	return ""
}

// Release ends the batch's claim, if it has one.
func (s *Session) Release(b *PartitionBatch) {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	if p := s.ledger.find(b); p.owner == b {
		p.owner = nil
	}
}

// Review takes each batch's final response, in the order of the requests. Behind a batch that is to be retried, the
// broker rejects those in flight as out of order, which is fatal to some clients; they get REQUEST_TIMED_OUT instead.
// That applies only to an unbroken chain of batches, each of them once, so a true gap stays an error.
func (s *Session) Review(b *PartitionBatch, resp *errcode.Response) {
	if !b.Idempotent() {
		return
	}
	behind := s.isBehindGap(b)
	if behind && errcode.OutOfOrder(resp.ErrorCode) {
		errcode.Set(resp, kerr.RequestTimedOut.Code, gapReason)
	}
	switch before := s.gaps[b.Partition].behind; {
	case errcode.Retriable(resp.ErrorCode) && (behind || len(s.gaps) < maxGaps):
		s.gaps[b.Partition] = gap{b.ProducerID, b.Range(b.Count, b.Count), 0}
	case behind && errcode.Stored(resp.ErrorCode) && before+1 < maxBehind:
		s.gaps[b.Partition] = gap{b.ProducerID, b.Range(b.Count, b.Count), before + 1}
	default:
		delete(s.gaps, b.Partition)
	}
}

func (s *Session) isBehindGap(b *PartitionBatch) bool {
	g, ok := s.gaps[b.Partition]
	if !ok || g.producerID != b.ProducerID {
		return false
	}
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	// The client does not send again the batches in between that were acknowledged earlier.
	for range maxBehind {
		between := s.ledger.find(b).progressAt(g.next)
		if g.next == b.Range(0, 0) || between == nil {
			break
		}
		g.next.sequence = (g.next.sequence + between.Count) & math.MaxInt32
	}
	return g.next == b.Range(0, 0)
}
