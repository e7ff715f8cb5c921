package kafkatest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"time"
)

// Identity is a certificate and its key, also as PEM files.
type Identity struct {
	CertFile, KeyFile string
	// BothFile holds the key and then the certificate, as Kafka's key store wants them.
	BothFile string

	tls.Certificate
}

// NewIdentity makes a certificate for a host, in files under dir that are named after it. Without an issuer it is a CA.
func NewIdentity(dir, name, host string, issuer *Identity) (*Identity, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		IsCA: issuer == nil, BasicConstraintsValid: true,
	}
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else if host != "" {
		template.DNSNames = []string{host}
	}
	if issuer == nil {
		issuer = &Identity{Certificate: tls.Certificate{Leaf: template, PrivateKey: key}}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	if err != nil {
		return nil, err
	}
	keyDER, _ := x509.MarshalPKCS8PrivateKey(key)
	certPEM, keyPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})
	base := filepath.Join(dir, name)
	id := &Identity{CertFile: base + ".crt", KeyFile: base + ".key", BothFile: base + ".pem"}
	for file, text := range map[string]string{id.CertFile: string(certPEM), id.KeyFile: string(keyPEM), id.BothFile: string(keyPEM) + string(certPEM)} {
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			return nil, err
		}
	}
	id.Certificate, err = tls.X509KeyPair(certPEM, keyPEM)
	return id, err
}

// Trust returns TLS settings that trust this CA alone, and show the given certificates.
func (id *Identity) Trust(show ...tls.Certificate) *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(id.Leaf)
	return &tls.Config{RootCAs: roots, Certificates: show}
}
