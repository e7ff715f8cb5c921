package main

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"math"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// Where the fields of a record batch's header lie.
const (
	crcAt            = 17
	attributesAt     = 21 // the CRC covers all from here on
	firstTimestampAt = 27
	maxTimestampAt   = 35
	producerIDAt     = 43
	baseSequenceAt   = 53
	recordCountAt    = 57
	recordsAt        = 61
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// request is a frame that is sent again and again, with new batch headers each time.
type request struct {
	frame []byte
	// headers are those of its batches, within frame. The batches are all alike, and only a Produce request has any.
	headers [][]byte
	// recordsCRC and recordsShift give a batch's CRC from that of its header alone, so that the load does not take the
	// proxy's CPU to read megabytes that have not changed.
	recordsCRC, recordsShift uint32
}

func newRequest(req kmsg.Request) *request {
	return &request{frame: kmsg.NewRequestFormatter(kmsg.FormatterClientID("bench")).AppendRequest(nil, req, 1)}
}

// newProduceRequest gives the same records to each of a topic's partitions.
func newProduceRequest(topic string, partitions int, batch k.Batch) *request {
	batch.Producer = new(k.Producer)
	req := k.Produce(topic, slices.Repeat([]k.Batch{batch}, partitions)...)
	req.Version = produceVersion
	r, encoded := newRequest(req), req.Topics[0].Partitions[0].Records
	for rest := r.frame; len(r.headers) < partitions; {
		before, after, _ := bytes.Cut(rest, encoded)
		r.headers, rest = append(r.headers, rest[len(before):][:recordsAt]), after
	}
	const one = 1 << 31 // the polynomial 1, in the CRC's reflected bit order
	r.recordsCRC = crc32.Checksum(encoded[recordsAt:], castagnoli)
	r.recordsShift = ^crc32.Update(^uint32(one), castagnoli, make([]byte, len(encoded)-recordsAt))
	return r
}

// stamp gives the batches a producer id, a base sequence and a time, and returns the sequence number that follows.
func (r *request) stamp(producerID int64, sequence uint32, now time.Time) uint32 {
	be, h := binary.BigEndian, r.headers[0]
	span := be.Uint64(h[maxTimestampAt:]) - be.Uint64(h[firstTimestampAt:])
	be.PutUint64(h[firstTimestampAt:], uint64(now.UnixMilli())-span)
	be.PutUint64(h[maxTimestampAt:], uint64(now.UnixMilli()))
	be.PutUint64(h[producerIDAt:], uint64(producerID))
	be.PutUint32(h[baseSequenceAt:], sequence)
	be.PutUint32(h[crcAt:], multiplyCRC(crc32.Checksum(h[attributesAt:], castagnoli), r.recordsShift)^r.recordsCRC)
	for _, other := range r.headers[1:] {
		copy(other, h)
	}
	return (sequence + be.Uint32(h[recordCountAt:])) & math.MaxInt32
}

// multiplyCRC multiplies two polynomials modulo that of CRC-32C.
func multiplyCRC(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.Castagnoli&-(b&1)
	}
	return product
}

// producer sends requests in turn as an idempotent producer does: each partition's sequence numbers continue, from one
// connection to the next too, and its records are of the present.
type producer struct {
	id        int64
	requests  []*request
	sequences []uint32 // the next one for each request's partitions
	sent      int
}

// newProducer takes its id from the clock, so that no journal knows it from an earlier work.
func newProducer(requests []*request) *producer {
	return &producer{id: time.Now().UnixNano(), requests: requests, sequences: make([]uint32, len(requests))}
}

// next returns a frame that is valid until the next call on any producer with these requests.
func (p *producer) next(now time.Time) []byte {
	i := p.sent % len(p.requests)
	p.sent++
	if p.produces() {
		p.sequences[i] = p.requests[i].stamp(p.id, p.sequences[i], now)
	}
	return p.requests[i].frame
}

func (p *producer) produces() bool { return len(p.requests[0].headers) > 0 }
