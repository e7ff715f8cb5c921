//go:build integration

package integration

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// otherPorts forwards ports as Docker's userland proxy does.
func (s site) otherPorts(t *testing.T) {
	for i := range 8 {
		k.Forward(t, fmt.Sprint("127.0.0.1:", 29092+i), k.To(fmt.Sprint("one.test:", 19092+i)))
	}
	flags := []string{"--brokers", "kafka.test:9092", "--listen", "192.0.2.11:19092", "--broker-ports", "7", "--advertise-host", "127.0.0.1"}
	p := s.serve(t, flags...).waitReady()
	stuck := startDriver(t, s.Commands["3.9.1"], "127.0.0.1:29092", s.smallTopic(), "none").send(lines(0, 10, 100)...)
	k.Contains(t, p.waitFinding("bootstrap_only"), "127.0.0.1:19094", "--advertise-port")
	k.Contains(t, p.log(), "never reach a broker's port", "--advertise-port")
	k.Contains(t, mustOutput(t, s.asUser(proxyUID, append([]string{"check", "--state", "none"}, flags...)...)...), "from the running proxy: Clients bootstrap, and never reach")
	k.Equal(t, "acknowledged", len(stuck.printed("ok")), 0)
	stuck.kill()
	p.Stop(os.Interrupt)

	p = s.serve(t, append(flags, "--advertise-port", "29092")...)
	s.produceWithKcat(t, "127.0.0.1:29092")
	p.wantOwnFindings()
}

func from(ip string) kgo.Opt {
	return kgo.Dialer((&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(ip)}}).DialContext)
}

func (s site) haproxy(t *testing.T) {
	var replicas []served
	for _, host := range []string{"192.0.2.11", "192.0.2.12"} {
		replicas = append(replicas, s.serve(t, "--brokers", "kafka.test:9092", "--listen", host+":19092", "--admin", host+":19090", "--broker-ports", "7",
			"--advertise-host", "kafka.example.com", "--advertise-port", "9092", "--proxy-protocol", "192.0.2.1", "--state", "kafka://batchfit-state").waitReady())
	}
	// All these hosts share one interface, so HAProxy has to be told its own address.
	daemon(t, "192.0.2.1:9092", "haproxy", "-db", "-f", s.file(t, "haproxy.cfg", readFile(t, "../deploy/haproxy.cfg")+"    source 192.0.2.1\n"))

	topic, values := s.topic("max.message.bytes=50000", "message.timestamp.type=LogAppendTime"), lines(0, 30_000, 1000)
	producer := s.client("kafka.example.com:9092", largeBatches(from("192.0.2.77"), kgo.StopProducerOnDataLossDetected(), kgo.MaxBufferedRecords(len(values)))...)
	produced := make(chan error, 1)
	go func() { produced <- producer.ProduceSync(s.ctx(), toRecords(topic, 0, values)...).FirstErr() }()
	serving := -1
	k.Eventually(t, "a replica splits", func() bool {
		serving = slices.IndexFunc(replicas, func(p served) bool { return strings.Contains(p.log(), "oversized batch split") })
		return serving >= 0
	})
	replicas[serving].Stop(os.Kill)
	k.Must(t, <-produced)
	more := lines(len(values), 1000, 1000)
	k.Must(t, producer.ProduceSync(s.ctx(), toRecords(topic, 0, more)...).FirstErr())
	s.wantStored(topic, append(values, more...))
	other := replicas[1-serving]
	k.Contains(t, other.log(), `"client":"192.0.2.77:`)
	other.wantOwnFindings()
}

