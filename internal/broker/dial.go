// Package broker is one connection to a broker: dialling it, TLS, the proxy's own SASL session, and matching responses
// to requests.
package broker

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/certs"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/socket"
	"github.com/batchfit/batchfit/protocol"
)

const (
	dialTimeout = 3 * time.Second
	// setupTimeout covers the TLS handshake and authentication, for which credentials may have to be fetched.
	setupTimeout = 15 * time.Second
	// maxResponse bounds a response that has to be held whole. Only Metadata and ShareFetch come near it.
	maxResponse = 512 << 20
)

// ErrExpectsTLS is the error of a plaintext request to a TLS listener.
var ErrExpectsTLS = errors.New("the broker expects TLS, and the proxy sends it plaintext; set --broker-tls")

// Dialer is safe for concurrent use.
type Dialer struct {
	network   socket.Network
	addresses config.AddressMap
	socks5    string
	tls       *certs.Source  // nil without TLS
	mechanism sasl.Mechanism // nil unless the proxy has credentials of its own
	security  config.Security
}

// NewDialer fails if a file that the settings name is unusable.
func NewDialer(network socket.Network, cfg *config.Config, log zerolog.Logger) (d *Dialer, err error) {
	d = &Dialer{network: network, addresses: cfg.BrokerAddresses(), socks5: cfg.BrokerSOCKS5, security: cfg.Security}
	if cfg.UsesBrokerTLS() {
		if d.tls, err = certs.Open(certs.Files{CA: cfg.BrokerTLSCA, Cert: cfg.BrokerTLSCert, Key: cfg.BrokerTLSKey}, log); err != nil {
			return nil, fmt.Errorf("TLS to the brokers: %w", err)
		}
	}
	d.mechanism, err = newMechanism(cfg.LentAccount())
	return d, err
}

// UsesTLS reports whether connections use TLS.
func (d *Dialer) UsesTLS() bool { return d.tls != nil }

// Lends reports whether a connection carries the proxy's own credentials or client certificate.
func (d *Dialer) Lends() bool { return d.security.LendsCredentials() }

// CredentialFlags names what to check if the proxy cannot authenticate.
func (d *Dialer) CredentialFlags() string {
	switch d.security.Mechanism() {
	case config.OAuthBearer:
		return "--sasl-mechanism, --sasl-token-file and --sasl-extensions"
	case config.AWSMSKIAM:
		return "--sasl-mechanism and the AWS credentials"
	}
	return "--sasl-mechanism, --sasl-user and the password of --sasl-password-file or " + config.PasswordVariable
}

// Authenticates reports whether the proxy has credentials of its own.
func (d *Dialer) Authenticates() bool { return d.mechanism != nil }

// Conn is a connection to a broker.
type Conn struct {
	net.Conn
	Address string

	mechanism sasl.Mechanism
	// renewAt is when the proxy's own session should be renewed. It is zero if that is never.
	renewAt  time.Time
	versions *kmsg.ApiVersionsResponse
}

// Dial returns a connection that is ready for requests.
func (d *Dialer) Dial(ctx context.Context, address string) (*Conn, error) {
	return d.DialAt(ctx, address, address)
}

// DialAt is Dial with the arguments of Connect. TLS and SASL go by the advertised address.
func (d *Dialer) DialAt(ctx context.Context, address, at string) (*Conn, error) {
	tcp, err := d.Connect(ctx, address, at)
	if err != nil {
		return nil, err
	}
	c := &Conn{Conn: tcp, Address: address, mechanism: d.mechanism}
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
		secured := tls.Client(c.Conn, d.tls.Client(host))
		if err := secured.Handshake(); HungUp(err) {
			return fmt.Errorf("the proxy expects TLS, but the broker closed the connection on the handshake; is this a PLAINTEXT listener? (%w)", err)
		} else if _, untrusted := errors.AsType[x509.UnknownAuthorityError](err); untrusted {
			return fmt.Errorf("TLS handshake: %w; give the brokers' CA in --broker-tls-ca", err)
		} else if err != nil {
			return fmt.Errorf("TLS handshake: %w", err)
		}
		c.Conn = secured
	}
	if d.mechanism == nil {
		return nil
	}
	if _, err := c.Versions(); err != nil {
		return err
	}
	return c.authenticate(ctx, c.Ask)
}

// HungUp reports whether an error is the peer closing the connection.
func HungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET)
}

// ownFrame encodes a request that the proxy makes for itself.
func ownFrame(req kmsg.Request) []byte {
	return kmsg.NewRequestFormatter(kmsg.FormatterClientID("batchfit")).AppendRequest(nil, req, 0)
}

// Ask makes a request on a connection that has no Link.
func (c *Conn) Ask(req kmsg.Request, resp kmsg.Response) error {
	response, err := c.exchange(req)
	if err != nil {
		return err
	}
	resp.SetVersion(req.GetVersion())
	return protocol.DecodeResponse(response.B, resp) // resp can point into the frame, so that is not released
}

// Ping shows that the broker responds. Before authentication Kafka takes only one ApiVersions request that it can read, but
// responds to any number that are too new (KIP-511).
func (c *Conn) Ping() error {
	response, err := c.exchange(&kmsg.ApiVersionsRequest{Version: math.MaxInt16})
	response.Release()
	return err
}

func (c *Conn) exchange(req kmsg.Request) (*buffer.Buffer, error) {
	if _, err := c.Write(ownFrame(req)); err != nil {
		return nil, err
	}
	frames := frame.NewReader(c.Conn, maxResponse)
	defer frames.Close()
	response, err := frames.Read(nil)
	if errors.Is(err, frame.ErrTLS) {
		return nil, ErrExpectsTLS
	}
	return response, err
}

// Renew renews the proxy's own session, if that is due, on a connection that has no Link.
func (c *Conn) Renew(ctx context.Context) error {
	if !c.renewalIsDue() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	return c.authenticate(ctx, c.Ask)
}

func (c *Conn) renewalIsDue() bool { return !c.renewAt.IsZero() && time.Now().After(c.renewAt) }

// Versions returns the broker's response to ApiVersions, and asks for it the first time.
func (c *Conn) Versions() (*kmsg.ApiVersionsResponse, error) {
	if c.versions == nil {
		resp := kmsg.NewPtrApiVersionsResponse()
		if err := c.Ask(kmsg.NewPtrApiVersionsRequest(), resp); HungUp(err) {
			return nil, fmt.Errorf("no response to ApiVersions; does the listener expect TLS or a client certificate? (%w)", err)
		} else if err != nil {
			return nil, err
		}
		c.versions = resp
	}
	return c.versions, nil
}
