//go:build integration

package integration

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

const password = "test-password"

// secure is a cluster of two brokers with SASL and TLS listeners, ACLs, and sessions of four seconds.
type secure struct {
	cluster
	ca, app *k.Identity
}

var startSecure = sync.OnceValues(func() (s secure, err error) {
	dir, err := os.MkdirTemp("", "batchfit-certificates")
	if err != nil {
		return s, err
	}
	atExit(func() { _ = os.RemoveAll(dir) })
	if s.ca, err = k.NewIdentity(dir, "ca", "", nil); err != nil {
		return s, err
	}
	if s.app, err = k.NewIdentity(dir, "app", "", s.ca); err != nil {
		return s, err
	}
	broker, err := k.NewIdentity(dir, "broker", "127.0.0.1", s.ca)
	if err != nil {
		return s, err
	}
	properties := []string{
		"listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL",
		"ssl.keystore.type=PEM", "ssl.keystore.location=" + broker.BothFile, "ssl.truststore.type=PEM", "ssl.truststore.location=" + s.ca.CertFile,
		"listener.name.ssl.ssl.client.auth=required", "ssl.principal.mapping.rules=RULE:^CN=(.*)$/$1/",
		"sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER", "connections.max.reauth.ms=4000",
	}
	for _, listener := range []string{"sasl_plaintext", "sasl_ssl"} {
		for mechanism, module := range map[string]string{
			"plain": `plain.PlainLoginModule required user_app="` + password + `"`, "scram-sha-256": "scram.ScramLoginModule required", "scram-sha-512": "scram.ScramLoginModule required",
			"oauthbearer": `oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker"`,
		} {
			properties = append(properties, fmt.Sprintf("listener.name.%s.%s.sasl.jaas.config=org.apache.kafka.common.security.%s;", listener, mechanism, module))
		}
	}
	s.Cluster, err = realkafka.Start(realkafka.Options{
		Version: "4.4.0", Brokers: 2, Listeners: []string{"SASL_PLAINTEXT", "SASL_SSL", "SSL"}, Properties: properties,
		ClusterProperties: []string{"authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer", "super.users=User:ANONYMOUS"},
	})
	if err != nil {
		return s, err
	}
	atExit(s.Close)
	for _, mechanism := range []kadm.ScramMechanism{kadm.ScramSha256, kadm.ScramSha512} {
		if _, err := s.Admin.AlterUserSCRAMs(context.Background(), nil, []kadm.UpsertSCRAM{{User: "app", Mechanism: mechanism, Iterations: 4096, Password: password}}); err != nil {
			return s, err
		}
	}
	// The user may write to the topics, and may describe the configs of none.
	_, err = s.Admin.CreateACLs(context.Background(),
		kadm.NewACLs().Allow("User:app").Operations(kadm.OpWrite, kadm.OpDescribe).Topics("topic-").ResourcePatternType(kadm.ACLPatternPrefixed))
	settle()
	return s, err
})

func secureKafka(t *testing.T) secure {
	t.Helper()
	t.Parallel()
	s, err := startSecure()
	k.Must(t, err)
	s.t = t
	return s
}

func (s secure) seed(listener string) string { return s.Nodes[0].Listeners[listener] }

func token() string {
	encode := base64.RawURLEncoding.EncodeToString
	claims := fmt.Appendf(nil, `{"sub":"app","iat":%d,"exp":%d}`, time.Now().Unix()-60, time.Now().Unix()+3600)
	return encode([]byte(`{"alg":"none"}`)) + "." + encode(claims) + "."
}

// produceFor sends oversized batches to both partitions for a time, and checks the log.
func (s secure) produceFor(duration time.Duration, p *proxytest.Proxy, options ...kgo.Opt) {
	s.t.Helper()
	topic := s.topicOf(2, "max.message.bytes=50000")
	producer := s.client(p.Addr(), largeBatches(append(options, kgo.StopProducerOnDataLossDetected())...)...)
	var sent [][]byte
	for end := time.Now().Add(duration); len(sent) == 0 || time.Now().Before(end); time.Sleep(200 * time.Millisecond) {
		values := lines(len(sent), 200, 1000)
		k.Must(s.t, producer.ProduceSync(s.ctx(), slices.Concat(toRecords(topic, 0, values), toRecords(topic, 1, values))...).FirstErr())
		sent = append(sent, values...)
	}
	s.wantStored(topic, sent)
	k.SameValues(s.t, valuesOf(s.read(topic, 1)), sent)
	k.Equal(s.t, "the limit was learned", p.Metric("batchfit_topic_limit_bytes", `source="learned"`) > 0, true)
	k.Equal(s.t, "a secret is in the log", strings.Contains(p.Log(), password), false)
}

// wantUser checks that the clients which have produced are named by their user, and that no secret is in the report.
func wantUser(t *testing.T, report diagnosis.Report) {
	t.Helper()
	for _, client := range report.Clients {
		k.Equal(t, "the user of "+client.ID+" is known", client.User == "app" || client.Batches == 0, true)
	}
	text := fmt.Sprintf("%+v", report)
	k.Equal(t, "a secret is in the report", strings.Contains(text, password) || strings.Contains(text, token()[:20]), false)
}

