// Package budget shares a pool of memory among connections, so that the heavy ones wait and the light ones do not.
package budget

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Budget is a pool of bytes. Work that has not begun is admitted by these rules:
//
//   - A connection must leave free four times what it then holds, up to a quarter of the pool. So there is always
//     space for a lighter one.
//   - Connections that wait on a slow broker or a quota begin nothing beyond half of the pool, taken together,
//     and take turns for that half.
//   - Heavy connections take turns, and those that hold nothing come first.
//   - Light ones go out of turn while all that has done so is within 3/16 of the pool. That counts towards the quarter
//     which a heavy one leaves free, so they cannot starve it. Of the slow ones only the lightest do, within 1/16.
//   - Work that has begun and needs more comes before all but the lightest.
//
// Holders that each have a part and wait for more would wait for ever. So one of them at a time may overdraw the pool,
// as may one that is too large ever to be admitted. The most that is held is the pool, what that one holder needs, and
// each account's allowance.
type Budget struct {
	size int

	mu sync.Mutex // guards the rest, and the counts of the accounts and holders
	// held counts every byte. Used leaves out allowances and the overdraft. Passed is the part of used that was
	// granted out of turn, and slow is the slow accounts' part of the rest.
	held, used, passed, slow int
	overdrawn                *Holder
	waiters                  []*waiter // in order of arrival
	waited                   time.Duration
}

// New returns a pool of size bytes.
func New(size int) *Budget { return &Budget{size: size} }

// Size returns the size of the pool.
func (b *Budget) Size() int { return b.size }

// Largest returns the most that can be admitted without an overdraft.
func (b *Budget) Largest() int { return b.size - b.size/4 }

// Usage is the state of a pool.
type Usage struct {
	Held, Waiting int
	// Waited sums the time of all waits so far.
	Waited time.Duration
}

// Usage returns the state of the pool.
func (b *Budget) Usage() Usage {
	b.mu.Lock()
	defer b.mu.Unlock()
	usage := Usage{Held: b.held, Waiting: len(b.waiters), Waited: b.waited}
	for _, w := range b.waiters {
		usage.Waited += time.Since(w.since)
	}
	return usage
}

// Scarce reports whether some holder waits, or half of the pool is held.
func (b *Budget) Scarce() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.waiters) > 0 || b.held > b.size/2
}

// Account is one connection's part of a pool.
type Account struct {
	budget *Budget
	ctx    context.Context
	// allowance is how much it may hold whatever the pool's state.
	allowance int

	held   atomic.Int64 // written under the lock
	pooled int          // held, less any overdraft
	passed int          // its part of the budget's
	isSlow bool
}

// Account returns a new connection's account, whose waits to begin end with ctx.
func (b *Budget) Account(ctx context.Context, allowance int) *Account {
	return &Account{budget: b, ctx: ctx, allowance: allowance}
}

// Held returns the bytes that all its holders hold.
func (a *Account) Held() int { return int(a.held.Load()) }

// SetSlow says whether the connection waits on a slow broker or a quota.
func (a *Account) SetSlow(slow bool) {
	b := a.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if slow == a.isSlow {
		return
	}
	b.slow -= a.slowCharge()
	a.isSlow = slow
	b.slow += a.slowCharge()
	b.serveWaiters()
}

// charge returns what the account uses of the pool once it has n more bytes.
func (a *Account) charge(n int) int { return max(a.pooled+n-a.allowance, 0) }

// slowCharge returns what the account uses of the slow ones' half.
func (a *Account) slowCharge() int {
	if !a.isSlow {
		return 0
	}
	return max(a.charge(0)-a.passed, 0)
}

// addPooled adds n bytes, of which passed are out of turn.
func (h *Holder) addPooled(n, passed int) {
	a, b := h.account, h.account.budget
	b.used, b.passed, b.slow = b.used+a.charge(n)-a.charge(0), b.passed+passed, b.slow-a.slowCharge()
	a.pooled, a.passed, h.passed = a.pooled+n, a.passed+passed, h.passed+passed
	b.slow += a.slowCharge()
}

// need is a holder's wish for n more bytes.
type need struct {
	holder *Holder
	n      int
	begun  bool
	// aside is true if it overdraws rather than take its turn, and holds up nobody while it cannot.
	aside bool
}

type waiter struct {
	need
	since   time.Time
	granted chan struct{}
}

// queue says which kinds of waiter are ahead of a need.
type queue struct{ begun, heavy, slow bool }

