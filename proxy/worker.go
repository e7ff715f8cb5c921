package proxy

import (
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/protocol"
)

// staleAfter is how long a request may have waited in the inbox and still be sent after its client has gone.
// Any later, the client may have sent it again elsewhere, or ended the transaction that it belongs to.
const staleAfter = time.Second

// startWorker needs mu.
func (c *conn) startWorker() {
	if !c.working {
		c.working = true
		c.others.Go(func() { c.guard(c.work) })
	}
}

// work mends the held answers and handles the inbox, until both are empty. If it fails, the broker's connection
// is closed or about to be, and working stays true so that nothing more is sent.
func (c *conn) work() {
	for {
		c.mu.Lock()
		if c.closed || len(c.held) == 0 && c.inbox.len() == 0 {
			c.working = c.closed
			c.changed.Broadcast()
			c.mu.Unlock()
			return
		}
		var next *request
		if len(c.held) == 0 {
			next = c.inbox.pop()
		}
		c.mu.Unlock()

		var err error
		if next == nil {
			err = c.settle()
		} else {
			err = c.handle(next)
		}
		if err != nil {
			return
		}
	}
}

// handle sends one request from the inbox, or sees it to its end.
func (c *conn) handle(r *request) error {
	if c.isPlain(r, &c.workerRoom) && !c.isStale(r) && c.tryClaim(r) {
		return c.forward(r)
	}
	whole, err := c.prepare(r)
	switch {
	case err != nil:
	case c.isStale(r):
		c.abandoned = true
	case r.tooNew():
		c.respond(r, protocol.UnsupportedAPIVersions())
	case whole && c.tryClaim(r): // nothing is awaited, so the claim succeeds
		return c.forward(r)
	default:
		err = c.deliver(r)
	}
	c.finish(r, &c.workerRoom)
	return err
}

// prepare gets the connection to itself and looks up the limits. It reports whether the request goes up as it is.
func (c *conn) prepare(r *request) (whole bool, err error) {
	if err = c.settle(); err == nil {
		err = c.confirmBroker(r)
	}
	if err == nil {
		err = c.renewSession(r)
	}
	if err != nil || r.produce == nil {
		return true, err
	}
	p := r.produce
	if err := c.resolveTopicIDs(r); err != nil {
		return false, err
	}
	c.applyRules(r)
	if err := c.refresh(r, p.maxAge); err != nil {
		return false, err
	}
	return p.goesWhole(time.Now()) || p.repeatsPartition(), nil
}

func (c *conn) tryClaim(r *request) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r.produce != nil {
		r.produce.sentAt = time.Now()
	}
	return c.claim(r)
}

// isStale reports whether a request is dropped because nobody waits for it and it could do harm.
func (c *conn) isStale(r *request) bool {
	if !r.expectsResponse() {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.clientGone && (c.abandoned || r.produce != nil && time.Since(r.produce.readAt) > staleAfter)
}

// settle waits until the broker has answered everything, and the client has been given those answers.
func (c *conn) settle() error {
	c.mu.Lock()
	for !c.closed && c.awaited.len() > 0 {
		c.changed.Wait()
	}
	if c.closed {
		c.mu.Unlock()
		return errClosed
	}
	held := c.held
	c.held = nil
	c.mu.Unlock()
	return c.mend(held)
}

// sendOwn sends a frame that the worker made on behalf of r, under r's correlation id. The connection must be
// settled, and ownResponse must follow.
func (c *conn) sendOwn(r *request, key kmsg.Key, version int16, frame ...[]byte) (*request, error) {
	if err := c.renewSession(r); err != nil {
		return nil, err
	}
	own := &request{key: key, version: version, correlationID: r.correlationID, own: true, patience: max(r.patience, time.Second)}
	for _, slice := range frame {
		own.bytes += len(slice)
	}
	c.update(func() { c.await(own) })
	return own, c.writeToBroker(frame...)
}

func (c *conn) ownResponse(own *request) (*buffer.Buffer, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.awaited.len() > 0 {
		if c.closed {
			return nil, errClosed
		}
		c.changed.Wait()
	}
	if c.stopped {
		c.stalls.ending.begin()
	}
	return own.response, nil
}
