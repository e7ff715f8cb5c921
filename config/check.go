package config

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/batchfit/batchfit/protocol"
)

const (
	// smallestLimit is the size of a batch that holds one empty record.
	smallestLimit   = 68
	smallestRequest = 1 << 10
	smallestGuard   = 4 << 10
)

// problem is a setting that is wrong. Rule counts from 1, and is 0 for a general setting.
type problem struct {
	Rule       int
	Flag, Text string
}

func (p problem) Error() string {
	if p.Rule > 0 {
		return fmt.Sprintf("rule %d: %s: %s", p.Rule, p.Flag, p.Text)
	}
	return fmt.Sprintf("--%s: %s", p.Flag, p.Text)
}

// Check returns an error that names each setting that is wrong, by its flag.
func (c *Config) Check() (err error) {
	for _, p := range c.problems() {
		err = errors.Join(err, p)
	}
	return err
}

func (c *Config) problems() (problems []problem) {
	wrong := func(flag, text string) { problems = append(problems, problem{Flag: flag, Text: text}) }
	listenHost := c.checkAddresses(wrong)
	c.checkSecurity(listenHost, wrong)
	c.checkGuards(wrong)
	c.checkJournal(&c.Security, wrong)
	c.checkOffload(wrong)
	Policy{c.Mode, c.Limit, c.Compress}.check(wrong)
	if c.Compress.Codec() != protocol.None && c.Mode != Split && len(c.Rules) == 0 {
		wrong("compress", fmt.Sprintf("has no effect in %s mode", c.Mode))
	}
	for i := range c.Rules {
		c.Rules[i].check(c, func(flag, text string) { problems = append(problems, problem{i + 1, flag, text}) })
	}
	return problems
}

func (c *Config) checkAddresses(wrong func(flag, problem string)) (listenHost string) {
	listenHost, listenPort, err := splitAddress(c.Listen)
	if err != nil {
		wrong("listen", err.Error())
	}
	ownAddress := func(host string, port int) (problem string) {
		address, lastPort := net.JoinHostPort(host, strconv.Itoa(port)), listenPort+c.PortRange()
		switch {
		case listenPort == 0 || port < listenPort || port > lastPort || !sameHost(host, listenHost):
			return ""
		case lastPort == listenPort:
			return address + " is the proxy's own address; change --listen"
		}
		return fmt.Sprintf("%s is one of the proxy's own ports, %d to %d; change --listen or --broker-ports", address, listenPort, lastPort)
	}

	if len(c.Seeds()) == 0 {
		wrong("brokers", "give at least one broker as HOST:PORT, or set BATCHFIT_BROKERS")
	}
	addresses := c.BrokerAddresses()
	for _, seed := range c.Seeds() {
		_, mapped := addresses.Dialled(seed)
		switch host, port, err := splitAddress(seed); {
		case err != nil:
			wrong("brokers", err.Error())
		case host == "" || port == 0:
			wrong("brokers", fmt.Sprintf("%q needs both a host and a port", seed))
		case !mapped && c.BrokerSOCKS5 == "" && ownAddress(host, port) != "":
			wrong("brokers", ownAddress(host, port))
		}
	}
	c.checkNetwork(ownAddress, wrong)
	for _, host := range c.AdminHosts {
		if strings.ContainsAny(host, "/*") {
			wrong("admin-hosts", fmt.Sprintf("%q is not a host name, such as batchfit.example.com", host))
		}
	}
	switch host, port, err := splitAddress(c.Admin); {
	case err != nil:
		wrong("admin", err.Error())
	case ownAddress(host, port) != "":
		wrong("admin", ownAddress(host, port))
	}
	switch {
	case c.BrokerPorts < 1:
		wrong("broker-ports", "must be at least 1")
	case c.PortRange() > math.MaxUint16-listenPort:
		wrong("broker-ports", fmt.Sprintf("%d ports above %d do not fit below 65536; lower it, or --listen", c.BrokerPorts, listenPort))
	}
	if addr, err := netip.ParseAddr(c.AdvertiseHost); err == nil && addr.IsUnspecified() || err != nil && strings.ContainsAny(c.AdvertiseHost, ":/ []") {
		wrong("advertise-host", fmt.Sprintf("%q is not a name or address that clients can dial; give no port or brackets", c.AdvertiseHost))
	}
	return listenHost
}

func (c *Config) checkGuards(wrong func(flag, problem string)) {
	if c.MaxRequestSize != 0 && c.MaxRequestSize < smallestRequest {
		wrong("max-request-size", fmt.Sprintf("must be at least 1KiB; is a unit missing, as in %dMiB?", c.MaxRequestSize))
	}
	for _, count := range []struct {
		flag  string
		value int
	}{{"max-labels", c.MaxLabels}, {"max-connections", c.MaxConnections}, {"max-producers", c.MaxProducers}} {
		if count.value < 1 {
			wrong(count.flag, "must be at least 1")
		}
	}
	for _, size := range []struct {
		flag  string
		value Size
	}{{"max-client-request", c.MaxClientRequest}, {"max-decompressed", c.MaxDecompressed}, {"memory", c.Memory}} {
		if size.value < smallestGuard {
			wrong(size.flag, fmt.Sprintf("must be at least 4KiB; is a unit missing, as in %dMiB?", size.value))
		}
	}
	if c.StallTimeout < time.Second {
		wrong("stall-timeout", "must be at least 1s")
	}
}

func splitAddress(address string) (host string, port int, err error) {
	if scheme, rest, found := strings.Cut(address, "://"); found {
		return "", 0, fmt.Errorf("%q starts with %s://; write only %s", address, scheme, rest)
	}
	host, portText, err := net.SplitHostPort(address)
	if err != nil {
		return "", 0, fmt.Errorf("%q is not HOST:PORT", address)
	}
	number, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return "", 0, fmt.Errorf("the port of %q is not a number up to 65535", address)
	}
	return host, int(number), nil
}

// sameHost reports whether a listener on listenHost is sure to be the one that host reaches.
func sameHost(host, listenHost string) bool {
	isLocal := func(h string) bool {
		return h == "localhost" || h == "127.0.0.1" || h == "" || h == "0.0.0.0" || h == "::"
	}
	return host == listenHost || isLocal(host) && isLocal(listenHost)
}
