package usage

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/rs/zerolog"
)

const (
	tickInterval = 5 * time.Second
	// Writes come at random times around writeInterval, so that replicas seldom write at once.
	writeInterval, writeJitter = time.Minute, 10 * time.Second
	// A need that is new, or returns after newsAfter, is written at the next tick: a kill must not lose a nightly job.
	newsAfter = 10 * time.Minute
	// lastWriteTimeout is for the write when the proxy stops.
	writeTimeout, lastWriteTimeout = 10 * time.Second, 2 * time.Second
)

// ErrNotRead is what a Store returns until what it holds has been given to Load.
var ErrNotRead = errors.New("it has not been read yet")

// Store is where a Record outlives the process.
type Store struct {
	// SharedName is set for a log that replicas append to, which gets only what has changed. Any other store gets the whole
	// record as one part.
	SharedName string
	// RewriteEvery is how often a log gets the whole record, since it deletes what is old.
	RewriteEvery time.Duration
	// Ready fails while nothing may be written.
	Ready func() error
	// Write returns when the parts are durable, in their order.
	Write func(ctx context.Context, parts [][]byte) error
}

// storeState is what a Record knows of its Store.
type storeState struct {
	*Store // nil without one
	id     string
	// writtenAt is the time of this process's last write. Those of anyWriteAt and completeAt may be another replica's.
	writtenAt, anyWriteAt, completeAt time.Time
	// lastBatch is the latest that the store has, in Unix seconds.
	lastBatch int64
	hasNews   bool

	failure    error
	unreadable bool
}

func (s *storeState) caveats() (caveats []string) {
	if s.Store == nil {
		return []string{"The record is in memory only, so it knows nothing from before this start; set --state to keep it."}
	}
	if s.unreadable {
		caveats = append(caveats, "Some of the stored record was unreadable, so clients may be missing.")
	}
	if errors.Is(s.Ready(), ErrNotRead) {
		caveats = append(caveats, "The record in --state has not been read, so what earlier runs and other replicas saw is missing.")
	} else if s.failure != nil {
		caveats = append(caveats, "The record cannot be written to --state, so a restart would lose its latest part; the log says why.")
	}
	return caveats
}

// UseStore must be called before Run. The store's reader gives what it holds to Load.
func (r *Record) UseStore(store Store) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.store.Store = &store; store.SharedName != "" {
		r.store.id = store.SharedName
	}
}

// Load merges a stored record, or a part of one. Parts may come in any order, and more than once. After an error, nothing of
// the part has been used.
func (r *Record) Load(data []byte, now time.Time) error {
	p, err := decode(data)
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil {
		r.store.unreadable = true
		return err
	}
	for i := range p.needs {
		if now.Sub(p.needs[i].LastAt) <= Retention {
			r.needs.take(&p.needs[i])
		}
	}
	p.lastBatch = min(p.lastBatch, now.Unix())
	r.sawBatch(p.lastBatch)
	r.watched, r.store.lastBatch = r.watched.with(p.watched...), max(r.store.lastBatch, p.lastBatch)
	// A release without offload leaves offloadAt out, so its complete part does not replace ours in a log.
	complete := p.complete && (r.offloadAt.IsZero() || !p.offloadAt.IsZero())
	r.offloadAt = later(r.offloadAt, earlier(p.offloadAt, stamp(now)))
	if p.writtenAt.Sub(now) < writeInterval { // a clock that runs ahead must not put off the next write
		if r.store.anyWriteAt = later(r.store.anyWriteAt, p.writtenAt); complete {
			r.store.completeAt = later(r.store.completeAt, p.writtenAt)
		}
	}
	return nil
}

// Rewrite makes the next write a whole one, for a store that has lost what it held.
func (r *Record) Rewrite() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.store.completeAt, r.store.hasNews = time.Time{}, true
}

