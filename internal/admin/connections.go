package admin

import (
	"context"
	"net"
	"net/http"
	"slices"
	"sync"
)

// MaxConnections bounds the admin server's connections, and so its descriptors.
const MaxConnections = 48

// connections makes way for a new connection by closing the one that has been quiet for longest. Turning the new one away
// would let scrapers that hang make a probe fail.
type connections struct {
	mu sync.Mutex // guards the rest
	// closable is in order of each one's latest change of state. Tails are not in it, as they are quiet on purpose.
	closable []net.Conn
	tails    int
}

type connKey struct{}

func withConn(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, conn)
}

func (c *connections) remove(conn net.Conn) (found bool) {
	at := slices.Index(c.closable, conn)
	if at >= 0 {
		c.closable = slices.Delete(c.closable, at, at+1)
	}
	return at >= 0
}

func (c *connections) changed(conn net.Conn, state http.ConnState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if known := c.remove(conn); state == http.StateNew || known && state != http.StateClosed {
		c.closable = append(c.closable, conn)
	}
	if len(c.closable)+c.tails > MaxConnections && len(c.closable) > 1 {
		_ = c.closable[0].Close()
		c.remove(c.closable[0])
	}
}

// keep spares the connection of a request until done is called.
func (c *connections) keep(r *http.Request) (done func()) {
	conn, _ := r.Context().Value(connKey{}).(net.Conn)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(conn)
	c.tails++
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.closable, c.tails = append(c.closable, conn), c.tails-1
	}
}
