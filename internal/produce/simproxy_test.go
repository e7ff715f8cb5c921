package produce_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// simProxy is one life of one replica.
type simProxy struct {
	*world
	name   string
	shared *produce.Shared
	store  *simStore // nil without a journal
	// held is the decompression memory of all connections. With oneOpen, each can open only one batch at a time.
	held            int
	oneOpen, scarce bool
}

func newSimProxy(w *world) *simProxy {
	cfg := config.Config{Mode: w.mode, Compress: w.compress, MaxRequestSize: config.Size(w.maxRequestSize), Bridge: true}
	if w.IntN(2) == 0 { // the mode then applies only once a topic's name is known
		cfg.Mode, cfg.Rules = config.Flag, []config.Rule{{Topic: "events", Mode: w.mode}, {Topic: "orders", Mode: w.mode}}
	}
	if w.lives++; w.offloads {
		cfg.Offload = "store"
	}
	p := &simProxy{world: w, name: fmt.Sprint("proxy ", w.lives), shared: newShared(cfg), oneOpen: w.IntN(3) == 0, scarce: w.IntN(6) == 0}
	if w.offloads {
		p.shared.StoreURI = storeURI
	}
	if w.state != noJournal {
		p.shared.Ledger = ledger.New([]int{1, 30}[w.IntN(2)]) // at 1, each partition evicts the others
		p.store = newSimStore(p)
	}
	return p
}

// simConn is a connection. It stands for the sockets and goroutines around a pipeline, and decides nothing: each of its
// steps is one event, or one thing that the pipeline asked for.
type simConn struct {
	*simProxy
	number     int
	authorized bool
	hasWritten [3]bool // to each of partitions
	probed     bool
	uploads    []simUpload
	pipeline   *produce.Pipeline
	open       int // its share of held

	// inFlight are the sends to which the pipeline has no response. Acknowledged says for each partition whether it has had
	// a success, and failed whether an error since nothing was in flight.
	inFlight             []simSend
	acknowledged, failed [3]bool

	toProxy   []*simRequest
	toBroker  []simSend
	responses []simResponse
	toClient  [][]byte

	// requests are those in the pipeline. Unwritten is the Output being written, until wrote, and finished are the
	// requests being responded to.
	requests  []*simRequest
	unwritten produce.Output
	sends     []simSend
	wrote     bool
	finished  []*produce.Request
	wakeAt    time.Time
	awaited   <-chan struct{} // a round of the journal

	// mutedUntil is the broker's throttle, and toldMuted that which the pipeline has been told of.
	mutedUntil, toldMuted                               time.Time
	lastOther                                           int32 // the latest request of another API that was sent
	identifying, identified, clientClosed, gone, closed bool
}

// simSend is a request to the broker, on behalf of one of the client's.
type simSend struct {
	*k.Exchange
	of       *simRequest
	hasPiece bool
	// isPiece has an entry for each partition that it holds, by its place in partitions.
	isPiece map[int]bool
	at      time.Time
}

type simResponse struct {
	kmsg.Response
	frame          []byte
	at, mutedUntil time.Time
	limit          int // the topic's, when the broker responded
}

// connect opens a connection to any replica, as a balancer would.
func (w *world) connect(authorized bool) *simConn {
	p := w.replicas[w.IntN(len(w.replicas))]
	c := &simConn{simProxy: p, authorized: authorized, number: int(p.client.lastID)}
	c.pipeline = p.shared.NewPipeline(c)
	p.conns = append(p.conns, c)
	return c
}

func (c *simConn) String() string { return fmt.Sprint("connection ", c.number, " to ", c.name) }

func (*simConn) MaxBytes() int  { return 1 << 20 }
func (c *simConn) Full() bool   { return c.oneOpen && c.open > 0 }
func (c *simConn) Scarce() bool { return c.scarce }
func (c *simConn) Give(n int)   { c.open, c.held = c.open-n, c.held-n }

