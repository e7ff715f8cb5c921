package proxy

import (
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/split"
)

// deliver takes a request of which nothing has been sent to the broker, and answers it.
func (c *conn) deliver(r *request) error {
	p := r.produce
	p.sentAt = time.Time{}
	for i := range p.parts {
		c.plan(&p.parts[i])
	}
	err := c.sendRounds(r)
	if c.endDeliveries(p); err == nil {
		c.conclude(r)
	}
	return err
}

// plan gives a part its answer or its delivery. With neither, it goes up whole, once.
func (c *conn) plan(pt *part) {
	switch {
	case pt.unreadable != nil:
		pt.result.Response, pt.responded, pt.rejected = split.Failure(pt.unreadable.Code, pt.unreadable.Reason), true, true
		pt.result.Unsplittable = pt.unreadable.Reason
	case pt.mode == config.Reject && pt.limit.Exceeds(pt.size.Least):
		reason := fmt.Sprintf("the batch has %d bytes, and the limit is %d (%s)", pt.size.Bytes, pt.limit.Bytes, pt.limit.Source)
		pt.result.Response, pt.responded, pt.rejected = split.Failure(kerr.MessageTooLarge.Code, reason), true, true
	case pt.mode == config.Split:
		if pt.result.Response, pt.ended = c.proxy.repeats.Hopeless(&pt.PartitionBatch); pt.ended {
			pt.responded, pt.result.Unsplittable = true, "it keeps timing out half stored"
			return
		}
		pt.delivery = c.session.Deliver(&pt.PartitionBatch, &c.workerRoom)
	}
}

func (c *conn) endDeliveries(p *produce) {
	for i := range p.parts {
		if pt := &p.parts[i]; pt.delivery != nil {
			pt.delivery.Close()
			pt.result, pt.responded, pt.delivery = pt.delivery.Result(), pt.delivery.Done(), nil
			if p.request.Acks != 0 {
				c.proxy.repeats.Delivered(&pt.PartitionBatch, &pt.result, pt.responded)
			}
		}
	}
}

// conclude tells the client what became of a request whose deliveries have ended.
func (c *conn) conclude(r *request) {
	c.review(r)
	switch {
	case r.expectsResponse():
		c.respondMerged(r, &c.workerRoom)
	case r.produce.lostLeader():
		// A closed connection is the only way to make a client with acks=0 look for the new leader.
		c.stopReading()
	}
}

// lostLeader reports whether a batch failed in a way that fresh metadata may cure.
func (p *produce) lostLeader() bool {
	for i := range p.parts {
		for _, code := range p.parts[i].brokerErrors {
			if kerr.IsRetriable(kerr.ErrorForCode(code)) && code != kerr.CorruptMessage.Code {
				return true
			}
		}
	}
	return false
}
