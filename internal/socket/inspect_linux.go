package socket

import (
	"cmp"
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

func localAddress(raw syscall.RawConn) (local netip.AddrPort) {
	_ = raw.Control(func(fd uintptr) {
		address, _ := unix.Getsockname(int(fd))
		switch a := address.(type) {
		case *unix.SockaddrInet4:
			local = netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
		case *unix.SockaddrInet6:
			local = netip.AddrPortFrom(netip.AddrFrom16(a.Addr), uint16(a.Port))
		}
	})
	return canonical(local)
}

// Peek shows enough a connection's first bytes, up to most, whenever more have arrived, and waits until it returns true. The
// bytes stay to be read.
func Peek(conn net.Conn, most int, enough func(start []byte) bool) error {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return errors.ErrUnsupported
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return err
	}
	start := make([]byte, most)
	waiting := raw.Read(func(fd uintptr) (done bool) {
		n, _, failure := unix.Recvfrom(int(fd), start, unix.MSG_PEEK) // it does not block, so no signal interrupts it
		switch {
		case errors.Is(failure, unix.EAGAIN):
			return false
		case failure != nil || n == 0:
			err = cmp.Or(failure, io.EOF)
			return true
		}
		return enough(start[:n])
	})
	return cmp.Or(waiting, err)
}
