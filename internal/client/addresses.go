package client

import (
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/protocol"
)

// This file holds the handlers that replace brokers' addresses. A response that can be large is never decoded whole.

// routeID is the client id of a request, as far as firstClientID reads it.
func routeID(r *produce.Request) string { return r.ClientID[:min(len(r.ClientID), observe.MaxText)] }

func rewriteAddresses(c *Conn, r *produce.Request, _ time.Time) (kmsg.Response, error) {
	resp := r.Key.Response()
	resp.SetVersion(r.Version)
	if err := protocol.DecodeResponse(r.Response.B, resp); err != nil || !c.route.Rewrite(routeID(r), resp) {
		return nil, err
	}
	return resp, nil
}

func editMetadata(c *Conn, r *produce.Request) error {
	length, ok := protocol.MetadataHeadLength(r.Response.B, r.Version)
	if !ok {
		return cutShort(r)
	}
	head, missesBroker, err := rewriteMetadataHead(c, r, r.Response.B[:length])
	if err == nil {
		protocol.PassMetadataTopics(&heldFrame{kbin.Reader{Src: r.Response.B[length:]}}, r.Version, c.shared.Produce.Topics.Overhear)
		r.Response.Grow(len(head) - length)
		r.Response.B = slices.Replace(r.Response.B, 0, length, head...)
	}
	if missesBroker {
		c.noteLeaders(r)
	}
	return err
}

func streamMetadata(c *Conn, r *produce.Request, relay *frame.Relay) error {
	relay.ReplaceHead(
		func(start []byte) (int, bool) { return protocol.MetadataHeadLength(start, r.Version) },
		func(head []byte) ([]byte, error) {
			head, _, err := rewriteMetadataHead(c, r, head)
			if err != nil {
				c.failWith(observe.BadResponse, err)
			}
			return head, err
		})
	protocol.PassMetadataTopics(relay, r.Version, c.shared.Produce.Topics.Overhear)
	return nil
}

func rewriteMetadataHead(c *Conn, r *produce.Request, head []byte) (_ []byte, missesBroker bool, err error) {
	head, err = protocol.RewriteMetadataHead(head, r.Version, func(resp *kmsg.MetadataResponse) error {
		err := c.route.Admit(resp.ClusterID)
		if err == nil {
			c.route.Rewrite(routeID(r), resp)
			missesBroker = c.noteTold(resp)
			c.confirmAgain()
		}
		return err
	})
	return head, missesBroker && err == nil, err
}

// confirmAgain lets the route learn of brokers that have joined or moved, where only a client's connection can ask for them. A
// request in the middle of a re-authentication would end the connection.
func (c *Conn) confirmAgain() {
	if !c.route.NeedsConfirming() || c.sasl.underWay.Load() {
		return
	}
	if request := c.brokersRequest.Swap(nil); request != nil {
		go c.guard(func() {
			defer c.brokersRequest.Store(request)
			var metadata kmsg.MetadataResponse
			if c.brokerLink.Load().Ask(request, &metadata) == nil && c.route.Confirm(&metadata) != nil {
				c.Stop()
			}
		})
	}
}

// tailed is a response whose records come first, and its addresses last.
type tailed struct {
	passBody func(s protocol.Stream, version int16)
	// emptyTail is the length of a tail without addresses or tagged fields.
	emptyTail int
	// rewrite keeps the length of the tail, since that of a streamed response has been sent by then.
	rewrite func(c *Conn, r *produce.Request, tail []byte) error
}

var (
	fetched = tailed{func(s protocol.Stream, _ int16) { protocol.PassFetchBody(s) }, 1, func(c *Conn, r *produce.Request, tail []byte) error {
		return protocol.RewriteFetchTags(tail, r.Version, func(resp *kmsg.FetchResponse) { c.route.Rewrite(routeID(r), resp) })
	}}
	shareFetch = tailed{protocol.PassShareFetchBody, 2, func(c *Conn, r *produce.Request, tail []byte) error {
		return protocol.RewriteShareFetchTail(tail, r.Version, func(resp *kmsg.ShareFetchResponse) { c.route.Rewrite(routeID(r), resp) })
	}}
)

func (t tailed) stream(c *Conn, r *produce.Request, relay *frame.Relay) error {
	if !protocol.CarriesAddresses(r.Key, r.Version) {
		return nil
	}
	t.passBody(relay, r.Version)
	return t.streamTail(c, r, relay)
}

func (t tailed) streamTail(c *Conn, r *produce.Request, relay *frame.Relay) error {
	const maxTail = 1 << 20 // far more than the addresses of every broker take
	switch tail := relay.Left(); {
	case !relay.Ok() || tail == t.emptyTail:
	case tail > maxTail:
		return fmt.Errorf("a %s response ends in %d bytes of addresses and tagged fields", r.Key.Name(), tail)
	default:
		relay.Edit(func(tail []byte) error { return t.rewrite(c, r, tail) })
	}
	return nil
}

// edit can change the response's length, so it keeps addresses that have grown.
func (t tailed) edit(c *Conn, r *produce.Request) error {
	if !protocol.CarriesAddresses(r.Key, r.Version) {
		return nil
	}
	body := new(heldFrame{kbin.Reader{Src: r.Response.B}})
	if t.passBody(body, r.Version); body.Ok() && len(body.Src) == t.emptyTail {
		return nil
	}
	resp := r.Key.Response()
	resp.SetVersion(r.Version)
	empty := resp.AppendTo(nil)
	head := empty[:len(empty)-t.emptyTail]
	if !body.Ok() || resp.ReadFrom(slices.Concat(head, body.Src)) != nil {
		return cutShort(r)
	}
	if c.route.Rewrite(routeID(r), resp) {
		tail := resp.AppendTo(nil)[len(head):]
		r.Response.B = r.Response.B[:len(r.Response.B)-len(body.Src)]
		r.Response.Grow(len(tail))
		r.Response.B = append(r.Response.B, tail...)
		binary.BigEndian.PutUint32(r.Response.B, uint32(len(r.Response.B)-4))
	}
	return nil
}

// heldFrame is a protocol.ByteStream that only steps over a frame in memory.
type heldFrame struct{ kbin.Reader }

func (f *heldFrame) Pass(n int) { f.Span(n) }
func (f *heldFrame) Byte() byte { return byte(f.Int8()) }

func cutShort(r *produce.Request) error {
	return fmt.Errorf("a %s v%d response of %d bytes ends before its contents do", r.Key.Name(), r.Version, len(r.Response.B))
}
