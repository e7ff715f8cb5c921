// Package fetch turns the stubs in Fetch and ShareFetch responses back into their records.
package fetch

import (
	"context"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/budget"
	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// longestHold is how long a response is held that has been left empty. Without that, consumers spin.
	longestHold = 500 * time.Millisecond
	// readingTime is for how long further stubs of a Fetch response are begun. The rest come in the next.
	readingTime = time.Second
	// memoryTime is how long a Fetch response waits for the memory of its first record.
	memoryTime = 2 * time.Second
	// concurrentReads is how many objects of one response are read at once.
	concurrentReads = 8
)

// Shared is what all connections use together. It is safe for concurrent use once its exported fields are set.
type Shared struct {
	Store  offload.Store
	Topics *limits.Table
	// Pool is what responses are held in, and MaxValue is --offload-max.
	Pool          *budget.Budget
	MaxValue      int
	PassesMissing bool
	Observe       func(*observe.Stub)

	stalled stalled
	gates   gates
	checks  checks
}

// Request is a consumer's Fetch or ShareFetch.
type Request struct {
	Key     kmsg.Key
	Version int16
	Client  observe.Client
	protocol.FetchTerms
}

func (r *Request) isShare() bool { return r.Key == kmsg.ShareFetch }

// mostResolved returns the most that a response may hold beyond its first batch, once its stubs are resolved.
func (s *Shared) mostResolved() int { return s.Pool.Size() / 2 }

// Limit lowers what a request asks for, in place. A response is held for as long as its consumer takes to read it, so many
// have to fit in the pool together. It returns nil if the response is to pass untouched: for a replica, for batchfit's
// own commands, or a request that the broker will reject.
func (s *Shared) Limit(frame []byte, h protocol.RequestHeader) *protocol.FetchTerms {
	if string(h.ClientID) == stub.ReaderID {
		return nil
	}
	fetched, resolved := s.Pool.Size()/16, s.mostResolved()
	if s.Pool.Scarce() { // so light a response goes out of turn
		fetched, resolved = fetched/4, fetched/4
	}
	fetched -= fetched / 8 // for what the response holds beside records
	terms, ok := protocol.LimitFetch(frame, h, fetched, func(group string) int {
		if _, closed := s.gates.of(group); closed {
			return 0
		}
		return max(s.mostResolved()/s.MaxValue, 1)
	})
	if !ok || terms.FromReplica {
		return nil
	}
	terms.MaxBytes = min(terms.MaxBytes, resolved)
	return &terms
}

// Memory is what holds one response, with its records.
type Memory interface {
	// Take waits for a few more bytes, and BeginAside for many. TryBegin gets them only if they are spare.
	Take(bytes int)
	BeginAside(ctx context.Context, bytes int) error
	TryBegin(bytes int) bool
	Give(bytes int)
}

// room is Memory as a decompression budget. Nothing larger than a stub is opened in it.
type room struct{ Memory }

func (room) MaxBytes() int { return 0 }

func (r room) Take(bytes int) error {
	r.Memory.Take(bytes)
	return nil
}

// Resolver serves one connection, one response at a time.
type Resolver struct {
	shared *Shared
	broker limits.Broker
	// ask makes a request on the consumer's own connection, so that its ACLs apply.
	ask    func(kmsg.Request, kmsg.Response) error
	turns  turns
	topics topicIDs
	// checking holds a value while the connection checks an object.
	checking chan struct{}
}

// NewResolver returns the resolver of a connection whose broker has been identified.
func (s *Shared) NewResolver(broker limits.Broker, ask func(kmsg.Request, kmsg.Response) error) *Resolver {
	return &Resolver{shared: s, broker: broker, ask: ask, checking: make(chan struct{}, 1)}
}

// Close waits for what Resolve has left running. Its context must have ended.
func (r *Resolver) Close() { r.checking <- struct{}{} }

// Needs reports whether a response has to go through Resolve. It does no I/O.
func (r *Resolver) Needs(request *Request, frame []byte, memory Memory) (needs bool) {
	if request.isShare() && request.MaxRecords == 0 {
		if _, closed := r.shared.gates.of(request.ShareGroup); closed {
			return true
		}
	}
	protocol.WalkHeldRecords(frame, request.Key, request.Version, func(_ *protocol.TopicRef, p *protocol.HeldRecords) {
		if !needs {
			_, batch := r.nextStub(request, p.Records, 0, memory)
			needs = batch != nil
		}
	})
	return needs
}

// Response is what the consumer gets. It points into the broker's frame.
type Response struct {
	Parts  [][]byte
	values []*buffer.Buffer
}

// Release frees the records. A nil response is ignored.
func (r *Response) Release() {
	for i := 0; r != nil && i < len(r.values); i++ {
		r.values[i].Release()
	}
}

// Resolve replaces the stubs in a response. It overwrites parts of the frame. It fails if that is malformed, or ctx ends.
func (r *Resolver) Resolve(ctx context.Context, request *Request, frame []byte, memory Memory) (*Response, error) {
	work := resolution{Resolver: r, request: request, frame: frame, memory: memory, startedAt: time.Now()}
	if !work.scan() {
		return nil, fmt.Errorf("a %s v%d response of %d bytes ends before its contents do", request.Key.Name(), request.Version, len(frame))
	}
	if request.isShare() {
		work.readAcquired(ctx)
	} else {
		work.readWhatFits(ctx)
	}
	response, empty := work.respond(ctx.Err() == nil)
	if empty {
		sleep(ctx, min(request.MaxWait, longestHold)-time.Since(work.startedAt))
	}
	if ctx.Err() != nil {
		response.Release()
		return nil, ctx.Err()
	}
	return response, nil
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
