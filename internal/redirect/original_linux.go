package redirect

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/batchfit/batchfit/internal/socket"
)

// OriginalDestination returns the address that the client of an accepted connection dialled.
func OriginalDestination(conn net.Conn) (original netip.AddrPort, err error) {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return original, ErrNotRedirected
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return original, err
	}
	local := socket.AddrPort(conn.LocalAddr())
	closed := raw.Control(func(fd uintptr) {
		if local.Addr().Is4() {
			original, err = original4(int(fd))
		} else {
			original, err = original6(int(fd))
		}
	})
	switch err = cmp.Or(closed, err); {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOPROTOOPT), original == local: // connections are tracked only once there is a rule
		return original, ErrNotRedirected
	case err != nil:
		return original, fmt.Errorf("asking for the connection's original destination: %w", err)
	}
	return original, nil
}

// The option gives a socket address. These borrow the getters whose results are long enough to hold one.

func original4(fd int) (netip.AddrPort, error) {
	result, err := unix.GetsockoptIPv6Mreq(fd, unix.SOL_IP, unix.SO_ORIGINAL_DST)
	address := result.Multiaddr // family, port and address
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(address[4:])), binary.BigEndian.Uint16(address[2:])), err
}

func original6(fd int) (netip.AddrPort, error) {
	result, err := unix.GetsockoptIPv6MTUInfo(fd, unix.SOL_IPV6, unix.SO_ORIGINAL_DST) // IP6T_SO_ORIGINAL_DST has the same number
	port := binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, result.Addr.Port))
	return netip.AddrPortFrom(netip.AddrFrom16(result.Addr.Addr), port), err
}
