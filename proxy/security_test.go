package proxy_test

import (
	"crypto/tls"
	"encoding/json"
	"os"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func identity(t *testing.T, dir, name string, issuer *k.Identity) *k.Identity {
	t.Helper()
	id, err := k.NewIdentity(dir, name, "127.0.0.1", issuer)
	k.Must(t, err)
	return id
}

func secured(client *k.Client, settings *tls.Config) *tls.Conn {
	settings.ServerName = "127.0.0.1"
	conn := tls.Client(client.Conn, settings)
	client.Conn = conn
	return conn
}

func TestListenerServesTLSAndPicksUpANewCertificate(t *testing.T) {
	dir := t.TempDir()
	ca, nextCA := identity(t, dir, "ca", nil), identity(t, dir, "next-ca", nil)
	server := identity(t, dir, "server", ca)
	broker, p, first := start(t, func(c *config.Config) { c.TLSCert, c.TLSKey = server.CertFile, server.KeyFile })
	secured(first, ca.Trust())
	k.WantCode(t, first.Produce(topic, large(1)), nil)
	k.Equal(t, "records fetched", len(fetchThrough(broker, first, largeFetch(18)).Topics[1].Partitions[2].RecordBatches), 3<<20)

	k.Must(t, os.WriteFile(server.KeyFile, []byte("half written"), 0o600))
	k.Must(t, secured(p.Dial(), ca.Trust()).Handshake())
	p.WantLog("the earlier ones stay in use")

	identity(t, dir, "server", nextCA)
	k.Must(t, secured(p.Dial(), nextCA.Trust()).Handshake())
	k.WantCode(t, first.Produce(topic, small(2)), nil)

	plaintext := p.Dial()
	plaintext.Send(kmsg.NewPtrApiVersionsRequest())
	plaintext.WantClosed()
	p.WantLog(`"fault":"tls_failed"`, "this port expects TLS")
}

func TestClientWithoutACertificateNeverReachesTheBroker(t *testing.T) {
	dir := t.TempDir()
	ca := identity(t, dir, "ca", nil)
	server := identity(t, dir, "server", ca)
	broker, p, stranger := start(t, func(c *config.Config) {
		c.TLSCert, c.TLSKey, c.TLSClientCA = server.CertFile, server.KeyFile, ca.CertFile
	})
	secured(stranger, ca.Trust())
	stranger.Send(kmsg.NewPtrHeartbeatRequest())
	stranger.WantClosed()
	p.WantLog(`"fault":"tls_failed"`, "certificate")
	k.Equal(t, "requests", len(broker.Requests(kmsg.Heartbeat)), 0)

	client := p.Dial()
	secured(client, ca.Trust(identity(t, dir, "client", ca).Certificate))
	k.WantCode(t, client.Produce(topic, small(1)), nil)
}

func TestProxyAuthenticatesToMSKWithKeysFromTheEnvironment(t *testing.T) {
	for name, value := range map[string]string{
		"AWS_ACCESS_KEY_ID": "MADEUPKEYID", "AWS_SECRET_ACCESS_KEY": "made-up-secret", "AWS_SESSION_TOKEN": "", "AWS_REGION": "eu-west-1", "AWS_PROFILE": "",
		"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull,
	} {
		t.Setenv(name, value)
	}
	broker := k.NewBroker(t, limit)
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.SASLAuthenticate {
			e.Response = &kmsg.SASLAuthenticateResponse{Version: e.Request.GetVersion(), SASLAuthBytes: []byte(`{"version":"2020_10_22"}`)}
		}
	})
	p := proxytest.Start(t, broker.Addr(), func(c *config.Config) { c.SASLMechanism = "AWS_MSK_IAM" })
	k.WantCode(t, p.Dial().Produce(topic, large(1)), nil)

	k.Contains(t, string(broker.Requests(kmsg.SASLHandshake)[0].Frame), "AWS_MSK_IAM")
	authentication, _ := broker.Requests(kmsg.SASLAuthenticate)[0].Request.(*kmsg.SASLAuthenticateRequest)
	var signed map[string]string
	k.Must(t, json.Unmarshal(authentication.SASLAuthBytes, &signed))
	k.Equal(t, "host", signed["host"], "127.0.0.1")
	k.Contains(t, signed["x-amz-credential"], "MADEUPKEYID/", "/eu-west-1/kafka-cluster/")
	k.Equal(t, "signature length", len(signed["x-amz-signature"]), 64)

	withSASL := p.Dial()
	withSASL.Send(&kmsg.SASLHandshakeRequest{Version: 1, Mechanism: "PLAIN"})
	withSASL.WantClosed()
	p.WantLog("the proxy does that for it")
}
