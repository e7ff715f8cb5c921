package capture

import "github.com/batchfit/batchfit/internal/observe"

// closings counts the connections that a broker closed on a large Produce request.
type closings struct {
	count, smallest, largestResponded int
	latest                            observe.Client
}

func (c *closings) note(who observe.Client, bytes int) {
	if bytes < observe.SmallestSuspectRequest || bytes <= c.largestResponded {
		return
	}
	if c.count++; c.smallest == 0 || bytes < c.smallest {
		c.smallest = bytes
	}
	c.latest = who
}

func (c *closings) report(r *reader) {
	if c.count >= observe.SuspectClosings && c.smallest > c.largestResponded {
		r.engine.RequestsRejected(c.latest, c.count, c.smallest, r.now)
	}
}
