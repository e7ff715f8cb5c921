package diagnosis

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
)

// StallKind is what keeps a consumer or a group from going on. It is also the kind of the finding.
type StallKind string

// The values of StallKind.
const (
	// FetchTooSmall is a Fetch before v3 that allows a partition less than its next batch takes.
	FetchTooSmall StallKind = "fetch_size_too_small"
	// FetchSkips is such a Fetch from a client that then asks for the next offset, as no-kafka does.
	FetchSkips StallKind = "fetch_size_skips_records"
	// ResponseTooLarge is a client that closes its connection on a Fetch response which is larger than it asked for.
	ResponseTooLarge StallKind = "fetch_response_too_large"
	// NoFetchVersion is a member of a group that has partitions, and no Fetch version that the broker accepts.
	NoFetchVersion StallKind = "consumer_too_old"
	// CommitTooLarge and AssignmentTooLarge are writes that __consumer_offsets rejects.
	CommitTooLarge     StallKind = "commit_too_large"
	AssignmentTooLarge StallKind = "assignment_too_large"
)

// Stall is one failed attempt of a consumer or a group. It takes several to make most findings.
type Stall struct {
	Kind         StallKind
	Client       observe.Client
	Topic, Group string
	Partition    int32
	// Offset is the one that the client asked for, or -1 if that is not known.
	Offset int64
	// Lag is how far that is below the high watermark, for FetchTooSmall.
	Lag int64
	// BatchOffsets is how many offsets the batch in the way spans, and NextOffset is the one after it. Either may be 0 for
	// unknown.
	BatchOffsets int
	NextOffset   int64
	// Bytes is the size of that batch, or 0 if the broker did not show it; or of the response; or about that of the write.
	Bytes int
	// Allowed is the size that the Fetch asked for. For NoFetchVersion it is the broker's oldest Fetch version.
	Allowed int
	// TopicLimit is the topic's max.message.bytes, or 0 if that is not known.
	TopicLimit int
	// Partitions counts those of a commit, and Error is the broker's code for a write.
	Partitions int
	Error      int16

	// stub is nil unless the attempt was at one.
	stub *stubFailure
}

// attemptsNeeded returns how many in a row show that it is stuck.
func (s *Stall) attemptsNeeded() int {
	switch {
	case s.Kind == ResponseTooLarge: // a tool that reads one batch and exits looks the same
		return 5
	case s.stub != nil, s.Kind == FetchSkips, s.Kind == NoFetchVersion, s.Error == kerr.InvalidCommitOffsetSize.Code, s.Error != 0 && s.Bytes > limits.DefaultBefore25:
		return 1
	}
	return 3
}

const (
	// These bound the memory to about a megabyte. Beyond them, only what has ended makes way.
	maxStalls, maxStallsOfSubject = 500, 16
	// firstFetchWithin is how long a member that has partitions may take to send a Fetch.
	firstFetchWithin = 10 * time.Second
	// givenUpAfter ends a finding whose consumer no longer tries. It is long, since some exit on the error.
	givenUpAfter = time.Hour
)

// stall is a run of attempts that failed alike. Its Stall is the latest; for FetchSkips, with the first Offset and the
// most Bytes.
type stall struct {
	Stall
	attempts                 int
	firstAt, lastAt, endedAt time.Time
	// smallerStored is true if a smaller commit has been stored since the latest attempt.
	smallerStored bool
	// askedAgain is true if the client has asked for the same offset more than once.
	askedAgain bool
	// firstOffset is that of the first attempt.
	firstOffset int64
}

func (s *stall) isOpen() bool { return s.endedAt.IsZero() }

// isConfirmed reports whether the run makes a finding.
func (s *stall) isConfirmed(now time.Time) bool {
	if !s.isOpen() {
		now = s.endedAt
	}
	return s.attempts >= s.attemptsNeeded() && (s.Kind != NoFetchVersion || now.Sub(s.firstAt) >= firstFetchWithin)
}

