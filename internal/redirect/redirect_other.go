//go:build !linux

package redirect

import (
	"net"
	"net/netip"
)

// Install needs Linux.
func Install(Rules) error { return ErrUnsupported }

// Installed needs Linux.
func Installed() (Rules, error) { return Rules{}, ErrUnsupported }

// Remove needs Linux.
func Remove() (existed bool, err error) { return false, ErrUnsupported }

// OriginalDestination needs Linux.
func OriginalDestination(net.Conn) (netip.AddrPort, error) { return netip.AddrPort{}, ErrUnsupported }
