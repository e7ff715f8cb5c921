// Package socket moves bytes over a connection as cheaply as the platform allows: it holds no buffer while it
// waits, writes several slices in one call, and passes bytes between two connections without copying them.
package socket

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/batchfit/batchfit/internal/buffer"
)

const (
	// waitingBytes is the size of a read for which the buffer has to be held while waiting.
	waitingBytes = 4 << 10
	// stepBytes is the size of a write whose progress cannot be seen before it returns. It is one TLS record.
	stepBytes = 16 << 10
)

// Network opens listeners and connections.
type Network interface {
	Listen(network, address string) (net.Listener, error)
	DialContext(ctx context.Context, network, address string) (net.Conn, error)
}

// System is the operating system's Network.
type System struct{ net.Dialer }

// Listen is net.Listen.
func (*System) Listen(network, address string) (net.Listener, error) {
	return net.Listen(network, address)
}

// Conn is a connection that one goroutine reads, and any may write.
type Conn struct {
	net.Conn
	raw *raw // nil unless Conn is TCP without TLS, on Linux

	writing sync.Mutex
	// Writing runs while a write is under way.
	Writing Wait
	written atomic.Uint64 // by the writes that are not raw
}

// New wraps a connection.
func New(conn net.Conn) *Conn { return &Conn{Conn: conn, raw: newRaw(conn)} }

// Fill waits for bytes, and returns up to size of them in a buffer that the caller releases.
func (c *Conn) Fill(size int) (*buffer.Buffer, error) {
	if c.raw != nil {
		return c.raw.fill(size)
	}
	return Fill(c.Conn, min(size, waitingBytes))
}

// Fill is Conn.Fill for any reader.
func Fill(src io.Reader, size int) (*buffer.Buffer, error) {
	b := buffer.ReadAhead(size, waitingBytes)
	n, err := io.ReadAtLeast(src, b.B[:min(size, cap(b.B))], 1)
	if err != nil {
		b.Release()
		return nil, err
	}
	b.B = b.B[:n]
	return b, nil
}

func (c *Conn) Read(p []byte) (int, error) {
	if c.raw != nil && len(p) > 0 {
		return c.raw.read(p)
	}
	return c.Conn.Read(p)
}

// WriteAll writes the parts in order, with nothing between them.
func (c *Conn) WriteAll(parts ...[]byte) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.Writing.Begin()
	defer c.Writing.End()
	if c.raw != nil {
		return c.raw.write(parts)
	}
	for _, part := range parts {
		for step := range slices.Chunk(part, stepBytes) {
			if _, err := c.Write(step); err != nil {
				return err
			}
			c.written.Add(1)
		}
	}
	return nil
}

// Progress returns a number that changes whenever the peer has taken more of what was written. Where it can, it asks
// the kernel: a blocked write resumes only when a third of the send buffer is free, which can be megabytes.
func (c *Conn) Progress() uint64 {
	acked, _ := sendState(c.transport())
	return c.written.Load() + acked
}

// Backlogged reports whether bytes wait for the peer to take them. That tells which side holds up a Splice.
func (c *Conn) Backlogged() bool {
	_, unsent := sendState(c.transport())
	return unsent > 0 || c.Writing.Running()
}

func (c *Conn) transport() net.Conn {
	if secured, ok := c.Conn.(*tls.Conn); ok {
		return secured.NetConn()
	}
	return c.Conn
}

// CanSplice reports whether Splice passes bytes from src without copying them.
// It does not while pipes have their share of the descriptors.
func (c *Conn) CanSplice(src *Conn) bool {
	return c.raw != nil && src.raw != nil && splices.Load() < maxSplices
}

// Splice writes the next n bytes of src.
func (c *Conn) Splice(src *Conn, n int) error {
	splices.Add(1)
	defer splices.Add(-1)
	c.writing.Lock()
	defer c.writing.Unlock()
	if passed, err := io.CopyN(c.Conn, src.Conn, int64(n)); passed < int64(n) {
		return err
	}
	return nil
}

// Close sends no TLS alert, which could block.
func (c *Conn) Close() error { return c.transport().Close() }

// CloseWrite tells the peer that nothing more will come, and leaves the connection open for reading.
func (c *Conn) CloseWrite() {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	}
}
