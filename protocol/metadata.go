package protocol

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// A Metadata response lists its brokers before its topics, which can take many megabytes, and several times that once
// decoded. So only its head is decoded: all that comes before the topics.

// MetadataHeadLength returns the length of the head of a Metadata response, given the start of its frame. It returns
// false if that start ends inside the head.
func MetadataHeadLength(start []byte, version int16) (length int, ok bool) {
	const lengthAndCorrelationID, firstWithThrottle, firstWithClusterID, firstWithRacks = 4 + 4, 3, 2, 1
	c := entryCounter{Reader: kbin.Reader{Src: start}, flexible: (&kmsg.MetadataResponse{Version: version}).IsFlexible()}
	c.Span(lengthAndCorrelationID)
	if c.skipTags(); version >= firstWithThrottle {
		c.Int32()
	}
	for brokers := c.count(); brokers > 0 && c.Ok(); brokers-- {
		c.Int32()
		c.skipString()
		if c.Int32(); version >= firstWithRacks {
			c.skipString()
		}
		c.skipTags()
	}
	if version >= firstWithClusterID {
		c.skipString()
	}
	if version >= firstWithRacks {
		c.Int32() // the controller
	}
	return len(start) - len(c.Src), c.Ok()
}

// RewriteMetadataHead shows the head of a Metadata response to rewrite, as a response without topics. It returns the
// head that the result has, with the length of the frame that this makes with the same topics.
func RewriteMetadataHead(head []byte, version int16, rewrite func(*kmsg.MetadataResponse) error) ([]byte, error) {
	resp := &kmsg.MetadataResponse{Version: version}
	empty := AppendResponse(nil, 0, resp)
	noTopics, _ := MetadataHeadLength(empty, version)
	if err := DecodeResponse(slices.Concat(head, empty[noTopics:]), resp); err != nil {
		return nil, err
	}
	if err := rewrite(resp); err != nil {
		return nil, err
	}
	rewritten := AppendResponse(nil, int32(binary.BigEndian.Uint32(head[4:])), resp)
	length, ok := MetadataHeadLength(rewritten, version)
	if !ok {
		return nil, errors.New("a Metadata response lists too many brokers")
	}
	binary.BigEndian.PutUint32(rewritten, binary.BigEndian.Uint32(head)+uint32(length-len(head)))
	return rewritten[:length], nil
}

// NamesTopics reports whether a Metadata request asks for certain topics, and not for all or none.
func NamesTopics(frame []byte, h RequestHeader) bool {
	flexible := (&kmsg.MetadataRequest{Version: h.Version}).IsFlexible()
	c := entryCounter{Reader: kbin.Reader{Src: skipTags(frame[h.end:], flexible)}, flexible: flexible}
	return c.count() > 0
}

// ByteStream is a Stream whose bytes can be looked at.
type ByteStream interface {
	Stream
	Byte() byte
}

// PassMetadataTopics passes the topics that follow the head of a Metadata response, and gives visit the id and the name of
// each that has no error. The name is valid only during the call. It passes nothing of a version without topic ids.
func PassMetadataTopics(s ByteStream, version int16, visit func(id [16]byte, name []byte)) {
	const (
		firstWithIDs, maxName                               = 10, 249
		isInternal, errorIndexLeaderAndEpoch, authorizedOps = 1, 2 + 3*4, 4
		replicasISRAndOffline                               = 3
	)
	if version < firstWithIDs {
		return
	}
	var id [16]byte
	var name []byte
	for topics := passLength(s); topics > 0 && s.Ok(); topics-- {
		high, low, length := s.Byte(), s.Byte(), passLength(s)
		for name = name[:0]; len(name) < min(length, maxName); {
			name = append(name, s.Byte())
		}
		s.Pass(length - len(name))
		for i := range id {
			id[i] = s.Byte()
		}
		if high|low == 0 && 0 < length && length <= maxName && s.Ok() {
			visit(id, name)
		}
		s.Pass(isInternal)
		for partitions := passLength(s); partitions > 0 && s.Ok(); partitions-- {
			s.Pass(errorIndexLeaderAndEpoch)
			for range replicasISRAndOffline {
				s.Pass(4 * passLength(s))
			}
			passTags(s)
		}
		s.Pass(authorizedOps)
		passTags(s)
	}
}
