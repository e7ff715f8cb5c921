package proxy

import (
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

var errPartitionLeftOut = errors.New("the broker's answer to Produce leaves out a partition")

// round is one Produce request that the worker sends: for some of the parts, a piece or the whole batch.
type round map[*part]split.Send

// deliverNew delivers a request of which nothing has been sent, and answers it.
func (c *conn) deliverNew(r *request) error {
	p := r.produce
	p.sentAt = time.Time{}
	for i := range p.parts {
		switch pt := &p.parts[i]; {
		case c.proxy.config.Mode == config.Split:
			pt.delivery = c.session.Deliver(&pt.Parcel, &c.workerRoom)
		case pt.limit.Exceeds(pt.size.Least):
			pt.rejected, pt.answered = true, true
			pt.result.Answer = split.Failure(kerr.MessageTooLarge.Code,
				fmt.Sprintf("the batch has %d bytes, and the limit is %d (%s)", pt.size.Bytes, pt.limit.Bytes, pt.limit.Source))
		}
	}
	return c.deliver(r)
}

// deliver sends rounds until every part has its answer, and gives those to the client. One round is in flight at
// a time, since pipelined pieces could leave a hole.
func (c *conn) deliver(r *request) error {
	err := c.sendRounds(r)
	if r.produce.endDeliveries(); err == nil {
		c.conclude(r)
	}
	return err
}

func (p *produce) endDeliveries() {
	for i := range p.parts {
		if pt := &p.parts[i]; pt.delivery != nil {
			pt.delivery.Close()
			pt.result, pt.answered, pt.delivery = pt.delivery.Result(), pt.delivery.Done(), nil
		}
	}
}

// conclude tells the client what became of a request whose deliveries have ended.
func (c *conn) conclude(r *request) {
	c.review(r)
	switch {
	case r.expectsAnswer():
		c.respondMerged(r)
	case r.produce.lostLeader():
		// A closed connection is the only way to make a client with acks=0 look for the new leader.
		c.stopReading()
	}
}

func (c *conn) sendRounds(r *request) error {
	p := r.produce
	for {
		sends := p.nextRound(&c.workerRoom, time.Now())
		if len(sends) == 0 {
			return nil
		}
		if reason := c.waitToSend(r, sends); reason != "" {
			for pt := range sends {
				pt.delivery.Stop(reason)
			}
			continue
		}
		if err := c.sendRound(r, sends); err != nil || p.sentBlind {
			return err
		}
	}
}

func (p *produce) nextRound(room *room, now time.Time) round {
	sends := round{}
	for i := range p.parts {
		switch pt := &p.parts[i]; {
		case pt.delivery != nil && !pt.delivery.Opened() && room.isFull(): // it waits for a later round
		case pt.delivery != nil && !pt.delivery.Done():
			pt.measure(room, now)
			if send, ok := pt.delivery.Next(pt.limit, pt.size, now); ok {
				sends[pt] = send
			}
		case pt.delivery == nil && !pt.answered:
			sends[pt] = split.Send{Data: pt.Data, Size: pt.size, Whole: true}
		}
	}
	return sends
}

// waitToSend waits out a quota throttle, and returns the reason if the round must not be sent. What is sent to a
// muted broker is stored later even if the client has given up by then, perhaps in its next transaction.
func (c *conn) waitToSend(r *request, sends round) (reason string) {
	p := r.produce
	if c.proxy.config.Mode != config.Split || p.sentAt.IsZero() && sends.allWhole() {
		return "" // no more than the client itself sent
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	gone := func() bool { return c.clientGone && r.expectsAnswer() }
	until := c.mutedUntil
	deadline, limited := p.deadline()
	if limited && deadline.Before(until) {
		until = deadline
	}
	c.waitUntil(until, gone)
	switch {
	case gone():
		c.abandoned = true
		return "the client left"
	case limited && !time.Now().Before(deadline):
		return fmt.Sprintf("the request's timeout of %d ms was spent", p.request.TimeoutMillis)
	}
	return ""
}

// deadline returns when the request's timeout is spent. With acks=0 nobody would retry, so there is none.
func (p *produce) deadline() (deadline time.Time, limited bool) {
	return p.sentAt.Add(p.patience()), p.request.Acks != 0 && p.request.TimeoutMillis > 0 && !p.sentAt.IsZero()
}

func (sends round) allWhole() bool {
	for _, send := range sends {
		if !send.Whole {
			return false
		}
	}
	return true
}

func (c *conn) sendRound(r *request, sends round) error {
	p := r.produce
	req, bytes := p.requestFor(sends)
	if req.Acks == 0 && c.proxy.config.Mode == config.Split {
		req.Acks = 1 // a refusal would otherwise close the connection, and lose every request behind it
	}
	sentAt := time.Now()
	if deadline, limited := p.deadline(); limited {
		req.TimeoutMillis = int32(max(deadline.Sub(sentAt).Milliseconds(), 1))
	}
	if p.sentAt.IsZero() {
		p.sentAt = sentAt
	}
	out := buffer.Get(bytes)
	defer out.Release()
	out.B = protocol.AppendRequest(out.B, p.header, req)

	if req.Acks == 0 {
		c.update(func() { c.blindAt = sentAt })
		err := c.writeToBroker(out.B)
		p.sentBlind = err == nil
		return err
	}
	answer, err := c.exchange(r, r.key, r.version, out.B)
	if err != nil {
		return err
	}
	// The decoded answers can point into the frame, so the garbage collector gets it and not the pool.
	if err := c.decodeAnswers(p, answer.B, sentAt, time.Now()); err != nil {
		return c.fail(observe.BadResponse, err)
	}
	return c.takeRound(r, sends)
}

// requestFor returns the client's request with only what a round sends, and about how many bytes that takes.
func (p *produce) requestFor(sends round) (req *kmsg.ProduceRequest, bytes int) {
	const fixedFields, fieldsOfPart = 64, 32
	req, bytes = new(p.request), len(p.header)+fixedFields
	req.Topics = nil
	var last partName
	for i := range p.parts {
		name := p.parts[i].name
		send, ok := sends[&p.parts[i]]
		if !ok {
			continue
		}
		if len(req.Topics) == 0 || !name.sameTopic(last) {
			req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{Topic: name.topic, TopicID: name.topicID})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.ProduceRequestTopicPartition{Partition: name.index, Records: send.Data})
		bytes += len(name.topic) + fieldsOfPart + len(send.Data)
		last = name
	}
	return req, bytes
}

// reply is the broker's answer to a batch or piece of a size.
type reply struct {
	split.Answer
	size limits.Size
}

// takeRound hands the answers of a round to its parts.
func (c *conn) takeRound(r *request, sends round) error {
	now := time.Now()
	replies := make(map[*part]reply, len(sends))
	for pt, answer := range r.produce.answers() {
		if send, ok := sends[pt]; ok {
			pt.note(answer, send.Size, now)
			replies[pt] = reply{answer, send.Size}
		}
	}
	if len(replies) < len(sends) {
		return c.fail(observe.BadResponse, errPartitionLeftOut)
	}
	return c.takeReplies(r, replies)
}

// takeReplies first reads again the settings that the replies cast doubt on.
func (c *conn) takeReplies(r *request, replies map[*part]reply) error {
	under := map[*part]limits.Limit{}
	for pt, reply := range replies {
		if split.TooLarge(reply.ErrorCode) && reply.size.Bytes < pt.limit.Refused || pt.mayBeDuplicate(&reply.Answer) {
			under[pt] = pt.limit
		}
	}
	if len(under) > 0 {
		err := c.refresh(r, func(pt *part) time.Duration {
			if _, doubted := under[pt]; doubted {
				return 0
			}
			return limits.Routine
		})
		if err != nil {
			return err
		}
	}
	now := time.Now()
	for pt, reply := range replies {
		if limit, doubted := under[pt]; doubted && split.TooLarge(reply.ErrorCode) {
			pt.topic.Refused(now, reply.size, limit)
		}
		if pt.delivery != nil {
			pt.delivery.Answer(reply.Answer, pt.limit.Settings)
		} else {
			pt.result.Answer, pt.answered = reply.Answer, true
		}
	}
	return nil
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
