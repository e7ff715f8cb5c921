package proxy

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

var errPartitionLeftOut = errors.New("the broker's answer to Produce leaves out a partition")

// send is a piece of a part's batch, or all of it.
type send struct {
	part *part
	split.Send
}

// round is what the worker sends next: at most one send for each part, in the parts' order.
type round []send

// sendRounds goes on until every part has its answer. One request is in flight at a time, since pipelined pieces
// could leave a hole.
func (c *conn) sendRounds(r *request) error {
	p := r.produce
	for !p.sentBlind {
		sends := p.nextRound(&c.workerRoom, time.Now())
		if len(sends) == 0 {
			break
		}
		for len(sends) > 0 {
			n := p.fitInRequest(sends, int(c.proxy.config.MaxRequestSize))
			p.regrouped = p.regrouped || n < len(sends)
			if reason := c.waitToSend(r, sends[:n]); reason != "" {
				sends.stop(reason)
				break
			}
			if err := c.sendRequest(r, sends[:n]); err != nil {
				return err
			}
			sends = sends[n:]
		}
	}
	return nil
}

func (p *produce) nextRound(room *room, now time.Time) round {
	var sends round
	for i := range p.parts {
		switch pt := &p.parts[i]; {
		case pt.delivery == nil && !pt.responded:
			sends = append(sends, send{pt, split.Send{Data: pt.Data, Size: pt.size, Whole: true}})
		case pt.delivery == nil || pt.delivery.Done():
		case !pt.delivery.Opened() && room.isFull(): // it waits for a later round
		default:
			pt.measure(room, now)
			if next, ok := pt.delivery.Next(pt.limit, pt.size, now); ok {
				sends = append(sends, send{pt, next})
			}
		}
	}
	return sends
}

func (sends round) stop(reason string) {
	for _, s := range sends {
		if s.part.delivery != nil {
			s.part.delivery.Stop(reason)
		} else {
			s.part.result.Response, s.part.responded = split.TimedOut(reason), true
		}
	}
}

// fixedBytes and partBytes bound from above what a request takes beside its batches, at any version.
func (p *produce) fixedBytes() int {
	const lengthAcksTimeoutCountAndTags = 24
	bytes := len(p.header) + lengthAcksTimeoutCountAndTags
	if p.request.TransactionID != nil {
		bytes += len(*p.request.TransactionID)
	}
	p.request.UnknownTags.Each(func(_ uint32, value []byte) { bytes += 10 + len(value) })
	return bytes
}

func (pt *part) partBytes() int {
	const idCountIndexLengthAndTags = 32
	return len(pt.name.topic) + idCountIndexLengthAndTags
}

// fitInRequest returns how many of the sends go in the next request: at least one, and all if limit is 0.
func (p *produce) fitInRequest(sends round, limit int) int {
	bytes := p.fixedBytes()
	for i, s := range sends {
		if bytes += s.part.partBytes() + len(s.Data); limit > 0 && bytes > limit && i > 0 {
			return i
		}
	}
	return len(sends)
}

// waitToSend waits out a quota throttle, and returns the reason if the sends must not go. What is sent to a muted
// broker is stored later even if the client has given up by then, perhaps in its next transaction.
func (c *conn) waitToSend(r *request, sends round) (reason string) {
	p := r.produce
	if p.sentAt.IsZero() && !slices.ContainsFunc(sends, func(s send) bool { return !s.Whole }) {
		return "" // no more than the client itself sent
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	gone := func() bool { return c.clientGone && r.expectsResponse() }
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

func (c *conn) sendRequest(r *request, sends round) error {
	p := r.produce
	req, _ := p.requestFor(sends)
	if req.Acks == 0 && p.maySplit {
		req.Acks = 1 // a refusal would otherwise close the connection, and lose every request behind it
	}
	sentAt := time.Now()
	if deadline, limited := p.deadline(); limited {
		req.TimeoutMillis = int32(max(deadline.Sub(sentAt).Milliseconds(), 1))
	}
	if p.sentAt.IsZero() {
		p.sentAt = sentAt
	}
	frame, bytes := protocol.ProduceFrame(p.header, req)

	if req.Acks == 0 {
		if err := c.renewSession(r); err != nil {
			return err
		}
		c.update(func() { c.blindAt, c.blind = sentAt, lostProduce{req.Version, bytes} })
		err := c.writeToBroker(frame...)
		p.sentBlind = err == nil
		return err
	}
	own, err := c.sendOwn(r, kmsg.Produce, req.Version, frame...)
	if err != nil {
		return err
	}
	for _, s := range sends {
		if s.part.delivery != nil {
			s.part.delivery.Prepare(s.part.limit)
		}
	}
	response, err := c.ownResponse(own)
	if err != nil {
		return err
	}
	// The decoded answers can point into the frame, so the garbage collector gets it and not the pool.
	if err := c.decodeResponses(p, response.B, sentAt, time.Now()); err != nil {
		return c.fail(observe.BadResponse, err)
	}
	return c.takeRound(r, sends)
}

// requestFor returns the client's request with only the given sends, and at most how many bytes it takes.
func (p *produce) requestFor(sends round) (req *kmsg.ProduceRequest, bytes int) {
	req, bytes = new(p.request), p.fixedBytes()
	req.Topics = nil
	for i, s := range sends {
		name := s.part.name
		if i == 0 || !name.sameTopic(sends[i-1].part.name) {
			req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{Topic: name.topic, TopicID: name.topicID})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.ProduceRequestTopicPartition{Partition: name.index, Records: s.Data})
		bytes += s.part.partBytes() + len(s.Data)
	}
	return req, bytes
}

// reply is the broker's answer to a batch or piece of a size.
type reply struct {
	split.Response
	size limits.Size
}

// takeRound hands the answers of a round to its parts.
func (c *conn) takeRound(r *request, sends round) error {
	now := time.Now()
	sizes, replies := make(map[*part]limits.Size, len(sends)), make(map[*part]reply, len(sends))
	for _, s := range sends {
		sizes[s.part] = s.Size
	}
	for pt, response := range r.produce.responses() {
		if size, ok := sizes[pt]; ok {
			pt.note(response, size, now)
			replies[pt] = reply{response, size}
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
		if split.TooLarge(reply.ErrorCode) && reply.size.Bytes < pt.limit.Rejected || pt.mayBeDuplicate(&reply.Response) {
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
			pt.topic.Rejected(now, reply.size, limit)
		}
		if pt.delivery != nil {
			pt.delivery.Response(reply.Response, pt.limit.Configs)
		} else {
			pt.result.Response, pt.responded = reply.Response, true
		}
	}
	return nil
}
