// Package client is one client connection: it reads requests, gives each to its API's handler, and writes the
// responses in order.
package client

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/certs"
	"github.com/batchfit/batchfit/internal/consume"
	"github.com/batchfit/batchfit/internal/fetch"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/monitor"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/internal/route"
	"github.com/batchfit/batchfit/internal/socket"
)

const (
	handshakeTimeout = 10 * time.Second
	// lingerTimeout is how long the broker may make no progress once the client's requests have ended.
	lingerTimeout = 30 * time.Second
)

// Shared is what all connections use together.
type Shared struct {
	Config  *config.Config
	TLS     *certs.Source // nil unless the listeners use TLS
	Produce *produce.Shared
	Fetch   *fetch.Shared // nil without an offload store
	Monitor *monitor.Monitor
	Memory  Pools
}

// Conn is the life of a client connection and of the broker connection that serves it. The reader, on Serve's
// goroutine, reads requests; the driver moves them to the broker and their responses back.
type Conn struct {
	shared     *Shared
	route      route.Route
	socket     *socket.Conn
	brokerLink atomic.Pointer[broker.Link] // nil until the broker is dialled
	peer, host string
	openedAt   time.Time
	memory     accounts

	// ctx ends when the connection is closed.
	ctx    context.Context
	cancel context.CancelFunc
	// clientID is that of the latest request.
	clientID atomic.Pointer[string]
	// namesTopics is true if the latest Metadata request asked for certain topics.
	namesTopics atomic.Bool
	// metadataResponses counts them, and refreshedAt is the time of the latest in Unix nanoseconds.
	metadataResponses, refreshedAt atomic.Int64
	// brokersRequest is the proxy's own for this broker. It is nil before the broker is identified, and while it is under way.
	brokersRequest atomic.Pointer[kmsg.MetadataRequest]
	// readAhead holds the first bytes of the first request, if the route needed them.
	readAhead []byte
	sasl      authentication
	consumer  consume.Watcher
	// versions is the broker's response to the client's ApiVersions, until the broker is identified.
	versions atomic.Pointer[kmsg.ApiVersionsResponse]
	// stopped is true once no more requests are read, and gone once the client has closed its side.
	stopped, gone atomic.Bool
	// reading runs from the latest bytes of a request that is not complete, streaming while a response is passed on as
	// it arrives, and ending from when the client's requests have ended.
	reading, streaming, ending socket.Wait
	arrival                    arrival
}

// New returns a connection for Serve. Peer is the client's address, which behind a balancer is not the socket's.
func New(shared *Shared, client net.Conn, peer net.Addr, usesTLS bool, route route.Route) *Conn {
	if usesTLS {
		client = tls.Server(client, &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return shared.TLS.Server(), nil }})
	}
	c := &Conn{shared: shared, route: route, socket: socket.New(client), peer: peer.String(), openedAt: time.Now()}
	c.host, _, _ = net.SplitHostPort(c.peer)
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.memory = shared.Memory.open(c.ctx)
	c.clientID.Store(new(""))
	c.consumer.Consumers, c.consumer.Topics = &shared.Monitor.Diagnosis.Consumers, shared.Produce.Topics
	return c
}

// Serve returns when the connection is closed and all its batches are observed.
func (c *Conn) Serve() {
	defer c.Close()
	serverName, ok := c.handshake()
	if !ok {
		return
	}
	conn, err := c.route.Dial(c.ctx, route.Hello{ServerName: serverName, ClientID: c.firstClientID})
	if c.route.Entry() == route.OneBroker {
		c.shared.Monitor.ReachedBroker(c.host, c.route.Told())
	} else if c.isBootstrap() {
		defer c.shared.Monitor.Bootstraps.Left(c.host, c.peer)
	}
	if err != nil {
		c.failWith(observe.BrokerUnreachable, err)
		return
	}
	link := conn.Link(c.ctx)
	if c.brokerLink.Store(link); c.ctx.Err() != nil {
		return
	}
	d := newDriver(c, link)
	var receiver sync.WaitGroup
	receiver.Go(func() { c.guard(func() { c.brokerEnded(d.receive(), d) }) })
	c.guard(func() {
		newReader(c, d).run()
		c.windDown(d)
	})
	c.Close()
	receiver.Wait()
	c.guard(d.close)
	if c.gone.Load() {
		c.consumer.Closed(time.Now())
	}
	c.reportUnconfirmed(link) // those that were sent after the receiver had ended
}

