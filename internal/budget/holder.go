package budget

import "context"

// Holder holds the memory of one piece of work, such as a request. It must not be copied once used.
type Holder struct {
	// BeforeWait, if set, is called before Take waits.
	BeforeWait func()

	account *Account
	// overdraft is the part of held that is beyond the pool, and passed the part that was granted out of turn.
	held, overdraft, passed int
}

// Holder returns a holder that holds nothing yet.
func (a *Account) Holder() Holder { return Holder{account: a} }

// Holder returns a holder with an account of its own.
func (b *Budget) Holder() Holder { return b.Account(context.Background(), 0).Holder() }

// Begin waits until work that takes n bytes is admitted, or the account's context ends.
func (h *Holder) Begin(n int) error {
	return h.account.budget.wait(h.account.ctx, need{holder: h, n: n})
}

// BeginAside is Begin for a holder that has a part already, and may then hold n more for long. If they are not spare it
// overdraws the pool, and it holds up nobody while it waits to.
func (h *Holder) BeginAside(ctx context.Context, n int) error {
	return h.account.budget.wait(ctx, need{holder: h, n: n, aside: true})
}

// Take waits until work that has begun may have n more bytes. Such work cannot always stop half way, so the wait outlasts
// the context. It ends since the holder that overdraws never waits.
func (h *Holder) Take(n int) {
	if h.BeforeWait != nil {
		if h.TryTake(n) {
			return
		}
		h.BeforeWait()
	}
	_ = h.account.budget.wait(context.Background(), need{holder: h, n: n, begun: true})
}

// TryBegin is Begin without the wait.
func (h *Holder) TryBegin(n int) bool { return h.try(need{holder: h, n: n}) }

// TryTake is Take without the wait.
func (h *Holder) TryTake(n int) bool { return h.try(need{holder: h, n: n, begun: true}) }

func (h *Holder) try(want need) bool {
	b := h.account.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.try(want)
}

// Seize holds n more bytes whatever the pool's state, for memory that is bounded in another way.
func (h *Holder) Seize(n int) {
	b := h.account.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.grant(need{holder: h, n: n}, fromPool)
}

// Give gives n bytes back.
func (h *Holder) Give(n int) {
	h.account.budget.mu.Lock()
	defer h.account.budget.mu.Unlock()
	h.give(n)
}

// Keep gives back what is held beyond n bytes.
func (h *Holder) Keep(n int) {
	h.account.budget.mu.Lock()
	defer h.account.budget.mu.Unlock()
	h.give(max(h.held-n, 0))
}

// Release gives everything back.
func (h *Holder) Release() { h.Keep(0) }

// Held returns the bytes held. Only the goroutine that takes and gives may call it.
func (h *Holder) Held() int { return h.held }

func (h *Holder) addHeld(n int) {
	h.held += n
	h.account.held.Add(int64(n))
	h.account.budget.held += n
}

// give ends an overdraft as soon as the pool can cover it, since another holder may be waiting to overdraw.
func (h *Holder) give(n int) {
	if n == 0 {
		return
	}
	b, repaid := h.account.budget, min(n, h.overdraft)
	h.overdraft -= repaid
	h.addHeld(-n)
	h.addPooled(repaid-n, min(h.held-h.overdraft-h.passed, 0))
	if b.overdrawn == h && b.judge(need{holder: h, n: h.overdraft, begun: true}, queue{}) == fromPool {
		h.addPooled(h.overdraft, 0)
		b.overdrawn, h.overdraft = nil, 0
	}
	b.serveWaiters()
}
