package config

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
)

// PasswordVariable is the environment variable that can hold the SASL password. No flag can: others could read it.
const PasswordVariable = "BATCHFIT_SASL_PASSWORD"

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

	LendToAnyone bool `help:"Allow the proxy's own credentials or client certificate on a listener that is neither loopback nor protected by --tls-client-ca."`
}

// UsesBrokerTLS reports whether connections to the brokers use TLS.
func (s *Security) UsesBrokerTLS() bool {
	return s.BrokerTLS || s.BrokerTLSCA != "" || s.BrokerTLSCert != ""
}

// Mechanism returns SASLMechanism as one of the constants, however Kafka or the user spells it.
func (s *Security) Mechanism() string {
	return strings.ReplaceAll(strings.ToLower(s.SASLMechanism), "_", "-")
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

	switch mechanism := s.Mechanism(); mechanism {
	case "":
		needs(s.SASLUser != "", "sasl-user", false, "sasl-mechanism")
		needs(s.SASLPasswordFile != "", "sasl-password-file", false, "sasl-mechanism")
		needs(s.SASLTokenFile != "", "sasl-token-file", false, "sasl-mechanism")
	case Plain, ScramSHA256, ScramSHA512:
		needs(true, "sasl-mechanism", s.SASLUser != "", "sasl-user")
		needs(true, "sasl-mechanism", s.SASLPasswordFile != "" || os.Getenv(PasswordVariable) != "", "sasl-password-file, or "+PasswordVariable)
	case OAuthBearer:
		needs(true, "sasl-mechanism", s.SASLTokenFile != "", "sasl-token-file")
	case AWSMSKIAM:
	default:
		wrong("sasl-mechanism", notOneOf(mechanism, Plain, ScramSHA256, ScramSHA512, OAuthBearer, AWSMSKIAM))
	}

	addr, _ := netip.ParseAddr(listenHost)
	if open := !addr.IsLoopback() && listenHost != "localhost" && s.TLSClientCA == ""; open && !s.LendToAnyone && (s.SASLMechanism != "" || s.BrokerTLSCert != "") {
		wrong("listen", fmt.Sprintf("anyone who can reach %q would act with the proxy's credentials; listen on loopback, set --tls-client-ca, or allow it with --lend-to-anyone", listenHost))
	}
}
