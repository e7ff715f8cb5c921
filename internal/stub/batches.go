package stub

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/protocol"
)

// This file finds stubs among stored batches.

// Where a batch has its fields. A message has the first two in the same place.
const (
	lengthAt, magicAt, attributesAt, lastOffsetDeltaAt, countAt = 8, 16, 22, 23, 57

	codecBits, controlBit = 0x07, 0x20
)

// NextBatch cuts the first batch or message off a partition's records. Batch is nil if none is whole: a broker may end a
// response anywhere.
func NextBatch(records []byte) (batch, rest []byte) {
	if len(records) <= magicAt {
		return nil, records
	}
	end := lengthAt + 4 + int64(int32(binary.BigEndian.Uint32(records[lengthAt:])))
	if end <= magicAt+1 || end > int64(len(records)) {
		return nil, records
	}
	return records[:end], records[end:]
}

// Offset returns the base offset of a batch from NextBatch, or the offset of a message.
func Offset(batch []byte) int64 { return int64(binary.BigEndian.Uint64(batch)) }

// Magic returns the format of a batch from NextBatch.
func Magic(batch []byte) int8 { return int8(batch[magicAt]) }

// IsMessage reports whether a batch from NextBatch has magic 0 or 1.
func IsMessage(batch []byte) bool { return batch[magicAt] < 2 }

// MayBeIn tells, mostly from its header, whether a batch from NextBatch has to be opened. Only one that was written
// with one record can be a stub. Compaction keeps a batch's last offset delta, so it turns no other into one.
func MayBeIn(batch []byte) bool {
	return len(batch) > protocol.BatchOverhead && len(batch) < 2*MaxBytes && batch[magicAt] == 2 && binary.BigEndian.Uint32(batch[countAt:]) == 1 &&
		binary.BigEndian.Uint32(batch[lastOffsetDeltaAt:]) == 0 && batch[attributesAt]&controlBit == 0 &&
		(batch[attributesAt]&codecBits != 0 || bytes.Contains(batch, []byte(HeaderKey)))
}

// bounded is a budget in which nothing larger than a stub is decompressed.
type bounded struct{ protocol.Room }

func (bounded) MaxBytes() int { return MaxBytes + binary.MaxVarintLen32 }

// Open returns the opened batch if it is a stub, and otherwise nil. It fails only if the budget does.
func Open(batch []byte, budget protocol.Room) (*protocol.Records, error) {
	if !MayBeIn(batch) {
		return nil, nil
	}
	records, err := protocol.OpenFetched(batch, bounded{budget})
	if bad, failed := errors.AsType[*protocol.BatchError](err); failed {
		if bad.Code == kerr.RequestTimedOut.Code {
			return nil, err
		}
		return nil, nil // a corrupt batch is for its broker or its consumer to reject
	}
	if Passes(records, 0) {
		return records, nil
	}
	records.Close()
	return nil, nil
}

// MayHaveBeen reports whether a message from NextBatch may be a stub that a broker has converted for an old consumer.
func MayHaveBeen(message []byte, budget protocol.Room) bool {
	const messageAttributesAt = magicAt + 1
	if len(message) >= 2*MaxBytes || message[messageAttributesAt]&codecBits == 0 && !bytes.Contains(message, []byte("://")) {
		return false
	}
	records, err := protocol.OpenFetched(message, bounded{budget})
	if err != nil {
		return false
	}
	defer records.Close()
	return records.Count == 1 && MayBeURI(records.Fields(0).Value)
}
