// Package frame reads Kafka's length-prefixed frames from a stream into pooled buffers.
package frame

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/socket"
)

const (
	// One read takes in several small frames. Its size adapts to the traffic, because whatever it takes in of a large
	// frame has to be copied; the rest of that frame is read straight into its own buffer.
	minLookahead, maxLookahead = 4 << 10, 256 << 10

	// FirstAllocation is the most that is allocated before a frame's bytes arrive.
	FirstAllocation = 16 << 10

	// AnyLength is the largest length that a frame can announce.
	AnyLength = math.MaxInt32 - 4
)

// ErrMalformed marks bytes that are not a Kafka frame, as opposed to a failed read.
var ErrMalformed = errors.New("malformed frame")

// Malformed marks an error as ErrMalformed. It returns nil for nil.
func Malformed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrMalformed, err)
}

// ErrTLS marks, beside ErrMalformed, the start of a TLS record.
var ErrTLS = errors.New("the peer speaks TLS")

// ErrProxyHeader marks, beside ErrMalformed, the start of a PROXY header.
var ErrProxyHeader = errors.New("the peer sends a PROXY header")

// ErrTooLong marks, beside ErrMalformed, a frame that is longer than the Reader allows.
var ErrTooLong = errors.New("over the limit")

// TooLongError ends the reading as ErrMalformed does, but does not say so: the frame may be sound.
type TooLongError struct{ Length, Limit int }

func (e TooLongError) Error() string {
	return fmt.Sprintf("a frame of %d bytes is %v of %d bytes", e.Length, ErrTooLong, e.Limit)
}

func (TooLongError) Unwrap() []error { return []error{ErrTooLong, ErrMalformed} }

// Reader reads frames. It is not safe for concurrent use.
type Reader struct {
	// OnRead, if set, is told of all bytes that arrive.
	OnRead func(bytes int)
	// Bare says that the next frame is a SASL token, which has no header and may be empty.
	Bare bool

	src       io.Reader
	maxLength int
	// trusted is the size of the largest frame so far. A larger one gets its buffer once its first bytes have arrived.
	trusted int

	// ahead holds, from at on, the bytes that are read but not consumed. An idle Reader holds none.
	ahead    *buffer.Buffer
	at, size int
}

// NewReader returns a Reader that rejects frames longer than maxLength.
func NewReader(src io.Reader, maxLength int) *Reader {
	return &Reader{src: src, maxLength: maxLength, trusted: FirstAllocation, size: minLookahead}
}

// Unread gives a new Reader bytes that were taken from its source before.
func (r *Reader) Unread(start []byte) {
	if len(start) > 0 {
		r.ahead = buffer.Get(len(start))
		r.ahead.B = append(r.ahead.B, start...)
	}
}

// Wait waits until the next frame has begun.
func (r *Reader) Wait() error {
	_, err := r.peek(1)
	return err
}

// Peek waits for the next response, and returns its length, the prefix included, and its correlation id.
func (r *Reader) Peek() (length int, correlationID int32, err error) {
	if length, err = r.peekLength(); err != nil {
		return 0, 0, err
	}
	head, err := r.peek(8)
	if err != nil {
		return 0, 0, err
	}
	return 4 + length, int32(binary.BigEndian.Uint32(head[4:])), nil
}

// Buffered reports whether bytes of the next frame have been read already.
func (r *Reader) Buffered() bool { return len(r.buffered()) > 0 }

// HasFrame reports whether all of the next frame has been read already, so that Read will not wait for the peer.
func (r *Reader) HasFrame() bool {
	b := r.buffered()
	return len(b) >= 8 && int64(len(b)-4) >= int64(binary.BigEndian.Uint32(b))
}

func (r *Reader) buffered() []byte {
	if r.ahead == nil {
		return nil
	}
	return r.ahead.B[r.at:]
}

// Close frees what has been read ahead.
func (r *Reader) Close() { r.drop() }

func (r *Reader) drop() {
	r.ahead.Release()
	r.ahead, r.at = nil, 0
}

func (r *Reader) peek(n int) ([]byte, error) {
	for len(r.buffered()) < n {
		got := len(r.buffered())
		if err := r.fill(false); err != nil {
			return nil, cutOff(err, got)
		}
	}
	return r.buffered(), nil
}

