package split

import (
	"fmt"
	"hash/crc32"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
)

const (
	// maxTooLarge is how often the same batch is told MESSAGE_TOO_LARGE. Java 4.4 sends it twice before it halves it.
	maxTooLarge = 3
	// maxHalfStored is how often the same batch may store its first records again.
	maxHalfStored = 3

	repeatLife = 5 * time.Minute
	maxRepeats = 10_000
)

// Repeats ends the retries that can never succeed. Java 0.11 to 4.1 answers MESSAGE_TOO_LARGE by splitting the
// batch to batch.size, so one that is already below it comes back unchanged for ever, whatever its retries and
// timeouts. RECORD_LIST_TOO_LARGE is final to every client.
//
// It is safe for concurrent use, and the zero value is ready.
type Repeats struct {
	mu   sync.Mutex
	seen map[repeatKey]repeat
}

type repeatKey struct {
	partition Partition
	bytes     int
	crc       uint32
}

type repeat struct {
	tooLarge, halfStored int
	at                   time.Time
}

func repeatKeyOf(p *PartitionBatch) repeatKey {
	key := repeatKey{p.Partition, len(p.Data), p.Batch.CRC}
	if p.Batch.Magic < 2 {
		key.crc = crc32.ChecksumIEEE(p.Data)
	}
	return key
}

// TooLarge counts a batch that is about to be told MESSAGE_TOO_LARGE, and makes the error final if it has been
// told so often enough.
func (r *Repeats) TooLarge(p *PartitionBatch, response *Response) (ended bool) {
	key := repeatKeyOf(p)
	r.mu.Lock()
	defer r.mu.Unlock()
	seen := r.get(key, p.ReadAt)
	if seen.tooLarge++; seen.tooLarge <= maxTooLarge {
		r.put(key, seen)
		return false
	}
	delete(r.seen, key)
	reason := fmt.Sprintf("the same batch came %d times, and is too large", seen.tooLarge)
	if response.ErrorMessage != nil {
		reason += " (" + *response.ErrorMessage + ")"
	}
	fail(response, kerr.RecordListTooLarge.Code, reason)
	return true
}

// Delivered counts a batch without idempotence that was left half stored, and forgets one that was stored.
func (r *Repeats) Delivered(p *PartitionBatch, result *Result, responded bool) {
	code := result.Response.ErrorCode
	if p.idempotent() || result.Pieces == 0 {
		return
	}
	key := repeatKeyOf(p)
	r.mu.Lock()
	defer r.mu.Unlock()
	if responded && !InDoubt(code) {
		delete(r.seen, key)
		return
	}
	seen := r.get(key, p.ReadAt)
	seen.halfStored++
	r.put(key, seen)
}

// Hopeless returns the final answer for a batch that was left half stored too often. It is asked before anything
// is sent, since a client whose request times out has gone before the answer to that request comes.
func (r *Repeats) Hopeless(p *PartitionBatch) (response Response, ended bool) {
	if p.idempotent() {
		return response, false
	}
	key := repeatKeyOf(p)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.get(key, p.ReadAt).halfStored < maxHalfStored {
		return response, false
	}
	delete(r.seen, key)
	return Failure(kerr.RecordListTooLarge.Code, fmt.Sprintf("the same batch timed out half stored %d times, and each retry stores its first records again", maxHalfStored)), true
}

func (r *Repeats) get(key repeatKey, now time.Time) repeat {
	seen := r.seen[key]
	if now.Sub(seen.at) > repeatLife {
		seen = repeat{}
	}
	seen.at = now
	return seen
}

// put drops a random entry when full, which at worst delays an end.
func (r *Repeats) put(key repeatKey, seen repeat) {
	if r.seen == nil {
		r.seen = map[repeatKey]repeat{}
	}
	for other := range r.seen {
		if len(r.seen) < maxRepeats {
			break
		}
		delete(r.seen, other)
	}
	r.seen[key] = seen
}
