package protocol

import (
	"encoding/binary"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
)

// Offsets that the formats share, and the attribute bits.
const (
	logOverhead = 12 // the offset and length in front of a batch or message
	magicAt     = 16

	codecBits        = 0x07
	logAppendTimeBit = 0x08
	transactionalBit = 0x10
	controlBit       = 0x20
	deleteHorizonBit = 0x40
)

// BatchOverhead is the size of a magic 2 batch without its records.
const BatchOverhead = 61

// Batch describes the records of one partition in a Produce request, as far as their first header tells.
type Batch struct {
	Magic int8
	Codec Codec
	// Count is the number of records. The header of a magic 0 or 1 message set does not give it: there it is 0
	// until the set is opened.
	Count int
	// ProducerID is -1 unless the producer is idempotent. The sequence does not tell: KafkaJS and Sarama send
	// sequence 0 without an id.
	ProducerID    int64
	ProducerEpoch int16
	Sequence      int32
	Transactional bool
	// CRC and MaxTimestamp are as the header claims them. A message set has only the CRC of its first message.
	CRC          uint32
	MaxTimestamp int64
}

// SequenceAt returns the sequence number of record i, which wraps at 2^31. With i = Count it is the first
// sequence number of the producer's next batch.
func (b Batch) SequenceAt(i int) int32 {
	if b.ProducerID < 0 || b.Sequence < 0 {
		return b.Sequence
	}
	return int32((int64(b.Sequence) + int64(i)) % (1 << 31))
}

// BatchError says why a batch cannot be read.
type BatchError struct {
	// Code is the Kafka error that fits the fault.
	Code int16
	// Reason names the fault. It never quotes a record.
	Reason string

	cause error
}

func (e *BatchError) Unwrap() error { return e.cause }

func (e *BatchError) Error() string { return e.Reason }

func corrupt(reason string) error { return &BatchError{Code: kerr.CorruptMessage.Code, Reason: reason} }
func invalid(reason string) error { return &BatchError{Code: kerr.InvalidRecord.Code, Reason: reason} }

// isPadding reports whether the bytes after a batch or message are too few to start another. Brokers drop them. They
// also drop a cut-off batch or message, and acknowledge it; that is an error here, since it holds records.
func isPadding(rest []byte) bool { return len(rest) < logOverhead }

// ParseBatch reads the first header in data. It neither decompresses nor verifies anything.
// Errors are of type *BatchError.
func ParseBatch(data []byte) (Batch, error) {
	b := Batch{ProducerID: -1, ProducerEpoch: -1, Sequence: -1}
	if len(data) <= magicAt+1 {
		return b, corrupt(fmt.Sprintf("the batch has %d bytes, too few for a header", len(data)))
	}
	switch b.Magic = int8(data[magicAt]); b.Magic {
	case 0, 1:
		b.Codec = Codec(data[magicAt+1] & codecBits)
		b.CRC = binary.BigEndian.Uint32(data[logOverhead:])
	case 2:
		const lengthAt, crcAt, attributesAt, maxTimestampAt, producerAt, epochAt, sequenceAt, countAt = 8, 17, 21, 35, 43, 51, 53, 57
		if end := logOverhead + int64(int32(binary.BigEndian.Uint32(data[lengthAt:]))); end < BatchOverhead || end > int64(len(data)) {
			return b, corrupt(fmt.Sprintf("the batch's length does not match the %d bytes sent", len(data)))
		}
		header := (*[BatchOverhead]byte)(data)
		attributes := binary.BigEndian.Uint16(header[attributesAt:])
		b.Codec, b.Transactional = Codec(attributes&codecBits), attributes&transactionalBit != 0
		b.CRC, b.MaxTimestamp = binary.BigEndian.Uint32(header[crcAt:]), int64(binary.BigEndian.Uint64(header[maxTimestampAt:]))
		b.ProducerID, b.ProducerEpoch = int64(binary.BigEndian.Uint64(header[producerAt:])), int16(binary.BigEndian.Uint16(header[epochAt:]))
		b.Sequence, b.Count = int32(binary.BigEndian.Uint32(header[sequenceAt:])), max(int(int32(binary.BigEndian.Uint32(header[countAt:]))), 0)
	default:
		return b, corrupt(fmt.Sprintf("the batch has the unknown magic %d", b.Magic))
	}
	if b.Codec > Zstd || b.Codec == Zstd && b.Magic < 2 {
		return b, invalid(fmt.Sprintf("magic %d has no codec %d", b.Magic, b.Codec))
	}
	return b, nil
}
