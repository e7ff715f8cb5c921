package limits

import (
	"sync"
	"time"
)

const (
	// Routine is the age at which settings are read again in the course of traffic that fits.
	Routine = 30 * time.Second
	// Recent is the age up to which knowledge is good enough to split, flag or reject a batch, or to send one
	// with acks=0, where a mistake cannot be mended.
	Recent = time.Second

	// configsLife is how long settings outlive the last time that they could be read.
	configsLife = 5 * time.Minute
	// rejectionLife is how long a refusal is believed. Afterwards it costs about two more to find the limit again.
	rejectionLife = time.Minute

	// Each denied DescribeConfigs is a line in the broker's audit log, so they are spaced widely.
	firstDenialPause = time.Minute
	firstRetryPause  = time.Second
	longestPause     = 15 * time.Minute
)

// Topic is the knowledge of one topic that all connections share.
type Topic struct {
	// Name is the topic's name or, if a client's topic id could not be resolved, that id as Kafka prints it.
	Name string

	mu       sync.Mutex // guards the rest
	configs  *Configs
	readAt   time.Time
	askAfter time.Time
	pause    time.Duration
	assumed  int

	accepted   int // the largest size stored; unused while settings are known and stand uncontradicted
	rejected   int
	rejectedAt time.Time
	suspect    int
	recent     int // the largest size stored since recentAt
	recentAt   time.Time
}

func newTopic(name string) *Topic {
	return &Topic{Name: name, assumed: Default, suspect: Default, rejected: Unbounded}
}

// Limit returns what is known now.
func (t *Topic) Limit(now time.Time) Limit {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.expire(now)

	l := Limit{Safe: t.accepted, Rejected: t.rejected, Cap: Unbounded, Configs: t.configs, suspect: t.suspect}
	switch {
	case t.configs != nil && t.rejected == Unbounded:
		l.Safe, l.Rejected = t.configs.Bytes, t.configs.Bytes+1
		l.Bytes, l.Source = t.configs.Bytes, t.configs.Source
	case l.Safe <= t.assumed && t.assumed < l.Rejected && t.suspect == t.assumed:
		l.Bytes, l.Source = t.assumed, SourceAssumed
		if l.Rejected != Unbounded {
			l.Source = SourceLearned
		}
	case l.Rejected == Unbounded:
		l.Bytes, l.Source = max(l.Safe, t.suspect), SourceLearned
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
			t.suspect = t.accepted
		}
		t.rejected = Unbounded
	}
}

func (t *Topic) forgetConfigs() { t.suspect, t.configs = t.configs.Bytes, nil }

// Due reports whether the settings are older than maxAge and may be asked for.
func (t *Topic) Due(now time.Time, maxAge time.Duration) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return (t.configs == nil || now.Sub(t.readAt) >= maxAge) && !now.Before(t.askAfter)
}

// Proves reports whether recent knowledge shows that a size which the Limit admits still fits.
func (t *Topic) Proves(now time.Time, size Size) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.configs != nil && now.Sub(t.readAt) < Recent || size.Bytes <= t.recent && now.Sub(t.recentAt) < Recent
}

// Read notes the settings that a broker gave.
func (t *Topic) Read(now time.Time, configs Configs) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.configs == nil || *t.configs != configs {
		t.configs = &configs
		t.accepted, t.recent, t.rejected = 0, 0, Unbounded
	}
	t.readAt, t.askAfter, t.pause = now, time.Time{}, 0
}

// Assume notes the default limit of the topic's broker.
func (t *Topic) Assume(bytes int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.suspect == t.assumed {
		t.suspect = bytes
	}
	t.assumed = bytes
}

// Unreadable notes that the settings could not be had, and puts off the next attempt. Denied means that asking
// again soon would not help; assumed is the default limit of the broker that was asked.
func (t *Topic) Unreadable(now time.Time, denied bool, assumed int) {
	t.Assume(assumed)
	t.mu.Lock()
	defer t.mu.Unlock()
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
	defer t.mu.Unlock()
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

// Rejected notes that the broker refused for its size a batch that was measured under the given limit. The
// caller first reads the settings again if they are Due: if they have changed, that is explanation enough.
func (t *Topic) Rejected(now time.Time, size Size, under Limit) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.configs != nil {
		if t.configs != under.Configs || size.Bytes > t.configs.Bytes {
			return
		}
		if t.pause > 0 {
			t.forgetConfigs() // lowered, and they cannot be read again
		} else if !size.Exact() {
			return // the estimate was low, which says nothing of the limit
		}
	}
	if size.Bytes <= t.accepted {
		t.accepted, t.recent = 0, 0
	}
	if size.Bytes < t.rejected {
		t.rejected, t.rejectedAt = size.Bytes, now
	}
}