// handshake completes the client's TLS handshake, before any of the proxy's credentials are used for it.
func (c *Conn) handshake() (serverName string, ok bool) {
	secured, ok := c.socket.Conn.(*tls.Conn)
	if !ok {
		return "", true
	}
	ctx, cancel := context.WithTimeout(c.ctx, handshakeTimeout)
	defer cancel()
	err := secured.HandshakeContext(ctx)
	serverName = secured.ConnectionState().ServerName
	switch record, plaintext := errors.AsType[tls.RecordHeaderError](err); {
	case err != nil && serverName != "" && !c.shared.TLS.Names(serverName):
		c.report(observe.TLSFailed, fmt.Errorf("TLS handshake with the client: %w; if it verifies the host, --tls-cert does not name %s, only %s", err, observe.Printable(observe.Text(serverName)), c.shared.TLS.DescribeNames()))
	case plaintext && frame.IsProxyHeader(record.RecordHeader[:]):
		c.report(observe.ProxyProtocol, c.unexpectedProxyHeader())
	case plaintext:
		c.report(observe.TLSFailed, errors.New("this port expects TLS, and the client sends plaintext; set its security.protocol to SSL or SASL_SSL"))
	case err != nil && !broker.HungUp(err): // probes of the port hang up
		c.report(observe.TLSFailed, fmt.Errorf("TLS handshake with the client: %w", err))
	}
	return serverName, err == nil
}

func (c *Conn) unexpectedProxyHeader() error {
	peer := socket.AddrPort(c.socket.RemoteAddr()).Addr()
	if c.shared.Config.ProxyProtocolPeers().Contains(peer) {
		return fmt.Errorf("%s sends a second PROXY header; have each balancer on the way read the one that it gets", peer)
	}
	return fmt.Errorf("%s sends a PROXY header, and is not in --proxy-protocol; list it there, or turn the PROXY protocol off in the balancer", peer)
}

// guard keeps a bug that one connection meets from ending the others.
func (c *Conn) guard(work func()) {
	defer func() {
		if cause := recover(); cause != nil {
			c.shared.Monitor.Fault(observe.Internal, c.peer, *c.clientID.Load(), fmt.Errorf("panic: %v\n%s", cause, debug.Stack()))
			c.Close()
		}
	}()
	work()
}

// windDown finishes the requests that were read, and waits until the broker has handled those with acks=0. The client's
// socket is first closed for writing: closing one with bytes unread resets it, and the client then loses what it had not
// yet read.
func (c *Conn) windDown(d *driver) {
	const lastResponses, lastRequests = time.Second, 250 * time.Millisecond
	c.stopped.Store(true)
	c.ending.Begin()
	d.waitUntil(c.ctx, d.isSettled)
	// Other requests, such as a Fetch, may wait for minutes, and lose nothing by being cut off.
	briefly, cancel := context.WithTimeout(c.ctx, lastResponses)
	defer cancel()
	d.waitUntil(briefly, d.isEmpty)

	if !c.gone.Load() {
		c.socket.CloseWrite()
		_ = c.socket.SetReadDeadline(time.Now().Add(lastRequests))
		_, _ = io.Copy(io.Discard, c.socket)
	}
	d.link.AwaitAcks0()
}

// brokerEnded closes the connection. It is a fault only if requests were lost: brokers close idle connections.
func (c *Conn) brokerEnded(err error, d *driver) {
	defer c.Close()
	d.responding.Lock() // another goroutine may be writing the broker's last response
	defer d.responding.Unlock()
	if c.ctx.Err() == nil && !c.gone.Load() && !c.streaming.Running() {
		c.consumer.BrokerClosed()
	}
	lost, inFlight := d.link.Oldest()
	if !d.link.HasResponded() && (inFlight || c.ctx.Err() == nil) {
		c.route.Unresponsive()
	}
	unconfirmed, latest := c.reportUnconfirmed(d.link)
	if unconfirmed > 0 {
		lost = latest
	}
	switch {
	case c.ctx.Err() != nil:
	case errors.Is(err, frame.ErrMalformed):
		c.report(observe.BadResponse, fmt.Errorf("from the broker: %w", err))
	case !lost.Acks0 && (!inFlight || c.stopped.Load() && d.isSettled()):
	case c.streaming.End(): // either side may have closed, and consumers do so in mid-response
	case d.explainClosing(lost):
	case lost.Acks0:
		c.report(observe.BrokerClosed, fmt.Errorf("the broker closed the connection, which is how it rejects a batch with acks=0; the %d records that it had not confirmed may be lost: %w", unconfirmed, err))
	default:
		c.report(observe.BrokerClosed, fmt.Errorf("the broker closed the connection without responding to %s v%d: %w", lost.Key.Name(), lost.Version, err))
	}
}

