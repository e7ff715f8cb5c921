// Package produce is everything that a Produce request goes through, as a state machine with no sockets, goroutines
// or clock. The proxy and the simulation both drive it through Pipeline.
package produce

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// Shared is what the pipelines of all connections use together. It is safe for concurrent use.
type Shared struct {
	// Config holds the latest settings. A request keeps those that it was read under.
	Config atomic.Pointer[config.Config]
	Topics *limits.Table
	Ledger *ledger.Ledger
	// StoreURI is that of the offload store, or empty if there is none.
	StoreURI string

	// inheritedLimit is the brokers' message.max.bytes, as a topic last showed it, or 0.
	inheritedLimit atomic.Int64

	repeats      repeats
	transactions transactions
}

// Budget is the memory in which a pipeline decompresses batches.
type Budget interface {
	protocol.Room
	// Full reports whether further batches should stay closed until the open ones are done.
	Full() bool
	// Scarce reports whether other connections may need the memory. This one then opens batches only when no response can
	// wait for that, and so has to wait for its turn again after each request.
	Scarce() bool
}

// Pipeline holds one connection's requests, from when they are read until the client has their responses. Requests
// of other APIs pass through it untouched, so that nothing overtakes a batch.
//
// Its events are Add, Written, Response, Identified, Uploaded, Resolved, Timer, ClientGone, Retire and Close. After each, the caller takes the
// Finished requests, and calls Step for as long as the pipeline HasWork. It is not safe for concurrent use.
type Pipeline struct {
	shared  *Shared
	session *ledger.Session
	budget  Budget
	broker  *limits.Broker // nil until Identified

	// requests are in the client's order. The first started of them have left the state queued, held of them are in a
	// state that isHeld, and the first responding were handed out by Finished.
	requests                  []*Request
	started, held, responding int
	inFlight                  []inFlight
	out                       Output // has Sends until they are written
	// stirred is true from an event until a step has found nothing to do.
	stirred bool
	// mayOpen is false while a step advances a request that the Budget has no more memory for.
	mayOpen bool

	// lanes holds the partitions that have unfinished batches. It is nil unless a request is held.
	lanes   map[ledger.Partition]*lane
	configs configLookups
	permits permits
	// toUpload is for Uploads. Uploading counts those too, until Uploaded.
	toUpload  []*Upload
	uploading int
	// wait is the first thing that a batch had to wait for in the journal during the latest step, and wakeAt the earliest
	// time that anything else waited for.
	wait       *ledger.Wait
	wakeAt     time.Time
	mutedUntil time.Time
	client     clientState
	// acksLeft is how many more acks=0 requests may be forwarded with acks=1 in the second from acksFrom.
	acksLeft int
	acksFrom time.Time
}

type clientState uint8

const (
	connected clientState = iota
	gone                  // it has closed its side; what it sent shortly before is still forwarded
	abandoned             // and a request was left undelivered, so none behind it may be
)

// inFlight is a request that the broker has yet to respond to: the client's own, unless lookup or batches is set.
type inFlight struct {
	request *Request
	lookup  *lookup
	batches []*partition
	// version is that of a Produce request.
	version int16
	// transaction is set if an EndTxn has to wait for it.
	transaction transactionRef
}

// Output is what to do after Add or Step. If it has Sends, the caller writes Frames and then calls Written.
type Output struct {
	Sends []Send
	// Frames are the bytes of all the Sends, in order.
	Frames [][]byte
	// Identify asks the caller to check which broker this is, with nothing in flight, and then to call Identified.
	Identify bool
	// WakeAt, unless zero, is when to call Timer. If Journal is set, that is to be done as soon as it is closed, too.
	// Both hold only until the pipeline HasWork again.
	WakeAt  time.Time
	Journal <-chan struct{}
}

// Send describes one request to the broker. It has the correlation id of the client's request that it is For.
type Send struct {
	For     *Request
	Key     kmsg.Key
	Version int16
	Bytes   int
	Timeout time.Duration // its timeout_ms
	Acks0   bool          // the broker will not respond
	Records int           // counted only then
}

// NewPipeline returns the pipeline of a new connection.
func (s *Shared) NewPipeline(budget Budget) *Pipeline {
	return &Pipeline{shared: s, session: s.Ledger.NewSession(), budget: budget}
}

// Add takes requests that have been read, and forwards those that need nothing else. This is the common path.
func (p *Pipeline) Add(now time.Time, requests ...*Request) Output {
	p.requests, p.stirred = append(p.requests, requests...), true
	if p.isWriting() || p.held > 0 {
		return Output{}
	}
	p.startQueued(now)
	return Output{Sends: p.out.Sends, Frames: p.out.Frames}
}

// Written says that the last Output has been written. If the write failed it is not called, and nothing more is sent.
func (p *Pipeline) Written() {
	for _, send := range p.out.Sends {
		if r := send.For; r.state == retired { // a response can come before the write of its request has returned
			r.Release()
		} else if r.Key != kmsg.Produce { // its response may take minutes, and must not keep others waiting for memory
			r.Memory.Release()
		}
	}
	clear(p.out.Sends)
	clear(p.out.Frames)
	p.out.Sends, p.out.Frames = p.out.Sends[:0], p.out.Frames[:0]
}

func (p *Pipeline) isWriting() bool { return len(p.out.Sends) > 0 }

func (p *Pipeline) isWritingFor(r *Request) bool {
	return slices.ContainsFunc(p.out.Sends, func(send Send) bool { return send.For == r })
}

