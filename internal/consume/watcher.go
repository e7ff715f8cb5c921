// Package consume watches one connection for signs that a consumer or its group is stuck, and tells the diagnosis. It
// changes nothing and does no I/O, so the proxy and the reader of captures both use it.
package consume

import (
	"encoding/binary"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// maxAwaited bounds the requests that are followed at once. Further ones pass unseen.
const maxAwaited = 8

// Watcher is safe for concurrent use once its exported fields are set.
type Watcher struct {
	Consumers *diagnosis.Consumers
	Topics    *limits.Table

	mu      sync.Mutex // guards the rest, and is never held while a response is read
	awaited []Request
	fetches
	membership
}

// Request is what is kept of a request until its response comes.
type Request struct {
	who           observe.Client
	key           kmsg.Key
	version       int16
	correlationID int32
	// bytes is the length of the request, and responseBytes that of its response.
	bytes, responseBytes int

	// maxBytes is what a Fetch asks for in all, and sample some positions of one before protocol.FirstWholeFetch.
	maxBytes int
	sample   []position

	group string
	// groupBytes is the length of a whole group id, which group may be only the start of.
	groupBytes int
}

// Request takes a request of any API. In a capture, the frame may be cut short.
func (w *Watcher) Request(who observe.Client, frame []byte, h protocol.RequestHeader, now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := Request{who: who, key: h.Key, version: h.Version, correlationID: h.CorrelationID, bytes: 4 + int(binary.BigEndian.Uint32(frame))}
	var follow bool
	if h.Key == kmsg.Fetch {
		follow = w.fetchRequest(&r, frame, h, now)
	} else {
		follow = w.groupRequest(&r, frame, h, now)
	}
	if follow && len(w.awaited) < maxAwaited {
		w.awaited = append(w.awaited, r)
	}
}

// Response takes the length of a response that is about to pass. If its contents are wanted, the caller gives them to Read.
func (w *Watcher) Response(correlationID int32, length int) (r Request, wanted bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	i := slices.IndexFunc(w.awaited, func(r Request) bool { return r.correlationID == correlationID })
	if i < 0 {
		return r, false
	}
	r, r.responseBytes = w.awaited[i], length
	w.awaited = slices.Delete(w.awaited, 0, i+1) // a capture can lack the earlier responses
	switch r.key {
	case kmsg.JoinGroup:
		w.joinBytes = length
		return r, false
	case kmsg.Fetch:
		return r, r.version < protocol.FirstWholeFetch || length > r.maxBytes
	}
	return r, true
}

// Read reads a response from its start. It leaves that to a Fetch at its final tagged fields.
func (w *Watcher) Read(r Request, response *protocol.Cursor, now time.Time) {
	switch {
	case r.key == kmsg.SyncGroup:
		w.readSync(&r, response, now)
	case r.key != kmsg.Fetch:
		w.readCommit(&r, response, now)
	case r.version < protocol.FirstWholeFetch:
		w.readOldFetch(&r, response, now)
	default:
		w.readLargeFetch(&r, response)
	}
}

func (w *Watcher) topicName(t *protocol.TopicRef) string {
	if name := t.Name(); len(name) > 0 {
		return string(name)
	}
	topic, _ := w.Topics.TopicByID(t.ID)
	return topic.Name
}