// Run counts the time as watched and writes the record, until ctx ends and then once more. A failure is logged, and has no
// other effect.
func (r *Record) Run(ctx context.Context, log zerolog.Logger) {
	ticker := time.NewTicker(tickInterval)
	defer ticker.Stop()
	next := func() time.Time { return time.Now().Add(writeInterval - writeJitter + rand.N(2*writeJitter)) }
	// News gets at most one early write between two regular ones.
	for due, mayHurry, warned := next(), true, false; ; {
		if !warned { // a topic is read only after the start
			warned = r.warnOfStubs(log)
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			r.write(context.WithoutCancel(ctx), true, log)
			return
		}
		switch hasNews := r.tick(); {
		case !time.Now().Before(due):
			due, mayHurry = next(), true
			r.write(ctx, false, log)
		case hasNews && mayHurry:
			mayHurry = false
			r.write(ctx, false, log)
		}
	}
}

func (r *Record) tick() (hasNews bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.watch(stamp(time.Now()))
	return r.store.hasNews
}

func (r *Record) write(ctx context.Context, last bool, log zerolog.Logger) {
	store := r.store.Store // it does not change during Run
	if store == nil {
		return
	}
	timeout, maxBytes := writeTimeout, 0
	if last {
		timeout = lastWriteTimeout
	}
	if store.SharedName != "" {
		maxBytes = MaxPartBytes
	}
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var p *part
	err := store.Ready()
	if err == nil {
		if p = r.nextPart(stamp(time.Now()), last); p == nil {
			return
		}
		err = store.Write(limited, p.encode(maxBytes))
	}
	interrupted := ctx.Err() != nil // the last write follows
	switch failed := r.wrote(p, err, interrupted); {
	case err == nil && failed:
		log.Info().Msg("the usage record is being written again")
	case err != nil && !failed && !interrupted && !errors.Is(err, ErrNotRead): // the journal reports that one
		log.Warn().Err(err).Msg("the usage record could not be written, so a restart would forget which clients have needed the proxy since the last write; traffic is not affected")
	}
}

// nextPart returns what to write, or nil if that would add nothing to what another replica has just written.
func (r *Record) nextPart(now time.Time, last bool) *part {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.watch(now)
	s := &r.store
	p := &part{writtenAt: now, lastBatch: r.lastBatch.Load(), offloadAt: r.offloadAt, complete: s.SharedName == "" || now.Sub(s.completeAt).Abs() >= s.RewriteEvery}
	// A log deletes its oldest parts first, so a part claims only the time whose needs it lists.
	if p.watched = r.watched.within(s.writtenAt, now); p.complete {
		p.watched = r.watched.within(time.Time{}, now)
	}
	for _, e := range r.needs {
		if e.unwritten || p.complete {
			p.needs = append(p.needs, e.Need)
		}
		e.unshared, e.unwritten = 0, false
	}
	hadNews := s.hasNews
	s.hasNews = false
	anotherJustWrote := s.anyWriteAt.After(s.writtenAt) && now.Sub(s.anyWriteAt) < writeInterval-writeJitter
	addsNothing := !p.complete && !hadNews && len(p.needs) == 0 && p.lastBatch-s.lastBatch <= int64(writeInterval.Seconds())
	if anotherJustWrote && addsNothing && !last && s.failure == nil {
		s.writtenAt = s.anyWriteAt
		return nil
	}
	return p
}

// wrote takes the result of a write, and reports whether the one before had failed.
func (r *Record) wrote(p *part, err error, interrupted bool) (failed bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := &r.store
	if failed = s.failure != nil; !interrupted && !errors.Is(err, ErrNotRead) {
		s.failure = err
	}
	switch {
	case p == nil:
	case err == nil:
		if s.writtenAt = p.writtenAt; p.complete {
			s.completeAt = p.writtenAt
		}
	default:
		for _, e := range r.needs { // some that were in the part may have been folded into Other since
			e.unwritten = true
		}
	}
	return failed
}
