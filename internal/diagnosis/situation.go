package diagnosis

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
)

// window is the time that a report covers. Since is zero if it covers all.
type window struct{ since, now time.Time }

// situation is a flow at the time of a report, with the settings and the limit that apply to it then.
type situation struct {
	window
	*flow
	engine *Engine // a snapshot
	who    identity
	host   string
	name   string // the topic's
	// siblings are the flows to the topic that have the same client id.
	siblings []*flow

	policy config.Policy
	// rule counts from 1, and is 0 if none matches.
	rule int
}

func (e *Engine) situation(w window, key flowKey, who identity, siblings []*flow) *situation {
	s := &situation{window: w, flow: e.flows[key], engine: e, who: who, host: key.client.host, name: key.topic, siblings: siblings}
	if e.settings != nil {
		s.policy = e.settings.PolicyFor(key.topic, key.client.id)
		s.rule = 1 + slices.IndexFunc(e.settings.Rules, func(r config.Rule) bool { return r.Matches(key.topic, key.client.id) })
	}
	return s
}

func (s *situation) splits() bool { return s.policy.Mode == config.Split }

func (s *situation) ruleSetsLimit() bool {
	return s.rule > 0 && s.engine.settings.Rules[s.rule-1].Limit != nil
}

// limit returns the one that the batches of a trouble would be held to now.
func (s *situation) limit(t *trouble) (bytes int, source limits.Source) {
	topic, soft := s.topic, int(s.policy.Limit)
	switch bytes, source = topic.own, topic.ownSource; {
	case s.engine.settings == nil:
		return topic.limit, topic.source
	case soft > 0 && (soft <= bytes || source == limits.SourceAssumed):
		bytes, source = soft, limits.SourceOperator
	}
	if t.overRequestLimit && t.limit < bytes {
		return t.limit, limits.SourceRequest
	}
	return bytes, source
}

// safeLimit is limit, or less where that is only an estimate. Loose is true if nothing near it is known to be accepted.
func (s *situation) safeLimit(t *trouble) (bytes int, loose bool) {
	bytes, source := s.limit(t)
	if loose = s.topic.accepted < bytes/2; source != limits.SourceLearned || loose {
		return bytes, loose && source == limits.SourceLearned
	}
	return min(bytes, s.topic.accepted), false
}

// topicAndLimit names both, for a sentence that goes on after "to".
func (s *situation) topicAndLimit(t *trouble) string {
	bytes, source := s.limit(t)
	if _, loose := s.safeLimit(t); loose {
		return fmt.Sprintf("%s, whose limit is not known: it is taken as %d bytes, but only %d are known to fit", observe.Printable(s.name), bytes, s.topic.accepted)
	}
	origin := map[limits.Source]string{
		limits.SourceOperator: "set by --limit", limits.SourceRequest: "from --max-request-size", limits.SourceTopic: "the topic's max.message.bytes",
		limits.SourceBroker: "broker default", limits.SourceSegment: "the topic's segment.bytes",
		limits.SourceLearned: "estimated from the broker's responses", limits.SourceAssumed: "assumed, as Kafka's default",
	}[source]
	if source == limits.SourceOperator && s.ruleSetsLimit() {
		origin = fmt.Sprint("set by rule ", s.rule)
	}
	return fmt.Sprintf("%s, whose limit is %d bytes (%s)", observe.Printable(s.name), bytes, origin)
}

// endedAt returns when a trouble ended, or zero if it has not.
func (s *situation) endedAt(t *trouble) time.Time {
	return earlier(t.endedAt(s.now), earlier(s.causeGoneAt(t), s.replacedAt(t)))
}

func (s *situation) isCurrent(t *trouble) bool { return t != nil && s.endedAt(t).IsZero() }

// causeGoneAt returns when the topic's configs, the proxy's settings or the broker's state changed so that the worst of a
// trouble's batches would be healthy, or zero.
func (s *situation) causeGoneAt(t *trouble) time.Time {
	if t.kind == forged {
		return time.Time{}
	}
	if t.kind == failing {
		if isTransient(t.code) && !t.waits() {
			return t.healthySince
		}
		if len(t.errors) > 0 && s.acceptsNow(t.errors[0]) {
			return s.topic.changedAt
		}
		return time.Time{}
	}
	changedAt := later(s.topic.changedAt, s.engine.settingsAt)
	if !changedAt.After(t.lastAt) || !s.wouldBeHealthy(t) {
		return time.Time{}
	}
	return changedAt
}

