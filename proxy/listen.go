package proxy

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"syscall"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/socket"
)

// A free range is sought below the ports that systems hand to outgoing connections.
const (
	freeRangeFrom, freeRangeTo = 20000, 32000
	freeRangeTries             = 50
)

// listenForClients returns the bootstrap port, then the brokers' ports in order.
func listenForClients(network socket.Network, cfg *config.Config) ([]net.Listener, error) {
	listeners, err := listenOnRange(network, cfg.Listen, cfg.PortRange())
	if err != nil || !cfg.Transparent {
		return listeners, err
	}
	other, err := listenOnOtherLoopback(network, listeners[0])
	if err != nil {
		closeAll(listeners)
	}
	return append(listeners, other...), err
}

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
			if closeAll(listeners); n == 0 {
				return nil, fmt.Errorf("--listen: %w", err)
			}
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

func portOf(listener net.Listener) int { return int(socket.AddrPort(listener.Addr()).Port()) }

// listenOnOtherLoopback opens the bootstrap port for the other IP version too, if it is on loopback, since the kernel redirects each
// version to its own. A host without that version has no such connections.
func listenOnOtherLoopback(network socket.Network, first net.Listener) ([]net.Listener, error) {
	bound, other := socket.AddrPort(first.Addr()), netip.IPv6Loopback()
	if bound.Addr().Is6() {
		other = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	if !bound.Addr().IsLoopback() {
		return nil, nil
	}
	listener, err := network.Listen("tcp", netip.AddrPortFrom(other, bound.Port()).String())
	switch {
	case errors.Is(err, syscall.EADDRNOTAVAIL), errors.Is(err, syscall.EAFNOSUPPORT):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("--transparent needs the port of --listen for IPv4 and IPv6: %w", err)
	}
	return []net.Listener{listener}, nil
}
