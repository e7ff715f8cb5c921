package limits

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Routine is the age at which configs are read again while batches fit.
	Routine = 30 * time.Second
	// Recent is the age up to which configs are trusted where the broker's response would not correct a mistake: to
	// split, flag or reject a batch, or to forward one with acks=0.
	Recent = time.Second

	// configsLife is how long configs are kept once they can no longer be read.
	configsLife = 5 * time.Minute
	// rejectionLife is how long a size rejection is remembered. Finding the limit again takes about two more.
	rejectionLife = time.Minute

	// An estimate that the broker rejects is taken to have been over the limit by correctionMargin. No codec is out by
	// more than maxCorrection.
	correctionMargin, maxCorrection = 1.125, 1000

	// Each denied DescribeConfigs is a line in the broker's audit log, so they are spaced widely.
	firstDenialPause = time.Minute
	firstRetryPause  = time.Second
	longestPause     = 15 * time.Minute
)

// Topic is what is known of one topic's limit. All connections share it.
type Topic struct {
	// Name is the topic's name or, if a client's topic id could not be resolved, that id as Kafka prints it.
	Name string

	// settled is written under mu, by unlock. It spares most batches the lock.
	settled atomic.Pointer[Settled]

	mu       sync.Mutex // guards the rest
	configs  *Configs
	ratios   *ratios
	readAt   time.Time
	askAfter time.Time
	pause    time.Duration
	assumed  int

	accepted   int // the largest size stored; unused while the configs are known and the broker agrees with them
	rejected   int
	rejectedAt time.Time
	likely     int
	recent     int // the largest size stored since recentAt
	recentAt   time.Time

	// correction multiplies estimates, since the broker rejected one at correctedAt. It is 0 otherwise.
	correction  float32
	correctedAt time.Time
}

// Settled is the limit of a topic whose configs were read at the last attempt, and that the broker has not contradicted.
// It does not change.
type Settled struct {
	Limit
	readAt time.Time
}

func newTopic(name string) *Topic {
	return &Topic{Name: name, assumed: Default, likely: Default, rejected: Unbounded}
}

// Settled returns nil if the limit is not. While it returns the same pointer, the limit is the same.
func (t *Topic) Settled() *Settled { return t.settled.Load() }

// unlock ends anything that may have changed the limit.
func (t *Topic) unlock() {
	defer t.mu.Unlock()
	switch was := t.settled.Load(); {
	case t.configs != nil && t.rejected == Unbounded && t.pause == 0:
		if limit := t.limit(); was == nil || was.Limit != limit || !was.readAt.Equal(t.readAt) {
			t.settled.Store(&Settled{limit, t.readAt})
		}
	case was != nil:
		t.settled.Store(nil)
	}
}

// Limit returns what is known now.
func (t *Topic) Limit(now time.Time) Limit {
	if settled := t.Settled(); settled != nil {
		return settled.Limit
	}
	t.mu.Lock()
	defer t.unlock()
	t.expire(now)
	return t.limit()
}

func (t *Topic) limit() Limit {
	l := Limit{Safe: t.accepted, Rejected: t.rejected, Cap: Unbounded, Configs: t.configs, likely: t.likely, ratios: t.ratios, correction: t.correction}
	switch {
	case t.configs != nil && t.rejected == Unbounded:
		l.Safe, l.Rejected = t.configs.Bytes, t.configs.Bytes+1
		l.Bytes, l.Source = t.configs.Bytes, t.configs.Source
	case l.Safe <= t.assumed && t.assumed < l.Rejected && t.likely == t.assumed:
		l.Bytes, l.Source = t.assumed, SourceAssumed
		if l.Rejected != Unbounded {
			l.Source = SourceLearned
		}
	case l.Rejected == Unbounded:
		l.Bytes, l.Source = max(l.Safe, t.likely), SourceLearned
	case l.Safe >= l.Rejected/2:
		l.Bytes, l.Source = l.Safe, SourceLearned
	default:
		l.Bytes, l.Source = l.Rejected-1, SourceLearned
	}
	return l
}

func (t *Topic) expire(now time.Time) {
	if t.configs != nil && now.Sub(t.readAt) > configsLife && t.pause > 0 {
		t.forgetConfigs()
	}
	if t.rejected != Unbounded && now.Sub(t.rejectedAt) > rejectionLife {
		if t.accepted >= t.rejected/2 {
			t.likely = t.accepted
		}
		t.rejected = Unbounded
	}
}

func (t *Topic) forgetConfigs() { t.likely, t.configs, t.ratios = t.configs.Bytes, nil, nil }