func (c *Conn) reportUnconfirmed(link *broker.Link) (records int, latest broker.Request) {
	if records, latest = link.TakeUnconfirmed(); records > 0 {
		c.shared.Monitor.Acks0InDoubt(c.identity(), records)
	}
	return records, latest
}

// Holding returns who the client is, and how much memory its connection holds.
func (c *Conn) Holding() (who observe.Client, bytes int) { return c.identity(), c.memory.held() }

// HasSlowBroker reports whether Watch has lately found a quota throttle or a slow broker. It is for the same goroutine.
func (c *Conn) HasSlowBroker() bool { return c.memory.slow }

func (c *Conn) identity() observe.Client {
	return observe.Client{ID: *c.clientID.Load(), Host: c.host, User: c.sasl.user()}
}

// Stop ends the connection once the requests already read are finished.
func (c *Conn) Stop() {
	if !c.stopped.Swap(true) {
		_ = c.socket.SetReadDeadline(time.Now())
	}
}

// Close ends the connection at once. It may be called many times, from any goroutine.
func (c *Conn) Close() {
	c.cancel()
	_ = c.socket.Close()
	if link := c.brokerLink.Load(); link != nil {
		_ = link.Close()
	}
}

// report logs and counts a fault, unless it only follows from the connection's end.
func (c *Conn) report(fault observe.Fault, err error) {
	if c.ctx.Err() == nil {
		c.shared.Monitor.Fault(fault, c.peer, *c.clientID.Load(), err)
	}
}

// failWith ends the connection at once. The fault applies unless the error names a more exact one.
func (c *Conn) failWith(fault observe.Fault, err error) {
	switch {
	case errors.Is(err, broker.ErrAuthentication):
		fault = observe.AuthenticationFailed
	case errors.Is(err, route.ErrAnotherCluster):
		fault = observe.AnotherCluster
	}
	c.report(fault, err)
	c.Close()
}

// Watch is called at every socket.TickInterval, and ends the connection if a peer has made no progress for its timeout.
// Pressed says that connections wait for memory: a client that holds some must then keep up a pace.
func (c *Conn) Watch(timeout time.Duration, pressed bool) {
	clientTimeout, brokerTimeout := timeout, timeout
	if pressed = pressed && c.memory.held() > frameAllowance; pressed {
		clientTimeout = min(timeout, paceWindow)
	}
	arrived, measured := c.arrival.tick()
	reading, writing, streaming := c.reading.Tick(nil), c.socket.Writing.Tick(c.socket), c.streaming.Tick(c.socket)
	linger := min(brokerTimeout, lingerTimeout)
	switch link, ending := c.brokerLink.Load(), c.ending.Tick(nil) >= linger; {
	case link != nil && !c.stopped.Load() && c.route.Misled():
		c.Stop()
	case reading >= clientTimeout:
		c.failWith(observe.ClientStalled, fmt.Errorf("the client has sent nothing for %s in the middle of a request", reading))
	case pressed && measured && arrived < leastPace*int(paceWindow/time.Second):
		c.failWith(observe.ClientStalled, fmt.Errorf("the client has sent only %d bytes in %s in the middle of a request, while others wait for the memory that it holds", arrived, paceWindow))
	case streaming >= brokerTimeout:
		c.failWith(observe.ClientStalled, fmt.Errorf("the client has not read any more of a large response, or the broker has not sent any, for %s (--stall-timeout)", streaming))
	case streaming >= clientTimeout && c.socket.Backlogged():
		c.failWith(observe.ClientStalled, fmt.Errorf("the client has not read any more of a large response for %s, while others wait for the memory that it holds", streaming))
	case c.streaming.Running():
	case writing >= clientTimeout:
		c.failWith(observe.ClientStalled, fmt.Errorf("the client has not read any of a response for %s", writing))
	case link != nil && !c.socket.Writing.Running(): // otherwise the broker may be waiting for the client too
		if ending {
			brokerTimeout = linger
		}
		if err := link.Stalled(brokerTimeout, ending); err != nil {
			c.failWith(observe.BrokerStalled, err)
		}
		c.memory.setSlow(link.Slow())
	}
}
