package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/upstream"
	"github.com/batchfit/batchfit/protocol"
)

const handshakeTimeout = 10 * time.Second

// greet completes the client's TLS handshake, before any of the proxy's credentials are used for it.
func (c *conn) greet() bool {
	sefixed, ok := c.client.Conn.(*tls.Conn)
	if !ok {
		return true
	}
	ctx, cancel := context.WithTimeout(c.ctx, handshakeTimeout)
	defer cancel()
	err := sefixed.HandshakeContext(ctx)
	if _, plain := errors.AsType[tls.RecordHeaderError](err); plain {
		c.report(observe.TLSFailed, errors.New("this port expects TLS, and the client speaks plain Kafka; set its security.protocol to SSL or SASL_SSL"))
	} else if err != nil && !upstream.HungUp(err) { // probes of the port hang up
		c.report(observe.TLSFailed, fmt.Errorf("TLS handshake with the client: %w", err))
	}
	return err == nil
}

// noteHandshake takes a client's SaslHandshake. After v0, tokens travel bare, with no Kafka header, and only the
// mechanism tells how many there are.
func (c *conn) noteHandshake(r *request, header protocol.RequestHeader) error {
	if c.proxy.dialer.Authenticates() {
		return errors.New("the client tries to sign in with SASL, but the proxy does that for it; turn SASL off in the client, or drop --sasl-mechanism")
	}
	if r.version > 0 {
		return nil
	}
	mechanism := protocol.SASLMechanism(r.frame.B, header)
	c.bareTokens = map[string]int{"PLAIN": 1, "OAUTHBEARER": 1, "SCRAM-SHA-256": 2, "SCRAM-SHA-512": 2}[mechanism]
	if c.bareTokens == 0 {
		return fmt.Errorf("the SASL mechanism %q cannot pass with SaslHandshake v0", observe.Text(mechanism))
	}
	return nil
}

// authenticates reports whether a request is one that a broker takes before the client has signed in.
func (r *request) authenticates() bool {
	return r.key == kmsg.ApiVersions || r.key == kmsg.SASLHandshake || r.key == kmsg.SASLAuthenticate
}

// sessionIsDue reports whether the proxy's own session must be renewed before more is sent. A broker ends a
// session only when a request comes after its end, so an idle connection needs no timer.
func (c *conn) sessionIsDue() bool {
	at := c.renewAt.Load()
	return at != nil && !at.IsZero() && time.Now().After(*at)
}

// renewSession needs the connection settled.
func (c *conn) renewSession(r *request) error {
	if !c.sessionIsDue() {
		return nil
	}
	c.renewAt.Store(nil)
	ctx, cancel := context.WithTimeout(c.ctx, handshakeTimeout)
	defer cancel()
	err := c.proxy.dialer.Authenticate(ctx, c.upstream, func(req kmsg.Request, resp kmsg.Response) error { return c.ask(r, req, resp) })
	if err != nil {
		return c.fail(observe.AuthenticationFailed, err)
	}
	c.renewAt.Store(new(c.upstream.RenewAt))
	return nil
}

// confirmBroker ends a connection that was led to some broker because its port's own was not known. The client
// has signed in by now, so the brokers can be asked for, and its next connection finds the right one.
func (c *conn) confirmBroker(r *request) error {
	if !c.provisional.Load() || r.authenticates() {
		return nil
	}
	versions, err := c.brokerVersions(r)
	if err != nil {
		return err
	}
	var resp kmsg.MetadataResponse
	if err := c.ask(r, versions.metadata, &resp); err != nil {
		return err
	}
	c.proxy.cluster.Redirect(&resp, c.host)
	if c.proxy.cluster.Target(c.port()) != c.upstream.Address {
		c.proxy.log.Debug().Str("client", c.peer).Int("port", c.port()).Msg("closing a connection that reached another broker than its port's")
		c.close()
		return errClosed
	}
	c.provisional.Store(false)
	return nil
}
