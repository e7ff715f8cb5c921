package protocol

import (
	"errors"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// PassShareFetchBody passes a ShareFetch response up to its tail: the brokers' addresses and the final tagged fields.
func PassShareFetchBody(s Stream, version int16) {
	const (
		lengthAndCorrelationID = 4 + 4
		throttleAndError       = 4 + 2
		lockTimeout            = 4
		topicID                = 16
		indexAndError          = 4 + 2
		acknowledgeError       = 2
		leaderAndEpoch         = 4 + 4
		acquiredRecords        = 8 + 8 + 2
	)
	s.Pass(lengthAndCorrelationID)
	passTags(s)
	s.Pass(throttleAndError)
	if s.Pass(passLength(s)); version >= 1 {
		s.Pass(lockTimeout)
	}
	for topics := passLength(s); topics > 0 && s.Ok(); topics-- {
		s.Pass(topicID)
		for partitions := passLength(s); partitions > 0 && s.Ok(); partitions-- {
			s.Pass(indexAndError)
			s.Pass(passLength(s))
			s.Pass(acknowledgeError)
			s.Pass(passLength(s))
			s.Pass(leaderAndEpoch)
			passTags(s)
			s.Pass(passLength(s))
			for acquired := passLength(s); acquired > 0 && s.Ok(); acquired-- {
				s.Pass(acquiredRecords)
				passTags(s)
			}
			passTags(s)
		}
		passTags(s)
	}
}

// RewriteShareFetchTail is RewriteFetchTags for the tail of a ShareFetch response.
func RewriteShareFetchTail(tail []byte, version int16, rewrite func(*kmsg.ShareFetchResponse)) error {
	resp := kmsg.ShareFetchResponse{Version: version}
	head := resp.AppendTo(nil)
	head = head[:len(head)-2] // without its own empty addresses and tags
	if resp.ReadFrom(slices.Concat(head, tail)) != nil {
		return errors.New("a ShareFetch response ends inside its brokers' addresses")
	}
	rewrite(&resp)
	for _, brokers := range [][]kmsg.ShareFetchResponseNodeEndpoint{resp.NodeEndpoints, nil} {
		if overwritePadded(tail, resp.UnknownTags, func(tags kmsg.Tags) []byte {
			return (&kmsg.ShareFetchResponse{Version: version, NodeEndpoints: brokers, UnknownTags: tags}).AppendTo(nil)[len(head):]
		}) {
			return nil
		}
	}
	return errors.New("a ShareFetch response's last fields are not in their shortest form")
}
