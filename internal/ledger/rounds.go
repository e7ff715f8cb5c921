package ledger

import (
	"maps"
	"slices"
	"time"
)

// This file holds the side of the ledger that a journal's store drives.
//
// Each entry holds all that the journal has to know of one producer on one partition, so only the latest counts. It also
// says how far its writer had read. If another entry of that producer lies between there and the entry itself, the writer
// did not know of that one, and every reader ignores the later entry; its writer merges the two and writes again. So the
// order of the log settles every race between replicas.

// These bound a round. Each load may take a round trip.
const maxEntries, maxLoads = 256, 32

// Round is work for the store, which does one at a time. It gives the entry at each of Loads to Loaded, appends
// Entries, gives Read all entries up to the last of those, and calls EndRound.
type Round struct {
	Loads   []int64
	Entries [][]byte
	// CatchUp asks for Read to get all entries that are in the journal by now, even if there are none to append.
	CatchUp bool

	beganAt          time.Time
	loading, writing []*producer
}

// writing is an entry that is being written, and the plans and results in it.
type writing struct {
	id        uint64
	plans     []*Plan
	unwritten unwritten
}

// NextRound returns the work that is due, or nil. With all, that includes what nobody waits for, and a catch-up.
func (l *Ledger) NextRound(all bool, now time.Time) *Round {
	l.mu.Lock()
	defer l.mu.Unlock()
	j := l.journal
	if !j.urgent && !all {
		return nil
	}
	r := &Round{CatchUp: j.catchUp || all, beganAt: now}
	queue := j.queue
	j.queue, j.urgent, j.catchUp = nil, false, false
	for _, p := range queue {
		switch p.queued = false; {
		case p.pool == nil:
		case len(r.Entries) == maxEntries, len(r.Loads) == maxLoads, j.reading:
			j.enqueue(p)
			j.hurry()
		case !l.isLoaded(p):
			at, _ := j.index.find(j.index.hash(l.cluster, p.key))
			r.Loads, r.loading = append(r.Loads, at.position), append(r.loading, p)
		case p.dirty:
			p.dirty, p.writing, p.unwritten = false, &writing{l.lastID.Add(1), slices.Clone(p.plans), p.unwritten}, unwritten{}
			r.Entries, r.writing = append(r.Entries, l.entryOf(p, now.UnixMilli()).encode()), append(r.writing, p)
		}
	}
	return r
}

func (l *Ledger) entryOf(p *producer, writtenAt int64) *entry {
	e := &entry{id: p.writing.id, writtenAt: writtenAt, readTo: l.journal.next, cluster: l.cluster, key: p.key, stored: p.stored}
	for _, plan := range p.plans {
		if slices.ContainsFunc(plan.Pieces, func(piece Attempt) bool { return p.isInDoubt(plan, piece) }) {
			e.plans = append(e.plans, plan)
		}
	}
	return e
}

// Read takes the journal's next entry. Positions grow from entry to entry. An error means that it is unreadable.
func (l *Ledger) Read(position int64, data []byte, now time.Time) error {
	e, err := parseEntry(data)
	l.mu.Lock()
	defer l.mu.Unlock()
	j := l.journal
	if j.next = position + 1; err != nil {
		return err
	}
	hash, at := j.index.hash(e.cluster, e.key), indexed{position, e.writtenAt}
	if latest, found := j.index.find(hash); found && j.shared && latest.position >= e.readTo || j.index.isExpired(at, now) {
		return nil
	}
	l.hasPieces.Store(true)
	j.latestCluster = e.cluster
	j.index.add(hash, at, e.isAuthorized())
	// While it is read from the start, an entry may be older than what a producer holds.
	if p := l.producers[e.key]; p != nil && e.cluster == l.cluster && (!j.reading || j.shared && p.loaded) {
		p.merge(e)
	}
	return nil
}

// JournaledCluster returns the id of the cluster of the latest entry that was read from the journal, or "".
func (l *Ledger) JournaledCluster() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.journal == nil {
		return ""
	}
	return l.journal.latestCluster
}

// Loaded takes the entry at the round's ith load, or nil if the journal no longer has it.
func (l *Ledger) Loaded(r *Round, i int, data []byte) {
	e, err := parseEntry(data)
	l.mu.Lock()
	defer l.mu.Unlock()
	p := r.loading[i]
	if !p.loaded && err == nil && e.key == p.key { // otherwise Read has had a later one
		p.merge(e)
	}
	p.loaded = true
}

// merge takes the producer's latest entry. That has the last word on each plan that it can know of.
func (p *producer) merge(e *entry) {
	if p.loaded, p.inJournal = true, true; p.writing != nil && p.writing.id == e.id {
		for _, plan := range p.writing.plans {
			plan.journaled = true
		}
		p.writing = nil
	} else {
		unwritten := slices.DeleteFunc(p.plans, func(plan *Plan) bool { return plan.journaled })
		for _, s := range e.stored {
			if !s.Derived && p.isTruncated(s.Range, s.Offset) {
				p.stored = p.stored[:0]
			}
			p.store(&s)
		}
		p.plans = e.plans
		for _, plan := range unwritten {
			p.setPlan(plan)
		}
	}
	p.dropPlans()
	p.weigh()
}

// EndRound says that a round is done. With an error it has failed, and so does all that needs the journal until a
// round succeeds; the round may then be nil.
func (l *Ledger) EndRound(r *Round, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	j := l.journal
	if j.failure = err; err == nil {
		j.troubledAt = time.Time{}
	}
	if err == nil && (r.CatchUp || len(r.Entries) > 0) {
		j.readAt, j.reading = r.beganAt, false
	}
	for i := 0; r != nil && i < len(r.writing); i++ {
		if p := r.writing[i]; p.writing != nil { // it was not written, or another replica's entry came first
			p.unwritten, p.writing = p.oldestUnwritten(), nil
			l.changed(p, true)
		}
	}
	for i := 0; r != nil && i < len(r.loading); i++ {
		if p := r.loading[i]; p.dirty {
			l.changed(p, true)
		}
	}
	if !j.waitedSince.IsZero() {
		j.waitedSince = time.Time{}
		close(j.roundEnded)
	}
}

// Rewind says that Read starts from the journal's first entry, which has a position: at first, and when the journal has been
// rewritten or lost. The round that follows must be one with all.
func (l *Ledger) Rewind(first int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.journal.index.reset()
	l.journal.next, l.journal.reading = first, true
}

// LivePositions returns, in order, the positions of the entries that still count.
func (l *Ledger) LivePositions() []int64 {
	l.mu.Lock()
	x := &l.journal.index
	positions := make([]int64, 0, len(x.authorized)+len(x.unauthorized))
	for _, part := range []map[uint64]indexed{x.authorized, x.unauthorized} {
		for at := range maps.Values(part) {
			positions = append(positions, at.position)
		}
	}
	l.mu.Unlock()
	slices.Sort(positions)
	return positions
}
