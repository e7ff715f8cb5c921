package proxy_test

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pires/go-proxyproto"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/socket"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/proxy"
)

func proxyHeader(t *testing.T, version byte, client, dialled string) []byte {
	t.Helper()
	header := proxyproto.HeaderProxyFromAddrs(version, net.TCPAddrFromAddrPort(netip.MustParseAddrPort(client)), net.TCPAddrFromAddrPort(netip.MustParseAddrPort(dialled)))
	if version == 2 {
		k.Must(t, header.SetTLVs([]proxyproto.TLV{{Type: proxyproto.PP2_TYPE_NOOP, Value: make([]byte, 70)}}))
	}
	encoded, err := header.Format()
	k.Must(t, err)
	return encoded
}

func behindLoopbackBalancer(c *config.Config) { c.ProxyProtocol = []string{"127.0.0.0/8"} }

func withTLS(t *testing.T, host string) (*k.Identity, proxytest.Setting) {
	t.Helper()
	dir := t.TempDir()
	ca := identity(t, dir, "ca", nil)
	server, err := k.NewIdentity(dir, "server", host, ca)
	k.Must(t, err)
	return ca, func(c *config.Config) { c.TLSCert, c.TLSKey = server.CertFile, server.KeyFile }
}

func hasFinding(p *proxytest.Proxy, kind string) bool {
	for _, f := range p.Report().Findings {
		if f.Kind == kind {
			return true
		}
	}
	return false
}

func TestBrokersPortsFollowTheAdvertisedPort(t *testing.T) {
	_, p, client := start(t, func(c *config.Config) { c.AdvertiseHost, c.AdvertisePort = "proxy.test", 31000 })
	k.Equal(t, "bootstrap address", p.Report().Proxies[0].Published, "proxy.test:31000")
	k.Equal(t, "address", advertised(client)[1], "proxy.test:31002")
}

func TestProxyHeaderGivesTheClientsAddress(t *testing.T) {
	broker, p, _ := start(t, behindLoopbackBalancer)
	var sent []k.Batch
	for i, c := range []struct {
		version               byte
		client, dialled, host string
	}{{1, "192.0.2.7:4000", "192.0.2.1:9092", "192.0.2.7"}, {2, "192.0.2.8:4000", "192.0.2.1:9092", "192.0.2.8"}, {1, "[2001:db8::1]:4000", "[2001:db8::9]:9092", "2001:db8::1"}, {2, "[2001:db8::2]:4000", "[2001:db8::9]:9092", "2001:db8::2"}} {
		client, header := p.Dial(), proxyHeader(t, c.version, c.client, c.dialled)
		client.SendRaw(header[:7])
		time.Sleep(time.Millisecond)
		sent = append(sent, large(uint64(i)))
		// The header's end and the request arrive together.
		client.SendRaw(append(header[7:], kmsg.NewRequestFormatter(kmsg.FormatterClientID(fmt.Sprint("client-", i))).AppendRequest(nil, k.Produce(topic, sent[i]), 1)...))
		client.ReceiveRaw()
		p.WantLog("oversized batch split", `"client":"`+c.client)
		k.Contains(t, fmt.Sprintf("%+v", p.Report().Clients), "Address:"+c.host+" ")
	}
	wantStored(t, broker, sent...)
}

func TestWildcardListenerAdvertisesTheAddressThatTheBalancerWasReachedAt(t *testing.T) {
	t.Parallel()
	listen := func(cfg config.Config, options proxy.Options) (*proxy.Proxy, error) {
		return proxy.ListenOn(seemsWildcard{k.Loopback}, cfg, options)
	}
	p := proxytest.StartWith(t, listen, k.Loopback, k.NewBroker(t, limit).Addr(), behindLoopbackBalancer)
	client := k.Dial(t, fmt.Sprint("127.0.0.1:", p.Port()))
	client.SendRaw(proxyHeader(t, 2, "192.0.2.7:4000", "192.0.2.1:19092"))
	k.Equal(t, "address", advertised(client)[1], fmt.Sprint("192.0.2.1:", p.Port()+2))
}

// seemsWildcard has its listeners on loopback give 0.0.0.0 as their address.
type seemsWildcard struct{ socket.Network }

type wildcardListener struct{ net.Listener }

func (n seemsWildcard) Listen(network, address string) (net.Listener, error) {
	listener, err := n.Network.Listen(network, address)
	return wildcardListener{listener}, err
}

