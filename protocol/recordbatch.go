package protocol

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"iter"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
)

// This file holds magic 2, the record batch of Kafka 0.11 and later (KIP-98).

const (
	batchCRCAt   = 17
	batchCRCFrom = 21
)

func (r *Records) openBatch(data []byte) error {
	h := &r.header
	if h.UnsafeReadFrom(data) != nil || !isPadding(data[logOverhead+int(h.Length):]) {
		return invalid("bytes follow the batch; a request holds one batch for a partition")
	}
	var crc checksum
	covered, err := data[batchCRCFrom:logOverhead+int(h.Length)], r.checkHeader()
	if err == nil && r.Codec == None {
		r.data = h.Records
		err = r.indexRecords(func(bytes int) { crc.follow(covered[:BatchOverhead-batchCRCFrom+bytes]) })
	}
	// A wrong CRC explains any other fault, and nothing is decompressed without a right one.
	if err = cmp.Or(crc.verify(covered, uint32(h.CRC)), err); err != nil || r.Codec == None {
		return err
	}
	if err := r.inflate(h.Records); err != nil {
		return err
	}
	return r.indexRecords(func(int) {})
}

func (r *Records) checkHeader() error {
	switch h := &r.header; {
	case h.Attributes&controlBit != 0:
		return invalid("the batch has the control flag, which only a broker may set")
	case h.FirstOffset != 0 && !r.fetched:
		return invalid(fmt.Sprintf("the batch's base offset is %d, not 0", h.FirstOffset))
	case h.NumRecords <= 0 || h.LastOffsetDelta != h.NumRecords-1:
		return invalid(fmt.Sprintf("the batch counts %d records, but its last offset delta is %d", h.NumRecords, h.LastOffsetDelta))
	case h.ProducerID >= 0 && h.FirstSequence < 0:
		return invalid(fmt.Sprintf("the batch has a producer id, but its sequence is %d", h.FirstSequence))
	}
	return nil
}

// headerOf returns the header of a run's batch, without its length and CRC.
func (r *Records) headerOf(from, to int) kmsg.RecordBatch {
	h := r.header
	h.Records = nil
	h.NumRecords, h.LastOffsetDelta = int32(to-from), int32(to-from-1)
	h.FirstSequence = r.SequenceAt(from)
	h.FirstTimestamp = r.baseTimestamp(from)
	if h.Attributes&logAppendTimeBit == 0 { // with the bit set, the maximum is every record's timestamp
		h.MaxTimestamp = r.MaxTimestampOf(from, to)
	}
	return h
}

func (r *Records) appendBatch(dst []byte, from, to int) []byte {
	var crc checksum
	h, start := r.headerOf(from, to), len(dst)
	if dst = h.AppendTo(dst); r.Codec == None {
		for at, end := from, 0; at < to; at = end {
			end = min(r.reachBytes(at, checksumBlock), to)
			dst = r.appendPart(dst, from, at, end)
			crc.follow(dst[start+batchCRCFrom:])
		}
	} else {
		dst = r.appendRecords(dst, r.Codec, r.dialect, from, to)
	}
	batch := dst[start:]
	binary.BigEndian.PutUint32(batch[8:], uint32(len(batch)-logOverhead))
	binary.BigEndian.PutUint32(batch[batchCRCAt:], crc.finish(batch[batchCRCFrom:]))
	return dst
}

// appendRecords appends a run, in any format, as the records of a magic 2 batch.
func (r *Records) appendRecords(dst []byte, codec Codec, d dialect, from, to int) []byte {
	if codec == None {
		return r.appendPart(dst, from, from, to)
	}
	uncompressed := buffer.Get(r.MaxEncodedSize(from, to))
	defer uncompressed.Release()
	if codec.compressesByBlock(d) {
		return compressBlocks(dst, r.blocks(uncompressed.B, from, to), codec, d)
	}
	uncompressed.B = r.appendPart(uncompressed.B, from, from, to)
	return compress(dst, uncompressed.B, codec, d)
}

// blocks yields the records of a run in whole compressionBlocks, and then the rest. Each part overwrites the one before in
// scratch, so that it is still in the cache when it is compressed.
func (r *Records) blocks(scratch []byte, from, to int) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for at, end := from, 0; at < to; at = end {
			end = min(r.reachBytes(at, compressionBlock-len(scratch))+1, to)
			scratch = r.appendPart(scratch, from, at, end)
			ready := len(scratch)
			if end < to {
				ready -= ready % compressionBlock
			}
			if !yield(scratch[:ready]) {
				return
			}
			scratch = append(scratch[:0], scratch[ready:]...)
		}
	}
}
