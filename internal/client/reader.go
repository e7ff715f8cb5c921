package client

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/internal/route"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// Reading pauses while a connection holds this much. That covers the five batches that a producer keeps in flight,
	// so that its closing is seen behind them.
	maxBytesHeld    = 64 << 20
	maxRequestsHeld = 1024
	// smallRequest is how much a connection with at most one other request may read though the memory budget is spent,
	// so that heartbeats and Metadata get through.
	smallRequest = 16 << 10
)

var (
	// errResponded is returned by a handler that has responded to the request itself.
	errResponded = errors.New("the proxy has responded")
	// errClosed ends work on a connection whose end has been reported already.
	errClosed = errors.New("the connection is closed")
)

// reader reads the client's requests. All its fields belong to its goroutine.
type reader struct {
	*Conn
	driver *driver
	frames *frame.Reader
	budget decompression
	// batch holds requests that arrived together. They are forwarded together, since a write costs far more than the
	// bytes in it, and before the reader waits for anything.
	batch []*produce.Request
	// confirmed is true once the broker is known to be the right one.
	confirmed  bool
	bareTokens int // how many SASL tokens without a Kafka header come next

	// who has told the diagnosis of the versions in told, each plus one, and last did so at toldAt.
	who    observe.Client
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
		err := r.read(request)
		if err == nil {
			r.driver.hold(request)
			r.batch = append(r.batch, request)
		} else if request.Release(); !errors.Is(err, errResponded) {
			return
		}
	}
}

func (r *reader) flush() {
	if len(r.batch) > 0 {
		r.driver.add(r.batch)
		clear(r.batch)
		r.batch = r.batch[:0]
	}
}

// drain waits until the client has the responses to all earlier requests.
func (r *reader) drain() error {
	if r.flush(); !r.driver.waitUntil(r.ctx, r.driver.isEmpty) {
		return errClosed
	}
	return nil
}

func (r *reader) read(request *produce.Request) (err error) {
	if r.frames.Buffered() {
		r.reading.Begin()
	}
	r.frames.Bare = r.bareTokens > 0
	request.Frame, err = r.frames.Read(func(bytes int) error { return r.reserve(request, bytes) })
	if r.reading.End(); err != nil {
		r.readFailed(err)
	} else if err = r.handle(request); err != nil && !errors.Is(err, errResponded) && !errors.Is(err, errClosed) {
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
		r.bareTokens, request.Key, request.Version = r.bareTokens-1, kmsg.SASLAuthenticate, broker.BareToken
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
	if !r.confirmed && !api.beforeAuthentication {
		err = r.confirmBroker()
	}
	if err == nil && api.request != nil {
		err = api.request(r, request, header)
	}
	r.tellDiagnosis(request)
	return err
}

// confirmBroker asks the broker which cluster it belongs to and which rules it applies. That waits until the client has
// authenticated, which it has when it sends any other request.
func (r *reader) confirmBroker() error {
	if err := r.drain(); err != nil {
		return err
	}
	var metadata kmsg.MetadataResponse
	var err error
	link, versions := r.driver.link, r.versions.Swap(nil)
	if versions == nil { // some clients never ask, and KafkaJS asks one broker only
		versions = kmsg.NewPtrApiVersionsResponse()
		err = link.Ask(kmsg.NewPtrApiVersionsRequest(), versions)
	}
	if err == nil {
		err = link.Ask(protocol.BrokersRequest(versions), &metadata)
	}
	if err == nil {
		err = r.route.Confirm(link.Address(), &metadata)
	}
	switch {
	case err == nil:
		r.confirmed = true
		r.driver.locked(func(p *produce.Pipeline) { p.Broker = limits.BrokerOf(versions, metadata.ClusterID) })
		return nil
	case errors.Is(err, route.ErrWrongBroker):
		r.shared.Monitor.Log.Debug().Str("client", r.peer).Err(err).Msg("closing a connection")
		r.Close()
	case errors.Is(err, frame.ErrMalformed):
		r.failWith(observe.BadResponse, err)
	default:
		r.failWith(observe.BrokerClosed, err)
	}
	return errClosed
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
