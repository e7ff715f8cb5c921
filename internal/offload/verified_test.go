package offload_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

type hangingStore struct {
	offload.Store
	responds atomic.Bool
}

func (s *hangingStore) Put(ctx context.Context, _ *stub.Stub, _ []byte) error {
	if !s.responds.Load() {
		<-ctx.Done()
	}
	return ctx.Err()
}

func TestOnlyOneValueWaitsForAStoreThatHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := new(hangingStore)
		var failed atomic.Int32
		v := &offload.Verified{Store: store, Observe: func(r *observe.StoreRequest) {
			if r.Err != nil {
				failed.Add(1)
			}
		}}
		put := func(patience time.Duration) (string, time.Duration) {
			ctx, leave := context.WithCancel(t.Context())
			defer time.AfterFunc(patience, leave).Stop()
			start := time.Now()
			return fmt.Sprint(v.Put(ctx, new(stub.Stub), make([]byte, 20<<20))), time.Since(start)
		}
		put(time.Second)
		k.Equal(t, "failures when the client has left at once", failed.Load(), 0)
		cause, _ := put(30 * time.Second)
		k.Contains(t, cause, "has not finished with 20971520 bytes in 30s")
		k.Equal(t, "failures when it has given up", failed.Load(), 1)

		go put(time.Hour)
		synctest.Wait()
		cause, took := put(time.Hour)
		k.Contains(t, cause, "an earlier value")
		k.Equal(t, "the second waits", took, 0)

		time.Sleep(36 * time.Second)
		store.responds.Store(true)
		cause, _ = put(time.Hour)
		k.Equal(t, "error", cause, "<nil>")
	})
}
