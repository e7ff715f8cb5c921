package protocol

import (
	"encoding/binary"
	"math"

	"github.com/twmb/franz-go/pkg/kbin"
)

// This file holds the records of a run as magic 2 has them: with timestamps and offsets relative to the run's first.

// PlainSize returns the size of a run as an uncompressed magic 2 batch, whatever the original's format.
func (r *Records) PlainSize(from, to int) int {
	_, size := r.sizeWithin(from, to, math.MaxInt)
	return size
}

// Reach returns the end of the longest run from a record whose PlainSize is within limit. The run is empty if
// not even that record fits.
func (r *Records) Reach(from, limit int) (to int) {
	to, _ = r.sizeWithin(from, len(r.index), limit)
	return to
}

// sizeWithin returns the end and PlainSize of the longest start of a run that is within limit.
func (r *Records) sizeWithin(from, to, limit int) (end, size int) {
	if size = BatchOverhead; from >= to {
		return from, size
	}
	base := r.baseTimestamp(from)
	for i := range r.index[from:to] {
		e := &r.index[from+i]
		body := int(e.end - e.start)
		if r.messages {
			body = r.convertedLength(e)
		}
		length := recordLength(e.timestamp-base, i, body)
		if length += varintLen(int64(length)); size+length > limit {
			return from + i, size
		}
		size += length
	}
	return to, size
}

// appendPart appends some records of the run that starts with record first.
func (r *Records) appendPart(dst []byte, first, from, to int) []byte {
	base := r.baseTimestamp(first)
	for i := from; i < to; i++ {
		e := &r.index[i]
		body := int(e.end - e.start)
		if r.messages {
			body = r.convertedLength(e)
		}
		dst = binary.AppendVarint(dst, int64(recordLength(e.timestamp-base, i-first, body)))
		dst = append(dst, e.attributes)
		dst = binary.AppendVarint(dst, e.timestamp-base)
		dst = binary.AppendVarint(dst, int64(i-first))
		if !r.messages {
			dst = append(dst, r.data[e.start:e.end]...)
			continue
		}
		key, value := r.keyAndValue(e)
		dst = kbin.AppendVarintBytes(kbin.AppendVarintBytes(dst, key), value)
		dst = append(dst, 0) // no headers
	}
	return dst
}

// baseTimestamp returns what the timestamps of a run are relative to. With the delete-horizon flag the base timestamp
// is that horizon (KIP-534), so every run keeps it.
func (r *Records) baseTimestamp(from int) int64 {
	if r.header.Attributes&deleteHorizonBit != 0 {
		return r.header.FirstTimestamp
	}
	return r.index[from].timestamp
}

// recordLength returns the length field of a record whose key, value and headers take body bytes.
func recordLength(timestampDelta int64, offsetDelta, body int) int {
	const attributes = 1
	return attributes + varintLen(timestampDelta) + varintLen(int64(offsetDelta)) + body
}

// convertedLength returns what a message's key and value take in a record, with its count of no headers.
func (r *Records) convertedLength(e *entry) int {
	const headerCount = 1
	key, value := r.keyAndValue(e) // the length of a null, -1, takes one byte as 0 does
	return varintLen(int64(len(key))) + len(key) + varintLen(int64(len(value))) + len(value) + headerCount
}

// varintLen gives what kbin.VarlongLen does, without counting leading zeros: before amd64 v3 that instruction takes longer
// than the one or two turns of this loop.
func varintLen(v int64) int {
	n := 1
	for u := uint64(v<<1 ^ v>>63); u >= 0x80; u >>= 7 {
		n++
	}
	return n
}