// expiry returns when the run ends unless there is another attempt.
func (s *stall) expiry() time.Time {
	if s.Kind == FetchSkips || s.Kind == stubsPassed || s.smallerStored || s.attempts < s.attemptsNeeded() {
		return s.lastAt.Add(healthyFor)
	}
	return s.lastAt.Add(givenUpAfter)
}

// stallSubject is a client, or else a group. A group's writes come from whichever member leads it or has the partitions.
type stallSubject struct{ id, host, group string }

func consumerSubject(who observe.Client) stallSubject {
	return stallSubject{id: who.ID, host: who.Host}
}

func (s *Stall) subject() stallSubject {
	if s.Kind == CommitTooLarge || s.Kind == AssignmentTooLarge || s.Kind == shareGroupDrops {
		return stallSubject{group: s.Group}
	}
	return consumerSubject(s.Client)
}

// Consumers follows the consumers and groups that are stuck. It is safe for concurrent use, and the zero value is ready.
type Consumers struct {
	// open counts the runs that have not ended. While there is none, healthy traffic takes no lock.
	open atomic.Int32

	mu      sync.Mutex // guards the rest
	stalls  map[stallSubject][]*stall
	count   int
	sweptAt time.Time
}

// Stalled notes a failed attempt.
func (c *Consumers) Stalled(attempt *Stall, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sweep(now, time.Second)
	subject := attempt.subject()
	i := slices.IndexFunc(c.stalls[subject], func(s *stall) bool {
		return s.isOpen() && s.Kind == attempt.Kind && s.Topic == attempt.Topic && s.Partition == attempt.Partition && s.Group == attempt.Group
	})
	var s *stall
	if i >= 0 {
		s = c.stalls[subject][i]
	} else if s = c.begin(subject, attempt.Offset, now); s == nil {
		return
	}
	if s.Allowed != attempt.Allowed && !s.isConfirmed(now) { // some clients double their fetch size until the batch fits
		s.attempts = 0
	}
	offset, bytes, confirmed := s.Offset, s.Bytes, s.attempts > 0 && s.attempts >= s.attemptsNeeded()
	s.Stall, s.attempts, s.lastAt, s.smallerStored = *attempt, s.attempts+1, now, false
	if s.Kind == FetchSkips {
		s.Offset, s.Bytes = offset, max(s.Bytes, bytes)
	} else if s.Offset < 0 {
		s.Offset = offset
	}
	if confirmed {
		s.attempts = max(s.attempts, s.attemptsNeeded())
	}
}

// begin returns a new run, or nil if there is no place for one.
func (c *Consumers) begin(subject stallSubject, offset int64, now time.Time) *stall {
	if len(c.stalls[subject]) >= maxStallsOfSubject && !c.dropEnded(subject) {
		return nil
	}
	for other := range c.stalls { // a random one
		if c.count < maxStalls || c.count == int(c.open.Load()) || c.dropEnded(other) {
			break
		}
	}
	if c.count >= maxStalls {
		return nil
	}
	if c.stalls == nil {
		c.stalls = map[stallSubject][]*stall{}
	}
	s := &stall{Stall: Stall{Offset: offset}, firstAt: now, firstOffset: offset}
	c.stalls[subject], c.count = append(c.stalls[subject], s), c.count+1
	c.open.Add(1)
	return s
}

// dropEnded forgets a subject's oldest run that has ended, and reports whether it had one.
func (c *Consumers) dropEnded(subject stallSubject) bool {
	i := slices.IndexFunc(c.stalls[subject], func(s *stall) bool { return !s.isOpen() })
	if i >= 0 {
		c.drop(subject, i)
	}
	return i >= 0
}

func (c *Consumers) drop(subject stallSubject, i int) {
	c.count--
	if c.stalls[subject] = slices.Delete(c.stalls[subject], i, i+1); len(c.stalls[subject]) == 0 {
		delete(c.stalls, subject)
	}
}

// review shows a subject's open runs to visit, which ends one by setting its endedAt. One that made no finding is forgotten.
func (c *Consumers) review(subject stallSubject, visit func(*stall)) {
	for i := len(c.stalls[subject]) - 1; i >= 0; i-- {
		s := c.stalls[subject][i]
		if !s.isOpen() {
			continue
		}
		if visit(s); !s.isOpen() {
			if c.open.Add(-1); !s.isConfirmed(s.endedAt) {
				c.drop(subject, i)
			}
		}
	}
}

