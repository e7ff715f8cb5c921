package certs

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
)

// OpenListener returns the source for the clients' side, or nil if that has no TLS. It fails if the files are unusable, or
// if with SNI the certificate is for no broker.
func OpenListener(cfg *config.Config, log zerolog.Logger) (*Source, error) {
	if cfg.TLSCert == "" {
		return nil, nil
	}
	s, err := Open(Files{CA: cfg.TLSClientCA, Cert: cfg.TLSCert, Key: cfg.TLSKey}, log)
	if err != nil {
		return nil, fmt.Errorf("TLS on the listeners: %w", err)
	}
	isBroker := func(name string) bool {
		_, ok := cfg.NodeOf(name)
		return ok
	}
	if cfg.SNIHost != "" && !s.Names(cfg.BrokerName(1)) && !slices.ContainsFunc(hostNames(s.leaf()), isBroker) {
		return nil, fmt.Errorf("--sni-host: clients would reject %s for a name such as %s; it is for %s", cfg.TLSCert, cfg.BrokerName(1), s.DescribeNames())
	}
	return s, nil
}

func (s *Source) leaf() *x509.Certificate {
	_, certificates := s.current()
	return certificates[0].Leaf
}

// Names reports whether the certificate is valid for a host. Java and librdkafka take the common name if there is no other.
func (s *Source) Names(host string) bool {
	leaf := *s.leaf()
	leaf.DNSNames = hostNames(&leaf)
	return leaf.VerifyHostname(host) == nil
}

func hostNames(leaf *x509.Certificate) []string {
	if len(leaf.DNSNames) == 0 && leaf.Subject.CommonName != "" {
		return []string{leaf.Subject.CommonName}
	}
	return leaf.DNSNames
}

// DescribeNames lists the hosts that the certificate is for.
func (s *Source) DescribeNames() string {
	leaf := s.leaf()
	names := slices.Clone(hostNames(leaf))
	for _, ip := range leaf.IPAddresses {
		names = append(names, ip.String())
	}
	if len(names) == 0 {
		return "no host"
	}
	return observe.Printable(observe.Text(strings.Join(names, ", ")))
}

// Outdated says why the certificate is not valid now, if so.
func (s *Source) Outdated(now time.Time) string {
	switch leaf := s.leaf(); {
	case now.After(leaf.NotAfter):
		return "expired on " + leaf.NotAfter.Format(time.DateOnly)
	case now.Before(leaf.NotBefore):
		return "is not valid before " + leaf.NotBefore.Format(time.RFC3339)
	}
	return ""
}
