package protocol

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// MaxProduceEntries bounds the topics, partitions and tagged fields of one Produce request, taken together.
// Each costs far more in memory than the few bytes that announce it.
const MaxProduceEntries = 100_000

const firstWithTransactions = 3

// ProduceHasTopicIDs reports whether a Produce version names its topics by id, not by name (KIP-516).
func ProduceHasTopicIDs(version int16) bool { return version >= 13 }

// DecodeProduce decodes the Produce request in frame, whose header is h. The strings and records of req point
// into the frame. It returns the header's bytes, for AppendRequest. Before anything is allocated, admit is told
// the number of entries, and may reject them.
func DecodeProduce(frame []byte, h RequestHeader, req *kmsg.ProduceRequest, admit func(entries int) error) (header []byte, err error) {
	body, _, err := admitProduce(frame, h, req, admit)
	if err != nil {
		return nil, err
	}
	if req.UnsafeReadFrom(body) != nil {
		return nil, produceCutOff(frame, h)
	}
	return frame[4 : len(frame)-len(body)], nil
}

// admitProduce counts a request's entries for admit. It returns the body, and whether that has tagged fields.
func admitProduce(frame []byte, h RequestHeader, req *kmsg.ProduceRequest, admit func(entries int) error) (body []byte, tagged bool, err error) {
	req.Version = h.Version
	body = skipTags(frame[h.end:], req.IsFlexible())
	counter := entryCounter{Reader: kbin.Reader{Src: body}, flexible: req.IsFlexible()}
	counter.produce(h.Version)
	switch {
	case counter.entries > MaxProduceEntries:
		return nil, false, fmt.Errorf("a Produce request counts more than %d topics, partitions and tagged fields", MaxProduceEntries)
	case !counter.Ok():
		return nil, false, produceCutOff(frame, h)
	}
	return body, counter.tagged, admit(counter.entries)
}

func produceCutOff(frame []byte, h RequestHeader) error {
	return fmt.Errorf("a Produce v%d request of %d bytes ends before its contents do", h.Version, len(frame))
}

// SetAcks overwrites the acks in the frame of req, for which DecodeProduce returned header.
func SetAcks(frame, header []byte, req *kmsg.ProduceRequest, acks int16) {
	body := entryCounter{Reader: kbin.Reader{Src: frame[4+len(header):]}, flexible: req.IsFlexible()}
	body.skipTransactionalID(req.Version)
	binary.BigEndian.PutUint16(body.Src, uint16(acks))
}

// entryCounter steps over a request without allocating, as kmsg allocates whatever the counts claim.
type entryCounter struct {
	kbin.Reader
	flexible bool
	entries  int
	tagged   bool
}

func (c *entryCounter) skipTransactionalID(version int16) {
	if version >= firstWithTransactions {
		c.skipString()
	}
}

func (c *entryCounter) produce(version int16) {
	c.skipTransactionalID(version)
	c.Span(2 + 4) // acks and timeout
	for topics := c.count(); topics > 0 && c.Ok(); topics-- {
		if ProduceHasTopicIDs(version) {
			c.Span(16)
		} else {
			c.skipString()
		}
		for partitions := c.count(); partitions > 0 && c.Ok(); partitions-- {
			c.Int32()
			c.Span(c.length())
			c.skipTags()
		}
		c.skipTags()
	}
	c.skipTags()
}

func (c *entryCounter) length() int {
	if c.flexible {
		return max(int(c.Uvarint())-1, 0)
	}
	return max(int(c.Int32()), 0)
}

func (c *entryCounter) count() int { return c.add(c.length()) }

// add counts n entries and returns how many to step over: none once there are too many.
func (c *entryCounter) add(n int) int {
	if c.entries += min(n, MaxProduceEntries+1); c.entries > MaxProduceEntries {
		c.Span(-1) // ends the walk
		return 0
	}
	return n
}

func (c *entryCounter) skipString() {
	if c.flexible {
		c.Span(c.length())
	} else {
		c.Span(max(int(c.Int16()), 0))
	}
}

func (c *entryCounter) skipTags() {
	if !c.flexible {
		return
	}
	for tags := c.add(int(c.Uvarint())); tags > 0 && c.Ok(); tags-- {
		c.tagged = true
		c.Uvarint()
		c.Span(int(c.Uvarint()))
	}
}

// placeholder stands for a batch while kmsg encodes the request around it. It is random, so no client can send it.
var placeholder = []byte(rand.Text())

// ProduceFrame encodes a request as slices to be written in order. Its batches are among them, uncopied.
func ProduceFrame(header []byte, req *kmsg.ProduceRequest) (slices [][]byte, length int) {
	hollow := *req
	hollow.Topics = make([]kmsg.ProduceRequestTopic, len(req.Topics))
	var batches [][]byte
	for i, t := range req.Topics {
		hollow.Topics[i] = t
		hollow.Topics[i].Partitions = nil
		for _, p := range t.Partitions {
			batches, p.Records = append(batches, p.Records), placeholder
			hollow.Topics[i].Partitions = append(hollow.Topics[i].Partitions, p)
		}
	}
	encode := kbin.AppendBytes
	if req.IsFlexible() {
		encode = kbin.AppendCompactBytes
	}
	for i, between := range bytes.Split(AppendRequest(nil, header, &hollow), encode(nil, placeholder)) {
		switch {
		case i == len(batches):
			slices = append(slices, between)
		case req.IsFlexible():
			slices = append(slices, kbin.AppendUvarint(between, uint32(len(batches[i])+1)), batches[i])
		default:
			slices = append(slices, kbin.AppendInt32(between, int32(len(batches[i]))), batches[i])
		}
	}
	for _, slice := range slices {
		length += len(slice)
	}
	binary.BigEndian.PutUint32(slices[0], uint32(length-4))
	return slices, length
}
