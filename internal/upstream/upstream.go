// Package upstream opens connections to brokers: TCP, TLS if it is set, and the proxy's own sign-in if it has one.
package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/certs"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/protocol"
)

const (
	dialTimeout = 3 * time.Second
	// setupTimeout covers the TLS handshake and the sign-in, for which credentials may have to be fetched.
	setupTimeout = 15 * time.Second
	maxResponse  = 256 << 20
)

// Dialer is safe for concurrent use.
type Dialer struct {
	tls       *certs.Source  // nil without TLS
	mechanism sasl.Mechanism // nil unless the proxy signs in itself
}

// NewDialer fails if a file that the settings name is unusable.
func NewDialer(s config.Security, log zerolog.Logger) (d *Dialer, err error) {
	d = new(Dialer)
	if s.UsesBrokerTLS() {
		if d.tls, err = certs.Open(certs.Files{CA: s.BrokerTLSCA, Cert: s.BrokerTLSCert, Key: s.BrokerTLSKey}, log); err != nil {
			return nil, fmt.Errorf("TLS to the brokers: %w", err)
		}
	}
	d.mechanism, err = newMechanism(s)
	return d, err
}

// Authenticates reports whether the proxy has credentials of its own.
func (d *Dialer) Authenticates() bool { return d.mechanism != nil }

// Conn is a connection to a broker.
type Conn struct {
	net.Conn
	Address string
	// RenewAt is when the proxy's own session should be renewed. It is zero if that is never.
	RenewAt time.Time

	versions *kmsg.ApiVersionsResponse
}

// Dial returns a connection that is ready for requests.
func (d *Dialer) Dial(ctx context.Context, address string) (*Conn, error) {
	tcp, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c := &Conn{Conn: tcp, Address: address}
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = tcp.Close() })
	err = d.setUp(ctx, c)
	if !stop() {
		err = errors.Join(ctx.Err(), err)
	}
	if err != nil {
		_ = tcp.Close()
		return nil, err
	}
	return c, nil
}

func (d *Dialer) setUp(ctx context.Context, c *Conn) error {
	if d.tls != nil {
		host, _, _ := net.SplitHostPort(c.Address)
		sefixed := tls.Client(c.Conn, d.tls.Client(host))
		if err := sefixed.Handshake(); HungUp(err) {
			return fmt.Errorf("the proxy expects TLS, but the broker closed the connection on the handshake; is this a plain listener? (%w)", err)
		} else if err != nil {
			return fmt.Errorf("TLS handshake: %w", err)
		}
		c.Conn = sefixed
	}
	if d.mechanism == nil {
		return nil
	}
	if _, err := c.Versions(); err != nil {
		return err
	}
	return d.Authenticate(ctx, c, c.Ask)
}

// HungUp reports whether an error is the peer closing the connection.
func HungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET)
}

// Ask makes a request on a connection that is not otherwise in use.
func (c *Conn) Ask(req kmsg.Request, resp kmsg.Response) error {
	if _, err := c.Write(kmsg.NewRequestFormatter(kmsg.FormatterClientID("batchfit")).AppendRequest(nil, req, 0)); err != nil {
		return err
	}
	response, err := frame.NewReader(c.Conn, maxResponse).Read(nil)
	if errors.Is(err, frame.ErrTLS) {
		return errors.New("the broker expects TLS, and the proxy speaks plain Kafka to it; set --broker-tls")
	} else if err != nil {
		return err
	}
	resp.SetVersion(req.GetVersion())
	return protocol.DecodeResponse(response.B, resp) // resp can point into the frame, so that is not released
}

// Versions returns the broker's answer to ApiVersions, and asks for it the first time.
func (c *Conn) Versions() (*kmsg.ApiVersionsResponse, error) {
	if c.versions == nil {
		resp := kmsg.NewPtrApiVersionsResponse()
		if err := c.Ask(kmsg.NewPtrApiVersionsRequest(), resp); HungUp(err) {
			return nil, fmt.Errorf("no answer to ApiVersions; does the listener expect TLS or a client certificate? (%w)", err)
		} else if err != nil {
			return nil, err
		}
		c.versions = resp
	}
	return c.versions, nil
}
