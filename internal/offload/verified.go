package offload

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
)

// A request to the store may take its base time, and longer by a second for each leastPace bytes.
const (
	putTime, getTime = 15 * time.Second, 5 * time.Second
	leastPace        = 1 << 20
)

// Verified is a Store as the proxy uses it: with digests and timeouts, and with each request observed.
type Verified struct {
	Store
	Observe func(*observe.StoreRequest)

	// hung is true from a Put that timed out until one does not, and trying while the one Put that may then wait runs.
	hung, trying atomic.Bool
}

var (
	errTimeout = errors.New("the store has not finished")
	errHung    = errors.New("the store has not finished with an earlier value")
)

// Put also fills in the stub's digest. While the store hangs most fail at once, since their batches hold memory that other
// producers need.
func (v *Verified) Put(ctx context.Context, s *stub.Stub, value []byte) error {
	if v.hung.Load() {
		if v.trying.Swap(true) {
			return errHung
		}
		defer v.trying.Store(false)
	}
	s.SHA256 = sha256.Sum256(value)
	err := v.request(ctx, observe.StorePut, len(value), putTime, func(ctx context.Context) error { return v.Store.Put(ctx, s, value) })
	if !errors.Is(err, context.Canceled) {
		v.hung.Store(errors.Is(err, errTimeout))
	}
	return err
}

// Get also checks the digest, if it reads the object.
func (v *Verified) Get(ctx context.Context, s *stub.Stub, dst []byte) error {
	return v.request(ctx, observe.StoreGet, len(dst), getTime, func(ctx context.Context) error {
		err := v.Store.Get(ctx, s, dst)
		if err == nil && len(dst) == s.Size && sha256.Sum256(dst) != s.SHA256 {
			return fmt.Errorf("%w: its SHA-256 is not that in the stub", ErrMissing)
		}
		return err
	})
}

func (v *Verified) request(ctx context.Context, operation observe.StoreOperation, bytes int, base time.Duration, do func(context.Context) error) error {
	start := time.Now()
	limited, cancel := context.WithTimeout(ctx, base+time.Duration(bytes/leastPace)*time.Second)
	defer cancel()
	err := do(limited)
	now, missing := time.Now(), errors.Is(err, ErrMissing)
	switch took := now.Sub(start); {
	case err == nil, missing, limited.Err() == nil:
	case took < base: // the client has left
		return ctx.Err()
	default: // or it has given up waiting
		err = fmt.Errorf("%w with %d bytes in %s", errTimeout, bytes, took.Round(time.Second))
	}
	v.Observe(&observe.StoreRequest{Time: now, Operation: operation, Bytes: bytes, Took: now.Sub(start), Err: err, Missing: missing})
	return err
}
