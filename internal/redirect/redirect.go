// Package redirect has the kernel send a host's outgoing connections to the proxy, and finds out where they were going. It
// works only on Linux.
package redirect

import "errors"

// Table is the name of the one nftables table that this package touches. Its family is inet.
const Table = "batchfit"

// ErrUnsupported is every function's error on another system.
var ErrUnsupported = errors.New("redirecting needs Linux")

// ErrNotRedirected is the error for a connection that was made to the proxy's own address.
var ErrNotRedirected = errors.New("the connection was not redirected")

// Ports is a range of ports, with both its ends.
type Ports struct{ First, Last uint16 }

// Rules say which outgoing TCP connections go to a port on loopback.
type Rules struct {
	Ports []Ports
	To    uint16
	// SkipUID is the proxy's user, whose connections go where they were dialled.
	SkipUID uint32
}
