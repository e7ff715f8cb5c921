package ledger

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"time"
)

// This file holds what sessions ask of the journal. Rounds.go has the side that package journal drives.

// JournalTimeout is how long the journal may take for a round before batches stop waiting for it.
const JournalTimeout = 5 * time.Second

// longOutage is how long a journal may be in trouble before producers that it is not known to hold go on as without one.
const longOutage = 30 * time.Second

var (
	// ErrJournalFull is why a producer that the journal does not hold yet cannot be split.
	ErrJournalFull = errors.New("it holds as many pairs of producer and partition as it can")
	// ErrJournalSlow is why nothing waits for a journal whose round has taken JournalTimeout.
	ErrJournalSlow = fmt.Errorf("it has not responded for %s", JournalTimeout)
)

// JournalOptions describe a journal.
type JournalOptions struct {
	// Shared is true if other processes write to it too.
	Shared    bool
	Retention time.Duration
	// Capacity, unless 0, takes the place of MaxJournaled.
	Capacity int
	// Random must differ from process to process.
	Random uint64
}

// journal is what the ledger knows of its journal.
type journal struct {
	shared        bool
	index         index
	latestCluster string
	// next is the position after the last entry that was read, and readAt when the latest round began that read to the end.
	next   int64
	readAt time.Time
	// reading is true from Rewind until a round has ended: the index is not complete.
	reading bool
	failure error
	// troubledAt is when somebody first met the present trouble, or zero.
	troubledAt time.Time

	// queue holds the producers to load or write. The next round is due at once if urgent, and reads to the end if catchUp.
	queue           []*producer
	urgent, catchUp bool
	wake            chan struct{}
	// waitedSince is when somebody began to wait for the end of a round, or zero. RoundEnded is closed then.
	waitedSince time.Time
	roundEnded  chan struct{}
}

// UseJournal gives a new ledger a journal, which something must then serve with NextRound. The channel says when a
// round is due.
func (l *Ledger) UseJournal(options JournalOptions) (due <-chan struct{}) {
	l.lastID.Store(options.Random)
	l.journal = &journal{shared: options.Shared, reading: true, wake: make(chan struct{}, 1)}
	l.journal.index = index{seed: maphash.MakeSeed(), capacity: cmp.Or(options.Capacity, MaxJournaled), retention: options.Retention}
	l.journal.index.reset()
	return l.journal.wake
}

// Wait says that a batch cannot go on yet. Its question is to be asked again when RoundEnded is closed, and at Until.
type Wait struct {
	RoundEnded <-chan struct{}
	Until      time.Time
}

// trouble returns why the journal cannot be waited for, if so.
func (j *journal) trouble(now time.Time) error {
	err := j.failure
	if err == nil && !j.waitedSince.IsZero() && now.Sub(j.waitedSince) >= JournalTimeout {
		err = ErrJournalSlow
	}
	if err != nil && j.troubledAt.IsZero() {
		j.troubledAt = now
	}
	return err
}

func (j *journal) hurry() {
	j.urgent = true
	select {
	case j.wake <- struct{}{}:
	default:
	}
}

// await waits for the end of a round. It asks for one, unless that which is underWay will do.
func (j *journal) await(underWay bool, now time.Time) (*Wait, error) {
	if err := j.trouble(now); err != nil {
		return nil, err
	}
	if !underWay {
		j.hurry()
	}
	if j.waitedSince.IsZero() {
		j.waitedSince, j.roundEnded = now, make(chan struct{})
	}
	return &Wait{j.roundEnded, j.waitedSince.Add(JournalTimeout)}, nil
}

func (j *journal) enqueue(p *producer) {
	if !p.queued {
		p.queued, j.queue = true, append(j.queue, p)
	}
}

// isLoaded reports whether a producer holds what the journal has of it. It needs mu.
func (l *Ledger) isLoaded(p *producer) bool {
	p.loaded = p.loaded || !l.journal.reading && !l.isIndexed(p)
	return p.loaded
}

func (l *Ledger) isIndexed(p *producer) bool {
	_, found := l.journal.index.find(l.journal.index.hash(l.cluster, p.key))
	return found
}

