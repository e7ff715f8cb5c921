package offload

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
)

// patience is how long a request to the store may take: its base, and a second for each bytesPerSecond.
type patience struct {
	base           time.Duration
	bytesPerSecond int
}

func (p patience) of(bytes int) time.Duration {
	return p.base + time.Duration(bytes/p.bytesPerSecond)*time.Second
}

var (
	putPatience, getPatience = patience{15 * time.Second, 1 << 20}, patience{5 * time.Second, 1 << 20}
	// littlePatience is for a store that hangs. A batch that waits for it holds memory which other producers need, and a response
	// holds up its other partitions.
	littlePatience = patience{time.Second, 20 << 20}
)

const (
	// A client that leaves after this long has given up: most producers wait 30 s for a response, and some consumers 10 s.
	producerGivesUp, consumerGivesUp = 25 * time.Second, 9 * time.Second
	// hangsFor is how long a timeout shows that the store hangs, unless it responds meanwhile.
	hangsFor = time.Minute
)

// Verified is a Store as the proxy uses it: with digests and timeouts, and with each request observed.
type Verified struct {
	Store
	Observe func(*observe.StoreRequest)

	puts, gets health
}

// health is what the latest requests of one kind show of the store.
type health struct {
	mu                      sync.Mutex // guards the rest
	respondedAt, timedOutAt time.Time
	// patientAt is when a request last got its full time.
	patientAt time.Time
}

func (h *health) hangs() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.timedOutAt.After(h.respondedAt) && time.Since(h.timedOutAt) < hangsFor
}

// patience gives one request in each hangsFor its full time though the store hangs, as it may only be slow.
func (h *health) patience(full patience) patience {
	hangs := h.hangs()
	h.mu.Lock()
	defer h.mu.Unlock()
	if hangs && time.Since(h.patientAt) < hangsFor {
		return littlePatience
	}
	h.patientAt = time.Now()
	return full
}

// note takes a request that has ended, and reports whether the store has responded to any since that began.
func (h *health) note(start time.Time, timedOut bool) (responds bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !timedOut {
		h.respondedAt = time.Now()
	} else if h.respondedAt.Before(start) {
		h.timedOutAt = time.Now()
	}
	return !h.respondedAt.Before(start)
}

// Put also fills in the stub's digest.
func (v *Verified) Put(ctx context.Context, s *stub.Stub, value []byte) error {
	var hashing sync.WaitGroup
	defer hashing.Wait()
	hashing.Go(func() { s.SHA256 = sha256.Sum256(value) })
	if s.InBucket() { // only S3 is sent the digest
		hashing.Wait()
	}
	return v.request(ctx, observe.StorePut, len(value), v.puts.patience(putPatience), func(ctx context.Context) error { return v.Store.Put(ctx, s, value) })
}

// Get also checks the digest, if it reads the object. While the store hangs, it first asks briefly whether that is there.
func (v *Verified) Get(ctx context.Context, s *stub.Stub, dst []byte) error {
	get := func(dst []byte, wait patience) error {
		return v.request(ctx, observe.StoreGet, len(dst), wait, func(ctx context.Context) error {
			err := v.Store.Get(ctx, s, dst)
			if err == nil && len(dst) == s.Size && sha256.Sum256(dst) != s.SHA256 {
				return fmt.Errorf("%w: its SHA-256 is not that in the stub", ErrMissing)
			}
			return err
		})
	}
	if len(dst) == 0 {
		return get(nil, getPatience)
	}
	if wait := v.gets.patience(getPatience); v.gets.hangs() {
		if err := get(nil, wait); err != nil {
			return err
		}
	}
	return get(dst, getPatience)
}

func (v *Verified) request(ctx context.Context, operation observe.StoreOperation, bytes int, wait patience, do func(context.Context) error) error {
	health, givesUp := &v.puts, producerGivesUp
	if operation == observe.StoreGet {
		health, givesUp = &v.gets, consumerGivesUp
	}
	start := time.Now()
	limited, cancel := context.WithTimeout(ctx, wait.of(bytes))
	defer cancel()
	err := do(limited)
	took, missing := time.Since(start), errors.Is(err, ErrMissing)
	unfinished := err != nil && !missing && limited.Err() != nil
	left := unfinished && ctx.Err() != nil
	if left && took < givesUp {
		return ctx.Err()
	}
	if responds := health.note(start, unfinished); left && responds {
		return ctx.Err()
	}
	if unfinished && bytes == 0 {
		err = fmt.Errorf("the store has not responded in %s", took.Round(time.Second))
	} else if unfinished {
		err = fmt.Errorf("the store has not finished with %d bytes in %s", bytes, took.Round(time.Second))
	}
	v.Observe(&observe.StoreRequest{Time: start.Add(took), Operation: operation, Bytes: bytes, Took: took, Err: err, Missing: missing})
	return err
}
