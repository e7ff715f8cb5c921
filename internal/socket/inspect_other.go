//go:build !linux

package socket

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
)

func localAddress(syscall.RawConn) netip.AddrPort { return netip.AddrPort{} }

// Peek needs Linux.
func Peek(net.Conn, int, func(start []byte) bool) error { return errors.ErrUnsupported }
