package produce

import (
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/protocol"
)

// This file holds what a step does for the requests that are held.

// sendForHeld sends all that can leave for them.
func (p *Pipeline) sendForHeld(now time.Time) {
	first := true
	for _, r := range p.requests[:p.started] {
		switch r.state {
		case waiting:
			p.sendWaiting(r, first, now)
		case delivering:
			p.sendDelivering(r, first, now)
		default:
			continue
		}
		first = first && !r.state.isHeld()
	}
}

// sendWaiting forwards a request if it can, so that the broker gets the client's own bytes. Otherwise it lets the batches go
// their own ways, once none waits for configs.
func (p *Pipeline) sendWaiting(r *Request, first bool, now time.Time) {
	if p.isStale(r, now) {
		p.drop(r)
		return
	}
	if !first && now.Before(p.mutedUntil) {
		p.wakeBy(p.mutedUntil)
		return
	}
	awaitsConfigs, needsDelivery, blocked := false, r.transaction.ended(), 0
	for i := range r.produce.partitions {
		b := &r.produce.partitions[i]
		switch decision := b.decide(p, now); {
		case decision == lookUp:
			awaitsConfigs = true
		case decision != forward:
			needsDelivery = true
		case b.followsAnotherRequest() && (!b.isNextToSend() || !b.mayLeave(p, now)):
			blocked++
		}
	}
	switch p.sendConfigLookup(r, now); {
	case awaitsConfigs:
	case needsDelivery, 0 < blocked && blocked < len(r.produce.partitions) && !r.produce.repeatsPartition:
		p.move(r, delivering)
	case blocked == 0:
		p.forward(r, now)
	}
}

// drop gives up a request of which nothing was sent.
func (p *Pipeline) drop(r *Request) {
	p.client = abandoned
	for i := range r.produce.partitions {
		r.produce.partitions[i].quitLane(p)
	}
	p.move(r, dropped)
}

func (p *Pipeline) sendDelivering(r *Request, first bool, now time.Time) {
	var sendable []*partition
	for i := range r.produce.partitions {
		b := &r.produce.partitions[i]
		if b.state == rechecking {
			b.recheck(p, now)
		}
		if b.state == offloading && b.before == nil {
			b.delivery.offload(r, now)
		}
		if (b.state == ready || b.state == awaited && b.delivery != nil && b.delivery.upcoming.journaled) && b.mayLeave(p, now) {
			sendable = append(sendable, b)
		}
	}
	if p.sendConfigLookup(r, now); !r.produce.lookingUp {
		p.sendLookup(r, newEndLookup(p, r.produce))
	}
	if len(sendable) > 0 {
		p.sendReady(r, sendable, first, now)
	}
}

// sendReady sends as many of the batches as fit in a request.
func (p *Pipeline) sendReady(r *Request, batches []*partition, first bool, now time.Time) {
	deadline, wakeAt := r.deadline(), p.mutedUntil
	if !deadline.IsZero() && deadline.Before(wakeAt) {
		wakeAt = deadline
	}
	// Whole batches that are sent for the first time do no harm that the client's own request would not.
	harmless := !slices.ContainsFunc(batches, func(b *partition) bool { return b.isPiece() || len(b.brokerErrors) > 0 }) && !p.isStale(r, now)
	unchanged := harmless && r.produce.sentAt.IsZero()
	sent, acks0, reason := inFlight{request: r}, r.produce.brokerAcks() == 0, ""
	if !unchanged && !acks0 {
		sent.transaction = r.transaction
	}
	switch {
	case !harmless && p.client != connected && !r.Acks0():
		p.client, reason = abandoned, clientLeftReason
	case !unchanged && !deadline.IsZero() && !now.Before(deadline):
		reason = r.timeoutReason()
	case (!unchanged || !first) && now.Before(wakeAt):
		// A muted broker would store a piece later, even if the client has given up by then.
		p.wakeBy(wakeAt)
		return
	case r.transaction.ended(), !sent.transaction.sending():
		reason = transactionEndedReason
	}
	if reason != "" {
		for _, b := range batches {
			if b.state == ready { // the others stop once they have nothing in flight
				b.stop(reason, p)
			}
		}
		return
	}

	batches, version, header := r.produce.ofOneVersion(batches)
	sent.batches = r.produce.fitInRequest(batches)
	req := r.produce.requestFor(sent.batches, p.session, now)
	req.Version = version
	if left := deadline.Sub(now).Milliseconds(); !unchanged && !deadline.IsZero() {
		req.TimeoutMillis = int32(min(int64(req.TimeoutMillis), max(left, 1)))
	}
	frame, _ := protocol.ProduceFrame(header, req)
	p.send(sent, kmsg.Produce, req.Version, acks0, frame...)
}

// advanceHeld takes the first request that can go further one step further.
func (p *Pipeline) advanceHeld(now time.Time) {
	for _, r := range p.requests[:p.started] {
		if r.state == delivering && !p.stirred {
			// No response can be taken or given while a step waits for memory.
			p.mayOpen = r == p.requests[0] && len(p.inFlight) == 0 || !p.budget.Scarce()
			for i := range r.produce.partitions {
				p.stirred = r.produce.partitions[i].advance(p, now) || p.stirred
			}
			p.stirred = p.finishIfDone(r, now) || p.stirred
		}
	}
}

// finishIfDone finishes a request whose batches have all left their lanes.
func (p *Pipeline) finishIfDone(r *Request, now time.Time) bool {
	for i := range r.produce.partitions {
		if b := &r.produce.partitions[i]; b.lane != nil || b.delivery != nil && b.delivery.journalsRejection(now) {
			return false
		}
	}
	p.move(r, finished)
	return true
}
