package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/socket"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/internal/upstream"
)

// errClosed ends work on a connection whose end has been dealt with already.
var errClosed = errors.New("the connection is closed")

// conn is one client connection and the broker connection that serves it. Up to three goroutines run it:
//
//   - The reader (requests.go) reads the client's requests. One that is known to fit, it writes to the broker.
//   - The responder (responses.go) reads the broker's answers and writes them to the client.
//   - The worker (worker.go) exists only while there is more to do: a limit to look up, a batch to split, a
//     refusal to mend. Meanwhile the reader leaves requests in the inbox, and so notices if the client goes.
//
// A request moves inbox -> awaited -> held, and skips the first and the last on the common path.
type conn struct {
	proxy    *Proxy
	client   *socket.Conn
	broker   *socket.Conn // set once, under mu, before the responder starts
	peer     string
	host     string // the advertised host
	peerHost string
	openedAt time.Time

	// ctx ends when the connection is closed.
	ctx    context.Context
	cancel context.CancelFunc
	others sync.WaitGroup // the responder and the worker

	upstream *upstream.Conn
	renewAt  atomic.Pointer[time.Time]
	// provisional is true while the broker may not be the one that the port stands for.
	provisional atomic.Bool

	// clientID is the client id of the latest request.
	clientID atomic.Pointer[string]
	stalls   stalls

	session *split.Session
	// Each goroutine decompresses in its own room, so that none waits for another.
	readerRoom, responderRoom, workerRoom room

	outbox       outbox       // the reader's
	introduction introduction // the reader's
	bareTokens   int          // the reader's: how many SASL tokens come next
	// deferred holds answers that wait for those that came with them. It is the responder's, and nil when nothing is awaited.
	deferred  *buffer.Buffer
	abandoned bool // the worker's: a batch was left undelivered because the client had gone

	mu      sync.Mutex // guards the rest
	changed sync.Cond  // broadcast when any of the rest changes
	inbox   queue      // read, but not yet sent
	awaited queue      // sent; removed once the answer is written or held
	held    []*request // answered, but kept back until the first of them is mended
	working bool
	// producesAwaited counts the client's Produce requests in awaited.
	producesAwaited int
	// bytesInHand and requestsInHand count what has been read and not yet finished with.
	bytesInHand, requestsInHand int
	// mutedUntil is when the broker's latest quota throttle ends.
	mutedUntil time.Time
	// blind is the request that last went up with acks=0, at blindAt.
	blind    lostProduce
	blindAt  time.Time
	versions *brokerVersions

	stopped    bool // no more requests are read
	clientGone bool
	closed     bool
}

func newConn(p *Proxy, client net.Conn) *conn {
	if p.tls != nil {
		client = tls.Server(client, &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return p.tls.Server(), nil }})
	}
	c := &conn{proxy: p, client: socket.New(client), peer: client.RemoteAddr().String(), host: p.advertisedHost(client), openedAt: time.Now()}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.changed.L, c.peerHost = &c.mu, tcpAddr(client.RemoteAddr()).IP.String()
	c.readerRoom, c.responderRoom, c.workerRoom = c.newRoom(), c.newRoom(), c.newRoom()
	c.session = p.ledger.NewSession()
	c.clientID.Store(new(""))
	return c
}

// serve is the reader's goroutine. It returns when the others have.
func (c *conn) serve() {
	if c.greet() && c.dial() {
		c.others.Go(func() { c.guard(c.readResponses) })
		c.guard(c.readRequests)
		c.windDown()
	}
	c.others.Wait()
	c.close()
	c.guard(c.discardNoResponse)
	for _, room := range []*room{&c.readerRoom, &c.responderRoom, &c.workerRoom} {
		room.Release() // nothing is left, unless a goroutine panicked
	}
}

func (c *conn) port() int { return tcpAddr(c.client.LocalAddr()).Port }

