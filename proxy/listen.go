package proxy

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/admin"
	"github.com/batchfit/batchfit/internal/client"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/socket"
)

// A free range is sought below the ports that systems hand to outgoing connections.
const (
	freeRangeFrom, freeRangeTo = 20000, 32000
	freeRangeTries             = 50
)

// listenOnRange opens an address and the n ports above it. All are opened at the start because Java clients
// before 4.0 return to a broker's port after a restart, never to the bootstrap address.
func listenOnRange(network socket.Network, address string, n int) ([]net.Listener, error) {
	host, portText, _ := net.SplitHostPort(address) // checked with the settings
	port, _ := strconv.Atoi(portText)
	if port != 0 {
		return listenFrom(network, host, port, n)
	}
	for try := 1; ; try++ {
		listeners, err := listenFrom(network, host, freeRangeFrom+rand.IntN(freeRangeTo-freeRangeFrom), n)
		if err == nil || try == freeRangeTries {
			return listeners, err
		}
	}
}

func listenFrom(network socket.Network, host string, first, n int) ([]net.Listener, error) {
	var listeners []net.Listener
	for port := first; port <= first+n; port++ {
		listener, err := network.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(port)))
		if err != nil {
			closeAll(listeners)
			return nil, fmt.Errorf("--listen and --broker-ports need ports %d to %d: %w", first, first+n, err)
		}
		listeners = append(listeners, listener)
	}
	return listeners, nil
}

func closeAll(listeners []net.Listener) {
	for _, listener := range listeners {
		_ = listener.Close()
	}
}

func portOf(listener net.Listener) int { return tcpAddr(listener.Addr()).Port }

func tcpAddr(addr net.Addr) *net.TCPAddr {
	tcp, _ := addr.(*net.TCPAddr)
	return tcp
}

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

		c := client.New(&p.shared, conn, p.ports.Route(portOf(listener), p.advertisedHost(conn)))
		if err := p.admit(c); err != nil {
			p.shared.Monitor.Fault(observe.TooManyConnections, conn.RemoteAddr().String(), "", err)
			c.Close()
			continue
		}
		p.shared.Monitor.Metrics.Connected()
		conns.Go(func() {
			c.Serve()
			p.mu.Lock()
			delete(p.conns, c)
			p.mu.Unlock()
			p.shared.Monitor.Metrics.Disconnected()
		})
	}
}

// admit keeps descriptors for the admin server, so that probes and scrapes work however many clients come.
func (p *Proxy) admit(c *client.Conn) error {
	const ownFiles = 32 // the log, the poller, the cluster's probe, DNS, and files that are read again
	limit, forSockets := socket.Descriptors()
	// Each port also takes one for a connection that it is turning away, and each client one for its broker.
	most := max((forSockets-2*len(p.listeners)-admin.MaxConnections-ownFiles)/2, limit/32)
	p.mu.Lock()
	defer p.mu.Unlock()
	switch clients := len(p.conns); {
	case clients >= p.config.MaxConnections:
		return fmt.Errorf("%d clients are connected, as many as --max-connections allows", clients)
	case clients >= most:
		return fmt.Errorf("%d clients are connected, as many as the limit of %d open files allows; raise it (ulimit -n, or LimitNOFILE)", clients, limit)
	}
	p.conns[c] = struct{}{}
	return nil
}

// advertisedHost returns the host under which a client is told to find the brokers.
func (p *Proxy) advertisedHost(conn net.Conn) string {
	if p.config.AdvertiseHost != "" {
		return p.config.AdvertiseHost
	}
	if tcpAddr(p.listeners[0].Addr()).IP.IsUnspecified() {
		return tcpAddr(conn.LocalAddr()).IP.String()
	}
	host, _, _ := net.SplitHostPort(p.config.Listen)
	return host
}
