package route

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/protocol"
)

// This file asks one broker whether it is up, and what it knows of its cluster.

const probeTimeout = 3 * time.Second

type probeResult struct {
	address  string
	metadata *kmsg.MetadataResponse
	// The metadata is missing if the broker wants a client's credentials, or TLS that passes the proxy unread.
	requiresSASL, requiresTLS bool
	// conn, unless nil, is open and can be asked again.
	conn *broker.Conn
	err  error
}

func (r *probeResult) close() {
	if r.conn != nil {
		_ = r.conn.Close()
		r.conn = nil
	}
}

// describe asks a broker for the cluster id and the list of brokers. It first tries the kept connection, unless that is nil.
func (c *Cluster) describe(ctx context.Context, address string, kept *broker.Conn) probeResult {
	r := probeResult{address: address, conn: kept}
	reached := false
	ask := func(conn *broker.Conn) error {
		versions, err := conn.Versions()
		if err == nil {
			err = conn.Renew(ctx)
		}
		if reached = err == nil; !reached {
			return err
		}
		metadata := new(kmsg.MetadataResponse)
		if err = conn.Ask(protocol.BrokersRequest(versions), metadata); err == nil {
			r.metadata = metadata
		}
		return err
	}
	if kept != nil && c.visit(ctx, &r, ask) == nil {
		return r
	}
	reached = false
	switch r.err = c.visit(ctx, &r, ask); {
	case c.PassesTLS && errors.Is(r.err, broker.ErrExpectsTLS):
		r.requiresTLS, r.err = true, nil
	case reached && broker.HungUp(r.err) && !c.dialer.Authenticates():
		r.err = c.askForSASL(ctx, &r)
	}
	return r
}

// askForSASL finds out whether SASL is why a broker has closed the connection on Metadata.
func (c *Cluster) askForSASL(ctx context.Context, r *probeResult) error {
	defer r.close()
	return c.visit(ctx, r, func(conn *broker.Conn) error {
		var handshake kmsg.SASLHandshakeResponse
		if conn.Ask(&kmsg.SASLHandshakeRequest{Version: 1, Mechanism: "PLAIN"}, &handshake) != nil || handshake.ErrorCode == kerr.IllegalSaslState.Code {
			return fmt.Errorf("no response to Metadata: %w", r.err)
		}
		r.requiresSASL = true
		return nil
	})
}

// ping shows that a SASL listener responds, without authenticating. A broker that takes no Ping gets a connection each time.
func (c *Cluster) ping(ctx context.Context, r *probeResult) error {
	if r.conn != nil && c.visit(ctx, r, (*broker.Conn).Ping) == nil {
		c.takesPing.Store(true)
		return nil
	}
	if !c.rejectsPing.Load() || c.takesPing.Load() {
		if err := c.visit(ctx, r, (*broker.Conn).Ping); !broker.HungUp(err) {
			return err
		}
	}
	defer r.close()
	return c.visit(ctx, r, func(conn *broker.Conn) error {
		_, err := conn.Versions()
		if err == nil {
			c.rejectsPing.Store(true)
		}
		return err
	})
}

// visit runs ask on the result's connection, which it dials if need be, and closes if ask fails.
func (c *Cluster) visit(ctx context.Context, r *probeResult, ask func(*broker.Conn) error) (err error) {
	if r.conn == nil {
		if r.conn, err = c.dialer.Dial(ctx, r.address); err != nil {
			return err
		}
	}
	conn := r.conn
	_ = conn.SetDeadline(time.Now().Add(probeTimeout))
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
	if err = ask(conn); !stop() || err != nil {
		r.close()
	}
	if broker.HungUp(err) && c.dialer.Tunnels(r.address) {
		return fmt.Errorf("%w; a tunnel also closes a connection that it cannot forward", err)
	}
	return err
}
