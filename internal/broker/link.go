package broker

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/socket"
	"github.com/batchfit/batchfit/protocol"
)

// BareToken is the Version of a SASL token after SaslHandshake v0. Neither it nor its response has a Kafka header.
const BareToken = -1

// Request describes a request that has been sent.
type Request struct {
	Key           kmsg.Key
	Version       int16
	CorrelationID int32
	Bytes         int
	// Timeout is how long the broker may rightly take to respond, or 0 if there is no telling.
	Timeout time.Duration
	// Acks0 is true if it will not respond. Records are those in such a request.
	Acks0   bool
	Records int

	reply       chan *buffer.Buffer // takes the response to a request that the link made itself
	acks0Before int
}

// confirmAfter is how soon a request with acks=0 is followed by one that gets a response, if the client sends none.
const confirmAfter = 500 * time.Millisecond

// A broker is slow once it has throttled the connection, or has taken slowAfter to read or to respond to a Produce
// request. It stays so until it has responded in slowTicks more ticks: waiting for memory shows nothing of the broker.
const slowAfter, slowTicks = time.Second, 5

// Link carries a client's requests over a Conn, several at a time. Any goroutine may send. One receives, with Next and
// then Read or Stream.
type Link struct {
	*socket.Conn
	frames *frame.Reader   // the receiver's
	ctx    context.Context // ends when the link is closed
	// waiting runs from when the oldest request in flight became the oldest.
	waiting socket.Wait
	// slowFor counts down the ticks for which the broker is still taken as slow. It is the watchdog's.
	slowFor int

	// sending is held to send, and guards the next three. Drained tells its holder that nothing is in flight.
	sending, drained chan struct{}
	conn             *Conn
	// endsInAcks0 is true if the latest request had acks=0, and confirming while a timer runs to confirm it.
	endsInAcks0, confirming bool

	mu       sync.Mutex // guards the rest
	inFlight []Request
	// Sent counts the records with acks=0. A broker handles requests in order and closes the connection to reject one
	// of those, so its response to any later request makes them confirmed.
	sent, confirmed int
	lastAcks0       Request
	mutedUntil      time.Time
	responded       bool // since the last tick
	everResponded   bool
}

// Link takes the connection over. The caller must end ctx when it closes the link.
func (c *Conn) Link(ctx context.Context) *Link {
	l := &Link{Conn: socket.New(c.Conn), conn: c, ctx: ctx, sending: make(chan struct{}, 1), drained: make(chan struct{}, 1)}
	l.frames = frame.NewReader(l.Conn, frame.AnyLength)
	return l
}

// EndReceiving frees the receiver's buffer.
func (l *Link) EndReceiving() { l.frames.Close() }

// Send writes the frames of some requests. If the proxy's own session is due, it first renews that; a broker ends a
// session only when a request comes after its end, so an idle connection needs no timer. After a failed write the
// link stays open, so that the broker's last responses can still be read.
func (l *Link) Send(requests []Request, frames ...[]byte) error {
	defer l.takeTurn()()
	return l.send(requests, frames...)
}

func (l *Link) send(requests []Request, frames ...[]byte) error {
	if l.conn.renewalIsDue() {
		if err := l.renew(); err != nil {
			return err
		}
	}
	l.mu.Lock()
	if len(l.inFlight) == 0 {
		l.waiting.Begin()
	}
	for _, r := range requests {
		if r.acks0Before, l.endsInAcks0 = l.sent, r.Acks0; r.Acks0 {
			l.sent, l.lastAcks0 = l.sent+max(r.Records, 1), r
		} else {
			l.inFlight = append(l.inFlight, r)
		}
	}
	l.mu.Unlock()
	if l.endsInAcks0 && !l.confirming {
		l.confirming = true
		time.AfterFunc(confirmAfter, func() {
			defer l.takeTurn()()
			l.confirm()
		})
	}
	return l.WriteAll(frames...)
}

// confirm sends ApiVersions if the latest request had acks=0, so that a response shows what became of it.
func (l *Link) confirm() {
	if l.confirming = false; l.endsInAcks0 && l.ctx.Err() == nil {
		_, _ = l.sendOwn(kmsg.NewPtrApiVersionsRequest()) // the receiver meets any failure too
	}
}

// AwaitAcks0 waits until the broker has handled the requests with acks=0, or the link is closed.
func (l *Link) AwaitAcks0() {
	defer l.takeTurn()()
	l.mu.Lock()
	unconfirmed := l.sent != l.confirmed
	l.mu.Unlock()
	if unconfirmed {
		l.confirm()
		_ = l.drain()
	}
}

// takeTurn waits for the turn to send, and returns how to give it up.
func (l *Link) takeTurn() (done func()) {
	l.sending <- struct{}{}
	return func() { <-l.sending }
}

func (l *Link) sendOwn(req kmsg.Request) (reply chan *buffer.Buffer, err error) {
	request, reply := ownFrame(req), make(chan *buffer.Buffer, 1)
	return reply, l.send([]Request{{Key: kmsg.Key(req.Key()), Version: req.GetVersion(), Timeout: time.Second, reply: reply}}, request)
}

func (l *Link) drain() error {
	for _, busy := l.Oldest(); busy; _, busy = l.Oldest() {
		select {
		case <-l.drained:
		case <-l.ctx.Done():
			return l.ctx.Err()
		}
	}
	return nil
}

