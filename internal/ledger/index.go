package ledger

import (
	"hash/maphash"
	"maps"
	"time"
)

const (
	// MaxJournaled is how many pairs of producer and partition a journal holds.
	MaxJournaled = 200_000
	// maxUnauthorizedJournaled bounds, apart from those, the pairs that only unauthorized connections have written.
	maxUnauthorizedJournaled = 4096

	sweepInterval = time.Minute
)

// index finds each producer's latest entry in the journal. It holds hashes and no pointers, so that it takes little
// memory and none of the collector's time.
type index struct {
	seed      maphash.Seed
	capacity  int
	retention time.Duration
	sweptAt   time.Time

	authorized, unauthorized map[uint64]indexed
}

type indexed struct {
	position  int64
	writtenAt int64 // in Unix milliseconds
}

type indexKey struct {
	cluster string
	producerKey
}

func (x *index) hash(cluster string, key producerKey) uint64 {
	return maphash.Comparable(x.seed, indexKey{cluster, key})
}

func (x *index) reset() { x.authorized, x.unauthorized = map[uint64]indexed{}, map[uint64]indexed{} }

func (x *index) find(hash uint64) (at indexed, found bool) {
	if at, found = x.authorized[hash]; !found {
		at, found = x.unauthorized[hash]
	}
	return at, found
}

func (x *index) hasRoomFor(hash uint64) bool {
	if len(x.authorized) < x.capacity {
		return true
	}
	_, found := x.authorized[hash]
	return found
}

// add notes an entry. Replicas that write at once can pass the capacity, so it takes somewhat more.
func (x *index) add(hash uint64, at indexed, authorized bool) {
	delete(x.unauthorized, hash)
	if _, found := x.authorized[hash]; found || authorized && len(x.authorized) <= x.capacity+x.capacity/10 {
		x.authorized[hash] = at
		return
	}
	if len(x.unauthorized) >= maxUnauthorizedJournaled {
		x.dropOlderHalf()
	}
	x.unauthorized[hash] = at
}

func (x *index) dropOlderHalf() {
	var sum int64
	for _, at := range x.unauthorized {
		sum += at.position
	}
	mean := sum / int64(len(x.unauthorized))
	maps.DeleteFunc(x.unauthorized, func(_ uint64, at indexed) bool { return at.position <= mean })
}

func (x *index) isExpired(at indexed, now time.Time) bool {
	return now.UnixMilli()-at.writtenAt > x.retention.Milliseconds()
}

func (x *index) expire(now time.Time) {
	if now.Sub(x.sweptAt) < min(sweepInterval, x.retention) {
		return
	}
	x.sweptAt = now
	expired := func(_ uint64, at indexed) bool { return x.isExpired(at, now) }
	maps.DeleteFunc(x.authorized, expired)
	maps.DeleteFunc(x.unauthorized, expired)
}
