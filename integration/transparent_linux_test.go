//go:build integration

package integration

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func (s site) redirect(t *testing.T, ports string) {
	t.Helper()
	mustOutput(t, s.asUser("0", "redirect", "--ports", ports, "--to", "19092", "--skip-uid", proxyUID)...)
	t.Cleanup(func() { mustOutput(t, s.asUser("0", "redirect", "--remove")...) })
}

func (s site) redirectRules(t *testing.T) {
	s.nft(t, "chain output { type nat hook output priority -100; tcp dport 1 redirect to :2; }")
	rules := func() string { return mustOutput(t, "nft", "list", "ruleset") }
	before := rules()
	s.redirect(t, "9000")
	s.redirect(t, "9092,9094-9095")
	k.Contains(t, rules(), before, "meta skuid != 65532 tcp dport 9092 redirect to :19092", "tcp dport 9094-9095 redirect")
	k.Equal(t, "rules", strings.Count(rules(), ":19092"), 2)

	out, err := output(s.asUser("0", "check", "--transparent", "--brokers", "kafka.test:9093", "--listen", "127.0.0.1:19099", "--state", "none"))
	k.Contains(t, fmt.Sprint(err, out), "exit status 1", "those of uid 65532", "is 19092, and the port of --listen is 19099", "lacks 9093")
	k.Contains(t, mustOutput(t, s.asUser(proxyUID, "check", "--transparent", "--brokers", "kafka.test:9092", "--state", "none")...), "as root to compare")

	out, err = output(s.asUser(proxyUID, "redirect", "--remove"))
	k.Contains(t, fmt.Sprint(err, out), "exit status 1", "NET_ADMIN")
	k.Contains(t, mustOutput(t, s.asUser("0", "redirect", "--remove")...), "are removed")
	k.Contains(t, mustOutput(t, s.asUser("0", "redirect", "--remove")...), "no rules")
	k.Equal(t, "rules afterwards", rules(), before)
}

func (s site) transparent(t *testing.T) {
	s.redirect(t, "9092,9095")
	p := s.serve(t, "--transparent", "--brokers", "kafka.test:9092")
	s.produce(t, s.Commands["4.4.0"], "kafka.test:9092")
	s.produceWithKcat(t, "kafka6.test:9095") // another listener of the same cluster
	topic, values := s.smallTopic(), lines(0, 100, 100)
	k.Must(t, s.client("kafka.test:9092").ProduceSync(s.ctx(), toRecords(topic, 0, values)...).FirstErr())
	read := mustOutput(t, "kcat", "-q", "-b", "kafka.test:9092", "-G", "group", "-X", "auto.offset.reset=earliest", "-c", "100", topic)
	k.Equal(t, "a group has read them", read == string(bytes.Join(values, []byte(" "))), true)
	listed := k.Ask[*kmsg.MetadataResponse](k.Dial(t, "kafka.test:9092"), new(kmsg.MetadataRequest)).Brokers[0]
	k.Equal(t, "the broker's address", fmt.Sprint(listed.Host, ":", listed.Port), "kafka.test:9092")
	k.Contains(t, mustOutput(t, s.asUser("0", "check", "--transparent", "--brokers", "kafka.test:9092", "--state", "none")...), "redirected to port 19092")
	p.wantOwnFindings()
}

func (s site) kerberos(t *testing.T) {
	login := kerberosLogin("app", filepath.Join(s.Dir, "keytab"))
	javaWithLogin := func(version string) []string {
		jaas := s.file(t, "jaas.conf", "KafkaClient { "+login+" };")
		return slices.Insert(slices.Clone(s.Commands[version]), 1, "-Djava.security.auth.login.config="+jaas, "--add-exports=java.security.jgss/sun.security.krb5=ALL-UNNAMED")
	}
	settings := []string{"security.protocol=SASL_PLAINTEXT", "sasl.kerberos.service.name=kafka"}

	// The ticket is for the host that the client dials, and the KDC has none for the proxy's.
	p := s.serve(t, "--brokers", "kafka.test:9093")
	failing := startDriver(t, javaWithLogin("4.4.0"), append([]string{"127.0.0.1:19092", s.smallTopic(), "none"}, settings...)...).send(line(0, 100))
	k.Eventually(t, "the client fails", func() bool { return len(failing.printed("error")) > 0 })
	k.Contains(t, failing.printed("error")[0], "SaslAuthenticationException")
	k.Contains(t, p.log(), `"mechanism":"GSSAPI"`, "use --transparent")
	failing.kill()
	p.Stop(os.Interrupt)

	s.redirect(t, "9093")
	p = s.serve(t, "--transparent", "--brokers", "kafka.test:9093")
	for _, version := range []string{"4.4.0", "0.10.2.2", "0.9.0.1"} { // SaslHandshake v1, v0 and none
		s.produce(t, javaWithLogin(version), "kafka.test:9093", settings...)
	}
	p.wantOwnFindings()
	k.Equal(t, "a connection failed", strings.Contains(p.log(), `"fault"`), false)
}

