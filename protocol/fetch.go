package protocol

import (
	"errors"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// A large Fetch response is passed on as it arrives. Its length has then been sent by the time that its broker
// addresses come, in the tagged fields at its very end.

// Stream is a frame that is passed on as it is read.
type Stream interface {
	Pass(n int)
	Uvarint() uint32
	Ok() bool
}

// PassFetchBody passes a Fetch response of v16 or later, up to its final tagged fields. kmsg cannot do this, as it
// needs a whole frame.
func PassFetchBody(s Stream) {
	const (
		lengthAndCorrelationID  = 4 + 4
		throttleErrorAndSession = 4 + 2 + 4
		topicID                 = 16
		indexErrorAndOffsets    = 4 + 2 + 3*8
		abortedTransaction      = 8 + 8
		preferredReplica        = 4
	)
	s.Pass(lengthAndCorrelationID)
	passTags(s)
	s.Pass(throttleErrorAndSession)
	for topics := passLength(s); topics > 0 && s.Ok(); topics-- {
		s.Pass(topicID)
		for partitions := passLength(s); partitions > 0 && s.Ok(); partitions-- {
			s.Pass(indexErrorAndOffsets)
			for aborted := passLength(s); aborted > 0 && s.Ok(); aborted-- {
				s.Pass(abortedTransaction)
				passTags(s)
			}
			s.Pass(preferredReplica)
			s.Pass(passLength(s))
			passTags(s)
		}
		passTags(s)
	}
}

// passLength passes the length of a compact array or string, and returns it.
func passLength(s Stream) int { return max(int(s.Uvarint())-1, 0) }

func passTags(s Stream) {
	for n := s.Uvarint(); n > 0 && s.Ok(); n-- {
		s.Uvarint()
		s.Pass(int(s.Uvarint()))
	}
}

// RewriteFetchTags shows a Fetch response's final tagged fields to rewrite, and overwrites them with the result at
// the same length. Spare bytes go into tags that no client knows. Addresses that have grown are left out: they
// are only hints, and the client then asks for Metadata.
func RewriteFetchTags(tags []byte, version int16, rewrite func(*kmsg.FetchResponse)) error {
	resp := kmsg.FetchResponse{Version: version}
	head := resp.AppendTo(nil)
	head = head[:len(head)-1] // without its own empty tags
	if resp.ReadFrom(slices.Concat(head, tags)) != nil {
		return errors.New("a Fetch response ends inside its tagged fields")
	}
	rewrite(&resp)
	for _, brokers := range [][]kmsg.FetchResponseBroker{resp.Brokers, nil} {
		if overwritePadded(tags, resp.UnknownTags, func(unknown kmsg.Tags) []byte {
			return (&kmsg.FetchResponse{Version: version, Brokers: brokers, UnknownTags: unknown}).AppendTo(nil)[len(head):]
		}) {
			return nil
		}
	}
	return errors.New("a Fetch response's tagged fields are not in their shortest form")
}

// overwritePadded adds to the tags until encode gives exactly as many bytes as dst has, and copies those there.
func overwritePadded(dst []byte, tags kmsg.Tags, encode func(kmsg.Tags) []byte) (ok bool) {
	// One padding tag cannot take every length, as its own length field grows in steps.
	for pads := range uint32(3) {
		var padded kmsg.Tags
		tags.Each(padded.Set)
		const lastPadTag = 127
		for pad := range pads {
			padded.Set(lastPadTag-pad, nil)
		}
		spare := len(dst) - len(encode(padded))
		for size := spare; size >= max(spare-4, 0); size-- {
			if pads > 0 {
				padded.Set(lastPadTag, make([]byte, size))
			}
			if encoded := encode(padded); len(encoded) == len(dst) {
				copy(dst, encoded)
				return true
			}
		}
	}
	return false
}