func (c *simConn) Take(n int) error {
	c.Give(-n)
	return nil
}

func (c *simConn) isOver() bool { return c.closed && len(c.toBroker) == 0 }

// arrivesAt returns when the broker can take the next request, and returnsAt when the proxy can take the next response.
func (c *simConn) arrivesAt() time.Time {
	if len(c.toBroker) > 0 && c.toBroker[0].at.Add(c.latency).After(c.mutedUntil) {
		return c.toBroker[0].at.Add(c.latency)
	}
	return c.mutedUntil
}

func (c *simConn) returnsAt() time.Time {
	if len(c.responses) == 0 {
		return time.Time{}
	}
	return c.responses[0].at.Add(c.latency)
}

// steps appends what can happen next.
func (c *simConn) steps(enabled []func()) []func() {
	if len(c.toBroker) > 0 && !c.clock.Before(c.arrivesAt()) {
		enabled = append(enabled, c.reachBroker)
	}
	if c.closed {
		return enabled
	}
	if len(c.toProxy) > 0 {
		enabled = append(enabled, c.read)
	} else if c.clientClosed && !c.gone {
		enabled = append(enabled, c.seeClientGone)
	}
	if c.pipeline.HasWork() {
		enabled = append(enabled, c.step)
	}
	if len(c.uploads) > 0 && (c.gone || !c.clock.Before(c.offload.slowUntil)) {
		enabled = append(enabled, c.endUpload)
	}
	if c.identifying {
		enabled = append(enabled, c.identify)
	}
	if len(c.unwritten.Sends) > 0 {
		enabled = append(enabled, c.write)
	}
	if len(c.responses) > 0 && !c.clock.Before(c.returnsAt()) {
		enabled = append(enabled, c.takeResponse)
	}
	if c.finished == nil {
		c.finished = c.pipeline.Finished()
	}
	if len(c.finished) > 0 {
		enabled = append(enabled, c.respond)
	} else {
		c.finished = nil
	}
	if !c.wakeAt.IsZero() && !c.clock.Before(c.wakeAt) || isClosed(c.awaited) {
		enabled = append(enabled, c.fireTimer)
	}
	if c.gone && c.pipeline.Settled() {
		enabled = append(enabled, c.close)
	}
	return enabled
}

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}

func (c *simConn) read() {
	n := 1 + c.IntN(len(c.toProxy))
	var read []*produce.Request
	for _, r := range c.toProxy[:n] {
		r.readAt, c.requests, read = c.clock, append(c.requests, r), append(read, decode(c.shared, r.frame, c, c.clock))
		if r.key == kmsg.EndTxn {
			for _, other := range c.conns { // it does not stop the pieces of another replica
				r.ends = append(r.ends, slices.DeleteFunc(slices.Clone(other.requests), func(held *simRequest) bool { return held.epoch != r.epoch || other.simProxy != c.simProxy })...)
			}
		}
	}
	c.toProxy = c.toProxy[n:]
	c.take(c.pipeline.Add(c.clock, read...))
}

func (c *simConn) seeClientGone() {
	c.gone = true
	c.pipeline.ClientGone()
}

func (c *simConn) step() {
	c.take(c.pipeline.Step(c.clock))
	c.beginUploads()
}

func (c *simConn) identify() {
	c.identifying, c.identified = false, true
	c.pipeline.Identified(kafka)
}

func (c *simConn) fireTimer() {
	c.wakeAt, c.awaited = time.Time{}, nil
	c.pipeline.Timer()
}

