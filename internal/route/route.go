// Package route decides which broker a client's connection is for, and which address the client is told for each broker.
package route

import (
	"context"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
)

// Route leads one client connection to its broker. Ports makes those that go by the port that the client dialled.
type Route interface {
	// Dial connects to the broker.
	Dial(ctx context.Context) (*broker.Conn, error)
	// Confirm takes a Metadata response from the address that Dial reached, and fails if the connection must not be
	// used. It is first called once the client has authenticated, and before any other request.
	Confirm(address string, metadata *kmsg.MetadataResponse) error
	// Rewrite replaces the broker addresses in a response with those that lead to the proxy, and reports whether there
	// were any. It may be called from any goroutine.
	Rewrite(resp kmsg.Response) bool
}
