package client

import (
	"fmt"
	"time"

	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/protocol"
)

// This file holds the handlers that show a consumer's requests and responses to its consume.Watcher.

func watchRequest(r *reader, request *produce.Request, header protocol.RequestHeader) error {
	r.consumer.Request(r.who, request.Frame.B, header, r.now)
	return nil
}

func watchHeld(c *Conn, r *produce.Request) error {
	if request, wanted := c.consumer.Response(r.CorrelationID, len(r.Response.B)); wanted {
		c.consumer.Read(request, new(protocol.CursorIn(r.Response.B)), time.Now())
	}
	return nil
}

func watchStreamed(c *Conn, r *produce.Request, relay *frame.Relay) error {
	if request, wanted := c.consumer.Response(r.CorrelationID, relay.Left()); wanted {
		c.consumer.Read(request, new(protocol.CursorOn(relay, relay.Left())), time.Now())
	}
	return nil
}

func editFetch(c *Conn, r *produce.Request) error {
	_ = watchHeld(c, r)
	return fetched.edit(c, r)
}

func streamFetch(c *Conn, r *produce.Request, relay *frame.Relay) error {
	request, wanted := c.consumer.Response(r.CorrelationID, relay.Left())
	if !wanted {
		return fetched.stream(c, r, relay)
	}
	body := protocol.CursorOn(relay, relay.Left())
	if c.consumer.Read(request, &body, time.Now()); !protocol.CarriesAddresses(r.Key, r.Version) || !relay.Ok() {
		return nil
	}
	if !body.Ok() {
		return fmt.Errorf("a Fetch v%d response ends before its contents do", r.Version)
	}
	return fetched.streamTail(c, r, relay)
}
