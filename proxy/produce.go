package proxy

import (
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

// produce is a decoded Produce request and what has become of it. It points into the request's frame.
type produce struct {
	header  []byte
	request kmsg.ProduceRequest
	parts   []part
	byName  map[partName]*part // made when first needed
	readAt  time.Time

	// response is the broker's latest answer. Its Brokers are those of all the answers.
	response kmsg.ProduceResponse
	// sentAt is when the request, or the first of it, went to the broker.
	sentAt    time.Time
	sentBlind bool
	observed  bool
}

// part is the batch for one partition.
type part struct {
	name  partName
	topic *limits.Topic
	// unnamed is true while the name behind the topic's id is unknown.
	unnamed bool
	data    []byte

	// batch and size were measured under limit.
	measured bool
	batch    protocol.Batch
	size     limits.Size
	limit    limits.Limit

	// delivery is set while the worker delivers the batch in split mode, and result once it has.
	delivery *split.Delivery
	result   split.Result
	// answered is true once result.Answer is set. It is the broker's own unless the worker changed it.
	answered     bool
	rejected     bool
	brokerErrors []int16
}

// partName is a partition as the request names it: by topic name, or from v13 by topic id.
type partName struct {
	topic   string
	topicID [16]byte
	index   int32
}

func decodeProduce(frame []byte, header protocol.RequestHeader, topics *limits.Table) (*produce, error) {
	const firstWithTopicIDs = 13 // KIP-516
	p := &produce{readAt: time.Now()}
	p.sentAt = p.readAt
	var err error
	if p.header, err = protocol.DecodeProduce(frame, header, &p.request); err != nil {
		return nil, err
	}
	for _, t := range p.request.Topics {
		if len(t.Partitions) == 0 {
			continue
		}
		next := part{name: partName{topic: t.Topic, topicID: t.TopicID}}
		if header.Version >= firstWithTopicIDs {
			next.findTopic(topics)
		} else {
			next.topic = topics.Topic(t.Topic)
		}
		for _, partition := range t.Partitions {
			next.name.index, next.data = partition.Partition, partition.Records
			p.parts = append(p.parts, next)
		}
	}
	return p, nil
}

func (pt *part) findTopic(topics *limits.Table) {
	topic, named := topics.TopicByID(pt.name.topicID)
	pt.topic, pt.unnamed = topic, !named
}

func (pt *part) partition() split.Partition {
	return split.Partition{Topic: pt.topic.Name, Index: pt.name.index}
}

// measure brings the limit up to date. It measures again only if the size may differ, as that can decompress.
func (pt *part) measure(now time.Time) {
	before := pt.limit.Settings
	pt.limit = pt.topic.Limit(now)
	if !pt.measured || pt.limit.Settings != before {
		pt.batch, pt.size = pt.limit.Measure(pt.data)
		pt.measured = true
	}
}

// maxAge returns how old the topic's settings may be for deciding on this batch.
func (p *produce) maxAge(pt *part) time.Duration {
	if p.request.Acks == 0 || pt.limit.Exceeds(pt.size.Bytes) {
		return limits.Recent
	}
	return limits.Routine
}

// isPlain measures the batches and reports whether the request can go up as it is, with nothing to look up.
func (p *produce) isPlain(mode config.Mode, now time.Time) bool {
	for i := range p.parts {
		pt := &p.parts[i]
		if pt.measure(now); pt.topic.Due(now, p.maxAge(pt)) {
			return false
		}
	}
	return p.goesWhole(mode, now)
}

// goesWhole reports whether the measured request is sent as it is, without waiting for its answer.
func (p *produce) goesWhole(mode config.Mode, now time.Time) bool {
	for i := range p.parts {
		pt := &p.parts[i]
		switch mode {
		case config.Split:
			if !pt.limit.Admits(pt.size) || p.request.Acks == 0 && !pt.topic.Proves(now, pt.size) {
				return false
			}
		case config.Reject:
			if pt.limit.Exceeds(pt.size.Least) {
				return false
			}
		case config.Flag:
		}
	}
	return true
}

// needsMending reports whether the worker must see the broker's answers before the client does.
func (p *produce) needsMending(mode config.Mode) bool {
	for i := range p.parts {
		pt := &p.parts[i]
		code := pt.result.Answer.ErrorCode
		if split.TooLarge(code) && (mode == config.Split || pt.size.Bytes < pt.limit.Refused) ||
			split.OutOfOrder(code) && mode == config.Split {
			return true
		}
	}
	return false
}

// patience returns how long the broker may take over the request.
func (p *produce) patience() time.Duration {
	return time.Duration(max(p.request.TimeoutMillis, 1)) * time.Millisecond
}

// find returns the part of that name, or nil. Brokers answer in any order, but often at the position given.
func (p *produce) find(name partName, position int) *part {
	if position < len(p.parts) && p.parts[position].name == name {
		return &p.parts[position]
	}
	return p.index()[name]
}

func (p *produce) index() map[partName]*part {
	if p.byName == nil {
		p.byName = make(map[partName]*part, len(p.parts))
		for i := range p.parts {
			p.byName[p.parts[i].name] = &p.parts[i]
		}
	}
	return p.byName
}

// repeatsPartition reports whether a partition is named twice. Brokers keep one of the batches and give one
// answer, so such a request is passed on as it is.
func (p *produce) repeatsPartition() bool { return len(p.parts) > 1 && len(p.index()) < len(p.parts) }
