package client

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// Reading pauses while a connection holds this much. That covers the five batches that a producer keeps in flight,
	// so that its closing is seen behind them.
	maxUnfinishedBytes    = 64 << 20
	maxUnfinishedRequests = 1024
	// smallRequest is how much a connection with at most one other request may read though the memory budget is spent,
	// so that heartbeats and Metadata get through.
	smallRequest = 16 << 10
)

// reader reads the client's requests. All its fields belong to its goroutine.
type reader struct {
	*Conn
	driver *driver
	frames *frame.Reader
	budget decompression
	// batch holds requests that arrived together. They are forwarded together, since a write costs far more than the
	// bytes in it, and before the reader waits for anything.
	batch      []*produce.Request
	bareTokens int // how many SASL tokens without a Kafka header come next

	who observe.Client
	// told holds, for each API, one more than the version that the diagnosis was last told of, and 0 for none.
	told   [kmsg.MaxKey + 1]uint8
	toldAt time.Time
}

func newReader(c *Conn, d *driver) *reader {
	frames := frame.NewReader(c.socket, int(min(c.shared.Config.MaxClientRequest, frame.AnyLength)))
	frames.OnRead = c.reading.Begin
	return &reader{Conn: c, driver: d, frames: frames, budget: newDecompression(c), who: observe.Client{Host: c.host}}
}

func (r *reader) run() {
	defer r.budget.Release() // it holds nothing, unless there was a panic
	defer r.flush()
	for {
		if !r.frames.HasFrame() || !r.driver.hasSpace() {
			r.flush()
		}
		if !r.driver.waitUntil(r.ctx, r.driver.hasSpace) || r.stopped.Load() {
			return
		}
		request := &produce.Request{Memory: r.shared.Frames.Holder()}
		if r.read(request) != nil {
			request.Release()
			return
		}
		r.driver.requests.Add(1)
		r.driver.bytes.Add(int64(len(request.Frame.B)))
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
	r.frames.Bare = r.bareTokens > 0
	request.Frame, err = r.frames.Read(func(bytes int) error { return r.reserve(request, bytes) })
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
		err = fmt.Errorf("%w that --max-client-request sets", err)
	}
	if malformed || errors.Is(err, io.ErrUnexpectedEOF) {
		r.report(observe.BadRequest, fmt.Errorf("from the client: %w", err))
	}
	if !malformed && !r.stopped.Load() {
		r.driver.clientGone()
	}
}

// reserve waits until the memory budget covers more of a request.
func (r *reader) reserve(request *produce.Request, bytes int) error {
	if request.Memory.Held()+bytes <= smallRequest && r.driver.requests.Load() <= 1 {
		request.Memory.Seize(bytes)
		return nil
	}
	if request.Memory.TryTake(bytes) {
		return nil
	}
	if r.reading.End() { // it is not the client that stalls meanwhile
		defer r.reading.Begin()
	}
	r.flush()
	return request.Memory.Take(r.ctx, bytes)
}

// handle reads a request's header, and gives it to its API's handler.
func (r *reader) handle(request *produce.Request) error {
	if r.bareTokens > 0 {
		r.bareTokens, request.Key, request.Version, request.BeforeAuthentication = r.bareTokens-1, kmsg.SASLAuthenticate, broker.BareToken, true
		return nil
	}
	header, err := protocol.ParseRequestHeader(request.Frame.B)
	if err != nil {
		return err
	}
	if r.who.ID != string(header.ClientID) {
		r.who.ID, r.told = string(header.ClientID), [len(r.told)]uint8{}
		r.clientID.Store(new(r.who.ID))
	}
	request.Key, request.Version, request.CorrelationID, request.ClientID = header.Key, header.Version, header.CorrelationID, r.who.ID
	if newest := protocol.MaxVersion(header.Key); header.Version > newest && header.Key != kmsg.ApiVersions {
		return fmt.Errorf("the client sent %s v%d without negotiating it; batchfit reads up to v%d", header.Key.Name(), header.Version, newest)
	}
	api := apiOf(header.Key)
	if request.BeforeAuthentication = api.beforeAuthentication; api.request != nil {
		err = api.request(r, request, header)
	}
	r.tellDiagnosis(request)
	return err
}

// tellDiagnosis notes each API version that the client uses, once.
func (r *reader) tellDiagnosis(request *produce.Request) {
	const repeatAfter = 5 * time.Minute // the diagnosis may have forgotten a client that was idle
	if request.Key == kmsg.Produce && request.ReadAt.Sub(r.toldAt) > repeatAfter {
		r.told = [len(r.told)]uint8{}
	}
	if request.Key <= kmsg.MaxKey && r.told[request.Key] != uint8(request.Version+1) {
		r.told[request.Key], r.toldAt = uint8(request.Version+1), time.Now()
		r.shared.Monitor.Diagnosis.Request(r.who, request.Key, request.Version, r.toldAt)
	}
}
