package config_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestNetworkSettingsThatCannotWorkAreRejected(t *testing.T) {
	sni := func(pattern string) func(*config.Config) {
		return func(c *config.Config) { c.SNIHost, c.TLSCert, c.TLSKey = pattern, "cert", "key" }
	}
	for want, change := range map[string]func(*config.Config){
		"--advertise-port: must be a port":            func(c *config.Config) { c.AdvertisePort = 70000 },
		"--advertise-port: 97 ports above 65500":      func(c *config.Config) { c.AdvertisePort = 65500 },
		"--sni-host: needs --tls-cert":                func(c *config.Config) { c.SNIHost = "b{id}.example.com" },
		`"kafka.example.com" must have {id} once`:     sni("kafka.example.com"),
		`"{id}.{id}.test" must have {id} once`:        sni("{id}.{id}.test"),
		"a port belongs in --advertise-port":          sni("b{id}.example.com:443"),
		`"b{id}..test" does not give host names`:      sni("b{id}..test"),
		"gives IP addresses":                          sni("10.0.0.{id}"),
		"has no dot":                                  sni("kafka-{id}"),
		"--advertise-host: cannot be used with --sni": func(c *config.Config) { sni("b{id}.test")(c); c.AdvertiseHost = "proxy" },
		`--allow-from: "10.0.0.0/33"`:                 func(c *config.Config) { c.AllowFrom = []string{"10.0.0.0/33"} },
		"--allow-from: has no address":                func(c *config.Config) { c.AllowFrom = []string{" ", ""} },
		`--proxy-protocol: "balancer"`:                func(c *config.Config) { c.ProxyProtocol = []string{"balancer"} },
		"is not ADVERTISED=DIALLED":                   func(c *config.Config) { c.BrokerMap = []string{"kafka:9092"} },
		`--broker-map: ":9092" needs both`:            func(c *config.Config) { c.BrokerMap = []string{"kafka:9092=:9092"} },
		"KAFKA:9092 is mapped twice":                  func(c *config.Config) { c.BrokerMap = []string{"kafka:9092=a:1", "KAFKA:9092=b:1"} },
		"--broker-map: localhost:19093 is one of":     func(c *config.Config) { c.BrokerMap = []string{"kafka:9092=localhost:19093"} },
		"write only localhost:1080":                   func(c *config.Config) { c.BrokerSOCKS5 = "socks5://localhost:1080" },
		"does not authenticate to a SOCKS5":           func(c *config.Config) { c.BrokerSOCKS5 = "me:hunter2@localhost:1080" },
		"--advertise-port: cannot be used with --tra": func(c *config.Config) { c.Transparent, c.AdvertisePort = true, 9092 },
		"--proxy-protocol: cannot be used with":       func(c *config.Config) { c.Transparent, c.ProxyProtocol = true, []string{"::1"} },
		"--sasl-extensions: needs --sasl-mechanism":   func(c *config.Config) { c.SASLExtensions = "a=b" },
		"--sasl-extensions: expected KEY=VALUE":       func(c *config.Config) { c.SASLExtensions = "hunter2" },
		`--service-sasl-extensions: "auth" cannot`:    func(c *config.Config) { c.ServiceSASLExtensions = "auth=hunter2" },
	} {
		cfg := config.Default()
		cfg.Brokers = []string{"kafka:9092"}
		change(&cfg)
		k.Contains(t, fmt.Sprint(cfg.Check()), want)
		k.Equal(t, "a secret is quoted", strings.Contains(cfg.Check().Error(), "hunter2"), false)
	}
}

func TestPortsAboveListenAreFreeWithoutARange(t *testing.T) {
	cfg := config.Default()
	cfg.Brokers, cfg.Listen, cfg.Admin = []string{"127.0.0.1:65535"}, "127.0.0.1:65533", "127.0.0.1:65534"
	cfg.SNIHost, cfg.TLSCert, cfg.TLSKey, cfg.AdvertisePort = "{ID}.example.com.", "cert", "key", 65535
	k.Must(t, cfg.Check())
	k.Equal(t, "name", cfg.BrokerName(12), "12.example.com")
}

func TestBrokerMapPrefersTheEntryWithAPort(t *testing.T) {
	addresses := (&config.Network{BrokerMap: []string{"a:9092 = 127.0.0.1:1", " a=b,[fd00:0::1]:9092=[::1]:2", "fd00::2=::1", "c.=d:3", ""}}).BrokerAddresses()
	for advertised, want := range map[string]string{
		"A:9092": "127.0.0.1:1", "a.:9093": "b:9093", "[fd00::1]:9092": "[::1]:2", "[fd00::2]:9": "[::1]:9", "c:9092": "d:3", "e:9092": "e:9092",
	} {
		got, _ := addresses.Dialled(advertised)
		k.Equal(t, advertised, got, want)
	}
}

func TestNetworksMatchEachFormOfAnAddress(t *testing.T) {
	networks := (&config.Network{AllowFrom: []string{"10.1.2.3/16 192.0.2.1", "::ffff:198.51.100.0/120", "fe80::/10"}}).AllowedClients()
	for addr, want := range map[string]bool{
		"10.1.0.1": true, "::ffff:10.1.0.1": true, "10.2.0.1": false, "192.0.2.1": true, "192.0.2.2": false, "198.51.100.9": true, "fe80::1%eth0": true, "::1": false,
	} {
		k.Equal(t, addr, networks.Contains(netip.MustParseAddr(addr)), want)
	}
}
