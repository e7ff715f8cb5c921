package budget_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/batchfit/batchfit/internal/budget"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// usage returns the bytes held and the holders waiting, once all goroutines are blocked.
func usage(b *budget.Budget) string {
	synctest.Wait()
	return fmt.Sprint(b.Usage())
}

func take(ctx context.Context, h *budget.Holder, n int) <-chan error {
	taken := make(chan error, 1)
	go func() { taken <- h.Take(ctx, n) }()
	return taken
}

func TestOneHolderAtATimeMayOverdrawUntilItHasGivenEverythingBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := budget.New(100)
		first, second := b.Holder(), b.Holder()
		k.Must(t, first.Take(t.Context(), 60))
		k.Must(t, second.Take(t.Context(), 40))
		k.Must(t, first.Take(t.Context(), 50))
		taken := take(t.Context(), &second, 70)
		k.Equal(t, "while the first overdraws", usage(b), "150 1")

		k.Must(t, first.Take(t.Context(), 50))
		first.Give(159)
		k.Equal(t, "while it still holds a byte", usage(b), "41 1")
		first.Release()
		k.Must(t, <-taken)
		k.Equal(t, "once the second overdraws", usage(b), "110 0")
		k.Equal(t, "held", fmt.Sprint(first.Held(), second.Held()), "0 110")
	})
}

func TestWaitingEndsWhenEnoughIsFreeOrWithTheContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := budget.New(100)
		hog, patient, impatient := b.Holder(), b.Holder(), b.Holder()
		k.Must(t, hog.Take(t.Context(), 120))
		ctx, cancel := context.WithCancel(t.Context())
		taken, abandoned := take(t.Context(), &patient, 30), take(ctx, &impatient, 30)
		k.Equal(t, "at first", usage(b), "120 2")
		cancel()
		k.Equal(t, "the context's error", errors.Is(<-abandoned, context.Canceled), true)
		hog.Give(50)
		k.Must(t, <-taken)
		k.Equal(t, "at the end", usage(b), "100 0")
	})
}

func TestTryTakeNeverOverdrawsAndSeizeNeverWaits(t *testing.T) {
	b := budget.New(100)
	h := b.Holder()
	k.Equal(t, "all of it", h.TryTake(100), true)
	k.Equal(t, "one more", h.TryTake(1), false)
	h.Seize(25)
	k.Equal(t, "held", h.Held(), 125)
	h.Release()
	k.Equal(t, "usage", fmt.Sprint(b.Usage()), "0 0")
}
