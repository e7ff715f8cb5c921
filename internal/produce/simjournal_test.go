package produce_test

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/ledger"
)

// state is where the journal is.
type state int

const (
	noJournal state = iota
	folder
	topic
)

// simJournal is the log that outlives the replicas.
type simJournal struct {
	entries [][]byte
	// troubled is true once a replica has had to go without it.
	troubled bool
	torn     []int // their places in entries
	// stragglers are the entries of rounds that have failed, or whose replica is dead. A broker may yet append them.
	stragglers [][]byte
}

// simStore stands for package journal around one ledger, and decides nothing.
type simStore struct {
	*simProxy
	ledger *ledger.Ledger
	due    <-chan struct{}
	// Of the round under way, loaded loads and appended entries are done. It ends when read has reached end.
	round                       *ledger.Round
	loaded, appended, end, read int
	// needsAll is true at the start and after a failure.
	needsAll     bool
	stalledUntil time.Time
	tickedAt     time.Time
}

func newSimStore(p *simProxy) *simStore {
	s := &simStore{simProxy: p, ledger: p.shared.Ledger, needsAll: true, tickedAt: p.clock}
	s.due = s.ledger.UseJournal(ledger.JournalOptions{Shared: p.state == topic, Retention: 24 * time.Hour, Random: p.Uint64()})
	return s
}

// steps appends what can happen next.
func (s *simStore) steps(enabled []func()) []func() {
	if len(s.journal.stragglers) > 0 && s.IntN(20) == 0 {
		enabled = append(enabled, func() {
			s.journal.entries, s.journal.stragglers = append(s.journal.entries, s.journal.stragglers[0]), s.journal.stragglers[1:]
		})
	}
	if s.clock.Before(s.stalledUntil) {
		return enabled
	}
	if s.read < len(s.journal.entries) && s.round != nil {
		enabled = append(enabled, s.readEntry)
	}
	switch r := s.round; {
	case r == nil && (s.needsAll || len(s.due) > 0 || s.clock.Sub(s.tickedAt) > time.Second):
		enabled = append(enabled, s.beginRound)
	case r == nil:
	case s.loaded < len(r.Loads):
		enabled = append(enabled, s.load)
	case s.appended < len(r.Entries):
		enabled = append(enabled, s.appendEntry)
	case s.read >= s.end:
		enabled = append(enabled, func() { s.endRound(nil) })
	}
	return enabled
}

func (s *simStore) beginRound() {
	all := s.needsAll || s.clock.Sub(s.tickedAt) > time.Second
	if len(s.due) > 0 {
		<-s.due
	}
	if s.round, s.loaded, s.appended, s.end, s.needsAll = s.ledger.NextRound(all, s.clock), 0, 0, 0, false; all {
		s.tickedAt = s.clock
	}
	if s.round != nil && s.round.CatchUp {
		s.end = len(s.journal.entries)
	}
}

func (s *simStore) load() {
	s.ledger.Loaded(s.round, s.loaded, s.journal.entries[s.round.Loads[s.loaded]])
	s.loaded++
}

func (s *simStore) appendEntry() {
	s.note(func() string { return fmt.Sprint("    journal: ", s.name, " appends entry ", len(s.journal.entries)) })
	s.journal.entries = append(s.journal.entries, s.round.Entries[s.appended])
	s.appended, s.end = s.appended+1, len(s.journal.entries)
}

func (s *simStore) readEntry() {
	s.note(func() string { return fmt.Sprint("    journal: ", s.name, " reads entry ", s.read) })
	err := s.ledger.Read(int64(s.read), s.journal.entries[s.read], s.clock)
	s.require((err != nil) == slices.Contains(s.journal.torn, s.read), "a torn entry is read, or a sound one is not")
	s.read++
}

func (s *simStore) endRound(err error) {
	s.ledger.EndRound(s.round, err)
	s.round = nil
}

// abandon leaves what the round has yet to append to its fate.
func (s *simStore) abandon() {
	if s.round != nil && s.state == topic && s.IntN(2) == 0 {
		s.journal.stragglers = append(s.journal.stragglers, s.round.Entries[s.appended:]...)
	}
}

func (w *world) injectInJournal(f fault) {
	replica := w.IntN(len(w.replicas))
	s, until := w.replicas[replica].store, w.clock.Add(time.Duration(1+w.IntN(8000))*time.Millisecond)
	switch w.journal.troubled = w.journal.troubled || f == journalSlow || f == journalFails; f {
	case journalSlow:
		s.stalledUntil = until
	case journalFails:
		s.abandon()
		s.endRound(errors.New("no space is left"))
		s.stalledUntil, s.needsAll = until, true
	case ledgerForgets:
		s.ledger.Expire(w.clock.Add(2 * ledger.Retention))
	case journalTorn:
		if s.round != nil && s.appended < len(s.round.Entries) {
			whole := s.round.Entries[s.appended]
			w.journal.torn = append(w.journal.torn, len(w.journal.entries))
			w.journal.entries = append(w.journal.entries, whole[:w.IntN(len(whole))])
		}
		w.kill(replica)
	default:
		w.journal = simJournal{}
		for replica := range w.replicas {
			w.kill(replica)
		}
	}
}
