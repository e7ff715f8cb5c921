package config

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"net/netip"
	"runtime"
	"strconv"
	"strings"
)

// NodeIDPlaceholder stands for a broker's node id in SNIHost.
const NodeIDPlaceholder = "{id}"

// Network holds the settings for balancers, tunnels and redirected traffic.
type Network struct {
	AdvertisePort int      `placeholder:"N" help:"Port under which --listen is published, as by docker -p or a balancer. The brokers' ports follow it."`
	SNIHost       string   `name:"sni-host" placeholder:"PATTERN" help:"With --tls-cert, serve all brokers on the --listen port, under server names such as b{id}.kafka.example.com. Any other name is the bootstrap."`
	ProxyProtocol []string `placeholder:"CIDR" help:"Read a PROXY header, v1 or v2, from these peers. They must send one, and no others may."`
	AllowFrom     []string `placeholder:"CIDR" help:"Let only these clients connect. The brokers' ACLs by host see only the proxy."`
	BrokerMap     []string `placeholder:"ADVERTISED=DIALLED" help:"Dial brokers at other addresses than they advertise, such as a tunnel's. Each side is HOST:PORT, or a HOST that keeps the port."`
	BrokerSOCKS5  string   `name:"broker-socks5" env:"BATCHFIT_BROKER_SOCKS5" placeholder:"HOST:PORT" help:"Dial brokers through this SOCKS5 server, which resolves their names."`
	Transparent   bool     `help:"Serve the connections that \"batchfit redirect\" sends here: dial their original destination, and rewrite no address. Linux only."`
}

// noClients keeps a template that renders an empty list from opening the proxy to all.
const noClients = "has no address in it; leave it out to allow every client"

// Networks is a set of IP networks.
type Networks []netip.Prefix

// Contains reports whether an address is in one of the networks, whatever its zone, and also in its IPv4-mapped form.
func (n Networks) Contains(addr netip.Addr) bool {
	addr = addr.Unmap().WithZone("")
	for _, network := range n {
		if network.Contains(addr) {
			return true
		}
	}
	return false
}

// ProxyProtocolPeers returns the valid entries of ProxyProtocol.
func (n *Network) ProxyProtocolPeers() Networks {
	return parseNetworks(n.ProxyProtocol, func(string) {})
}

// AllowedClients returns the valid entries of AllowFrom. None means that every client is allowed.
func (n *Network) AllowedClients() Networks { return parseNetworks(n.AllowFrom, func(string) {}) }

// entries returns a list without the spaces and empty entries that typed lists have.
func entries(list []string) []string {
	return strings.Fields(strings.ReplaceAll(strings.Join(list, " "), ",", " "))
}

func parseNetworks(list []string, wrong func(problem string)) (networks Networks) {
	for _, entry := range entries(list) {
		network, err := netip.ParsePrefix(entry)
		if addr, addrErr := netip.ParseAddr(entry); addrErr == nil {
			network, err = addr.Prefix(addr.BitLen())
		}
		const mappedBits = 96
		if network.Addr().Is4In6() && network.Bits() >= mappedBits {
			network = netip.PrefixFrom(network.Addr().Unmap(), network.Bits()-mappedBits)
		}
		if err != nil {
			wrong(fmt.Sprintf("%q is not an IP address or a network, such as 10.0.0.0/8 or fd00::/8", entry))
			continue
		}
		networks = append(networks, network.Masked())
	}
	return networks
}

// AddressMap gives the address to dial for one that a broker advertises.
type AddressMap map[string]string

// Dialled returns the address to dial, and whether the map has an entry. One for the host and port wins over one for the host.
func (m AddressMap) Dialled(advertised string) (address string, mapped bool) {
	host, port, _ := net.SplitHostPort(advertised)
	host = canonicalHost(host)
	to := cmp.Or(m[net.JoinHostPort(host, port)], m[net.JoinHostPort(host, "")])
	if to == "" {
		return advertised, false
	}
	toHost, toPort, _ := net.SplitHostPort(to)
	return net.JoinHostPort(toHost, cmp.Or(toPort, port)), true
}

// BrokerAddresses returns the valid entries of BrokerMap.
func (n *Network) BrokerAddresses() AddressMap { return parseAddressMap(n.BrokerMap, func(string) {}) }

func parseAddressMap(list []string, wrong func(problem string)) AddressMap {
	addresses := AddressMap{}
	for entry := range strings.SplitSeq(strings.Join(list, ","), ",") {
		if entry = strings.TrimSpace(entry); entry == "" {
			continue
		}
		left, right, found := strings.Cut(entry, "=")
		if !found {
			wrong(fmt.Sprintf("%q is not ADVERTISED=DIALLED, such as kafka-1:9092=127.0.0.1:29092", entry))
			continue
		}
		from, fromErr := mapSide(left)
		to, toErr := mapSide(right)
		switch err := cmp.Or(fromErr, toErr); {
		case err != nil:
			wrong(err.Error())
		case addresses[from] != "" && addresses[from] != to:
			wrong(strings.TrimSpace(left) + " is mapped twice")
		default:
			addresses[from] = to
		}
	}
	return addresses
}

// mapSide returns HOST:PORT, with an empty port if the text has none.
func mapSide(text string) (string, error) {
	if text = strings.TrimSpace(text); isHost(strings.Trim(text, "[]")) {
		return net.JoinHostPort(canonicalHost(strings.Trim(text, "[]")), ""), nil
	}
	host, port, err := dialAddress(text)
	return net.JoinHostPort(canonicalHost(host), strconv.Itoa(port)), err
}

