package broker

import (
	"context"
	"fmt"
	"net"

	"golang.org/x/net/proxy"

	"github.com/batchfit/batchfit/internal/socket"
)

// Connect opens a TCP connection to the broker that advertises an address. It dials at, which is that address or one that
// it resolves to, unless --broker-map has another.
func (d *Dialer) Connect(ctx context.Context, address, at string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	to, mapped := d.Mapped(address)
	if mapped {
		at = to
	}
	if d.socks5 == "" {
		conn, err := d.network.DialContext(ctx, "tcp", at)
		if err != nil && mapped {
			err = fmt.Errorf("through --broker-map: %w", err)
		}
		return conn, err
	}
	server := &firstHop{Network: d.network}
	socks, err := proxy.SOCKS5("tcp", d.socks5, nil, server)
	if dialer, ok := socks.(proxy.ContextDialer); ok {
		_, err = dialer.DialContext(ctx, "tcp", at)
	}
	if err != nil {
		return nil, fmt.Errorf("--broker-socks5: %w", err)
	}
	return server.conn, nil
}

// Mapped returns the address that --broker-map has for a broker's, if it has one.
func (d *Dialer) Mapped(address string) (to string, mapped bool) { return d.addresses.Dialled(address) }

// Tunnels reports whether a broker is dialled through --broker-map or --broker-socks5.
func (d *Dialer) Tunnels(address string) bool {
	_, mapped := d.Mapped(address)
	return mapped || d.socks5 != ""
}

// firstHop keeps the connection to the SOCKS5 server. The library's wrapper around it would cost the raw system calls and splicing.
type firstHop struct {
	socket.Network
	conn net.Conn
}

func (h *firstHop) DialContext(ctx context.Context, network, address string) (_ net.Conn, err error) {
	h.conn, err = h.Network.DialContext(ctx, network, address)
	return h.conn, err
}

func (h *firstHop) Dial(network, address string) (net.Conn, error) {
	return h.DialContext(context.Background(), network, address)
}
