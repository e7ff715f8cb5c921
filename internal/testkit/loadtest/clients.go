package loadtest

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// patience is how long one client among many may wait for its turn.
const patience = 3 * time.Minute

// Frame encodes a request once, for any number of clients to send.
func Frame(clientID string, req kmsg.Request) []byte {
	return kmsg.NewRequestFormatter(kmsg.FormatterClientID(clientID)).AppendRequest(nil, req, 1)
}

// Crowd has each of n clients send a frame and read its response. The function that it returns waits for them.
func Crowd(t testing.TB, address string, n int, frame []byte) (wait func()) {
	return CrowdUntil(t, address, n, frame, 0)
}

// CrowdUntil is Crowd with clients that ask again until a response has at least so many bytes.
func CrowdUntil(t testing.TB, address string, n int, frame []byte, bytes int64) (wait func()) {
	var clients sync.WaitGroup
	for range n {
		conn := k.Dial(t, address).Conn
		clients.Go(func() {
			err := conn.SetDeadline(time.Now().Add(patience))
			for got := int64(-1); err == nil && got < bytes; {
				if _, err = conn.Write(frame); err == nil {
					got, err = skipFrame(conn)
				}
			}
			if err != nil && t.Context().Err() == nil {
				t.Errorf("a client of the crowd: %v", err)
			}
		})
	}
	return clients.Wait
}

// Flood has each of n clients send a frame again and again, with five in flight, until stop is called or the test ends.
func Flood(t testing.TB, address string, n int, frame []byte) (stop func()) {
	return FloodOn(t, func() *k.Client { return k.Dial(t, address) }, n, frame)
}

// FloodOn is Flood with clients from dial.
func FloodOn(t testing.TB, dial func() *k.Client, n int, frame []byte) (stop func()) {
	var conns []net.Conn
	var clients sync.WaitGroup
	ended := make(chan struct{})
	for range n {
		conn, inFlight := dial().Conn, make(chan struct{}, 5)
		conns = append(conns, conn)
		clients.Go(func() {
			for err := error(nil); err == nil; _, err = conn.Write(frame) {
				select {
				case inFlight <- struct{}{}:
				case <-ended:
					return
				}
			}
		})
		clients.Go(func() {
			for _, err := skipFrame(conn); err == nil; _, err = skipFrame(conn) {
				<-inFlight
			}
		})
	}
	stop = sync.OnceFunc(func() {
		close(ended)
		for _, conn := range conns {
			_ = conn.Close()
		}
		clients.Wait()
	})
	t.Cleanup(stop)
	return stop
}

// Drip has each of n clients send the first bytes of a frame, and then a byte every 100 ms until the test ends.
func Drip(t testing.TB, address string, n int, frame []byte, first int) {
	for range n {
		conn := k.Dial(t, address).Conn
		go func() {
			_, err := conn.Write(frame[:first])
			for at := first; err == nil && at < len(frame); at++ {
				time.Sleep(100 * time.Millisecond)
				_, err = conn.Write(frame[at : at+1])
			}
		}()
	}
}

// Light sends n batches of 20 KB, one at a time, and returns how many were acknowledged each second.
func Light(t testing.TB, address, topic string, n int) (pace float64) {
	t.Helper()
	client, req := k.Dial(t, address), k.Produce(topic, k.Uncompressed(k.Noise(1, 20, 1000)))
	defer client.Close()
	client.ID = "light"
	var start time.Time
	for i := range n + 1 {
		if i == 1 { // the first has the topic looked up
			start = time.Now()
		}
		client.Send(req)
		k.WantCode(t, client.Response(), nil)
	}
	return float64(n) / time.Since(start).Seconds()
}

// Text returns records of 1000 bytes that compress to about a tenth.
func Text(n int) []k.Record {
	records := k.Noise(1, n, 50)
	for i, r := range records {
		records[i].Value = fmt.Appendf(nil, "%-1000x", r.Value)
	}
	return records
}

func skipFrame(conn net.Conn) (bytes int64, err error) {
	var prefix [4]byte
	if _, err := io.ReadFull(conn, prefix[:]); err != nil {
		return 0, err
	}
	return io.CopyN(io.Discard, conn, int64(binary.BigEndian.Uint32(prefix[:])))
}