// isLoadable reports whether the journal has an entry that a producer lacks, and can be asked for it. It needs mu.
func (l *Ledger) isLoadable(p *producer) bool {
	j := l.journal
	return j != nil && l.hasPieces.Load() && !j.reading && j.failure == nil && !l.isLoaded(p)
}

// changed has a producer written to the journal. It needs mu.
func (l *Ledger) changed(p *producer, urgent bool) {
	if j := l.journal; j != nil {
		p.dirty = true
		if j.enqueue(p); urgent {
			j.hurry()
		}
	}
}

// setPlan needs mu.
func (l *Ledger) setPlan(p *producer, plan *Plan, urgent bool) {
	l.hasPieces.Store(true)
	plan.begun, plan.journaled = true, l.journal == nil
	p.setPlan(plan)
	p.weigh()
	l.changed(p, urgent)
}

// Load makes sure that the ledger holds what the journal has of a batch's producer. That covers what other replicas
// had written when the connection's first batch was read, when a split producer came to the connection, and at since.
func (s *Session) Load(b *PartitionBatch, since, now time.Time) (*Wait, error) {
	s.lock()
	defer s.unlock()
	return s.load(b, since, now)
}

func (s *Session) load(b *PartitionBatch, since, now time.Time) (*Wait, error) {
	j := s.ledger.journal
	if s.openedAt.IsZero() {
		s.openedAt = b.ReadAt
	}
	if j == nil {
		s.caughtUp = true
		return nil, nil
	}
	s.caughtUp = s.caughtUp || !j.reading && (!j.shared || !j.readAt.Before(s.openedAt))
	p := s.open(b)
	moved := p.inJournal && p.loadedBy != s.id && j.readAt.Before(b.ReadAt) // as after a leader change, perhaps from another replica
	stale := !s.caughtUp || j.shared && (moved || j.readAt.Before(since))
	if s.ledger.isLoaded(p) && !stale {
		p.loadedBy = s.id
		return nil, nil
	}
	wait, err := j.await(false, now)
	if j.catchUp = j.catchUp || stale; err == nil && !p.loaded {
		j.enqueue(p)
	}
	if err != nil && now.Sub(j.troubledAt) >= longOutage && !s.ledger.isIndexed(p) {
		return nil, nil
	}
	return wait, err
}

// WriteAhead gives the ledger a plan, and makes sure that the journal has it. The ledger then also holds every entry
// that another replica wrote before.
func (s *Session) WriteAhead(b *PartitionBatch, plan *Plan, now time.Time) (wait *Wait, err error) {
	l, j := s.ledger, s.ledger.journal
	s.lock()
	defer s.unlock()
	if plan.journaled || plan.settled && !plan.begun {
		return nil, nil
	}
	if j != nil {
		if !j.index.hasRoomFor(j.index.hash(l.cluster, b.key())) {
			return nil, ErrJournalFull
		}
		w := l.find(b).writing
		if wait, err = j.await(w != nil && slices.Contains(w.plans, plan), now); err != nil {
			return nil, err
		}
	}
	if p := s.open(b); !slices.Contains(p.plans, plan) {
		l.setPlan(p, plan, true)
	}
	return wait, nil
}

// Announce gives the ledger a plan that nothing waits for yet, so that the producer's next entry carries it.
func (s *Session) Announce(b *PartitionBatch, plan *Plan) {
	l, j := s.ledger, s.ledger.journal
	s.lock()
	defer s.unlock()
	if !plan.begun && j != nil && j.failure == nil && l.find(b).inJournal {
		l.setPlan(s.open(b), plan, false)
	}
}

// JournalState is how the journal fares.
type JournalState struct {
	// Producers counts the pairs of producer and partition that it holds. If it is Full, it takes no more.
	Producers int
	Full      bool
	// Trouble, unless nil, is why nothing can be written.
	Trouble error
}

// Err returns why the journal turns pieces away, if it does.
func (s JournalState) Err() error {
	if s.Trouble == nil && s.Full {
		return ErrJournalFull
	}
	return s.Trouble
}

// JournalState needs a journal.
func (l *Ledger) JournalState(now time.Time) JournalState {
	l.mu.Lock()
	defer l.mu.Unlock()
	x := &l.journal.index
	return JournalState{len(x.authorized) + len(x.unauthorized), len(x.authorized) >= x.capacity, l.journal.trouble(now)}
}
