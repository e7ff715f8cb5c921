package main

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/certs"
)

// warnings names the settings that are valid, but work only in a rare setup or have no effect.
func (s *settings) warnings() []string {
	return slices.Concat(s.networkWarnings(), s.certificateWarnings(), s.accountWarnings(), s.offloadWarnings())
}

func (s *settings) networkWarnings() (warnings []string) {
	if s.set["broker-ports"] && s.PortRange() == 0 {
		warnings = append(warnings, "--broker-ports has no effect with --sni-host or --transparent, which open no range")
	}
	host, _, _ := net.SplitHostPort(s.Listen)
	listen, _ := netip.ParseAddr(host)
	isRemote := func(networks config.Networks) bool {
		return len(networks) > 0 && !slices.ContainsFunc(networks, func(n netip.Prefix) bool {
			return n.Overlaps(netip.MustParsePrefix("127.0.0.0/8")) || n.Contains(netip.IPv6Loopback())
		})
	}
	switch balancers := s.ProxyProtocolPeers(); {
	case !listen.IsLoopback() && host != "localhost", s.Transparent:
	case isRemote(balancers):
		warnings = append(warnings, "--proxy-protocol lists no peer that can reach --listen, which is on loopback")
	case len(balancers) == 0 && isRemote(s.AllowedClients()):
		warnings = append(warnings, "--allow-from lists no client that can reach --listen, which is on loopback")
	}
	if len(s.AllowFrom) > 0 && slices.ContainsFunc(s.ProxyProtocolPeers(), func(n netip.Prefix) bool { return n.Bits() == 0 }) {
		warnings = append(warnings, "--proxy-protocol lets any peer name its own address, and so get past --allow-from; list only the balancers")
	}
	return warnings
}

// certificateWarnings leaves it to the proxy to report a file that is unusable.
func (s *settings) certificateWarnings() (warnings []string) {
	for _, c := range []struct{ flag, cert, key string }{{"tls-cert", s.TLSCert, s.TLSKey}, {"broker-tls-cert", s.BrokerTLSCert, s.BrokerTLSKey}} {
		source, err := certs.Open(certs.Files{Cert: c.cert, Key: c.key}, zerolog.Nop())
		if c.cert == "" || err != nil {
			continue
		}
		if problem := source.Outdated(time.Now()); problem != "" {
			warnings = append(warnings, fmt.Sprintf("the certificate of --%s %s, so handshakes that verify it fail", c.flag, problem))
		}
		listenHost, _, _ := net.SplitHostPort(s.Listen)
		told := cmp.Or(s.AdvertiseHost, listenHost)
		switch addr, _ := netip.ParseAddr(told); {
		case c.flag != "tls-cert" || s.PortRange() == 0:
		case told == "" || addr.IsUnspecified():
			warnings = append(warnings, "without --advertise-host, clients are told an IP address, which --tls-cert must name; it is for "+source.DescribeNames())
		case !source.Names(told):
			warnings = append(warnings, fmt.Sprintf("clients are told to dial %s, and --tls-cert is for %s, so those that verify it fail; set --advertise-host", told, source.DescribeNames()))
		}
	}
	return warnings
}

func (s *settings) accountWarnings() (warnings []string) {
	if s.ServiceSASLMechanism != "" && s.StateTopic() == "" && s.OffloadTopic() == "" {
		warnings = append(warnings, "--service-sasl-mechanism has no effect unless --state or --offload is a topic")
	}
	for _, a := range []config.Account{s.LentAccount(), s.ServiceAccount()} {
		var unused []string
		hasPassword := a.Mechanism != config.OAuthBearer && a.Mechanism != config.AWSMSKIAM
		for flag, ignored := range map[string]bool{
			"user": a.User != "" && !hasPassword, "password-file": a.PasswordFile != "" && !hasPassword, "token-file": a.TokenFile != "" && a.Mechanism != config.OAuthBearer,
		} {
			if ignored {
				unused = append(unused, "--"+a.FlagPrefix+flag)
			}
		}
		if slices.Sort(unused); len(unused) > 0 {
			warnings = append(warnings, fmt.Sprintf("%s does not use %s", a.Mechanism, strings.Join(unused, " or ")))
		}
		if a.Mechanism == config.AWSMSKIAM && !s.UsesBrokerTLS() {
			warnings = append(warnings, "MSK takes IAM only over TLS; set --broker-tls, unless a tunnel adds it")
		}
	}
	return warnings
}
