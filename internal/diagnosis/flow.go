package diagnosis

import (
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// nearShare is the share of the limit above which a batch is close to it.
	nearShare = 0.9
	// A storm is at least stormBatches resends, which make each record go stormFactor times on average.
	stormBatches, stormFactor = 5, 1.5
	// timelinesPerBatch is the most that one batch adds. A new trouble leaves that much room, so that its first error has some.
	timelinesPerBatch = 8
)

type flowKey struct {
	client clientKey
	topic  string
}

// flow is what one client sends to one topic.
type flow struct {
	topic           *topic
	client          *client
	firstAt, seenAt time.Time
	compresses      bool

	troubles []*trouble
	// awaitsHealthy is true if one of them has not recovered yet.
	awaitsHealthy bool
	failures      map[int32][]failedBatch // by partition
	storm         storm
}

// storm measures the resends since the flow last had no failed batch.
type storm struct {
	records, resentRecords, resentBatches int
	// amplification is the most times that each record was sent on average, or 0 if that was never a storm.
	amplification float64
	// code is the latest error that was followed by a resend. StoredAt is when the latest resend was stored, or zero.
	code     int16
	storedAt time.Time
}

func (f *flow) isDropped() bool { return f.topic == nil }

func (f *flow) find(kind troubleKind) *trouble {
	if i := slices.IndexFunc(f.troubles, func(t *trouble) bool { return t.kind == kind }); i >= 0 {
		return f.troubles[i]
	}
	return nil
}

// trouble returns nil if the flow has no such trouble yet, and there is no room for one.
func (e *Engine) trouble(f *flow, kind troubleKind, code int16) *trouble {
	errors := 0
	for _, t := range f.troubles {
		if t.kind == kind {
			if errors++; t.code == code || errors == maxErrors {
				return t
			}
		}
	}
	if e.timelines+timelinesPerBatch > e.maxTimelines {
		return nil
	}
	f.troubles, e.timelines = append(f.troubles, &trouble{kind: kind, code: code}), e.timelines+1
	return f.troubles[len(f.troubles)-1]
}

func (f *flow) hasFailed() bool {
	return slices.ContainsFunc(f.troubles, func(t *trouble) bool { return len(t.errors) > 0 })
}

func (f *flow) hasRecovered(now time.Time) bool {
	return !slices.ContainsFunc(f.troubles, func(t *trouble) bool { return t.endedAt(now).IsZero() })
}

func (e *Engine) forgetTroubles(f *flow) {
	for _, t := range f.troubles {
		e.timelines -= 1 + len(t.errors)
	}
	for partition := range f.failures {
		e.keepFailures(f, partition, nil)
	}
	f.troubles, f.awaitsHealthy, f.storm = nil, false, storm{}
}

// isOversized is b.Outcome.Oversized, except that a forged stub is rejected at any size.
func isOversized(b *observe.Batch) bool {
	return b.Outcome.Oversized() && (!b.Offload.Forged || b.Bytes > b.Limit)
}

func isNear(b *observe.Batch) bool {
	return float64(b.Bytes) > nearShare*float64(b.Limit) && b.Bytes <= b.Limit
}

// mayBeTrouble reports whether a batch that fits is worth a warning.
func mayBeTrouble(b *observe.Batch) bool {
	return isNear(b) || b.StoredCodec != b.Codec && b.Codec != protocol.None
}

// isTroubled reports whether even a healthy batch changes what is known of the flow's troubles.
func (f *flow) isTroubled() bool { return len(f.failures) > 0 || f.awaitsHealthy }

func (e *Engine) noteInFlow(f *flow, b *observe.Batch, failure observe.Failure, openedAt time.Time) {
	f.compresses = f.compresses || b.Codec != protocol.None
	if f.isTroubled() || failure.Records > 0 || b.Outcome.Oversized() || mayBeTrouble(b) {
		e.noteTroubles(f, b, failure, openedAt)
	}
}

