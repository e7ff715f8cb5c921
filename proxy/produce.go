package proxy

import (
	"errors"
	"iter"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

// produce is a decoded Produce request and what has become of it. It points into the request's frame.
type produce struct {
	header   []byte
	request  kmsg.ProduceRequest
	parts    []part
	onlyPart [1]part            // spares most requests an allocation
	byName   map[partName]*part // made when first needed
	readAt   time.Time
	// maySplit is true if the mode of any part is split.
	maySplit bool
	// tooLong is true if the request is over --max-request-size, and regrouped once it has gone as several.
	tooLong, regrouped bool
	// bridged is true if request and frame are no longer the client's, but their conversion.
	bridged bool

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
	split.PartitionBatch
	name  partName
	topic *limits.Topic
	// unnamed is true while the name behind the topic's id is unknown.
	unnamed bool
	// ruled is true once mode, cap and Compression are final.
	ruled bool
	cap   int
	mode  config.Mode
	// maxSent is the most that a batch may take in a request by itself, or 0.
	maxSent int
	// sentMagic is the format in which a bridged batch came. Unreadable says why it could not be converted.
	sentMagic  int8
	unreadable *protocol.BatchError

	// Batch and size were measured under limit.
	measured bool
	// noRoom is true if the batch had to be opened, and was over the limit on decompressing.
	noRoom bool
	size   limits.Size
	limit  limits.Limit

	// delivery is set while the worker delivers the batch in split mode, and result once it has.
	delivery *split.Delivery
	result   split.Result
	// responded is true once result.Answer is set. It is the broker's own unless the worker changed it.
	responded bool
	rejected  bool
	// ended is true if the answer was made final, to end an endless retry.
	ended bool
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

func (c *conn) decodeProduce(r *request, header protocol.RequestHeader) error {
	r.produce = &produce{readAt: time.Now()}
	r.produce.sentAt = r.produce.readAt
	if err := c.decodeParts(r, header); err != nil {
		return err
	}
	if c.proxy.config.Bridge && header.Version < bridgeVersion {
		return c.bridge(r)
	}
	return nil
}

func (c *conn) decodeParts(r *request, header protocol.RequestHeader) (err error) {
	const firstWithTopicIDs = 13 // KIP-516
	p, cfg := r.produce, &c.proxy.config
	p.header, err = protocol.DecodeProduce(r.frame.B, header, &p.request, func(entries int) error { return c.reserve(r, entries*bytesPerEntry) })
	if err != nil {
		return err
	}
	r.patience, p.parts = p.patience(), p.onlyPart[:0]
	p.tooLong = cfg.MaxRequestSize > 0 && len(r.frame.B) > int(cfg.MaxRequestSize)
	for _, t := range p.request.Topics {
		if len(t.Partitions) == 0 {
			continue
		}
		next := part{name: partName{topic: t.Topic, topicID: t.TopicID}}
		next.ReadAt = p.readAt
		if header.Version >= firstWithTopicIDs {
			next.findTopic(c.proxy.topics)
		} else {
			next.topic = c.proxy.topics.Topic(t.Topic)
			next.Partition.Topic = next.topic.Name
		}
		if cfg.MaxRequestSize > 0 {
			next.maxSent = max(int(cfg.MaxRequestSize)-p.fixedBytes()-next.partBytes(), 1)
		}
		for _, partition := range t.Partitions {
			next.name.index, next.Partition.Index, next.Data = partition.Partition, partition.Partition, partition.Records
			p.parts = append(p.parts, next)
		}
	}
	c.applyRules(r)
	return nil
}

// applyRules gives each part its policy, once its topic's name is known. A reload changes no request in hand.
func (c *conn) applyRules(r *request) {
	const firstWithZstd = 7 // KIP-110
	p, rules := r.produce, c.proxy.rules.Load()
	p.maySplit = false
	for i := range p.parts {
		pt := &p.parts[i]
		if !pt.ruled {
			policy := rules.PolicyFor(pt.topic.Name, r.clientID)
			pt.mode, pt.cap, pt.ruled = policy.Mode, int(policy.Limit), !pt.unnamed
			pt.Compression = split.Compression{Codec: policy.Compress.Codec(), AllowsZstd: p.request.Version >= firstWithZstd}
		}
		p.maySplit = p.maySplit || pt.mode == config.Split
	}
}

func (pt *part) findTopic(topics *limits.Table) {
	topic, named := topics.TopicByID(pt.name.topicID)
	pt.topic, pt.unnamed, pt.Partition.Topic = topic, !named, topic.Name
}

// splittable yields the parts that may be split, which are those that the ledger follows.
func (p *produce) splittable() iter.Seq[*part] {
	return func(yield func(*part) bool) {
		if !p.maySplit || p.repeatsPartition() {
			return
		}
		for i := range p.parts {
			if p.parts[i].mode == config.Split && !yield(&p.parts[i]) {
				return
			}
		}
	}
}

// measure brings the limit up to date. It measures again only if the size may differ, as that can decompress.
func (pt *part) measure(room *room, now time.Time) {
	before := pt.limit.Configs
	pt.limit = pt.topic.Limit(now).Capped(pt.cap).Within(pt.maxSent, len(pt.Data))
	if !pt.measured || pt.limit.Configs != before {
		var err error
		pt.Batch, pt.size, err = pt.limit.Measure(pt.Data, room)
		pt.measured, pt.noRoom = true, pt.noRoom || errors.Is(err, protocol.ErrNoRoom)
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
func (p *produce) isPlain(room *room, now time.Time) bool {
	for i := range p.parts {
		pt := &p.parts[i]
		if pt.measure(room, now); pt.topic.Due(now, p.maxAge(pt)) {
			return false
		}
	}
	return p.goesWhole(now)
}

// goesWhole reports whether the measured request is sent as it is, without waiting for its answer.
func (p *produce) goesWhole(now time.Time) bool {
	for i := range p.parts {
		pt := &p.parts[i]
		if pt.unreadable != nil {
			return false
		}
		switch pt.mode {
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
	return !p.tooLong
}

// needsMending reports whether the worker must see the broker's answers before the client does.
func (p *produce) needsMending() bool {
	for i := range p.parts {
		pt := &p.parts[i]
		if pt.unsettled || split.TooLarge(pt.result.Response.ErrorCode) && pt.size.Bytes < pt.limit.Rejected {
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
func (pt *part) mayBeDuplicate(response *split.Response) bool {
	return pt.limit.Configs != nil && pt.limit.Configs.CreateTime && split.Suspicious(&pt.PartitionBatch, response)
}
