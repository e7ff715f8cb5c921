package protocol

import (
	"encoding/binary"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// FetchTerms are what a Fetch or ShareFetch request asks of its response.
type FetchTerms struct {
	// FromReplica is true if a follower sent it.
	FromReplica bool
	MaxWait     time.Duration
	// MaxBytes is as the client sent it, and 0 before FirstWholeFetch.
	MaxBytes int
	// ShareGroup and MaxRecords are those of a ShareFetch.
	ShareGroup string
	MaxRecords int
}

// LimitFetch lowers a consumer's min_bytes and max_bytes in place, and returns the request's terms. A ShareFetch also has its max_records and
// batch_size lowered to what maxRecords gives for its group. It fails if the request is cut short.
func LimitFetch(frame []byte, h RequestHeader, maxBytes int, maxRecords func(group string) int) (t FetchTerms, ok bool) {
	const firstWithReplicaState, consumer, debuggingConsumer = 15, -1, -2
	c := requestBody(frame, h, h.Key == kmsg.ShareFetch || h.Version >= firstFlexibleFetch)
	// lower returns the value that the field had.
	lower := func(most int) int {
		field := c.held
		value := int(c.int(4))
		if c.Ok() && value > most && !t.FromReplica {
			binary.BigEndian.PutUint32(field, uint32(most))
		}
		return value
	}
	replica := consumer
	switch {
	case h.Key == kmsg.ShareFetch:
		length := c.length(2)
		t.ShareGroup = string(c.held[:min(length, len(c.held))])
		c.pass(length)
		c.pass(c.length(2) + 4) // member id and session epoch
	case h.Version < firstWithReplicaState:
		replica = int(c.int(4))
	default:
		replica = replicaState(frame, h)
	}
	t.FromReplica = replica != consumer && replica != debuggingConsumer
	t.MaxWait = time.Duration(c.int(4)) * time.Millisecond
	if h.Key == kmsg.ShareFetch || h.Version >= FirstWholeFetch {
		lower(maxBytes) // min_bytes
		t.MaxBytes = lower(maxBytes)
	}
	if h.Key == kmsg.ShareFetch && h.Version >= 1 {
		most := maxRecords(t.ShareGroup)
		t.MaxRecords = min(lower(most), most)
		lower(max(most, 1))
	}
	return t, c.Ok()
}

// replicaState returns the replica id in the final tagged fields of a Fetch request of v15 or later, or -1 (KIP-903).
func replicaState(frame []byte, h RequestHeader) int {
	const replicaStateTag = 1
	c, _ := walkFetchRequest(frame, h, func(*FetchPosition) {})
	for forgotten := c.length(4); forgotten > 0 && c.Ok(); forgotten-- {
		c.pass(16)
		c.pass(4 * c.length(4))
		c.tags()
	}
	c.pass(c.length(2)) // rack
	for tags := c.uvarint(); tags > 0 && c.Ok(); tags-- {
		tag, length := c.uvarint(), c.uvarint()
		if tag == replicaStateTag {
			return int(c.int(4))
		}
		c.pass(length)
	}
	return -1
}
