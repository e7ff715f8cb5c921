// Package slowlink puts a broker at a distance. It relays Kafka's frames on loopback with a fixed delay each way, and
// with no limit on the bytes under way. It counts requests by their responses, so it does not support acks=0, nor TLS.
package slowlink

import (
	"net"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// Link leads to one broker. What was sent before a connection was closed still arrives, as on a real network.
type Link struct {
	listener net.Listener
	broker   string
	oneWay   time.Duration
	running  sync.WaitGroup

	mu           sync.Mutex           // guards the rest, and each connection's requests
	connections  map[*connection]bool // nil once closed
	mostInFlight int
}

type connection struct {
	client, broker net.Conn
	// awaited are the requests that the client has sent and has no response to. Of them, produces are Produce requests.
	awaited  []kmsg.Key
	produces int
}

// New opens a link with that round trip. The broker need not be up yet.
func New(broker string, roundTrip time.Duration) (*Link, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	l := &Link{listener: listener, broker: broker, oneWay: roundTrip / 2, connections: map[*connection]bool{}}
	l.running.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			l.running.Go(func() { l.serve(client) })
		}
	})
	return l, nil
}

// Addr returns the address of the near end.
func (l *Link) Addr() *net.TCPAddr {
	address, _ := l.listener.Addr().(*net.TCPAddr)
	return address
}

// InFlight returns the most Produce requests that one connection's client awaits now.
func (l *Link) InFlight() (most int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.connections {
		most = max(most, c.produces)
	}
	return most
}

// MostInFlight returns the highest that InFlight has been.
func (l *Link) MostInFlight() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.mostInFlight
}

// Close closes the port and every connection, and waits for them to end.
func (l *Link) Close() error {
	err := l.listener.Close()
	l.mu.Lock()
	for c := range l.connections {
		_, _ = c.client.Close(), c.broker.Close()
	}
	l.connections = nil
	l.mu.Unlock()
	l.running.Wait()
	return err
}

func (l *Link) serve(client net.Conn) {
	defer client.Close()
	broker, err := net.Dial("tcp", l.broker)
	if err != nil {
		return
	}
	defer broker.Close()
	c := &connection{client: client, broker: broker}
	if !l.add(c) {
		return
	}
	requests, responses := newLane(l.oneWay), newLane(l.oneWay)
	var lanes sync.WaitGroup
	lanes.Go(func() { requests.fill(client, func(key kmsg.Key) { l.requested(c, key) }) })
	lanes.Go(func() { requests.drain(broker, func() {}) })
	lanes.Go(func() { responses.fill(broker, func(kmsg.Key) {}) })
	responses.drain(client, func() { l.responded(c) })
	lanes.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.connections, c)
}

// add reports false if the link is closed.
func (l *Link) add(c *connection) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.connections != nil {
		l.connections[c] = true
	}
	return l.connections != nil
}

func (l *Link) requested(c *connection, key kmsg.Key) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.awaited = append(c.awaited, key); key == kmsg.Produce {
		c.produces++
		l.mostInFlight = max(l.mostInFlight, c.produces)
	}
}

func (l *Link) responded(c *connection) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.awaited[0] == kmsg.Produce {
		c.produces--
	}
	c.awaited = c.awaited[1:]
}
