package capture

import (
	"encoding/binary"
	"slices"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/protocol"
)

// This file finds the start of a frame in a stream whose port, direction and position are all unknown.

type verdict int

const (
	no verdict = iota
	yes
	tooShort
)

// maxOtherRequest bounds a request other than Produce, which is recognised only whole.
const maxOtherRequest = 16 << 10

// seek returns the bytes from the first frame that starts in data, and puts the side in step. Without one it
// returns nothing.
func (s *stream) seek(from *side, data []byte) []byte {
	if s.client != nil && from != s.client {
		// A response is hard to recognise, so it is sought only at the start of a segment.
		if len(data) >= 8 && s.talk.awaits(int32(binary.BigEndian.Uint32(data[4:]))) {
			from.inStep = true
			return data
		}
		return nil
	}
	const firstTLSType, lastTLSType = 20, 23
	if s.client == nil && len(data) >= 5 && data[0] >= firstTLSType && data[0] <= lastTLSType && data[1] == 3 && data[2] <= 4 && data[3] <= 0x48 {
		s.tls, s.tlsConnections = true, s.tlsConnections+1
		return nil
	}
	if len(from.unplaced) > 0 {
		data = append(from.unplaced, data...)
	}
	s.setUnplaced(from, nil)
	for at := range data {
		if rest := data[at:]; len(rest) >= 8 && (rest[4] != 0 || rest[6] != 0 || rest[0] > maxFrameBytes>>24) {
			continue // the high bytes of key, version and length
		}
		switch judge(data[at:], at == 0 && from.skipped == 0) {
		case yes:
			if from.inStep, from.skipped = true, from.skipped+at; s.client == nil {
				s.client, s.kafkaConnections = from, s.kafkaConnections+1
			}
			return data[at:]
		case tooShort:
			from.skipped += at
			s.setUnplaced(from, data[at:])
			return nil
		case no:
		}
	}
	from.skipped += len(data)
	return nil
}

// judge tells whether data starts with a request. Unless the position is a likely one, its client id must be
// ordinary text, as binary data is full of small numbers that look like a header.
func judge(data []byte, likely bool) verdict {
	const fixedHeader = 14
	if len(data) < fixedHeader {
		return tooShort
	}
	r := kbin.Reader{Src: data}
	length, key, version, correlationID, idLength := int(r.Int32()), kmsg.Key(r.Int16()), r.Int16(), r.Int32(), int(r.Int16())
	if length < fixedHeader-4+idLength || length > maxFrameBytes || correlationID < 0 || idLength < -1 || idLength > 512 ||
		key < 0 || key > kmsg.MaxKey || key != kmsg.Produce && (length > maxOtherRequest || !likely && idLength <= 0) {
		return no
	}
	req := key.Request()
	if req == nil || version < 0 || version > req.MaxVersion() {
		return no
	}
	if id := r.Span(max(idLength, 0)); !likely && slices.ContainsFunc(id, func(c byte) bool { return c < ' ' }) {
		return no
	}
	if req.SetVersion(version); req.IsFlexible() && r.Int8() != 0 {
		return no
	}
	if key == kmsg.Produce {
		return judgeProduce(&r, req, len(data) >= 4+length)
	}
	if len(data) < 4+length {
		return tooShort
	}
	start := len(data) - len(r.Src)
	if !r.Ok() || start > 4+length || req.ReadFrom(data[start:4+length]) != nil {
		return no
	}
	// librdkafka 0.11 ends ApiVersions v0 with an empty array that the schema lacks, and brokers ignore it.
	if extra := 4 + length - start - len(req.AppendTo(nil)); extra != 0 && (key != kmsg.ApiVersions || version != 0 || extra != 4) {
		return no
	}
	return yes
}

// judgeProduce goes by the fields up to the first batch's magic, since the rest can be megabytes.
func judgeProduce(r *kbin.Reader, req kmsg.Request, whole bool) verdict {
	const maxNameLength, magicAt = 249, 16
	sound := true
	within := func(n, least, most int) int {
		sound = sound && (!r.Ok() || n >= least && n <= most)
		return min(max(n, 0), most)
	}
	length := func(short bool) int {
		switch {
		case req.IsFlexible():
			return int(r.Uvarint()) - 1
		case short:
			return int(r.Int16())
		}
		return int(r.Int32())
	}
	if req.GetVersion() >= 3 {
		r.Span(within(length(true), -1, 512))
	}
	within(int(r.Int16()), -1, 1)
	within(int(r.Int32()), 0, 1<<31-1)
	within(length(false), 1, protocol.MaxProduceEntries)
	if protocol.ProduceHasTopicIDs(req.GetVersion()) {
		r.Span(16)
	} else if name := r.Span(within(length(true), 1, maxNameLength)); slices.ContainsFunc(name, func(c byte) bool { return c < '-' || c > 'z' }) {
		return no
	}
	within(length(false), 1, protocol.MaxProduceEntries)
	within(int(r.Int32()), 0, 1<<20)
	within(length(false), magicAt+1, maxFrameBytes)
	r.Span(magicAt)
	within(int(r.Int8()), 2*min(int(req.GetVersion())/3, 1), 2)
	switch {
	case !sound || !r.Ok() && whole:
		return no
	case !r.Ok():
		return tooShort
	}
	return yes
}
