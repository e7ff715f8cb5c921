package split_test

import (
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/split"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// simProxy is one life of the proxy.
type simProxy struct {
	*world
	ledger  *split.Ledger
	repeats split.Repeats
	topic   *limits.Topic
	conns   []*simConn
}

// simConn handles one request at a time, as the broker does.
type simConn struct {
	proxy    *simProxy
	session  *split.Session
	mayWrite bool

	inbox   []*split.Parcel
	answers []split.Answer

	// delivery is nil while the first of inbox goes up whole, as on the proxy's common path.
	delivery *split.Delivery
	flight   *split.Send
	under    limits.Limit
	answer   *split.Answer // on its way back

	throttled bool
}

func newSimProxy(w *world) *simProxy {
	p := &simProxy{world: w, ledger: split.NewLedger(10), topic: limits.NewTable().Topic("events")}
	p.readSettings()
	return p
}

func (p *simProxy) readSettings() {
	if !p.settingsDenied {
		settings := settingsWithLimit(p.limit)
		settings.CreateTime = p.log.AppendTime == 0
		p.topic.Read(p.clock, settings)
	}
}

func (p *simProxy) connect(mayWrite bool) *simConn {
	c := &simConn{proxy: p, session: p.ledger.NewSession(), mayWrite: mayWrite}
	p.conns = append(p.conns, c)
	return c
}

func (p *simProxy) kill() {
	for _, c := range p.conns {
		c.close()
	}
}

func (p *simProxy) busy() bool {
	return slices.ContainsFunc(p.conns, func(c *simConn) bool { return len(c.inbox) > 0 })
}

func (p *simProxy) step() {
	c := p.client.conn
	if p.IntN(3) == 0 {
		c = p.conns[p.IntN(len(p.conns))]
	}
	switch {
	case len(c.inbox) == 0:
	case c.flight == nil:
		if c.send(); c.flight != nil && c.flight.Whole && c.mayWrite {
			p.sentUnsplit(c.flight.Data)
		}
	case c.answer != nil:
		c.take(*c.answer)
	case c.mayWrite:
		c.answer = new(p.append(c.flight.Data))
	case p.IntN(2) == 0:
		c.answer = new(k.Refusal(kerr.TopicAuthorizationFailed))
	default: // a broker closes a connection that has not signed in
		c.close()
	}
}

func (w *world) append(data []byte) (answer split.Answer) {
	defer func() { w.note("    broker: %s", described{data, answer}) }()
	if w.maxSent > 0 && len(data) > w.maxSent {
		panic("a request over the limit")
	}
	f := w.nextAppend
	if w.nextAppend = nil; f == nil || len(data) > w.limit {
		return w.log.Append(data, w.limit)
	}
	switch *f {
	case refusedAfter:
		if answer = w.log.Append(data, w.limit); answer.ErrorCode != 0 {
			return answer
		}
		return k.Refusal([]*kerr.Error{kerr.RequestTimedOut, kerr.NotEnoughReplicasAfterAppend, kerr.NotLeaderForPartition}[w.IntN(3)])
	case permanentError:
		return k.Refusal(kerr.InvalidRecord)
	default:
		return k.Refusal([]*kerr.Error{kerr.NotEnoughReplicas, kerr.NotLeaderForPartition}[w.IntN(2)])
	}
}

func (c *simConn) close() {
	if c.flight != nil && c.answer == nil && c.mayWrite {
		c.proxy.strays = append(c.proxy.strays, c.flight.Data)
	}
	if c.delivery != nil {
		c.delivery.Close()
	}
	c.inbox, c.flight, c.answer, c.delivery = nil, nil, nil, nil
}

func (c *simConn) send() {
	p, parcel := c.proxy, c.inbox[0]
	if p.IntN(4) == 0 {
		p.readSettings()
	}
	c.under = p.topic.Limit(p.clock).Within(p.maxSent, len(parcel.Data))
	_, size, _ := c.under.Measure(parcel.Data, room)
	if c.delivery == nil && c.under.Admits(size) {
		c.session.Sending(parcel)
		c.flight = &split.Send{Data: parcel.Data, Size: size, Whole: true}
		return
	}
	if c.delivery == nil {
		c.delivery = c.session.Deliver(parcel, room)
	}
	send, ok := c.delivery.Next(c.under, size, p.clock)
	if ok && c.throttled {
		c.delivery.Stop("the timeout was spent")
		c.throttled, ok = false, false
	}
	if ok {
		send.Data = slices.Clone(send.Data)
		c.flight = &send
		c.delivery.Prepare(c.under)
		return
	}
	result := c.delivery.Result()
	if result.Recovered {
		p.recovered++
	}
	c.conclude(result.Answer)
}

func (c *simConn) take(answer split.Answer) {
	p, parcel, size := c.proxy, c.inbox[0], c.flight.Size
	c.flight, c.answer = nil, nil
	if answer.ErrorCode == 0 {
		p.topic.Accepted(p.clock, size)
	} else if split.TooLarge(answer.ErrorCode) {
		p.readSettings()
		p.topic.Refused(p.clock, size, c.under)
	}
	settings := p.topic.Limit(p.clock).Settings
	if c.delivery == nil {
		suspicious := settings != nil && settings.CreateTime && split.Suspicious(parcel, &answer)
		if !split.TooLarge(answer.ErrorCode) && !split.OutOfOrder(answer.ErrorCode) && !suspicious {
			c.session.Answered(parcel, &answer)
			c.conclude(answer)
			return
		}
		c.delivery = c.session.Resume(parcel, room, size, c.under)
	}
	c.delivery.Answer(answer, settings)
}

func (c *simConn) conclude(answer split.Answer) {
	c.session.Review(c.inbox[0], &answer)
	if answer.ErrorCode == kerr.MessageTooLarge.Code {
		c.proxy.repeats.TooLarge(c.inbox[0], &answer)
	}
	c.proxy.note("  proxy: %s", described{c.inbox[0].Data, answer})
	c.inbox, c.delivery, c.answers = c.inbox[1:], nil, append(c.answers, answer)
}
