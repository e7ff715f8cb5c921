package consume

import (
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// membership is what a Watcher keeps of a connection to a group's coordinator.
type membership struct {
	// group is the latest that a request named. JoinBytes is the length of the latest JoinGroup response, which for the
	// group's leader holds every member's subscription.
	group     string
	joinBytes int

	// oldestFetch is the broker's, or 0 if that is not known.
	oldestFetch int16
	// These are true if the latest request of their API had the version that Java 0.10.2 sends.
	oldAPIVersions, oldJoin, oldOffsetFetch bool
}

// Broker takes the versions that the connection's broker accepts.
func (w *Watcher) Broker(versions *kmsg.ApiVersionsResponse) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, api := range versions.ApiKeys {
		if api.ApiKey == kmsg.Fetch.Int16() {
			w.oldestFetch = api.MinVersion
		}
	}
}

func (w *Watcher) groupRequest(r *Request, frame []byte, h protocol.RequestHeader, now time.Time) (follow bool) {
	group := protocol.GroupOf(frame, h)
	if start := group[:min(len(group), observe.MaxText)]; len(start) > 0 && string(start) != w.group {
		w.group = string(start)
	}
	r.group, r.groupBytes = w.group, len(group)
	switch h.Key {
	case kmsg.ApiVersions:
		w.oldAPIVersions = h.Version == 0
	case kmsg.JoinGroup:
		if w.oldJoin = h.Version == 1; h.Version > 1 {
			w.Consumers.JoinsUpgraded(r.who.Host, w.group, now)
		}
	case kmsg.OffsetFetch: // a member asks only once it has partitions
		if w.oldOffsetFetch = h.Version == 2; w.lacksFetchVersion() {
			w.Consumers.Stalled(&diagnosis.Stall{Kind: diagnosis.NoFetchVersion, Client: r.who, Group: w.group, Allowed: int(w.oldestFetch)}, now)
		}
	case kmsg.Heartbeat:
		if w.lacksFetchVersion() {
			w.Consumers.StaysInGroup(r.who, now)
		}
	}
	return len(group) > 0
}

// lacksFetchVersion reports whether the client looks like Java 0.10.2, on a broker without Fetch v3. That client finds in
// ApiVersions that they have no version in common, so it never sends a Fetch that would show it.
func (m *membership) lacksFetchVersion() bool {
	const newestOfJava0102 = 3
	return m.oldAPIVersions && m.oldJoin && m.oldOffsetFetch && m.oldestFetch > newestOfJava0102
}

// batchOverhead is more than a batch in __consumer_offsets takes beside its records.
const batchOverhead = 100

// readCommit estimates the batch that a commit makes in __consumer_offsets: a record for each partition, whose key repeats
// the group and the topic, and whose value has the request's metadata.
func (w *Watcher) readCommit(r *Request, response *protocol.Cursor, now time.Time) {
	const perRecord, likelyName = 64, 64
	s := diagnosis.Stall{Kind: diagnosis.CommitTooLarge, Client: r.who, Group: r.group, Bytes: batchOverhead + r.bytes}
	groupBytes, stored := r.groupBytes, false
	protocol.WalkCommitResponse(response, r.key, r.version, func(topic *protocol.TopicRef, code int16) {
		name := len(topic.Name())
		if name == 0 {
			name = likelyName
		}
		s.Bytes, s.Partitions, stored = s.Bytes+perRecord+groupBytes+name, s.Partitions+1, stored || code == 0
		if code == kerr.InvalidCommitOffsetSize.Code || code == kerr.UnknownServerError.Code {
			s.Error = code
		}
	})
	w.concludeWrite(&s, stored, now)
}

// readSync estimates the group's record in __consumer_offsets, which holds each member's subscription and assignment. Only
// the leader's messages have those.
func (w *Watcher) readSync(r *Request, response *protocol.Cursor, now time.Time) {
	w.mu.Lock()
	s := diagnosis.Stall{Kind: diagnosis.AssignmentTooLarge, Client: r.who, Group: r.group, Bytes: batchOverhead + w.joinBytes + r.bytes}
	w.mu.Unlock()
	code := protocol.SyncGroupError(response, r.version)
	if code == kerr.UnknownServerError.Code {
		s.Error = code
	}
	w.concludeWrite(&s, code == 0 && response.Ok(), now)
}

func (w *Watcher) concludeWrite(s *diagnosis.Stall, stored bool, now time.Time) {
	// UNKNOWN_SERVER_ERROR has other causes too, which are the likely ones for a write below any limit seen in practice.
	const smallestSuspect = 8 << 10
	switch {
	case s.Error == kerr.InvalidCommitOffsetSize.Code, s.Error != 0 && s.Bytes >= smallestSuspect:
		w.Consumers.Stalled(s, now)
	case stored:
		w.Consumers.Stored(s, now)
	}
}
