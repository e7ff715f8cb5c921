package produce

import (
	"cmp"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/protocol"
)

// This file holds what a Pipeline sends, and when.

const (
	// staleAfter is how long a request may have been held and still be sent after its client has gone. Any later,
	// the client may have sent it again elsewhere, or ended the transaction that it belongs to.
	staleAfter = time.Second
	// endTxnPoll is how often an EndTxn looks whether the sends of its producer's other connections have returned.
	endTxnPoll = 5 * time.Millisecond
	// acksPerSecond is how many of a connection's acks=0 requests that seem to fit get a response from the broker.
	// A response to every one would halve the throughput of a producer that sends thousands.
	acksPerSecond = 100
	// maxHeld bounds the requests that a step looks at. A producer has five in flight, unless it has acks=0.
	maxHeld = 32
)

// HasWork reports whether Step may have something to do.
func (p *Pipeline) HasWork() bool {
	return p.stirred && (p.held > 0 || p.started < len(p.requests)) && !p.isWriting() && !p.out.Identify
}

// Step does the next piece of work. It may decompress, compress and wait for the Budget. A step that cuts a piece sends
// nothing, so that the decision to send one is always made with the current time and events.
func (p *Pipeline) Step(now time.Time) Output {
	p.wait, p.wakeAt, p.stirred = nil, time.Time{}, false
	p.sendForHeld(now)
	p.startQueued(now)
	if !p.isWriting() {
		p.advanceHeld(now)
	}
	if p.stirred = p.stirred || p.isWriting(); p.stirred {
		return p.out
	}
	p.out.Identify = p.broker == nil && p.started < len(p.requests) && len(p.inFlight) == 0 && p.mustIdentify(p.requests[p.started])
	out := p.out
	if p.wait != nil {
		out.Journal = p.wait.RoundEnded
		p.wakeBy(p.wait.Until)
	}
	out.WakeAt = p.wakeAt
	return out
}

func (p *Pipeline) wakeBy(at time.Time) {
	if p.wakeAt.IsZero() || at.Before(p.wakeAt) {
		p.wakeAt = at
	}
}

// move changes a request's state. Lanes exist only while a request is held, so that the common path does without.
func (p *Pipeline) move(r *Request, to requestState) {
	if r.state.isHeld() {
		p.held--
	}
	if r.state = to; to.isHeld() {
		p.held++
	}
	switch {
	case p.held == 0 && p.lanes != nil:
		p.dropLanes()
	case p.held > 0 && p.lanes == nil:
		p.lanes = map[ledger.Partition]*lane{}
		for _, started := range p.requests[:p.started] {
			if started.state < finished {
				p.joinLanes(started)
			}
		}
	}
}

// startQueued starts requests in order, until one has to stay queued.
func (p *Pipeline) startQueued(now time.Time) {
	for p.started < len(p.requests) && p.mayStart(p.requests[p.started], now) {
		r := p.requests[p.started]
		p.started++
		switch {
		case r.Response != nil:
			p.move(r, finished)
		case p.isStale(r, now):
			p.client = abandoned
			p.move(r, dropped)
		case r.Key != kmsg.Produce:
			p.move(r, forwarded)
			p.send(inFlight{request: r}, r.Key, r.Version, false, r.Frame.B)
		case p.held == 0 && r.produce.isForwardable(p, now) && p.forward(r, now):
		default:
			if p.lanes != nil {
				p.joinLanes(r)
			}
			p.move(r, waiting)
			p.stirred = true
		}
	}
}

// mayStart reports whether the first queued request can leave that state.
func (p *Pipeline) mayStart(r *Request, now time.Time) bool {
	switch {
	case r.Response != nil, p.isStale(r, now):
		return true
	case p.mustIdentify(r), p.isExcluded(r):
		return false
	case r.Key == kmsg.Produce: // nothing is decided before its topics' names are known
		if !r.produce.lookingUp {
			p.sendLookup(r, newNameLookup(p, r.produce))
		}
		return !r.produce.lookingUp && p.held < maxHeld
	case p.held > 0: // it may be meant to take effect after the batches, and its response may keep theirs waiting
		return false
	case r.Key == kmsg.EndTxn && !r.transaction.end():
		p.wakeBy(now.Add(endTxnPoll))
		return false
	}
	// An earlier batch may need more requests, and a broker accepts none during authentication.
	return r.Key != kmsg.SASLHandshake || r == p.requests[0]
}