// take checks an Output against the rules for what may be sent when.
func (c *simConn) take(out produce.Output) {
	if c.identifying = c.identifying || out.Identify; !out.WakeAt.IsZero() {
		c.wakeAt, c.awaited = out.WakeAt, out.Journal
	}
	if len(out.Sends) == 0 {
		return
	}
	c.require(len(c.unwritten.Sends) == 0, "two goroutines would write at once")
	c.require(c.identified, "a request was sent before the broker was identified")
	c.unwritten, c.sends = out, nil
	stream := bytes.NewReader(slices.Concat(out.Frames...))
	for _, send := range out.Sends {
		frame, err := k.ReadFrame(stream)
		c.require(err == nil, "a frame is cut off")
		sent := simSend{Exchange: k.ParseExchange(frame), at: c.clock, isPiece: map[int]bool{}}
		c.require(sent.Request != nil && sent.Key == send.Key && sent.CorrelationID == send.For.CorrelationID, "a frame is not what its Send says")
		sent.of = c.requests[slices.IndexFunc(c.requests, func(r *simRequest) bool { return r.id == sent.CorrelationID })]
		if req := sent.Produce(); req != nil && !isProbe(req) {
			c.require((req.Acks == 0) == send.Acks0, "a Send is wrong about acks")
			sent.of.acks0 = send.Acks0
			c.checkProduce(&sent, req)
		} else if sent.of.key != kmsg.Produce {
			c.lastOther = sent.CorrelationID
		}
		if c.sends = append(c.sends, sent); !send.Acks0 {
			c.inFlight = append(c.inFlight, sent)
		}
	}
}

func (c *simConn) isLookingUp() bool {
	return slices.ContainsFunc(c.inFlight, func(sent simSend) bool { return sent.Key == kmsg.DescribeConfigs })
}

// checkWindow holds a send against those of its partition that are in flight.
func (c *simConn) checkWindow(at int, withPieces bool) {
	sends := 1
	for _, sent := range c.inFlight {
		if isPiece, holds := sent.isPiece[at]; holds {
			sends, withPieces = sends+1, withPieces || isPiece
		}
	}
	if !withPieces || sends == 1 {
		return
	}
	c.require(c.client.idempotent, "a piece without idempotence is in flight with another send")
	c.require(c.acknowledged[at], "pieces are pipelined before anything was acknowledged")
	c.require(!c.failed[at], "a send follows an error before all in flight have their responses")
	if c.require(sends <= 5, "more is in flight than the broker's window holds"); sends == 5 {
		c.fullWindows++
	}
}

// noteResponse keeps what checkWindow needs.
func (c *simConn) noteResponse(resp kmsg.Response) {
	probe := len(c.inFlight[0].isPiece) == 0
	c.inFlight = c.inFlight[1:]
	if produced, ok := resp.(*kmsg.ProduceResponse); ok && !probe {
		for _, t := range produced.Topics {
			for _, p := range t.Partitions {
				at := partitionAt(t.Topic, t.TopicID, p.Partition)
				c.acknowledged[at] = c.acknowledged[at] || p.ErrorCode == 0
				c.failed[at] = (c.failed[at] || p.ErrorCode != 0) && slices.ContainsFunc(c.inFlight, func(sent simSend) bool {
					_, holds := sent.isPiece[at]
					return holds
				})
			}
		}
	}
}

func (c *simConn) checkProduce(sent *simSend, req *kmsg.ProduceRequest) {
	r, client := sent.of, &c.client
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			const countAt = 57
			at := partitionAt(t.Topic, t.TopicID, p.Partition)
			sent.isPiece[at] = int(binary.BigEndian.Uint32(p.Records[countAt:])) != len(r.batches[at].Records) || bytes.Contains(p.Records, []byte(storeURI))
			sent.hasPiece = sent.hasPiece || sent.isPiece[at]
			c.checkWindow(at, sent.isPiece[at])
		}
	}
	if r.sentAt.IsZero() {
		r.sentAt = c.clock
		c.require(r.id > c.lastOther, "a request of another API overtook a batch")
		c.require(!c.gone || client.acks == 0 || c.clock.Sub(r.readAt) <= time.Second, "a stale request was sent after its client had gone")
	}
	if !sent.hasPiece {
		return
	}
	deadline := r.sentAt.Add(max(client.timeout, 30*time.Second))
	if client.transactional {
		deadline = r.readAt.Add(client.timeout)
	}
	c.require(c.mode == config.Split, "a batch was split in another mode")
	c.require(!c.clock.Before(c.toldMuted), "a piece was sent to a muted broker")
	c.require(client.acks == 0 || !c.gone, "a piece was sent after its client had gone")
	c.require(client.acks == 0 || c.clock.Before(deadline), "a piece was sent after the delivery's timeout")
}

