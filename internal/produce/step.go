package produce

import (
	"cmp"
	"fmt"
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
)

// HasWork reports whether Step can do something. A held request has the connection to itself: it goes on only when
// nothing is in flight and the client has all earlier responses.
func (p *Pipeline) HasWork() bool {
	switch {
	case p.isWriting():
		return false
	case p.held == 0:
		return p.started < len(p.requests)
	}
	return len(p.cutAhead) > 0 || len(p.inFlight) == 0 && p.requests[0].state.isHeld() && p.out.WakeAt.IsZero() && !p.out.Identify
}

// Step does the next piece of work. It may decompress, compress and wait for the Budget. A step that does so sends
// nothing, so that the decision to send is always made with the current time and events.
func (p *Pipeline) Step(now time.Time) Output {
	switch {
	case len(p.cutAhead) > 0:
		for _, b := range p.cutAhead {
			b.delivery.cutAhead()
		}
		p.cutAhead = nil
	case p.held == 0:
		p.forwardQueued(now)
	default:
		p.advance(p.requests[0], now)
	}
	out := p.out
	p.out.Journal = nil
	return out
}

func (p *Pipeline) move(r *Request, to requestState) {
	if r.state.isHeld() {
		p.held--
	}
	if r.state = to; to.isHeld() {
		p.held++
	}
	if p.held == 0 {
		p.latest = nil
	}
}

// forwardQueued forwards requests in order, until one has to be held.
func (p *Pipeline) forwardQueued(now time.Time) {
	for ; p.held == 0 && p.started < len(p.requests); p.started++ {
		if r := p.requests[p.started]; !p.forward(r, now) {
			p.move(r, waiting)
		}
	}
}

// forward sends a request as the client wrote it, with others in flight, if it may go so.
func (p *Pipeline) forward(r *Request, now time.Time) bool {
	switch {
	case r.Response != nil:
		p.move(r, finished)
		return true
	case p.isStale(r, now), p.mustIdentify(r), r.Key == kmsg.EndTxn && !r.transaction.end():
		return false
	case r.Key == kmsg.SASLHandshake && r != p.requests[0]:
		return false // an earlier batch may need more requests, and a broker accepts none during authentication
	case r.Key == kmsg.Produce && (r.transaction.ended() || !r.produce.isForwardable(p, now)):
		return false
	}
	acks0 := r.Acks0() && !p.askForAck(r, now)
	if acks0 && slices.ContainsFunc(p.inFlight, func(sent inFlight) bool { return sent.request.Key == kmsg.Produce }) {
		return false // it could overtake a batch that has to be sent again, and no response would show that
	}
	version := r.Version
	if p.move(r, forwarded); r.Key == kmsg.Produce {
		version = r.produce.request.Version
		r.produce.forward(p.session, now)
	}
	if p.send(inFlight{request: r}, r.Key, version, acks0, r.Frame.B); acks0 {
		p.move(r, finished)
	}
	return true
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
	send := Send{For: r, Key: key, Version: version, Timeout: r.timeout(), Acks0: acks0}
	for _, part := range frame {
		send.Bytes += len(part)
	}
	for i := 0; acks0 && i < len(r.produce.partitions); i++ {
		if b := &r.produce.partitions[i]; b.state == awaited {
			b.state, send.Records = sentAcks0, send.Records+b.Count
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

// advance takes the first request, which is held, one step further.
func (p *Pipeline) advance(r *Request, now time.Time) {
	if r.state == waiting && p.isStale(r, now) {
		p.client = abandoned
		p.move(r, dropped)
		return
	}
	if p.out.Identify = p.mustIdentify(r); p.out.Identify {
		return
	}
	if r.Key != kmsg.Produce {
		if !p.forward(r, now) { // only an EndTxn can still have to wait
			p.out.WakeAt = now.Add(endTxnPoll)
		}
		return
	}
	if l := newLookup(p, r.produce, now); l != nil {
		frame := kmsg.NewRequestFormatter(kmsg.FormatterClientID(r.ClientID)).AppendRequest(nil, l.request, r.CorrelationID)
		p.send(inFlight{request: r, lookup: l}, kmsg.Key(l.request.Key()), l.request.GetVersion(), false, frame)
		return
	}
	if r.state == waiting && p.forward(r, now) {
		return
	}
	p.move(r, delivering)
	r.produce.changed = true

	var sendable []*partition
	advanced := false
	p.wait = nil
	for i := range r.produce.partitions {
		b := &r.produce.partitions[i]
		if advanced = b.advance(p, now) || advanced; b.state == ready {
			sendable = append(sendable, b)
		} else if b.state == done && b.delivery != nil {
			b.delivery.journalRejection(now)
		}
	}
	switch {
	case advanced: // that can also have freed the memory for which another partition waits
	case p.wait != nil:
		p.out.Journal, p.out.WakeAt = p.wait.RoundEnded, p.wait.Until
	case len(sendable) == 0:
		p.move(r, finished)
	default:
		p.sendReady(r, sendable, now)
	}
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

// sendReady sends as many of the batches as fit in a request. Only one piece of a partition is in flight at a time,
// since a rejected one would leave a hole before those behind it.
func (p *Pipeline) sendReady(r *Request, batches []*partition, now time.Time) {
	deadline, wakeAt := r.deadline(), p.mutedUntil
	if !deadline.IsZero() && deadline.Before(wakeAt) {
		wakeAt = deadline
	}
	// Whole batches that are sent for the first time do no harm that the client's own request would not, so they never wait.
	unchanged := r.produce.sentAt.IsZero() && !slices.ContainsFunc(batches, (*partition).isPiece) && !p.isStale(r, now)
	sent, acks0, reason := inFlight{request: r}, r.produce.brokerAcks() == 0, ""
	if !unchanged && !acks0 {
		sent.transaction = r.transaction
	}
	switch {
	case !unchanged && p.client != connected && !r.Acks0():
		p.client, reason = abandoned, "the client left"
	case !unchanged && !deadline.IsZero() && !now.Before(deadline):
		reason = fmt.Sprintf("the delivery reached its timeout of %s", r.deliveryTimeout())
	case !unchanged && now.Before(wakeAt):
		// A muted broker would store a piece later, even if the client has given up by then.
		p.out.WakeAt = wakeAt
		return
	case r.transaction.ended(), !sent.transaction.sending():
		reason = "the producer ended its transaction"
	}
	if reason != "" {
		for _, b := range batches {
			b.stop(reason, &p.shared.repeats)
		}
		return
	}

	sent.batches = r.produce.fitInRequest(batches)
	req := r.produce.requestFor(sent.batches, now)
	if left := deadline.Sub(now).Milliseconds(); !unchanged && !deadline.IsZero() {
		req.TimeoutMillis = int32(min(int64(req.TimeoutMillis), max(left, 1)))
	}
	frame, _ := protocol.ProduceFrame(r.produce.header, req)
	p.send(sent, kmsg.Produce, req.Version, acks0, frame...)
	p.cutAhead = slices.DeleteFunc(slices.Clone(sent.batches), func(b *partition) bool { return !b.isPiece() })
}
