package proxy

import (
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/protocol"
)

// Frames that arrived together leave together: a write costs far more than the bytes in it.

// outbox holds claimed requests that are not yet written. Its goroutine flushes it before it waits for anything.
type outbox struct {
	requests []*request
	frames   [][]byte
}

func (o *outbox) add(r *request) {
	o.requests, o.frames = append(o.requests, r), append(o.frames, r.frame.B)
}

// flush writes the requests of an outbox to the broker, unchanged.
func (c *conn) flush(o *outbox, room *room) error {
	if len(o.requests) == 0 {
		return nil
	}
	err := c.writeToBroker(o.frames...)
	for _, r := range o.requests {
		switch {
		case r.produce == nil: // its answer may take minutes, and must not keep others waiting for the overdraft
			r.memory.Release()
			c.release(r)
		case r.expectsResponse():
			c.release(r)
		default:
			r.produce.sentBlind = err == nil
			c.finish(r, room)
		}
	}
	clear(o.requests)
	clear(o.frames)
	o.requests, o.frames = o.requests[:0], o.frames[:0]
	return err
}

// forward writes one claimed request for the worker.
func (c *conn) forward(r *request) error {
	var o outbox
	o.add(r)
	return c.flush(&o, &c.workerRoom)
}

// writeToBroker leaves the connection open if it fails, so that the responder can pass on the broker's last
// answers before it meets the same end.
func (c *conn) writeToBroker(frames ...[]byte) error {
	c.stalls.brokerWrite.begin()
	defer c.stalls.brokerWrite.end()
	if c.broker.WriteAll(frames...) != nil {
		return errClosed
	}
	return nil
}

// respond writes an answer that the proxy made or changed.
func (c *conn) respond(r *request, resp kmsg.Response) {
	size := 0
	if r.response != nil {
		size = len(r.response.B)
	}
	out := buffer.Get(size)
	defer out.Release()
	out.B = protocol.AppendResponse(out.B, r.correlationID, resp)
	c.writeToClient(out.B)
}

// deferToClient keeps an answer for the next write.
func (c *conn) deferToClient(frame []byte) {
	if c.deferred == nil {
		c.deferred = buffer.Get(len(frame))
	}
	c.deferred.Grow(len(frame))
	c.deferred.B = append(c.deferred.B, frame...)
}

// writeToClient writes the deferred answers, and then frame, which may be empty. It does not end the connection if
// it fails: batches with acks=0 may still be in hand.
func (c *conn) writeToClient(frame []byte) {
	var deferred []byte
	if c.deferred != nil {
		deferred = c.deferred.B
	} else if len(frame) == 0 {
		return
	}
	c.stalls.clientWrite.begin()
	if c.client.WriteAll(deferred, frame) != nil {
		c.update(func() { c.clientGone = true })
	}
	c.stalls.clientWrite.end()
	if c.deferred != nil {
		c.deferred.Release()
		c.deferred = nil
	}
}
