package proxy

import (
	"errors"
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
	// changed is true if the client must not get the broker's response as it is.
	changed  bool
	observed bool
}

// part is the batch for one partition.
type part struct {
	split.Parcel
	name  partName
	topic *limits.Topic
	// unnamed is true while the name behind the topic's id is unknown.
	unnamed bool

	// Batch and size were measured under limit.
	measured bool
	// noRoom is true if the batch had to be opened, and was over the limit on decompressing.
	noRoom bool
	size   limits.Size
	limit  limits.Limit

	// delivery is set while the worker delivers the batch in split mode, and result once it has.
	delivery *split.Delivery
	result   split.Result
	// answered is true once result.Answer is set. It is the broker's own unless the worker changed it.
	answered bool
	rejected bool
	// unsettled is true while the ledger has not been given that answer, which is left to the worker.
	unsettled    bool
	brokerErrors []int16
}

// partName is a partition as the request names it: by topic name, or from v13 by topic id.
type partName struct {
	topic   string
	topicID [16]byte
	index   int32
}

func (c *conn) decodeProduce(r *request, header protocol.RequestHeader) (err error) {
	const firstWithTopicIDs = 13 // KIP-516
	p, topics := &produce{readAt: time.Now()}, c.proxy.topics
	p.sentAt = p.readAt
	p.header, err = protocol.DecodeProduce(r.frame.B, header, &p.request, func(entries int) error { return c.reserve(r, entries*bytesPerEntry) })
	if err != nil {
		return err
	}
	r.produce, r.patience = p, p.patience()
	for _, t := range p.request.Topics {
		if len(t.Partitions) == 0 {
			continue
		}
		next := part{Parcel: split.Parcel{ReadAt: p.readAt}, name: partName{topic: t.Topic, topicID: t.TopicID}}
		if header.Version >= firstWithTopicIDs {
			next.findTopic(topics)
		} else {
			next.topic = topics.Topic(t.Topic)
			next.Partition.Topic = next.topic.Name
		}
		for _, partition := range t.Partitions {
			next.name.index, next.Partition.Index, next.Data = partition.Partition, partition.Partition, partition.Records
			p.parts = append(p.parts, next)
		}
	}
	return nil
}

func (pt *part) findTopic(topics *limits.Table) {
	topic, named := topics.TopicByID(pt.name.topicID)
	pt.topic, pt.unnamed, pt.Partition.Topic = topic, !named, topic.Name
}

// ledgered returns the parts of a request that the ledger follows: none unless batches may be split.
func (c *conn) ledgered(r *request) []part {
	if c.proxy.config.Mode != config.Split || r.produce.repeatsPartition() {
		return nil
	}
	return r.produce.parts
}

// measure brings the limit up to date. It measures again only if the size may differ, as that can decompress.
func (pt *part) measure(room *room, now time.Time) {
	before := pt.limit.Settings
	pt.limit = pt.topic.Limit(now)
	if !pt.measured || pt.limit.Settings != before {
		var err error
		pt.Batch, pt.size, err = pt.limit.Measure(pt.Data, room)
		pt.measured, pt.noRoom = true, errors.Is(err, protocol.ErrNoRoom)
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
func (p *produce) isPlain(mode config.Mode, room *room, now time.Time) bool {
	for i := range p.parts {
		pt := &p.parts[i]
		if pt.measure(room, now); pt.topic.Due(now, p.maxAge(pt)) {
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
	if p.changed {
		return true
	}
	for i := range p.parts {
		pt := &p.parts[i]
		if pt.unsettled || mode != config.Split && split.TooLarge(pt.result.Answer.ErrorCode) && pt.size.Bytes < pt.limit.Refused {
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

// mayBeDuplicate reports whether an answer's timestamp could show that the broker took the batch for another.
func (pt *part) mayBeDuplicate(answer *split.Answer) bool {
	return pt.limit.Settings != nil && pt.limit.Settings.CreateTime && split.Suspicious(&pt.Parcel, answer)
}
