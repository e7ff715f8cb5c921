package proxy

import (
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

func (c *conn) readResponses() {
	frames := frame.NewReader(c.broker, frame.AnyLength)
	for {
		r, hold, err := c.readResponse(frames)
		if err != nil {
			c.brokerEnded(err)
			return
		}
		if err := c.route(r, hold); err != nil {
			_ = c.fail(observe.BadResponse, err)
			return
		}
	}
}

// readResponse reads the answer to the oldest awaited request. Behind is true if earlier answers are held.
func (c *conn) readResponse(frames *frame.Reader) (r *request, behind bool, err error) {
	id, err := frames.PeekCorrelationID()
	if err != nil {
		return nil, false, err
	}
	c.mu.Lock()
	r, behind = c.awaited.head, len(c.held) > 0
	c.mu.Unlock()
	if r == nil || r.correlationID != id {
		return nil, false, fmt.Errorf("%w: it answers request %d, which is not the one awaited", frame.ErrMalformed, id)
	}
	// Reading an answer never waits for memory, since only answers free it. It makes requests wait instead.
	r.answer, err = frames.Read(func(bytes int) error {
		if !r.own {
			r.memory.Seize(bytes)
		}
		return nil
	})
	return r, behind, err
}

// route passes an answer to the worker or to the client.
func (c *conn) route(r *request, hold bool) error {
	if r.key == kmsg.Produce {
		c.proxy.closings.answered(r.bytes)
	}
	if r.produce != nil {
		if err := c.takeAnswers(r); err != nil {
			return err
		}
		hold = hold || r.produce.needsMending()
	}
	relayed := !r.own && !hold
	if relayed {
		if err := c.relay(r, &c.responderRoom); err != nil {
			return err
		}
	}
	c.update(func() {
		c.awaited.pop()
		c.stalls.answer.begin()
		if r.produce != nil {
			c.producesAwaited--
		}
		if hold && !r.own {
			c.held = append(c.held, r)
			c.startWorker()
		}
	})
	if relayed {
		c.finish(r, &c.responderRoom)
	}
	return nil
}

// brokerEnded closes the connection. It is a fault only if requests were lost: brokers close idle connections.
func (c *conn) brokerEnded(err error) {
	c.mu.Lock()
	oldest := c.awaited.head
	lostAnswer := oldest != nil && (!c.stopped || oldest.own || oldest.produce != nil)
	lostBlind := !c.stopped && time.Since(c.blindAt) < time.Second
	lost := c.blind
	if lostAnswer && oldest.key == kmsg.Produce {
		lost = lostProduce{oldest.version, oldest.bytes}
		if oldest.produce != nil {
			lost.version = oldest.produce.request.Version
		}
	}
	c.mu.Unlock()

	switch {
	case c.ctx.Err() != nil:
	case errors.Is(err, frame.ErrMalformed):
		c.report(observe.BadResponse, fmt.Errorf("from the broker: %w", err))
	case (lostBlind || lostAnswer && oldest.key == kmsg.Produce) && c.explainClosing(lost):
	case lostAnswer:
		c.report(observe.BrokerClosed, fmt.Errorf("the broker closed the connection without answering %s v%d: %w", oldest.key.Name(), oldest.version, err))
	case lostBlind:
		c.report(observe.BrokerClosed, fmt.Errorf("the broker closed the connection, which is how it refuses a batch with acks=0: %w", err))
	}
	c.close()
}

// relay writes the broker's answer to the client: byte for byte, unless it names brokers or versions that the
// proxy cannot read.
func (c *conn) relay(r *request, room *room) error {
	if r.produce != nil {
		if c.review(r); r.produce.changed {
			c.respondMerged(r, room)
			return nil
		}
		c.observe(r, room)
	}
	changed, err := c.rewrite(r)
	if err != nil {
		return err
	}
	if changed != nil {
		c.respond(r, changed)
	} else {
		c.writeToClient(r.answer.B)
	}
	return nil
}

// rewrite returns the answer that the client must get, or nil if that is the broker's.
func (c *conn) rewrite(r *request) (kmsg.Response, error) {
	var resp kmsg.Response
	switch {
	case r.key == kmsg.ApiVersions:
		versions, err := protocol.DecodeAPIVersions(r.answer.B, r.version)
		if err != nil {
			return nil, err
		}
		c.noteVersions(versions)
		if protocol.LowerVersions(versions) {
			return versions, nil
		}
		return nil, nil
	case !protocol.CarriesAddresses(r.key, r.version):
		return nil, nil
	case r.produce != nil:
		resp = &r.produce.response
	default:
		resp = r.key.Response()
		resp.SetVersion(r.version)
		if err := protocol.DecodeResponse(r.answer.B, resp); err != nil {
			return nil, err
		}
	}
	if metadata, ok := resp.(*kmsg.MetadataResponse); ok {
		c.noteTopicIDs(metadata)
	}
	if c.proxy.cluster.Redirect(resp, c.host) {
		return resp, nil
	}
	return nil, nil
}

// respond writes an answer that the proxy made or changed.
func (c *conn) respond(r *request, resp kmsg.Response) {
	room := 0
	if r.answer != nil {
		room = len(r.answer.B)
	}
	out := buffer.Get(room)
	defer out.Release()
	out.B = protocol.AppendResponse(out.B, r.correlationID, resp)
	c.writeToClient(out.B)
}

// writeToClient does not end the connection if it fails: batches with acks=0 may still be in hand.
func (c *conn) writeToClient(frame []byte) {
	c.stalls.clientWrite.begin()
	defer c.stalls.clientWrite.end()
	if _, err := c.client.Write(frame); err != nil {
		c.update(func() { c.clientGone = true })
	}
}