// isExcluded reports whether a request has to wait because it, or one before it, is a Fetch whose response may hold stubs.
func (p *Pipeline) isExcluded(r *Request) bool {
	if p.shared.StoreURI == "" {
		return false
	}
	started := p.requests[:p.started]
	for i := len(started) - 1; i >= 0; i-- {
		if earlier := started[i]; earlier.state < finished && (earlier.Fetch != nil || r.Fetch != nil && earlier.Key == kmsg.Produce) {
			return true
		} else if r.Fetch == nil && earlier.state == forwarded {
			break // no such Fetch is unfinished before it
		}
	}
	return false
}

// forward sends a Produce request that isForwardable as the client wrote it, unless it has to wait.
func (p *Pipeline) forward(r *Request, now time.Time) bool {
	if r.transaction.ended() {
		return false
	}
	acks0 := r.Acks0() && !p.askForAck(r, now)
	if acks0 && p.mayFollowBatches(r) {
		return false // it could overtake one that has to be sent again, and no response would show that
	}
	p.sendConfigLookup(r, now)
	state := r.produce.forward(p.session, now)
	if p.send(inFlight{request: r}, r.Key, r.produce.request.Version, acks0, r.Frame.B); acks0 {
		state = finished
	}
	p.move(r, state)
	return true
}

// mayFollowBatches reports whether earlier batches of a request's partitions may be unfinished. Only lanes tell for sure.
func (p *Pipeline) mayFollowBatches(r *Request) bool {
	if p.lanes == nil {
		return slices.ContainsFunc(p.inFlight, func(sent inFlight) bool { return sent.lookup == nil && sent.request.Key == kmsg.Produce })
	}
	for i := range r.produce.partitions {
		if r.produce.partitions[i].followsAnotherRequest() {
			return true
		}
	}
	return false
}

// askForAck turns acks=0 into acks=1 in a request that is about to be forwarded, if split mode wants that and the
// connection has not had its share.
func (p *Pipeline) askForAck(r *Request, now time.Time) bool {
	if now.Sub(p.acksFrom) >= time.Second {
		p.acksLeft, p.acksFrom = acksPerSecond, now
	}
	if p.acksLeft == 0 || r.produce.brokerAcks() == 0 {
		return false
	}
	p.acksLeft--
	protocol.SetAcks(r.Frame.B, r.produce.header, &r.produce.request, 1)
	return true
}

func (p *Pipeline) send(sent inFlight, key kmsg.Key, version int16, acks0 bool, frame ...[]byte) {
	r := sent.request
	sent.version = version
	send := Send{For: r, Key: key, Version: version, Timeout: r.timeout(), Acks0: acks0}
	for _, part := range frame {
		send.Bytes += len(part)
	}
	for i := 0; acks0 && i < len(r.produce.partitions); i++ {
		if b := &r.produce.partitions[i]; b.state == awaited {
			b.state, send.Records = sentAcks0, send.Records+b.Count
			p.leaveLane(b)
		}
	}
	if p.out.Sends, p.out.Frames = append(p.out.Sends, send), append(p.out.Frames, frame...); !acks0 {
		p.inFlight = append(p.inFlight, sent)
	}
}

// mustIdentify reports whether a request has to wait until the broker is identified.
func (p *Pipeline) mustIdentify(r *Request) bool { return p.broker == nil && !r.BeforeAuthentication }

// isStale reports whether a request is dropped because nobody waits for its response and it could do harm.
func (p *Pipeline) isStale(r *Request, now time.Time) bool {
	if p.client == connected || r.Acks0() {
		return false
	}
	return p.client == abandoned || (r.Key == kmsg.Produce || r.Key == kmsg.EndTxn) && now.Sub(r.ReadAt) > staleAfter
}

// waits notes that the step has to wait for the journal, unless wait is nil.
func (p *Pipeline) waits(wait *ledger.Wait) bool {
	p.wait = cmp.Or(p.wait, wait)
	return wait != nil
}

// awaitsLoad reports whether the journal has yet to tell what it knows of a batch's producer. If it cannot, an unsplit
// batch goes by the log end offset instead, and a piece fails when its plan cannot be written.
func (p *Pipeline) awaitsLoad(b *partition, now time.Time) bool {
	if !b.Idempotent() {
		return false
	}
	wait, _ := p.session.Load(&b.PartitionBatch, time.Time{}, now)
	return p.waits(wait)
}