func TestClientsOwnAuthenticationPassesThrough(t *testing.T) {
	t.Parallel()
	for name, mechanism := range map[string]sasl.Mechanism{
		"PLAIN": plain.Auth{User: "app", Pass: password}.AsMechanism(), "SCRAM": scram.Auth{User: "app", Pass: password}.AsSha512Mechanism(),
		"OAUTHBEARER": oauth.Auth{Token: token()}.AsMechanism(),
	} {
		t.Run(name, func(t *testing.T) {
			s := secureKafka(t)
			p := proxytest.Start(t, s.seed("SASL_SSL"), func(c *config.Config) { c.BrokerTLSCA = s.ca.CertFile })
			s.produceFor(0, p, kgo.SASL(mechanism))
			wantUser(t, p.Report())
		})
	}
}

func TestBareTokensOfHandshakeV0PassThrough(t *testing.T) {
	t.Parallel()
	for _, mechanism := range []string{"PLAIN", "SCRAM-SHA-256", "OAUTHBEARER"} {
		t.Run(mechanism, func(t *testing.T) {
			s := secureKafka(t)
			topic, values := s.topic("max.message.bytes=50000"), lines(0, 500, 1000)
			p := proxytest.Start(t, s.seed("SASL_PLAINTEXT"))
			startDriver(t, kafkaPython("2.0.2")(t, "produce"), p.Addr(), topic, "none", "batch_size=1000000", "linger_ms=500", "retries=5", "api_version=(2,1,0)",
				"security_protocol='SASL_PLAINTEXT'", "sasl_mechanism='"+mechanism+"'", "sasl_plain_username='app'", "sasl_plain_password='"+password+"'",
				"sasl_oauth_token_provider='"+token()+"'").send(values...).wantAcknowledged(len(values))
			s.waitStored(topic, values)
			wantUser(t, p.Report())
		})
	}
}

func TestJavaAuthenticatesAgainWithRequestsInFlightAndOutlivesARestart(t *testing.T) {
	s := secureKafka(t)
	topic := s.topic("max.message.bytes=50000")
	// The seed is the broker that does not lead, so after the restart the leader's port leads to the wrong one.
	p := proxyProcess(t, s.Nodes[s.describe(topic).Partitions[0].Leader%2].Listeners["SASL_PLAINTEXT"], "--grace", "0s")
	producer := startDriver(t, java(t, "3.9.1", "Produce"), p.Address, topic, "none", "batch.size=300000", "linger.ms=100", "security.protocol=SASL_PLAINTEXT",
		"sasl.mechanism=SCRAM-SHA-256", `sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required username="app" password="`+password+`";`)
	var sent [][]byte
	feed := func(duration time.Duration) {
		for end := time.Now().Add(duration); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
			producer.send(lines(len(sent), 100, 1000)...)
			sent = append(sent, lines(len(sent), 100, 1000)...)
		}
	}
	k.Eventually(t, "records arrive", func() bool { feed(time.Second); return len(producer.printed("ok")) > 0 })
	feed(9 * time.Second)
	k.Must(t, p.Restart(syscall.SIGTERM))
	feed(2 * time.Second)
	producer.call("flush", "count=successful-reauthentication-total").wantAcknowledged(len(sent))
	s.wantStored(topic, sent)
	k.Equal(t, "the producer re-authenticated", producer.printed("successful-reauthentication-total")[0] != "0", true)
}

func TestProxyAuthenticatesForAClientThatCannotAndRenewsItsSession(t *testing.T) {
	t.Parallel()
	for _, mechanism := range []string{config.Plain, config.ScramSHA256, config.ScramSHA512, config.OAuthBearer} {
		t.Run(mechanism, func(t *testing.T) {
			s := secureKafka(t)
			p := proxytest.Start(t, s.seed("SASL_SSL"), func(c *config.Config) {
				c.BrokerTLSCA, c.SASLMechanism, c.SASLUser = s.ca.CertFile, mechanism, "app"
				c.SASLPasswordFile, c.SASLTokenFile = k.SecretFile(t, password), k.SecretFile(t, token())
				if mechanism == config.OAuthBearer {
					c.SASLExtensions = "logicalCluster=lkc-1,identityPoolId=pool-1"
				}
			})
			s.produceFor(6*time.Second, p)
			k.Equal(t, "faults", p.Metric("batchfit_connection_faults_total"), 0)
		})
	}
}