func (l *Link) renew() error {
	if err := l.drain(); err != nil {
		return err
	}
	l.conn.renewAt = time.Time{}
	ctx, cancel := context.WithTimeout(l.ctx, setupTimeout)
	defer cancel()
	return l.conn.authenticate(ctx, l.ask)
}

// Ask makes a request of the proxy's own, and waits for the response.
func (l *Link) Ask(req kmsg.Request, resp kmsg.Response) error {
	defer l.takeTurn()()
	return l.ask(req, resp)
}

func (l *Link) ask(req kmsg.Request, resp kmsg.Response) error {
	reply, err := l.sendOwn(req)
	if err != nil {
		return err
	}
	select {
	case response := <-reply: // resp can point into it, so it is not released
		resp.SetVersion(req.GetVersion())
		return frame.Malformed(protocol.DecodeResponse(response.B, resp))
	case <-l.ctx.Done():
		return l.ctx.Err()
	}
}

// Oldest returns the oldest request in flight, if there is one.
func (l *Link) Oldest() (r Request, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.inFlight) == 0 {
		return r, false
	}
	return l.inFlight[0], true
}

// HasResponded reports whether the broker has responded to anything that the link sent.
func (l *Link) HasResponded() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.everResponded
}

// TakeUnconfirmed is for a link that has ended. It counts the records with acks=0 that are not confirmed and that it has
// not counted before, and returns the latest such request.
func (l *Link) TakeUnconfirmed() (records int, latest Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	records, l.confirmed = l.sent-l.confirmed, l.sent
	return records, l.lastAcks0
}

// Next waits for the next response to a request from Send. It returns that request, and the response's length.
func (l *Link) Next() (r Request, length int, err error) {
	for err = l.frames.Wait(); err == nil; err = l.frames.Wait() {
		r, ok := l.Oldest()
		id := r.CorrelationID
		if l.frames.Bare = r.Version == BareToken; !l.frames.Bare {
			length, id, err = l.frames.Peek()
		}
		switch {
		case err != nil:
			return r, 0, err
		case !ok || id != r.CorrelationID:
			return r, 0, fmt.Errorf("%w: it responds to request %d, which is not the one awaited", frame.ErrMalformed, id)
		case r.reply == nil:
			return r, length, nil
		}
		response, err := l.Read(length, nil)
		if err != nil {
			return r, 0, err
		}
		r.reply <- response
	}
	return r, 0, err
}

// HasResponse reports whether all of another response has arrived, so that Next and Read will not wait for it.
func (l *Link) HasResponse() bool {
	if !l.frames.HasFrame() {
		return false
	}
	r, _ := l.Oldest()
	return r.reply == nil
}

// Read returns the response that Next found. Reserve is as for frame.Reader.Read.
func (l *Link) Read(length int, reserve func(bytes int) error) (*buffer.Buffer, error) {
	if length > maxResponse {
		return nil, fmt.Errorf("%w: a response has %d bytes", frame.ErrMalformed, length)
	}
	response, err := l.frames.Read(reserve)
	return response, l.received(err)
}

// Stream passes the response that Next found to dst as it arrives. Edit, unless nil, passes its beginning.
func (l *Link) Stream(length int, dst *socket.Conn, edit func(*frame.Relay) error) error {
	relay := l.frames.Relay(dst, length)
	if edit != nil {
		if err := edit(&relay); err != nil {
			return frame.Malformed(err)
		}
	}
	return l.received(relay.Close())
}

func (l *Link) received(err error) error {
	if err != nil {
		return err
	}
	l.waiting.Begin()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.confirmed, l.responded, l.everResponded = l.inFlight[0].acks0Before, true, true
	if l.inFlight = slices.Delete(l.inFlight, 0, 1); len(l.inFlight) == 0 {
		select {
		case l.drained <- struct{}{}:
		default:
		}
	}
	return nil
}

// Muted notes until when a quota throttle keeps the broker from reading, which is no stall.
func (l *Link) Muted(until time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.mutedUntil = until
}

// Stalled is called at every socket.TickInterval. It fails if the broker has read nothing for the timeout, or has not
// responded within it beyond a request's own. When ending, every request has only the timeout.
func (l *Link) Stalled(timeout time.Duration, ending bool) error {
	l.mu.Lock()
	muted := time.Now().Before(l.mutedUntil)
	if l.responded {
		l.slowFor, l.responded = max(l.slowFor-1, 0), false
	}
	l.mu.Unlock()
	oldest, busy := l.Oldest()
	writing := l.Writing.Tick(l.Conn)
	l.noteSlow(muted || writing >= slowAfter)
	if !busy {
		if writing >= timeout && !muted {
			return fmt.Errorf("the broker has not read a request for %s", writing)
		}
		return nil
	}
	if muted {
		l.waiting.Begin()
	}
	waited := l.waiting.Tick(nil)
	l.noteSlow(oldest.Key == kmsg.Produce && waited >= slowAfter)
	if ending && waited >= timeout || oldest.Timeout > 0 && waited >= oldest.Timeout+timeout {
		return fmt.Errorf("the broker has not responded to %s for %s", oldest.Key.Name(), waited)
	}
	return nil
}

func (l *Link) noteSlow(slow bool) {
	if slow {
		l.slowFor = slowTicks
	}
}

// Slow reports whether Stalled has lately found a quota throttle or a slow broker. It is for the same goroutine.
func (l *Link) Slow() bool { return l.slowFor > 0 }