func (l wildcardListener) Addr() net.Addr {
	return &net.TCPAddr{IP: net.IPv4zero, Port: int(socket.AddrPort(l.Listener.Addr()).Port())}
}

func TestProxyHeaderComesBeforeTLS(t *testing.T) {
	ca, serveTLS := withTLS(t, "127.0.0.1")
	_, p, client := start(t, behindLoopbackBalancer, serveTLS)
	client.SendRaw(proxyHeader(t, 2, "192.0.2.7:4000", "192.0.2.1:9092"))
	secured(client, ca.Trust())
	k.WantCode(t, client.Produce(topic, large(1)), nil)
	p.WantLog("oversized batch split", "192.0.2.7:4000")
}

func TestProxyHeaderFromAnotherPeerIsNamedAndNotBelieved(t *testing.T) {
	t.Parallel()
	_, serveTLS := withTLS(t, "127.0.0.1")
	for name, setting := range map[string]proxytest.Setting{
		"without the flag": func(c *config.Config) { c.MaxClientRequest = 1 << 30 }, "with TLS": serveTLS,
		"not listed": func(c *config.Config) { c.ProxyProtocol = []string{"10.0.0.0/8"} },
	} {
		t.Run(name, func(t *testing.T) {
			_, p, _ := start(t, setting)
			for version := range byte(2) {
				client := p.Dial()
				client.SendRaw(proxyHeader(t, version+1, "192.0.2.7:4000", "192.0.2.1:9092"))
				client.WantClosed()
			}
			p.WantLog(`"fault":"proxy_protocol"`, "127.0.0.1 sends a PROXY header", "--proxy-protocol")
			k.Equal(t, "faults", p.Faults("proxy_protocol"), 2)
			k.Equal(t, "another flag is blamed", strings.Contains(p.Log(), "--max-client-request"), false)
			k.Contains(t, findingOf(t, p, "proxy_protocol").Remedy, "--proxy-protocol")
		})
	}
}

func TestBalancerWithoutAUsableHeaderReachesNoBroker(t *testing.T) {
	broker, p, checked := start(t, behindLoopbackBalancer)
	k.Must(t, checked.Close())
	before := broker.Connections()
	for want, sent := range map[string]string{
		"sends no header": string(rawRequest(18, 0, "")), "cannot be read": "PROXY TCP4 nonsense\r\n", "107 bytes": "PROXY " + strings.Repeat("x", 200),
		"invalid length": "\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00\x01x",
	} {
		client := p.Dial()
		client.SendRaw([]byte(sent))
		client.WantClosed()
		p.WantLog(`"fault":"proxy_protocol"`, want)
	}
	k.Equal(t, "faults", p.Faults("proxy_protocol"), 4)
	k.Equal(t, "connections to the broker", broker.Connections(), before)
}

func TestOnlyAllowedClientsReachTheBroker(t *testing.T) {
	broker, p, _ := start(t, behindLoopbackBalancer, func(c *config.Config) { c.AllowFrom = []string{"192.0.2.0/28, 2001:db8::1"} })
	dial := func(header []byte) *k.Client {
		client := p.Dial()
		client.SendRaw(header)
		return client
	}
	before := broker.Connections()
	dial(proxyHeader(t, 1, "192.0.2.16:4000", "192.0.2.1:9092")).WantClosed()
	dial([]byte("PROXY UNKNOWN\r\n")).WantClosed() // a health check, which is no fault
	k.Equal(t, "connections to the broker", broker.Connections(), before)
	k.Equal(t, "faults", p.Faults("not_allowed"), 1)
	k.Contains(t, findingOf(t, p, "not_allowed").Evidence, "192.0.2.16 is not in --allow-from")

	k.WantCode(t, dial(proxyHeader(t, 1, "192.0.2.15:4000", "192.0.2.1:9092")).Produce(topic, small(1)), nil)
	k.WantCode(t, dial(proxyHeader(t, 2, "[2001:db8::1]:4000", "[2001:db8::9]:9092")).Produce(topic, small(2)), nil)
}

func TestAllowedClientsAreJudgedOnEveryPort(t *testing.T) {
	_, p, client := start(t, func(c *config.Config) { c.AllowFrom = []string{"127.0.0.2"} })
	client.WantClosed()
	k.Dial(t, fmt.Sprint("127.0.0.1:", p.Port()+2)).WantClosed()
	client.Conn, _ = (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}).Dial("tcp", p.Addr())
	defer client.Close()
	k.WantCode(t, client.Produce(topic, small(1)), nil)
}

