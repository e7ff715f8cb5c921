package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/batchfit/batchfit/internal/client"
	"github.com/batchfit/batchfit/internal/ingress"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/redirect"
	"github.com/batchfit/batchfit/internal/route"
	"github.com/batchfit/batchfit/internal/socket"
)

const (
	// A broker's client speaks first, and may take as long as the broker would allow (connections.max.idle.ms). Any other server
	// may be the one to speak first, so its client is not kept waiting.
	brokerPatience, otherPatience = 10 * time.Minute, time.Second
	// passDialTimeout leaves it to most clients to give up first.
	passDialTimeout = 30 * time.Second
	// passReview is how often a connection that passes unread is looked at again, and passLinger how long it may go on once
	// the proxy stops.
	passReview, passLinger = 2 * time.Second, time.Second
)

// serveRedirected serves a connection with --transparent. KeepOpen takes over closing it from the end of accepting.
func (p *Proxy) serveRedirected(conn net.Conn, keepOpen func() bool) {
	destination, err := redirect.OriginalDestination(conn)
	if errors.Is(err, redirect.ErrNotRedirected) {
		if err = p.checkLoop(conn, socket.AddrPort(conn.LocalAddr())); err == nil {
			if ingress.Sniff(conn, otherPatience) == ingress.Silent { // probes of the port say nothing
				return
			}
			err = fmt.Errorf("%w, so it has no destination; with --transparent, clients keep the brokers' own address, and \"batchfit redirect\" brings them here", redirect.ErrNotRedirected)
		}
	} else if err == nil {
		err = p.checkLoop(conn, destination)
	}
	if err != nil {
		p.turnAway(conn.RemoteAddr(), err)
		return
	}

	p.hasRedirected.Store(true)
	var r route.Route
	address, patience := p.redirected.Broker(p.accepting, destination), otherPatience
	if address != "" {
		patience = brokerPatience
	}
	speaks := ingress.Sniff(conn, patience)
	readable := speaks != ingress.TLS || p.shared.TLS != nil && !p.cluster.RequiresTLS()
	switch {
	case address != "" && speaks == ingress.Silent:
		return
	case address != "" && readable:
		r = p.redirected.Route(address, destination)
	case speaks == ingress.Kafka:
		r = p.redirected.Identify(p.accepting, destination)
	}
	switch {
	case !keepOpen():
	case r != nil:
		// --tls-client-ca is how clients are held to account, so plaintext is no way around it.
		p.serveKafka(client.New(&p.shared, conn, conn.RemoteAddr(), speaks == ingress.TLS || p.config.TLSClientCA != "", r))
	default:
		p.passThrough(conn, destination, address, speaks, readable && speaks != ingress.Other)
	}
}

// passThrough joins a connection to its destination. Address is that of a broker of the cluster, or "". If the proxy
// couldRead the connection, it ends once the destination turns out to be such a broker, so that the client's next one is served.
func (p *Proxy) passThrough(conn net.Conn, destination netip.AddrPort, address string, speaks ingress.Protocol, couldRead bool) {
	reason, m := observe.PassedOther, p.shared.Monitor
	switch speaks {
	case ingress.TLS:
		reason = observe.PassedTLS
	case ingress.Kafka:
		reason = observe.PassedKafka
	}
	upstream, err := p.dialDestination(p.accepting, destination, address)
	if err != nil {
		if p.accepting.Err() == nil {
			m.Fault(observe.DestinationUnreachable, conn.RemoteAddr().String(), "", err)
		}
		return
	}
	m.Passed(reason, destination.String())
	joined := make(chan struct{})
	go func() {
		defer close(joined)
		socket.Join(socket.New(conn), socket.New(upstream))
	}()
	ticker := time.NewTicker(passReview)
	defer ticker.Stop()
	for passing := true; passing; {
		select {
		case <-joined:
			return
		case <-p.accepting.Done():
			passing = false
		case <-ticker.C:
			m.Diagnosis.Passed(reason, destination.String(), time.Now())
			passing = !couldRead || !p.redirected.HasBecomeBroker(p.accepting, destination)
		}
	}
	deadline := time.Now().Add(passLinger)
	_, _ = conn.SetDeadline(deadline), upstream.SetDeadline(deadline)
	<-joined
}

func (p *Proxy) dialDestination(ctx context.Context, destination netip.AddrPort, brokerAddress string) (net.Conn, error) {
	if brokerAddress != "" {
		return p.dialer.Connect(ctx, brokerAddress, destination.String())
	}
	ctx, cancel := context.WithTimeout(ctx, passDialTimeout)
	defer cancel()
	return p.network.DialContext(ctx, "tcp", destination.String())
}

// awaitRedirected warns for as long as no connection has been redirected. The proxy lacks the right to read the rules.
func (p *Proxy) awaitRedirected(ctx context.Context) {
	const patience = 30 * time.Second
	for wait, warned := patience, false; ; wait, warned = time.Second, true {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
		some := p.hasRedirected.Load()
		if p.shared.Monitor.Diagnosis.Redirected(some, time.Now()); some {
			return
		}
		if !warned {
			p.log.Warn().Msg("no connection has been redirected here; if a client is running, check --ports, --to and --skip-uid of \"batchfit redirect\", and that the client runs as another user")
		}
	}
}

// isJournaled reports whether the journal has entries of a cluster. It gives a journal that is being read a moment.
func (p *Proxy) isJournaled(clusterID string) bool {
	const step, steps = 50 * time.Millisecond, 100
	for i := 0; i < steps && p.journal != nil && p.journal.Ready() != nil && !p.stopping.Load(); i++ {
		time.Sleep(step)
	}
	return p.shared.Produce.Ledger.JournaledCluster() == clusterID
}
