// Package ledger remembers what each idempotent producer has lately sent to each partition, over any connection.
//
// A broker recognises a retry only within its deduplication window, a producer's last five batches, and only by the
// exact range of sequence numbers. Pieces fill that window, with ranges that the client knows nothing of. The ledger
// makes up for both. It never responds in the broker's place: it explains an out-of-order error, or shows that a
// success was a duplicate of other records.
//
// What it knows of a producer that has been split also goes into a journal, so that it outlives the process and is
// shared between replicas. The ledger decides what is written and read; it does no I/O and reads no clock.
package ledger

import (
	"container/list"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Retention is how long an idle producer stays in memory. Clients give a batch up well before.
	Retention = time.Hour

	// bytesPerProducer is about what a producer takes with five batches in flight. One with many plans takes more, and
	// spareBytes is for those.
	bytesPerProducer = 900
	spareBytes       = 1 << 20
	// maxEvicted is how many evicted producers are held for the journal's sake.
	maxEvicted = 2000
)

// Ledger is safe for concurrent use.
type Ledger struct {
	// hasPieces is true once any piece was planned or read from the journal. Until then no unsplit batch needs a look.
	hasPieces atomic.Bool
	// lastID numbers sessions, deliveries and journal entries. With a journal it starts at a random value.
	lastID atomic.Uint64

	mu        sync.Mutex // guards the rest, the producers and the journal
	cluster   string
	producers map[producerKey]*producer
	// Each producer is in one pool. Those that only unauthorized connections have used are kept apart, so that they
	// cannot evict the others. With a journal, the latest to be evicted stay a while longer. They may know what it
	// lacks: a result that is not yet written, or unsplit batches that the next piece pushes out of the broker's window.
	authorized, unauthorized, evicted pool
	evictions                         int
	journal                           *journal // nil without one
}

type producerKey struct {
	partition Partition
	id        int64
}

// pool holds producers, most recently used first.
type pool struct {
	list.List
	capacity, bytes int
}

func (p *pool) isOver() bool {
	return p.Len() > p.capacity || p.bytes > p.capacity*bytesPerProducer+spareBytes
}

func (p *pool) oldest() *producer {
	oldest, _ := p.Back().Value.(*producer)
	return oldest
}

// New returns a ledger for the given number of pairs of producer and partition.
func New(capacity int) *Ledger {
	l := &Ledger{producers: map[producerKey]*producer{}}
	l.authorized.capacity, l.unauthorized.capacity, l.evicted.capacity = capacity, capacity/10+1, maxEvicted
	return l
}

// Len returns the number of pairs of producer and partition in memory.
func (l *Ledger) Len() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.authorized.Len() + l.unauthorized.Len()
}

// Evictions returns how many pairs of producer and partition have had to make room for others.
func (l *Ledger) Evictions() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.evictions
}

// Expire forgets the producers that have been idle for Retention, and the journal's entries that are past theirs.
func (l *Ledger) Expire(now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, pool := range []*pool{&l.authorized, &l.unauthorized, &l.evicted} {
		for left := pool.Len(); left > 0 && now.Sub(pool.oldest().usedAt) > Retention; left-- {
			l.forget(pool.oldest())
		}
	}
	if l.journal != nil {
		l.journal.index.expire(now)
	}
}

// open returns a batch's producer for writing, and adds it if need be. It needs mu.
func (l *Ledger) open(b *PartitionBatch, authorized bool) *producer {
	p, pool := l.lookUp(b), &l.unauthorized
	if authorized {
		pool = &l.authorized
	}
	switch {
	case p == nil:
		p = &producer{key: b.key()}
		l.producers[p.key] = p
	case !authorized && p.pool == &l.authorized:
		return p
	}
	if p.pool == pool && p.usedAt.After(b.ReadAt) { // a later batch has been sent
		p.weigh()
	} else {
		p.usedAt = b.ReadAt
		l.move(p, pool)
	}
	for pool.isOver() && pool.Len() > 1 {
		l.evict(pool.oldest())
	}
	return p
}

// find returns a batch's producer for reading: an empty one if there is none. It needs mu.
func (l *Ledger) find(b *PartitionBatch) *producer {
	if p := l.lookUp(b); p != nil {
		return p
	}
	return new(producer)
}

func (l *Ledger) lookUp(b *PartitionBatch) *producer {
	if p := b.producer; p == nil || p.pool != &l.authorized || p.key != b.key() {
		b.producer = l.producers[b.key()]
	}
	return b.producer
}

func (l *Ledger) evict(p *producer) {
	if p.pool == &l.authorized {
		l.evictions++
	}
	if l.journal == nil {
		l.move(p, nil)
		return
	}
	l.move(p, &l.evicted)
	for left := l.evicted.Len(); left > 0 && l.evicted.isOver(); left-- {
		l.forget(l.evicted.oldest())
	}
}

// forget drops a producer, unless the journal has yet to get its results: a later entry would withdraw its plans without them.
func (l *Ledger) forget(p *producer) {
	if p.dirty || p.writing != nil {
		l.move(p, p.pool)
		l.journal.hurry()
	} else {
		l.move(p, nil)
	}
}

// move puts a producer at the front of a pool, or with nil forgets it.
func (l *Ledger) move(p *producer, to *pool) {
	if p.pool != nil && p.pool != to {
		p.pool.bytes -= p.bytes
		p.pool.Remove(p.place)
		p.bytes = 0
	}
	switch to {
	case nil:
		delete(l.producers, p.key)
	case p.pool:
		to.MoveToFront(p.place)
	default:
		p.place = to.PushFront(p)
	}
	p.pool = to
	p.weigh()
}
