package monitor

import (
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

// Reached notes that a host's client has got through to a broker.
func (m *Monitor) Reached(host string) {
	if m.Bootstraps.Reached(host) {
		m.Log.Info().Str("client", host).Msg("clients of this host have reached a broker's address")
		m.Diagnosis.Unstranded(host, time.Now())
	}
}

// ReachedBroker is Reached for a connection to the address that clients are told for a broker.
func (m *Monitor) ReachedBroker(host, told string) {
	m.Reached(host)
	if stranded, was := m.Leaders.Reached(told); was {
		m.Diagnosis.Unstranded(stranded, time.Now())
	}
}

// HostBoundMechanism warns once of a SASL mechanism that a client tries through the proxy's own address.
func (m *Monitor) HostBoundMechanism(mechanism, peer string) {
	if m.isFirstWarning(m.warnedOfNetwork, mechanism) {
		m.Log.Warn().Str("client", peer).Str("mechanism", mechanism).
			Msg("this SASL mechanism is bound to the host that the client dialled, which is the proxy's, so it is likely to fail; use --transparent")
	}
}

// ReviewBootstraps reports the hosts whose clients get no further than the bootstrap. SNI is true if the brokers share its port.
func (m *Monitor) ReviewBootstraps(sni bool) {
	const mostLines = 5
	message := "clients bootstrap, and never reach a broker's port; if the proxy is published under another host or other ports, set --advertise-host and --advertise-port, and publish all of --broker-ports"
	if sni {
		message = "clients bootstrap, and never reach a broker's name; check that the names of --sni-host resolve to the proxy, that clients send them, and --advertise-port"
	}
	lines := 0
	for _, s := range append(m.Bootstraps.Review(time.Now()), m.Leaders.Review(time.Now())...) {
		if m.Diagnosis.Stranded(s, time.Now()); s.IsNew && lines < mostLines {
			lines++
			m.Log.Warn().Str("client", s.Host).Str("client_id", observe.Text(s.ID)).Str("told", s.Told).Msg(message)
		}
	}
}

// Passed reports a redirected connection that passes unread. The log names each destination once.
func (m *Monitor) Passed(reason observe.Passage, destination string) {
	m.Metrics.Passed(reason)
	m.Diagnosis.Passed(reason, destination, time.Now())
	if !m.isFirstWarning(m.warnedOfNetwork, string(reason)+destination) {
		return
	}
	switch reason {
	case observe.PassedTLS:
		m.Log.Warn().Str("destination", destination).Msg("TLS passes unread, so its batches are not measured or split; reading it needs --tls-cert and --broker-tls, and a destination in the cluster of --brokers")
	case observe.PassedKafka:
		m.Log.Warn().Str("destination", destination).Msg("Kafka connections pass unread, since this is not known as a broker of the cluster; if it is one, add it to --brokers")
	default:
		m.Log.Info().Str("destination", destination).Msg("connections pass as plain TCP, since this is no broker of the cluster")
	}
}