func (c *conn) dial() bool {
	brokers := c.proxy.cluster
	var broker *upstream.Conn
	var err error
	bootstrap := c.port() == portOf(c.proxy.listeners[0])
	if !bootstrap {
		broker, err = brokers.DialPort(c.ctx, c.port())
		c.provisional.Store(err != nil && brokers.DemandsSASL())
	}
	if bootstrap || c.provisional.Load() {
		broker, err = brokers.DialAny(c.ctx)
	}
	if errors.Is(err, upstream.ErrAuthentication) {
		c.report(observe.AuthenticationFailed, err)
		return false
	} else if err != nil {
		c.report(observe.BrokerUnreachable, err)
		return false
	}
	c.renewAt.Store(new(broker.RenewAt))
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		_ = broker.Close()
		return false
	}
	c.broker, c.upstream = socket.New(broker.Conn), broker
	return true
}

// guard keeps a bug that one connection meets from ending the others.
func (c *conn) guard(work func()) {
	defer func() {
		if cause := recover(); cause != nil {
			c.proxy.fault(observe.Internal, c.peer, *c.clientID.Load(), fmt.Errorf("panic: %v\n%s", cause, debug.Stack()))
			c.close()
		}
	}()
	work()
}

// windDown sees the requests in hand through once no more are read. Sockets are closed for writing first:
// closing one with bytes unread resets it, and the peer then loses what it had not yet read.
func (c *conn) windDown() {
	const lastResponses, lastRequests = time.Second, 250 * time.Millisecond
	c.stalls.ending.begin()
	c.mu.Lock()
	c.stopped = true
	for !c.closed && (c.working || c.producesAwaited > 0) {
		c.changed.Wait()
	}
	// Other requests, such as a Fetch, may wait for minutes, and lose nothing by being cut off.
	c.waitUntil(time.Now().Add(lastResponses), func() bool { return c.awaited.len() == 0 })
	gone, blind := c.clientGone, time.Since(c.blindAt) < lingerTimeout
	c.mu.Unlock()

	if !gone {
		c.client.CloseWrite()
		_ = c.client.SetReadDeadline(time.Now().Add(lastRequests))
		_, _ = io.Copy(io.Discard, c.client)
	}
	if blind {
		c.broker.CloseWrite()
		<-c.ctx.Done() // the broker closes its side when it has read everything
	}
	c.close()
}

// waitUntil waits, with mu held, until done is true, the deadline has passed or the connection is closed.
func (c *conn) waitUntil(deadline time.Time, done func() bool) {
	if done() || !time.Now().Before(deadline) {
		return
	}
	alarm := time.AfterFunc(time.Until(deadline), func() { c.update(func() {}) })
	defer alarm.Stop()
	for !c.closed && !done() && time.Now().Before(deadline) {
		c.changed.Wait()
	}
}

// update makes a change under mu and wakes whoever waits for one.
func (c *conn) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.changed.Broadcast()
}

// stopReading ends the connection once the requests already read are finished.
func (c *conn) stopReading() {
	c.update(func() {
		if !c.stopped {
			c.stopped = true
			_ = c.client.SetReadDeadline(time.Now())
		}
	})
}

// report logs and counts a fault, unless it is only the echo of the connection's end.
func (c *conn) report(fault observe.Fault, err error) {
	if c.ctx.Err() == nil {
		c.proxy.fault(fault, c.peer, *c.clientID.Load(), err)
	}
}

// fail ends the connection at once, for a fault. It returns errClosed.
func (c *conn) fail(fault observe.Fault, err error) error {
	c.report(fault, err)
	c.close()
	return errClosed
}

// close ends the connection at once. It may be called many times, from any goroutine.
func (c *conn) close() {
	c.cancel()
	c.update(func() {
		c.closed = true
		_ = c.client.Close()
		if c.broker != nil {
			_ = c.broker.Close()
		}
	})
}

// discardNoResponse accounts for what was left when all the goroutines had ended.
func (c *conn) discardNoResponse() {
	for _, r := range slices.Concat(c.held, c.awaited.all(), c.inbox.all()) {
		if !r.own {
			c.finish(r, &c.readerRoom)
		}
	}
}
