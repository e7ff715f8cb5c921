package diagnosis

import (
	"cmp"
	"maps"
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
)

// topic sums a topic's batches, and keeps what the latest showed of its limit.
type topic struct {
	tally
	seenAt   time.Time
	sizes    histogram
	fit      int
	outcomes map[observe.Outcome]int // the others

	// limit and source applied to the latest batch. Own and ownSource are the broker's, where the operator's is lower.
	limit, own, accepted int
	source, ownSource    limits.Source
	configs              *limits.Configs
	// changedAt is when the broker's limit, or the topic's codec, was first seen as it is now.
	changedAt time.Time
}

func (t *topic) note(b *observe.Batch, failure observe.Failure) {
	t.count(b)
	if t.sizes.add(b.Bytes); failure.Records > 0 || isOversized(b) {
		t.sizes.mark(b.Bytes, failure.Records > 0)
	}
	own := cmp.Or(b.TopicLimit, b.Limit)
	if own != t.own || b.Configs != t.configs && !b.Configs.Equal(t.configs) {
		t.changedAt = b.Time
	}
	t.own, t.ownSource, t.configs = own, cmp.Or(b.TopicSource, b.LimitSource), b.Configs
	if t.seenAt, t.limit, t.source, t.accepted = b.Time, b.Limit, b.LimitSource, b.Accepted; b.Outcome == observe.Fit {
		t.fit++
	} else {
		t.outcomes[b.Outcome]++
	}
}

func (t *topic) clone() *topic {
	c := *t
	c.outcomes, c.sizes.marked = maps.Clone(t.outcomes), maps.Clone(t.sizes.marked)
	return &c
}

func (t *topic) summary(name string) Topic {
	if t.fit > 0 {
		t.outcomes[observe.Fit] = t.fit
	}
	return Topic{
		Name: observe.Text(name), Limit: t.limit, LimitSource: t.source, Batches: t.batches, Records: t.records, Bytes: t.bytes, RecordsNotStored: t.notStored,
		P50: t.sizes.percentile(50, t.batches), P99: t.sizes.percentile(99, t.batches), Max: t.sizes.largest,
		Outcomes: t.outcomes, Sizes: t.sizes.buckets(t.limit),
	}
}
