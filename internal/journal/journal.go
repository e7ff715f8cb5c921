// Package journal stores the ledger's entries, in a folder or in a Kafka topic, and reads them back. The ledger decides
// what is written and what an entry means. The usage record is kept in the same place.
package journal

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/usage"
)

const (
	// tickInterval is how often what nobody waits for is written, and the store is checked.
	tickInterval = time.Second
	// roundTimeout ends a round that batches have long stopped waiting for. LastRoundTimeout is for the one at the end.
	roundTimeout, lastRoundTimeout = 2 * ledger.JournalTimeout, 2 * time.Second
	firstPause, longestPause       = 100 * time.Millisecond, 2 * time.Second
)

// RiskWithout says what it costs to have no journal.
const RiskWithout = "after a restart an idempotent producer's split batch can be stored twice, or, rarely, be acknowledged and not stored"

// store is an ordered log of entries. It gives each entry in turn to Journal.read, its own too. After an error it is
// closed and opened again.
type store interface {
	// open returns when the entries that the store holds have been read.
	open(ctx context.Context) error
	// load returns the entry at a position, or nil if that is gone.
	load(ctx context.Context, position int64) ([]byte, error)
	// append returns when the entries are durable and have been read.
	append(ctx context.Context, entries [][]byte) error
	// catchUp returns when all that others have appended by now has been read.
	catchUp(ctx context.Context) error
	// tidy is called at every tick.
	tidy() error
	// keepUsage gives Journal.usage its store.
	keepUsage()
	close()
	// release is called once, at the end.
	release()
}

// Journal serves one ledger.
type Journal struct {
	ledger    *ledger.Ledger
	due       <-chan struct{}
	store     store
	retention time.Duration
	log       zerolog.Logger
	metrics   *metrics
	usage     *usage.Record // nil without KeepUsage

	// started is true once the store has been read, or has failed to open.
	started atomic.Bool
	// unreadable counts the entries that were skipped and not yet reported, and firstUnreadable tells why the first was.
	unreadable      atomic.Int64
	firstUnreadable atomic.Pointer[error]
	// What the log last said: failing is Run's, and the others are Watch's.
	failing, full, hanging bool
}

func newJournal(l *ledger.Ledger, name string, shared bool, retention time.Duration, log zerolog.Logger) *Journal {
	j := &Journal{ledger: l, retention: retention, log: log.With().Str("state", name).Logger(), metrics: newMetrics()}
	j.due = l.UseJournal(ledger.JournalOptions{Shared: shared, Retention: retention, Random: rand.Uint64()})
	return j
}

// Ready fails until the journal has been read at the start. One that cannot be read does not make the proxy unready,
// since most traffic does not need it.
func (j *Journal) Ready() error {
	if !j.started.Load() {
		return errors.New("the journal is being read")
	}
	return nil
}

// Release frees a journal that will not Run.
func (j *Journal) Release() { j.store.release() }

// Run does the ledger's rounds until ctx ends, and then writes what is left.
func (j *Journal) Run(ctx context.Context) {
	defer j.store.release()
	if j.usage != nil {
		var recording sync.WaitGroup
		recording.Go(func() { j.usage.Run(ctx, j.log) })
		defer recording.Wait() // whoever gets the folder next must find the last write
	}
	for pause := firstPause; ctx.Err() == nil; pause = min(2*pause, longestPause) {
		err := j.serve(ctx)
		if j.ledger.EndRound(nil, err); ctx.Err() == nil && !j.failing {
			j.log.Error().Err(err).Msg("the journal has failed, so oversized batches of idempotent producers get REQUEST_TIMED_OUT; retrying")
			j.failing, pause = true, firstPause
		}
		j.started.Store(true)
		j.store.close()
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

// serve returns only with an error.
func (j *Journal) serve(ctx context.Context) error {
	err := j.store.open(ctx)
	if err == nil {
		err = j.flush(ctx) // after a failure, only a write shows that it has passed
	}
	if err != nil {
		return err
	}
	j.log.Info().Int("producers", j.ledger.JournalState(time.Now()).Producers).Msg("the journal is open")
	j.failing = false
	j.started.Store(true)
	ticker := time.NewTicker(tickInterval)
	defer ticker.Stop()
	for err == nil && ctx.Err() == nil {
		select {
		case <-j.due:
			err = j.round(ctx, false)
		case <-ticker.C:
			if err = j.store.tidy(); err == nil {
				err = j.round(ctx, true)
			}
		case <-ctx.Done():
		}
	}
	if ctx.Err() == nil {
		return err
	}
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastRoundTimeout)
	defer cancel()
	if err := j.flush(last); err != nil {
		j.log.Warn().Err(err).Msg("the journal did not get the last results; its plans will have to explain those retries")
	}
	return errors.New("the proxy is stopping")
}

// flush does all that is queued. That takes a round to end the reading, one to load and one to write; a busy proxy always has more.
func (j *Journal) flush(ctx context.Context) (err error) {
	for i := 0; i < 3 && err == nil; i++ {
		err = j.round(ctx, i == 0)
	}
	return err
}

func (j *Journal) round(ctx context.Context, all bool) (err error) {
	began := time.Now()
	r := j.ledger.NextRound(all, began)
	if r == nil {
		return nil
	}
	defer func() { j.ledger.EndRound(r, err) }()
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	for i, position := range r.Loads {
		entry, err := j.store.load(ctx, position)
		if err != nil {
			return err
		}
		j.ledger.Loaded(r, i, entry)
	}
	switch {
	case len(r.Entries) > 0:
		if err = j.store.append(ctx, r.Entries); err == nil {
			j.metrics.wrote(len(r.Entries), time.Since(began))
		}
	case r.CatchUp:
		err = j.store.catchUp(ctx)
	}
	return err
}

// read gives the ledger the store's next entry, and reports whether it is readable.
func (j *Journal) read(position int64, entry []byte) bool {
	err := j.ledger.Read(position, entry, time.Now())
	if err != nil {
		j.skipped(err)
	}
	return err == nil
}

func (j *Journal) skipped(cause error) {
	j.metrics.unreadable.Inc()
	j.firstUnreadable.CompareAndSwap(nil, &cause)
	j.unreadable.Add(1)
}

// Watch logs what has changed since it was last called, which Run cannot do while the store hangs. It returns why the journal
// turns pieces away, if it does.
func (j *Journal) Watch() error {
	if cause := j.firstUnreadable.Swap(nil); cause != nil {
		j.log.Error().Int64("entries", j.unreadable.Swap(0)).Err(*cause).
			Msg("parts of the journal are unreadable and were skipped; a retry that they would have explained may fail, or be stored twice")
	}
	state := j.ledger.JournalState(time.Now())
	hanging := errors.Is(state.Trouble, ledger.ErrJournalSlow)
	if hanging && !j.hanging {
		j.log.Error().Err(state.Trouble).Msg("the journal is slow, so oversized batches of idempotent producers get REQUEST_TIMED_OUT")
	}
	if state.Full && !j.full {
		j.log.Error().Int("producers", ledger.MaxJournaled).
			Msg("the journal is full, so oversized batches of further idempotent producers get REQUEST_TIMED_OUT; lower --state-retention")
	}
	j.full, j.hanging = state.Full, hanging
	return state.Err()
}
