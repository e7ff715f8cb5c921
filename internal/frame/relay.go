package frame

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/batchfit/batchfit/internal/socket"
)

// spliceFrom is the length from which passing bytes in the kernel saves more than its extra calls cost.
const spliceFrom = 32 << 10

// Relay passes one frame on as it arrives, so that a large one costs no memory. Its first error ends it, and is
// returned by Close.
type Relay struct {
	r   *Reader
	dst *socket.Conn
	// left counts the frame's bytes that have not been consumed. Those from unsent on have, but are not written.
	left, unsent int
	// early holds what ReplaceHead has read and written beyond the head. It is consumed first.
	early []byte
	err   error
}

// Relay starts to pass the frame that Peek has found.
func (r *Reader) Relay(dst *socket.Conn, length int) Relay {
	return Relay{r: r, dst: dst, left: length, unsent: r.at}
}

// Ok reports whether there has been no error.
func (s *Relay) Ok() bool { return s.err == nil }

// Left returns how many bytes of the frame are still to come.
func (s *Relay) Left() int { return s.left }

// Pass passes n bytes.
func (s *Relay) Pass(n int) {
	if !s.claim(n) {
		return
	}
	src, _ := s.r.src.(*socket.Conn)
	step := min(n, len(s.early))
	s.early, n = s.early[step:], n-step
	for s.err == nil {
		step = min(n, len(s.r.buffered()))
		if s.r.at, n = s.r.at+step, n-step; n == 0 {
			return
		}
		if n >= spliceFrom && src != nil && s.dst.CanSplice(src) {
			s.flush()
			if s.r.drop(); s.err == nil {
				s.r.size, s.unsent, s.err = minLookahead, 0, s.dst.Splice(src, n)
			}
			return
		}
		s.refill()
	}
}

// Byte passes a byte and returns it, or 0 after an error.
func (s *Relay) Byte() (b byte) {
	if !s.claim(1) {
		return 0
	}
	if len(s.early) > 0 {
		b, s.early = s.early[0], s.early[1:]
		return b
	}
	if len(s.r.buffered()) == 0 {
		if s.refill(); s.err != nil {
			return 0
		}
	}
	s.r.at++
	return s.r.ahead.B[s.r.at-1]
}

// Uvarint passes an unsigned varint and returns its value.
func (s *Relay) Uvarint() (value uint32) {
	for i := 0; i < binary.MaxVarintLen32 && s.err == nil; i++ {
		b := s.Byte()
		if value |= uint32(b&0x7f) << (7 * i); b < 0x80 {
			return value
		}
	}
	s.claim(-1)
	return 0
}

// ReplaceHead passes something else in place of the frame's head, and must be called first. Measure returns the head's
// length, or false if it has not been shown enough of the frame.
func (s *Relay) ReplaceHead(measure func(start []byte) (length int, ok bool), replace func(head []byte) ([]byte, error)) {
	const firstTry, maxHead = 1 << 10, 1 << 20
	var start []byte
	length, ok := 0, false
	for !ok {
		more := min(s.left, max(len(start), firstTry))
		if more == 0 || len(start) >= maxHead {
			more = -1
		}
		if !s.claim(more) {
			return
		}
		start = append(start, make([]byte, more)...)
		_, s.err = s.r.readFull(start[len(start)-more:])
		if s.unsent = s.r.at; s.err != nil {
			return
		}
		length, ok = measure(start)
	}
	head, err := replace(start[:length])
	if s.err = Malformed(err); err == nil {
		s.early, s.left = start[length:], s.left+len(start)-length
		s.err = s.dst.WriteAll(head, s.early)
	}
}

// Edit shows the rest of the frame to edit, which may overwrite it or find it malformed, and passes it. It cannot follow
// ReplaceHead.
func (s *Relay) Edit(edit func(rest []byte) error) {
	if s.err != nil {
		return
	}
	if rest := s.r.buffered(); len(rest) >= s.left {
		if s.err = Malformed(edit(rest[:s.left])); s.err == nil {
			s.Pass(s.left)
		}
		return
	}
	s.flush()
	rest := make([]byte, s.left)
	if s.left = 0; s.err == nil {
		_, s.err = s.r.readFull(rest)
		s.unsent = s.r.at
	}
	if s.err == nil {
		s.err = Malformed(edit(rest))
	}
	if s.err == nil {
		s.err = s.dst.WriteAll(rest)
	}
}

// Close passes the rest of the frame.
func (s *Relay) Close() error {
	s.Pass(s.left)
	if s.flush(); len(s.r.buffered()) == 0 {
		s.r.drop()
	}
	if errors.Is(s.err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return s.err
}

func (s *Relay) claim(n int) bool {
	if s.err == nil && (n < 0 || n > s.left) {
		s.err = fmt.Errorf("%w: it ends before its contents do", ErrMalformed)
	}
	if s.err == nil {
		s.left -= n
	}
	return s.err == nil
}

func (s *Relay) flush() {
	if s.err == nil && s.r.at > s.unsent {
		s.err, s.unsent = s.dst.WriteAll(s.r.ahead.B[s.unsent:s.r.at]), s.r.at
	}
}

func (s *Relay) refill() {
	if s.flush(); s.err == nil {
		s.err, s.unsent = s.r.fill(true), 0
	}
}
