package protocol

import "github.com/twmb/franz-go/pkg/kmsg"

// This file reads the few fields that show a consumer or its group to be stuck. Unlike kmsg, these walks allocate nothing
// for each partition, and can read a response as it arrives. One that meets the end of its frame stops, and is no error.

// Cursor is a place in a frame.
type Cursor struct {
	// stream is nil for a frame in memory, of which held is the rest.
	stream   ByteStream
	held     []byte
	left     int
	flexible bool
}

// CursorIn returns the start of a frame in memory, which may be cut short.
func CursorIn(frame []byte) Cursor { return Cursor{held: frame, left: len(frame)} }

// CursorOn returns the start of a frame that is passed on as it is read.
func CursorOn(s ByteStream, length int) Cursor { return Cursor{stream: s, left: length} }

// Ok reports whether all that was read lay within the frame.
func (c *Cursor) Ok() bool { return c.left >= 0 && (c.stream == nil || c.stream.Ok()) }

func (c *Cursor) pass(n int) {
	switch {
	case n < 0 || n > c.left:
		c.left = -1
	case c.stream != nil:
		c.left -= n
		c.stream.Pass(n)
	default:
		c.left, c.held = c.left-n, c.held[n:]
	}
}

func (c *Cursor) passIf(present bool, n int) {
	if present {
		c.pass(n)
	}
}

func (c *Cursor) byte() (b byte) {
	switch c.left = max(c.left-1, -1); {
	case c.left < 0:
	case c.stream != nil:
		b = c.stream.Byte()
	default:
		b, c.held = c.held[0], c.held[1:]
	}
	return b
}

// int reads a signed integer of so many bytes.
func (c *Cursor) int(bytes int) int64 {
	n := int64(int8(c.byte()))
	for range bytes - 1 {
		n = n<<8 | int64(c.byte())
	}
	return n
}

func (c *Cursor) uvarint() (n int) {
	for shift := 0; shift < 32; shift += 7 {
		b := c.byte()
		if n |= int(b&0x7f) << shift; b < 0x80 {
			return n
		}
	}
	c.left = -1
	return 0
}

// length reads that of a string (2 bytes unless it is compact), or of an array or byte string (4). Null gives 0.
func (c *Cursor) length(bytes int) int {
	if c.flexible {
		return max(c.uvarint()-1, 0)
	}
	return max(int(c.int(bytes)), 0)
}

func (c *Cursor) tags() {
	if c.flexible {
		for n := c.uvarint(); n > 0 && c.Ok(); n-- {
			c.uvarint()
			c.pass(c.uvarint())
		}
	}
}

func (c *Cursor) responseHeader(flexible bool) {
	c.flexible = flexible
	c.pass(4 + 4)
	c.tags()
}

func requestBody(frame []byte, h RequestHeader, flexible bool) Cursor {
	c := CursorIn(frame[h.end:])
	c.flexible = flexible
	c.tags()
	return c
}

// TopicRef is a topic as a request or response gives it: by name or by id.
type TopicRef struct {
	ID     [16]byte
	name   [249]byte
	length int
}

// Name is empty if the topic is given by id.
func (t *TopicRef) Name() []byte { return t.name[:t.length] }

func (c *Cursor) topic(t *TopicRef, byID bool) {
	if byID {
		for i := range t.ID {
			t.ID[i] = c.byte()
		}
		return
	}
	length := c.length(2)
	t.length = min(length, len(t.name))
	for i := range t.length {
		t.name[i] = c.byte()
	}
	c.pass(length - t.length)
}

const (
	// FirstWholeFetch is the first Fetch version whose response holds its first batch whole, whatever size the request
	// allows (KIP-74).
	FirstWholeFetch = 3

	firstFlexibleFetch, firstFetchByID = 12, 13
)

// FetchPosition is what a Fetch request asks of one partition.
type FetchPosition struct {
	Topic     TopicRef
	Partition int32
	Offset    int64
	MaxBytes  int
}

// WalkFetchRequest returns the most bytes that a request asks for in all, or 0 before FirstWholeFetch. Unless visit is nil,
// it gets each partition, which is valid only during the call.
func WalkFetchRequest(frame []byte, h RequestHeader, visit func(*FetchPosition)) (maxBytes int) {
	_, maxBytes = walkFetchRequest(frame, h, visit)
	return maxBytes
}

// walkFetchRequest also returns where it stopped, which with visit is after the topics.
func walkFetchRequest(frame []byte, h RequestHeader, visit func(*FetchPosition)) (c Cursor, maxBytes int) {
	c, version := requestBody(frame, h, h.Version >= firstFlexibleFetch), h.Version
	c.passIf(version <= 14, 4) // replica id
	c.pass(4 + 4)              // max wait and min bytes
	if version >= FirstWholeFetch {
		maxBytes = int(c.int(4))
	}
	if visit == nil {
		return c, maxBytes
	}
	c.passIf(version >= 4, 1)   // isolation level
	c.passIf(version >= 7, 4+4) // session id and epoch
	var p FetchPosition
	for topics := c.length(4); topics > 0 && c.Ok(); topics-- {
		c.topic(&p.Topic, version >= firstFetchByID)
		for partitions := c.length(4); partitions > 0 && c.Ok(); partitions-- {
			p.Partition = int32(c.int(4))
			c.passIf(version >= 9, 4) // leader epoch
			p.Offset = c.int(8)
			c.passIf(version >= 12, 4) // last fetched epoch
			c.passIf(version >= 5, 8)  // log start offset
			p.MaxBytes = int(c.int(4))
			if c.tags(); c.Ok() {
				visit(&p)
			}
		}
		c.tags()
	}
	return c, maxBytes
}