// dialAddress is splitAddress for an address that needs both its parts.
func dialAddress(address string) (host string, port int, err error) {
	if host, port, err = splitAddress(address); err == nil && (!isHost(host) || port == 0) {
		err = fmt.Errorf("%q needs both a host and a port", address)
	}
	return host, port, err
}

func isHost(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil || isName(text)
}

func isName(text string) bool {
	return text != "" && !strings.Contains(text, "*") && strings.Trim(text, topicCharacters) == ""
}

func canonicalHost(host string) string {
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr.Unmap().String()
	}
	return strings.ToLower(strings.TrimSuffix(host, "."))
}

// BrokerName returns the server name of a broker under SNIHost.
func (n *Network) BrokerName(nodeID int32) string {
	return strings.Replace(canonicalHost(n.SNIHost), NodeIDPlaceholder, strconv.Itoa(int(nodeID)), 1)
}

// NodeOf returns the node id whose BrokerName a server name is.
func (n *Network) NodeOf(serverName string) (nodeID int32, ok bool) {
	name := canonicalHost(serverName)
	before, after, _ := strings.Cut(canonicalHost(n.SNIHost), NodeIDPlaceholder)
	id, err := strconv.ParseUint(strings.TrimSuffix(strings.TrimPrefix(name, before), after), 10, 31)
	return int32(id), err == nil && n.BrokerName(int32(id)) == name
}

// PortRange returns how many ports above Listen are opened for brokers.
func (c *Config) PortRange() int {
	if c.SNIHost != "" || c.Transparent {
		return 0
	}
	return c.BrokerPorts
}

// checkNetwork takes a function that says why an address must not be dialled, if it is the proxy's own.
func (c *Config) checkNetwork(ownAddress func(host string, port int) string, wrong func(flag, problem string)) {
	parseNetworks(c.ProxyProtocol, func(problem string) { wrong("proxy-protocol", problem) })
	parseNetworks(c.AllowFrom, func(problem string) { wrong("allow-from", problem) })
	if len(c.AllowFrom) > 0 && len(entries(c.AllowFrom)) == 0 {
		wrong("allow-from", noClients)
	}
	for _, to := range parseAddressMap(c.BrokerMap, func(problem string) { wrong("broker-map", problem) }) {
		if host, port, err := splitAddress(to); err == nil && c.BrokerSOCKS5 == "" && ownAddress(host, port) != "" {
			wrong("broker-map", ownAddress(host, port))
		}
	}
	switch host, port, err := dialAddress(c.BrokerSOCKS5); {
	case c.BrokerSOCKS5 == "":
	case strings.Contains(c.BrokerSOCKS5, "@"): // not quoted, as it holds a password
		wrong("broker-socks5", "takes only HOST:PORT; batchfit does not authenticate to a SOCKS5 server")
	case err != nil:
		wrong("broker-socks5", err.Error())
	case ownAddress(host, port) != "":
		wrong("broker-socks5", ownAddress(host, port))
	}
	switch {
	case c.AdvertisePort < 0 || c.AdvertisePort > math.MaxUint16:
		wrong("advertise-port", "must be a port, from 1 to 65535")
	case c.AdvertisePort > 0 && c.PortRange() > math.MaxUint16-c.AdvertisePort:
		wrong("advertise-port", fmt.Sprintf("%d ports above %d do not fit below 65536; lower it, or --broker-ports", c.BrokerPorts, c.AdvertisePort))
	}
	if c.SNIHost != "" {
		c.checkSNIHost(wrong)
	}
	for _, other := range []struct {
		flag string
		set  bool
	}{{"advertise-host", c.AdvertiseHost != ""}, {"advertise-port", c.AdvertisePort != 0}, {"sni-host", c.SNIHost != ""}} {
		if c.Transparent && other.set {
			wrong(other.flag, "cannot be used with --transparent, which rewrites no address")
		}
	}
	if host, _, err := splitAddress(c.Listen); c.Transparent && runtime.GOOS != "linux" {
		wrong("transparent", "needs Linux")
	} else if c.Transparent && err == nil && !sameHost(host, "localhost") && host != "::1" {
		wrong("listen", fmt.Sprintf("redirected connections arrive at 127.0.0.1 and ::1, so with --transparent none would reach %s", host))
	}
	if c.Transparent && len(c.ProxyProtocol) > 0 {
		wrong("proxy-protocol", "cannot be used with --transparent, whose connections come straight from the clients")
	}
}

func (c *Config) checkSNIHost(wrong func(flag, problem string)) {
	const longestLabel, longestName = 63, 253
	name := c.BrokerName(1)
	_, err := netip.ParseAddr(name)
	usable := isName(name) && len(name) <= longestName
	for label := range strings.SplitSeq(name, ".") {
		usable = usable && label != "" && len(label) <= longestLabel
	}
	switch {
	case strings.Count(strings.ToLower(c.SNIHost), NodeIDPlaceholder) != 1:
		wrong("sni-host", fmt.Sprintf("%q must have {id} once, for the node id, as in b{id}.kafka.example.com", c.SNIHost))
	case err == nil:
		wrong("sni-host", fmt.Sprintf("%q gives IP addresses, for which clients send no server name", c.SNIHost))
	case !usable:
		wrong("sni-host", fmt.Sprintf("%q does not give host names; a port belongs in --advertise-port", c.SNIHost))
	case !strings.Contains(name, "."):
		wrong("sni-host", fmt.Sprintf("%q has no dot, and Java sends no server name for such a host", c.SNIHost))
	}
	if c.TLSCert == "" {
		wrong("sni-host", "needs --tls-cert and --tls-key, since only TLS carries a server name")
	}
	if c.AdvertiseHost != "" {
		wrong("advertise-host", "cannot be used with --sni-host, which names the brokers")
	}
}
