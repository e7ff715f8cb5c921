package proxy

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/budget"
	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// Reading pauses while a connection has this much in hand. There is room for the five batches that a
	// producer keeps in flight, so that its leaving is seen behind them.
	maxBytesInHand    = 64 << 20
	maxRequestsInHand = 1024
)

// request is one request, from when it is read until it is finished with.
type request struct {
	key           kmsg.Key
	version       int16
	correlationID int32
	clientID      string
	bytes         int
	produce       *produce // nil for other APIs
	// own is true of a request that the worker made. It has no frame, and its answer goes to the worker.
	own bool
	// bare is true of a SASL token without a header. Its answer has none either.
	bare bool
	// patience is how long the broker may rightly take to answer, or 0 if there is no telling.
	patience time.Duration

	frame  *buffer.Buffer
	memory budget.Holder
	// alone is true if the connection had at most one other request in hand when this one was read.
	alone bool
	// users counts who needs frame: whoever will finish the request, and a goroutine that is writing it.
	users    atomic.Int32
	response *buffer.Buffer // set while the request is held, or for the worker
	next     *request
}

func (r *request) expectsResponse() bool { return r.produce == nil || r.produce.request.Acks != 0 }

// tooNew reports whether the proxy would have to read a version that it does not know.
func (r *request) tooNew() bool { return r.version > protocol.MaxVersion(r.key) }

func (c *conn) readRequests() {
	frames := frame.NewReader(c.client, int(min(c.proxy.config.MaxClientRequest, frame.AnyLength)))
	frames.OnRead = c.stalls.clientRead.begin
	defer func() { _ = c.flush(&c.outbox, &c.readerRoom) }() // the responder meets the same error
	for {
		if !frames.HasFrame() && c.flush(&c.outbox, &c.readerRoom) != nil {
			return
		}
		r := &request{memory: c.proxy.frames.Holder()}
		if !c.waitForRoom(r) {
			return
		}
		if !c.read(r, frames) {
			r.frame.Release()
			r.memory.Release()
			return
		}
		if c.dispatch(r) != nil {
			return
		}
	}
}

func (c *conn) waitForRoom(r *request) (goOn bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for !c.closed && !c.stopped && (c.bytesInHand >= maxBytesInHand || c.requestsInHand >= maxRequestsInHand) {
		if len(c.outbox.requests) == 0 {
			c.changed.Wait()
			continue
		}
		c.mu.Unlock()
		err := c.flush(&c.outbox, &c.readerRoom)
		if c.mu.Lock(); err != nil {
			return false
		}
	}
	r.alone = c.requestsInHand <= 1
	return !c.closed && !c.stopped
}

func (c *conn) read(r *request, frames *frame.Reader) (ok bool) {
	if frames.Buffered() {
		c.stalls.clientRead.begin()
	}
	var err error
	frames.Bare = c.bareTokens > 0
	r.frame, err = frames.Read(func(bytes int) error { return c.reserve(r, bytes) })
	if c.stalls.clientRead.end(); err != nil {
		c.readFailed(err)
	} else if err = c.parse(r); err != nil && !errors.Is(err, errClosed) {
		c.report(observe.BadRequest, err)
	}
	return err == nil
}

func (c *conn) readFailed(err error) {
	malformed := errors.Is(err, frame.ErrMalformed)
	if errors.Is(err, frame.ErrTLS) {
		err = fmt.Errorf("%w: the client expects TLS, and this port is plain; turn TLS off in the client, or set --tls-cert", err)
	} else if errors.Is(err, frame.ErrTooLong) {
		err = fmt.Errorf("%w that --max-client-request sets", err)
	}
	if malformed || errors.Is(err, io.ErrUnexpectedEOF) {
		c.report(observe.BadRequest, fmt.Errorf("from the client: %w", err))
	}
	c.update(func() { c.clientGone = c.clientGone || !malformed && !c.stopped })
}

func (c *conn) parse(r *request) error {
	r.users.Store(1)
	if c.bareTokens > 0 {
		c.bareTokens, r.bare, r.key = c.bareTokens-1, true, kmsg.SASLAuthenticate
		return nil
	}
	header, err := protocol.ParseRequestHeader(r.frame.B)
	if err != nil {
		return err
	}
	if *c.clientID.Load() != string(header.ClientID) {
		c.clientID.Store(new(string(header.ClientID)))
	}
	r.key, r.version, r.correlationID, r.clientID = header.Key, header.Version, header.CorrelationID, *c.clientID.Load()
	switch {
	case r.tooNew() && r.key != kmsg.ApiVersions:
		return fmt.Errorf("the client sent %s v%d without agreeing on it; batchfit reads up to v%d",
			r.key.Name(), r.version, protocol.MaxVersion(r.key))
	case r.key == kmsg.SASLHandshake:
		err = c.noteHandshake(r, header)
	case r.key == kmsg.Produce:
		err = c.decodeProduce(r, header)
	}
	c.introduce(r, header)
	return err
}

// dispatch sends a request on if it needs no care and overtakes nothing. Otherwise it goes to the worker.
func (c *conn) dispatch(r *request) error {
	plain := c.isPlain(r, &c.readerRoom)
	c.mu.Lock()
	r.bytes = len(r.frame.B)
	c.bytesInHand += r.bytes
	c.requestsInHand++
	claimed := plain && !c.working && c.claim(r)
	c.mu.Unlock()
	if claimed {
		c.outbox.add(r)
		return nil
	}
	err := c.flush(&c.outbox, &c.readerRoom) // before the worker can write
	c.update(func() {
		c.inbox.push(r)
		c.startWorker()
	})
	return err
}

// isPlain reports whether a request can go up byte for byte, with others in flight.
func (c *conn) isPlain(r *request, room *room) bool {
	if c.sessionIsDue() || c.provisional.Load() && !r.authenticates() {
		return false
	}
	if r.produce != nil {
		return r.produce.isPlain(room, time.Now())
	}
	// Mending a batch sends requests, which must not fall into a sign-in.
	return !r.tooNew() && r.key != kmsg.SASLHandshake
}

// claim gives a request its place in the order of answers, and must be followed by its write. It fails if the
// request would overtake a batch that may have to be sent again. It needs mu.
func (c *conn) claim(r *request) bool {
	switch {
	case len(c.held) > 0, !r.expectsResponse() && c.producesAwaited > 0:
		return false
	case !r.expectsResponse():
		c.blindAt, c.blind = r.produce.sentAt, lostProduce{r.produce.request.Version, r.bytes}
		return true
	case r.produce != nil:
		c.producesAwaited++
		for pt := range r.produce.splittable() {
			c.session.Sending(&pt.PartitionBatch)
		}
	}
	r.users.Add(1)
	c.await(r)
	return true
}

// await needs mu.
func (c *conn) await(r *request) {
	if c.awaited.len() == 0 {
		c.stalls.response.begin()
	}
	c.awaited.push(r)
}

// finish ends a request of the client, answered or not.
func (c *conn) finish(r *request, room *room) {
	c.observe(r, room)
	r.response.Release()
	c.release(r)
}

func (c *conn) release(r *request) {
	if r.users.Add(-1) > 0 {
		return
	}
	r.frame.Release()
	r.memory.Release()
	c.update(func() {
		c.bytesInHand -= r.bytes
		c.requestsInHand--
	})
}
