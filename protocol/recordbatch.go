package protocol

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/twmb/franz-go/pkg/kbin"

	"github.com/batchfit/batchfit/internal/buffer"
)

// This file holds magic 2, the record batch of Kafka 0.11 and later (KIP-98).

const (
	batchCRCAt    = 17
	batchCRCFrom  = 21
	minRecordSize = 7
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func (r *Records) openBatch(data []byte) error {
	h := &r.header
	if h.UnsafeReadFrom(data) != nil || !isPadding(data[logOverhead+int(h.Length):]) {
		return invalid("bytes follow the batch; a request holds one batch for a partition")
	}
	data = data[:logOverhead+int(h.Length)]
	if sum := crc32.Checksum(data[batchCRCFrom:], castagnoli); sum != uint32(h.CRC) {
		return corrupt(fmt.Sprintf("the batch's CRC is %08x, but its bytes give %08x", uint32(h.CRC), sum))
	}
	switch {
	case h.Attributes&controlBit != 0:
		return invalid("the batch has the control flag, which only a broker may set")
	case h.FirstOffset != 0:
		return invalid(fmt.Sprintf("the batch's base offset is %d, not 0", h.FirstOffset))
	case h.NumRecords <= 0 || h.LastOffsetDelta != h.NumRecords-1:
		return invalid(fmt.Sprintf("the batch counts %d records, but its last offset delta is %d", h.NumRecords, h.LastOffsetDelta))
	case h.ProducerID >= 0 && h.FirstSequence < 0:
		return invalid(fmt.Sprintf("the batch has a producer id, but its sequence is %d", h.FirstSequence))
	}

	if r.Codec == None {
		r.data = h.Records
	} else if err := r.inflate(h.Records); err != nil {
		return err
	}
	return r.indexRecords()
}

func (r *Records) indexRecords() error {
	count := int(r.header.NumRecords)
	if count > len(r.data)/minRecordSize {
		return invalid(fmt.Sprintf("the batch counts %d records, too many for its %d bytes", count, len(r.data)))
	}
	if err := r.makeIndex(count); err != nil {
		return err
	}
	rest := kbin.Reader{Src: r.data}
	for i := range r.index {
		e := &r.index[i]
		e.size = rest.Varint()
		record := kbin.Reader{Src: rest.Span(int(e.size))}
		if !rest.Ok() {
			return invalid(fmt.Sprintf("the batch counts %d records, but ends in record %d", count, i))
		}
		e.attributes = record.Int8()
		e.timestamp = r.header.FirstTimestamp + record.Varlong()
		record.Varint() // the offset delta, which brokers do not check: Sarama before 1.16 always sends 0
		e.end = int32(len(r.data) - len(rest.Src))
		e.start = e.end - int32(len(record.Src))
		e.keyLen, e.valueLen = skipNullable(&record), skipNullable(&record)
		if !skipHeaders(&record) || len(record.Src) > 0 {
			return invalid(fmt.Sprintf("the fields of record %d do not add up to its length", i))
		}
	}
	if len(rest.Src) > 0 {
		return invalid(fmt.Sprintf("the batch counts %d records, but %d bytes follow them", count, len(rest.Src)))
	}
	return nil
}

func skipNullable(r *kbin.Reader) (length int32) {
	length = max(r.Varint(), -1)
	r.Span(int(max(length, 0)))
	return length
}

func skipHeaders(r *kbin.Reader) (ok bool) {
	count := r.Varint()
	for i := int32(0); i < count && r.Ok(); i++ {
		r.Span(int(r.Varint())) // a header's key cannot be null
		skipNullable(r)
	}
	return count >= 0 && r.Ok()
}

func (r *Records) appendBatch(dst []byte, from, to int) []byte {
	h := r.header
	h.Records = nil
	h.NumRecords, h.LastOffsetDelta = int32(to-from), int32(to-from-1)
	h.FirstSequence = r.SequenceAt(from)
	h.FirstTimestamp = r.baseTimestamp(from)
	if h.Attributes&logAppendTimeBit == 0 { // with the bit set, the maximum is every record's timestamp
		h.MaxTimestamp = r.MaxTimestampOf(from, to)
	}

	start := len(dst)
	dst = r.appendRecords(h.AppendTo(dst), r.Codec, r.dialect, from, to)
	batch := dst[start:]
	binary.BigEndian.PutUint32(batch[8:], uint32(len(batch)-logOverhead))
	binary.BigEndian.PutUint32(batch[batchCRCAt:], crc32.Checksum(batch[batchCRCFrom:], castagnoli))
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

// appendRecords appends a run, in any format, as the records of a magic 2 batch.
func (r *Records) appendRecords(dst []byte, codec Codec, d dialect, from, to int) []byte {
	if codec != None {
		uncompressed := buffer.Get(r.MaxEncodedSize(from, to))
		defer uncompressed.Release()
		uncompressed.B = r.appendRecords(uncompressed.B, None, d, from, to)
		return compress(dst, uncompressed.B, codec, d)
	}
	for i := from; i < to; i++ {
		e := &r.index[i]
		dst = kbin.AppendVarint(dst, int32(r.recordLength(from, i)))
		dst = kbin.AppendInt8(dst, e.attributes)
		dst = kbin.AppendVarlong(dst, e.timestamp-r.baseTimestamp(from))
		dst = kbin.AppendVarint(dst, int32(i-from))
		if !r.messages {
			dst = append(dst, r.data[e.start:e.end]...)
			continue
		}
		key, value := r.keyAndValue(e)
		dst = append(kbin.AppendVarint(dst, e.keyLen), key...)
		dst = append(kbin.AppendVarint(dst, e.valueLen), value...)
		dst = kbin.AppendVarint(dst, 0) // no headers
	}
	return dst
}