// Awaited returns the client's request to which the broker responds next, or nil if that response is for the pipeline
// itself. First is true if the client has all earlier responses, so that this one can be streamed to it.
func (p *Pipeline) Awaited() (r *Request, first bool) {
	if sent := p.inFlight[0]; sent.lookup == nil && sent.batches == nil {
		return sent.request, sent.request == p.requests[0]
	}
	return nil, false
}

// Response takes the broker's next response. It needs the frame only for Produce and for its own requests, and may
// point into it afterwards. An error means that the response is malformed.
func (p *Pipeline) Response(frame []byte, now time.Time) error {
	sent, r := p.inFlight[0], p.inFlight[0].request
	var err error
	switch p.stirred = true; {
	case sent.lookup != nil:
		err = sent.lookup.take(p, frame, now)
	case r.Key == kmsg.Produce:
		err = p.takeProduceResponse(sent, frame, now)
	case r.Resolving:
		p.move(r, resolving)
	default:
		p.move(r, finished)
	}
	if err == nil {
		p.inFlight = slices.Delete(p.inFlight, 0, 1)
	}
	return err
}

func (p *Pipeline) takeProduceResponse(sent inFlight, frame []byte, now time.Time) error {
	r := sent.request
	if err := r.produce.takeResponse(frame, sent.version, sent.batches, now); err != nil {
		return err
	}
	if p.noteThrottle(r.produce.response.ThrottleMillis, now); p.shared.StoreURI != "" {
		p.permits.noteAll(r.produce, now)
	}
	if sent.batches != nil {
		sent.transaction.sent()
		p.takeSuccesses(r, sent.batches, now)
		return nil
	}
	next := finished
	finish := func() {
		for i := range r.produce.partitions {
			if b := &r.produce.partitions[i]; b.finishForwarded(p.session) {
				p.leaveLane(b)
			} else {
				next = delivering
			}
		}
	}
	if p.lanes == nil { // leaving a lane can close a batch, which is no work for under the ledger's lock
		p.session.Together(finish)
	} else {
		finish()
	}
	p.move(r, next)
	return nil
}

func (p *Pipeline) noteThrottle(millis int32, now time.Time) {
	if millis > 0 && !p.broker.DelaysResponses {
		p.mutedUntil = now.Add(time.Duration(millis) * time.Millisecond)
	}
}

// Resolved says that the response to a request that was Resolving is ready.
func (p *Pipeline) Resolved(r *Request) {
	p.move(r, finished)
	p.stirred = true
}

// takeSuccesses does at once what a step would do for pieces that are stored. A step has to wait for the write of a later
// piece, which a slow or muted broker can hold up for long.
func (p *Pipeline) takeSuccesses(r *Request, batches []*partition, now time.Time) {
	if p.isWritingFor(r) { // a batch that is done frees its piece
		return
	}
	for _, b := range batches {
		if b.state == responded && b.isPiece() && b.before == nil && b.response.ErrorCode == 0 {
			if b.delivery.takeResponse(now); b.state == done {
				b.conclude(p)
			}
		}
	}
	p.finishIfDone(r, now)
}

// Identified says that the broker is the right one, and which rules it applies.
func (p *Pipeline) Identified(broker limits.Broker) {
	p.broker, p.out.Identify, p.stirred = &broker, false, true
	p.session.InCluster(broker.ClusterID)
}

// RejectsOldProduce reports whether the broker is known to close the connection on Produce v0 to v2.
func (p *Pipeline) RejectsOldProduce() bool { return p.broker != nil && p.broker.RejectsOldProduce }

// Timer says that an Output's WakeAt has come, or that its Journal is closed.
func (p *Pipeline) Timer() { p.stirred = true }

// ClientGone says that the client has closed the connection.
func (p *Pipeline) ClientGone() {
	if p.client == connected {
		p.client = gone
		p.Timer()
	}
}

// Finished returns the requests whose responses are next in order. The caller observes them, writes those responses,
// and calls Retire. Until it has, Finished returns no more.
func (p *Pipeline) Finished() []*Request {
	if p.responding > 0 {
		return nil
	}
	for _, r := range p.requests {
		if r.state < finished {
			break
		}
		if r.state == finished && r.Key == kmsg.Produce {
			r.review(&p.shared.repeats, p.mutedUntil)
		}
		p.responding++
	}
	return p.requests[:p.responding]
}

// Retire says that the client has been given the responses of the Finished requests.
func (p *Pipeline) Retire() {
	for _, r := range p.requests[:p.responding] {
		if r.transaction.leave(); !p.isWritingFor(r) {
			r.Release()
		}
		r.state = retired
	}
	p.requests = slices.Delete(p.requests, 0, p.responding)
	p.started, p.responding, p.stirred = p.started-p.responding, 0, true
}

// Settled reports whether closing the connection would interrupt only requests of other APIs that are already sent.
func (p *Pipeline) Settled() bool {
	return !p.isWriting() && !slices.ContainsFunc(p.requests, func(r *Request) bool { return r.Key == kmsg.Produce || r.state < forwarded })
}

// MutedUntil returns when the broker's latest quota throttle ends.
func (p *Pipeline) MutedUntil() time.Time { return p.mutedUntil }

// Close says that the connection has ended. It returns the requests that are still to be observed and released.
// No write or upload may be under way.
func (p *Pipeline) Close(now time.Time) []*Request {
	p.Written()
	for _, sent := range p.inFlight {
		if sent.lookup != nil && len(sent.lookup.due) > 0 {
			sent.lookup.takeConfigs(p, nil, now)
		}
		sent.transaction.sent()
	}
	for _, r := range p.requests {
		r.transaction.leave()
		for i := 0; r.Key == kmsg.Produce && i < len(r.produce.partitions); i++ {
			r.produce.partitions[i].interrupt(&p.shared.repeats)
		}
	}
	return p.requests[p.responding:]
}
