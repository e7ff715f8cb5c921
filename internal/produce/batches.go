package produce

import (
	"errors"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/protocol"
)

// produceRequest is a decoded Produce request. It points into the request's frame.
type produceRequest struct {
	header   []byte
	request  kmsg.ProduceRequest
	clientID string
	config   *config.Config

	partitions []partition
	only       [1]partition                 // saves most requests an allocation
	byName     map[partitionName]*partition // made when first needed

	// tooLong is true if the request is over --max-request-size, and regrouped once it has gone as several.
	tooLong, regrouped bool
	// bridged is true if request and frame are the conversion of the client's.
	bridged bool
	// lookingUp is true while a lookup of its topics' names or its partitions' offsets is in flight.
	lookingUp bool
	// sentAt is when the request, or the first part of it, went to the broker.
	sentAt time.Time
	// response is the broker's latest. Its Brokers are those of all the responses.
	response kmsg.ProduceResponse
	// changed is true if the client gets a response made of the partitions' own instead, with the throttle that is left
	// before mutedUntil.
	changed    bool
	mutedUntil time.Time
}

// DecodeProduce decodes a Produce request, converts it if it is to be bridged, and measures its batches. It needs no
// pipeline, so a connection's responses do not wait for it. Admit is as for protocol.DecodeProduce.
func (s *Shared) DecodeProduce(r *Request, header protocol.RequestHeader, budget protocol.Room, admit func(entries int) error, now time.Time) (err error) {
	p := &produceRequest{clientID: r.ClientID, config: s.Config.Load()}
	if p.header, err = protocol.DecodeProduce(r.Frame.B, header, &p.request, admit); err != nil {
		return err
	}
	r.produce, r.ReadAt, p.partitions = p, now, p.only[:0]
	for _, t := range p.request.Topics {
		p.partitions = slices.Grow(p.partitions, len(t.Partitions))
		for _, entry := range t.Partitions {
			p.partitions = append(p.partitions, partition{of: p, name: partitionName{topicName{t.Topic, t.TopicID}, entry.Partition}, data: entry.Records})
		}
	}
	if p.config.Bridge && header.Version < bridgeVersion {
		bridge(r, budget)
	}
	p.tooLong = p.config.MaxRequestSize > 0 && len(r.Frame.B) > int(p.config.MaxRequestSize)
	for i := range p.partitions {
		b := &p.partitions[i]
		b.ReadAt = now
		b.findTopic(s.Topics)
		b.measure(budget, now)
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
	for i := range p.partitions {
		b := &p.partitions[i]
		if b.sent = b.whole(); b.provisional {
			state = watched
		}
		b.leave(session)
	}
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
		if bytes += b.name.fixedBytes() + len(b.nextSend().Data); limit > 0 && bytes > limit && i > 0 {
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
		if i == 0 || b.name.topicName != batches[i-1].name.topicName {
			req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{Topic: b.name.topic, TopicID: b.name.topicID})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.ProduceRequestTopicPartition{Partition: b.name.index, Records: b.nextSend().Data})
		b.leave(session)
	}
	return req
}

// takeResponse decodes the response to a request with some batches, or with nil to the client's own, and gives each its entry.
func (p *produceRequest) takeResponse(frame []byte, batches []*partition, now time.Time) error {
	earlier := p.response.Brokers
	p.response = kmsg.ProduceResponse{Version: p.request.Version}
	if err := protocol.DecodeResponse(frame, &p.response); err != nil {
		return err
	}
	for _, broker := range earlier {
		if !slices.ContainsFunc(p.response.Brokers, func(b kmsg.ProduceResponseBroker) bool { return b.NodeID == broker.NodeID }) {
			p.response.Brokers = append(p.response.Brokers, broker)
		}
	}
	for _, b := range batches {
		b.expectsEntry = true
	}
	position := 0
	for _, t := range p.response.Topics {
		for i, entry := range t.Partitions {
			if b := p.find(partitionName{topicName{t.Topic, t.TopicID}, entry.Partition}, position+i); b != nil && (b.expectsEntry || batches == nil && b.state == awaited) {
				b.receive(entry, now)
			}
		}
		position += len(t.Partitions)
	}
	if slices.ContainsFunc(batches, func(b *partition) bool { return b.expectsEntry }) {
		return errors.New("a Produce response leaves out a partition")
	}
	return nil
}

// find returns the partition of that name, or nil. Brokers respond in any order, but often at the position given.
func (p *produceRequest) find(name partitionName, position int) *partition {
	if position < len(p.partitions) && p.partitions[position].name == name {
		return &p.partitions[position]
	}
	return p.index()[name]
}

func (p *produceRequest) index() map[partitionName]*partition {
	if p.byName == nil {
		p.byName = make(map[partitionName]*partition, len(p.partitions))
		for i := range p.partitions {
			p.byName[p.partitions[i].name] = &p.partitions[i]
		}
	}
	return p.byName
}

// repeatsPartition reports whether a partition is named twice. Brokers keep one of the batches and give one
// response, so such a request is forwarded as it is.
func (p *produceRequest) repeatsPartition() bool {
	return len(p.partitions) > 1 && len(p.index()) < len(p.partitions)
}
