package diagnosis

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// losses sums what failed in a window, by the error's name.
type losses struct {
	notStored, inDoubt map[string]int
	// unsettled is true if records in doubt have had no batch stored behind them, or went with acks=0.
	unsettled bool
	// retried is true if anything failed at all.
	retried bool
}

func (t *trouble) waits() bool {
	return slices.ContainsFunc(t.errors, func(c *errorCount) bool { return c.waiting > 0 })
}

func (l *losses) add(t *trouble, since time.Time) {
	if l.notStored == nil {
		l.notStored, l.inDoubt = map[string]int{}, map[string]int{}
	}
	for _, c := range t.errors {
		sum, found := c.since(since)
		if l.retried = l.retried || found; sum.notStored > 0 {
			l.notStored[c.name()] += sum.notStored
		}
		if sum.inDoubt > 0 {
			l.inDoubt[c.name()] += sum.inDoubt
			l.unsettled = l.unsettled || c.waiting > 0 || t.acks0
		}
	}
}

func total(byError map[string]int) (records int) {
	for _, n := range byError {
		records += n
	}
	return records
}

func (l *losses) isEmpty() bool { return len(l.notStored)+len(l.inDoubt) == 0 }

// into gives a finding its counts, and the severity that follows from them.
func (l *losses) into(f *Finding) {
	f.RecordsNotStored, f.RecordsInDoubt, f.Severity = total(l.notStored), total(l.inDoubt), isWarning
	if f.RecordsNotStored > 0 || l.unsettled {
		f.Severity = isError
	}
	if !l.isEmpty() {
		f.Errors = maps.Clone(l.notStored)
	}
	for name, n := range l.inDoubt {
		f.Errors[name] += n
	}
}

// String says what became of the records, or nothing if none failed.
func (l *losses) String() string {
	say := func(byError map[string]int, one, many string) string {
		if len(byError) == 0 {
			return ""
		}
		names := slices.Sorted(maps.Keys(byError))
		for i := 0; len(names) > 1 && i < len(names); i++ {
			names[i] = fmt.Sprint(byError[names[i]], " with ", names[i])
		}
		return fmt.Sprintf("%s: %s.", count(total(byError), one, many), enumerated(names))
	}
	if l.isEmpty() && l.retried {
		return "The records that failed were stored when they came again."
	}
	return sentences(say(l.notStored, "record was not stored", "records were not stored"), say(l.inDoubt, "record may or may not be stored", "records may or may not be stored"))
}