// tunnel shuts the proxy's user out of the brokers' network, which only sshd can then reach.
func (s site) tunnel(t *testing.T) {
	s.nft(t, "chain output { type filter hook output priority 0; meta skuid "+proxyUID+" ip daddr 192.0.2.10 reject with tcp reset; }")
	key := filepath.Join(t.TempDir(), "key")
	mustOutput(t, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
	sshd, err := exec.LookPath("sshd")
	k.Must(t, err)
	s.prepareSSHD(t)
	daemon(t, "127.0.0.1:22", sshd, "-D", "-e", "-f", os.DevNull, "-h", key, "-o", "ListenAddress=127.0.0.1", "-o", "AuthorizedKeysFile="+key+".pub", "-o", "StrictModes=no")
	daemon(t, "127.0.0.1:1080", "ssh", "-N", "-F", os.DevNull, "-i", key, "-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile="+os.DevNull,
		"-L", "127.0.0.1:29094:kafka.test:9094", "-L", "127.0.0.1:29092:kafka.test:9092", "-D", "127.0.0.1:1080", "127.0.0.1")

	p := s.serve(t, "--brokers", "127.0.0.1:29092")
	k.Contains(t, p.waitFinding("only_seed_reachable"), "kafka.test:9092", "--broker-map", "--broker-socks5")
	reason, err := p.readiness()
	k.Contains(t, fmt.Sprint(err, reason), "exit status 1", "--broker-map")
	out, err := output(s.asUser(proxyUID, "check", "--brokers", "127.0.0.1:29092", "--state", "none"))
	k.Contains(t, fmt.Sprint(err, out), "exit status 1", "only the seed", "--broker-map")
	p.Stop(os.Interrupt)

	for _, flags := range [][]string{{"--broker-map", "kafka.test:9094=127.0.0.1:29094"}, {"--broker-socks5", "127.0.0.1:1080"}} {
		p = s.serve(t, append(flags, "--brokers", "kafka.test:9094", "--broker-tls-ca", s.ca.CertFile, "--state", journalTopic())...).waitReady()
		s.produceWithKcat(t, "127.0.0.1:19092", "-X", "enable.idempotence=true")
		p.wantOwnFindings()
		p.Stop(os.Interrupt)
	}
}

// prepareSSHD gives this mount namespace the user and the empty folders that sshd drops its privileges to.
func (s site) prepareSSHD(t *testing.T) {
	users := "root::0:0::/:/bin/sh\nsshd:*:65533:65533::/:/bin/false\nnobody:*:65534:65534::/:/bin/false\n"
	k.Must(t, syscall.Mount(s.file(t, "passwd", users), "/etc/passwd", "", syscall.MS_BIND, ""))
	t.Cleanup(func() { _ = syscall.Unmount("/etc/passwd", syscall.MNT_DETACH) })
	for _, dir := range []string{"/var/empty", "/run/sshd"} {
		k.Must(t, syscall.Mount("tmpfs", filepath.Dir(dir), "tmpfs", 0, "mode=755"))
		t.Cleanup(func() { _ = syscall.Unmount(filepath.Dir(dir), syscall.MNT_DETACH) })
		k.Must(t, os.Mkdir(dir, 0o755))
	}
}

func (s site) oneTLSPort(t *testing.T) {
	server := s.identity(t, "wildcard", "*.kafka.example.com")
	k.Forward(t, "192.0.2.40:443", k.To("127.0.0.1:19092"))
	p := s.serve(t, "--brokers", "kafka.test:9092", "--sni-host", "b{id}.kafka.example.com", "--advertise-port", "443", "--tls-cert", server.CertFile, "--tls-key", server.KeyFile)
	s.produce(t, s.Commands["4.4.0"], "bootstrap.kafka.example.com:443", s.trustingCA()...)
	s.produceWithKcat(t, "bootstrap.kafka.example.com:443", "-X", "security.protocol=ssl", "-X", "ssl.ca.location="+s.ca.CertFile)
	p.wantOwnFindings()
	k.Equal(t, "listening sockets", strings.Count(mustOutput(t, "ss", "-Hltn", "sport >= :19092 and sport <= :19189"), "LISTEN"), 1)
}

func (s site) aclByHost(t *testing.T) {
	topic := s.smallTopic()
	for _, acl := range []*kadm.ACLBuilder{kadm.NewACLs().Allow("User:*").Operations(kadm.OpAll), kadm.NewACLs().Deny("User:*").DenyHosts("192.0.2.77").Operations(kadm.OpWrite)} {
		_, err := s.Admin.CreateACLs(s.ctx(), acl.Topics(topic).ResourcePatternType(kadm.ACLPatternLiteral))
		k.Must(t, err)
	}
	settle()
	produce := func(bootstrap string) error {
		client := s.client(bootstrap, from("192.0.2.77"), kgo.RecordDeliveryTimeout(time.Second), kgo.DisableIdempotentWrite())
		defer client.Close()
		return client.ProduceSync(s.ctx(), toRecords(topic, 0, lines(0, 1, 100))...).FirstErr()
	}
	k.Equal(t, "without the proxy", produce("kafka.test:9092"), error(kerr.TopicAuthorizationFailed))
	flags := []string{"--brokers", "kafka.test:9092", "--listen", "192.0.2.11:19092"}
	p := s.serve(t, flags...).waitReady()
	k.Must(t, produce("one.test:19092"))
	k.Contains(t, mustOutput(t, s.asUser(proxyUID, append([]string{"check", "--state", "none"}, flags...)...)...), "ACLs by host, for 192.0.2.77", "--allow-from")
	p.Stop(os.Interrupt)

	p = s.serve(t, append(flags, "--allow-from", "192.0.2.0/26")...).waitReady()
	k.Equal(t, "the denied host gets in", produce("one.test:19092") == nil, false)
	k.Contains(t, p.waitFinding("not_allowed"), "192.0.2.77")
	s.wantStored(topic, lines(0, 1, 100))
}

// otherCluster is a model broker at an address.
func otherCluster(t *testing.T, address string) *k.Broker {
	other := k.NewBrokerAt(t, k.Loopback, address, 10_000)
	other.Set(func(s *k.BrokerState) { s.ClusterID = new("other") })
	return other
}

func (s site) twoClusters(t *testing.T) {
	other, batch := otherCluster(t, "192.0.2.20:9092"), k.Uncompressed(k.Noise(1, 50, 1000))
	first := s.serve(t, "--brokers", "kafka.test:9092")
	second := s.serve(t, "--brokers", "other.test:9092", "--listen", "127.0.0.1:19292", "--admin", "127.0.0.1:19290")
	s.produceWithKcat(t, "127.0.0.1:19092")
	k.WantCode(t, k.Dial(t, "127.0.0.1:19292").Produce("events", batch), nil)
	k.SameValues(t, k.Values(other.Stored("events", 0).Records), k.Values(batch.Records))
	first.wantOwnFindings()
	second.wantOwnFindings()
}
