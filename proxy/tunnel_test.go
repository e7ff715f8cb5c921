package proxy_test

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/check"
	"github.com/batchfit/batchfit/internal/socket"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// advertise makes a broker list nodes 1 and up at these addresses.
func advertise(broker *k.Broker, addresses ...string) {
	var nodes []kmsg.MetadataResponseBroker
	for i, address := range addresses {
		host, portText, _ := net.SplitHostPort(address)
		port, _ := strconv.Atoi(portText)
		nodes = append(nodes, kmsg.MetadataResponseBroker{NodeID: int32(i + 1), Host: host, Port: int32(port)})
	}
	broker.Set(func(s *k.BrokerState) { s.Nodes = nodes })
}

func runCheck(t *testing.T, seed string, settings ...proxytest.Setting) (output string, err error) {
	cfg := config.Default()
	cfg.Brokers = []string{seed}
	for _, set := range settings {
		set(&cfg)
	}
	var out strings.Builder
	err = check.Run(t.Context(), cfg, "", &out)
	return out.String(), err
}

func TestOnlyTheSeedCanBeDialled(t *testing.T) {
	t.Parallel()
	broker, unreachable := k.NewBroker(t, limit), closedPort(t)
	advertise(broker, unreachable)
	p := proxytest.StartUnready(t, broker.Addr())
	p.WantLog(`"level":"error"`, "only the seed", unreachable, "--broker-map", "--broker-socks5")
	k.Eventually(t, "the probe has ended", func() bool { return p.Report().Proxies[0].Status == "only_seed_reachable" })
	status, body := p.Get("/readyz")
	k.Equal(t, "/readyz", status, http.StatusServiceUnavailable)
	k.Contains(t, body, "--broker-map")
	k.Contains(t, findingOf(t, p, "only_seed_reachable").Remedy, "--broker-map", "--broker-socks5")
	k.Equal(t, "the cluster is up", p.Metric("batchfit_cluster_up"), 0)
	_, err := runCheck(t, broker.Addr())
	k.Contains(t, fmt.Sprint(err), "only the seed", "--broker-map")

	k.Forward(t, unreachable, k.To(broker.Addr()))
	k.WantCode(t, k.Dial(t, advertised(p.Dial())[1]).Produce(topic, large(1)), nil)
	k.Eventually(t, "the proxy is ready", func() bool { return p.Ready() == nil })
	k.Equal(t, "state", findingOf(t, p, "only_seed_reachable").State, "ended")
}

// socks5 is a server that leads one name to an address, and no other anywhere.
func socks5(t *testing.T, name, address string) string {
	return k.Forward(t, "127.0.0.1:0", func(client net.Conn) net.Conn {
		read := func(n int) []byte {
			b := make([]byte, n)
			_, _ = io.ReadFull(client, b)
			return b
		}
		read(int(read(2)[1]))
		_, _ = client.Write([]byte{5, 0})
		host := read(int(read(5)[4]))
		if fmt.Sprint(string(host), ":", binary.BigEndian.Uint16(read(2))) != name {
			_, _ = client.Write([]byte{5, 4, 0, 1, 0, 0, 0, 0, 0, 0})
			return nil
		}
		_, _ = client.Write([]byte{5, 0, 0, 1, 0, 0, 0, 0, 0, 0})
		return k.To(address)(client)
	})
}

func TestTunnelledBrokerIsVerifiedByItsAdvertisedName(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	ca := identity(t, dir, "ca", nil)
	for name, tunnel := range map[string]func(t *testing.T, c *config.Config, address string){
		"map": func(_ *testing.T, c *config.Config, address string) {
			c.BrokerMap = []string{"Kafka.test:9093=" + address}
		},
		"map by host": func(_ *testing.T, c *config.Config, address string) { c.BrokerMap = []string{"kafka.test=" + address} },
		"socks5": func(t *testing.T, c *config.Config, address string) {
			c.BrokerSOCKS5 = socks5(t, "kafka.test:9093", address)
		},
	} {
		for certified, verifies := range map[string]bool{"kafka.test": true, "127.0.0.1": false} {
			t.Run(name+" "+certified, func(t *testing.T) {
				t.Parallel()
				server, err := k.NewIdentity(t.TempDir(), "broker", certified, ca)
				k.Must(t, err)
				broker := k.NewBrokerAt(t, tlsNetwork{k.Loopback, server}, "127.0.0.1:0", limit)
				advertise(broker, "kafka.test:9093")
				settings := func(c *config.Config) {
					c.BrokerTLSCA = ca.CertFile
					tunnel(t, c, broker.Addr())
				}
				if _, err := runCheck(t, "kafka.test:9093", settings); !verifies {
					k.Contains(t, fmt.Sprint(err), "wanted to match kafka.test")
					return
				}
				p := proxytest.Start(t, "kafka.test:9093", settings)
				k.WantCode(t, k.Dial(t, advertised(p.Dial())[1]).Produce(topic, large(1)), nil)
				wantStored(t, broker, large(1))
			})
		}
	}
}

type tlsNetwork struct {
	socket.Network
	identity *k.Identity
}

func (n tlsNetwork) Listen(network, address string) (net.Listener, error) {
	return tls.Listen(network, address, &tls.Config{Certificates: []tls.Certificate{n.identity.Certificate}})
}

