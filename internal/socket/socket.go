// Package socket moves bytes over a connection as cheaply as the platform allows: it holds no buffer while it
// waits, writes several slices in one call, and passes bytes between two connections without copying them.
package socket

import (
	"crypto/tls"
	"io"
	"net"
	"sync"

	"github.com/batchfit/batchfit/internal/buffer"
)

// waitingBytes is the size of a read for which the buffer has to be held while waiting.
const waitingBytes = 4 << 10

// Conn is a connection that one goroutine reads, and any may write.
type Conn struct {
	net.Conn
	raw *raw // nil unless Conn is plain TCP on Linux

	writing sync.Mutex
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
	b := buffer.Get(size)
	n, err := io.ReadAtLeast(src, b.B[:size], 1)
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

// WriteAll writes the slices in order, with nothing between them. It may change the list, but not the bytes.
func (c *Conn) WriteAll(slices ...[]byte) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.raw != nil {
		return c.raw.write(slices)
	}
	for _, slice := range slices {
		if _, err := c.Write(slice); err != nil {
			return err
		}
	}
	return nil
}

// CanSplice reports whether Splice passes bytes from src without copying them.
func (c *Conn) CanSplice(src *Conn) bool { return c.raw != nil && src.raw != nil }

// Splice writes the next n bytes of src.
func (c *Conn) Splice(src *Conn, n int) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	if passed, err := io.CopyN(c.Conn, src.Conn, int64(n)); passed < int64(n) {
		return err
	}
	return nil
}

// Close sends no TLS alert, which could block.
func (c *Conn) Close() error {
	if sefixed, ok := c.Conn.(*tls.Conn); ok {
		return sefixed.NetConn().Close()
	}
	return c.Conn.Close()
}

// CloseWrite tells the peer that nothing more will come, and leaves the connection open for reading.
func (c *Conn) CloseWrite() {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	}
}
