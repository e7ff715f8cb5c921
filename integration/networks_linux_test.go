//go:build integration

package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// site is a namespace with a real broker and a KDC. Its tests follow the recipes of docs/deployment.md.
type site struct {
	*namespace
	cluster
	ca *k.Identity
}

// Kafka 3.9.1 is the last that takes Kerberos from every client back to 0.9.
const siteKafka = "3.9.1"

func TestAnyNetwork(t *testing.T) {
	prepare := func() map[string][]string {
		_, err := realkafka.Classpath("org.apache.kafka:kafka_2.13:" + siteKafka)
		k.Must(t, err)
		commands := map[string][]string{}
		for _, version := range []string{"0.9.0.1", "0.10.2.2", "3.9.1", "4.4.0"} {
			commands[version] = java(t, version, "Produce")
		}
		return commands
	}
	inNamespace(t, prepare, func(n *namespace) {
		s := startSite(t, n)
		for _, c := range []struct {
			name string
			test func(site, *testing.T)
		}{
			{"ports published under other numbers", site.otherPorts},
			{"HAProxy in front of two replicas", site.haproxy},
			{"an SSH tunnel", site.tunnel},
			{"one TLS port", site.oneTLSPort},
			{"an ACL by host", site.aclByHost},
			{"two clusters", site.twoClusters},
			{"redirect touches only its own table", site.redirectRules},
			{"transparent over IPv4 and IPv6", site.transparent},
			{"transparent with Kerberos", site.kerberos},
			{"transparent with TLS", site.transparentTLS},
			{"transparent to other destinations", site.otherDestinations},
			{"transparent with SASL and a bootstrap balancer", site.saslBehindABalancer},
			{"transparent in a loop", site.loop},
		} {
			t.Run(c.name, func(t *testing.T) {
				s.t = t
				c.test(s, t)
			})
		}
	})
}

func startSite(t *testing.T, n *namespace) site {
	s := site{namespace: n}
	s.ca = s.identity(t, "ca", "")
	keytab := s.startKDC(t)
	var err error
	s.Cluster, err = realkafka.Start(realkafka.Options{
		Version: siteKafka, Brokers: 1,
		ListenersAt: map[string]string{"APP": "kafka.test:9092", "SASL": "kafka.test:9093", "SSL": "kafka.test:9094", "APP6": "kafka6.test:9095"},
		Properties: []string{
			"listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,APP:PLAINTEXT,APP6:PLAINTEXT,SASL:SASL_PLAINTEXT,SSL:SSL",
			"ssl.keystore.type=PEM", "ssl.keystore.location=" + s.identity(t, "broker", "kafka.test").BothFile,
			"sasl.enabled.mechanisms=GSSAPI,PLAIN", "sasl.kerberos.service.name=kafka",
			"listener.name.sasl.gssapi.sasl.jaas.config=" + kerberosLogin("kafka/kafka.test", keytab),
			`listener.name.sasl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_app="` + password + `";`,
			"authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer", "allow.everyone.if.no.acl.found=true",
		},
	})
	k.Must(t, err)
	t.Cleanup(s.Close)
	return s
}

// identity makes a certificate of the site's CA, whose files the proxy's user can read.
func (s site) identity(t *testing.T, name, host string) *k.Identity {
	id, err := k.NewIdentity(s.Dir, name, host, s.ca)
	k.Must(t, err)
	k.Must(t, run(".", "chmod", "644", id.CertFile, id.KeyFile))
	return id
}

func kerberosLogin(principal, keytab string) string {
	return fmt.Sprintf(`com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true keyTab="%s" principal="%s@TEST";`, keytab, principal)
}

// startKDC returns a keytab for the broker and the application.
func (s site) startKDC(t *testing.T) (keytab string) {
	conf := s.file(t, "krb5.conf", strings.ReplaceAll(`[libdefaults]
default_realm = TEST
dns_lookup_kdc = false
dns_canonicalize_hostname = false
rdns = false
udp_preference_limit = 1
[realms]
TEST = {
  kdc = 127.0.0.1:88
  database_name = DIR/principals
  key_stash_file = DIR/stash
  kdc_listen = 127.0.0.1:88
  kdc_tcp_listen = 127.0.0.1:88
}
`, "DIR", s.Dir))
	t.Setenv("KRB5_CONFIG", conf)
	t.Setenv("KRB5_KDC_PROFILE", conf)
	t.Setenv("JAVA_TOOL_OPTIONS", "-Djava.security.krb5.conf="+conf)
	keytab = filepath.Join(s.Dir, "keytab")
	mustOutput(t, "kdb5_util", "create", "-s", "-P", password)
	for _, principal := range []string{"kafka/kafka.test", "app"} {
		mustOutput(t, "kadmin.local", "-p", "admin", "addprinc", "-randkey", principal)
		mustOutput(t, "kadmin.local", "-p", "admin", "ktadd", "-k", keytab, principal)
	}
	daemon(t, "127.0.0.1:88", "krb5kdc", "-n")
	return keytab
}

// largeJavaBatches are far over smallTopic's limit.
var largeJavaBatches = []string{"batch.size=500000", "linger.ms=200"}

func (s site) smallTopic() string { return s.topic("max.message.bytes=50000") }

// produce sends oversized batches with a Java client, and checks that all is stored once and in order.
func (s site) produce(t *testing.T, command []string, bootstrap string, settings ...string) {
	t.Helper()
	topic, values := s.smallTopic(), lines(0, 1500, 1000)
	startDriver(t, command, slices.Concat([]string{bootstrap, topic, "none"}, largeJavaBatches, settings)...).send(values...).wantAcknowledged(len(values))
	s.waitStored(topic, values)
}

// produceWithKcat is produce for librdkafka.
func (s site) produceWithKcat(t *testing.T, bootstrap string, flags ...string) {
	t.Helper()
	topic, values := s.smallTopic(), lines(0, 1500, 1000)
	kcat := startDriver(t, []string{"kcat", "-P", "-b", bootstrap, "-t", topic, "-X", "linger.ms=200"}, flags...).send(values...).finish()
	k.Equal(t, "kcat succeeded", kcat.cmd.ProcessState.Success(), true)
	s.waitStored(topic, values)
}

func (s site) trustingCA() []string {
	return []string{"security.protocol=SSL", "ssl.truststore.type=PEM", "ssl.truststore.location=" + s.ca.CertFile}
}

func (s site) nft(t *testing.T, rules string) {
	t.Helper()
	mustOutput(t, "nft", "-f", s.file(t, "rules.nft", "table inet test {\n"+rules+"\n}\n"))
	t.Cleanup(func() { mustOutput(t, "nft", "delete", "table", "inet", "test") })
}

func readFile(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(name)
	k.Must(t, err)
	return string(text)
}
