package proxy

import (
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// maxResponseBytes bounds an answer that has to be held whole. Only Metadata and ShareFetch come near it.
const maxResponseBytes = 512 << 20

func (c *conn) readResponses() {
	frames := frame.NewReader(c.broker, frame.AnyLength)
	var err error
	for err == nil {
		err = c.readResponse(frames)
	}
	c.writeToClient(nil)
	c.brokerEnded(err)
}

// readResponse reads the answer to the oldest awaited request, and passes it to the worker or to the client.
func (c *conn) readResponse(frames *frame.Reader) error {
	if err := frames.Wait(); err != nil {
		return err
	}
	c.mu.Lock()
	r, hold, more := c.awaited.head, len(c.held) > 0, c.awaited.len() > 1
	c.mu.Unlock()
	var length int
	var id int32
	var err error
	if frames.Bare = r != nil && r.bare; !frames.Bare {
		length, id, err = frames.Peek()
	}
	switch {
	case err != nil:
		return err
	case r == nil || r.correlationID != id:
		return fmt.Errorf("%w: it answers request %d, which is not the one awaited", frame.ErrMalformed, id)
	case length >= streamFrom && !hold && r.streams():
		if err := c.stream(r, frames, length); err != nil {
			return err
		}
		c.responded(r, false)
		return nil
	case length > maxResponseBytes:
		return fmt.Errorf("%w: it answers %s with %d bytes", frame.ErrMalformed, r.key.Name(), length)
	}

	// Reading an answer never waits for memory, since only answers free it. It makes requests wait instead.
	r.response, err = frames.Read(func(bytes int) error {
		if !r.own && bytes > smallRequest {
			r.memory.Seize(bytes)
		}
		return nil
	})
	if err != nil {
		return err
	}
	if r.key == kmsg.Produce {
		c.proxy.closings.responded(r.bytes)
	}
	if r.produce != nil {
		err = c.takeResponses(r)
		hold = hold || r.produce.needsMending()
	}
	switch {
	case err != nil:
	case r.own || hold:
		c.writeToClient(nil)
	default:
		err = c.relay(r, &c.responderRoom, more && length < streamFrom && frames.HasFrame())
	}
	if err != nil {
		return fmt.Errorf("%w: %w", frame.ErrMalformed, err)
	}
	c.responded(r, hold)
	return nil
}

// responded takes the oldest request off those awaited.
func (c *conn) responded(r *request, hold bool) {
	own := r.own
	c.mu.Lock()
	c.awaited.pop()
	c.stalls.response.begin()
	if r.produce != nil {
		c.producesAwaited--
	}
	if hold && !own {
		c.held = append(c.held, r)
		c.startWorker()
	}
	c.changed.Broadcast()
	c.mu.Unlock()
	if !hold && !own {
		c.finish(r, &c.responderRoom)
	}
}

// brokerEnded closes the connection. It is a fault only if requests were lost: brokers close idle connections.
func (c *conn) brokerEnded(err error) {
	c.mu.Lock()
	oldest := c.awaited.head
	lostResponse := oldest != nil && (!c.stopped || oldest.own || oldest.produce != nil)
	lostBlind := !c.stopped && time.Since(c.blindAt) < time.Second
	lost := c.blind
	if lostResponse && oldest.key == kmsg.Produce {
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
	case (lostBlind || lostResponse && oldest.key == kmsg.Produce) && c.explainClosing(lost):
	case c.stalls.stream.end(): // either side may have closed, and consumers do so in mid-answer
	case lostResponse:
		c.report(observe.BrokerClosed, fmt.Errorf("the broker closed the connection without answering %s v%d: %w", oldest.key.Name(), oldest.version, err))
	case lostBlind:
		c.report(observe.BrokerClosed, fmt.Errorf("the broker closed the connection, which is how it refuses a batch with acks=0: %w", err))
	}
	c.close()
}

// relay writes the broker's answer to the client: byte for byte, unless it names brokers or versions that the
// proxy cannot read. With more, the next answer is at hand, and this one may wait for it.
func (c *conn) relay(r *request, room *room, more bool) error {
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
	switch {
	case changed != nil:
		c.respond(r, changed)
	case more:
		c.deferToClient(r.response.B)
	default:
		c.writeToClient(r.response.B)
	}
	return nil
}

// rewrite returns the answer that the client must get, or nil if that is the broker's.
func (c *conn) rewrite(r *request) (kmsg.Response, error) {
	var resp kmsg.Response
	switch {
	case r.key == kmsg.ApiVersions:
		versions, err := protocol.DecodeAPIVersions(r.response.B, r.version)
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
		if err := protocol.DecodeResponse(r.response.B, resp); err != nil {
			return nil, err
		}
	}
	if metadata, ok := resp.(*kmsg.MetadataResponse); ok {
		c.proxy.topics.NameAll(metadata)
	}
	if c.proxy.cluster.Redirect(resp, c.host) {
		return resp, nil
	}
	return nil, nil
}
