package socket

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"
)

// rememberDials is far longer than a connection waits to be accepted.
const rememberDials = 10 * time.Second

// Tracked is the operating system's Network, and recognises its own connections when they come back to one of its listeners.
// It does so only on Linux. The zero value is ready.
type Tracked struct {
	System

	mu     sync.Mutex // guards recent
	recent []dial     // oldest first
}

// dial is noted before it connects, since the connection can be accepted before the dial has returned.
type dial struct {
	raw syscall.RawConn
	to  netip.AddrPort
	at  time.Time
	// fromPort is 0 until it has been looked up.
	fromPort uint16
}

// DialContext is net.Dialer's.
func (t *Tracked) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{Control: func(_, address string, raw syscall.RawConn) error {
		to, _ := netip.ParseAddrPort(address)
		now := time.Now()
		t.mu.Lock()
		defer t.mu.Unlock()
		old, _ := slices.BinarySearchFunc(t.recent, now.Add(-rememberDials), func(d dial, since time.Time) int { return d.at.Compare(since) })
		t.recent = append(slices.Delete(t.recent, 0, old), dial{raw: raw, to: canonical(to), at: now})
		return nil
	}}
	return dialer.DialContext(ctx, network, address)
}

// Dialled reports whether a connection between two addresses is one that this network has lately opened.
func (t *Tracked) Dialled(from, to netip.AddrPort) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.recent {
		if d := &t.recent[i]; d.to == to && (d.fromPort == 0 || d.fromPort == from.Port()) {
			local := localAddress(d.raw) // not valid once it is closed, when another socket can have the port
			if d.fromPort = local.Port(); local == from {
				return true
			}
		}
	}
	return false
}

// AddrPort returns a TCP address without a zone, and as IPv4 if it is one. It is not valid for any other address.
func AddrPort(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	return canonical(tcp.AddrPort())
}

func canonical(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().Unmap().WithZone(""), a.Port())
}
