package capture

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/reassembly"

	"github.com/batchfit/batchfit/internal/buffer"
)

const (
	maxFrameBytes = 128 << 20
	// maxBuffered bounds the unfinished frames and requests of all connections. Beyond it, frames are skipped and
	// responses not waited for.
	maxBuffered = 320 << 20
	// headBytes is how much is kept of a frame whose contents are not needed.
	headBytes = 1 << 10
)

// stream is one TCP connection. Which side is the client shows when one of them sends a Kafka request.
type stream struct {
	*reader
	sides [2]side
	// client is nil until then.
	client *side
	talk   conversation
	// snapped is true once a packet was cut short; tls once the connection is known to be unreadable.
	snapped, tls bool
	openedAt     time.Time
	// closed is true once either side has ended the connection.
	closed bool
}

// side is one direction of a stream.
type side struct {
	host string
	// inStep is true while the boundaries of frames are known. Otherwise unplaced holds the bytes in which one is sought.
	inStep   bool
	unplaced []byte
	skipped  int

	// frame holds the first keep of the current frame's length bytes, of which got have passed.
	frame             *buffer.Buffer
	length, keep, got int
	damaged           bool
}

// New is called by the assembler for each connection.
func (r *reader) New(network, _ gopacket.Flow, _ *layers.TCP, _ reassembly.AssemblerContext) reassembly.Stream {
	r.open++
	s := &stream{reader: r, openedAt: r.now, sides: [2]side{{host: network.Src().String()}, {host: network.Dst().String()}}}
	s.talk.consumer.Consumers, s.talk.consumer.Topics = &r.engine.Consumers, r.topics
	return s
}

func (s *stream) side(direction reassembly.TCPFlowDirection) *side {
	if direction == reassembly.TCPDirClientToServer {
		return &s.sides[0]
	}
	return &s.sides[1]
}

// Accept takes every segment, and starts a stream at any, since a capture can begin in its middle.
func (s *stream) Accept(tcp *layers.TCP, info gopacket.CaptureInfo, direction reassembly.TCPFlowDirection, _ reassembly.Sequence, start *bool, _ reassembly.AssemblerContext) bool {
	*start = true
	s.snapped = s.snapped || info.CaptureLength < info.Length
	if (tcp.FIN || tcp.RST) && !s.closed {
		if s.closed = true; s.client != nil && s.client != s.side(direction) {
			s.brokerClosed()
		} else if s.client != nil {
			s.clientClosed(s.side(direction.Reverse()))
		}
	}
	return true
}

// ReassembledSG takes the next bytes of one side.
func (s *stream) ReassembledSG(sg reassembly.ScatterGather, _ reassembly.AssemblerContext) {
	direction, _, _, missing := sg.Info()
	length, _ := sg.Lengths()
	from := s.side(direction)
	if missing > 0 {
		s.skip(from, missing)
	}
	if length > 0 && !s.tls {
		s.take(from, sg.Fetch(length))
	}
}

// ReassemblyComplete ends the stream.
func (s *stream) ReassemblyComplete(reassembly.AssemblerContext) (remove bool) {
	s.open--
	if s.client != nil {
		s.skippedBytes += s.client.skipped
		s.end()
	}
	for _, response := range s.talk.early {
		s.buffered -= len(response)
	}
	for i := range s.sides {
		s.drop(&s.sides[i])
	}
	return true
}

// skip steps over bytes that the capture lacks. Within a frame, the next boundary stays known.
func (s *stream) skip(from *side, missing int) {
	if s.client != nil {
		s.gaps, s.missingBytes = s.gaps+1, s.missingBytes+missing
	}
	if rest := from.length - from.got; from.length > 0 {
		from.damaged = true
		var zeros [4096]byte
		for n := min(missing, rest); n > 0; n -= len(zeros) {
			s.take(from, zeros[:min(n, len(zeros))])
		}
		if missing <= rest {
			return
		}
	}
	s.drop(from)
}

func (s *stream) drop(from *side) {
	s.release(from)
	s.setUnplaced(from, nil)
	from.inStep = false
}

func (s *stream) setUnplaced(from *side, data []byte) {
	if s.buffered -= len(from.unplaced); s.buffered > maxBuffered {
		from.skipped, data = from.skipped+len(data), nil
	}
	from.unplaced, s.buffered = slices.Clone(data), s.buffered+len(data)
}

func (s *stream) release(from *side) {
	if from.frame != nil {
		s.buffered -= cap(from.frame.B)
		from.frame.Release()
	}
	from.frame, from.length, from.keep, from.got, from.damaged = nil, 0, 0, 0, false
}

func (s *stream) take(from *side, data []byte) {
	for len(data) > 0 {
		if !from.inStep {
			data = s.seek(from, data)
			continue
		}
		// The length and the next four bytes tell whether the frame is needed.
		end := from.length
		if end == 0 {
			end, from.keep = from.got/4*4+4, 8
		}
		step := data[:min(len(data), end-from.got)]
		s.store(from, step)
		if data = data[len(step):]; from.length == 0 && from.got >= 4 {
			s.measure(from)
		}
		if from.length > 0 && from.got == from.length {
			s.frameEnded(from)
			s.release(from)
		}
	}
}

func (s *stream) store(from *side, step []byte) {
	if from.frame == nil {
		from.frame = buffer.Get(headBytes)
		s.buffered += cap(from.frame.B)
	}
	kept := step[:max(min(len(step), from.keep-from.got), 0)]
	if before := cap(from.frame.B); before-len(from.frame.B) < len(kept) {
		more := min(from.keep-from.got, max(len(kept), 8*from.got))
		if s.buffered+buffer.Capacity(len(from.frame.B)+more) > maxBuffered {
			from.keep, kept = before, kept[:before-len(from.frame.B)]
		} else {
			from.frame.Grow(more)
			s.buffered += cap(from.frame.B) - before
		}
	}
	from.frame.B = append(from.frame.B, kept...)
	from.got += len(step)
}

// measure reads the start of a frame, once enough of it is there.
func (s *stream) measure(from *side) {
	length := 4 + int(binary.BigEndian.Uint32(from.frame.B))
	switch {
	case length == 4 && from != s.client && s.talk.bareResponses > 0: // how PLAIN and OAUTHBEARER accept a bare token
		from.length = length
	case length < 8 || length > maxFrameBytes: // also another bare SASL token, after which the next request is sought
		s.drop(from)
	case from.got >= 8:
		from.length, from.keep = length, s.talk.needs(from == s.client, from.frame.B, length)
	}
}
