package kafkatest

import (
	"net"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/testkit/slowlink"
)

// Verdict is what a Tap does with the response to a Produce request.
type Verdict int

// The verdicts.
const (
	// Pass passes it on.
	Pass Verdict = iota
	// Cut closes the connection in its place.
	Cut
	// Stall passes nothing more on that connection, and leaves it open.
	Stall
)

// Tap stands between the proxy and real brokers, so that a fault can be placed at a chosen piece. It gives each
// broker that it sees in Metadata a port of its own. It does not support acks=0, and lets the journal's writes pass.
type Tap struct {
	// NoEcho, if set before For, clears the log append time of each response, as if the broker echoed no timestamps.
	NoEcho bool
	// RoundTrip, if set before For, puts a slow link in front of each port.
	RoundTrip time.Duration

	t       testing.TB
	running sync.WaitGroup
	// decide is called with the number of each batch or piece that a broker has stored, from 1.
	decide func(stored int) Verdict

	mu      sync.Mutex // guards the rest
	ports   map[string]*net.TCPAddr
	links   []*slowlink.Link
	closers []func() error
	closed  bool
	stored  int
}

// NewTap returns a Tap that stops when the test ends.
func NewTap(t testing.TB, decide func(stored int) Verdict) *Tap {
	tap := &Tap{t: t, decide: decide, ports: map[string]*net.TCPAddr{}}
	t.Cleanup(func() {
		tap.mu.Lock()
		tap.closed = true
		for _, closer := range tap.closers {
			_ = closer()
		}
		tap.mu.Unlock()
		tap.running.Wait()
	})
	return tap
}

// keep has something closed at the end. It needs mu.
func (tap *Tap) keep(closer func() error) {
	if tap.closers = append(tap.closers, closer); tap.closed {
		_ = closer()
	}
}

// For returns the Tap's address for a broker.
func (tap *Tap) For(broker string) *net.TCPAddr {
	tap.mu.Lock()
	defer tap.mu.Unlock()
	if address := tap.ports[broker]; address != nil {
		return address
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(tap.t, err)
	tap.keep(listener.Close)
	tap.ports[broker], _ = listener.Addr().(*net.TCPAddr)
	if tap.RoundTrip != 0 {
		link, err := slowlink.New(listener.Addr().String(), tap.RoundTrip)
		Must(tap.t, err)
		tap.keep(link.Close)
		tap.ports[broker], tap.links = link.Addr(), append(tap.links, link)
	}
	tap.running.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			tap.running.Go(func() { tap.serve(conn, broker) })
		}
	})
	return tap.ports[broker]
}

// InFlight is as for a slow link, over all ports. It needs a RoundTrip.
func (tap *Tap) InFlight() int { return tap.highest((*slowlink.Link).InFlight) }

// MostInFlight returns the highest that InFlight has been.
func (tap *Tap) MostInFlight() int { return tap.highest((*slowlink.Link).MostInFlight) }

func (tap *Tap) highest(count func(*slowlink.Link) int) (most int) {
	tap.mu.Lock()
	defer tap.mu.Unlock()
	for _, link := range tap.links {
		most = max(most, count(link))
	}
	return most
}

// serve handles one request at a time, as a broker does.
func (tap *Tap) serve(client net.Conn, address string) {
	defer client.Close()
	broker, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	defer broker.Close()
	tap.mu.Lock()
	tap.keep(client.Close)
	tap.keep(broker.Close)
	tap.mu.Unlock()

	for {
		request, err := ReadFrame(client)
		if err != nil {
			return
		}
		_, _ = broker.Write(kbin.AppendBytes(nil, request))
		response, err := ReadFrame(broker)
		if err != nil {
			return
		}
		frame, verdict := tap.inspect(ParseExchange(request), response)
		if verdict == Stall {
			<-tap.t.Context().Done()
		}
		if verdict != Pass {
			return
		}
		_, _ = client.Write(frame)
	}
}

func (tap *Tap) inspect(e *Exchange, response []byte) (frame []byte, verdict Verdict) {
	if e.Key != kmsg.Produce && e.Key != kmsg.Metadata && e.Key != kmsg.FindCoordinator {
		return kbin.AppendBytes(nil, response), Pass
	}
	resp, body := e.Request.ResponseKind(), kbin.Reader{Src: response[4:]}
	if resp.IsFlexible() {
		kmsg.SkipTags(&body)
	}
	if err := resp.ReadFrom(body.Src); err != nil {
		tap.t.Error(err)
	}
	redirect := func(host string, port *int32) {
		if *port > 0 {
			*port = int32(tap.For(net.JoinHostPort(host, strconv.Itoa(int(*port)))).Port)
		}
	}
	switch resp := resp.(type) {
	case *kmsg.MetadataResponse:
		for i, b := range resp.Brokers {
			redirect(b.Host, &resp.Brokers[i].Port)
		}
	case *kmsg.FindCoordinatorResponse:
		redirect(resp.Host, &resp.Port)
		for i, c := range resp.Coordinators {
			redirect(c.Host, &resp.Coordinators[i].Port)
		}
	case *kmsg.ProduceResponse:
		for i, b := range resp.Brokers {
			redirect(b.Host, &resp.Brokers[i].Port)
		}
		if tap.NoEcho {
			resp.Topics[0].Partitions[0].LogAppendTime = -1
		}
		if resp.Topics[0].Partitions[0].ErrorCode == 0 && e.ClientID != "batchfit" {
			tap.mu.Lock()
			tap.stored++
			stored := tap.stored
			tap.mu.Unlock()
			verdict = tap.decide(stored)
		}
	}
	return ResponseFrame(e.CorrelationID, resp), verdict
}
