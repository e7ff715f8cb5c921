package diagnosis

import (
	"fmt"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

// This file holds the findings about the way from the clients to the proxy, and from there to the brokers.

const (
	authenticationFailed, onlySeedReachable, bootstrapOnly = "authentication_failed", "only_seed_reachable", "bootstrap_only"
	brokerMap, nothingRedirected                           = "broker_map", "nothing_redirected"
	tlsUnread, passedThrough                               = "tls_unread", "passed_through"
)

// Authentication notes why the proxy cannot authenticate for its clients, or with nil that it can.
func (e *Engine) Authentication(failure error, now time.Time) {
	e.whileFailing(authenticationFailed, failure, now, func() Finding {
		return Finding{
			Title:    "batchfit cannot authenticate",
			Evidence: fmt.Sprintf("No new client connection is served. The cause: %s", cause(failure)),
			Options: []Option{
				step(inProxy, "correct the secret in its file").noting("batchfit reads it again, and recovers by itself."),
				step(inProxy, "correct the SASL flags, and restart batchfit").noting("\"batchfit check\" tries them."),
			},
		}
	})
}

// Advertised notes why no broker can be reached at the address that it advertises, or with nil that one can.
func (e *Engine) Advertised(failure error, now time.Time) {
	e.whileFailing(onlySeedReachable, failure, now, func() Finding {
		delete(e.own.conditions, brokerUnreachable) // it was a sign of this
		return Finding{
			Title:    "Only the seed can be dialled",
			Evidence: fmt.Sprintf("Clients bootstrap, and then reach no partition's leader. The cause: %s", cause(failure)),
			Options:  tunnelOptions(),
		}
	})
}

// BrokerMap notes why some brokers cannot be reached with --broker-map, or with nil that all can.
func (e *Engine) BrokerMap(failure error, now time.Time) {
	e.whileFailing(brokerMap, failure, now, func() Finding {
		return Finding{
			Title:    "Some brokers are not where --broker-map says",
			Evidence: fmt.Sprintf("The partitions that they lead take no records. The cause: %s", cause(failure)),
			Options: []Option{
				step(inProxy, "give each broker an entry of its own in --broker-map, and restart batchfit").noting("\"batchfit check\" tries them."),
				step(inBroker, "start the broker or its tunnel, if that is down"),
			},
		}
	})
}

// Redirected notes whether any connection has been redirected to a transparent proxy that has waited for one.
func (e *Engine) Redirected(some bool, now time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if some {
		e.own.end(nothingRedirected, now)
		return
	}
	e.own.tell(nothingRedirected, condition{Finding: Finding{
		Kind: nothingRedirected, Severity: isWarning, Title: "No connection has been redirected to batchfit",
		Evidence: "If a client is running, it goes past batchfit, or reaches no broker.",
		Options: []Option{
			step(inProxy, "run \"batchfit redirect\" with every broker's port in --ports, and the port of --listen in --to").noting("As root, \"batchfit check\" compares them."),
			step(inApplication, "run it as another user than that of --skip-uid, and start it after the redirect"),
		},
	}}, now)
}

func tunnelOptions() []Option {
	return []Option{
		step(inProxy, "give each advertised address the one to dial in --broker-map, or a SOCKS5 server in --broker-socks5, and restart batchfit"),
		step(inBroker, "put an address that batchfit can reach in advertised.listeners"),
	}
}

// connectionFinding returns the finding for a fault that ends a connection before it is served, if it has one.
func connectionFinding(fault observe.Fault) (f Finding, found bool) {
	f = Finding{Kind: string(fault), Severity: isWarning}
	switch fault {
	case observe.ProxyProtocol:
		f.Title = "A peer and batchfit disagree on the PROXY protocol"
		f.Options = []Option{step(inProxy, "list in --proxy-protocol exactly the balancers that send a PROXY header, and restart batchfit")}
	case observe.NotAllowed:
		f.Title = "Clients outside --allow-from are turned away"
		f.Options = []Option{step(inProxy, "if they should connect, add them to --allow-from, and restart batchfit").noting("Behind a balancer, batchfit sees their addresses only with --proxy-protocol.")}
	case observe.NotRedirected:
		f.Title = "Clients dial batchfit's own address"
		f.Options = []Option{step(inClient, "keep the brokers' own address as the bootstrap address, and run \"batchfit redirect\""), step(inProxy, "drop --transparent, and restart batchfit")}
	case observe.Loop:
		f.Severity, f.Title = isError, "batchfit dials itself"
		f.Options = []Option{
			step(inProxy, "with --transparent, run batchfit as the user that \"batchfit redirect --skip-uid\" names"),
			step(inProxy, "if a broker advertises batchfit's address, give its real one in --broker-map, and restart batchfit"),
		}
	case observe.TLSFailed:
		f.Title = "TLS handshakes with clients fail"
		f.Options = []Option{
			step(inProxy, "put every name that clients dial in the certificate of --tls-cert"),
			step(inClient, "have it use TLS, trust that certificate's CA, and show a certificate if --tls-client-ca is set"),
		}
	case observe.ClientAuthentication:
		f.Title = "The brokers reject a client's authentication"
		f.Options = []Option{step(inClient, "correct its SASL credentials")}
	default:
		return f, false
	}
	return f, true
}

// Stranded notes a host whose clients do not come to the brokers' addresses. It is told again while that lasts.
func (e *Engine) Stranded(s observe.Stranded, now time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	f := Finding{
		Kind: bootstrapOnly, Severity: isWarning, Title: "Clients bootstrap, and never reach a broker's port", ClientID: observe.Text(s.ID), Address: s.Host,
		Evidence: fmt.Sprintf("Clients at %s were told to find a broker at %s, and none has connected to any broker's address. If they have records to send or to read, they cannot reach it, and time out.",
			s.Host, observe.Printable(s.Told)),
		Options: []Option{
			step(inProxy, "set --advertise-host and --advertise-port to the address under which --listen is published, and restart batchfit"),
			step(inProxy, "publish or forward the whole range of --broker-ports").noting("With TLS, --sni-host needs only one port."),
		},
	}
	if s.ReachesOthers {
		f.Evidence = fmt.Sprintf("Clients at %s keep asking for the metadata of partitions whose leader is at %s, and no client has ever connected there, though some have to other brokers.",
			s.Host, observe.Printable(s.Told))
		f.Options = f.Options[1:]
	}
	if e.settings != nil && e.settings.SNIHost != "" {
		f.Title = "Clients bootstrap, and never reach a broker's name"
		f.Options = []Option{
			step(inProxy, "make the names of --sni-host resolve to batchfit, put them in --tls-cert, and set --advertise-port to the port under which --listen is published"),
			step(inClient, "have it send each broker's host as the TLS server name").noting("Without one, every connection counts as a bootstrap."),
		}
	}
	e.own.tell(bootstrapOnly, condition{Finding: f, passes: true}, now)
}

// Unstranded notes that a host has reached a broker's address after all.
func (e *Engine) Unstranded(host string, now time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.own.conditions[bootstrapOnly].Address == host {
		e.own.end(bootstrapOnly, now)
	}
}

// Passed notes a redirected connection that passes unread. It is told again while that is open.
func (e *Engine) Passed(reason observe.Passage, destination string, now time.Time) {
	if reason == observe.PassedOther {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	destination = e.own.notePassed(reason, destination, now)
	f := Finding{
		Kind: passedThrough, Severity: isWarning, Title: "Kafka connections pass unread",
		Evidence: fmt.Sprintf("Connections to %s pass as plain TCP, since batchfit does not know a broker of its cluster there. Their batches are not measured or split.", destination),
		Options: []Option{
			step(inProxy, "if it is an address of this cluster, add it to --brokers, and restart batchfit"),
			step(inProxy, "if it is another cluster's, nothing has to change"),
		},
	}
	if reason == observe.PassedTLS {
		f.Kind, f.Title = tlsUnread, "TLS connections pass unread"
		f.Evidence = fmt.Sprintf("TLS connections to %s pass untouched, since batchfit cannot read them. Their batches are not measured or split.", destination)
		f.Options = []Option{
			step(inProxy, "set --broker-tls, and --tls-cert to a certificate for the brokers' names that the clients trust, and restart batchfit").noting("A bootstrap address must be in --brokers."),
			step(inClient, "turn TLS off").with(step(inProxy, "set --broker-tls, and restart batchfit")).noting("The plaintext stays on loopback."),
		}
	}
	e.own.tell(f.Kind, condition{Finding: f, passes: true}, now)
}

type passedTo struct {
	reason      observe.Passage
	destination string
	at          time.Time
}

// notePassed returns some of the destinations that have lately been passed to for a reason.
func (t *ownTrouble) notePassed(reason observe.Passage, destination string, now time.Time) string {
	const most = 16
	t.passed = slices.DeleteFunc(t.passed, func(p passedTo) bool {
		return now.Sub(p.at) > quietFor || p.reason == reason && p.destination == destination
	})
	t.passed = append(t.passed[max(len(t.passed)-most+1, 0):], passedTo{reason, destination, now})
	var destinations []string
	for _, p := range t.passed {
		if p.reason == reason {
			destinations = append(destinations, p.destination)
		}
	}
	slices.Sort(destinations)
	return enumerated(destinations)
}

// IsAboutNetwork reports whether the finding is on how clients get to the proxy, and through it.
func (f *Finding) IsAboutNetwork() bool {
	_, beforeServing := connectionFinding(observe.Fault(f.Kind))
	return beforeServing || slices.Contains([]string{bootstrapOnly, onlySeedReachable, brokerMap, nothingRedirected, tlsUnread, passedThrough}, f.Kind)
}