func (t *Topic) setConfigs(configs Configs) { t.configs, t.ratios = &configs, newRatios(&configs) }

// Due reports whether the configs are older than maxAge, and no backoff forbids asking for them.
func (t *Topic) Due(now time.Time, maxAge time.Duration) bool {
	if settled := t.Settled(); settled != nil {
		return now.Sub(settled.readAt) >= maxAge
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return (t.configs == nil || now.Sub(t.readAt) >= maxAge) && !now.Before(t.askAfter)
}

// FitsRecently reports whether a size that the Limit admits was seen to fit within the last Recent.
func (t *Topic) FitsRecently(now time.Time, size Size) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.configs != nil && now.Sub(t.readAt) < Recent || size.Bytes <= t.recent && now.Sub(t.recentAt) < Recent
}

// Read notes the configs that a broker returned.
func (t *Topic) Read(now time.Time, configs Configs) {
	t.mu.Lock()
	defer t.unlock()
	if !t.configs.Equal(&configs) {
		t.setConfigs(configs)
		t.accepted, t.recent, t.rejected, t.correction = 0, 0, Unbounded, 0
	} else if t.correction > 0 && now.Sub(t.correctedAt) > rejectionLife {
		t.setConfigs(configs)
		t.correction = 0
	}
	t.ratios.expire() // so a quiet topic's are no older than its configs
	t.readAt, t.askAfter, t.pause = now, time.Time{}, 0
}

// Assume notes the default limit of the topic's broker.
func (t *Topic) Assume(bytes int) {
	t.mu.Lock()
	defer t.unlock()
	if t.likely == t.assumed {
		t.likely = bytes
	}
	t.assumed = bytes
}

// Unreadable notes that the configs could not be read, and backs off. Denied means that asking
// again soon would not help; assumed is the default limit of the broker that was asked.
func (t *Topic) Unreadable(now time.Time, denied bool, assumed int) {
	t.Assume(assumed)
	t.mu.Lock()
	defer t.unlock()
	if now.Before(t.askAfter) {
		return // several connections asked at once
	}
	if denied {
		t.pause = min(max(2*t.pause, firstDenialPause), longestPause)
	} else {
		t.pause = min(max(2*t.pause, firstRetryPause), Routine)
	}
	t.askAfter = now.Add(t.pause)
}

// Accepted notes that the broker stored a batch.
func (t *Topic) Accepted(now time.Time, size Size) {
	t.mu.Lock()
	defer t.unlock()
	if size.Predicted() {
		size.Bytes = size.Least
	}
	if t.configs != nil && size.Least > t.configs.Bytes && t.pause > 0 {
		t.forgetConfigs() // raised, and they cannot be read again
	}
	if size.Bytes >= t.rejected {
		t.rejected = Unbounded
	}
	t.accepted = max(t.accepted, size.Bytes)
	if size.Bytes >= t.recent || now.Sub(t.recentAt) >= Recent {
		t.recent, t.recentAt = size.Bytes, now
	}
}

// Rejected notes that the broker rejected a batch as too large, which was measured under the given configs. The
// caller first reads the configs again if they are Due: if they have changed, that explains the rejection.
func (t *Topic) Rejected(now time.Time, size Size, under *Configs) {
	t.mu.Lock()
	defer t.unlock()
	if size.Predicted() { // that says nothing of the limit; new Configs have this batch measured, and those behind it
		if t.configs != nil && t.configs == under {
			t.setConfigs(*under)
		}
		return
	}
	if t.configs != nil {
		if t.configs != under || size.Bytes > t.configs.Bytes {
			return
		}
		if t.pause > 0 {
			t.forgetConfigs() // lowered, and they cannot be read again
		} else if !size.Exact() {
			t.correct(now, size) // the estimate was low, which says nothing of the limit
			return
		}
	}
	if size.Bytes <= t.accepted {
		t.accepted, t.recent = 0, 0
	}
	if size.Bytes < t.rejected {
		t.rejected, t.rejectedAt = size.Bytes, now
	}
}

// correct raises the topic's estimates so far that one which the broker has rejected would be over the limit.
func (t *Topic) correct(now time.Time, rejected Size) {
	if !t.configs.Recompresses || rejected.Most <= t.configs.Bytes {
		return
	}
	low := correctionMargin * float32(t.configs.Bytes) / float32(max(rejected.Bytes, 1))
	t.correction, t.correctedAt = min(max(t.correction, 1)*low, maxCorrection), now
	t.setConfigs(*t.configs)
}
