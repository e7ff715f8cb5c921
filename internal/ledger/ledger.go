// Package ledger remembers what each idempotent producer has lately sent to each partition, over any connection.
//
// A broker recognises a retry only within its deduplication window, a producer's last five batches, and only by the
// exact range of sequence numbers. Pieces fill that window, with ranges that the client knows nothing of. The ledger
// makes up for both. It never responds in the broker's place: it explains an out-of-order error, or shows that a
// success was a duplicate of other records. It does no I/O and reads no clock.
package ledger

import (
	"container/list"
	"sync"
	"time"
)

// Retention is how long the ledger remembers an idle producer. Clients give a batch up well before.
const Retention = time.Hour

// Ledger is safe for concurrent use.
type Ledger struct {
	capacity int

	mu        sync.Mutex // guards the rest, and the producers
	producers map[producerKey]*producer
	// Each producer is in one list, most recently used first. Those that only unauthorized connections have used are
	// kept apart, so that they cannot evict the others.
	authorized, unauthorized list.List
}

type producerKey struct {
	partition Partition
	id        int64
}

// New returns a ledger for the given number of pairs of producer and partition.
func New(capacity int) *Ledger {
	return &Ledger{capacity: capacity, producers: map[producerKey]*producer{}}
}

// Len returns the number of pairs of producer and partition that are remembered.
func (l *Ledger) Len() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.producers)
}

// Expire forgets the producers that have been idle for Retention.
func (l *Ledger) Expire(now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, order := range []*list.List{&l.authorized, &l.unauthorized} {
		for order.Len() > 0 && now.Sub(oldest(order).usedAt) > Retention {
			l.drop(oldest(order))
		}
	}
}

// open returns a batch's producer for writing, and adds it if need be. It needs mu.
func (l *Ledger) open(b *PartitionBatch, authorized bool) *producer {
	order, capacity := &l.unauthorized, l.capacity/10+1
	if authorized {
		order, capacity = &l.authorized, l.capacity
	}
	p := l.producers[b.key()]
	switch {
	case p == nil:
		p = &producer{key: b.key()}
		l.producers[p.key] = p
	case p.order == order:
		order.MoveToFront(p.place)
		p.usedAt = b.ReadAt
		return p
	case !authorized:
		return p
	default:
		p.order.Remove(p.place)
	}
	if order.Len() >= capacity {
		l.drop(oldest(order))
	}
	p.order, p.place, p.usedAt = order, order.PushFront(p), b.ReadAt
	return p
}

// find returns a batch's producer for reading: an empty one if there is none. It needs mu.
func (l *Ledger) find(b *PartitionBatch) *producer {
	if p := l.producers[b.key()]; p != nil {
		return p
	}
	return new(producer)
}

func (l *Ledger) drop(p *producer) {
	p.order.Remove(p.place)
	delete(l.producers, p.key)
}

func oldest(order *list.List) *producer {
	p, _ := order.Back().Value.(*producer)
	return p
}