// Fetched is what a Fetch response holds for one partition.
type Fetched struct {
	Topic         TopicRef
	Partition     int32
	Error         int16
	HighWatermark int64
	// Bytes is the length of the records. FirstBatch is that of their first batch or message, of which the response may
	// hold only a part. It is 0 if even its length is not there.
	Bytes, FirstBatch int
	// FirstOffsets is how many offsets that batch spans, and NextOffset the one after them. Both are 0 unless it has message
	// format 2.
	FirstOffsets int
	NextOffset   int64

	// How many bytes of the frame are left at its error code, at the length of its records, and at those.
	errorLeft, lengthLeft, recordsLeft int
}

// firstBatch reads the start of the records, and returns how many of their bytes are left.
func (c *Cursor) firstBatch(p *Fetched) (rest int) {
	const offsetAndLength, epoch, crcAndAttributes, upToLastOffsetDelta = 8 + 4, 4, 4 + 2, 27
	if p.FirstBatch, p.FirstOffsets, p.NextOffset = 0, 0, 0; p.Bytes < offsetAndLength {
		return p.Bytes
	}
	base := c.int(8)
	if p.FirstBatch = offsetAndLength + max(int(c.int(4)), 0); p.Bytes < upToLastOffsetDelta {
		return p.Bytes - offsetAndLength
	}
	c.pass(epoch)
	magic := c.byte()
	c.pass(crcAndAttributes)
	if lastDelta := c.int(4); magic == 2 {
		p.FirstOffsets, p.NextOffset = int(lastDelta)+1, base+lastDelta+1
	}
	return p.Bytes - upToLastOffsetDelta
}

// WalkFetchResponse passes a response up to its final tagged fields. Visit gets each partition before its records are
// passed, valid only during the call.
func WalkFetchResponse(c *Cursor, version int16, visit func(*Fetched)) {
	c.responseHeader(version >= firstFlexibleFetch)
	c.passIf(version >= 1, 4)   // throttle
	c.passIf(version >= 7, 2+4) // error and session id
	var p Fetched
	for topics := c.length(4); topics > 0 && c.Ok(); topics-- {
		c.topic(&p.Topic, version >= firstFetchByID)
		for partitions := c.length(4); partitions > 0 && c.Ok(); partitions-- {
			p.errorLeft = c.left - 4
			p.Partition, p.Error, p.HighWatermark = int32(c.int(4)), int16(c.int(2)), c.int(8)
			if version >= 4 {
				c.pass(8)                 // last stable offset
				c.passIf(version >= 5, 8) // log start offset
				for aborted := c.length(4); aborted > 0 && c.Ok(); aborted-- {
					c.pass(8 + 8)
					c.tags()
				}
			}
			c.passIf(version >= 11, 4) // preferred replica
			p.lengthLeft = c.left
			p.Bytes = c.length(4)
			p.recordsLeft = c.left
			rest := c.firstBatch(&p)
			if c.Ok() {
				visit(&p)
			}
			c.pass(rest)
			c.tags()
		}
		c.tags()
	}
}

// groupAPIs holds the first flexible version of each API that GroupOf reads, and the newest that kmsg knows.
var groupAPIs = map[kmsg.Key]struct{ flexible, newest int16 }{
	kmsg.OffsetCommit:    {8, kmsg.OffsetCommit.Request().MaxVersion()},
	kmsg.TxnOffsetCommit: {3, kmsg.TxnOffsetCommit.Request().MaxVersion()},
	kmsg.JoinGroup:       {6, kmsg.JoinGroup.Request().MaxVersion()},
	kmsg.SyncGroup:       {4, kmsg.SyncGroup.Request().MaxVersion()},
}

// GroupOf returns the group id in an OffsetCommit, TxnOffsetCommit, JoinGroup or SyncGroup request. It points into the
// frame, and is empty for any other request, a malformed one, or a version that is too new to read.
func GroupOf(frame []byte, h RequestHeader) []byte {
	api, known := groupAPIs[h.Key]
	if !known || h.Version > api.newest {
		return nil
	}
	c := requestBody(frame, h, h.Version >= api.flexible)
	if h.Key == kmsg.TxnOffsetCommit {
		c.pass(c.length(2)) // transactional id
	}
	length := c.length(2)
	if !c.Ok() || length > c.left {
		return nil
	}
	return c.held[:length]
}

// WalkCommitResponse gives visit the error of each partition in an OffsetCommit or TxnOffsetCommit response.
func WalkCommitResponse(c *Cursor, key kmsg.Key, version int16, visit func(topic *TopicRef, code int16)) {
	c.responseHeader(version >= groupAPIs[key].flexible)
	c.passIf(key == kmsg.TxnOffsetCommit || version >= 3, 4) // throttle
	byID := key == kmsg.OffsetCommit && version >= 10 || key == kmsg.TxnOffsetCommit && version >= 6
	var topic TopicRef
	for topics := c.length(4); topics > 0 && c.Ok(); topics-- {
		c.topic(&topic, byID)
		for partitions := c.length(4); partitions > 0 && c.Ok(); partitions-- {
			c.pass(4)
			code := int16(c.int(2))
			if c.tags(); c.Ok() {
				visit(&topic, code)
			}
		}
		c.tags()
	}
}

// SyncGroupError returns the error code in a SyncGroup response.
func SyncGroupError(c *Cursor, version int16) int16 {
	c.responseHeader(version >= groupAPIs[kmsg.SyncGroup].flexible)
	c.passIf(version >= 1, 4) // throttle
	return int16(c.int(2))
}
