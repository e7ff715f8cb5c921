package protocol

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
)

// This file holds magic 0 and 1: a set of messages, each with its own CRC. A compressed set is the value of a
// wrapper message.

// message is one message of a set. Its slices point into the set.
type message struct {
	whole, key, value []byte
	attributes        int8
	timestamp         int64
}

func (r *Records) openMessageSet(set []byte) error {
	if r.Codec == None {
		r.data = set
	} else {
		// Brokers before 2.4 take several wrappers in one set, and merge them.
		for n := 0; !isPadding(set); n++ {
			wrapper, err := r.readMessage(set, r.Codec, n)
			if err != nil {
				return err
			}
			if err := r.inflate(wrapper.value); err != nil {
				return err
			}
			r.header.Attributes = int16(wrapper.attributes)
			set = set[len(wrapper.whole):]
		}
	}

	count := 0
	for rest := (kbin.Reader{Src: r.data}); len(rest.Src) > 0; count++ {
		rest.Int64()
		rest.Span(int(rest.Int32()))
	}
	if err := r.makeIndex(count); err != nil {
		return err
	}
	r.index = r.index[:0]
	// Offsets go unchecked: a broker assigns new ones to the messages of a set.
	for at := 0; !isPadding(r.data[at:]); {
		m, err := r.readMessage(r.data[at:], None, len(r.index))
		if err != nil {
			return err
		}
		r.index = append(r.index, entry{
			timestamp: m.timestamp,
			start:     int32(at),
			end:       int32(at + len(m.whole)),
			nullKey:   m.key == nil,
			size:      int32(len(m.whole) - logOverhead),
		})
		at += len(m.whole)
	}
	if len(r.index) == 0 {
		return invalid("the compressed message set is empty")
	}
	return nil
}

// readMessage verifies the first message of src, which is the n-th of its set and must have the given codec.
func (r *Records) readMessage(src []byte, codec Codec, n int) (message, error) {
	outer := kbin.Reader{Src: src}
	outer.Int64()
	fields := kbin.Reader{Src: outer.Span(int(outer.Int32()))}
	if !outer.Ok() {
		return message{}, corrupt(fmt.Sprintf("the message set ends in message %d", n))
	}
	m := message{whole: src[:len(src)-len(outer.Src)], timestamp: NoTimestamp}
	if crc, sum := fields.Uint32(), crc32.ChecksumIEEE(fields.Src); crc != sum {
		return m, corrupt(fmt.Sprintf("the CRC of message %d is %08x, but its bytes give %08x", n, crc, sum))
	}
	magic := fields.Int8()
	m.attributes = fields.Int8()
	if magic == 1 {
		m.timestamp = fields.Int64()
	}
	m.key, m.value = fields.NullableBytes(), fields.NullableBytes()
	switch {
	case magic != r.Magic || Codec(m.attributes&codecBits) != codec:
		return m, invalid(fmt.Sprintf("message %d differs from its set in magic or codec", n))
	case !fields.Ok() || len(fields.Src) > 0:
		return m, corrupt(fmt.Sprintf("the fields of message %d do not add up to its length", n))
	}
	return m, nil
}

// keyAndValue finds the two fields with which a message ends.
func (r *Records) keyAndValue(e *entry) (key, value []byte) {
	keyAt := int(e.start) + magicAt + 2 // after the magic and the attributes
	if r.data[e.start+magicAt] == 1 {
		keyAt += 8 // and the timestamp
	}
	fields := kbin.Reader{Src: r.data[keyAt:e.end]}
	return fields.NullableBytes(), fields.NullableBytes()
}

func (r *Records) appendMessageSet(dst []byte, from, to int) []byte {
	if r.Codec == None {
		return r.appendMessages(dst, from, to)
	}
	size := r.MaxEncodedSize(from, to)
	uncompressed, packed := buffer.Get(size), buffer.Get(size)
	defer uncompressed.Release()
	defer packed.Release()
	uncompressed.B = r.appendMessages(uncompressed.B, from, to)
	packed.B = compress(packed.B, uncompressed.B, r.Codec, r.dialect)

	start, last, attributes := len(dst), int64(to-from-1), int8(r.header.Attributes)
	if r.Magic == 0 {
		dst = (&kmsg.MessageV0{Offset: last, Attributes: attributes, Value: packed.B}).AppendTo(dst)
	} else {
		dst = (&kmsg.MessageV1{
			Offset: last, Magic: 1, Attributes: attributes, Timestamp: r.MaxTimestampOf(from, to), Value: packed.B,
		}).AppendTo(dst)
	}
	wrapper := dst[start:]
	binary.BigEndian.PutUint32(wrapper[8:], uint32(len(wrapper)-logOverhead))
	binary.BigEndian.PutUint32(wrapper[logOverhead:], crc32.ChecksumIEEE(wrapper[magicAt:]))
	return dst
}

// appendMessages copies a run and numbers it from 0. A message's CRC does not cover its offset.
func (r *Records) appendMessages(dst []byte, from, to int) []byte {
	for i := from; i < to; i++ {
		e := &r.index[i]
		dst = append(kbin.AppendInt64(dst, int64(i-from)), r.data[e.start+8:e.end]...)
	}
	return dst
}
