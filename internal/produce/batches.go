package produce

import (
	"errors"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// produceRequest is a decoded Produce request. It points into the request's frame.
type produceRequest struct {
	header   []byte
	request  kmsg.ProduceRequest // without its topics
	clientID string
	config   *config.Config

	partitions []partition
	// slots is a hash table of the partitions' positions plus one, made when first needed.
	slots []int32
	// repeatsPartition is true if one is named twice. Brokers keep one of the batches and give one response, so such a
	// request is forwarded as it is.
	repeatsPartition bool
	// linked is true once lanes, lookups or the ledger may point into it.
	linked bool

	// tooLong is true if the request is over --max-request-size, and regrouped once it has gone as several.
	tooLong, regrouped bool
	// bridged is true if request and frame are the conversion of the client's.
	bridged bool
	// lookingUp is true while a lookup of its topics' names or its partitions' offsets is in flight.
	lookingUp bool
	// sentAt is when the request, or the first part of it, went to the broker.
	sentAt time.Time
	// response is the broker's latest. Its Brokers are those of all the responses, and without any it may lack its topics.
	response kmsg.ProduceResponse
	// accepted is the largest success that a topic was told of since that response began.
	accepted struct {
		topic *limits.Topic
		bytes int
	}
	// changed is true if the client gets a response made of the partitions' own instead, with the throttle that is left
	// before mutedUntil.
	changed    bool
	mutedUntil time.Time
}

// DecodeProduce decodes a Produce request, converts it if it is to be bridged, and measures its batches. It needs no
// pipeline, so a connection's responses do not wait for it. Admit is as for protocol.DecodeProduce.
func (s *Shared) DecodeProduce(r *Request, header protocol.RequestHeader, budget protocol.Room, admit func(entries int) error, now time.Time) error {
	var p *produceRequest
	var request kmsg.ProduceRequest
	head, err := protocol.WalkProduce(r.Frame.B, header, &request, func(entries int) error {
		err := admit(entries)
		if err == nil {
			p = newProduceRequest(entries)
		}
		return err
	}, func(name partitionName, data []byte) {
		p.partitions = p.partitions[:len(p.partitions)+1]
		b := &p.partitions[len(p.partitions)-1]
		b.of, b.name, b.data, b.ReadAt = p, name, data, now
	})
	if err != nil {
		return err
	}
	p.header, p.request, p.clientID, p.config, r.produce, r.ReadAt = head, request, r.ClientID, s.Config.Load(), p, now
	if p.config.Bridge && header.Version < bridgeVersion {
		bridge(r, header, budget)
	}
	p.tooLong = p.config.MaxRequestSize > 0 && len(r.Frame.B) > int(p.config.MaxRequestSize)
	p.checkNames()
	for i := range p.partitions {
		b := &p.partitions[i]
		if i > 0 && sameTopic(&b.name, &p.partitions[i-1].name) {
			b.shareTopic(&p.partitions[i-1])
		} else {
			b.findTopic(s.Topics)
		}
		b.measure(budget, now)
	}
	if s.StoreURI != "" {
		if err := p.findForgedStubs(budget); err != nil {
			return err
		}
	}
	if id := p.request.TransactionID; id != nil && len(p.partitions) > 0 {
		r.transaction = s.transactions.join(transactionKey{*id, p.partitions[0].ProducerID, p.partitions[0].ProducerEpoch})
	}
	return nil
}

// isForwardable reports whether every batch can go in the client's own request now.
func (p *produceRequest) isForwardable(pipeline *Pipeline, now time.Time) bool {
	for i := range p.partitions {
		b := &p.partitions[i]
		if !b.isNextToSend() || b.decide(pipeline, now) != forward || b.before != nil && !b.mayLeave(pipeline, now) {
			return false
		}
	}
	return true
}

// brokerAcks returns the acks that split mode would like the broker to get. It rejects a batch with acks=0 by closing the
// connection, which loses the requests behind it and does not say which batch it was.
func (p *produceRequest) brokerAcks() int16 {
	for i := 0; p.request.Acks == 0 && i < len(p.partitions); i++ {
		if p.partitions[i].policy.Mode == config.Split {
			return 1
		}
	}
	return p.request.Acks
}

// forward notes that the client's own request is sent, and returns its state.
func (p *produceRequest) forward(session *ledger.Session, now time.Time) requestState {
	state := forwarded
	p.sentAt = now
	session.Together(func() {
		for i := range p.partitions {
			b := &p.partitions[i]
			if b.sent = b.whole(); b.provisional {
				state = watched
			}
			b.leave(session)
		}
	})
	return state
}

// fixedBytes bounds from above what the request takes besides its partitions, at any version.
func (p *produceRequest) fixedBytes() int {
	const lengthAcksTimeoutCountAndTags = 24
	bytes := len(p.header) + lengthAcksTimeoutCountAndTags
	if p.request.TransactionID != nil {
		bytes += len(*p.request.TransactionID)
	}
	p.request.UnknownTags.Each(func(_ uint32, value []byte) { bytes += 10 + len(value) })
	return bytes
}

// fitInRequest returns the first of the batches, at least one, whose sends together are within --max-request-size.
func (p *produceRequest) fitInRequest(batches []*partition) []*partition {
	bytes, limit := p.fixedBytes(), int(p.config.MaxRequestSize)
	for i, b := range batches {
		if bytes += fixedBytesOf(&b.name) + len(b.nextSend().Data); limit > 0 && bytes > limit && i > 0 {
			p.regrouped = true
			return batches[:i]
		}
	}
	return batches
}

// requestFor notes that the batches are sent, and returns the client's request with only their sends.
func (p *produceRequest) requestFor(batches []*partition, session *ledger.Session, now time.Time) *kmsg.ProduceRequest {
	if p.sentAt.IsZero() {
		p.sentAt = now
	}
	req := new(p.request)
	req.Acks, req.Topics, p.changed = p.brokerAcks(), nil, true
	for i, b := range batches {
		if i == 0 || !sameTopic(&b.name, &batches[i-1].name) {
			req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{Topic: b.name.Topic, TopicID: b.name.TopicID})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.ProduceRequestTopicPartition{Partition: b.name.Index, Records: b.nextSend().Data})
		b.leave(session)
	}
	return req
}

// takeResponse decodes the response to a request with some batches, or with nil to the client's own, and gives each its entry.
func (p *produceRequest) takeResponse(frame []byte, version int16, batches []*partition, now time.Time) error {
	earlier := p.response.Brokers
	p.response, p.accepted.topic = kmsg.ProduceResponse{Version: version}, nil
	for _, b := range batches {
		b.expectsEntry = true
	}
	position := 0
	err := protocol.WalkProduceResponse(frame, &p.response, func(name partitionName, entry errcode.Response) {
		if b := p.find(&name, position); b != nil && (b.expectsEntry || batches == nil && b.state == awaited) {
			b.receive(&entry, now)
		}
		position++
	})
	if err != nil {
		return err
	}
	for _, broker := range earlier {
		if !slices.ContainsFunc(p.response.Brokers, func(b kmsg.ProduceResponseBroker) bool { return b.NodeID == broker.NodeID }) {
			p.response.Brokers = append(p.response.Brokers, broker)
		}
	}
	if slices.ContainsFunc(batches, func(b *partition) bool { return b.expectsEntry }) {
		return errors.New("a Produce response leaves out a partition")
	}
	return nil
}
