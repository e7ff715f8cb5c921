package protocol

import (
	"fmt"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/zeebo/xxh3"
)

// This file holds the walk over the records of a magic 2 batch. It keeps a position where the other walks use
// kbin.Reader, which takes twice as long over a record's six or more varints. A position past the end means failure,
// and every step passes it on.

const minRecordSize = 7

// indexRecords verifies and indexes the records. It calls walked with the bytes behind it, about once a checksumBlock.
func (r *Records) indexRecords(walked func(bytes int)) error {
	data, count := r.data, int(r.header.NumRecords)
	if count > len(data)/minRecordSize {
		return invalid(fmt.Sprintf("the batch counts %d records, too many for its %d bytes", count, len(data)))
	}
	if err := r.makeIndex(count); err != nil {
		return err
	}
	at, reported := 0, 0
	for i := range r.index {
		size, start := varintAt(data, at)
		if at = skip(data, start, size); at > len(data) {
			return invalid(fmt.Sprintf("the batch counts %d records, but ends in record %d", count, i))
		}
		record := data[:at]
		timestampDelta, next := varlongAt(record, start+1)
		_, keyAt := varintAt(record, next) // the offset delta, which brokers do not check: Sarama before 1.16 always sends 0
		keyLen, next := varintAt(record, keyAt)
		valueLen, next := varintAt(record, skip(record, next, max(keyLen, 0)))
		if skipHeaders(record, skip(record, next, max(valueLen, 0))) != len(record) {
			return invalid(fmt.Sprintf("the fields of record %d do not add up to its length", i))
		}
		e := &r.index[i]
		e.timestamp, e.attributes, e.nullKey = r.header.FirstTimestamp+timestampDelta, record[start], keyLen < 0
		e.start, e.end, e.size = int32(keyAt), int32(at), size
		if r.hashed {
			e.hash = xxh3.Hash(record[keyAt:])
		}
		if at-reported >= checksumBlock {
			walked(at)
			reported = at
		}
	}
	if at < len(data) {
		return invalid(fmt.Sprintf("the batch counts %d records, but %d bytes follow them", count, len(data)-at))
	}
	return nil
}

func skipHeaders(b []byte, at int) (next int) {
	count, at := varintAt(b, at)
	if count < 0 {
		return len(b) + 1
	}
	for ; count > 0 && at <= len(b); count-- {
		keyLen, next := varintAt(b, at)
		valueLen, next := varintAt(b, skip(b, next, keyLen)) // a header's key cannot be null
		at = skip(b, next, max(valueLen, 0))
	}
	return at
}

func skip(b []byte, at int, bytes int32) (next int) {
	if bytes < 0 || int(bytes) > len(b)-at {
		return len(b) + 1
	}
	return at + int(bytes)
}

func varintAt(b []byte, at int) (value int32, next int) {
	if value, next, ok := shortVarintAt(b, at); ok {
		return value, next
	}
	value, n := kbin.Varint(b[min(at, len(b)):])
	if n <= 0 {
		return 0, len(b) + 1
	}
	return value, at + n
}

func varlongAt(b []byte, at int) (value int64, next int) {
	if value, next, ok := shortVarintAt(b, at); ok {
		return int64(value), next
	}
	value, n := kbin.Varlong(b[min(at, len(b)):])
	if n <= 0 {
		return 0, len(b) + 1
	}
	return value, at + n
}

// shortVarintAt reads a varint of one or two bytes, as nearly all are.
func shortVarintAt(b []byte, at int) (value int32, next int, ok bool) {
	if at >= len(b) {
		return
	}
	u := int32(b[at])
	if at++; u >= 0x80 {
		if at >= len(b) || b[at] >= 0x80 {
			return
		}
		u += int32(b[at])<<7 - 0x80
		at++
	}
	return u>>1 ^ -(u & 1), at, true
}
