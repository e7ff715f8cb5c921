package client

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/budget"
	"github.com/batchfit/batchfit/internal/fetch"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/internal/route"
	"github.com/batchfit/batchfit/protocol"
)

// driver gives a produce.Pipeline its events and does the I/O that it asks for. Beside those of offload, three
// goroutines call it:
//
//   - The reader adds requests, and writes those that the pipeline forwards at once.
//   - The receiver reads the broker's responses, and writes those that are finished. It never writes to the broker,
//     which would deadlock with a broker that waits for its response to be read.
//   - A worker exists only while the pipeline has other work, so that the reader still sees the client close.
//
// The pipeline lets one goroutine at a time send, until Written, and one at a time respond, until Retire.
type driver struct {
	*Conn
	link *broker.Link
	// requests counts those that have been read and not yet retired, and backlog holds their memory beside the frames.
	// Progress wakes the reader to look at them.
	requests atomic.Int64
	backlog  budget.Holder
	progress chan struct{}
	// hasWork wakes a worker that waits for the journal.
	hasWork chan struct{}
	workers sync.WaitGroup
	// untilGone ends when the client has gone.
	untilGone context.Context
	noteGone  context.CancelFunc
	// resolver is set under the lock, before the first Fetch is sent.
	resolver *fetch.Resolver
	// responding is read-locked in respond, so that closing can wait for a response that is being written.
	responding sync.RWMutex

	sends  []broker.Request // the sending goroutine's
	writer writer           // the responding goroutine's

	mu                     sync.Mutex // guards the rest
	pipeline               *produce.Pipeline
	budget                 working
	held                   []heldResponse // in the order of their requests
	working, awaitsJournal bool
	timer                  *time.Timer
}

func newDriver(c *Conn, link *broker.Link) *driver {
	d := &driver{Conn: c, link: link, progress: make(chan struct{}, 1), hasWork: make(chan struct{}, 1), writer: newWriter(c), budget: newWorking(c), backlog: c.memory.frames.Holder()}
	d.untilGone, d.noteGone = context.WithCancel(c.ctx)
	d.pipeline = c.shared.Produce.NewPipeline(&d.budget)
	return d
}

// locked gives the pipeline an event, and starts a worker if it then has work.
func (d *driver) locked(event func(*produce.Pipeline)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.gone.Load() {
		d.pipeline.ClientGone()
	}
	switch event(d.pipeline); {
	case !d.pipeline.HasWork():
	case d.awaitsJournal:
		select {
		case d.hasWork <- struct{}{}:
		default:
		}
	case !d.working && d.ctx.Err() == nil:
		d.working = true
		d.workers.Go(func() { d.guard(d.work) })
	}
}

func (d *driver) work() {
	for working := true; working; {
		var out produce.Output
		d.locked(func(p *produce.Pipeline) {
			if working = p.HasWork() && d.ctx.Err() == nil; working {
				out = p.Step(time.Now())
				for _, u := range p.Uploads() {
					d.upload(u)
				}
			}
			if d.working, d.awaitsJournal = working, out.Journal != nil; !out.WakeAt.IsZero() && out.Journal == nil {
				d.setTimer(out.WakeAt)
			}
		})
		switch {
		case out.Identify:
			d.identify()
		case out.Journal != nil:
			d.awaitJournal(out)
		case working:
			d.send(out)
		}
	}
}

func (d *driver) awaitJournal(out produce.Output) {
	select {
	case <-out.Journal:
	case <-time.After(time.Until(out.WakeAt)):
	case <-d.hasWork:
	case <-d.ctx.Done():
	}
	d.locked(func(p *produce.Pipeline) {
		d.awaitsJournal = false
		p.Timer()
	})
}

// identify asks the broker which cluster it belongs to and which rules it applies.
func (d *driver) identify() {
	var metadata kmsg.MetadataResponse
	var request *kmsg.MetadataRequest
	var err error
	versions := d.versions.Swap(nil)
	if versions == nil { // some clients never ask, and KafkaJS asks one broker only
		versions = kmsg.NewPtrApiVersionsResponse()
		err = d.link.Ask(kmsg.NewPtrApiVersionsRequest(), versions)
	}
	if err == nil {
		request = protocol.BrokersRequest(versions)
		err = d.link.Ask(request, &metadata)
	}
	if err == nil {
		err = d.route.Confirm(&metadata)
	}
	switch {
	case err == nil && d.shared.Fetch != nil && limits.IsPlaceholder(metadata.ClusterID): // objects are kept under the cluster id
		d.failWith(observe.BrokerUnreachable, errors.New("the cluster does not have its id yet, which --offload needs"))
	case err == nil:
		identified := limits.BrokerOf(versions, metadata.ClusterID)
		d.shared.Monitor.Diagnosis.Broker(identified)
		d.consumer.Broker(versions)
		d.brokersRequest.Store(request)
		d.locked(func(p *produce.Pipeline) {
			if p.Identified(identified); d.shared.Fetch != nil {
				d.resolver = d.shared.Fetch.NewResolver(identified, d.link.Ask)
			}
		})
	case errors.Is(err, route.ErrWrongBroker):
		d.shared.Monitor.Log.Debug().Str("client", d.peer).Err(err).Msg("closing a connection")
		d.Close()
	case errors.Is(err, frame.ErrMalformed):
		d.failWith(observe.BadResponse, err)
	default:
		d.failWith(observe.BrokerClosed, err)
	}
}

func (d *driver) setTimer(at time.Time) {
	if d.timer == nil {
		d.timer = time.AfterFunc(time.Until(at), func() { d.locked((*produce.Pipeline).Timer) })
	} else {
		d.timer.Reset(time.Until(at))
	}
}

