package protocol

import (
	"encoding/binary"
	"hash/crc32"
	"iter"
	"slices"

	"github.com/twmb/franz-go/pkg/kbin"
)

// This file reads one record's contents, and writes a batch in which it has others.

// Fields are a record's key, value and headers. A null is nil.
type Fields struct {
	Key, Value []byte

	headers     []byte // verified, and without their count
	headerCount int
}

// Fields returns the contents of record i. They last until Close.
func (r *Records) Fields(i int) (f Fields) {
	e := &r.index[i]
	if r.messages {
		f.Key, f.Value = r.keyAndValue(e)
		return f
	}
	fields := kbin.Reader{Src: r.data[e.start:e.end]}
	f.Key, f.Value, f.headerCount = fields.VarintBytes(), fields.VarintBytes(), int(fields.Varint())
	f.headers = fields.Src
	return f
}

// Headers yields each header's key and value.
func (f Fields) Headers() iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		for headers := (kbin.Reader{Src: f.headers}); len(headers.Src) > 0; {
			if !yield(headers.VarintBytes(), headers.VarintBytes()) {
				return
			}
		}
	}
}

// WithHeader returns the fields with one more header, at the end.
func (f Fields) WithHeader(key string, value []byte) Fields {
	f.headers, f.headerCount = kbin.AppendVarintBytes(kbin.AppendVarintString(slices.Clip(f.headers), key), value), f.headerCount+1
	return f
}

// CutHeader returns the fields without their last header, and its value, if it has that key.
func (f Fields) CutHeader(key string) (rest Fields, value []byte, found bool) {
	headers := kbin.Reader{Src: f.headers}
	for range f.headerCount - 1 {
		headers.VarintBytes()
		headers.VarintBytes()
	}
	before := len(f.headers) - len(headers.Src)
	if f.headerCount == 0 || string(headers.VarintBytes()) != key {
		return f, nil, false
	}
	f.headers, f.headerCount = f.headers[:before], f.headerCount-1
	return f, headers.VarintBytes(), true
}

// BytesBesideValue returns the length of the key and the encoded headers.
func (f Fields) BytesBesideValue() int { return len(f.Key) + len(f.headers) }

// BatchAround returns the bytes that, before and after f.Value, make an uncompressed magic 2 batch of record i alone, with f as
// its contents. The value is not copied, and must not be null. A message is converted as by Upgrade.
func (r *Records) BatchAround(i int, f Fields) (before, after []byte) {
	converted := *r
	converted.Upgrade()
	h, e := converted.headerOf(i, i+1), &r.index[i]
	h.Attributes &^= codecBits
	after = append(kbin.AppendVarint(nil, int32(f.headerCount)), f.headers...)
	keyAndLength := kbin.AppendVarint(kbin.AppendVarintBytes(nil, f.Key), int32(len(f.Value)))

	delta := e.timestamp - h.FirstTimestamp
	before = binary.AppendVarint(h.AppendTo(nil), int64(recordLength(delta, 0, len(keyAndLength)+len(f.Value)+len(after))))
	before = binary.AppendVarint(append(before, e.attributes), delta)
	before = append(append(before, 0), keyAndLength...)
	binary.BigEndian.PutUint32(before[8:], uint32(len(before)+len(f.Value)+len(after)-logOverhead))
	crc := crc32.Update(crc32.Checksum(before[batchCRCFrom:], castagnoli), castagnoli, f.Value)
	binary.BigEndian.PutUint32(before[batchCRCAt:], crc32.Update(crc, castagnoli, after))
	return before, after
}

// MessageBefore returns the bytes that, followed by f.Value, make the magic 0 or 1 message into which a broker would convert the
// first record of a fetched batch, with f's key. Such a message has no headers.
func (r *Records) MessageBefore(magic int8, f Fields) []byte {
	before := append(kbin.AppendInt64(nil, r.header.FirstOffset), make([]byte, 4+4)...) // its length and CRC
	switch before = append(before, byte(magic)); {
	case magic == 0:
		before = append(before, 0)
	case r.header.Attributes&logAppendTimeBit != 0:
		before = kbin.AppendInt64(append(before, logAppendTimeBit), r.header.MaxTimestamp)
	default:
		before = kbin.AppendInt64(append(before, 0), r.index[0].timestamp)
	}
	before = kbin.AppendInt32(kbin.AppendNullableBytes(before, f.Key), int32(len(f.Value)))
	binary.BigEndian.PutUint32(before[8:], uint32(len(before)+len(f.Value)-logOverhead))
	binary.BigEndian.PutUint32(before[logOverhead:], crc32.Update(crc32.ChecksumIEEE(before[magicAt:]), crc32.IEEETable, f.Value))
	return before
}
