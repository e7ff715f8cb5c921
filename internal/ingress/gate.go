// Package ingress finds out, before anything is dialled for an accepted connection, who its client is, whether that may
// connect, and what it speaks.
package ingress

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/pires/go-proxyproto"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/socket"
)

const headerTimeout = 10 * time.Second

// The errors of Admit wrap one of these.
var (
	ErrHeader     = errors.New("PROXY protocol")
	ErrNotAllowed = errors.New("not in --allow-from")
	// ErrHealthCheck is no fault: a balancer has only tried the port.
	ErrHealthCheck = errors.New("the peer has checked the port")
)

// Ends are the client's address and the one that it dialled.
type Ends struct{ Client, Dialled net.Addr }

// Gate applies --proxy-protocol and --allow-from.
type Gate struct{ balancers, allowed config.Networks }

// NewGate takes settings that have been checked.
func NewGate(settings *config.Network) Gate {
	return Gate{settings.ProxyProtocolPeers(), settings.AllowedClients()}
}

// Admit reads the PROXY header, if the peer must send one, and nothing after it. It returns what it knows of the ends even
// if it fails.
func (g Gate) Admit(conn net.Conn) (Ends, error) {
	ends, local := Ends{conn.RemoteAddr(), conn.LocalAddr()}, false
	if peer := ipOf(ends.Client); g.balancers.Contains(peer) {
		header, err := readHeader(conn)
		switch {
		case errors.Is(err, ErrHealthCheck):
			return ends, err
		case errors.Is(err, proxyproto.ErrNoProxyProtocol):
			return ends, fmt.Errorf("%w: %s is in --proxy-protocol, but sends no header; turn that on in the balancer, or take the peer out of the flag", ErrHeader, peer)
		case err != nil:
			return ends, fmt.Errorf("%w: the header from %s cannot be read: %w", ErrHeader, peer, err)
		}
		if client, dialled, isTCP := header.TCPAddrs(); isTCP && header.Command.IsProxy() {
			ends = Ends{client, dialled}
		} else {
			local = header.Command.IsLocal()
		}
	}
	switch client := ipOf(ends.Client); {
	case len(g.allowed) == 0 || g.allowed.Contains(client):
		return ends, nil
	case local:
		return ends, ErrHealthCheck
	default:
		return ends, fmt.Errorf("%s is %w", client, ErrNotAllowed)
	}
}

func ipOf(addr net.Addr) netip.Addr { return socket.AddrPort(addr).Addr() }

// readHeader finds the header's end itself. The library's reader takes in what follows too, and the connection would then
// have to stay wrapped, without the raw system calls and splicing.
func readHeader(conn net.Conn) (*proxyproto.Header, error) {
	const longestV1, fixedV2 = 107, 16
	_ = conn.SetReadDeadline(time.Now().Add(headerTimeout))
	defer func() { _ = conn.SetReadDeadline(time.Time{}) }()
	var header []byte
	read := func(n int) error {
		header = append(header, make([]byte, n)...)
		_, err := io.ReadFull(conn, header[len(header)-n:])
		return err
	}
	if err := read(1); broker.HungUp(err) {
		return nil, ErrHealthCheck
	} else if err != nil {
		return nil, proxyproto.ErrNoProxyProtocol
	}
	err := read(len(proxyproto.SIGV1) - 1)
	switch {
	case bytes.Equal(header, proxyproto.SIGV1):
		for err == nil && header[len(header)-1] != '\n' && len(header) < longestV1 {
			err = read(1)
		}
	case bytes.HasPrefix(proxyproto.SIGV2, header) && err == nil:
		if err = read(fixedV2 - len(header)); err == nil {
			err = read(int(min(binary.BigEndian.Uint16(header[fixedV2-2:]), proxyproto.MaxV2HeaderSize)))
		}
	}
	if err != nil {
		return nil, err
	}
	return proxyproto.Read(bufio.NewReader(bytes.NewReader(header)))
}