// acceptsNow reports whether the topic config that caused an error has changed since.
func (s *situation) acceptsNow(c *errorCount) bool {
	was, now := c.configs, s.topic.configs
	switch {
	case was == nil || now == nil:
		return false
	case c.code == kerr.InvalidTimestamp.Code:
		return now.MaxAgeMillis == math.MaxInt64 && now.MaxAheadMillis == math.MaxInt64 && !was.Equal(now)
	}
	return (c.code == kerr.InvalidRecord.Code || c.code == kerr.CorruptMessage.Code) && was.Compacted && !now.Compacted
}

func (s *situation) wouldBeHealthy(t *trouble) bool {
	stored := s.topic.configs.StoredCodec(t.codec)
	counted, sent := t.bytes, t.sent
	switch t.kind {
	case recompressed:
		return stored == t.codec
	case unfit:
		counted, sent = t.alone.Counted, t.alone.Sent
	case near:
		counted, sent = int(float64(counted)/nearShare), int(float64(sent)/nearShare)
	}
	if stored != t.storedCodec {
		if counted = sent; stored != t.codec || sent == 0 {
			return false
		}
	}
	limit, source := s.limit(t)
	if s.topic.configs == nil && t.kind != overSoft && t.kind != near && (source != limits.SourceOperator || s.engine.settings != nil) {
		limit = min(limit, s.topic.accepted)
	}
	return counted <= limit
}

// replacedAt returns when a client that came in this one's place, as a new pod does, had been healthy for healthyFor.
func (s *situation) replacedAt(t *trouble) time.Time {
	for _, other := range s.siblings {
		if other == s.flow || other.find(t.kind) != nil || other.hasFailed() || other.firstAt.Before(s.seenAt.Add(-healthyFor)) || !other.seenAt.After(s.seenAt) || !other.firstAt.After(s.firstAt) {
			continue
		}
		if end := later(other.firstAt, s.seenAt).Add(healthyFor); !end.After(s.now) {
			return end
		}
	}
	return time.Time{}
}

// isContained reports whether the proxy saves the records of a trouble that has not ended.
func (s *situation) isContained(t *trouble) bool {
	if !s.splits() || t.invalid != 0 && !s.hasOffloadedSince(t) {
		return false
	}
	switch t.kind {
	case unfit:
		later := s.find(oversized) // --compress may have made such a record fit since
		return s.isOffloadedNow(t) || later != nil && later.saved && later.lastAt.After(t.lastAt) && later.largestRecord >= t.largestRecord && s.policy.Compress.Codec() != 0
	case oversized:
		if record := s.find(unfit); s.isCurrent(record) && !record.lastAt.Before(t.lastAt) {
			return s.isOffloadedNow(record)
		}
		return (t.saved || !t.splitMode) && s.failureDespiteSplitting(t) == nil
	case offloaded:
		return s.offloads() && t.saved
	case overSoft:
		return (t.saved || !t.splitMode) && !t.hasRecordOverLimit()
	}
	return false
}

// failureDespiteSplitting returns the latest error that has lately cost records in split mode, unless that was for a record
// which is too large, or nil.
func (s *situation) failureDespiteSplitting(t *trouble) (latest *errorCount) {
	for _, c := range t.errors {
		lately, _ := c.since(t.lastAt.Add(-healthyFor))
		if record := s.find(unfit); record != nil && !c.lastAt.After(record.lastAt) {
			continue
		}
		if s.acceptsNow(c) || t.saved && s.now.Sub(c.lastAt) > healthyFor {
			continue
		}
		if c.splitMode && lately.failed() > 0 && (!isTransient(c.code) || c.waiting > 0) && (latest == nil || c.lastAt.After(latest.lastAt)) {
			latest = c
		}
	}
	return latest
}
