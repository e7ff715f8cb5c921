package produce

import (
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

// partition is the batch that a request holds for one partition, and what has become of it.
type partition struct {
	ledger.PartitionBatch
	of        *produceRequest
	name      partitionName
	data      []byte
	sentMagic int8 // the format in which a bridged batch came
	topic     *limits.Topic
	policy    config.Policy

	state state
	// The header and size were measured under limit. OpenErr is why the batch could not be opened, if it had to be.
	limit   limits.Limit
	settled *limits.Settled // what limit was made of, if it is that
	size    limits.Size
	openErr error

	// sent is the oldest send whose response is not dealt with, or in the state ready the next one. Response is the
	// broker's to it, or in the state done the client's.
	sent        send
	response    errcode.Response
	respondedAt time.Time
	delivery    *delivery // nil unless the batch needs more than to be sent once
	// before and behind are its neighbours in its lane, if it is in one.
	lane           *lane
	before, behind *partition
	// replay is true if it was sent behind a batch that was rejected, and has been stored since.
	replay bool
	// provisional is true if it goes ahead of its topic's configs, and expectsEntry while its response is decoded.
	provisional, expectsEntry bool
	// forged is true if the batch would pass for a stub.
	forged bool
	// behindStoreFailure is true if it failed only for being behind a batch that the offload store failed.
	behindStoreFailure bool

	// outcome is set only where the proxy decides it. Cause says why a batch was not split.
	outcome      observe.Outcome
	cause        string
	brokerErrors []int16
}

// state is where a partition's batch stands. On the common path it goes from unchecked to awaited to done.
type state uint8

const (
	unnamed    state = iota // its topic id has to be looked up; until then no rule applies and nothing is decided
	unchecked               // its topic's configs may be due for a lookup
	rechecking              // a response contradicts those configs, so they are looked up again
	pending                 // its next send has to be chosen; it stays so while there is no memory to open it
	offloading              // the values of its offloaded records have to be put in the store first
	chosen                  // that send may need a log end offset, or wait for the journal
	locating                // the partition's log end offset, or its last stable offset, has to be looked up
	ready                   // the send waits to leave, perhaps for room behind those in flight
	awaited                 // it is in flight
	responded               // the response has to be dealt with
	omitted                 // the broker left it out of its response
	done                    // the client's response is final
	sentAcks0               // it was sent with acks=0, so no response comes
)

// send is a batch or piece as it goes to the broker, and the configs that it was measured under.
type send struct {
	split.Piece
	isPiece bool
	configs *limits.Configs
}

type partitionName = protocol.ProducePartition

func sameTopic(a, b *partitionName) bool { return a.Topic == b.Topic && a.TopicID == b.TopicID }

// fixedBytesOf bounds from above what a partition takes in a request besides its batch.
func fixedBytesOf(name *partitionName) int {
	const idCountIndexLengthAndTags = 32
	return len(name.Topic) + idCountIndexLengthAndTags
}

// decision is what to do with a batch.
type decision uint8

const (
	lookUp    decision = iota // first look up its topic's name or configs
	forward                   // send it as the client did, if possible in the client's own request
	sendAlone                 // send it whole, with no more behind it than a piece may have
	shrink                    // compress or split it; if that cannot work, send it whole for the broker to reject
	reject                    // respond with an error, without sending it
)

// decide is the one place that decides whether a batch goes whole.
func (b *partition) decide(p *Pipeline, now time.Time) decision {
	b.measure(p.budget, now)
	switch splits := b.policy.Mode == config.Split; {
	case b.state == unnamed, b.state == unchecked && b.awaitsConfigs(p, now):
		return lookUp
	case b.of.repeatsPartition:
		return forward
	case b.outcome == observe.Rejected, b.forged, b.policy.Mode == config.Reject && b.limit.Exceeds(b.size.Least):
		return reject
	case splits && (b.limit.Exceeds(b.size.Bytes) || b.delivery != nil && b.delivery.wholeRejection != nil):
		return shrink
	case b.of.tooLong, splits && !b.provisional && !b.limit.Admits(b.size), splits && b.of.request.Acks == 0 && !b.topic.FitsRecently(now, b.size),
		splits && !p.session.CanForward(&b.PartitionBatch, now):
		return sendAlone
	}
	return forward
}

// findTopic applies the rules as soon as the topic's name is known. Until then the batch is treated as in flag mode.
func (b *partition) findTopic(topics *limits.Table) (named bool) {
	if protocol.ProduceHasTopicIDs(b.of.request.Version) {
		return b.setTopic(topics.TopicByID(b.name.TopicID))
	}
	return b.setTopic(topics.Topic(b.name.Topic), true)
}

func (b *partition) setTopic(topic *limits.Topic, named bool) bool {
	b.topic, b.Partition, b.policy = topic, ledger.Partition{Topic: topic.Name, Index: b.name.Index}, config.Policy{Mode: config.Flag}
	if named {
		b.state, b.policy = max(b.state, unchecked), b.of.config.PolicyFor(b.topic.Name, b.of.clientID)
	}
	if b.policy.Mode != config.Flag && b.of.repeatsPartition {
		b.policy.Mode = config.Flag
	}
	return named
}

// shareTopic is findTopic for a batch of the same topic as another, in a request that has just been read.
func (b *partition) shareTopic(other *partition) {
	b.topic, b.policy, b.Partition = other.topic, other.policy, ledger.Partition{Topic: other.Partition.Topic, Index: b.name.Index}
	b.state = max(b.state, min(other.state, unchecked))
}

// measure brings the limit up to date. It measures again only if the size may differ, since that can decompress.
func (b *partition) measure(budget protocol.Room, now time.Time) {
	settled := b.topic.Settled()
	if settled != nil && settled == b.settled {
		return
	}
	measured, configs := b.limit.Source != "", b.limit.Configs
	if b.settled = settled; settled != nil {
		b.limit = settled.Limit
	} else {
		b.limit = b.topic.Limit(now)
	}
	if b.policy.Limit > 0 {
		b.limit = b.limit.Capped(int(b.policy.Limit))
	}
	if limit := int(b.of.config.MaxRequestSize); limit > 0 {
		b.limit = b.limit.Within(max(limit-b.of.fixedBytes()-fixedBytesOf(&b.name), 1), len(b.data))
	}
	if b.of.request.Acks == 0 && b.policy.Mode != config.Split { // no response would correct a prediction
		b.limit = b.limit.WithoutPredictions()
	}
	if !measured || b.limit.Configs != configs {
		b.Batch, b.size, b.openErr = b.limit.Measure(b.data, budget)
	}
}

func (b *partition) whole() send {
	return send{Piece: split.Piece{To: b.Count, Data: b.data, Size: b.size}, configs: b.limit.Configs}
}

func (b *partition) isPiece() bool { return b.sent.isPiece }

// nextSend returns what is about to leave.
func (b *partition) nextSend() *send {
	if b.state == awaited {
		return &b.delivery.upcoming.send
	}
	return &b.sent
}

// leave notes that the next send is in flight.
func (b *partition) leave(session *ledger.Session) {
	switch {
	case b.state == awaited:
		b.delivery.sendUpcoming()
	case b.delivery == nil && b.policy.Mode == config.Split:
		session.Sending(&b.PartitionBatch, 0)
	}
	b.state = awaited
}

// receive takes the broker's response to the oldest send that has none.
func (b *partition) receive(resp *errcode.Response, now time.Time) {
	if b.expectsEntry = false; resp.ErrorCode != 0 {
		b.brokerErrors = append(b.brokerErrors, resp.ErrorCode)
	}
	if b.state == awaited {
		b.take(resp, now)
	} else {
		b.delivery.keepResponse(*resp, now)
	}
}

// take notes the response to sent.
func (b *partition) take(resp *errcode.Response, now time.Time) {
	if b.response, b.respondedAt, b.state = *resp, now, responded; resp.ErrorCode == 0 {
		b.noteAccepted(now)
	}
	if !b.provisional && b.contradictsConfigs() {
		b.state = rechecking
	}
}

// noteAccepted tells the topic of a success, unless it has just been told of a larger one.
func (b *partition) noteAccepted(now time.Time) {
	told, size := &b.of.accepted, b.sent.Size
	if told.topic != b.topic || size.Bytes > told.bytes {
		if b.topic.Accepted(now, size); size.Exact() {
			told.topic, told.bytes = b.topic, size.Bytes
		}
	}
}

func (b *partition) contradictsConfigs() bool {
	return errcode.TooLarge(b.response.ErrorCode) && b.sent.Size.Bytes < b.limit.Rejected || b.policy.Mode == config.Split && b.echoesOtherTimestamp()
}

// echoesOtherTimestamp reports whether the broker may have taken the batch for a duplicate of other records. On a
// CreateTime topic only a duplicate gets a log append time: the stored batch's timestamp. Or the topic has changed.
func (b *partition) echoesOtherTimestamp() bool {
	resp := &b.response
	return b.Idempotent() && b.limit.Configs.KeepsTimestamps() && resp.ErrorCode == 0 && resp.LogAppendTime > 0 && resp.LogAppendTime != b.MaxTimestamp
}

// finishForwarded makes the response to a forwarded batch final, unless the request has to be held for it.
func (b *partition) finishForwarded(session *ledger.Session) (final bool) {
	switch {
	case b.state == awaited:
		b.state = omitted
		return true
	case b.state != responded, b.provisional:
		return false
	case b.lane != nil && b.lane.hasDeliveries && (b.before != nil || b.response.ErrorCode != 0):
		return false // pieces may be in flight before or behind it
	}
	return b.passOn(session)
}

// passOn makes the response to a batch without a delivery final, unless it needs one.
func (b *partition) passOn(session *ledger.Session) (final bool) {
	code := b.response.ErrorCode
	if b.policy.Mode == config.Split && (errcode.TooLarge(code) || errcode.OutOfOrder(code) || b.echoesOtherTimestamp() || !session.Forwarded(&b.PartitionBatch, &b.response)) {
		return false
	}
	b.state = done
	return true
}

// advance deals with a response and gets the next send ready. It reports whether it did anything.
func (b *partition) advance(p *Pipeline, now time.Time) bool {
	before, respondedAt, from := b.state, b.respondedAt, b.sent.From
	if b.state == responded && b.before == nil {
		b.measure(p.budget, now)
		b.handleResponse(p, now)
	}
	if (b.state == unchecked || b.state == pending) && b.isNextToSend() {
		b.chooseSend(p, now)
	}
	if b.state == chosen {
		b.delivery.prepare(now)
	}
	if b.state == done && before != done {
		b.conclude(p)
	}
	return b.state != before || b.respondedAt != respondedAt || b.sent.From != from || b.state == awaited && b.delivery != nil && b.delivery.prepareUpcoming(now)
}

func (b *partition) handleResponse(p *Pipeline, now time.Time) {
	if b.provisional { // only now is it measured under the topic's configs
		if b.provisional, b.sent = false, b.whole(); b.contradictsConfigs() {
			b.state = rechecking
			return
		}
	}
	switch code := b.response.ErrorCode; {
	case b.policy.Mode == config.Split && !errcode.Stored(code) && !b.lane.isQuiet(): // what to do depends on what those behind it get
	case b.delivery != nil:
		b.delivery.takeResponse(now)
	case b.passOn(p.session):
	case errcode.OutOfOrder(code) && b.replay:
		p.session.Forwarded(&b.PartitionBatch, &b.response)
		b.unwind()
		b.state, b.delivery = pending, newDelivery(b, p)
	case errcode.TooLarge(code) && !b.Idempotent() && b.isOvertaken():
		b.state, b.cause = done, overtakenCause
	default: // an idempotent batch cannot be stored out of order, and if it is overtaken it may be stored already
		b.delivery = newDelivery(b, p)
		b.delivery.resume(now)
	}
}

const overtakenCause = "a later batch of the partition was already stored, so sending this one again would reorder"

// isOvertaken reports whether a later batch of the partition is, or may be, in the log.
func (b *partition) isOvertaken() bool {
	for later := b.behind; later != nil; later = later.behind {
		if code := later.response.ErrorCode; !later.respondedAt.IsZero() && (errcode.Stored(code) || errcode.InDoubt(code)) {
			return true
		}
	}
	return false
}

func (b *partition) chooseSend(p *Pipeline, now time.Time) {
	switch decision := b.decide(p, now); {
	case decision == lookUp:
	case decision == reject && b.forged:
		b.cause = forgedReason(0)
		b.respond(observe.Rejected, errcode.New(kerr.InvalidRecord.Code, b.cause))
	case decision == reject:
		b.respond(observe.Rejected, errcode.New(kerr.MessageTooLarge.Code, fmt.Sprintf("the batch has %d bytes, and the limit is %d (%s)", b.size.Bytes, b.limit.Bytes, b.limit.Source)))
	case b.policy.Mode != config.Split, decision == forward && b.delivery == nil:
		if b.before == nil || b.mayLeave(p, now) {
			b.state, b.sent = ready, b.whole()
		}
	case b.before != nil:
		b.chooseAhead(p, decision == shrink, now)
	case b.delivery == nil && p.shared.repeats.halfStoredTooOften(b):
	default:
		if b.state, b.provisional = pending, false; b.delivery == nil {
			b.delivery = newDelivery(b, p)
		}
		if b.delivery.cutter != nil || !p.awaitsLoad(b, now) && p.canOpen() {
			b.delivery.next(decision == shrink, now)
		}
	}
}

// canOpen reports whether there is memory to open another batch.
func (p *Pipeline) canOpen() bool { return p.mayOpen && !p.budget.Full() }

// respond gives the client an error in the broker's place.
func (b *partition) respond(outcome observe.Outcome, resp errcode.Response) {
	b.state, b.outcome, b.response, b.of.changed = done, outcome, resp, true
}

// stop responds with REQUEST_TIMED_OUT, in place of sending what is ready.
func (b *partition) stop(reason string, p *Pipeline) {
	if b.delivery != nil {
		b.delivery.withdraw(reason)
	} else {
		b.respond("", errcode.New(kerr.RequestTimedOut.Code, reason))
	}
	p.stirred = true
	b.conclude(p)
}

// conclude runs when a batch that was held is done.
func (b *partition) conclude(p *Pipeline) {
	d, code := b.delivery, b.response.ErrorCode
	if b.behind != nil && !b.behind.respondedAt.IsZero() && (d != nil || len(b.brokerErrors) > 0) {
		b.behind.replay = errcode.Stored(code)
	}
	if d != nil {
		if d.wholeRejection != nil && d.pieces == 0 && (errcode.TooLarge(code) || errcode.OutOfOrder(code)) && b.isOvertaken() {
			b.response, b.cause = *d.wholeRejection, overtakenCause
		}
		p.shared.repeats.delivered(b)
	}
	p.leaveLane(b)
}

// interrupt ends the batch's delivery when its connection has ended.
func (b *partition) interrupt(repeats *repeats) {
	switch {
	case b.state == done:
	case b.delivery != nil:
		if b.state == responded || b.state == rechecking {
			b.delivery.sentError = b.response.ErrorCode
		}
		b.response = errcode.Response{}
		b.delivery.close()
		repeats.delivered(b)
	case !errcode.Stored(b.response.ErrorCode): // a success that has yet to be checked stays without a response
		b.state = done
	}
}
