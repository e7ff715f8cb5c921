package proxy

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

const (
	maxRequestBytes = 128 << 20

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
	produce       *produce // nil for other APIs
	// own is true of a request that the worker made. It has no frame, and its answer goes to the worker.
	own bool
	// patience is how long the broker may rightly take to answer, or 0 if there is no telling.
	patience time.Duration

	frame *buffer.Buffer
	// users counts who needs frame: whoever will finish the request, and a goroutine that is writing it.
	users  atomic.Int32
	answer *buffer.Buffer // set while the request is held, or for the worker
	next   *request
}

func (r *request) expectsAnswer() bool { return r.produce == nil || r.produce.request.Acks != 0 }

// tooNew reports whether the proxy would have to read a version that it does not know.
func (r *request) tooNew() bool { return r.version > protocol.MaxVersion(r.key) }

func (c *conn) readRequests() {
	frames := frame.NewReader(c.client, maxRequestBytes)
	for c.waitForRoom() {
		f, err := frames.Read()
		if err != nil {
			c.readFailed(err)
			return
		}
		r, err := c.parse(f)
		if err != nil {
			f.Release()
			c.report(observe.BadRequest, err)
			return
		}
		if c.dispatch(r) != nil {
			return
		}
	}
}

func (c *conn) waitForRoom() (goOn bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for !c.closed && !c.stopped && (c.bytesInHand >= maxBytesInHand || c.requestsInHand >= maxRequestsInHand) {
		c.changed.Wait()
	}
	return !c.closed && !c.stopped
}

func (c *conn) readFailed(err error) {
	malformed := errors.Is(err, frame.ErrMalformed)
	if malformed || errors.Is(err, io.ErrUnexpectedEOF) {
		c.report(observe.BadRequest, fmt.Errorf("from the client: %w", err))
	}
	c.update(func() { c.clientGone = c.clientGone || !malformed && !c.stopped })
}

func (c *conn) parse(f *buffer.Buffer) (*request, error) {
	header, err := protocol.ParseRequestHeader(f.B)
	if err != nil {
		return nil, err
	}
	if *c.clientID.Load() != string(header.ClientID) {
		c.clientID.Store(new(string(header.ClientID)))
	}
	r := &request{key: header.Key, version: header.Version, correlationID: header.CorrelationID, clientID: *c.clientID.Load(), frame: f}
	r.users.Store(1)
	switch {
	case r.tooNew() && r.key != kmsg.ApiVersions:
		return nil, fmt.Errorf("the client sent %s v%d without agreeing on it; batchfit reads up to v%d",
			r.key.Name(), r.version, protocol.MaxVersion(r.key))
	case r.key == kmsg.Produce:
		if r.produce, err = decodeProduce(f.B, header, c.proxy.topics); err != nil {
			return nil, err
		}
		r.patience = r.produce.patience()
	}
	return r, nil
}

// dispatch sends a request on if it needs no care and overtakes nothing. Otherwise it goes to the worker.
func (c *conn) dispatch(r *request) error {
	plain := c.isPlain(r, time.Now())
	c.mu.Lock()
	c.bytesInHand += len(r.frame.B)
	c.requestsInHand++
	if c.working || !plain || !c.claim(r) {
		c.inbox.push(r)
		c.startWorker()
		c.mu.Unlock()
		return nil
	}
	c.mu.Unlock()
	return c.forward(r)
}

// isPlain reports whether a request can go up byte for byte, with others in flight.
func (c *conn) isPlain(r *request, now time.Time) bool {
	if r.produce != nil {
		return r.produce.isPlain(c.proxy.config.Mode, now)
	}
	// Mending a batch sends requests, which must not fall into a sign-in.
	return !r.tooNew() && r.key != kmsg.SASLHandshake
}

// claim gives a request its place in the order of answers, and must be followed by forward. It fails if the
// request would overtake a batch that may have to be sent again. It needs mu.
func (c *conn) claim(r *request) bool {
	switch {
	case len(c.held) > 0, !r.expectsAnswer() && c.producesAwaited > 0:
		return false
	case !r.expectsAnswer():
		c.blindAt = r.produce.sentAt
		return true
	case r.produce != nil:
		c.producesAwaited++
	}
	r.users.Add(1)
	c.await(r)
	return true
}

// await needs mu.
func (c *conn) await(r *request) {
	if c.awaited.len() == 0 {
		c.stalls.answer.begin()
	}
	c.awaited.push(r)
}

// forward writes a claimed request to the broker unchanged.
func (c *conn) forward(r *request) error {
	answered := r.expectsAnswer()
	err := c.writeToBroker(r.frame.B)
	if answered {
		c.release(r)
	} else {
		r.produce.sentBlind = err == nil
		c.finish(r)
	}
	return err
}

// writeToBroker leaves the connection open if it fails, so that the responder can pass on the broker's last
// answers before it meets the same end.
func (c *conn) writeToBroker(frame []byte) error {
	c.stalls.brokerWrite.begin()
	defer c.stalls.brokerWrite.end()
	if _, err := c.broker.Write(frame); err != nil {
		return errClosed
	}
	return nil
}

// finish ends a request of the client, answered or not.
func (c *conn) finish(r *request) {
	c.observe(r)
	r.answer.Release()
	c.release(r)
}

func (c *conn) release(r *request) {
	if r.users.Add(-1) > 0 {
		return
	}
	bytes := len(r.frame.B)
	r.frame.Release()
	c.update(func() {
		c.bytesInHand -= bytes
		c.requestsInHand--
	})
}
