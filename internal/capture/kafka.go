package capture

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// maxAwaited bounds a connection's unanswered requests, for a capture that has only one direction.
	maxAwaited = 1000
	room       = protocol.FixedRoom(256 << 20)
)

// conversation is the Kafka side of a stream.
type conversation struct {
	who     observe.Client
	awaited []*request
	// early holds small answers that came before their requests, which a gap was holding up.
	early        map[int32][]byte
	defaultLimit int
	// lastProduce is the size of the latest Produce request, if no answer has come since it began.
	lastProduce int
}

type request struct {
	key           kmsg.Key
	version       int16
	correlationID int32
	bytes         int
	batches       []batch
}

// batch is a batch whose outcome waits for the answer.
type batch struct {
	observe.Batch
	topic   *limits.Topic
	topicID [16]byte
	size    limits.Size
	// alone is the size as a batch of the record at UnfitIndex, which is the largest by that measure.
	alone int
}

func (c *conversation) find(correlationID int32) int {
	return slices.IndexFunc(c.awaited, func(r *request) bool { return r.correlationID == correlationID })
}

func (c *conversation) awaits(correlationID int32) bool { return c.find(correlationID) >= 0 }

// needs reports, from its first eight bytes, whether all of a frame has to be kept.
func (c *conversation) needs(fromClient bool, head []byte) bool {
	if fromClient {
		return kmsg.Key(binary.BigEndian.Uint16(head[4:])) == kmsg.Produce
	}
	i := c.find(int32(binary.BigEndian.Uint32(head[4:])))
	return i >= 0 && slices.Contains([]kmsg.Key{kmsg.Produce, kmsg.Metadata, kmsg.DescribeConfigs, kmsg.ApiVersions}, c.awaited[i].key)
}

func (s *stream) frameEnded(from *side) {
	frame := from.frame.B
	if from == s.client {
		s.request(from)
		return
	}
	id := int32(binary.BigEndian.Uint32(frame[4:]))
	if from.damaged {
		return
	}
	if !s.answer(id, frame) && len(frame) == from.length && len(s.talk.early) < maxAwaited {
		if s.talk.early == nil {
			s.talk.early = map[int32][]byte{}
		}
		s.talk.early[id] = slices.Clone(frame)
	}
}

func (s *stream) request(from *side) {
	c, frame := &s.talk, from.frame.B
	h, err := protocol.ParseRequestHeader(frame)
	if err != nil || h.Version > 100 || h.Key > kmsg.MaxKey && h.Key < 10_000 { // such as a bare SASL token
		return
	}
	c.who.ID, c.who.Host = observe.Text(string(h.ClientID)), from.host
	if h.Key == kmsg.ApiVersions {
		c.who.Software, c.who.SoftwareVersion = protocol.ClientSoftware(frame, h)
	}
	s.engine.Request(c.who, h.Key, h.Version, s.now)
	r := &request{key: h.Key, version: h.Version, correlationID: h.CorrelationID, bytes: from.length}
	if h.Key == kmsg.Produce {
		c.lastProduce = from.length
		if acks, ok := s.produce(r, h, frame, from.damaged || s.snapped); !ok {
			s.unreadRequests++
		} else if acks == 0 {
			s.conclude(r, nil)
			return
		}
	}
	if c.awaited = append(c.awaited, r); len(c.awaited) > maxAwaited {
		s.conclude(c.awaited[0], nil)
		c.awaited = c.awaited[1:]
	}
	if answer, ok := c.early[h.CorrelationID]; ok {
		delete(c.early, h.CorrelationID)
		s.answer(h.CorrelationID, answer)
	}
}

func (s *stream) produce(r *request, h protocol.RequestHeader, frame []byte, damaged bool) (acks int16, ok bool) {
	var req kmsg.ProduceRequest
	if h.Version > protocol.MaxVersion(h.Key) {
		return 0, false
	}
	if _, err := protocol.DecodeProduce(frame, h, &req, func(int) error { return nil }); err != nil {
		return 0, false
	}
	var batches []batch
	unopened := false
	for _, t := range req.Topics {
		topic := s.topic(t)
		limit := s.limitOf(topic)
		for _, p := range t.Partitions {
			header, size, err := limit.Measure(p.Records, room)
			if damaged && (err != nil || header.Count == 0 || header.Magic == 2 && len(p.Records) != 12+int(binary.BigEndian.Uint32(p.Records[8:]))) {
				return 0, false
			}
			b := batch{topic: topic, topicID: t.TopicID, size: size}
			b.Batch = observe.Batch{Time: s.now, ClientID: s.talk.who.ID, Host: s.talk.who.Host, Topic: topic.Name, Partition: p.Partition, Acks: req.Acks}
			b.Describe(header, p.Records, size, limit)
			// The frame is gone by the time that the answer shows a batch to be oversized. So any that may be is examined.
			if !limit.Admits(size) {
				limit.Bytes = max(limit.Safe, size.Bytes/16)
				e, err := split.Examine(p.Records, limit, room)
				b.LargestIndex, b.LargestRecord, b.UnfitIndex, b.alone, unopened = e.LargestIndex, e.LargestBytes, e.UnfitIndex, e.UnfitBytes, unopened || err != nil
			}
			batches = append(batches, b)
		}
	}
	if r.batches = batches; damaged && unopened {
		s.damaged++
	}
	return req.Acks, len(batches) > 0 || !damaged
}

