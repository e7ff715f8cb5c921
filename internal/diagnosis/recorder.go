package diagnosis

import (
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

// Recorder takes the observations of one connection. It keeps the flow of the last, as the next is mostly for the same
// topic. It is not safe for concurrent use.
type Recorder struct {
	engine *Engine
	key    flowKey
	flow   *flow
	// openedAt is the time of the connection's first batch.
	openedAt time.Time
}

// Recorder returns a Recorder for a new connection.
func (e *Engine) Recorder() Recorder { return Recorder{engine: e} }

// Batch takes an observation. It keeps nothing that b points to, but the topic's configs.
func (e *Engine) Batch(b *observe.Batch) {
	r := Recorder{engine: e, openedAt: time.Unix(0, 0)} // the connection may be any
	r.Batches([]observe.Batch{*b})
}

// Batches is Engine.Batch for each. It sets their FailedBefore.
func (r *Recorder) Batches(batches []observe.Batch) {
	r.engine.mu.Lock()
	defer r.engine.mu.Unlock()
	if r.openedAt.IsZero() && len(batches) > 0 {
		r.openedAt = batches[0].Time
	}
	for i := 0; i < len(batches); i++ {
		r.note(&batches[i])
		i += r.noteAlike(&batches[i], batches[i+1:])
	}
}

func (r *Recorder) note(b *observe.Batch) {
	e, failure := r.engine, b.Failure()
	switch {
	case !b.NoResponse:
		if b.SentBytes > e.largestSent && b.Acks != 0 && (b.Outcome == observe.Fit || b.Outcome == observe.Flagged) {
			e.largestSent = b.SentBytes
		}
	case e.settings == nil: // a capture can lack any response
		failure = observe.Failure{}
	case b.Magic < 2 && e.broker.RejectsOldProduce && !e.settings.Bridge:
		failure.InDoubt = false
	}
	e.total.spanAt(b.Time, totalSpans).count(b)
	e.rates.add(b, failure.Records > 0)
	if r.flow == nil || r.flow.isDropped() || r.key.topic != b.Topic || r.key.client.id != b.ClientID || r.key.client.host != b.Host {
		r.key = flowKey{clientKey{b.ClientID, b.Host}, b.Topic}
		r.flow = e.flow(r.key, b.Time)
	}
	f := r.flow
	if f == nil {
		e.untracked++
		e.total.amend(b.Time, (&failedBatch{inDoubt: failure.InDoubt}).asTally(failure.Records))
		e.noteUnfollowed(b, failure)
		return
	}
	f.seenAt = b.Time
	f.topic.note(b, failure)
	f.client.note(b, failure)
	e.noteInFlow(f, b, failure, r.openedAt)
}

// noteAlike sums the next batches while they fit and differ from first only in size and partition, and returns their number.
// A request can have hundreds, and all else is known from the first.
func (r *Recorder) noteAlike(first *observe.Batch, next []observe.Batch) int {
	e, f := r.engine, r.flow
	if len(next) == 0 || f == nil || f.isTroubled() || !simplyFits(first) {
		return 0
	}
	var sum tally
	for i := 0; i < len(next) && simplyFits(&next[i]) && areAlike(first, &next[i]); i++ {
		b := &next[i]
		if sum.count(b); b.Acks != 0 {
			e.largestSent = max(e.largestSent, b.SentBytes)
		}
		f.topic.sizes.add(b.Bytes)
	}
	e.total.add(first.Time, sum, totalSpans)
	rate := e.rates.at(first.Time)
	rate.Batches, rate.Records, rate.Bytes, f.topic.fit = rate.Batches+sum.batches, rate.Records+sum.records, rate.Bytes+sum.bytes, f.topic.fit+sum.batches
	f.topic.add(sum)
	f.client.add(sum)
	return sum.batches
}

func simplyFits(b *observe.Batch) bool {
	return b.Outcome == observe.Fit && b.Error == 0 && !b.NoResponse && !mayBeTrouble(b)
}

func areAlike(a, b *observe.Batch) bool {
	return a.Topic == b.Topic && a.ClientID == b.ClientID && a.Host == b.Host && a.Time.Equal(b.Time) && a.Limit == b.Limit && a.Accepted == b.Accepted && a.Configs == b.Configs &&
		a.Acks == b.Acks && a.Magic == b.Magic && a.Codec == b.Codec && a.Idempotent == b.Idempotent && a.Transactional == b.Transactional
}
