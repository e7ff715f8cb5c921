package config

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
)

// PasswordVariable is the environment variable that can hold the SASL password. No flag can: others could read it.
const PasswordVariable = "BATCHFIT_SASL_PASSWORD"

// ServicePasswordVariable is the same for the service account.
const ServicePasswordVariable = "BATCHFIT_SERVICE_SASL_PASSWORD"

// The SASL mechanisms with which the proxy can authenticate.
const (
	Plain       = "plain"
	ScramSHA256 = "scram-sha-256"
	ScramSHA512 = "scram-sha-512"
	OAuthBearer = "oauthbearer"
	AWSMSKIAM   = "aws-msk-iam"
)

// Security holds the settings for TLS, and for authenticating on the clients' behalf.
type Security struct {
	BrokerTLS     bool   `group:"TLS:" name:"broker-tls" help:"Use TLS to the brokers. The next three flags imply it."`
	BrokerTLSCA   string `group:"TLS:" name:"broker-tls-ca" placeholder:"FILE" help:"Trust these CAs for the brokers, in place of the system's."`
	BrokerTLSCert string `group:"TLS:" name:"broker-tls-cert" placeholder:"FILE" help:"Client certificate to show the brokers."`
	BrokerTLSKey  string `group:"TLS:" name:"broker-tls-key" placeholder:"FILE" help:"Its key."`

	TLSCert     string `group:"TLS:" name:"tls-cert" placeholder:"FILE" help:"Serve TLS to clients, with this certificate."`
	TLSKey      string `group:"TLS:" name:"tls-key" placeholder:"FILE" help:"Its key."`
	TLSClientCA string `group:"TLS:" name:"tls-client-ca" placeholder:"FILE" help:"Require client certificates from these CAs."`

	SASLMechanism    string `group:"SASL:" name:"sasl-mechanism" placeholder:"NAME" help:"Authenticate for clients that cannot: plain, scram-sha-256, scram-sha-512, oauthbearer or aws-msk-iam. Without it, the clients' own SASL passes through."`
	SASLUser         string `group:"SASL:" name:"sasl-user" placeholder:"NAME" help:"User for plain and scram."`
	SASLPasswordFile string `group:"SASL:" name:"sasl-password-file" placeholder:"FILE" help:"File with that user's password. Or set BATCHFIT_SASL_PASSWORD."`
	SASLTokenFile    string `group:"SASL:" name:"sasl-token-file" placeholder:"FILE" help:"File with the token for oauthbearer."`
	SASLExtensions   string `group:"SASL:" name:"sasl-extensions" placeholder:"KEY=VALUE,..." help:"Extensions for oauthbearer, such as Confluent Cloud's logicalCluster and identityPoolId."`

	ServiceSASLMechanism    string `group:"SASL:" name:"service-sasl-mechanism" placeholder:"NAME" help:"Authenticate the proxy's own connections, to the topics of --state and --offload, with a mechanism as above. This account is never lent to a client."`
	ServiceSASLUser         string `group:"SASL:" name:"service-sasl-user" placeholder:"NAME" help:"Its user, for plain and scram."`
	ServiceSASLPasswordFile string `group:"SASL:" name:"service-sasl-password-file" placeholder:"FILE" help:"File with that user's password. Or set BATCHFIT_SERVICE_SASL_PASSWORD."`
	ServiceSASLTokenFile    string `group:"SASL:" name:"service-sasl-token-file" placeholder:"FILE" help:"File with its token, for oauthbearer."`
	ServiceSASLExtensions   string `group:"SASL:" name:"service-sasl-extensions" placeholder:"KEY=VALUE,..." help:"Its extensions, for oauthbearer."`

	LendToAnyone bool `group:"SASL:" help:"Allow the proxy's own credentials or client certificate on a listener that is neither loopback nor protected by --tls-client-ca."`
}

// UsesBrokerTLS reports whether connections to the brokers use TLS.
func (s *Security) UsesBrokerTLS() bool {
	return s.BrokerTLS || s.BrokerTLSCA != "" || s.BrokerTLSCert != ""
}

// LendsCredentials reports whether clients act with a SASL account or a client certificate of the proxy's.
func (s *Security) LendsCredentials() bool { return s.SASLMechanism != "" || s.BrokerTLSCert != "" }

// Mechanism returns SASLMechanism as one of the constants, however Kafka or the user spells it.
func (s *Security) Mechanism() string { return mechanismNamed(s.SASLMechanism) }

func mechanismNamed(name string) string { return strings.ReplaceAll(named(name), "_", "-") }

