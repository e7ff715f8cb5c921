package ledger

import (
	"time"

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
}

// Idempotent reports whether the batch has sequence numbers. The ledger ignores other batches.
func (b *PartitionBatch) Idempotent() bool { return b.ProducerID >= 0 }

// Range returns the sequence numbers of the records from up to to.
func (b *PartitionBatch) Range(from, to int) Range {
	return Range{b.ProducerEpoch, b.SequenceAt(from), int32(to - from)}
}

// Whole describes the batch when it is sent unsplit.
func (b *PartitionBatch) Whole() Attempt {
	return Attempt{b.Range(0, b.Count), Content{CRC: b.CRC}, b.MaxTimestamp}
}

func (b *PartitionBatch) key() producerKey { return producerKey{b.Partition, b.ProducerID} }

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

// Content identifies the records in a range.
type Content struct {
	// CRC is that of the client's whole batch. It costs nothing to get, so an unsplit batch has nothing else.
	CRC uint32
	// Digest is set for a Piece. It leaves out timestamps, which KafkaJS renews when it retries.
	Digest uint64
	Piece  bool
}

// Same reports whether two contents are known to be the same records.
func (c Content) Same(other Content) bool {
	if c.Piece && other.Piece {
		return c.Digest == other.Digest
	}
	return c.CRC == other.CRC
}

// Attempt is one send of a batch or piece.
type Attempt struct {
	Range
	Content
	MaxTimestamp int64
}

// Progress is the part of a client's batch that is stored, from its first record on, and the base offset and log
// append time that the first piece got.
type Progress struct {
	Range
	Content
	Offset, AppendTime int64
}