func TestStoppingDoesNotWaitForAHeader(t *testing.T) {
	_, p, client := start(t, behindLoopbackBalancer)
	k.Eventually(t, "the connection is accepted", func() bool { return p.Metric("batchfit_connections") == 1 })
	p.Stop()
	client.WantClosed()
	k.Equal(t, "a fault is logged", strings.Contains(p.Log(), "fault"), false)
}

func bySNI(c *config.Config) { c.SNIHost = "B{id}.Kafka.test" }

func dialName(p *proxytest.Proxy, ca *k.Identity, serverName string) *k.Client {
	client, settings := p.Dial(), ca.Trust()
	settings.ServerName = serverName
	client.Conn = tls.Client(client.Conn, settings)
	return client
}

func TestServerNameChoosesTheBrokerOnOnePort(t *testing.T) {
	t.Parallel()
	brokers := map[int32]*k.Broker{0: k.NewBroker(t, limit), 7: k.NewBroker(t, limit), 2_000_000_001: k.NewBroker(t, limit)}
	formCluster(brokers)
	ca, serveTLS := withTLS(t, "*.kafka.test")
	p := proxytest.Start(t, brokers[7].Addr(), serveTLS, bySNI, func(c *config.Config) { c.AdvertisePort = 443 })
	addresses := advertised(dialName(p, ca, "bootstrap.kafka.test"))
	for id, broker := range brokers {
		k.Equal(t, "address", addresses[id], fmt.Sprintf("b%d.kafka.test:443", id))
		k.WantCode(t, dialName(p, ca, fmt.Sprintf("b%d.KAFKA.test", id)).Produce(topic, large(uint64(id))), nil)
		wantStored(t, broker, large(uint64(id)))
	}
	for _, name := range []string{"b00.kafka.test", "b.kafka.test", "b9999999999.kafka.test"} {
		k.Equal(t, "brokers listed at "+name, len(advertised(dialName(p, ca, name))), 3)
	}
	unknown := dialName(p, ca, "b5.kafka.test")
	_, _ = unknown.Write(rawRequest(18, 0, ""))
	unknown.WantClosed()
	p.WantLog("no broker is known for b5.kafka.test")
}

func TestSNIOpensNoRangeOfPorts(t *testing.T) {
	t.Parallel()
	_, serveTLS := withTLS(t, "b3.kafka.test")
	network := new(k.VirtualNetwork)
	p := startVirtualProxy(t, network, virtualBroker(t, network), nil, serveTLS, bySNI)
	_, err := network.DialContext(t.Context(), "tcp", "127.0.0.1:19094")
	k.Equal(t, "a broker's port is open", err == nil, false)
	p.WantLog(`"server_name":"b1.kafka.test"`)
}

func TestCertificateForNoBrokersNameIsRejectedAtTheStart(t *testing.T) {
	t.Parallel()
	cfg := config.Default()
	cfg.Brokers = []string{"127.0.0.1:1"}
	_, serveTLS := withTLS(t, "kafka.test")
	serveTLS(&cfg)
	bySNI(&cfg)
	_, err := proxy.Listen(cfg, proxy.Options{})
	k.Contains(t, fmt.Sprint(err), "--sni-host", "b1.kafka.test", "it is for kafka.test")
}

func askForTopic(client *k.Client) {
	k.Ask[*kmsg.MetadataResponse](client, &kmsg.MetadataRequest{Version: 12, Topics: []kmsg.MetadataRequestTopic{{Topic: new(topic)}}})
}

func TestClientsThatNeverReachABrokersPortAreReported(t *testing.T) {
	for name, bootstrap := range map[string]func(*k.Client){
		"waits": askForTopic,
		"keeps asking, and gives up": func(client *k.Client) {
			for range 3 {
				advertised(client)
			}
			_ = client.Close()
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy, client *k.Client) {
				bootstrap(client)
				time.Sleep(12 * time.Second)
				p.WantLog("never reach a broker's port", "--advertise-port", "127.0.0.1:19094")
				f := findingOf(t, p, "bootstrap_only")
				k.Contains(t, f.State+f.Evidence+f.Remedy, "active", "127.0.0.1:19094", "--advertise-port")

				advertised(p.DialPort(2))
				k.Equal(t, "state", findingOf(t, p, "bootstrap_only").State, "ended")
			})
		})
	}
}