func (e *Engine) noteTroubles(f *flow, b *observe.Batch, failure observe.Failure, openedAt time.Time) {
	if len(f.failures) == 0 {
		f.storm.records, f.storm.resentRecords, f.storm.resentBatches = 0, 0, 0
	}
	if b.Idempotent && (b.Outcome == observe.Split || b.Outcome == observe.Offloaded) && e.own.journalNeededAt.IsZero() {
		e.own.journalNeededAt = b.Time
	}
	if e.timelines+timelinesPerBatch > e.maxTimelines {
		e.sweep(b.Time)
	}
	var hit, failedIn []*trouble
	var untold bool
	add := func(kind troubleKind, code int16, counts bool) {
		t := e.trouble(f, kind, code)
		if t == nil {
			untold = true
			return
		}
		if hit = append(hit, t); counts {
			failedIn = append(failedIn, t)
		}
		t.note(b, failure)
	}
	if f.storm.records += b.Records; len(f.failures) > 0 && e.takeRetry(f, b, &failure) {
		add(resent, 0, false)
		f.storm.resend(b, failure)
	}

	tooLarge := isOversized(b)
	switch soft := b.OverSoftLimitOnly() && b.Outcome != observe.Rejected && b.Outcome != observe.Ended; {
	case b.Offload.BehindStoreFailure && f.find(offloaded) != nil: // its records count there, but it is no evidence of size
		t := f.find(offloaded)
		t.heldOthers, hit, failedIn = true, append(hit, t), append(failedIn, t)
	case b.Offload.Forged:
		add(forged, 0, true)
	case b.Outcome == observe.Offloaded, b.Offload.StoreError != "":
		add(offloaded, 0, true)
	case soft:
		add(overSoft, 0, false)
	case !tooLarge || b.Outcome == observe.Rejected && !errcode.TooLarge(failure.Code): // a message set that could not be bridged
		if isNear(b) {
			add(near, 0, false)
		}
	case b.UnfitRecord > 0 && (failure.Records > 0 || b.OverRequestLimit()): // the broker may take more than --max-request-size
		if add(unfit, 0, true); b.Bytes-max(b.UnfitRecord, b.Alone.AllUnfit) > b.Limit {
			add(oversized, 0, true)
		}
	default:
		add(oversized, 0, true)
	}
	switch {
	case failure.Records == 0:
	case len(failedIn) == 0 && !untold:
		add(failing, failure.Code, true)
	case b.Acks == 0 && !b.Offload.Forged:
		add(unseen, 0, true)
	}
	// Compressing what came uncompressed is harmless, unless that is what takes it over the limit.
	if b.StoredCodec != b.Codec && (b.Codec != protocol.None || tooLarge && b.SentBytes <= b.Limit) {
		add(recompressed, 0, false)
	}

	if untold {
		if e.untold++; len(failedIn) == 0 {
			e.noteUnfollowed(b, failure)
		}
	}
	if failure.Records > 0 {
		f.storm.code = failure.Code
		e.addFailure(f, b, failure, failedIn)
	}
	// Such a batch has a finding of its own, and shows that the trouble with size is over.
	failsDespiteFitting := !tooLarge && failure.Code != 0 && !errcode.OutOfOrder(failure.Code)
	f.awaitsHealthy = false
	for _, t := range f.troubles {
		if !slices.Contains(hit, t) && (failure.Records == 0 || t.kind == recompressed || t.kind <= overSoft && failsDespiteFitting) {
			t.healthy(b.Time, openedAt.After(t.lastAt))
		}
		f.awaitsHealthy = f.awaitsHealthy || !t.recovered
	}
}

func (s *storm) resend(b *observe.Batch, failure observe.Failure) {
	if s.resentRecords, s.resentBatches, s.storedAt = s.resentRecords+b.Records, s.resentBatches+1, (time.Time{}); failure.Records == 0 {
		s.storedAt = b.Time
	}
	if times := float64(s.records) / float64(max(s.records-s.resentRecords, 1)); s.resentBatches >= stormBatches && times >= stormFactor {
		s.amplification = times
	}
}

// clone leaves out the failed batches, which no report reads.
func (f *flow) clone() *flow {
	c := *f
	c.failures, c.troubles = nil, make([]*trouble, len(f.troubles))
	for i, t := range f.troubles {
		c.troubles[i] = t.clone()
	}
	return &c
}