func TestFailureOfTheSOCKS5ServerNamesTheFlag(t *testing.T) {
	t.Parallel()
	for want, server := range map[string]string{"connection refused": closedPort(t), "host unreachable": socks5(t, "other.test:9092", "")} {
		_, err := runCheck(t, "kafka.test:9092", func(c *config.Config) { c.BrokerSOCKS5 = server })
		k.Contains(t, fmt.Sprint(err), "--broker-socks5", want)
	}
}

func TestBrokerThatAdvertisesTheProxyIsALoopUnlessMapped(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("loops are recognised on Linux")
	}
	broker, p, client := start(t)
	own := advertised(client)[1]
	advertise(broker, own)
	advertised(client)
	k.Eventually(t, "the proxy has followed the broker", func() bool { return strings.Contains(p.Log(), `"broker":"`+own) })
	k.Dial(t, own).WantClosed()
	p.WantLog(`"fault":"loop"`, own, "--broker-map")
	k.Eventually(t, "readiness names the loop", func() bool { return strings.Contains(fmt.Sprint(p.Ready()), "dials itself") })
	p.Stop()

	proxytest.Start(t, own, proxytest.Listen(p.Addr()), func(c *config.Config) { c.BrokerMap = []string{own + "=" + broker.Addr()} })
	k.WantCode(t, k.Dial(t, own).Produce(topic, large(1)), nil)
}

func TestCheckSaysWhatTheBrokersAndTheClientsSee(t *testing.T) {
	t.Parallel()
	broker := k.NewBroker(t, limit)
	alwaysRespond(broker, &kmsg.DescribeACLsResponse{Version: new(kmsg.DescribeACLsRequest).MaxVersion(), Resources: []kmsg.DescribeACLsResponseResource{
		{ACLs: []kmsg.DescribeACLsResponseResourceACL{{Host: "*"}, {Host: "192.0.2.9"}}},
	}})
	out, err := runCheck(t, broker.Addr(), func(c *config.Config) { c.AdvertisePort = 31000 })
	k.Must(t, err)
	k.Contains(t, out, "ports 31001 to 31097", " 31002 ", "ACLs by host, for 192.0.2.9.", "--allow-from")

	_, serveTLS := withTLS(t, "b2.kafka.test")
	out, err = runCheck(t, broker.Addr(), serveTLS, bySNI)
	k.Contains(t, out+fmt.Sprint(err), "SERVER NAME", "--tls-cert does not name b1.kafka.test")
}

func TestBootstrapLeavesASeedThatServesOnlyTheProbesOldConnection(t *testing.T) {
	t.Parallel()
	for name, later := range map[string]func(*testing.T) func(net.Conn) net.Conn{
		"it closes new ones": func(*testing.T) func(net.Conn) net.Conn { return func(net.Conn) net.Conn { return nil } },
		"they lead to another cluster": func(t *testing.T) func(net.Conn) net.Conn {
			return k.To(brokerOf(t, "127.0.0.1:0", new("second")).Addr())
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := brokerOf(t, "127.0.0.1:0", new("first"))
			var lead atomic.Pointer[func(net.Conn) net.Conn]
			lead.Store(new(k.To(broker.Addr())))
			p := proxytest.Start(t, k.Forward(t, "127.0.0.1:0", func(client net.Conn) net.Conn { return (*lead.Load())(client) }))
			lead.Store(new(later(t)))
			k.Eventually(t, "a client is served", func() bool {
				client := p.Dial()
				defer client.Close()
				_, _ = client.Write(kmsg.NewRequestFormatter().AppendRequest(nil, new(kmsg.MetadataRequest), 1))
				_, err := k.ReadFrame(client)
				return err == nil
			})
		})
	}
}

// A balancer sends no client to a proxy that is not ready, and with SASL only a client can show that the brokers have moved.
func TestAddressesThatNoClientConfirmsDoNotKeepTheProxyUnready(t *testing.T) {
	prepare := func(broker *k.Broker) {
		requireSASL(broker)
		advertise(broker, "127.0.0.1:1")
	}
	withScriptedBroker(t, prepare, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy) {
		client := p.Dial()
		k.Ask[*kmsg.SASLAuthenticateResponse](client, new(kmsg.SASLAuthenticateRequest))
		advertised(client)
		time.Sleep(50 * time.Second)
		k.Contains(t, fmt.Sprint(p.Ready()), "--broker-map")
		time.Sleep(20 * time.Second)
		k.Must(t, p.Ready())
	})
}

func TestMapThatMissesABrokerOrGivesTwoOneAddressIsReported(t *testing.T) {
	t.Parallel()
	broker, second, third := k.NewBroker(t, limit), closedPort(t), closedPort(t)
	advertise(broker, broker.Addr(), second, third)
	denyConfigs(broker)
	mapped := func(c *config.Config) { c.BrokerMap = []string{second + "=" + broker.Addr(), "kafak=127.0.0.1"} }
	p := proxytest.Start(t, broker.Addr(), mapped)
	k.Eventually(t, "there is a finding", func() bool { return hasFinding(p, "broker_map") })
	k.Contains(t, findingOf(t, p, "broker_map").Evidence, "node 2: --broker-map leads to another node", "node 3: dial")
	out, err := runCheck(t, broker.Addr(), mapped)
	k.Contains(t, out+fmt.Sprint(err), "--broker-map has kafak, which no broker", "node 2: --broker-map leads to another node")

	advertise(broker, broker.Addr())
	k.Eventually(t, "the finding has ended", func() bool { return findingOf(t, p, "broker_map").State == "ended" })
}