func (q *queue) add(w need, v verdict) {
	q.begun, q.heavy, q.slow = q.begun || w.begun, q.heavy || v == waitForSpace, q.slow || v == waitForShare
}

type verdict uint8

const (
	fromPool verdict = iota
	outOfTurn
	asOverdraft
	waitForSpace // heavy needs behind it wait too, or it would starve
	waitForShare // so do slow needs behind it
	waitAside    // for something that those behind it do not need
)

// judge applies the rules in Budget's comment.
func (b *Budget) judge(want need, ahead queue) verdict {
	v := b.judgeInTurn(want, ahead)
	switch {
	case !want.aside, v <= asOverdraft:
		return v
	case b.overdrawn == nil, b.overdrawn == want.holder:
		return asOverdraft
	}
	return waitAside
}

func (b *Budget) judgeInTurn(want need, ahead queue) verdict {
	a := want.holder.account
	holds := a.charge(want.n)
	more := holds - a.charge(0)
	free := b.size - b.used - more
	tiny := holds <= b.size/256
	light := tiny || holds <= b.size/32 && !a.isSlow
	switch {
	case more == 0, want.begun && free >= min(4*more, b.size/16):
		return fromPool
	case want.begun, want.holder.held+want.n-a.allowance > b.Largest():
		if b.overdrawn == nil || b.overdrawn == want.holder {
			return asOverdraft
		}
		return waitAside
	}
	leave, lane := min(4*holds, b.size/4), b.size/4-b.size/16
	if !light {
		leave = max(leave-b.passed, min(leave, b.size/16))
	}
	if a.isSlow {
		lane = b.size / 16
	}
	passes := light && b.passed+more+holds <= lane // it leaves as much as it holds to lighter ones
	overShare := a.isSlow && (ahead.slow || b.slow > 0 && b.slow+more > b.size/2)
	switch {
	case overShare && !passes:
		return waitForShare
	case !tiny && ahead.begun, ahead.heavy && !passes, free < leave:
		return waitForSpace
	case overShare, ahead.heavy:
		return outOfTurn
	}
	return fromPool
}

// grant reports whether the verdict lets the need be met, and meets it then.
func (b *Budget) grant(want need, v verdict) bool {
	switch a := want.holder.account; {
	case v == outOfTurn, v == fromPool && want.begun && want.holder.passed > 0:
		want.holder.addPooled(want.n, a.charge(want.n)-a.charge(0))
	case v == fromPool:
		want.holder.addPooled(want.n, 0)
	case v == asOverdraft:
		b.overdrawn = want.holder
		want.holder.overdraft += want.n
	default:
		return false
	}
	want.holder.addHeld(want.n)
	return true
}

// try meets a need at once, if it may pass those that wait.
func (b *Budget) try(want need) bool {
	var ahead queue
	for _, w := range b.waiters {
		ahead.add(w.need, b.judge(w.need, queue{}))
	}
	return b.grant(want, b.judge(want, ahead))
}

// rank orders the waiters: work that has begun, then connections that hold nothing, then the rest.
func (w *waiter) rank() int {
	switch {
	case w.begun:
		return 0
	case w.holder.account.charge(0) == 0:
		return 1
	}
	return 2
}

func (b *Budget) serveWaiters() {
	var ahead queue
	for rank := 0; rank <= 2 && len(b.waiters) > 0; rank++ {
		b.waiters = slices.DeleteFunc(b.waiters, func(w *waiter) bool {
			if w.rank() != rank {
				return false
			}
			v := b.judge(w.need, ahead)
			if !b.grant(w.need, v) {
				ahead.add(w.need, v)
				return false
			}
			b.waited += time.Since(w.since)
			close(w.granted)
			return true
		})
	}
}

func (b *Budget) wait(ctx context.Context, want need) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.try(want) {
		return nil
	}
	w := &waiter{want, time.Now(), make(chan struct{})}
	b.waiters = append(b.waiters, w)
	b.serveWaiters() // it may rank above those that it could not pass
	b.mu.Unlock()
	select {
	case <-w.granted:
	case <-ctx.Done():
	}
	b.mu.Lock()
	at := slices.Index(b.waiters, w)
	if at < 0 {
		return nil
	}
	b.waiters, b.waited = slices.Delete(b.waiters, at, at+1), b.waited+time.Since(w.since)
	b.serveWaiters()
	return ctx.Err()
}