func TestIdleProxyKeepsOneConnectionToASASLListener(t *testing.T) {
	s := secureKafka(t)
	counted := func(settings func(*config.Config)) (*proxytest.Proxy, *atomic.Int32) {
		connections, seed := new(atomic.Int32), s.seed("SASL_PLAINTEXT")
		counter := k.Forward(t, "127.0.0.1:0", func(client net.Conn) net.Conn {
			connections.Add(1)
			return k.To(seed)(client)
		})
		return proxytest.Start(t, seed, settings, func(c *config.Config) { c.BrokerMap = []string{seed + "=" + counter} }), connections
	}
	passing, unauthenticated := counted(func(*config.Config) {})
	lending, authenticated := counted(func(c *config.Config) {
		c.SASLMechanism, c.SASLUser, c.SASLPasswordFile = config.ScramSHA256, "app", k.SecretFile(t, password)
	})
	time.Sleep(16 * time.Second) // three probes, and four of the broker's sessions
	k.Must(t, errors.Join(passing.Ready(), lending.Ready()))
	k.Equal(t, "connections with credentials, of which one verifies the map", authenticated.Load(), 2)
	k.Equal(t, "connections without, of which two find that it requires SASL", unauthenticated.Load(), 3)
}

func TestProxyShowsAClientCertificate(t *testing.T) {
	s := secureKafka(t)
	s.produceFor(0, proxytest.Start(t, s.seed("SSL"), func(c *config.Config) {
		c.BrokerTLSCA, c.BrokerTLSCert, c.BrokerTLSKey = s.ca.CertFile, s.app.CertFile, s.app.KeyFile
	}))
}

func TestCheckNamesWhatIsWrongWithASecuredCluster(t *testing.T) {
	s := secureKafka(t)
	topic, ca := s.topic("max.message.bytes=50000"), "--broker-tls-ca="+s.ca.CertFile
	authentication := func(secret string) []string {
		return []string{s.seed("SASL_SSL"), ca, "--sasl-mechanism=SCRAM-SHA-256", "--sasl-user=app", "--sasl-password-file=" + k.SecretFile(t, secret)}
	}
	for _, c := range []struct {
		flags    []string
		succeeds bool
		want     []string
	}{
		{[]string{s.Addr()}, true, []string{"19094 responds", "19095 responds", topic + " split 50000 topic"}},
		{authentication(password), true, []string{"Authentication with scram-sha-256 worked", topic + " split unknown to be learned (TOPIC_AUTHORIZATION_FAILED)"}},
		{[]string{s.seed("SASL_PLAINTEXT")}, true, []string{"requires SASL"}},
		{authentication("wrong"), false, []string{"cannot authenticate", "--sasl-password-file", "SASL_AUTHENTICATION_FAILED"}},
		{[]string{s.seed("SASL_SSL")}, false, []string{"the broker expects TLS"}},
		{[]string{s.seed("PLAINTEXT"), ca}, false, []string{"the proxy expects TLS"}},
		{[]string{s.seed("SASL_SSL"), "--broker-tls"}, false, []string{"unknown authority"}},
		{[]string{strings.Replace(s.seed("SASL_SSL"), "127.0.0.1", "localhost", 1), ca}, false, []string{"match localhost"}},
		{[]string{s.seed("SSL"), ca}, false, []string{"certificate"}},
	} {
		out, err := realkafka.Command(batchfit(t)[0], append([]string{"check", "--brokers"}, c.flags...)...).CombinedOutput()
		k.Contains(t, strings.Join(strings.Fields(string(out)), " "), c.want...)
		k.Equal(t, "success of "+string(out), err == nil, c.succeeds)
	}
}

func TestCheckFindsBrokersThatTheMapHasSwapped(t *testing.T) {
	s := secureKafka(t)
	one, two := s.Nodes[0].Address, s.Nodes[1].Address
	check := func(brokerMap string) (string, error) {
		out, err := realkafka.Command(batchfit(t)[0], "check", "--brokers", one, "--state", "none", "--broker-map", brokerMap).CombinedOutput()
		return string(out), err
	}
	out, err := check(one + "=" + two + "," + two + "=" + one)
	k.Contains(t, fmt.Sprint(out, err), "node 1: --broker-map leads to another node", "node 2: --broker-map leads to another node", "exit status 1")
	_, err = check(one + "=" + one + "," + two + "=" + two)
	k.Must(t, err)
}

func TestLeaderWhosePortIsNotPublishedIsReported(t *testing.T) {
	s := secureKafka(t)
	topic, published := s.topic(), realkafka.FreeAddress(brokerPorts)
	_, portText, _ := net.SplitHostPort(published)
	first, _ := strconv.Atoi(portText)
	p := proxytest.Start(t, s.Addr(), func(c *config.Config) { c.AdvertisePort = first })
	leader := int(s.describe(topic).Partitions[0].Leader)
	for _, above := range []int{0, 1 + (3 - leader)} { // the bootstrap port, and the other broker's
		k.Forward(t, fmt.Sprint("127.0.0.1:", first+above), k.To(fmt.Sprint("127.0.0.1:", p.Port()+above)))
	}
	startDriver(t, java(t, "3.9.1", "Produce"), published, topic, "none").send(lines(0, 10, 100)...)
	k.Eventually(t, "the client has reached the other broker", func() bool { return p.Metric("batchfit_connections_accepted_total") > 1 })
	time.Sleep(10 * time.Second) // it takes twice that
	p.WantLog("never reach a broker's port", "--broker-ports", fmt.Sprint("127.0.0.1:", first+1+leader))
}
