package proxy

import (
	"iter"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

// firstWithEarlyThrottle is the Produce version from which a broker answers at once and then mutes the
// connection, where before it delayed the answer (KIP-219).
const firstWithEarlyThrottle = 6

// takeResponses notes the broker's answers to a request that went up whole.
func (c *conn) takeResponses(r *request) error {
	now := time.Now()
	if err := c.decodeResponses(r.produce, r.response.B, r.produce.sentAt, now); err != nil {
		return err
	}
	for pt, response := range r.produce.responses() {
		pt.note(response, pt.size, now)
		pt.result.Response, pt.responded = response, true
	}
	for pt := range r.produce.splittable() {
		response := &pt.result.Response
		pt.unsettled = split.TooLarge(response.ErrorCode) || split.OutOfOrder(response.ErrorCode) || pt.mayBeDuplicate(response)
		if pt.responded && !pt.unsettled {
			given := response.ErrorCode
			c.session.Responded(&pt.PartitionBatch, response)
			r.produce.changed = r.produce.changed || response.ErrorCode != given
		}
	}
	return nil
}

// review has the last word on the answers of a request.
func (c *conn) review(r *request) {
	p := r.produce
	for pt := range p.splittable() {
		if pt.responded {
			c.session.Review(&pt.PartitionBatch, &pt.result.Response)
		}
	}
	for i := range p.parts {
		pt := &p.parts[i]
		if pt.result.Response.ErrorCode == kerr.MessageTooLarge.Code && pt.mode != config.Flag && r.expectsResponse() && !p.repeatsPartition() {
			pt.ended = c.proxy.repeats.TooLarge(&pt.PartitionBatch, &pt.result.Response)
			p.changed = p.changed || pt.ended
		}
	}
}

// decodeResponses reads a Produce response into p.response, and notes its throttle.
func (c *conn) decodeResponses(p *produce, frame []byte, sentAt, now time.Time) error {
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
	// Kafka 2.0 and later answer at once whatever the version, so for old versions the delay tells.
	throttle := time.Duration(p.response.ThrottleMillis) * time.Millisecond
	if throttle > 0 && (p.request.Version >= firstWithEarlyThrottle || now.Sub(sentAt) < throttle) {
		c.update(func() { c.mutedUntil = now.Add(throttle) })
	}
	return nil
}

// answers yields each answer of the latest response with its part.
func (p *produce) responses() iter.Seq2[*part, split.Response] {
	return func(yield func(*part, split.Response) bool) {
		position := 0
		for _, t := range p.response.Topics {
			for _, response := range t.Partitions {
				if pt := p.find(partName{t.Topic, t.TopicID, response.Partition}, position); pt != nil && !yield(pt, response) {
					return
				}
				position++
			}
		}
	}
}

// note learns from the broker's answer to a batch or piece of the given size. A refusal for size is left to the
// worker, which first reads the settings again.
func (pt *part) note(response split.Response, size limits.Size, now time.Time) {
	if response.ErrorCode == 0 {
		pt.topic.Accepted(now, size)
	} else {
		pt.brokerErrors = append(pt.brokerErrors, response.ErrorCode)
	}
}

// respondMerged gives the client one answer, made of the parts' own.
func (c *conn) respondMerged(r *request, room *room) {
	p := r.produce
	merged := kmsg.ProduceResponse{Version: r.version, ThrottleMillis: p.response.ThrottleMillis, Brokers: p.response.Brokers}
	if r.version >= firstWithEarlyThrottle {
		c.mu.Lock()
		merged.ThrottleMillis = int32(max(time.Until(c.mutedUntil).Milliseconds(), 0))
		c.mu.Unlock()
	}
	for i := range p.parts {
		pt := &p.parts[i]
		if !pt.responded { // the client is told no more than the broker said
			continue
		}
		if last := len(merged.Topics) - 1; last < 0 || !pt.name.sameTopic(partName{topic: merged.Topics[last].Topic, topicID: merged.Topics[last].TopicID}) {
			merged.Topics = append(merged.Topics, kmsg.ProduceResponseTopic{Topic: pt.name.topic, TopicID: pt.name.topicID})
		}
		if p.bridged {
			pt.result.Response.ErrorCode = legacyError(pt.result.Response.ErrorCode, r.version)
		}
		response := pt.result.Response
		response.Partition = pt.name.index
		topic := &merged.Topics[len(merged.Topics)-1]
		topic.Partitions = append(topic.Partitions, response)
	}
	c.proxy.cluster.Redirect(&merged, c.host)
	c.observe(r, room)
	c.respond(r, &merged)
}

func (n partName) sameTopic(other partName) bool {
	return n.topic == other.topic && n.topicID == other.topicID
}
