package kafkatest

import (
	"net"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/batchfit/batchfit/internal/socket"
)

// Loopback is the real network.
var Loopback socket.Network = new(socket.System)

// VirtualNetwork is a network in memory, for tests in a synctest bubble. It has no buffers, and no port 0.
type VirtualNetwork struct{ kfake.VirtualNetwork }

// Listen returns a listener that behaves as one for TCP does.
func (n *VirtualNetwork) Listen(network, address string) (net.Listener, error) {
	addr, err := net.ResolveTCPAddr(network, address)
	if err != nil {
		return nil, err
	}
	listener, err := n.VirtualNetwork.Listen(network, address)
	return virtualListener{listener, addr}, err
}

type virtualListener struct {
	net.Listener
	addr *net.TCPAddr
}

func (l virtualListener) Addr() net.Addr { return l.addr }

func (l virtualListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}
