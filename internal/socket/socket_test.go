package socket_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/socket"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// opaque hides that a connection is TCP, as TLS does.
type opaque struct{ *net.TCPConn }

// onBothPaths runs a test with the raw system calls, where there are any, and without.
func onBothPaths(t *testing.T, test func(t *testing.T, pair func() (*socket.Conn, net.Conn))) {
	for _, name := range []string{"raw", "portable"} {
		t.Run(name, func(t *testing.T) {
			test(t, func() (*socket.Conn, net.Conn) {
				listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
				k.Must(t, err)
				defer listener.Close()
				peer := k.Dial(t, listener.Addr().String()).Conn
				own, err := listener.AcceptTCP()
				k.Must(t, err)
				t.Cleanup(func() { _ = own.Close() })
				k.Must(t, errors.Join(own.SetDeadline(time.Now().Add(k.Patience)), peer.SetDeadline(time.Now().Add(k.Patience))))
				if name == "raw" {
					return socket.New(own), peer
				}
				return socket.New(opaque{own}), peer
			})
		})
	}
}

func TestWriteAllKeepsTheOrderOfManyAndOfLargeParts(t *testing.T) {
	onBothPaths(t, func(t *testing.T, pair func() (*socket.Conn, net.Conn)) {
		conn, peer := pair()
		// More parts than one system call takes, empty ones, and more bytes than the socket's buffers hold.
		parts := slices.Concat(k.Values(k.Noise(1, 3000, 7)), [][]byte{nil, {}}, k.Values(k.Noise(2, 3, 5<<20)))
		written := make(chan error, 1)
		go func() {
			written <- conn.WriteAll(parts...)
			conn.CloseWrite()
		}()
		got, err := io.ReadAll(peer)
		k.Must(t, errors.Join(err, <-written))
		k.Equal(t, "the same bytes", bytes.Equal(got, slices.Concat(parts...)), true)
	})
}

func TestSpliceIsBackloggedOnlyWhenItsReaderHoldsItUp(t *testing.T) {
	onBothPaths(t, func(t *testing.T, pair func() (*socket.Conn, net.Conn)) {
		const size = 64 << 20
		dst, reader := pair()
		src, sender := pair()
		if !dst.CanSplice(src) {
			return
		}
		go func() { _ = dst.Splice(src, size) }()
		_, err := sender.Write([]byte{0})
		k.Must(t, err)
		_, err = reader.Read([]byte{0})
		k.Must(t, err)
		k.Equal(t, "while the sender sends nothing", dst.Backlogged(), false)
		go func() { _, _ = sender.Write(make([]byte, size-1)) }()
		k.Eventually(t, "it is backlogged while the reader reads nothing", dst.Backlogged)
	})
}

func TestFillAndReadGiveTheBytesAndThenTheEnd(t *testing.T) {
	onBothPaths(t, func(t *testing.T, pair func() (*socket.Conn, net.Conn)) {
		conn, peer := pair()
		_, err := peer.Write([]byte("first, second"))
		k.Must(t, errors.Join(err, peer.Close()))
		filled, err := conn.Fill(5)
		k.Must(t, err)
		k.Equal(t, "filled", string(filled.B), "first")
		rest, err := io.ReadAll(conn)
		k.Must(t, err)
		k.Equal(t, "read", string(rest), ", second")
		_, err = conn.Fill(5)
		k.Equal(t, "at the end", err, io.EOF)
	})
}

func TestDeadlinesAndClosingEndABlockedCall(t *testing.T) {
	onBothPaths(t, func(t *testing.T, pair func() (*socket.Conn, net.Conn)) {
		conn, _ := pair()
		k.Must(t, conn.SetReadDeadline(time.Now()))
		_, err := conn.Fill(5)
		k.Equal(t, "a deadline", errors.Is(err, os.ErrDeadlineExceeded), true)

		written := make(chan error)
		go func() { written <- conn.WriteAll(make([]byte, 64<<20)) }()
		k.Eventually(t, "the write has begun", conn.Writing.Running)
		k.Must(t, conn.Close())
		k.Equal(t, "closing", errors.Is(<-written, net.ErrClosed), true)
		k.Equal(t, "still writing", conn.Writing.Running(), false)
	})
}

func TestSplicePassesExactlyTheBytesAskedFor(t *testing.T) {
	onBothPaths(t, func(t *testing.T, pair func() (*socket.Conn, net.Conn)) {
		src, sender := pair()
		dst, receiver := pair()
		sent := k.Noise(1, 1, 50_000)[0].Value
		_, err := sender.Write(sent)
		k.Must(t, errors.Join(err, sender.Close(), dst.Splice(src, 40_000), dst.WriteAll([]byte("|"))))
		k.Equal(t, "past the end", dst.Splice(src, 20_000), io.EOF)
		dst.CloseWrite()
		got, err := io.ReadAll(receiver)
		k.Must(t, err)
		k.Equal(t, "the same bytes", bytes.Equal(got, slices.Concat(sent[:40_000], []byte("|"), sent[40_000:])), true)
	})
}

func TestWaitCountsOnlyTheTicksWithoutProgress(t *testing.T) {
	own, peer := net.Pipe()
	defer own.Close()
	go func() { _, _ = io.Copy(io.Discard, peer) }()
	conn := socket.New(own)
	var wait socket.Wait
	ticks := func(n int) (waited time.Duration) {
		for range n {
			waited = wait.Tick(conn)
		}
		return waited
	}
	k.Equal(t, "before it begins", ticks(5), 0)
	wait.Begin()
	k.Equal(t, "without progress", ticks(5), 4*socket.TickInterval)
	k.Must(t, conn.WriteAll([]byte("more")))
	k.Equal(t, "after progress", ticks(3), 2*socket.TickInterval)
	k.Equal(t, "it had begun", wait.End(), true)
	k.Equal(t, "after its end", ticks(5), 0)
}
