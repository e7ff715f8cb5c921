package client

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/protocol"
)

// authentication follows a client's own SASL exchange with the broker, and changes nothing in it.
type authentication struct {
	accepted atomic.Pointer[string]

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

// beginSASL takes a SaslHandshake. After v0, tokens have no Kafka header, and only the mechanism tells how many come.
func beginSASL(r *reader, request *produce.Request, header protocol.RequestHeader) error {
	if r.shared.Config.Mechanism() != "" {
		return errors.New("the client tries to authenticate with SASL, but the proxy does that for it; turn SASL off in the client, or drop --sasl-mechanism")
	}
	mechanism := protocol.SASLMechanism(request.Frame.B, header)
	if header.Version == 0 {
		if r.bareTokens = protocol.SASLRoundTrips(mechanism); r.bareTokens == 0 {
			return fmt.Errorf("the SASL mechanism %q cannot pass with SaslHandshake v0", observe.Text(mechanism))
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
	} else {
		c.sasl.response(protocol.SASLResponseMessage(r.Response.B, r.Version))
	}
	return nil
}
