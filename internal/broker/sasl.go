package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	awsconfig "github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials/stscreds"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/aws"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/protocol"
)

// ErrAuthentication is wrapped by the errors of the proxy's own authentication.
var ErrAuthentication = errors.New("authentication failed")

// newMechanism returns a mechanism that reads its secret again each time it authenticates, so that it can be rotated.
func newMechanism(a config.Account) (mechanism sasl.Mechanism, err error) {
	password := func() (string, error) {
		if a.PasswordFile == "" {
			return os.Getenv(a.PasswordVariable), nil
		}
		return readSecret(a.FlagPrefix+"password-file", a.PasswordFile)
	}
	scramAuth := func(context.Context) (scram.Auth, error) {
		secret, err := password()
		return scram.Auth{User: a.User, Pass: secret}, err
	}
	switch a.Mechanism {
	case "":
		return nil, nil
	case config.AWSMSKIAM:
		return newIAM()
	case config.OAuthBearer:
		extensions, _ := a.ParseExtensions() // checked with the settings
		_, err = readSecret(a.FlagPrefix+"token-file", a.TokenFile)
		return oauth.Oauth(func(context.Context) (oauth.Auth, error) {
			token, err := readSecret(a.FlagPrefix+"token-file", a.TokenFile)
			return oauth.Auth{Token: strings.TrimSpace(token), Extensions: extensions}, err
		}), err
	case config.ScramSHA256:
		mechanism = scram.Sha256(scramAuth)
	case config.ScramSHA512:
		mechanism = scram.Sha512(scramAuth)
	default:
		mechanism = plain.Plain(func(context.Context) (plain.Auth, error) {
			secret, err := password()
			return plain.Auth{User: a.User, Pass: secret}, err
		})
	}
	_, err = password()
	return mechanism, err
}

// readSecret drops what editors add around a line.
func readSecret(flag, path string) (string, error) {
	text, err := os.ReadFile(path)
	secret := strings.TrimRight(strings.TrimPrefix(string(text), "\uFEFF"), "\r\n")
	if err == nil && secret == "" {
		err = fmt.Errorf("%s is empty", path)
	}
	if err != nil {
		return "", fmt.Errorf("--%s: %w", flag, err)
	}
	return secret, nil
}

// newIAM takes credentials from wherever AWS's own tools do. A role's session name is part of the principal, which a broker
// lets no re-authentication change (KIP-368), and the SDK would make up a new one at each refresh.
func newIAM() (sasl.Mechanism, error) {
	const sessionName = "batchfit"
	settings, err := awsconfig.LoadDefaultConfig(context.Background(),
		awsconfig.WithWebIdentityRoleCredentialOptions(func(o *stscreds.WebIdentityRoleOptions) { o.RoleSessionName = cmp.Or(o.RoleSessionName, sessionName) }),
		awsconfig.WithAssumeRoleCredentialOptions(func(o *stscreds.AssumeRoleOptions) { o.RoleSessionName = cmp.Or(o.RoleSessionName, sessionName) }))
	if err != nil {
		return nil, fmt.Errorf("reading the AWS settings: %w", err)
	}
	return aws.ManagedStreamingIAM(func(ctx context.Context) (aws.Auth, error) {
		keys, err := settings.Credentials.Retrieve(ctx)
		return aws.Auth{AccessKey: keys.AccessKeyID, SecretKey: keys.SecretAccessKey, SessionToken: keys.SessionToken, UserAgent: "batchfit"}, err
	}), nil
}

// authenticate starts or renews the proxy's session on a connection with nothing in flight, and sets renewAt.
func (c *Conn) authenticate(ctx context.Context, ask func(kmsg.Request, kmsg.Response) error) error {
	began := time.Now()
	lifetime, err := c.exchangeTokens(ctx, ask)
	if err != nil {
		return fmt.Errorf("%s %w: %w", c.mechanism.Name(), ErrAuthentication, err)
	}
	// The rest of the session is for requests in flight. A broker rejects a renewal within a second of the last (KIP-368).
	const soonest = 1100 * time.Millisecond
	if c.renewAt = (time.Time{}); lifetime > 0 {
		c.renewAt = began.Add(max(lifetime/10*7, time.Since(began)+soonest))
	}
	return nil
}

func (c *Conn) exchangeTokens(ctx context.Context, ask func(kmsg.Request, kmsg.Response) error) (lifetime time.Duration, err error) {
	version, ok := protocol.NewestVersion(c.versions, kmsg.SASLAuthenticate)
	if !ok {
		return 0, errors.New("the broker is older than Kafka 1.0")
	}
	session, message, err := c.mechanism.Authenticate(ctx, c.Address)
	if err != nil {
		return 0, err
	}
	var handshake kmsg.SASLHandshakeResponse
	if err := ask(&kmsg.SASLHandshakeRequest{Version: 1, Mechanism: c.mechanism.Name()}, &handshake); err != nil {
		return 0, err
	}
	if handshake.ErrorCode == kerr.IllegalSaslState.Code {
		return 0, errors.New("the broker's listener does not use SASL")
	} else if handshake.ErrorCode != 0 {
		return 0, fmt.Errorf("the broker offers only %s", strings.Join(handshake.SupportedMechanisms, ", "))
	}
	for done := false; !done || len(message) > 0; {
		var resp kmsg.SASLAuthenticateResponse
		if err := ask(&kmsg.SASLAuthenticateRequest{Version: version, SASLAuthBytes: message}, &resp); err != nil {
			return 0, err
		}
		if resp.ErrorCode != 0 { // the broker's message can quote a token
			return 0, fmt.Errorf("the broker rejected the credentials with %s", kerr.TypedErrorForCode(resp.ErrorCode).Message)
		}
		if lifetime = time.Duration(resp.SessionLifetimeMillis) * time.Millisecond; done {
			break
		}
		if done, message, err = session.Challenge(resp.SASLAuthBytes); err != nil {
			return 0, fmt.Errorf("the broker rejected the credentials: %w", err)
		}
	}
	return lifetime, nil
}
