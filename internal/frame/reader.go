// Package frame reads Kafka's length-prefixed frames from a stream into pooled buffers.
package frame

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/batchfit/batchfit/internal/buffer"
)

const (
	// lookahead is small because every idle connection holds it twice. The rest of a larger frame is read
	// straight into the frame's own buffer.
	lookahead = 4 << 10

	// firstTrust is how much room a stranger's length prefix gets on its word alone.
	firstTrust = 32 << 10

	// AnyLength is the largest length that a frame can announce.
	AnyLength = math.MaxInt32 - 4
)

// ErrMalformed marks bytes that are not a Kafka frame, as opposed to a failed read.
var ErrMalformed = errors.New("malformed frame")

// ErrTooLong marks, beside ErrMalformed, a frame that is longer than the Reader allows.
var ErrTooLong = errors.New("over the limit")

// Reader reads frames. It is not safe for concurrent use.
type Reader struct {
	src       *bufio.Reader
	maxLength int
	// trusted is the size of the largest frame so far. Beyond it, a buffer grows with the bytes that really arrive.
	trusted int
}

// NewReader returns a Reader that refuses frames longer than maxLength.
func NewReader(src io.Reader, maxLength int) *Reader {
	return &Reader{src: bufio.NewReaderSize(src, lookahead), maxLength: maxLength, trusted: firstTrust}
}

// PeekCorrelationID waits for the next response and returns its correlation id without consuming it.
func (r *Reader) PeekCorrelationID() (int32, error) {
	if _, err := r.peekLength(); err != nil {
		return 0, err
	}
	head, err := r.src.Peek(8)
	if err != nil {
		return 0, cutOff(err, len(head))
	}
	return int32(binary.BigEndian.Uint32(head[4:])), nil
}

// Buffered reports whether bytes of the next frame have been read already.
func (r *Reader) Buffered() bool { return r.src.Buffered() > 0 }

// Read returns the next frame, its length prefix included. It returns io.EOF only between frames. Before it uses
// more memory it calls reserve, unless that is nil.
func (r *Reader) Read(reserve func(bytes int) error) (*buffer.Buffer, error) {
	length, err := r.peekLength()
	if err != nil {
		return nil, err
	}
	total := 4 + length
	var b *buffer.Buffer
	for got, held := 0, 0; got < total; got = len(b.B) {
		size := min(total, max(r.trusted, 4*got))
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
		n, err := io.ReadFull(r.src, b.B[got:min(total, held)])
		if b.B = b.B[:got+n]; err != nil {
			b.Release()
			return nil, cutOff(err, got+n)
		}
	}
	r.trusted = max(r.trusted, total)
	return b, nil
}

func (r *Reader) peekLength() (int, error) {
	prefix, err := r.src.Peek(4)
	if err != nil {
		return 0, cutOff(err, len(prefix))
	}
	length := int(int32(binary.BigEndian.Uint32(prefix)))
	switch other := otherProtocol(prefix); {
	case other != "":
		return 0, fmt.Errorf("%w: the peer speaks %s, and plain Kafka was expected", ErrMalformed, other)
	case length < 4:
		return 0, fmt.Errorf("%w: its length is %d, too short for a header", ErrMalformed, length)
	case length > r.maxLength:
		return 0, fmt.Errorf("%w: its length is %d, %w of %d bytes", ErrMalformed, length, ErrTooLong, r.maxLength)
	}
	return length, nil
}

// otherProtocol names what an absurd length prefix really is. Each of these would be over 300 MB.
func otherProtocol(prefix []byte) string {
	const tlsAlert, tlsHandshake = 0x15, 0x16
	if (prefix[0] == tlsAlert || prefix[0] == tlsHandshake) && prefix[1] == 3 && prefix[2] <= 4 {
		return "TLS"
	}
	switch string(prefix) {
	case "GET ", "POST", "PUT ", "HEAD", "OPTI", "PRI ", "HTTP":
		return "HTTP"
	}
	return ""
}

func cutOff(err error, got int) error {
	if got > 0 && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)) {
		return fmt.Errorf("a frame was cut off after %d bytes: %w", got, io.ErrUnexpectedEOF)
	}
	return err
}