// write takes two steps, since a response can come before the write has returned.
func (c *simConn) write() {
	if c.wrote = !c.wrote; c.wrote {
		var want []byte
		for _, sent := range c.sends {
			want = append(binary.BigEndian.AppendUint32(want, uint32(len(sent.Frame))), sent.Frame...)
		}
		c.require(bytes.Equal(slices.Concat(c.unwritten.Frames...), want), "a frame changed before it was written")
		c.toBroker = append(c.toBroker, c.sends...)
		return
	}
	c.unwritten = produce.Output{}
	c.pipeline.Written()
}

func (c *simConn) reachBroker() {
	sent := c.toBroker[0]
	c.toBroker = c.toBroker[1:]
	if resp := c.broker.handle(c, sent); resp != nil {
		c.responses = append(c.responses, simResponse{resp, k.ResponseFrame(sent.CorrelationID, resp), c.clock, c.mutedUntil, c.limit})
	}
}

func (c *simConn) takeResponse() {
	resp := c.responses[0]
	if c.responses, c.toldMuted = c.responses[1:], resp.mutedUntil; resp.limit > c.limit {
		c.broker.loweredAt = c.clock
	}
	c.noteResponse(resp.Response)
	c.require(takeResponse(c.pipeline, resp.frame, c.clock) == nil, "a sound response is taken as malformed")
}

func (c *simConn) respond() {
	lostLeader := false
	for _, r := range c.finished {
		if r.HasResponse() {
			c.toClient = append(c.toClient, responseFrame(r, c.clock))
		}
		lostLeader = lostLeader || r.LostLeader()
		c.observe(r)
	}
	c.finished = nil
	if c.pipeline.Retire(); lostLeader {
		c.close()
	}
}

func (c *simConn) observe(r *produce.Request) {
	of, observed := c.requests[0], 0
	c.requests = c.requests[1:]
	c.require(r.CorrelationID == of.id, "requests finish out of order")
	for i := range r.Batches() {
		o := new(observe.Batch)
		r.Observe(i, o, protocol.FixedRoom(1<<20), c.clock)
		if observed++; o.Outcome == observe.Split {
			c.split++
		}
		if o.Outcome == observe.Offloaded {
			c.offload.offloaded++
			// Only a retry, or a record that the broker has rejected, comes to the store after the first piece.
			isRetry := of.batches[slices.Index(partitions, simPartition{o.Topic, o.Partition})].isRetry
			c.require(o.Offload.StoreError == "" || o.Pieces == 0 || isRetry || o.Recovered || len(o.BrokerErrors) > 0, "a part of a batch is written though the store has failed")
		}
		if o.Recovered {
			c.recovered++
		}
		if at := slices.Index(partitions, simPartition{o.Topic, o.Partition}); at >= 0 && c.authorized {
			c.client.checkObservation(at, of.batches[at], o, of.acks0)
		} else {
			c.require(o.NoResponse || !c.authorized, "a batch was decided under its topic's id")
		}
	}
	c.require(observed == len(of.batches), "a batch is not observed exactly once")
}

// close breaks the connection. What the broker has been sent may still be stored.
func (c *simConn) close() {
	if c.closed {
		return
	}
	c.closed, c.wakeAt = true, time.Time{}
	c.cancelUploads()
	for _, r := range slices.Concat(c.finished, c.pipeline.Close(c.clock)) {
		c.observe(r)
	}
	if !c.gone {
		c.toBroker = c.toBroker[:c.IntN(len(c.toBroker)+1)]
	}
}
