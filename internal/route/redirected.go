package route

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// Redirected finds out whether the original destination of a redirected connection is a broker of the cluster. It is safe
// for concurrent use.
type Redirected struct {
	cluster *Cluster
	// journaled reports whether the journal has entries of a cluster, which shows it to be the proxy's own after a restart.
	journaled func(clusterID string) bool
	book      book
}

// NewRedirected returns the routes for --transparent.
func NewRedirected(cluster *Cluster, journaled func(clusterID string) bool) *Redirected {
	cluster.PassesTLS = true
	return &Redirected{cluster: cluster, journaled: journaled, book: book{listed: cluster.Listed, entries: map[string]*bookEntry{}}}
}

// Broker returns the address under which a destination is known as a broker of the cluster, or "". It resolves names.
func (t *Redirected) Broker(ctx context.Context, destination netip.AddrPort) string {
	t.cluster.awaitFirstProbe(ctx)
	if address, owner := t.book.find(ctx, destination, resolveOnMiss); owner == ours {
		return address
	}
	return ""
}

// HasBecomeBroker is Broker for a connection that is open already. It resolves names seldom.
func (t *Redirected) HasBecomeBroker(ctx context.Context, destination netip.AddrPort) bool {
	_, owner := t.book.find(ctx, destination, resolveAlways)
	return owner == ours
}

// Route returns the route to a destination that Broker has given an address for.
func (t *Redirected) Route(address string, destination netip.AddrPort) Route {
	return &directRoute{Redirected: t, address: address, destination: destination}
}

// Identify is for a destination that Broker does not know, and to which a client speaks Kafka's protocol. It may be a balancer
// in front of the cluster, or with SASL a broker that no client has shown yet. It returns nil for one that is neither.
func (t *Redirected) Identify(ctx context.Context, destination netip.AddrPort) Route {
	if t.cluster.dialer.Lends() { // a cluster id is no proof to which credentials could be entrusted
		return nil
	}
	_, owner := t.book.find(ctx, destination, resolveOnMiss)
	if owner == unknown {
		r := t.cluster.describe(ctx, destination.String(), nil)
		if r.close(); r.requiresSASL { // finding that out has cost the broker two failed authentications
			owner = secured
			t.book.note(owner, destination.String())
		} else if r.metadata != nil {
			owner = t.judge(destination, r.metadata)
		}
	}
	if owner == ours || owner == secured && t.cluster.RequiresSASL() {
		return &directRoute{Redirected: t, address: destination.String(), destination: destination, onTrial: owner == secured}
	}
	return nil
}

// judge decides by a destination's Metadata whose it is, and notes that of it and of the brokers that it lists.
func (t *Redirected) judge(destination netip.AddrPort, metadata *kmsg.MetadataResponse) owner {
	id, ownID, verdict := limits.KnownClusterID(metadata.ClusterID), t.cluster.ownID(), undecided
	listed, addresses := t.cluster.Listed(), advertisedIn(metadata)
	unlisted := slices.DeleteFunc(slices.Clone(addresses), func(address string) bool {
		return slices.ContainsFunc(listed, func(own string) bool { return strings.EqualFold(address, own) })
	})
	switch known := id != "" && ownID != ""; {
	case known && id != ownID:
		verdict = foreign
	case known, len(unlisted) < len(addresses), id != "" && t.journaled(id):
		verdict = ours
	}
	t.book.note(verdict, append(unlisted, destination.String())...)
	return verdict
}

func advertisedIn(resp kmsg.Response) (addresses []string) {
	for _, a := range protocol.Addresses(resp) {
		if len(*a.Host) <= longestHost {
			addresses = append(addresses, JoinAddress(*a.Host, *a.Port))
		}
	}
	return addresses
}

type directRoute struct {
	*Redirected
	// address is what TLS verifies and SASL signs, and destination what is dialled.
	address     string
	destination netip.AddrPort
	// onTrial is true if only the client's authentication can show whose the destination is.
	onTrial bool
}

func (*directRoute) Entry() Entry          { return Direct }
func (r *directRoute) Told() string        { return r.address }
func (*directRoute) NeedsConfirming() bool { return false }
func (*directRoute) Misled() bool          { return false }

func (r *directRoute) Unresponsive() { r.cluster.dialFailed(r.address) }

func (r *directRoute) Dial(ctx context.Context, _ Hello) (*broker.Conn, error) {
	conn, err := r.cluster.dialer.DialAt(ctx, r.address, r.destination.String())
	if err != nil && ctx.Err() == nil {
		r.cluster.dialFailed(r.address)
	}
	return conn, err
}

// Confirm ends a connection to another cluster, and lets the client's next one pass through.
func (r *directRoute) Confirm(metadata *kmsg.MetadataResponse) error {
	if r.onTrial && r.judge(r.destination, metadata) != ours {
		r.cluster.log.Info().Str("destination", r.address).Msg("closing a connection, as this broker is not known to be the cluster's; the client's next one passes unread")
		return ErrWrongBroker
	}
	err := r.Admit(metadata.ClusterID)
	if errors.Is(err, ErrAnotherCluster) {
		r.judge(r.destination, metadata)
		r.book.note(foreign, r.address)
	} else {
		r.cluster.learnIfAuthenticated(metadata)
	}
	return err
}

func (r *directRoute) Admit(clusterID *string) error { return r.cluster.admit(r.address, clusterID) }

// Rewrite changes nothing. The client will dial these addresses, perhaps before the next probe has listed them.
func (r *directRoute) Rewrite(_ string, resp kmsg.Response) bool {
	if addresses := advertisedIn(resp); len(addresses) > 0 && !r.cluster.dialer.Lends() {
		r.book.note(ours, addresses...)
	}
	return false
}
