package diagnosis

import (
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

type tally struct {
	batches, records, bytes int
	// notStored and inDoubt count records, and go down again when a retry stores them.
	notStored, inDoubt int
}

func tallyOf(b *observe.Batch) tally { return tally{batches: 1, records: b.Records, bytes: b.Bytes} }

// count is add(tallyOf(b)) without the copies, for the path of every batch.
func (t *tally) count(b *observe.Batch) {
	t.batches, t.records, t.bytes = t.batches+1, t.records+b.Records, t.bytes+b.Bytes
}

func (t *tally) add(other tally) {
	t.batches, t.records, t.bytes = t.batches+other.batches, t.records+other.records, t.bytes+other.bytes
	t.notStored, t.inDoubt = t.notStored+other.notStored, t.inDoubt+other.inDoubt
}

func (t tally) failed() int { return t.notStored + t.inDoubt }

// span is what was counted from one time to another, both in Unix milliseconds.
type span struct {
	from, to int64
	tally
}

func (s span) first() time.Time { return time.UnixMilli(s.from) }
func (s span) last() time.Time  { return time.UnixMilli(s.to) }

// timeline keeps counts over time in a few spans, which are the longer the further back they lie. So a report can have a
// window, in bounded memory.
type timeline []span

// How many spans the totals have, and how many a finding.
const totalSpans, findingSpans = 128, 12

func (l *timeline) add(at time.Time, counts tally, most int) { l.spanAt(at, most).add(counts) }

// spanAt returns the latest span, once it reaches to that time.
func (l *timeline) spanAt(at time.Time, most int) *span {
	const shortestSpan = 1000
	now := at.UnixMilli()
	if n := len(*l); n == 0 || now-(*l)[n-1].from >= shortestSpan {
		if n == most {
			l.thin(now)
		}
		*l = append(*l, span{from: now, to: now})
	}
	latest := &(*l)[len(*l)-1]
	latest.to = max(latest.to, now)
	return latest
}

// thin joins the two neighbours that together are shortest for their age.
func (l *timeline) thin(now int64) {
	spans, best, least := *l, 0, 2.0
	for i := range len(spans) - 1 {
		if share := float64(spans[i+1].to-spans[i].from) / float64(now-spans[i].from); share < least {
			best, least = i, share
		}
	}
	spans[best].to = spans[best+1].to
	spans[best].add(spans[best+1].tally)
	*l = slices.Delete(spans, best+1, best+2)
}

// amend corrects the counts that were added at a time.
func (l timeline) amend(at time.Time, change tally) {
	i := slices.IndexFunc(l, func(s span) bool { return s.to >= at.UnixMilli() })
	if i >= 0 {
		l[i].add(change)
	}
}

// since sums the spans that reach into a window. The result starts before the window if its first span does.
func (l timeline) since(start time.Time) (sum span, found bool) {
	for _, s := range l {
		if start.IsZero() || s.to >= start.UnixMilli() {
			if !found {
				sum.from, found = s.from, true
			}
			sum.to = s.to
			sum.add(s.tally)
		}
	}
	return sum, found
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// earlier ignores a time that is zero.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
