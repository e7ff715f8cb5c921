package diagnosis

import (
	"fmt"

	"github.com/batchfit/batchfit/internal/observe"
)

// This file holds the one finding for the failures that there is no room to follow.

func (e *Engine) noteUnfollowed(b *observe.Batch, failure observe.Failure) {
	if failure.Records > 0 {
		e.unfollowed.recur(b.Time, (&failedBatch{inDoubt: failure.InDoubt}).asTally(failure.Records))
	}
}

func (e *Engine) unfollowedLosses(w window) []Finding {
	s := &e.unfollowed
	if len(s.timeline) == 0 {
		return nil
	}
	sum, _ := s.since(w.since)
	f := Finding{
		Kind: "records_not_stored", Title: "Records of further clients fail", Severity: isError, State: Active, FirstSeen: s.timeline[0].first(), LastSeen: s.lastAt,
		RecordsNotStored: sum.notStored, RecordsInDoubt: sum.inDoubt,
		Evidence: fmt.Sprintf("There are too many clients, topics or findings to follow. Of the rest, %s failed; a resend counts again.", count(sum.failed(), "record", "records")),
		Options:  []Option{step(inProxy, "find the clients and their errors with \"batchfit tail\", or in batchfit's log").noting("With --memory of 512MiB it follows the most.")},
	}
	if end := s.lastAt.Add(healthyFor); !end.After(w.now) {
		f.State, f.EndedAt = Ended, end
	}
	return []Finding{f.complete("unfollowed")}
}
