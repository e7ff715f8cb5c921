package proxy

import (
	"slices"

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

// mend answers the held requests in order. The first of them met an answer that the proxy did not expect.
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
			if code := pt.result.Response.ErrorCode; split.Stored(code) || split.InDoubt(code) {
				m.lastStored[pt.Partition] = position
			}
		}
	}
	for position, r := range held {
		if err == nil {
			err = c.mendRequest(r, position, &m)
		}
		c.finish(r, &c.workerRoom)
	}
	return err
}

func (c *conn) mendRequest(r *request, position int, m *mending) error {
	p := r.produce
	if p == nil {
		return c.relayHeld(r)
	}
	replies, rejections := map[*part]reply{}, map[*part]split.Response{}
	if !slices.ContainsFunc(p.parts, func(pt part) bool { return pt.unsettled }) { // nothing is sent again, but the limits are brought up to date
		for i := range p.parts {
			if pt := &p.parts[i]; pt.responded {
				replies[pt] = reply{pt.result.Response, pt.size}
				delete(m.mended, pt.Partition)
			}
		}
		if err := c.takeReplies(r, replies); err != nil {
			return err
		}
		return c.relayHeld(r)
	}
	if slices.ContainsFunc(p.parts, func(pt part) bool { return !pt.responded }) {
		return c.fail(observe.BadResponse, errPartitionLeftOut)
	}

	var resent []*part
	for i := range p.parts {
		pt := &p.parts[i]
		response, overtaken, mended := pt.result.Response, m.lastStored[pt.Partition] > position, m.mended[pt.Partition]
		if delete(m.mended, pt.Partition); !pt.unsettled {
			replies[pt] = reply{response, pt.size}
			continue
		}
		if split.TooLarge(response.ErrorCode) && overtaken {
			rejections[pt] = response
		}
		switch {
		case split.OutOfOrder(response.ErrorCode) && mended:
			c.session.Responded(&pt.PartitionBatch, &response)
			pt.delivery = c.session.Deliver(&pt.PartitionBatch, &c.workerRoom)
		case split.TooLarge(response.ErrorCode) && overtaken && pt.Batch.ProducerID < 0:
			replies[pt] = reply{response, pt.size}
		default:
			// An overtaken batch that is idempotent cannot be stored out of order, and may be stored already.
			pt.delivery = c.session.Resume(&pt.PartitionBatch, &c.workerRoom, pt.size, pt.limit)
			replies[pt] = reply{response, pt.size}
		}
		resent = append(resent, pt)
	}
	err := c.takeReplies(r, replies)
	if err == nil {
		err = c.sendRounds(r)
	}
	if c.endDeliveries(p); err != nil {
		return err
	}
	for _, pt := range resent {
		code := pt.result.Response.ErrorCode
		m.mended[pt.Partition] = split.Stored(code)
		if rejection, overtaken := rejections[pt]; overtaken && pt.result.Pieces == 0 && (split.TooLarge(code) || split.OutOfOrder(code)) {
			pt.result.Response = rejection
			pt.result.Unsplittable = "a later batch of the partition was already stored, so sending this one again would reorder"
		}
	}
	c.conclude(r)
	return nil
}

func (c *conn) relayHeld(r *request) error {
	if err := c.relay(r, &c.workerRoom, false); err != nil {
		return c.fail(observe.BadResponse, err)
	}
	return nil
}