func TestClientsThatNeedNoBrokersPortOrReachOneAreNotReported(t *testing.T) {
	for name, use := range map[string]func(*proxytest.Proxy, *k.Client){
		"lists the cluster": func(_ *proxytest.Proxy, client *k.Client) { advertised(client) },
		"lists it three times": func(p *proxytest.Proxy, _ *k.Client) {
			for range 3 {
				client := p.Dial()
				advertised(client)
				advertised(client)
			}
		},
		"describes a topic": func(_ *proxytest.Proxy, client *k.Client) { askForTopic(client); _ = client.Close() },
		"goes on":           func(p *proxytest.Proxy, client *k.Client) { askForTopic(client); advertised(p.DialPort(2)) },
		"produces there":    func(_ *proxytest.Proxy, client *k.Client) { askForTopic(client); client.Produce(topic, small(1)) },
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy, client *k.Client) {
				use(p, client)
				time.Sleep(time.Minute)
				k.Equal(t, "there is a finding", hasFinding(p, "bootstrap_only"), false)
			})
		})
	}
}

func TestLeaderWhosePortNoClientReachesIsReported(t *testing.T) {
	for name, c := range map[string]struct {
		leader   int32
		code     int16
		clients  int
		reported bool
	}{
		"its port is not published": {2, 0, 1, true}, "it leads nothing of the client's": {1, 0, 1, false},
		"an error explains the asking": {2, kerr.ReplicaNotAvailable.Code, 1, false}, "many clients refresh in turn": {2, 0, 5, false},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, _ *k.Client) {
				broker.Set(func(s *k.BrokerState) { s.Nodes = append(s.Nodes, broker.Node(2)) })
				broker.Script(func(e *k.Exchange) {
					e.Handle()
					if resp, ok := e.Response.(*kmsg.MetadataResponse); ok && len(resp.Topics) > 0 {
						resp.Topics[0].Partitions = []kmsg.MetadataResponseTopicPartition{{Leader: c.leader, ErrorCode: c.code}}
					}
				})
				var clients []*k.Client
				for range c.clients {
					clients = append(clients, p.DialPort(2))
				}
				for i := range 25 {
					askForTopic(clients[i%c.clients])
					time.Sleep(time.Second)
				}
				if k.Equal(t, "there is a finding", hasFinding(p, "bootstrap_only"), c.reported); c.reported {
					f := findingOf(t, p, "bootstrap_only")
					k.Contains(t, f.Evidence+f.Remedy, "leader is at 127.0.0.1:19095", "--broker-ports")
					advertised(p.DialPort(3))
					k.Equal(t, "state", findingOf(t, p, "bootstrap_only").State, "ended")
				}
			})
		})
	}
}

func TestHandshakeForANameThatTheCertificateLacksIsReported(t *testing.T) {
	ca, serveTLS := withTLS(t, "b1.kafka.test")
	_, p, _ := start(t, serveTLS, bySNI)
	_, err := dialName(p, ca, "b2.kafka.test").Write([]byte{0})
	k.Contains(t, fmt.Sprint(err), "not b2.kafka.test")
	k.Eventually(t, "there is a finding", func() bool { return hasFinding(p, "tls_failed") })
	k.Contains(t, findingOf(t, p, "tls_failed").Evidence, "--tls-cert does not name b2.kafka.test")
}

func TestTransparentProxyThatGetsNoConnectionSaysSo(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("--transparent needs Linux")
	}
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		network := new(k.VirtualNetwork)
		listen := func(cfg config.Config, options proxy.Options) (*proxy.Proxy, error) {
			cfg.Listen, cfg.Admin, cfg.Transparent = "127.0.0.1:19092", "127.0.0.1:19090", true
			return proxy.ListenOn(withoutIPv6{network}, cfg, options)
		}
		p := proxytest.StartWith(t, listen, network, virtualBroker(t, network).Addr())
		time.Sleep(time.Minute)
		p.WantLog("no connection has been redirected", "--ports, --to and --skip-uid")
		k.Contains(t, findingOf(t, p, "nothing_redirected").Remedy, "batchfit redirect")
	})
}

type withoutIPv6 struct{ socket.Network }

func (n withoutIPv6) Listen(network, address string) (net.Listener, error) {
	if strings.HasPrefix(address, "[") {
		return nil, syscall.EADDRNOTAVAIL
	}
	return n.Network.Listen(network, address)
}
