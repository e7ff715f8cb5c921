package usage

import (
	"cmp"
	"slices"
	"time"
)

// maxPeriods bounds the record of a proxy that keeps restarting.
const maxPeriods = 200

// periods are in order, and do not overlap.
type periods []Period

func (p Period) length() time.Duration { return p.To.Sub(p.From) }

// with returns the union. Beyond maxPeriods it drops the shortest before the latest, so the time watched is never overstated.
func (ps periods) with(more ...Period) periods {
	all := slices.Concat(ps, more)
	slices.SortFunc(all, byStart)
	union := all[:0]
	for _, p := range all {
		switch last := len(union) - 1; {
		case p.length() < 0:
		case last >= 0 && !p.From.After(union[last].To):
			union[last].To = later(union[last].To, p.To)
		default:
			union = append(union, p)
		}
	}
	if excess := len(union) - maxPeriods; excess > 0 {
		slices.SortFunc(union[:len(union)-1], byLength)
		union = slices.Clone(union[excess:])
		slices.SortFunc(union, byStart)
	}
	return union
}

func byLength(a, b Period) int { return cmp.Compare(a.length(), b.length()) }

func byStart(a, b Period) int { return a.From.Compare(b.From) }

// within returns the parts that lie in a window.
func (ps periods) within(from, to time.Time) periods {
	parts := periods{}
	for _, p := range ps {
		if p = (Period{later(p.From, from), earlier(p.To, to)}); p.length() >= 0 {
			parts = append(parts, p)
		}
	}
	return parts
}

func (ps periods) total() (sum time.Duration) {
	for _, p := range ps {
		sum += p.length()
	}
	return sum
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}

// stamp returns a time as it is stored. That drops the monotonic clock, which other processes do not share.
func stamp(t time.Time) time.Time { return t.UTC().Truncate(time.Millisecond) }
