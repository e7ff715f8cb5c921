package proxy

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/batchfit/batchfit/internal/socket"
)

var errLoop = errors.New("the proxy dials itself in a loop")

type loop struct {
	err error
	at  time.Time
}

// checkLoop fails if an accepted connection is one that the proxy itself has made to a destination.
func (p *Proxy) checkLoop(conn net.Conn, destination netip.AddrPort) error {
	tracked, ok := p.network.(*socket.Tracked)
	if !ok || !tracked.Dialled(socket.AddrPort(conn.RemoteAddr()), destination) {
		return nil
	}
	err := fmt.Errorf("%w: %s is its own port; correct --brokers, or give the broker's real address in --broker-map", errLoop, destination)
	if p.config.Transparent && destination != socket.AddrPort(conn.LocalAddr()) {
		err = fmt.Errorf("%w: its connection to %s was redirected too; it runs as uid %d, which \"batchfit redirect --skip-uid\" must name, and no client may share", errLoop, destination, os.Geteuid())
	}
	p.latestLoop.Store(&loop{err, time.Now()})
	return err
}

// orLoop replaces a failure to reach the brokers with a recent loop, which the probe sees only as a closed connection.
func (p *Proxy) orLoop(failure error) error {
	const recent = 15 * time.Second
	if l := p.latestLoop.Load(); failure != nil && l != nil && time.Since(l.at) < recent {
		return l.err
	}
	return failure
}