func (s site) transparentTLS(t *testing.T) {
	s.redirect(t, "9094")
	trust := []string{"-X", "security.protocol=ssl", "-X", "ssl.ca.location=" + s.ca.CertFile}
	p := s.serve(t, "--transparent", "--brokers", "kafka.test:9094").waitReady()
	topic, values := s.topic(), lines(0, 3000, 1000)
	startDriver(t, []string{"kcat", "-P", "-b", "kafka.test:9094", "-t", topic}, trust...).send(values...).finish()
	s.waitStored(topic, values)
	k.Contains(t, p.waitFinding("tls_unread"), "192.0.2.10:9094", "--tls-cert")
	p.wantOwnFindings("tls_unread")
	k.Equal(t, "topics seen", len(p.report().Topics), 0)
	p.Stop(os.Interrupt)

	// A certificate alone must not end TLS that the proxy would then not speak to the broker.
	own := s.identity(t, "stand-in", "kafka.test")
	p = s.serve(t, "--transparent", "--brokers", "kafka.test:9094", "--tls-cert", own.CertFile, "--tls-key", own.KeyFile)
	k.Contains(t, mustOutput(t, append([]string{"kcat", "-L", "-b", "kafka.test:9094"}, trust...)...), "broker 1 at kafka.test:9094")
	p.Stop(os.Interrupt)

	// Both remedies work.
	p = s.serve(t, "--transparent", "--brokers", "kafka.test:9094", "--broker-tls-ca", s.ca.CertFile, "--tls-cert", own.CertFile, "--tls-key", own.KeyFile)
	s.produceWithKcat(t, "kafka.test:9094", trust...)
	s.produceWithKcat(t, "kafka.test:9094")
	p.wantOwnFindings()
}

func (s site) otherDestinations(t *testing.T) {
	other, batch := otherCluster(t, "192.0.2.20:9092"), k.Uncompressed(k.Noise(1, 50, 1000))
	k.Forward(t, "192.0.2.11:9092", func(client net.Conn) net.Conn { // it speaks first, and then echoes
		_, _ = io.WriteString(client, "hello")
		_, _ = io.Copy(client, client)
		return nil
	})
	s.redirect(t, "9092")
	p := s.serve(t, "--transparent", "--brokers", "kafka.test:9092")

	k.WantCode(t, k.Dial(t, "other.test:9092").Produce("events", batch), kerr.MessageTooLarge)
	k.Equal(t, "requests at the other cluster", len(other.Requests(kmsg.Produce)), 1)
	k.Contains(t, p.waitFinding("passed_through"), "192.0.2.20:9092", "--brokers")

	conn, noise := k.Dial(t, "one.test:9092"), k.Noise(2, 1, 3<<20)[0].Value
	k.Must(t, conn.SetDeadline(time.Now().Add(k.Patience)))
	_, err := io.ReadFull(conn, make([]byte, len("hello")))
	k.Must(t, err)
	go func() {
		_, _ = conn.Write(noise)
		_ = conn.Conn.(*net.TCPConn).CloseWrite()
	}()
	echoed, err := io.ReadAll(conn)
	k.Must(t, err)
	k.Equal(t, "the echo is whole", bytes.Equal(echoed, noise), true)

	k.Dial(t, "two.test:9092").WantClosed() // nothing listens there
	direct := k.Dial(t, "127.0.0.1:19092")
	direct.Send(kmsg.NewPtrApiVersionsRequest())
	direct.WantClosed()
	k.Contains(t, p.log(), `"fault":"destination_unreachable"`, `"fault":"not_redirected"`)
	p.wantOwnFindings("not_redirected", "passed_through")
}

