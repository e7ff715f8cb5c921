package budget_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/batchfit/batchfit/internal/budget"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// In a pool of this size, a connection is light up to 800 bytes and among the lightest up to 100.
const size = 25_600

// usage returns the bytes held and the holders waiting, once all goroutines are blocked.
func usage(b *budget.Budget) string {
	synctest.Wait()
	u := b.Usage()
	return fmt.Sprint(u.Held, u.Waiting)
}

func inBubble(t *testing.T, test func(*testing.T, *budget.Budget)) {
	synctest.Test(t, func(t *testing.T) { test(t, budget.New(size)) })
}

// begin starts a request of a connection, and returns once it is admitted or waits.
func begin(a *budget.Account, n int) *budget.Holder {
	h := new(a.Holder())
	go func() { _ = h.Begin(n) }()
	synctest.Wait()
	return h
}

func connect(t *testing.T, b *budget.Budget) *budget.Account { return b.Account(t.Context(), 0) }

func TestHeavyConnectionsLeaveSpaceForLighterOnes(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		for range 10 {
			begin(connect(t, b), 3000)
		}
		k.Equal(t, "the heavy ones leave a quarter", usage(b), "18000 4")
		for range 10 {
			begin(connect(t, b), 800)
		}
		k.Equal(t, "light ones pass them, and leave four times their own", usage(b), "22000 9")
		k.Equal(t, "a lighter one still", begin(connect(t, b), 100).Held(), 100)
	})
}

func TestSlowConnectionsTogetherBeginNothingBeyondHalf(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		var last *budget.Account
		for range 6 {
			last = connect(t, b)
			last.SetSlow(true)
			begin(last, 3000)
		}
		k.Equal(t, "the slow ones", usage(b), "12000 2")
		k.Equal(t, "a heavy one that is not slow passes them", begin(connect(t, b), 4000).Held(), 4000)
		last.SetSlow(false)
		k.Equal(t, "once one is no longer slow", usage(b), "19000 1")
	})
}

func TestSlowConnectionsCannotStarveALargeRequestHoweverLight(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		slow := connect(t, b)
		slow.SetSlow(true)
		first, large := begin(slow, 700), begin(connect(t, b), 19_000)
		other := connect(t, b)
		other.SetSlow(true)
		k.Equal(t, "another slow one passes", begin(other, 700).Held() > 0, false)
		first.Release()
		synctest.Wait()
		k.Equal(t, "the large one", large.Held(), 19_000)
	})
}

// churn has each of so many connections begin and finish requests of n bytes, one after the other, for some rounds.
func churn(t *testing.T, b *budget.Budget, conns int, slow bool, n, thenTake int) (run func(rounds int)) {
	holders := make([]budget.Holder, conns)
	for i := range holders {
		a := connect(t, b)
		a.SetSlow(slow)
		holders[i] = a.Holder()
	}
	return func(rounds int) {
		for i := range rounds * conns {
			h := &holders[i%conns]
			if h.Release(); h.TryBegin(n) {
				h.TryTake(thenTake)
			}
		}
		synctest.Wait()
	}
}

func TestLightConnectionsCannotStarveTheLargestRequest(t *testing.T) {
	for name, light := range map[string]struct{ conns, n, thenTake int }{
		"light": {25, 700, 0}, "the lightest": {200, 90, 0}, "few": {2, 700, 0}, "they take more once begun": {25, 10, 690},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, b *budget.Budget) {
				run := churn(t, b, light.conns, false, light.n, light.thenTake)
				run(1)
				large := begin(connect(t, b), b.Largest())
				k.Equal(t, "at first", large.Held(), 0)
				run(2)
				k.Equal(t, "once each has finished two requests", large.Held(), b.Largest())
				k.Equal(t, "a lighter one beside it", begin(connect(t, b), 50).Held(), 50)
			})
		})
	}
}

func TestLighterConnectionGoesOnWhileLightOnesWaitTheirTurn(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		begin(connect(t, b), 10_000)
		begin(connect(t, b), 19_000)
		for range 10 {
			begin(connect(t, b), 800)
		}
		k.Equal(t, "five light ones pass", usage(b), "14000 6")
		k.Equal(t, "a lighter one", begin(connect(t, b), 100).Held(), 100)
	})
}

func TestRequestThatNeverFitsWithItsFirstPartOverdraws(t *testing.T) {
	b := budget.New(size)
	h := b.Account(t.Context(), 500).Holder()
	k.Equal(t, "both parts", h.TryBegin(400) && h.TryBegin(b.Largest()+300), true)
}

func TestManyOfTheLightestSlowConnectionsLeaveSpaceForOthers(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		run := churn(t, b, 300, true, 100, 0)
		run(2)
		k.Equal(t, "they hold half, and under a sixteenth more", usage(b), "14300 0")
		k.Equal(t, "a heavy one that is not slow", begin(connect(t, b), 4000).Held(), 4000)
		slow := connect(t, b)
		slow.SetSlow(true)
		heavy := begin(slow, 3000)
		run(1)
		k.Equal(t, "a heavy slow one, after its turn", heavy.Held(), 3000)
	})
}

