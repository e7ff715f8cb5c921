// Package route decides which broker a client's connection is for, and which address the client is told for each broker.
package route

import (
	"context"
	"errors"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
)

// ErrWrongBroker ends a connection that was led somewhere because its right broker was not known yet. That is no fault:
// the client's next connection finds the right one.
var ErrWrongBroker = errors.New("the connection reached another broker than the one that it is for")

// Hello is what a client shows before its broker is dialled.
type Hello struct {
	// ServerName is that of the TLS handshake, if any.
	ServerName string
	// ClientID waits for the first request, so it is called only where the id matters.
	ClientID func() string
}

// Entry is the kind of address that a client dialled.
type Entry uint8

// The entries.
const (
	// Direct is a broker's own address, from which the connection was redirected.
	Direct Entry = iota
	// BootstrapPort and BootstrapName lead to any broker.
	BootstrapPort
	BootstrapName
	// OneBroker is the port or the server name that the proxy gives to a broker.
	OneBroker
)

// Route leads one client connection to its broker, by the port, the server name or the original destination that the client
// dialled. Dial comes first; the other methods may then be called from any goroutine.
type Route interface {
	// Dial connects to the broker.
	Dial(ctx context.Context, hello Hello) (*broker.Conn, error)
	// Entry is known once Dial has returned, and for OneBroker so is the address that clients are Told for it.
	Entry() Entry
	Told() string
	// Confirm takes the response to the proxy's own Metadata request on the connection, and fails if that must not be used.
	// It is called once the client has authenticated, before any other request, and again if NeedsConfirming.
	Confirm(metadata *kmsg.MetadataResponse) error
	// Admit fails if the cluster id in a later Metadata response is another cluster's.
	Admit(clusterID *string) error
	// Rewrite replaces the broker addresses in the response to a request with this client id with those that lead to the
	// proxy, and reports whether it changed any.
	Rewrite(clientID string, resp kmsg.Response) bool
	// NeedsConfirming reports whether Rewrite has just seen addresses that only another Confirm on this connection can check.
	NeedsConfirming() bool
	// Unresponsive notes that the connection has ended without any response from the broker.
	Unresponsive()
	// Misled reports whether the connection has turned out to belong to another broker than it reached.
	Misled() bool
}
