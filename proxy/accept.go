package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/admin"
	"github.com/batchfit/batchfit/internal/client"
	"github.com/batchfit/batchfit/internal/ingress"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/route"
	"github.com/batchfit/batchfit/internal/socket"
)

// accept serves one port until it is closed.
func (p *Proxy) accept(listener net.Listener, conns *sync.WaitGroup) {
	const firstPause, longestPause = 5 * time.Millisecond, time.Second
	pause := firstPause
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // such as running out of file descriptors, which passes
			p.shared.Monitor.Fault(observe.AcceptFailed, "", "", err)
			time.Sleep(pause)
			pause = min(2*pause, longestPause)
			continue
		}
		pause = firstPause

		if err := p.admit(); err != nil {
			p.shared.Monitor.Fault(observe.TooManyConnections, conn.RemoteAddr().String(), "", err)
			_ = conn.Close()
			continue
		}
		p.shared.Monitor.Metrics.Connected()
		conns.Go(func() {
			p.serve(conn, portOf(listener))
			_ = conn.Close()
			p.clients.Add(-1)
			p.shared.Monitor.Metrics.Disconnected()
		})
	}
}

// admit keeps descriptors for the admin server, so that probes and scrapes work however many clients come.
func (p *Proxy) admit() error {
	const ownFiles = 32 // the log, the poller, the cluster's probe, DNS, and files that are read again
	limit, forSockets := socket.Descriptors()
	// Each port also takes one for a connection that it is turning away, and each client one for its broker.
	most := max((forSockets-2*len(p.listeners)-admin.MaxConnections-ownFiles)/2, limit/32)
	p.mu.Lock()
	defer p.mu.Unlock()
	switch clients := int(p.clients.Load()); {
	case clients >= p.config.MaxConnections:
		return fmt.Errorf("%d clients are connected, as many as --max-connections allows", clients)
	case clients >= most:
		return fmt.Errorf("%d clients are connected, as many as the limit of %d open files allows; raise it (ulimit -n, or LimitNOFILE)", clients, limit)
	}
	p.clients.Add(1)
	return nil
}

// serve returns when a connection to a port has ended.
func (p *Proxy) serve(conn net.Conn, port int) {
	// Until the connection has a route, none of its requests has been read, so stopping can simply close it.
	keepOpen := context.AfterFunc(p.accepting, func() { _ = conn.Close() })
	defer keepOpen()
	ends, err := p.gate.Admit(conn)
	if err == nil && p.redirected != nil {
		p.serveRedirected(conn, keepOpen)
		return
	}
	if err == nil {
		err = p.checkLoop(conn, socket.AddrPort(conn.LocalAddr()))
	}
	switch {
	case p.accepting.Err() != nil, errors.Is(err, ingress.ErrHealthCheck):
	case err != nil:
		p.turnAway(ends.Client, err)
	case keepOpen():
		p.serveKafka(client.New(&p.shared, conn, ends.Client, p.shared.TLS != nil, p.routeFor(port, ends.Dialled)))
	}
}

func (p *Proxy) serveKafka(c *client.Conn) {
	p.mu.Lock()
	p.conns[c] = struct{}{}
	p.mu.Unlock()
	defer context.AfterFunc(p.accepting, c.Stop)()
	c.Serve()
	p.mu.Lock()
	delete(p.conns, c)
	p.mu.Unlock()
}

func (p *Proxy) turnAway(peer net.Addr, err error) {
	fault := observe.NotRedirected
	switch {
	case errors.Is(err, ingress.ErrHeader):
		fault = observe.ProxyProtocol
	case errors.Is(err, ingress.ErrNotAllowed):
		fault = observe.NotAllowed
	case errors.Is(err, errLoop):
		fault = observe.Loop
	}
	p.shared.Monitor.Fault(fault, peer.String(), "", err)
}

// openRoutes chooses how clients tell the brokers apart, once the ports are open.
func (p *Proxy) openRoutes() {
	cfg, port := &p.config, portOf(p.listeners[0])
	switch advertised := cmp.Or(cfg.AdvertisePort, port); {
	case cfg.Transparent:
		p.redirected = route.NewRedirected(p.cluster, p.isJournaled)
	case cfg.SNIHost != "":
		names := route.NewNames(p.cluster, &cfg.Network, advertised)
		p.routeFor = func(int, net.Addr) route.Route { return names.Route() }
	default:
		ports := route.NewPorts(p.cluster, port, advertised, cfg.BrokerPorts)
		p.slots, p.routeFor = ports.Slots, func(port int, dialled net.Addr) route.Route { return ports.Route(port, p.advertisedHost(dialled)) }
	}
}

// advertisedHost returns the host under which a client is told to find the brokers.
func (p *Proxy) advertisedHost(dialled net.Addr) string {
	if p.config.AdvertiseHost != "" {
		return p.config.AdvertiseHost
	}
	if socket.AddrPort(p.listeners[0].Addr()).Addr().IsUnspecified() {
		return socket.AddrPort(dialled).Addr().String()
	}
	host, _, _ := net.SplitHostPort(p.config.Listen)
	return host
}
