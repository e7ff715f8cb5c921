package slowlink

import (
	"encoding/binary"
	"io"
	"net"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	// headBytes are a frame's length and, in a request, the API key.
	headBytes  = 4 + 2
	chunkBytes = 256 << 10
)

var buffers sync.Pool

func newBuffer() *[chunkBytes]byte {
	if buffer, ok := buffers.Get().(*[chunkBytes]byte); ok {
		return buffer
	}
	return new([chunkBytes]byte)
}

// chunk is a part of one frame. One without a buffer is the end of the stream.
type chunk struct {
	due         time.Time
	buffer      *[chunkBytes]byte
	length      int
	startsFrame bool
}

// lane is one direction of a connection. A frame's bytes go on as they arrive, so a large one is no later than a small one.
type lane struct {
	delay time.Duration
	added chan struct{}

	mu     sync.Mutex // guards chunks
	chunks []chunk
}

func newLane(delay time.Duration) *lane { return &lane{delay: delay, added: make(chan struct{}, 1)} }

func (l *lane) add(c chunk) {
	c.due = time.Now().Add(l.delay)
	l.mu.Lock()
	l.chunks = append(l.chunks, c)
	l.mu.Unlock()
	select {
	case l.added <- struct{}{}:
	default:
	}
}

func (l *lane) take() []chunk {
	<-l.added
	l.mu.Lock()
	defer l.mu.Unlock()
	chunks := l.chunks
	l.chunks = nil
	return chunks
}

// fill reads until the connection ends, and calls began at the start of each frame.
func (l *lane) fill(from net.Conn, began func(kmsg.Key)) {
	defer l.add(chunk{})
	for left := 0; ; {
		c := chunk{startsFrame: left == 0, buffer: newBuffer()}
		if c.startsFrame {
			if _, err := io.ReadFull(from, c.buffer[:headBytes]); err != nil {
				return
			}
			c.length, left = headBytes, max(4+int(binary.BigEndian.Uint32(c.buffer[:]))-headBytes, 0)
			began(kmsg.Key(binary.BigEndian.Uint16(c.buffer[4:])))
		}
		n, err := from.Read(c.buffer[c.length:min(c.length+left, chunkBytes)])
		if err != nil {
			return
		}
		c.length, left = c.length+n, left-n
		l.add(c)
	}
}

// drain writes each chunk when it is due, calls begins before each frame, and closes the connection at the end. It goes on
// after a failed write, so that the other lane can deliver what it still holds.
func (l *lane) drain(to net.Conn, begins func()) {
	defer to.Close()
	for {
		for _, c := range l.take() {
			if time.Sleep(time.Until(c.due)); c.buffer == nil {
				return
			}
			if c.startsFrame {
				begins()
			}
			_, _ = to.Write(c.buffer[:c.length])
			buffers.Put(c.buffer)
		}
	}
}
