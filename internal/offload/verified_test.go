package offload_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// slowStore takes a time for each request, and that again for each MiB. Its objects are zeros.
type slowStore struct {
	offload.Store
	delay    atomic.Int64
	failures atomic.Int32
	verified *offload.Verified
}

func newSlowStore(delay time.Duration) *slowStore {
	s := new(slowStore)
	s.delay.Store(int64(delay))
	s.verified = &offload.Verified{Store: s, Observe: func(r *observe.StoreRequest) {
		if r.Err != nil {
			s.failures.Add(1)
		}
	}}
	return s
}

func (s *slowStore) Get(ctx context.Context, of *stub.Stub, dst []byte) error {
	return s.Put(ctx, of, dst)
}

func (s *slowStore) Put(ctx context.Context, _ *stub.Stub, value []byte) error {
	select {
	case <-time.After(time.Duration(s.delay.Load() * int64(1+len(value)>>20))):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// try returns how long a request took for a client that leaves after a time, and its error.
func try(request func(context.Context, *stub.Stub, []byte) error, mebibytes int, leavesAfter time.Duration) string {
	ctx, leave := context.WithCancel(context.Background())
	defer time.AfterFunc(leavesAfter, leave).Stop()
	start, value := time.Now(), make([]byte, mebibytes<<20)
	err := request(ctx, &stub.Stub{Size: len(value), SHA256: sha256.Sum256(value)}, value)
	return fmt.Sprint(time.Since(start), " ", err)
}

func TestOnlyOneValueInAMinuteWaitsLongForAStoreThatHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowStore(time.Hour)
		put := s.verified.Put
		k.Equal(t, "a client that leaves", try(put, 20, 20*time.Second), "20s context canceled")
		k.Equal(t, "failures", s.failures.Load(), 0)
		k.Equal(t, "one that gives up", try(put, 20, 30*time.Second), "30s the store has not finished with 20971520 bytes in 30s")
		k.Equal(t, "failures", s.failures.Load(), 1)

		for range 15 {
			k.Contains(t, try(put, 20, time.Hour), "2s the store has not finished")
		}
		k.Contains(t, try(put, 20, time.Hour), "35s the store has not finished")
		s.delay.Store(int64(100 * time.Millisecond))
		k.Equal(t, "once it responds", try(put, 1, time.Hour), "200ms <nil>")
		k.Equal(t, "all get their time again", try(put, 20, time.Hour), "2.1s <nil>")
	})
}

func TestAValueThatTakesTooLongForItsClientDoesNotFailOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowStore(500 * time.Millisecond)
		var retrying sync.WaitGroup
		retrying.Go(func() {
			for range 2 {
				try(s.verified.Put, 70, 30*time.Second)
			}
		})
		for range 40 {
			k.Equal(t, "a smaller value", try(s.verified.Put, 2, time.Hour), "1.5s <nil>")
		}
		retrying.Wait()
		k.Equal(t, "a consumer that leaves", try(s.verified.Get, 70, 6*time.Second), "6s context canceled")
		k.Equal(t, "failures", s.failures.Load(), 0)
	})
}

func TestReadsWaitLittleForAStoreThatHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowStore(time.Hour)
		k.Contains(t, try(s.verified.Get, 20, time.Hour), "25s the store has not finished")
		k.Contains(t, try(s.verified.Get, 20, time.Hour), "1s the store has not responded in 1s")
		s.delay.Store(int64(100 * time.Millisecond))
		k.Equal(t, "once it responds", try(s.verified.Get, 20, time.Hour), "2.2s <nil>")
	})
}

func TestReadsRecoverFromAHangThoughTheStoreStaysSlow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowStore(time.Hour)
		k.Contains(t, try(s.verified.Get, 1, time.Hour), "6s the store has not finished")
		s.delay.Store(int64(1200 * time.Millisecond))
		for range 54 {
			k.Contains(t, try(s.verified.Get, 1, time.Hour), "1s the store has not responded")
		}
		k.Equal(t, "a minute after the last full try", try(s.verified.Get, 1, time.Hour), "3.6s <nil>")
		k.Equal(t, "from then on", try(s.verified.Get, 1, time.Hour), "2.4s <nil>")
	})
}
