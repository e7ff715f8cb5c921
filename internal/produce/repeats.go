package produce

import (
	"fmt"
	"hash/crc32"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/observe"
)

const (
	// maxTooLarge is how often the same batch gets MESSAGE_TOO_LARGE. Java 4.4 sends it twice before it halves it.
	maxTooLarge = 3
	// maxHalfStored is how often the same batch may store its first records again.
	maxHalfStored = 3

	repeatLife = 5 * time.Minute
	maxRepeats = 10_000
)

// repeats ends the retries that can never succeed. On MESSAGE_TOO_LARGE, Java 0.11 to 4.1 splits the batch to
// batch.size, so one that is already smaller comes back unchanged for ever, whatever its retries and timeouts.
// RECORD_LIST_TOO_LARGE is final to every client.
type repeats struct {
	mu   sync.Mutex // guards seen
	seen map[repeatKey]repeat
}

type repeatKey struct {
	partition ledger.Partition
	bytes     int
	crc       uint32
}

type repeat struct {
	tooLarge, halfStored int
	at                   time.Time
}

// update changes the counts of a batch, and forgets it if they are then zero. When full it drops a random entry, which
// at worst ends a retry later.
func (r *repeats) update(b *partition, change func(*repeat)) {
	key := repeatKey{b.Partition, len(b.data), b.CRC}
	if b.Magic < 2 { // its CRC is only that of the first message
		key.crc = crc32.ChecksumIEEE(b.data)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	seen := r.seen[key]
	if delete(r.seen, key); b.ReadAt.Sub(seen.at) > repeatLife {
		seen = repeat{}
	}
	if change(&seen); seen.tooLarge+seen.halfStored == 0 {
		return
	}
	if r.seen == nil {
		r.seen = map[repeatKey]repeat{}
	}
	for other := range r.seen {
		if len(r.seen) < maxRepeats {
			break
		}
		delete(r.seen, other)
	}
	seen.at = b.ReadAt
	r.seen[key] = seen
}

// tooLarge counts a batch that is about to get MESSAGE_TOO_LARGE, and makes the error final if it has come too often.
func (r *repeats) tooLarge(b *partition) {
	r.update(b, func(seen *repeat) {
		if seen.tooLarge++; seen.tooLarge <= maxTooLarge {
			return
		}
		reason := fmt.Sprintf("the same batch came %d times, and is too large", seen.tooLarge)
		if b.response.ErrorMessage != nil {
			reason += " (" + *b.response.ErrorMessage + ")"
		}
		errcode.Set(&b.response, kerr.RecordListTooLarge.Code, reason)
		*seen, b.outcome, b.of.changed = repeat{}, observe.Ended, true
	})
}

// delivered counts a batch without idempotence that was left half stored, and forgets one that was not.
func (r *repeats) delivered(b *partition) {
	if b.Idempotent() || b.delivery.pieces == 0 || b.of.request.Acks == 0 {
		return
	}
	r.update(b, func(seen *repeat) {
		if seen.halfStored++; b.state == done && !errcode.InDoubt(b.response.ErrorCode) {
			*seen = repeat{}
		}
	})
}

// halfStoredTooOften gives such a batch its final error. That is done before anything is sent, since a client whose
// request times out has gone before the response to that request comes.
func (r *repeats) halfStoredTooOften(b *partition) (ended bool) {
	if !b.Idempotent() {
		r.update(b, func(seen *repeat) {
			if ended = seen.halfStored >= maxHalfStored; ended {
				*seen, b.cause = repeat{}, "it keeps timing out half stored"
				b.respond(observe.Ended, errcode.New(kerr.RecordListTooLarge.Code,
					fmt.Sprintf("the same batch timed out half stored %d times, and each retry stores its first records again", maxHalfStored)))
			}
		})
	}
	return ended
}
