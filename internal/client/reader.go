package client

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/protocol"
)

// reader reads the client's requests. All its fields belong to its goroutine.
type reader struct {
	*Conn
	driver *driver
	frames *frame.Reader
	budget working
	// batch holds requests that arrived together. They are forwarded together, since a write costs far more than the
	// bytes in it, and before the reader waits for anything.
	batch  []*produce.Request
	tokens bareTokens

	who observe.Client
	now time.Time // when the latest request was read
	// told holds, for each API, one more than the version that the diagnosis was last told of, and 0 for none. It was
	// last cleared at toldSince.
	told      [kmsg.MaxKey + 1]uint8
	toldSince time.Time
}

func newReader(c *Conn, d *driver) *reader {
	frames := frame.NewReader(c.socket, int(min(c.shared.Config.MaxClientRequest, frame.AnyLength)))
	frames.Unread(c.readAhead)
	frames.OnRead = func(bytes int) {
		c.reading.Begin()
		c.arrival.add(bytes)
	}
	return &reader{Conn: c, driver: d, frames: frames, budget: newWorking(c), who: observe.Client{Host: c.host}}
}

func (r *reader) run() {
	defer r.budget.Release() // it holds nothing, unless there was a panic
	defer r.frames.Close()
	flush := r.flush // made once, as it allocates
	defer flush()
	for {
		if !r.frames.HasFrame() || !r.driver.hasSpace() {
			r.flush()
		}
		if !r.driver.waitUntil(r.ctx, r.driver.hasSpace) || r.stopped.Load() {
			return
		}
		request := &produce.Request{Memory: r.memory.frames.Holder()}
		request.Memory.BeforeWait = flush
		if r.reserveBacklog() != nil || r.read(request) != nil {
			request.Release()
			return
		}
		if r.tokens.unanswered {
			r.sendUnanswered(request)
			continue
		}
		r.driver.requests.Add(1)
		r.batch = append(r.batch, request)
	}
}

func (r *reader) flush() {
	if len(r.batch) > 0 {
		r.driver.add(r.batch)
		clear(r.batch)
		r.batch = r.batch[:0]
	}
}

func (r *reader) read(request *produce.Request) (err error) {
	if r.frames.Buffered() {
		r.reading.Begin()
	}
	r.frames.Bare = r.tokens.left > 0
	request.Frame, err = r.frames.Read(func(bytes int) error { return r.reserveFrame(request, bytes) })
	r.arrival.end()
	if r.reading.End(); err != nil {
		r.readFailed(err)
	} else if err = r.handle(request); err != nil {
		r.report(observe.BadRequest, err)
	}
	return err
}

func (r *reader) readFailed(err error) {
	malformed := errors.Is(err, frame.ErrMalformed)
	if errors.Is(err, frame.ErrTLS) {
		err = fmt.Errorf("%w: the client expects TLS, and this port is plaintext; turn TLS off in the client, or set --tls-cert", err)
	} else if errors.Is(err, frame.ErrTooLong) {
		err = fmt.Errorf("%w; raise --max-client-request, whose default may have been lowered to fit the container's memory", err)
	}
	if errors.Is(err, frame.ErrProxyHeader) && r.now.IsZero() {
		r.report(observe.ProxyProtocol, r.unexpectedProxyHeader())
	} else if malformed || errors.Is(err, io.ErrUnexpectedEOF) {
		r.report(observe.BadRequest, fmt.Errorf("from the client: %w", err))
	}
	if !malformed && !r.stopped.Load() {
		r.driver.clientGone()
	}
}

// reserveFrame waits until the frames pool covers more of a request's frame.
func (r *reader) reserveFrame(request *produce.Request, bytes int) (err error) {
	if !request.Memory.TryBegin(bytes) {
		r.arrival.end() // it is not the client that stalls meanwhile
		r.reading.End()
		r.flush()
		err = request.Memory.Begin(bytes)
		r.reading.Begin()
	}
	if request.Memory.Held() > frame.FirstAllocation {
		r.arrival.begin()
	}
	return err
}

// reserveBacklog waits until the frames pool covers one more unfinished request, if there are many.
func (r *reader) reserveBacklog() error {
	if backlog := &r.driver.backlog; r.driver.requests.Load() >= freeRequests && !backlog.TryBegin(bytesPerRequest) {
		r.flush()
		return backlog.Begin(bytesPerRequest)
	}
	return nil
}

// handle reads a request's header, and gives it to its API's handler.
func (r *reader) handle(request *produce.Request) error {
	if r.now.IsZero() && r.tokens == (bareTokens{}) && protocol.IsGSSToken(request.Frame.B) {
		if err := r.expectTokens(gssapi); err != nil {
			return err
		}
	}
	if r.tokens.left > 0 {
		r.takeToken(request)
		return nil
	}
	header, err := protocol.ParseRequestHeader(request.Frame.B)
	if err != nil {
		return err
	}
	if id := header.ClientID[:min(len(header.ClientID), observe.MaxText)]; r.who.ID != string(id) {
		r.who.ID, r.told = string(id), [len(r.told)]uint8{}
		r.clientID.Store(new(r.who.ID))
	}
	request.Key, request.Version, request.CorrelationID, request.ClientID = header.Key, header.Version, header.CorrelationID, r.who.ID
	if newest := protocol.MaxVersion(header.Key); header.Version > newest && header.Key != kmsg.ApiVersions {
		return fmt.Errorf("the client sent %s v%d without negotiating it; batchfit reads up to v%d", header.Key.Name(), header.Version, newest)
	}
	if user := r.sasl.user(); user != r.who.User {
		r.who.User, r.told = user, [len(r.told)]uint8{}
	}
	r.now = time.Now()
	api := apiOf(header.Key)
	if r.sasl.underWay.Load() != api.beforeAuthentication {
		r.sasl.underWay.Store(api.beforeAuthentication)
	}
	if request.BeforeAuthentication = api.beforeAuthentication; api.request != nil {
		err = api.request(r, request, header)
	}
	r.tellDiagnosis(request)
	return err
}

// tellDiagnosis notes each API version that the client uses, about once a minute.
func (r *reader) tellDiagnosis(request *produce.Request) {
	if r.now.Sub(r.toldSince) >= time.Minute {
		r.told, r.toldSince = [len(r.told)]uint8{}, r.now
	}
	if request.Key <= kmsg.MaxKey && r.told[request.Key] != uint8(request.Version+1) {
		r.told[request.Key] = uint8(request.Version + 1)
		r.shared.Monitor.Diagnosis.Request(r.who, request.Key, request.Version, r.now)
		r.noteUse(request.Key)
	}
}
