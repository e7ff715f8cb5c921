package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"net"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"
)

// Produce is walked in place, at one version. Decoding it would copy every batch, on cores that the proxy needs.

const (
	produceVersion = 9
	largeBuffer    = 256 << 10
)

// peer is one end of a connection.
type peer struct {
	net.Conn
	in *bufio.Reader
}

func newPeer(conn net.Conn, bufferBytes int) peer {
	return peer{conn, bufio.NewReaderSize(conn, bufferBytes)}
}

// next returns the next frame's length and its first bytes, without consuming it.
func (p peer) next(most int) (length int, head []byte, err error) {
	if head, err = p.in.Peek(4); err != nil {
		return 0, nil, err
	}
	length = 4 + int(binary.BigEndian.Uint32(head))
	head, err = p.in.Peek(min(length, most))
	return length, head, err
}

// frameWalk reads a frame that may be larger than the buffer. After an error it gives zeros.
type frameWalk struct {
	in   *bufio.Reader
	left int
	err  error
}

// look returns enough of what comes next for any run of fields between two batches.
func (w *frameWalk) look() (r kbin.Reader) {
	if w.err == nil {
		r.Src, w.err = w.in.Peek(min(w.left, 512))
	}
	return r
}

// read consumes the fields that a function reads.
func (w *frameWalk) read(fields func(kbin.Reader) kbin.Reader) {
	r := w.look()
	w.skip(len(r.Src) - len(fields(r).Src))
}

func (w *frameWalk) skip(n int) {
	if w.err == nil {
		_, w.err = w.in.Discard(n)
		w.left -= n
	}
}

// respondToProduce consumes a Produce request without tagged fields, and appends a response in which every batch is stored.
func respondToProduce(response []byte, in *bufio.Reader, length int, logs *logs) ([]byte, error) {
	const noTags, null = 0, 0
	w := frameWalk{in: in, left: length}
	var topics, partitions uint32
	w.read(func(r kbin.Reader) kbin.Reader {
		r.Span(4 + 2 + 2)
		response = append(kbin.AppendInt32(append(response, 0, 0, 0, 0), r.Int32()), noTags)
		r.Span(max(int(r.Int16()), 0) + 1) // the client id and the tags
		r.CompactNullableBytes()           // the transactional id
		r.Span(2 + 4)                      // acks and timeout_ms
		topics = r.Uvarint()
		return r
	})
	for response = kbin.AppendUvarint(response, topics); topics > 1 && w.err == nil; topics-- {
		var topic *topicLog
		w.read(func(r kbin.Reader) kbin.Reader {
			name := r.CompactBytes()
			topic, partitions = logs.topic(name), r.Uvarint()
			response = kbin.AppendUvarint(kbin.AppendCompactBytes(response, name), partitions)
			return r
		})
		for ; partitions > 1 && w.err == nil; partitions-- {
			rest := 0
			w.read(func(r kbin.Reader) kbin.Reader {
				partition := r.Int32()
				rest = int(r.Uvarint()) - 1 - recordsAt
				r.Span(recordCountAt)
				response = kbin.AppendInt16(kbin.AppendInt32(response, partition), 0)
				response = kbin.AppendInt64(response, topic.append(partition, r.Int32()))
				return r
			})
			const noAppendTime, logStart, noRecordErrors = -1, 0, 1
			response = append(kbin.AppendInt64(kbin.AppendInt64(response, noAppendTime), logStart), noRecordErrors, null, noTags)
			w.skip(rest + 1)
		}
		response = append(response, noTags)
		w.skip(1)
	}
	response = append(kbin.AppendInt32(response, 0), noTags)
	w.skip(w.left)
	binary.BigEndian.PutUint32(response, uint32(len(response)-4))
	return response, w.err
}

// produceError returns the first error in the frame of a Produce response.
func produceError(frame []byte) error {
	r := kbin.Reader{Src: frame[4+4+1:]}
	for range r.CompactArrayLen() {
		r.CompactBytes()
		for range r.CompactArrayLen() {
			r.Int32()
			if code := r.Int16(); code != 0 {
				return fmt.Errorf("a Produce request failed: %w", kerr.ErrorForCode(code))
			}
			r.Span(3*8 + 3)
		}
		r.Span(1)
	}
	return r.Complete()
}
