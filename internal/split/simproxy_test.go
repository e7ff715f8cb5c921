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

	inbox     []*split.PartitionBatch
	responses []split.Response

	// delivery is nil while the first of inbox goes up whole, as on the proxy's common path.
	delivery *split.Delivery
	flight   *split.Send
	under    limits.Limit
	response *split.Response // on its way back

	throttled bool
}

func newSimProxy(w *world) *simProxy {
	p := &simProxy{world: w, ledger: split.NewLedger(10), topic: limits.NewTable().Topic("events")}
	p.readConfigs()
	return p
}

func (p *simProxy) readConfigs() {
	if !p.configsDenied {
		configs := configsWithLimit(p.limit)
		configs.CreateTime = p.log.AppendTime == 0
		p.topic.Read(p.clock, configs)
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
	case c.response != nil:
		c.take(*c.response)
	case c.mayWrite:
		c.response = new(p.append(c.flight.Data))
	case p.IntN(2) == 0:
		c.response = new(k.Rejection(kerr.TopicAuthorizationFailed))
	default: // a broker closes a connection that has not signed in
		c.close()
	}
}

func (w *world) append(data []byte) (response split.Response) {
	defer func() { w.note("    broker: %s", described{data, response}) }()
	if w.maxSent > 0 && len(data) > w.maxSent {
		panic("a request over the limit")
	}
	f := w.nextAppend
	if w.nextAppend = nil; f == nil || len(data) > w.limit {
		return w.log.Append(data, w.limit)
	}
	switch *f {
	case rejectedAfter:
		if response = w.log.Append(data, w.limit); response.ErrorCode != 0 {
			return response
		}
		return k.Rejection([]*kerr.Error{kerr.RequestTimedOut, kerr.NotEnoughReplicasAfterAppend, kerr.NotLeaderForPartition}[w.IntN(3)])
	case permanentError:
		return k.Rejection(kerr.InvalidRecord)
	default:
		return k.Rejection([]*kerr.Error{kerr.NotEnoughReplicas, kerr.NotLeaderForPartition}[w.IntN(2)])
	}
}

func (c *simConn) close() {
	if c.flight != nil && c.response == nil && c.mayWrite {
		c.proxy.strays = append(c.proxy.strays, c.flight.Data)
	}
	if c.delivery != nil {
		c.delivery.Close()
	}
	c.inbox, c.flight, c.response, c.delivery = nil, nil, nil, nil
}

func (c *simConn) send() {
	p, parcel := c.proxy, c.inbox[0]
	if p.IntN(4) == 0 {
		p.readConfigs()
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
	c.conclude(result.Response)
}

func (c *simConn) take(response split.Response) {
	p, parcel, size := c.proxy, c.inbox[0], c.flight.Size
	c.flight, c.response = nil, nil
	if response.ErrorCode == 0 {
		p.topic.Accepted(p.clock, size)
	} else if split.TooLarge(response.ErrorCode) {
		p.readConfigs()
		p.topic.Rejected(p.clock, size, c.under)
	}
	configs := p.topic.Limit(p.clock).Configs
	if c.delivery == nil {
		suspicious := configs != nil && configs.CreateTime && split.Suspicious(parcel, &response)
		if !split.TooLarge(response.ErrorCode) && !split.OutOfOrder(response.ErrorCode) && !suspicious {
			c.session.Responded(parcel, &response)
			c.conclude(response)
			return
		}
		c.delivery = c.session.Resume(parcel, room, size, c.under)
	}
	c.delivery.Response(response, configs)
}

func (c *simConn) conclude(response split.Response) {
	c.session.Review(c.inbox[0], &response)
	if response.ErrorCode == kerr.MessageTooLarge.Code {
		c.proxy.repeats.TooLarge(c.inbox[0], &response)
	}
	c.proxy.note("  proxy: %s", described{c.inbox[0].Data, response})
	c.inbox, c.delivery, c.responses = c.inbox[1:], nil, append(c.responses, response)
}
