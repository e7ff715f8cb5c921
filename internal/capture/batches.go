package capture

import (
	"encoding/binary"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

const budget = protocol.FixedRoom(256 << 20)

// batch is a batch whose outcome waits for the response.
type batch struct {
	observe.Batch
	topic   *limits.Topic
	topicID [16]byte
	size    limits.Size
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
			header, size, err := limit.Measure(p.Records, budget)
			if damaged && (err != nil || header.Count == 0 || header.Magic == 2 && len(p.Records) != 12+int(binary.BigEndian.Uint32(p.Records[8:]))) {
				return 0, false
			}
			b := batch{topic: topic, topicID: t.TopicID, size: size}
			b.Batch = observe.Batch{Time: s.now, ClientID: s.talk.who.ID, Host: s.talk.who.Host, User: s.talk.who.User, Topic: topic.Name, Partition: p.Partition, Acks: req.Acks}
			b.Describe(&header, p.Records, size, &limit)
			// The frame is gone by the time that the response shows a batch to be oversized. So any that may be is examined.
			if !limit.Admits(size) {
				limit.Bytes = max(limit.Safe, size.Bytes/16)
				e, err := split.Examine(p.Records, limit, budget, s.now)
				if e.Describe(&b.Batch); e.UnfitBytes > 0 {
					split.TryCodecs(p.Records, limit, budget, &b.Alone)
				}
				unopened = unopened || err != nil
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
		topic.Read(s.start, limits.Configs{Bytes: s.limit, Source: limits.SourceOperator})
	} else if len(s.talk.versions.ApiKeys) > 0 {
		topic.Assume(s.talk.broker.DefaultLimit)
	}
	return topic
}

// limitOf marks Kafka's default as assumed unless the broker's responses come close to it.
func (s *stream) limitOf(topic *limits.Topic) limits.Limit {
	limit := topic.Limit(s.start)
	if isDefault := limit.Bytes == limits.Default || limit.Bytes == limits.DefaultBefore25; limit.Configs == nil && isDefault && limit.Rejected-limit.Safe > limit.Bytes/8 {
		limit.Source = limits.SourceAssumed
	}
	return limit
}

// conclude observes the batches of a request. Resp is nil if no response was seen.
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
		code, responded := codes[partition{name, b.topicID, b.Partition}]
		if responded && code == 0 {
			b.topic.Accepted(s.start, b.size)
		} else if errcode.TooLarge(code) && s.limit == 0 {
			b.topic.Rejected(s.start, b.size, b.topic.Limit(s.start).Configs)
		}
		limit := s.limitOf(b.topic)
		b.Limit, b.LimitSource, b.Error, b.NoResponse, b.Outcome = limit.Bytes, limit.Source, code, !responded && b.Acks != 0, observe.Fit
		if b.Accepted = limit.Safe; limit.Capped(s.limit).Oversized(b.Bytes, code, responded) {
			b.Outcome = observe.Flagged
		}
		// The records were examined against a lower bound of the limit.
		b.TopicLimit, b.TopicSource, b.Configs, b.Alone.AllUnfit = b.Limit, b.LimitSource, limit.Configs, 0
		if b.Records == 1 && b.Outcome == observe.Flagged {
			b.UnfitRecord = max(b.UnfitRecord, b.Limit+1)
		} else if b.UnfitRecord <= limit.Bytes {
			b.UnfitRecord = 0
		}
		s.talk.sentOversizedAcks0 = s.talk.sentOversizedAcks0 || b.ClosesConnection()
		s.engine.Batch(&b.Batch)
	}
}
