package protocol

import (
	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// This file finds the records in a Fetch or ShareFetch response that is held whole, and puts others in their place. Unlike
// kmsg it allocates nothing for a partition that stays as it is, and copies no records.

// HeldRecords is a partition's entry in such a response.
type HeldRecords struct {
	Partition int32
	Records   []byte
	// The entry's places in the frame. What is replaced reaches from its records' length to the end of its acquired records.
	errorAt, from, acquiredAt, to int
}

// Acquired is a range of offsets that a ShareFetch has locked for its consumer.
type Acquired = kmsg.ShareFetchResponseTopicPartitionAcquiredRecord

// WalkHeldRecords visits each partition that has records, and reports whether the frame is sound. Its arguments are valid only
// during the call.
func WalkHeldRecords(frame []byte, key kmsg.Key, version int16, visit func(*TopicRef, *HeldRecords)) bool {
	c := CursorIn(frame)
	if key == kmsg.ShareFetch {
		walkShareFetchResponse(&c, frame, version, visit)
		return c.Ok()
	}
	var held HeldRecords
	WalkFetchResponse(&c, version, func(p *Fetched) {
		if start := len(frame) - p.recordsLeft; p.Bytes > 0 && p.Bytes <= p.recordsLeft {
			end := start + p.Bytes
			held = HeldRecords{p.Partition, frame[start:end], len(frame) - p.errorLeft, len(frame) - p.lengthLeft, end, end}
			visit(&p.Topic, &held)
		}
	})
	return c.Ok()
}

func walkShareFetchResponse(c *Cursor, frame []byte, version int16, visit func(*TopicRef, *HeldRecords)) {
	at := func() int { return len(frame) - c.left }
	c.responseHeader(true)
	c.pass(4 + 2)             // throttle and error
	c.pass(c.length(2))       // its message
	c.passIf(version >= 1, 4) // lock timeout
	var topic TopicRef
	var p HeldRecords
	for topics := c.length(4); topics > 0 && c.Ok(); topics-- {
		c.topic(&topic, true)
		for partitions := c.length(4); partitions > 0 && c.Ok(); partitions-- {
			p.Partition, p.errorAt = int32(c.int(4)), at()
			for range 2 { // the errors of the fetch and of the acknowledgement, with their messages
				c.pass(2)
				c.pass(c.length(2))
			}
			c.pass(4 + 4) // leader and its epoch
			c.tags()
			p.from = at()
			bytes := c.length(4)
			c.pass(bytes)
			p.acquiredAt = at()
			for acquired := c.length(4); acquired > 0 && c.Ok(); acquired-- {
				c.pass(8 + 8 + 2)
				c.tags()
			}
			if p.to = at(); c.Ok() && bytes > 0 {
				p.Records = frame[p.acquiredAt-bytes : p.acquiredAt]
				visit(&topic, &p)
			}
			c.tags()
		}
		c.tags()
	}
}

// Acquired returns the entry's acquired records in a ShareFetch response.
func (p *HeldRecords) Acquired(frame []byte) (ranges []Acquired) {
	c := CursorIn(frame[p.acquiredAt:p.to])
	c.flexible = true
	for n := c.length(4); n > 0 && c.Ok(); n-- {
		ranges = append(ranges, Acquired{FirstOffset: c.int(8), LastOffset: c.int(8), DeliveryCount: int16(c.int(2))})
		c.tags()
	}
	return ranges
}

// Respliced is a response in which some partitions have other records. It overwrites the frame's length and error codes, and
// points into it for the rest.
type Respliced struct {
	frame    []byte
	key      kmsg.Key
	version  int16
	parts    [][]byte
	consumed int
}

// Resplice starts one.
func Resplice(frame []byte, key kmsg.Key, version int16) Respliced {
	return Respliced{frame: frame, key: key, version: version}
}

// Replace gives a partition other records, and an error unless code is 0. Partitions must come in the frame's order.
func (r *Respliced) Replace(p *HeldRecords, records [][]byte, acquired []Acquired, code int16) {
	if code != 0 {
		kbin.AppendInt16(r.frame[:p.errorAt], code)
	}
	length := kbin.AppendInt32(nil, int32(lengthOf(records)))
	if r.key == kmsg.ShareFetch || r.version >= firstFlexibleFetch {
		length = kbin.AppendUvarint(nil, uint32(lengthOf(records)+1))
	}
	r.parts, r.consumed = append(append(r.parts, r.frame[r.consumed:p.from], length), records...), p.to
	if r.key == kmsg.ShareFetch {
		ranges := kbin.AppendCompactArrayLen(nil, len(acquired))
		for _, a := range acquired {
			ranges = append(kbin.AppendInt16(kbin.AppendInt64(kbin.AppendInt64(ranges, a.FirstOffset), a.LastOffset), a.DeliveryCount), 0)
		}
		r.parts = append(r.parts, ranges)
	}
}

// Parts returns the whole frame, as slices to be written in order.
func (r *Respliced) Parts() [][]byte {
	parts := append(r.parts, r.frame[r.consumed:]) //nolint:gocritic // r.parts stays as it is
	kbin.AppendInt32(r.frame[:0], int32(lengthOf(parts)-4))
	return parts
}

func lengthOf(parts [][]byte) (bytes int) {
	for _, part := range parts {
		bytes += len(part)
	}
	return bytes
}
