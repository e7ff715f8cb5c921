package split

import (
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/protocol"
)

const (
	// maxBehind is how many batches a client can have in flight behind one.
	maxBehind = 4
	// maxGaps bounds the partitions with a gap on one connection.
	maxGaps = 10_000
)

// Session is one connection's use of the ledger. It is safe for concurrent use, and ignores batches that are
// not idempotent.
type Session struct {
	ledger *Ledger
	// writable holds the topics to which the broker has let this connection write. Until it has, the connection
	// may be a stranger's, and what it sends must not harm what the ledger knows of a producer.
	writable map[string]bool
	gaps     map[Partition]gap
}

// gap follows the batches that were in flight behind one which the client was told to retry.
type gap struct {
	next   position
	behind int
}

// position is where a producer's batch starts.
type position struct {
	producerID int64
	epoch      int16
	sequence   int32
}

// PartitionBatch is one partition's batch, as the client sent it.
type PartitionBatch struct {
	Partition Partition
	Batch     protocol.Batch
	Data      []byte
	// ReadAt is when its request was read.
	ReadAt      time.Time
	Compression Compression
}

func (p *PartitionBatch) idempotent() bool { return p.Batch.ProducerID >= 0 }
func (p *PartitionBatch) key() accountKey  { return accountKey{p.Partition, p.Batch.ProducerID} }

func (p *PartitionBatch) positionAt(record int) position {
	return position{p.Batch.ProducerID, p.Batch.ProducerEpoch, p.Batch.SequenceAt(record)}
}

func (p *PartitionBatch) span(from, to int) span {
	return span{p.Batch.ProducerEpoch, p.Batch.SequenceAt(from), int32(to - from)}
}

func (p *PartitionBatch) whole() attempt {
	return attempt{p.span(0, p.Batch.Count), content{crc: p.Batch.CRC}, p.Batch.MaxTimestamp}
}

// NewSession returns the session of a new connection.
func (l *Ledger) NewSession() *Session { return &Session{ledger: l} }

// Sending notes that a batch is about to go up whole, outside a Delivery.
func (s *Session) Sending(p *PartitionBatch) { s.announce(p, p.whole()) }

// Responded takes the broker's answer to that batch. It turns a success that cannot be believed into an error.
func (s *Session) Responded(p *PartitionBatch, response *Response) {
	s.settleWhole(p, p.whole(), response, false)
}

// Suspicious reports whether an answer from a topic that keeps its producers' timestamps is for a duplicate with
// another timestamp. Such an answer goes to Resume, not to Answered.
func Suspicious(p *PartitionBatch, response *Response) bool {
	return p.idempotent() && response.ErrorCode == 0 && response.LogAppendTime > 0 && response.LogAppendTime != p.Batch.MaxTimestamp
}

func (s *Session) announce(p *PartitionBatch, at attempt) (again bool) {
	if !p.idempotent() {
		return false
	}
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	proven := s.writable[p.Partition.Topic]
	return s.ledger.open(p.key(), proven, p.ReadAt).announce(at, proven)
}

func (s *Session) settleWhole(p *PartitionBatch, at attempt, response *Response, createTime bool) {
	s.settle(p, at, response, createTime, progress{at.span, at.content, response.BaseOffset, response.LogAppendTime})
}

// settle notes the answer to an attempt; reached is the batch's progress if that is a success. It returns false
// if it replaced a success: an error or a duplicate is better than a loss.
func (s *Session) settle(p *PartitionBatch, at attempt, response *Response, createTime bool, reached progress) (believed bool) {
	if !p.idempotent() {
		return true
	}
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	code := response.ErrorCode
	if topic := p.Partition.Topic; !s.writable[topic] && showsRightToWrite(code) {
		if s.writable == nil {
			s.writable = map[string]bool{}
		}
		s.writable[topic] = true
	}
	if !Stored(code) {
		if !mayBeStored(code) {
			s.ledger.find(p.key()).withdraw(at)
		}
		return true
	}
	a := s.ledger.open(p.key(), true, p.ReadAt)
	if a.mistaken(at, response, createTime) {
		*response = Failure(kerr.OutOfOrderSequenceNumber.Code, "these sequence numbers were used for other records, which may be stored")
		return false
	}
	a.stored(at, response.BaseOffset, reached)
	return true
}

// with runs a function on the parcel's account, under the ledger's lock.
func (s *Session) with(p *PartitionBatch, use func(*account)) {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	use(s.ledger.find(p.key()))
}

// mayCut returns the reason why a delivery must not send a piece now, if there is one.
func (s *Session) mayCut(d *Delivery) (reason string) {
	p := d.parcel
	if !p.idempotent() {
		return ""
	}
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	if s.isBehindGap(p) {
		// Its pieces would push the batch in doubt out of the broker's memory before the client retries it.
		return gapReason
	}
	if s.writable[p.Partition.Topic] {
		a := s.ledger.open(p.key(), true, p.ReadAt)
		if a.runner != nil && a.runner.parcel.ReadAt.After(p.ReadAt) {
			return "a later request of the producer took over"
		}
		a.runner = d
	}
	return ""
}

const gapReason = "the batch before this one has to be sent again"

// isBehindGap needs the ledger's lock.
func (s *Session) isBehindGap(p *PartitionBatch) bool {
	g, ok := s.gaps[p.Partition]
	if !ok {
		return false
	}
	// Batches between the two that were acknowledged earlier are not sent again.
	for range maxBehind {
		between := s.ledger.find(p.key()).progressAt(span{epoch: g.next.epoch, sequence: g.next.sequence})
		if g.next == p.positionAt(0) || between == nil {
			break
		}
		g.next.sequence = (g.next.sequence + between.count) & math.MaxInt32
	}
	return g.next == p.positionAt(0)
}

// Review takes each batch's final answer, in the order of the requests. Behind a batch that is to be retried, the
// broker refuses those in flight as out of order, which is fatal to some clients; they are told to retry too.
// Only an unbroken chain of batches is excused, each of them once, so a true gap stays an error.
func (s *Session) Review(p *PartitionBatch, response *Response) {
	if !p.idempotent() {
		return
	}
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	behind := s.isBehindGap(p)
	if behind && OutOfOrder(response.ErrorCode) {
		fail(response, kerr.RequestTimedOut.Code, gapReason)
	}
	next := gap{next: p.positionAt(p.Batch.Count)}
	switch before := s.gaps[p.Partition].behind; {
	case retriable(response.ErrorCode) && (behind || len(s.gaps) < maxGaps):
	case behind && Stored(response.ErrorCode) && before+1 < maxBehind:
		next.behind = before + 1
	default:
		delete(s.gaps, p.Partition)
		return
	}
	if s.gaps == nil {
		s.gaps = map[Partition]gap{}
	}
	s.gaps[p.Partition] = next
}