// Account is one set of SASL settings.
type Account struct {
	// Mechanism is one of the constants, or empty for no SASL.
	Mechanism, User, PasswordFile, TokenFile string
	// PasswordVariable serves if there is no PasswordFile. FlagPrefix is what the names of the account's flags start with.
	PasswordVariable, FlagPrefix string
	// Extensions are as typed; see ParseExtensions.
	Extensions string
}

// ParseExtensions returns the SASL extensions for OAUTHBEARER (KIP-342). Its errors quote no value.
func (a Account) ParseExtensions() (map[string]string, error) {
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	extensions := map[string]string{}
	for pair := range strings.SplitSeq(a.Extensions, ",") {
		key, value, found := strings.Cut(pair, "=")
		switch key, value = strings.TrimSpace(key), strings.TrimSpace(value); {
		case key == "" && !found:
		case key == "" || value == "":
			return nil, errors.New("expected KEY=VALUE, such as logicalCluster=lkc-abc123, with commas between pairs")
		case strings.Trim(key, letters) != "" || key == "auth": // RFC 7628, 3.1
			return nil, fmt.Errorf("%q cannot be a key; one has only letters, and auth is reserved", key)
		case strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }):
			return nil, fmt.Errorf("the value of %s is not printable ASCII", key)
		case extensions[key] != "":
			return nil, fmt.Errorf("%s is given twice", key)
		default:
			extensions[key] = value
		}
	}
	return extensions, nil
}

// LentAccount returns the account with which the proxy authenticates for its clients.
func (s *Security) LentAccount() Account {
	return Account{s.Mechanism(), s.SASLUser, s.SASLPasswordFile, s.SASLTokenFile, PasswordVariable, "sasl-", s.SASLExtensions}
}

// ServiceAccount returns the account of the proxy's own topics.
func (s *Security) ServiceAccount() Account {
	return Account{mechanismNamed(s.ServiceSASLMechanism), s.ServiceSASLUser, s.ServiceSASLPasswordFile, s.ServiceSASLTokenFile, ServicePasswordVariable, "service-sasl-", s.ServiceSASLExtensions}
}

func (a Account) check(wrong func(flag, problem string)) {
	needs := func(given bool, flag string, other bool, otherFlag string) {
		if given && !other {
			wrong(a.FlagPrefix+flag, "needs --"+a.FlagPrefix+otherFlag)
		}
	}
	if _, err := a.ParseExtensions(); err != nil {
		wrong(a.FlagPrefix+"extensions", err.Error())
	}
	needs(a.Extensions != "", "extensions", a.Mechanism == OAuthBearer, "mechanism oauthbearer")
	switch a.Mechanism {
	case "":
		needs(a.User != "", "user", false, "mechanism")
		needs(a.PasswordFile != "", "password-file", false, "mechanism")
		needs(a.TokenFile != "", "token-file", false, "mechanism")
	case Plain, ScramSHA256, ScramSHA512:
		needs(true, "mechanism", a.User != "", "user")
		needs(true, "mechanism", a.PasswordFile != "" || os.Getenv(a.PasswordVariable) != "", "password-file, or "+a.PasswordVariable)
	case OAuthBearer:
		needs(true, "mechanism", a.TokenFile != "", "token-file")
	case AWSMSKIAM:
	default:
		wrong(a.FlagPrefix+"mechanism", notOneOf(a.Mechanism, Plain, ScramSHA256, ScramSHA512, OAuthBearer, AWSMSKIAM))
	}
}

func (s *Security) checkSecurity(listenHost string, wrong func(flag, problem string)) {
	needs := func(given bool, flag string, other bool, otherFlag string) {
		if given && !other {
			wrong(flag, "needs --"+otherFlag)
		}
	}
	needs(s.BrokerTLSCert != "", "broker-tls-cert", s.BrokerTLSKey != "", "broker-tls-key")
	needs(s.BrokerTLSKey != "", "broker-tls-key", s.BrokerTLSCert != "", "broker-tls-cert")
	needs(s.TLSCert != "", "tls-cert", s.TLSKey != "", "tls-key")
	needs(s.TLSKey != "", "tls-key", s.TLSCert != "", "tls-cert")
	needs(s.TLSClientCA != "", "tls-client-ca", s.TLSCert != "", "tls-cert")

	s.LentAccount().check(wrong)
	s.ServiceAccount().check(wrong)

	addr, _ := netip.ParseAddr(listenHost)
	if open := !addr.IsLoopback() && listenHost != "localhost" && s.TLSClientCA == ""; open && !s.LendToAnyone && s.LendsCredentials() {
		wrong("listen", fmt.Sprintf("anyone who can reach %q would act with the proxy's credentials; listen on loopback, set --tls-client-ca, or allow it with --lend-to-anyone", listenHost))
	}
}
