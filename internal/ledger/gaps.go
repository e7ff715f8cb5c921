package ledger

import (
	"strings"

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

// gap is left by a batch that the client was told to retry. It follows the batches in flight behind that one.
type gap struct {
	producerID int64
	next       Range // starts where the next of them must
	behind     int
	// unsent is true if the broker may not have seen that batch. Without state for the producer, it would store the next.
	unsent bool
	// storeFailed is true if the offload store failed that batch. It serves only the report.
	storeFailed bool
}

// Review takes each batch's final response, in the order of the requests. Behind a batch that is to be retried, the
// broker rejects those in flight as out of order, which is fatal to some clients; they get REQUEST_TIMED_OUT instead.
// That applies only to an unbroken chain of batches, each of them once, so a true gap stays an error.
func (s *Session) Review(b *PartitionBatch, resp *errcode.Response) {
	if !b.Idempotent() || resp.ErrorCode == 0 && len(s.gaps) == 0 {
		return
	}
	behind := s.isBehindGap(b)
	if behind && errcode.OutOfOrder(resp.ErrorCode) && s.isNextBehindGap(b) {
		errcode.Set(resp, kerr.RequestTimedOut.Code, gapReason)
	}
	switch before := s.gaps[b.Partition]; {
	case errcode.Retriable(resp.ErrorCode) && (behind || len(s.gaps) < maxGaps):
		s.gaps[b.Partition] = gap{b.ProducerID, b.Range(b.Count, b.Count), 0, behind && before.unsent, false}
	case behind && errcode.Stored(resp.ErrorCode) && before.behind+1 < maxBehind:
		s.gaps[b.Partition] = gap{b.ProducerID, b.Range(b.Count, b.Count), before.behind + 1, before.unsent, before.storeFailed}
	default:
		delete(s.gaps, b.Partition)
	}
}

// HoldBehind follows Review for a batch that the proxy has failed by itself. Those in flight behind it are then not sent.
func (s *Session) HoldBehind(b *PartitionBatch) {
	if g, found := s.gaps[b.Partition]; found && b.Idempotent() {
		g.unsent = true
		s.gaps[b.Partition] = g
	}
}

// BlameStore follows Review for a batch that the offload store failed, or that failed only for being behind such a one.
func (s *Session) BlameStore(b *PartitionBatch) {
	if g, found := s.gaps[b.Partition]; found && b.Idempotent() {
		g.storeFailed = true
		s.gaps[b.Partition] = g
	}
}

// IsBehindStoreFailure reports, before its Review, whether any batch follows one for which BlameStore was called.
func (s *Session) IsBehindStoreFailure(b *PartitionBatch) bool {
	return len(s.gaps) > 0 && s.gaps[b.Partition].storeFailed && s.isBehindGap(b)
}

// IsForGap reports whether a response is the proxy's own to a batch behind one that is to be retried.
func IsForGap(resp *errcode.Response) bool {
	return resp.ErrorCode == kerr.RequestTimedOut.Code && resp.ErrorMessage != nil && strings.HasSuffix(*resp.ErrorMessage, gapReason)
}

func (s *Session) isBehindUnsent(b *PartitionBatch) bool {
	return len(s.gaps) > 0 && s.gaps[b.Partition].unsent && s.isBehindGap(b)
}

func (s *Session) isBehindGap(b *PartitionBatch) bool {
	g, ok := s.gaps[b.Partition]
	return ok && g.producerID == b.ProducerID && g.next.epoch == b.ProducerEpoch && b.IndexOf(g.next) <= 0
}

// HeldBack returns the reason if any batch may not be sent unsplit now.
func (s *Session) HeldBack(b *PartitionBatch) (reason string) {
	s.lock()
	defer s.unlock()
	if s.isBehindUnsent(b) || s.crowdsGap(s.ledger.find(b), b) {
		return gapReason
	}
	return ""
}

// crowdsGap reports whether a batch, together with pieces that were in flight, could push one that is to be retried out of
// the deduplication window. A journal that has not been read may know of such pieces.
func (s *Session) crowdsGap(p *producer, b *PartitionBatch) bool {
	j := s.ledger.journal
	return len(s.gaps) > 0 && s.isBehindGap(b) && (len(p.plans) > 0 || j != nil && (j.failure != nil || !s.caughtUp || !s.ledger.isLoaded(p)))
}

func (s *Session) isNextBehindGap(b *PartitionBatch) bool {
	g := s.gaps[b.Partition]
	s.lock()
	defer s.unlock()
	// The client does not send again the batches in between that were acknowledged earlier.
	for range maxBehind {
		between := s.ledger.find(b).progressAt(g.next)
		if g.next == b.Range(0, 0) || between == nil {
			break
		}
		g.next = between.next()
	}
	return g.next == b.Range(0, 0)
}
