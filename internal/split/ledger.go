package split

import (
	"container/list"
	"sync"
	"time"
)

// Retention is how long the ledger remembers a producer that has gone quiet. Clients give a batch up well before.
const Retention = time.Hour

// Ledger remembers what each idempotent producer has lately sent to each partition, over any connection.
//
// A broker recognises a retry only among the producer's last five batches, and only by its exact range of
// sequence numbers. Pieces use those five up, and put ranges there that the client knows nothing of. The ledger
// makes up for both. It never answers in the broker's place: it explains a refusal, or doubts a success.
//
// It is safe for concurrent use.
type Ledger struct {
	capacity int

	mu       sync.Mutex // guards the rest, the accounts, and the sessions' fields
	accounts map[accountKey]*account
	// Each account is in one list, most recently used first. Those that only unproven connections have touched
	// are apart, so that they cannot push the others out.
	proven, unproven list.List
}

// Partition names a partition.
type Partition struct {
	Topic string
	Index int32
}

type accountKey struct {
	partition  Partition
	producerID int64
}

// NewLedger returns a ledger for the given number of pairs of producer and partition.
func NewLedger(capacity int) *Ledger {
	return &Ledger{capacity: capacity, accounts: map[accountKey]*account{}}
}

// Len returns the number of pairs of producer and partition that are remembered.
func (l *Ledger) Len() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.accounts)
}

// Expire forgets the producers that have been quiet for Retention.
func (l *Ledger) Expire(now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, order := range []*list.List{&l.proven, &l.unproven} {
		for order.Len() > 0 && now.Sub(accountOf(order.Back()).usedAt) > Retention {
			l.drop(accountOf(order.Back()))
		}
	}
}

// open returns an account for writing, and makes it if need be. It needs mu.
func (l *Ledger) open(key accountKey, proven bool, now time.Time) *account {
	order, capacity := &l.unproven, l.capacity/10+1
	if proven {
		order, capacity = &l.proven, l.capacity
	}
	a := l.accounts[key]
	switch {
	case a == nil:
		a = &account{key: key}
		l.accounts[key] = a
	case a.order == order:
		order.MoveToFront(a.place)
		a.usedAt = now
		return a
	case !proven:
		return a
	default:
		a.order.Remove(a.place)
	}
	if order.Len() >= capacity {
		l.drop(accountOf(order.Back()))
	}
	a.order, a.place, a.usedAt = order, order.PushFront(a), now
	return a
}

// find returns an account for reading: an empty one if there is none. It needs mu.
func (l *Ledger) find(key accountKey) *account {
	if a := l.accounts[key]; a != nil {
		return a
	}
	return new(account)
}

func (l *Ledger) drop(a *account) {
	a.order.Remove(a.place)
	delete(l.accounts, a.key)
}

func accountOf(place *list.Element) *account {
	a, _ := place.Value.(*account)
	return a
}