func (d *driver) clientGone() {
	d.gone.Store(true)
	d.noteGone()
	d.locked(func(*produce.Pipeline) {})
}

func (d *driver) hasSpace() bool {
	return d.requests.Load() < maxUnfinishedRequests && d.memory.frames.Held() < d.memory.share
}

func (d *driver) isEmpty() bool { return d.requests.Load() == 0 }

func (d *driver) isSettled() (settled bool) {
	d.locked(func(p *produce.Pipeline) { settled = p.Settled() })
	return settled
}

// waitUntil is for the reader's goroutine. It reports whether the condition came true before ctx ended.
func (d *driver) waitUntil(ctx context.Context, holds func() bool) bool {
	for !holds() {
		select {
		case <-d.progress:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

func (d *driver) add(requests []*produce.Request) {
	var out produce.Output
	d.locked(func(p *produce.Pipeline) { out = p.Add(time.Now(), requests...) })
	d.send(out)
}

// send writes an Output to the broker, and then whatever responses are finished.
func (d *driver) send(out produce.Output) {
	if len(out.Sends) == 0 {
		d.respond(nil)
		return
	}
	d.sends = d.sends[:0]
	for _, s := range out.Sends {
		d.sends = append(d.sends, broker.Request{Key: s.Key, Version: s.Version, CorrelationID: s.For.CorrelationID, Bytes: s.Bytes, Timeout: s.Timeout, Acks0: s.Acks0, Records: s.Records})
	}
	switch err := d.link.Send(d.sends, out.Frames...); {
	case err == nil:
		d.respond(func(p *produce.Pipeline) {
			for _, s := range out.Sends {
				if s.For.Key != kmsg.Produce { // it is never sent again, and its response may take minutes
					s.For.Frame.Release()
					s.For.Frame = nil
				}
			}
			p.Written()
		})
	case errors.Is(err, broker.ErrAuthentication):
		d.failWith(observe.AuthenticationFailed, err)
	} // after a failed write, the receiver meets the same end
}

// receive takes the broker's responses until that fails.
func (d *driver) receive() error {
	defer d.link.EndReceiving()
	for {
		err := d.receiveOne()
		if err != nil {
			return err
		}
		for err == nil && d.link.HasResponse() { // responses that arrived together leave together
			err = d.receiveOne()
		}
		if d.respond(nil); err != nil {
			return err
		}
	}
}

func (d *driver) receiveOne() error {
	sent, length, err := d.link.Next()
	if err != nil {
		return err
	}
	response, err := d.takeResponse(sent.Key, length)
	if err != nil {
		return err
	}
	if sent.Key == kmsg.Produce {
		d.shared.Monitor.Closings.Responded(sent.Bytes)
	}
	d.locked(func(p *produce.Pipeline) {
		var body []byte
		if response != nil {
			body = response.B
		}
		r, _ := p.Awaited()
		if r != nil { // otherwise it is for the pipeline, which may keep pointers into it
			r.Response = response
		}
		now := time.Now()
		if err = p.Response(body, now); p.MutedUntil().After(now) {
			d.link.Muted(p.MutedUntil())
		}
		if r != nil && r.Resolving {
			d.resolve(r)
		}
	})
	return frame.Malformed(err)
}

// respond gives the pipeline an event, unless that is nil, and writes the responses that are then finished.
func (d *driver) respond(event func(*produce.Pipeline)) {
	d.responding.RLock()
	defer d.responding.RUnlock()
	var retired []*produce.Request
	for {
		var finished []*produce.Request
		d.locked(func(p *produce.Pipeline) {
			if d.releaseResponses(retired); event != nil {
				event(p)
			}
			finished = p.Finished()
		})
		select {
		case d.progress <- struct{}{}:
		default:
		}
		if len(finished) == 0 {
			return
		}
		d.writer.write(finished)
		retired = finished
		if left := int(d.requests.Add(-int64(len(finished)))); left+len(finished) >= freeRequests {
			d.backlog.Keep(max(left-freeRequests, 0) * bytesPerRequest)
		}
		event = (*produce.Pipeline).Retire
	}
}

// explainClosing reports why the broker closed the connection on a request, if there is a likely reason.
func (d *driver) explainClosing(lost broker.Request) bool {
	if lost.Key != kmsg.Produce {
		return false
	}
	closing := observe.Closing{Version: lost.Version, Bytes: lost.Bytes, AfterOversizedAcks0: d.writer.sentOversizedAcks0.Load(), OpenedAt: d.openedAt, ClosedAt: time.Now()}
	d.locked(func(p *produce.Pipeline) {
		closing.RejectsOldProduce = p.RejectsOldProduce()
		closing.AfterOversizedAcks0 = closing.AfterOversizedAcks0 || p.HoldsOversizedAcks0()
	})
	return d.shared.Monitor.ExplainClosing(closing, d.peer, d.identity())
}

// close observes and frees what is left, once the connection is closed and the reader and the receiver have ended.
func (d *driver) close() {
	defer d.budget.Release() // these hold nothing, unless there was a panic
	defer d.writer.budget.Release()
	defer d.backlog.Release()
	d.locked(func(*produce.Pipeline) {}) // no worker starts after this
	if d.workers.Wait(); d.resolver != nil {
		d.resolver.Close()
	}
	d.locked(func(p *produce.Pipeline) {
		if d.timer != nil {
			d.timer.Stop()
		}
		now := time.Now()
		for _, r := range p.Close(now) {
			d.writer.observe(r, now)
			r.Release()
		}
		for _, response := range d.held {
			response.release()
		}
	})
}
