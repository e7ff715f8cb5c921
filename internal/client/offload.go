package client

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/budget"
	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/fetch"
	"github.com/batchfit/batchfit/internal/footprint"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/protocol"
)

// This file holds the I/O of offload: the uploads that the pipeline asks for, and the responses whose stubs are resolved. Each
// has a goroutine of its own, so that the receiver still takes the broker's responses.

// upload runs under the lock.
func (d *driver) upload(u *produce.Upload) {
	ctx := d.untilGone
	if u.Acks0 {
		ctx = d.ctx
	}
	d.workers.Go(func() {
		d.guard(func() {
			err := d.shared.Fetch.Store.Put(ctx, &u.Stub, u.Value)
			d.locked(func(p *produce.Pipeline) { p.Uploaded(u, err) })
		})
	})
}

func limitFetch(r *reader, request *produce.Request, header protocol.RequestHeader) error {
	if header.Key == kmsg.Fetch {
		r.consumer.Request(r.who, request.Frame.B, header, r.now) // as the client sent it
	}
	if r.shared.Fetch != nil {
		request.Fetch = r.shared.Fetch.Limit(request.Frame.B, header)
	}
	return nil
}

// takeFetched is takeResponse for a consumer's response, which is held whole: its length comes before its stubs do. No batch
// waits behind it, so it may wait for memory.
func (d *driver) takeFetched(r *produce.Request, first bool, length int) (*buffer.Buffer, error) {
	if most := footprint.LargestFetched(d.shared.Config); length > most {
		err := fmt.Errorf("a %s response of %d bytes has to be searched for stubs, and at most %d can be held; raise --max-client-request", r.Key.Name(), length, most)
		d.failWith(observe.ResponseNotHeld, err)
		return nil, err
	}
	if !first {
		d.writeEarlierResponses()
	}
	memory := new(d.memory.fetched.Holder())
	if err := memory.Begin(buffer.Capacity(length)); err != nil {
		return nil, err
	}
	d.keep(r, memory)
	response, err := d.link.Read(length, nil)
	if err == nil {
		r.Resolving = d.resolver.Needs(d.fetchOf(r), response.B, memory)
	}
	return response, err
}

func (d *driver) fetchOf(r *produce.Request) *fetch.Request {
	who := d.identity()
	who.ID = r.ClientID
	return &fetch.Request{Key: r.Key, Version: r.Version, Client: who, FetchTerms: *r.Fetch}
}

// resolve runs under the lock, once the pipeline has the response.
func (d *driver) resolve(r *produce.Request) {
	memory := d.held[len(d.held)-1].memory
	d.workers.Go(func() {
		d.guard(func() {
			response, err := d.resolveNow(r, memory)
			if err != nil && d.gone.Load() { // batches with acks=0 may wait behind it
				response = new(fetch.Response)
			} else if err != nil {
				d.failWith(observe.BadResponse, err)
				return
			}
			d.respond(func(p *produce.Pipeline) {
				d.held[len(d.held)-1].resolved, r.Parts = response, response.Parts
				p.Resolved(r)
			})
		})
	})
}

func (d *driver) resolveNow(r *produce.Request, memory *budget.Holder) (*fetch.Response, error) {
	addresses := shareFetch
	if r.Key == kmsg.Fetch {
		addresses = fetched
	}
	if err := addresses.edit(d.Conn, r); err != nil {
		return nil, err
	}
	response, err := d.resolver.Resolve(d.untilGone, d.fetchOf(r), r.Response.B, memory)
	if err != nil {
		return nil, err
	}
	// An older response that has been left without records would look as if its consumer asked for too little.
	length := 4 + int(binary.BigEndian.Uint32(response.Parts[0]))
	if request, wanted := d.consumer.Response(r.CorrelationID, length); wanted && r.Version >= protocol.FirstWholeFetch {
		d.consumer.Read(request, new(protocol.CursorOn(&heldParts{rest: response.Parts}, length)), time.Now())
	}
	return response, nil
}

// heldParts is a protocol.ByteStream over a frame in parts. A cursor stays within the frame's length.
type heldParts struct {
	part []byte
	rest [][]byte
}

func (*heldParts) Ok() bool { return true }

func (s *heldParts) Pass(n int) {
	for n > len(s.part) {
		n, s.part, s.rest = n-len(s.part), s.rest[0], s.rest[1:]
	}
	s.part = s.part[n:]
}

func (s *heldParts) Byte() byte {
	for len(s.part) == 0 {
		s.part, s.rest = s.rest[0], s.rest[1:]
	}
	defer s.Pass(1)
	return s.part[0]
}

func (s *heldParts) Uvarint() (value uint32) {
	for shift, b := 0, byte(0x80); b >= 0x80; shift += 7 {
		b = s.Byte()
		value |= uint32(b&0x7f) << shift
	}
	return value
}