func (s *stream) topic(t kmsg.ProduceRequestTopic) *limits.Topic {
	topic := s.topics.Topic(t.Topic)
	if t.Topic == "" {
		topic, _ = s.topics.TopicByID(t.TopicID)
	}
	if s.limit > 0 && topic.Due(s.start, time.Hour) {
		topic.Read(s.start, limits.Settings{Bytes: s.limit, Source: limits.SourceOperator})
	} else if s.talk.defaultLimit > 0 {
		topic.Assume(s.talk.defaultLimit)
	}
	return topic
}

// limitOf calls Kafka's default assumed unless the broker's answers come close to it.
func (s *stream) limitOf(topic *limits.Topic) limits.Limit {
	limit := topic.Limit(s.start)
	if isDefault := limit.Bytes == limits.Default || limit.Bytes == limits.DefaultBefore25; limit.Settings == nil && isDefault && limit.Refused-limit.Safe > limit.Bytes/8 {
		limit.Source = limits.SourceAssumed
	}
	return limit
}

// answer takes a frame from the broker, and reports whether a request awaited it.
func (s *stream) answer(correlationID int32, frame []byte) bool {
	c := &s.talk
	i := c.find(correlationID)
	if i < 0 {
		return false
	}
	for _, overtaken := range c.awaited[:i] {
		s.conclude(overtaken, nil)
	}
	r := c.awaited[i]
	if c.awaited = c.awaited[i+1:]; len(c.awaited) == 0 {
		c.lastProduce = 0
	}
	resp := r.key.Response()
	if resp != nil {
		resp.SetVersion(r.version)
	}
	decodes := func() bool { return r.version <= resp.MaxVersion() && protocol.DecodeResponse(frame, resp) == nil }
	switch resp := resp.(type) {
	case *kmsg.ProduceResponse:
		if s.closings.largestAnswered = max(s.closings.largestAnswered, r.bytes); !decodes() {
			resp = nil
		}
		s.conclude(r, resp)
	case *kmsg.MetadataResponse:
		if decodes() {
			s.topics.NameAll(resp)
		}
	case *kmsg.ApiVersionsResponse:
		if decodes() && resp.ErrorCode == 0 {
			c.defaultLimit = limits.DefaultOf(resp)
		}
	case *kmsg.DescribeConfigsResponse:
		if s.limit == 0 && decodes() {
			for _, resource := range resp.Resources {
				if settings, ok := limits.ParseSettings(resource.Configs); ok && resource.ResourceType == kmsg.ConfigResourceTypeTopic {
					s.topics.Topic(resource.ResourceName).Read(s.start, settings)
				}
			}
		}
	}
	return true
}

// conclude observes the batches of a request. Resp is nil if no answer was seen.
func (s *stream) conclude(r *request, resp *kmsg.ProduceResponse) {
	type partition struct {
		topic string
		id    [16]byte
		index int32
	}
	codes := map[partition]int16{}
	if resp != nil {
		for _, t := range resp.Topics {
			for _, p := range t.Partitions {
				codes[partition{t.Topic, t.TopicID, p.Partition}] = p.ErrorCode
			}
		}
	}
	for i := range r.batches {
		b := &r.batches[i]
		name := b.Topic
		if b.topicID != [16]byte{} {
			name = ""
		}
		code, answered := codes[partition{name, b.topicID, b.Partition}]
		if answered && code == 0 {
			b.topic.Accepted(s.start, b.size)
		} else if split.TooLarge(code) && s.limit == 0 {
			b.topic.Refused(s.start, b.size, b.topic.Limit(s.start))
		}
		limit := s.limitOf(b.topic)
		b.Limit, b.LimitSource, b.Error, b.Unanswered, b.Outcome = limit.Bytes, limit.Source, code, !answered && b.Acks != 0, observe.Fit
		if b.Taken = limit.Safe; split.TooLarge(code) || b.Bytes > limit.Bytes && (s.limit > 0 || !answered || code != 0) {
			b.Outcome = observe.Flagged
		}
		if b.alone > limit.Bytes || b.Records == 1 && b.Outcome == observe.Flagged {
			b.UnfitRecord = max(b.alone, b.Limit+1)
		}
		s.engine.Batch(&b.Batch)
	}
}

// end accounts for what the connection left unfinished.
func (s *stream) end() {
	c, from := &s.talk, s.client
	for _, r := range c.awaited {
		s.conclude(r, nil)
	}
	if from.length > 0 && c.needs(true, from.frame.B) {
		s.unreadRequests++
		if h, err := protocol.ParseRequestHeader(from.frame.B); err == nil {
			c.who.ID, c.who.Host, c.lastProduce = observe.Text(string(h.ClientID)), from.host, from.length
		}
	} else if len(c.awaited) == 0 {
		return
	}
	if s.closedBy != nil && s.closedBy != from {
		s.closings.note(c.who, c.lastProduce)
	}
}

// closings counts the connections that a broker closed on a large Produce request.
type closings struct {
	count, smallest, largestAnswered int
	latest                           observe.Client
}

func (c *closings) note(who observe.Client, bytes int) {
	if bytes < observe.SmallestSuspectRequest || bytes <= c.largestAnswered {
		return
	}
	if c.count++; c.smallest == 0 || bytes < c.smallest {
		c.smallest = bytes
	}
	c.latest = who
}

func (c *closings) report(r *reader) {
	if c.count >= observe.SuspectClosings && c.smallest > c.largestAnswered {
		r.engine.RequestsRefused(c.latest, c.count, c.smallest, r.now)
	}
}
