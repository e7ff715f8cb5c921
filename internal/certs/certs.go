// Package certs makes TLS settings from files, and follows the files when they change.
package certs

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/rs/zerolog"
)

// Files names PEM files. Any may be empty, but Cert and Key go together.
type Files struct{ CA, Cert, Key string }

// Source reads its files again for each handshake, which costs far less than the handshake. While they are
// unusable, as between the writing of a certificate and of its key, it keeps what it last read.
type Source struct {
	files Files
	log   zerolog.Logger

	mu           sync.Mutex // guards the rest
	contents     [][]byte
	cas          *x509.CertPool
	certificates []tls.Certificate
}

// Open reads the files, and fails if they are unusable.
func Open(files Files, log zerolog.Logger) (*Source, error) {
	s := &Source{files: files, log: log}
	_, err := s.refresh()
	return s, err
}

func (s *Source) refresh() (changed bool, err error) {
	contents := make([][]byte, 3)
	for i, name := range []string{s.files.CA, s.files.Cert, s.files.Key} {
		if name != "" {
			var readErr error
			contents[i], readErr = os.ReadFile(name)
			err = errors.Join(err, readErr)
		}
	}
	if slices.EqualFunc(contents, s.contents, bytes.Equal) {
		return false, nil
	}
	if s.contents = contents; err != nil {
		return true, err
	}
	var cas *x509.CertPool
	if s.files.CA != "" {
		if cas = x509.NewCertPool(); !cas.AppendCertsFromPEM(contents[0]) {
			return true, fmt.Errorf("%s holds no certificate in PEM form", s.files.CA)
		}
	}
	if s.files.Cert != "" {
		certificate, err := tls.X509KeyPair(contents[1], contents[2])
		if err != nil {
			return true, fmt.Errorf("%s and %s: %w", s.files.Cert, s.files.Key, err)
		}
		s.certificates = []tls.Certificate{certificate}
	}
	s.cas = cas
	return true, nil
}

func (s *Source) current() (*x509.CertPool, []tls.Certificate) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if changed, err := s.refresh(); err != nil {
		s.log.Warn().Err(err).Msg("the changed TLS files are unusable; the earlier ones stay in use")
	} else if changed {
		s.log.Info().Str("certificate", s.files.Cert).Str("ca", s.files.CA).Msg("TLS files read again")
	}
	return s.cas, s.certificates
}

// Client returns the settings for one connection to a host, whose name is verified.
func (s *Source) Client(host string) *tls.Config {
	cas, certificates := s.current()
	return &tls.Config{ServerName: host, RootCAs: cas, Certificates: certificates}
}

// Server returns the settings for one client. With CAs, it must show a certificate from one of them.
func (s *Source) Server() *tls.Config {
	cas, certificates := s.current()
	config := &tls.Config{ClientCAs: cas, Certificates: certificates, SessionTicketsDisabled: true}
	if cas != nil {
		config.ClientAuth = tls.RequireAndVerifyClientCert
	}
	return config
}
