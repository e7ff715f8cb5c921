package usage

import (
	"crypto/rand"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
)

const (
	// Retention is how long a need, and the time watched, is kept.
	Retention = 30 * 24 * time.Hour
	// longestPause is the longest time between two calls of watch that counts as watched. A longer one means that the process
	// was suspended, or that the clock was set.
	longestPause = time.Minute
)

// Record keeps which clients have needed the proxy, and when it was watching. It is safe for concurrent use.
type Record struct {
	bridge, offloads bool
	security         []string
	// lastBatch is in Unix seconds. A batch that fits touches nothing else.
	lastBatch atomic.Int64

	mu      sync.Mutex // guards the rest
	needs   needs
	watched periods
	// watchedAt is the end of this process's time in watched.
	watchedAt time.Time
	paused    bool
	// offloadAt is the latest time at which a proxy with this record had --offload, or zero. It never expires.
	offloadAt time.Time
	store     storeState
}

// New returns a Record that starts watching now. It is in memory only until UseStore, and Run keeps it watching.
func New(cfg *config.Config, now time.Time) *Record {
	r := &Record{bridge: cfg.Bridge, offloads: cfg.Offloads(), security: securityCaveats(&cfg.Security), needs: needs{}, watchedAt: stamp(now)}
	r.store.id, r.store.writtenAt = rand.Text(), stamp(now)
	if r.offloads { // that is news, as the first stub may be followed by a kill
		r.offloadAt, r.store.hasNews = stamp(now), true
	}
	return r
}

// Batches notes batches that were observed at the same time, and keeps nothing that they point to.
func (r *Record) Batches(batches []observe.Batch) {
	var stored *observe.Batch
	for i := range batches {
		b := &batches[i]
		whole := b.Failure().Records == 0
		if !whole && b.StoredRecords == 0 {
			continue
		}
		if stored = b; b.Outcome != observe.Fit {
			r.note(b, whole)
		}
	}
	if stored != nil {
		r.sawBatch(stored.Time.Unix())
	}
}

func (r *Record) sawBatch(second int64) {
	for last := r.lastBatch.Load(); second > last && !r.lastBatch.CompareAndSwap(last, second); {
		last = r.lastBatch.Load()
	}
}

// note takes a batch that is stored, whole or in part.
func (r *Record) note(b *observe.Batch, whole bool) {
	switch {
	case b.Offload.Records > 0: // whichever limit it was over, only the proxy resolves its stubs
		r.need(b, observe.Offloaded, false)
	case b.Outcome == observe.Split, b.Outcome == observe.Compressed, b.Outcome == observe.Regrouped:
		r.need(b, b.Outcome, b.OverSoftLimitOnly())
	case !whole: // its first pieces are stored
		r.need(b, observe.Split, b.OverSoftLimitOnly())
	}
	if b.InLongRequest && b.OverSoftLimitOnly() {
		r.need(b, observe.Regrouped, false)
	}
	// An oversized batch has another outcome, and only its format shows that it was converted.
	if b.Outcome == observe.Bridged || r.bridge && b.Magic < 2 {
		r.need(b, observe.Bridged, false)
	}
}

func (r *Record) need(b *observe.Batch, reason observe.Outcome, softLimit bool) {
	r.count(key{observe.Text(b.ClientID), observe.Text(b.Host), observe.Text(b.User), observe.Text(b.Topic), string(reason), softLimit}, b.Time)
}

func (r *Record) count(k key, at time.Time) {
	at = stamp(at)
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.needs.entry(k, at)
	if e.Batches == 0 || at.Sub(e.LastAt) > newsAfter {
		r.store.hasNews = true
	}
	e.Batches, e.unshared, e.unwritten, e.LastAt = e.Batches+1, e.unshared+1, true, later(e.LastAt, at)
}

// watch counts the time up to now as watched, and drops what has expired. It needs mu.
func (r *Record) watch(now time.Time) {
	from := r.watchedAt
	switch pause := now.Sub(from); {
	case pause.Abs() > longestPause:
		from = now
	case pause < 0: // callers take the time before the lock
		return
	}
	if r.offloads {
		r.offloadAt = later(r.offloadAt, now)
	}
	if r.watchedAt = now; !r.paused {
		r.watched = r.watched.with(Period{from, now})
	}
	r.watched = r.watched.within(now.Add(-Retention), now.Add(Retention))
	r.needs.expire(now.Add(-Retention))
}

// Pause stops the time watched while no client can produce, or with false lets it go on.
func (r *Record) Pause(paused bool, now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.watch(stamp(now))
	r.paused = paused
}

// Summary gives the answer for the window from since to now. If since is zero, the window is the whole Retention.
func (r *Record) Summary(now, since time.Time) Summary {
	s := Summary{Now: stamp(now), WatchingSince: stamp(now)}
	if !since.IsZero() {
		s.Since = stamp(since)
	}
	if last := r.lastBatch.Load(); last != 0 {
		s.LastBatchAt = time.Unix(last, 0).UTC()
	}
	r.mu.Lock()
	r.watch(s.Now)
	if len(r.watched) > 0 {
		s.WatchingSince = earlier(r.watched[0].From, s.Now)
	}
	s.Watched, s.RecordID, s.Caveats = r.watched.within(s.Since, s.Now), r.store.id, slices.Concat(r.store.caveats(), r.security, offloadCaveats(r.offloadAt))
	s.OffloadAt = r.offloadAt
	all := make([]Need, 0, len(r.needs))
	for _, e := range r.needs {
		all = append(all, e.Need)
	}
	r.mu.Unlock()
	s.conclude(all, periods(s.Watched).total())
	return s
}
