package config

import (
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
	BrokerTLS     bool   `name:"broker-tls" help:"Use TLS to the brokers. The next three flags imply it."`
	BrokerTLSCA   string `name:"broker-tls-ca" placeholder:"FILE" help:"Trust these CAs for the brokers, in place of the system's."`
	BrokerTLSCert string `name:"broker-tls-cert" placeholder:"FILE" help:"Client certificate to show the brokers."`
	BrokerTLSKey  string `name:"broker-tls-key" placeholder:"FILE" help:"Its key."`

	TLSCert     string `name:"tls-cert" placeholder:"FILE" help:"Serve TLS to clients, with this certificate."`
	TLSKey      string `name:"tls-key" placeholder:"FILE" help:"Its key."`
	TLSClientCA string `name:"tls-client-ca" placeholder:"FILE" help:"Require client certificates from these CAs."`

	SASLMechanism    string `name:"sasl-mechanism" placeholder:"NAME" help:"Authenticate for clients that cannot: plain, scram-sha-256, scram-sha-512, oauthbearer or aws-msk-iam. Without it, the clients' own SASL passes through."`
	SASLUser         string `name:"sasl-user" placeholder:"NAME" help:"User for plain and scram."`
	SASLPasswordFile string `name:"sasl-password-file" placeholder:"FILE" help:"File with that user's password. Or set BATCHFIT_SASL_PASSWORD."`
	SASLTokenFile    string `name:"sasl-token-file" placeholder:"FILE" help:"File with the token for oauthbearer."`

	ServiceSASLMechanism    string `name:"service-sasl-mechanism" placeholder:"NAME" help:"Authenticate the proxy's own connections, to the topics of --state and --offload, with a mechanism as above. This account is never lent to a client."`
	ServiceSASLUser         string `name:"service-sasl-user" placeholder:"NAME" help:"Its user, for plain and scram."`
	ServiceSASLPasswordFile string `name:"service-sasl-password-file" placeholder:"FILE" help:"File with that user's password. Or set BATCHFIT_SERVICE_SASL_PASSWORD."`
	ServiceSASLTokenFile    string `name:"service-sasl-token-file" placeholder:"FILE" help:"File with its token, for oauthbearer."`

	LendToAnyone bool `help:"Allow the proxy's own credentials or client certificate on a listener that is neither loopback nor protected by --tls-client-ca."`
}

// UsesBrokerTLS reports whether connections to the brokers use TLS.
func (s *Security) UsesBrokerTLS() bool {
	return s.BrokerTLS || s.BrokerTLSCA != "" || s.BrokerTLSCert != ""
}

// Mechanism returns SASLMechanism as one of the constants, however Kafka or the user spells it.
func (s *Security) Mechanism() string { return mechanismNamed(s.SASLMechanism) }

func mechanismNamed(name string) string { return strings.ReplaceAll(strings.ToLower(name), "_", "-") }

// Account is one set of SASL settings.
type Account struct {
	// Mechanism is one of the constants, or empty for no SASL.
	Mechanism, User, PasswordFile, TokenFile string
	// PasswordVariable serves if there is no PasswordFile. FlagPrefix is what the names of the account's flags start with.
	PasswordVariable, FlagPrefix string
}

// LentAccount returns the account with which the proxy authenticates for its clients.
func (s *Security) LentAccount() Account {
	return Account{s.Mechanism(), s.SASLUser, s.SASLPasswordFile, s.SASLTokenFile, PasswordVariable, "sasl-"}
}

// ServiceAccount returns the account of the proxy's own topics.
func (s *Security) ServiceAccount() Account {
	return Account{mechanismNamed(s.ServiceSASLMechanism), s.ServiceSASLUser, s.ServiceSASLPasswordFile, s.ServiceSASLTokenFile, ServicePasswordVariable, "service-sasl-"}
}

func (a Account) check(wrong func(flag, problem string)) {
	needs := func(given bool, flag string, other bool, otherFlag string) {
		if given && !other {
			wrong(a.FlagPrefix+flag, "needs --"+a.FlagPrefix+otherFlag)
		}
	}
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
	if open := !addr.IsLoopback() && listenHost != "localhost" && s.TLSClientCA == ""; open && !s.LendToAnyone && (s.SASLMechanism != "" || s.BrokerTLSCert != "") {
		wrong("listen", fmt.Sprintf("anyone who can reach %q would act with the proxy's credentials; listen on loopback, set --tls-client-ca, or allow it with --lend-to-anyone", listenHost))
	}
}