func TestLightestSlowConnectionPassesHeavySlowOnes(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		for _, n := range []int{size / 2, 3000, 100} {
			a := connect(t, b)
			a.SetSlow(true)
			begin(a, n)
		}
		k.Equal(t, "usage", usage(b), "12900 1")
	})
}

func TestHeavyConnectionsTakeTurnsAndThoseThatHoldNothingComeFirst(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		greedy := connect(t, b)
		first, second := begin(greedy, 9000), begin(greedy, 9000)
		third := begin(greedy, 2000)
		large, small := begin(connect(t, b), 10_000), begin(connect(t, b), 1000)
		k.Equal(t, "the small one would fit, and waits its turn", usage(b), "18000 3")
		first.Release()
		synctest.Wait()
		k.Equal(t, "held after one release", fmt.Sprint(third.Held(), large.Held(), small.Held()), "0 10000 1000")
		second.Release()
		k.Equal(t, "after both", usage(b), "13000 0")
	})
}

func TestWorkThatHasBegunComesBeforeMoreBegins(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		first, second := begin(connect(t, b), 8000), begin(connect(t, b), 8000)
		first.Take(20_000)
		go second.Take(10_000)
		k.Equal(t, "while the first overdraws", usage(b), "36000 1")
		light, lightest := begin(connect(t, b), 800), begin(connect(t, b), 100)
		k.Equal(t, "only the lightest passes", fmt.Sprint(light.Held(), lightest.Held()), "0 100")
		first.Release()
		k.Equal(t, "at the end", usage(b), "18900 0")
	})
}

func TestOneHolderAtATimeMayOverdrawAndLeavesThePoolToOthers(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		first, second := begin(connect(t, b), 2*size), begin(connect(t, b), 3*size)
		k.Equal(t, "while the first overdraws", usage(b), "51200 1")
		k.Equal(t, "one that fits", begin(connect(t, b), 5000).Held(), 5000)
		first.Give(size)
		k.Equal(t, "while the pool cannot cover the rest", usage(b), "30600 1")
		first.Give(size - 1000)
		synctest.Wait()
		k.Equal(t, "once it can", second.Held(), 3*size)
	})
}

func TestBeforeWaitIsCalledOnlyWhenTakeHasToWait(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		overdrawn, h := begin(connect(t, b), 2*size), b.Holder()
		h.BeforeWait = overdrawn.Release
		h.Take(100)
		k.Equal(t, "while there is space", usage(b), "51300 0")
		h.Take(size)
		k.Equal(t, "when there is none", usage(b), "25700 0")
	})
}

func TestAllowanceIsGrantedThoughThePoolIsSpent(t *testing.T) {
	b := budget.New(size)
	hog, h := b.Holder(), b.Account(t.Context(), 500).Holder()
	hog.Seize(size)
	k.Equal(t, "within it", h.TryBegin(500), true)
	k.Equal(t, "beyond it", h.TryBegin(1), false)
}

func TestWaitToBeginEndsWithTheContextAndIsTimed(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		begin(connect(t, b), 19_000)
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		h := b.Account(ctx, 0).Holder()
		k.Equal(t, "the context's error", errors.Is(h.Begin(5000), context.DeadlineExceeded), true)
		k.Equal(t, "usage", b.Usage(), budget.Usage{Held: 19_000, Waited: 3 * time.Second})
	})
}

// A deadlock would end the bubble with a panic.
func TestAnyMixOfWorkFinishesWithinThePoolAndOneOverdraft(t *testing.T) {
	inBubble(t, func(t *testing.T, b *budget.Budget) {
		const mostOfOne = 2 * size
		var conns sync.WaitGroup
		for seed := range uint64(50) {
			conns.Go(func() {
				random, a := rand.New(rand.NewPCG(seed, 0)), connect(t, b)
				for range 100 {
					h, most := a.Holder(), mostOfOne/2>>random.IntN(10)
					a.SetSlow(random.IntN(3) == 0)
					k.Must(t, h.Begin(1+random.IntN(most)))
					time.Sleep(time.Duration(random.IntN(100)))
					h.Take(random.IntN(most))
					k.Equal(t, "within the bound", b.Usage().Held <= size+mostOfOne, true)
					time.Sleep(time.Duration(random.IntN(100)))
					h.Release()
				}
			})
		}
		conns.Wait()
		k.Equal(t, "at the end", usage(b), "0 0")
	})
}

func TestAHolderThatWaitsAsideHoldsUpNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := budget.New(1000)
		first, second, third, other := pool.Holder(), pool.Holder(), pool.Holder(), pool.Holder()
		k.Must(t, first.BeginAside(t.Context(), 600))
		k.Must(t, second.BeginAside(t.Context(), 600)) // it overdraws
		granted := make(chan error)
		go func() { granted <- third.BeginAside(t.Context(), 600) }()
		synctest.Wait()
		k.Equal(t, "waiting", pool.Usage().Waiting, 1)
		k.Equal(t, "a heavy one passes it", other.TryBegin(100), true)
		second.Release()
		k.Must(t, <-granted)

		brief, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		k.Equal(t, "a wait that is given up fails", second.BeginAside(brief, 600) != nil, true)
		k.Equal(t, "held", pool.Usage().Held, 1300)
	})
}