// sweep ends the runs that have expired, unless it has done so within the interval.
func (c *Consumers) sweep(now time.Time, interval time.Duration) {
	if now.Sub(c.sweptAt).Abs() < interval {
		return
	}
	c.sweptAt = now
	for subject := range c.stalls {
		c.review(subject, func(s *stall) {
			if !s.expiry().After(now) {
				s.endedAt = s.expiry()
			}
		})
	}
}

// follow is review for healthy traffic, which mostly has nothing to end.
func (c *Consumers) follow(subject stallSubject, now time.Time, visit func(*stall)) {
	if c.open.Load() > 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.sweep(now, time.Second)
		c.review(subject, visit)
	}
}

// Fetches notes that a client sent a Fetch, and reports whether its partitions are wanted for FetchesAt.
func (c *Consumers) Fetches(who observe.Client, now time.Time) (wanted bool) {
	c.follow(consumerSubject(who), now, func(s *stall) {
		if s.Kind == NoFetchVersion {
			s.endedAt = now
		} else {
			wanted = true
		}
	})
	return wanted
}

// FetchesAt notes the offset that a client asks for, and the largest batch that it can get. Any other offset than the one
// that it was stuck at ends the run.
func (c *Consumers) FetchesAt(who observe.Client, topic string, partition int32, offset int64, largest int, now time.Time) {
	var skipped *Stall
	c.follow(consumerSubject(who), now, func(s *stall) {
		switch {
		case s.Partition != partition || s.Topic != topic:
		case s.stub != nil:
			s.passesStub(offset, now)
		case s.Kind == FetchSkips:
			if largest >= s.Bytes {
				s.endedAt = now
			}
		case s.Offset < 0 && (s.NextOffset == 0 || offset < s.NextOffset):
			s.Offset = offset
		case s.Offset == offset:
			s.askedAgain = true
		default:
			if s.endedAt = now; s.Kind == FetchTooSmall && !s.askedAgain && offset == s.Offset+1 && largest < s.Bytes {
				skipped = new(s.Stall)
				skipped.Kind, skipped.NextOffset = FetchSkips, offset
			}
		}
	})
	if skipped != nil {
		c.Stalled(skipped, now)
	}
}

// StaysInGroup notes a heartbeat of a client that may have no Fetch version.
func (c *Consumers) StaysInGroup(who observe.Client, now time.Time) {
	c.follow(consumerSubject(who), now, func(s *stall) {
		if s.Kind == NoFetchVersion {
			s.lastAt = now
		}
	})
}

// JoinsUpgraded notes that a client newer than Java 0.10.2 joins a group. It is taken for the upgrade of an old member on
// its host, whose default client id would have changed. An old member that is still there shows again in the rebalance.
func (c *Consumers) JoinsUpgraded(host, group string, now time.Time) {
	if c.open.Load() == 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for subject := range c.stalls {
		if subject.host == host {
			c.review(subject, func(s *stall) {
				if s.Kind == NoFetchVersion && s.Group == group {
					s.endedAt = now
				}
			})
		}
	}
}

// Stored notes a group's write that __consumer_offsets has taken.
func (c *Consumers) Stored(write *Stall, now time.Time) {
	c.follow(write.subject(), now, func(s *stall) {
		switch {
		case s.Kind != write.Kind:
		case s.Kind == AssignmentTooLarge || write.Bytes >= s.Bytes-s.Bytes/100: // versions differ by a few bytes
			s.endedAt = now
		default:
			s.smallerStored = true
		}
	})
}

// confirmed returns a copy of each run that makes a finding, with its subject's in the order in which they began.
func (c *Consumers) confirmed(now time.Time) (runs []stall) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sweep(now, 0)
	for _, stalls := range c.stalls {
		for _, s := range stalls {
			if s.isConfirmed(now) {
				runs = append(runs, *s)
			}
		}
	}
	return runs
}
