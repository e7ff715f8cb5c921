package client

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/internal/route"
	"github.com/batchfit/batchfit/protocol"
)

// authentication follows a client's own SASL exchange with the broker, and changes nothing in it.
type authentication struct {
	accepted atomic.Pointer[string]
	// underWay is true if the latest request is one of those that come before authentication ends.
	underWay atomic.Bool

	mu       sync.Mutex // guards exchange
	exchange protocol.SASLExchange
}

// user returns "" until the broker has accepted the client, and if the mechanism shows no user.
func (a *authentication) user() string {
	if user := a.accepted.Load(); user != nil {
		return *user
	}
	return ""
}

func (a *authentication) request(message []byte) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.exchange.Request(message)
}

func (a *authentication) response(message []byte, ok bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if user := a.exchange.Response(message, ok); user != "" {
		a.accepted.Store(new(observe.Text(user)))
	}
}

const gssapi = "GSSAPI"

var errOwnSASL = errors.New("the client tries to authenticate with SASL, but the proxy does that for it; turn SASL off in the client, or drop --sasl-mechanism")

// bareTokens follows the SASL tokens after SaslHandshake v0. They have no Kafka header, and only the mechanism tells how many come.
type bareTokens struct {
	left int
	// With Kerberos a client sends its ticket, perhaps an empty token, and then its choice of security layer (RFC 4752, 3.1). Only
	// the first and the last are counted, and the last is unanswered.
	kerberos, unanswered bool
}

func (r *reader) expectTokens(mechanism string) error {
	switch r.tokens = (bareTokens{left: protocol.SASLRoundTrips(mechanism)}); {
	case r.shared.Config.Mechanism() != "":
		return errOwnSASL
	case mechanism == gssapi:
		r.tokens = bareTokens{left: 2, kerberos: true}
	case r.tokens.left == 0:
		return fmt.Errorf("the SASL mechanism %q cannot pass with SaslHandshake v0", observe.Text(mechanism))
	}
	return nil
}

func (r *reader) takeToken(request *produce.Request) {
	request.Key, request.Version, request.BeforeAuthentication = kmsg.SASLAuthenticate, broker.BareToken, true
	token := request.Frame.B[4:]
	if !r.tokens.kerberos || len(token) > 0 {
		r.tokens.left--
	}
	if r.tokens.unanswered = r.tokens.kerberos && r.tokens.left == 0; !r.tokens.unanswered {
		r.sasl.request(token)
	}
}

// sendUnanswered sends a token past the pipeline, in which every request but a Produce has a response.
func (r *reader) sendUnanswered(request *produce.Request) {
	defer request.Release()
	r.tokens.unanswered = false
	if r.flush(); r.driver.waitUntil(r.ctx, r.driver.isEmpty) {
		_ = r.driver.link.Send(nil, request.Frame.B) // the receiver meets any failure too
	}
}

// beginSASL takes a SaslHandshake.
func beginSASL(r *reader, request *produce.Request, header protocol.RequestHeader) error {
	if r.shared.Config.Mechanism() != "" {
		return errOwnSASL
	}
	mechanism := protocol.SASLMechanism(request.Frame.B, header)
	if r.route.Entry() != route.Direct && (mechanism == gssapi || mechanism == "AWS_MSK_IAM") {
		r.shared.Monitor.HostBoundMechanism(mechanism, r.peer)
	}
	if header.Version == 0 {
		if err := r.expectTokens(mechanism); err != nil {
			return err
		}
	}
	r.sasl.mu.Lock()
	defer r.sasl.mu.Unlock()
	r.sasl.exchange.Handshake(mechanism)
	return nil
}

func readSASLRequest(r *reader, request *produce.Request, header protocol.RequestHeader) error {
	r.sasl.request(protocol.SASLRequestMessage(request.Frame.B, header))
	return nil
}

func readSASLResponse(c *Conn, r *produce.Request) error {
	if r.Version == broker.BareToken { // a broker rejects those by closing the connection
		c.sasl.response(r.Response.B[4:], true)
		return nil
	}
	message, accepted := protocol.SASLResponseMessage(r.Response.B, r.Version)
	if c.sasl.response(message, accepted); !accepted { // the broker's own message can quote a token
		c.report(observe.ClientAuthentication, fmt.Errorf("the broker rejected the SASL credentials of %s at %s", observe.Printable(r.ClientID), c.host))
	}
	return nil
}
