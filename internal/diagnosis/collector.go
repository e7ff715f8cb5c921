package diagnosis

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// collector keeps the findings of a window that matter most.
type collector struct {
	since time.Time
	// most is how many are kept, or 0 for maxFindings.
	most int
	kept []Finding
	// leftOut counts those beyond that. Earlier counts those from before the window, and unended some of those.
	leftOut, earlier, unended int
}

func (c *collector) add(findings []Finding) {
	for _, f := range findings {
		switch {
		case !f.LastSeen.Before(c.since) || f.About == aboutProxy && f.State != Ended:
			c.kept = append(c.kept, f)
		case f.State == Active:
			c.unended++
			fallthrough
		default:
			c.earlier++
		}
	}
	if len(c.kept) >= cmp.Or(c.most, maxFindings)*5/4 {
		c.trim()
	}
}

func (c *collector) trim() {
	slices.SortFunc(c.kept, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.stateOrder(), b.stateOrder()), cmp.Compare(a.Severity, b.Severity), cmp.Compare(a.rank(), b.rank()), b.EndedAt.Compare(a.EndedAt),
			cmp.Compare(a.ClientID, b.ClientID), cmp.Compare(a.Address, b.Address), cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.kindOrder(), b.kindOrder()), cmp.Compare(a.ID, b.ID))
	})
	kept := min(len(c.kept), cmp.Or(c.most, maxFindings))
	c.leftOut, c.kept = c.leftOut+len(c.kept)-kept, c.kept[:kept]
}

func (f *Finding) stateOrder() int { return slices.Index([]string{Active, Contained, Ended}, f.State) }

// rank puts the proxy's own errors before those that they cause, and its warnings after those about traffic.
func (f *Finding) rank() int {
	switch {
	case f.Kind == anotherCluster: // which explains noBroker
		return -1
	case f.About != aboutProxy:
		return 1
	case f.Severity == isError:
		return 0
	}
	return 2
}

// kindOrder puts causes before their consequences.
func (f *Finding) kindOrder() int {
	return slices.Index([]string{
		"oversized_batches", "record_too_large", "records_offloaded", "forged_stub", "records_not_stored", "retry_storm", "unseen_loss", "near_limit", "recompression", "refused_by_kafka_4",
	}, f.Kind)
}

func (c *collector) into(r *Report) {
	c.trim()
	if r.Findings = append(r.Findings[:0], c.kept...); c.leftOut > 0 {
		r.Notes = append(r.Notes, count(c.leftOut, "further finding is", "further findings are")+" left out.")
	}
	if c.earlier > 0 {
		r.Notes = append(r.Notes, fmt.Sprintf("%s last seen before the window, and left out; %s still active.",
			count(c.earlier, "finding was", "findings were"), count(c.unended, "is", "are")))
	}
}
