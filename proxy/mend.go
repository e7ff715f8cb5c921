package proxy

import (
	"slices"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
)

// mending is the state of one pass over the held requests.
type mending struct {
	// lastStored holds, for each partition, the position of the last held request whose batch is, or may be, in
	// the log. A batch before it cannot be sent again without reordering.
	lastStored map[split.Partition]int
	// mended holds the partitions whose latest batch was refused at first and is now stored.
	mended map[split.Partition]bool
}

// mend answers the held requests in order. The first of them met a refusal that the proxy did not expect.
func (c *conn) mend(held []*request) (err error) {
	if len(held) == 0 {
		return nil
	}
	m := mending{lastStored: map[split.Partition]int{}, mended: map[split.Partition]bool{}}
	for position, r := range held {
		if r.produce == nil {
			continue
		}
		for i := range r.produce.parts {
			pt := &r.produce.parts[i]
			if code := pt.result.Answer.ErrorCode; split.Stored(code) || split.InDoubt(code) {
				m.lastStored[pt.partition()] = position
			}
		}
	}
	for position, r := range held {
		if err == nil {
			err = c.mendRequest(r, position, &m)
		}
		c.finish(r)
	}
	return err
}

func (c *conn) mendRequest(r *request, position int, m *mending) error {
	p := r.produce
	if p == nil {
		return c.relayHeld(r)
	}
	resend := c.proxy.config.Mode == config.Split && !p.repeatsPartition() &&
		!slices.ContainsFunc(p.parts, func(pt part) bool { return !pt.answered })
	refused := map[*part]limits.Size{}
	var resent []*part
	for i := range p.parts {
		pt := &p.parts[i]
		code, overtaken := pt.result.Answer.ErrorCode, m.lastStored[pt.partition()] > position
		if split.TooLarge(code) {
			refused[pt] = pt.size
		}
		switch {
		case !resend:
		case split.TooLarge(code) && overtaken:
			pt.result.Unsplittable = "a later batch of the partition was already stored, so sending this one again would reorder"
		case split.TooLarge(code):
			pt.delivery = split.Resume(pt.data, pt.size, pt.limit)
			pt.delivery.Answer(pt.result.Answer)
		case split.OutOfOrder(code) && m.mended[pt.partition()] && !overtaken:
			pt.delivery = split.NewDelivery(pt.data)
		}
		if pt.delivery != nil {
			resent = append(resent, pt)
		}
		delete(m.mended, pt.partition())
	}
	if err := c.learnFromRefusals(r, refused); err != nil {
		return err
	}
	if !resend {
		return c.relayHeld(r)
	}
	err := c.deliver(r)
	for _, pt := range resent {
		m.mended[pt.partition()] = split.Stored(pt.result.Answer.ErrorCode)
	}
	return err
}

func (c *conn) relayHeld(r *request) error {
	if err := c.relay(r); err != nil {
		return c.fail(observe.BadResponse, err)
	}
	return nil
}
