package ledger

import (
	"math"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/protocol"
)

// Partition names a partition.
type Partition struct {
	Topic string
	Index int32
}

// PartitionBatch is one partition's batch, as the client sent it.
type PartitionBatch struct {
	Partition Partition
	protocol.Batch
	// ReadAt is when its request was read.
	ReadAt time.Time

	producer *producer // as last found, which saves a lookup unless it has been forgotten since
}

// Idempotent reports whether the batch has sequence numbers. The ledger ignores other batches.
func (b *PartitionBatch) Idempotent() bool { return b.ProducerID >= 0 }

// Range returns the sequence numbers of the records from up to to.
func (b *PartitionBatch) Range(from, to int) Range {
	return Range{b.ProducerEpoch, b.SequenceAt(from), int32(to - from)}
}

func (b *PartitionBatch) all() Range { return Range{b.ProducerEpoch, b.Sequence, int32(b.Count)} }

// Whole describes the batch when it is sent unsplit.
func (b *PartitionBatch) Whole() Attempt {
	return Attempt{b.all(), Content{CRC: b.CRC}, b.MaxTimestamp}
}

// Follows reports whether the batch is the producer's next after another.
func (b *PartitionBatch) Follows(other *PartitionBatch) bool {
	return b.ProducerID == other.ProducerID && b.Range(0, 0) == other.Range(other.Count, other.Count)
}

func (b *PartitionBatch) key() producerKey { return producerKey{b.Partition, b.ProducerID} }

// IndexOf returns the record with which a range starts. That lies outside the batch if the range starts there.
func (b *PartitionBatch) IndexOf(r Range) int { return int(b.Range(0, 0).distanceTo(r.sequence)) }

// Range is a range of a producer's sequence numbers.
type Range struct {
	epoch    int16
	sequence int32
	Count    int32
}

// distanceTo returns how far a sequence number lies beyond the range's first. Sequence numbers wrap at 2^31.
func (r Range) distanceTo(sequence int32) int32 { return (sequence - r.sequence) << 1 >> 1 }

func (r Range) overlaps(other Range) bool {
	distance := r.distanceTo(other.sequence)
	return r.epoch == other.epoch && distance < r.Count && -distance < other.Count
}

func (r Range) startsWith(other Range) bool {
	return r.epoch == other.epoch && r.sequence == other.sequence
}

// next returns the empty range that follows.
func (r Range) next() Range { return Range{r.epoch, (r.sequence + r.Count) & math.MaxInt32, 0} }

// Content identifies the records in a range.
type Content struct {
	// Digest is set for a Piece. It leaves out timestamps, which KafkaJS renews when it retries.
	Digest uint64
	// CRC is that of the client's whole batch. It costs nothing to get, so an unsplit batch has nothing else.
	CRC   uint32
	Piece bool
}

// Attempt is one send of a batch or piece.
type Attempt struct {
	Range
	Content
	MaxTimestamp int64
}

// StoredAt returns the progress of an unsplit batch that has got a success.
func (a Attempt) StoredAt(resp *errcode.Response) Progress {
	return Progress{Range: a.Range, Content: a.Content, Offset: resp.BaseOffset, AppendTime: resp.LogAppendTime}
}

// Progress is the part of a client's batch that is stored, from its first record on.
type Progress struct {
	Range
	// Derived is true if Offset was worked out from a later piece's, as if no other producer had written in between.
	Derived bool
	Content
	// Offset and AppendTime are those that the first piece got, and End is the offset after the last record.
	Offset, AppendTime, End int64
}

// Plan is what one delivery intends to send, or has sent without learning the result. It is no proof that anything
// is stored. A plan does not change once the ledger has it; the delivery replaces it with another.
type Plan struct {
	// Pieces are in order, and each starts where the one before ends.
	Pieces []Attempt
	// Floor is an offset that the partition's log had reached before the delivery's first send.
	Floor int64
	// InOrder is true if no piece can be stored before all earlier records of the producer are: each is sent either once
	// those are known to be, or while the broker has state for the producer, with which it rejects what is out of order.
	InOrder bool

	delivery uint64
	// authorized is true if the connection had passed the broker's ACL check, begun once the ledger has had a plan of
	// the delivery, and settled if the delivery has ended.
	authorized, begun, settled bool
	journaled                  bool // guarded by Ledger.mu
}

// covers reports whether a plan says all that another does.
func (p *Plan) covers(other *Plan) bool {
	return slices.Equal(p.Pieces, other.Pieces) && p.Floor <= other.Floor && p.InOrder == other.InOrder && (p.authorized || !other.authorized)
}

// Piece returns the plan's piece with a range. The plan may be nil.
func (p *Plan) Piece(r Range) (piece Attempt, planned bool) {
	for i := 0; p != nil && i < len(p.Pieces); i++ {
		if p.Pieces[i].Range == r {
			return p.Pieces[i], true
		}
	}
	return piece, false
}