// fill reads more; in mid-frame it may hold a large buffer while it waits.
// What is buffered must be less than a frame's length and correlation id.
func (r *Reader) fill(midFrame bool) (err error) {
	var space [8]byte
	rest := space[:copy(space[:], r.buffered())]
	r.drop()
	if conn, ok := r.src.(*socket.Conn); ok && !midFrame {
		r.ahead, err = conn.Fill(r.size)
	} else {
		r.ahead, err = socket.Fill(r.src, r.size)
	}
	if err != nil {
		return err
	}
	if r.OnRead != nil {
		r.OnRead(len(r.ahead.B))
	}
	if got := len(r.ahead.B); got == r.size {
		r.size = min(4*r.size, maxLookahead)
	} else if got < r.size/32 {
		r.size = max(r.size/2, minLookahead)
	}
	if len(rest) > 0 {
		r.ahead.Grow(len(rest))
		r.ahead.B = slices.Insert(r.ahead.B, 0, rest...)
	}
	return nil
}

func (r *Reader) readFull(p []byte) (got int, err error) {
	got = copy(p, r.buffered())
	if r.at += got; len(r.buffered()) == 0 {
		r.drop()
	}
	for got < len(p) && err == nil {
		var n int
		n, err = r.src.Read(p[got:])
		if got += n; r.OnRead != nil {
			r.OnRead(n)
		}
	}
	if got == len(p) {
		return got, nil
	}
	return got, err
}

// Read returns the next frame, its length prefix included. It returns io.EOF only between frames. Before it uses
// more memory it calls reserve, unless that is nil: for at most FirstAllocation, and then for all the rest. So a frame
// that has begun never waits for memory that other begun frames hold.
func (r *Reader) Read(reserve func(bytes int) error) (*buffer.Buffer, error) {
	length, err := r.peekLength()
	if err != nil {
		return nil, err
	}
	total := 4 + length
	var b *buffer.Buffer
	for got, held := 0, 0; got < total; got = len(b.B) {
		size := total
		if got == 0 && total > r.trusted {
			size = FirstAllocation
		}
		if reserve != nil {
			err = reserve(buffer.Capacity(size) - held)
		}
		if held = buffer.Capacity(size); err != nil {
			b.Release()
			return nil, err
		}
		if b == nil {
			b = buffer.Get(size)
		}
		b.Grow(size - got)
		n, err := r.readFull(b.B[got:min(total, held)])
		if b.B = b.B[:got+n]; err != nil {
			b.Release()
			return nil, cutOff(err, got+n)
		}
	}
	if r.trusted = max(r.trusted, total); total > maxLookahead/4 {
		r.size = minLookahead
	}
	return b, nil
}

func (r *Reader) peekLength() (int, error) {
	prefix, err := r.peek(4)
	if err != nil {
		return 0, err
	}
	length := int(int32(binary.BigEndian.Uint32(prefix)))
	switch {
	case IsTLS(prefix):
		return 0, Malformed(ErrTLS)
	case IsProxyHeader(prefix):
		return 0, Malformed(ErrProxyHeader)
	case isHTTP(prefix):
		return 0, fmt.Errorf("%w: the peer speaks HTTP, and the Kafka protocol was expected", ErrMalformed)
	case length < 0, length < 4 && !r.Bare:
		return 0, fmt.Errorf("%w: its length is %d, too short for a header", ErrMalformed, length)
	case length > r.maxLength:
		return 0, TooLongError{length, r.maxLength}
	}
	return length, nil
}

// These tell from four bytes what an absurd length prefix really is. Each would be over 200 MB.

// IsTLS reports whether a stream starts with a TLS record.
func IsTLS(prefix []byte) bool {
	const tlsAlert, tlsHandshake = 0x15, 0x16
	return (prefix[0] == tlsAlert || prefix[0] == tlsHandshake) && prefix[1] == 3 && prefix[2] <= 4
}

// IsProxyHeader reports whether a stream starts with a PROXY header, v1 or v2.
func IsProxyHeader(prefix []byte) bool {
	return string(prefix[:4]) == "PROX" || string(prefix[:4]) == "\r\n\r\n"
}

func isHTTP(prefix []byte) bool {
	switch string(prefix[:4]) {
	case "GET ", "POST", "PUT ", "HEAD", "OPTI", "PRI ", "HTTP":
		return true
	}
	return false
}

func cutOff(err error, got int) error {
	if got > 0 && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)) {
		return fmt.Errorf("a frame was cut off after %d bytes: %w", got, io.ErrUnexpectedEOF)
	}
	return err
}