// saslBehindABalancer has the proxy start again while a client knows the broker, and the proxy only the bootstrap address.
func (s site) saslBehindABalancer(t *testing.T) {
	s.nft(t, "chain output { type nat hook output priority -100; ip daddr 192.0.2.30 tcp dport 9093 dnat ip to 192.0.2.10; }")
	other, open := otherCluster(t, "192.0.2.20:9093"), otherCluster(t, "192.0.2.11:9093")
	var hasAuthenticated atomic.Bool
	other.Script(func(e *k.Exchange) {
		e.Hangup = e.Key == kmsg.Metadata && !hasAuthenticated.Load()
		hasAuthenticated.CompareAndSwap(false, e.Key == kmsg.SASLAuthenticate)
	})
	s.redirect(t, "9093")
	p := s.serve(t, "--transparent", "--brokers", "bootstrap.test:9093")
	authenticated := func(address string) *k.Client {
		client := k.Dial(t, address)
		k.Ask[*kmsg.SASLHandshakeResponse](client, &kmsg.SASLHandshakeRequest{Version: 1, Mechanism: "PLAIN"})
		k.Ask[*kmsg.SASLAuthenticateResponse](client, &kmsg.SASLAuthenticateRequest{SASLAuthBytes: []byte("\x00app\x00" + password)})
		return client
	}
	// A cluster without SASL can be asked, so not even a first request with acks=0 is lost.
	request := k.Produce("events", k.Uncompressed(k.Noise(1, 5, 100)))
	request.Acks = 0
	k.Dial(t, "one.test:9093").Send(request)
	k.Eventually(t, "the records are stored", func() bool { return len(open.Stored("events", 0).Records) == 5 })

	// Nothing shows yet whose these brokers are. Each costs its client one connection, and then passes unread.
	for _, address := range []string{"other.test:9093", "kafka.test:9093"} {
		first := authenticated(address)
		first.Send(new(kmsg.MetadataRequest))
		first.WantClosed()
	}
	unread := authenticated("kafka.test:9093")
	k.Ask[*kmsg.MetadataResponse](unread, new(kmsg.MetadataRequest))

	topic, values := s.smallTopic(), lines(0, 1000, 1000)
	producer := s.client("bootstrap.test:9093", largeBatches(kgo.SASL(plain.Auth{User: "app", Pass: password}.AsMechanism()))...)
	k.Must(t, producer.ProduceSync(s.ctx(), toRecords(topic, 0, values)...).FirstErr())
	unread.WantClosed()
	k.WantCode(t, authenticated("other.test:9093").Produce("events", k.Uncompressed(k.Noise(1, 50, 1000))), kerr.MessageTooLarge)
	k.Equal(t, "requests at the other cluster", len(other.Requests(kmsg.Produce)), 1)

	// After a restart, the journal shows it.
	producer.Close()
	k.Must(t, p.Restart(os.Kill))
	batch := k.Uncompressed(k.Noise(1, 200, 1000))
	k.WantCode(t, authenticated("kafka.test:9093").Produce(topic, batch), nil)
	s.wantStored(topic, append(values, k.Values(batch.Records)...))
}

func (s site) loop(t *testing.T) {
	s.redirect(t, "9092")
	p := s.serveAs(t, "1234", "--transparent", "--brokers", "kafka.test:9092")
	k.Contains(t, p.waitFinding("loop"), "192.0.2.10:9092", "uid 1234", "--skip-uid")
	p.wantOwnFindings("loop")
	for _, address := range []string{"kafka.test:9092", "other.test:9092"} {
		client := k.Dial(t, address)
		client.Send(kmsg.NewPtrApiVersionsRequest())
		client.WantClosed()
	}
	reason, _ := p.readiness()
	k.Contains(t, reason, "dials itself")
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.PID()))
	k.Must(t, err)
	k.Equal(t, fmt.Sprint(len(descriptors), " descriptors are few"), len(descriptors) < 30, true)
}
