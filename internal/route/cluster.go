package route

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// ErrAnotherCluster is wrapped by the error for a broker whose cluster id is not the first that the proxy saw.
var ErrAnotherCluster = errors.New("the broker belongs to another cluster")

// Cluster knows the cluster's id, its brokers' addresses, and which of them responds. It is safe for concurrent use.
// Run must be running for a dial to return.
type Cluster struct {
	// OnAnotherCluster, if set before Run, is called whenever a broker is turned away, and with no id once one at that
	// address is admitted.
	OnAnotherCluster func(address, id, ownID string)
	// PassesTLS, if set before Run, makes a broker that expects TLS count as one that responds.
	PassesTLS bool

	seeds      []string
	dialer     *broker.Dialer
	log        zerolog.Logger
	wake       chan struct{}   // asks Run for a probe
	firstProbe <-chan struct{} // is closed at the end of the first
	// rejectsPing is true once a broker has closed the connection on a Ping, and responded to ApiVersions. If one
	// takesPing twice on a connection, that was chance.
	rejectsPing, takesPing atomic.Bool

	mu sync.Mutex // guards the rest
	// id is kept for the life of the process: offsets, producer ids and the ledger mean nothing in another cluster.
	id string
	// foreign holds the addresses at which another cluster was last seen, each with its error.
	foreign map[string]error
	// brokers comes only from the proxy's own Metadata requests, since a response can vary with the client id.
	brokers   map[int32]string
	listedAt  time.Time
	onBrokers func(before, now map[int32]string)
	// responding is the address that responded to the last probe; if none did, failure says why.
	responding string
	failure    error
	kept       *broker.Conn // to that address, or nil
	// redial is true if the next probe must not use that connection.
	redial bool
	// reached is an advertised address that has responded; if none does, unreachable says why.
	reached     string
	unreachable error
	// requiresSASL is true once the cluster is known to give Metadata only to clients that have authenticated.
	requiresSASL bool
	requiresTLS  bool
	// nextProbe is closed at the end of the next probe to start.
	nextProbe chan struct{}
}

// NewCluster returns a Cluster that knows only its seeds.
func NewCluster(seeds []string, dialer *broker.Dialer, log zerolog.Logger) *Cluster {
	first := make(chan struct{})
	return &Cluster{
		seeds: seeds, dialer: dialer, log: log, wake: make(chan struct{}, 1),
		onBrokers: func(_, _ map[int32]string) {},
		foreign:   map[string]error{}, brokers: map[int32]string{}, failure: ErrNotProbed, firstProbe: first, nextProbe: first,
	}
}

// RequiresSASL reports whether the proxy can learn the brokers only through its clients' connections.
func (c *Cluster) RequiresSASL() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.requiresSASL
}

// RequiresTLS reports whether the brokers expect TLS that the proxy passes unread.
func (c *Cluster) RequiresTLS() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.requiresTLS
}

func (c *Cluster) ownID() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.id
}

// admit fails if a broker gives a cluster id, and that is not the first that was seen.
func (c *Cluster) admit(address string, id *string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	known := limits.KnownClusterID(id) != ""
	if known && c.id == "" {
		c.id = *id
		c.log.Info().Str("cluster_id", observe.Text(c.id)).Str("broker", address).Msg("serving this cluster, and no other, until the proxy restarts")
	}
	if !known || *id == c.id {
		if _, before := c.foreign[address]; before && c.OnAnotherCluster != nil {
			c.OnAnotherCluster(address, "", c.id)
		}
		delete(c.foreign, address)
		return nil
	}
	err := anotherCluster(*id, c.id)
	if _, before := c.foreign[address]; !before {
		c.log.Error().Str("broker", address).Err(err).Msg("rejecting a broker; correct --brokers or DNS, or restart the proxy to move to that cluster")
	}
	if c.foreign[address] = err; address == c.responding {
		c.responding, c.failure, c.redial = "", fmt.Errorf("%s: %w", address, err), true
	}
	if c.OnAnotherCluster != nil {
		c.OnAnotherCluster(address, observe.Text(*id), observe.Text(c.id))
	}
	return err
}

func anotherCluster(id, ownID string) error {
	return fmt.Errorf("%w: its cluster id is %q, and the first one seen was %q", ErrAnotherCluster, observe.Text(id), observe.Text(ownID))
}

// Failure returns why no broker responded to the latest probe, or nil.
func (c *Cluster) Failure() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failure
}

// Unreachable returns an error if the cluster responds, but no broker does at its advertised address.
func (c *Cluster) Unreachable() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failure != nil {
		return nil
	}
	return c.unreachable
}

// Listed returns the seeds, and the addresses in the proxy's own Metadata.
func (c *Cluster) Listed() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.AppendSeq(slices.Clone(c.seeds), maps.Values(c.brokers))
}

// Foreign returns the error of an address at which another cluster was last seen, and nil for any other.
func (c *Cluster) Foreign(address string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.foreign[address]
}

// longestHost is the length of the longest name in DNS.
const longestHost = 253

// JoinAddress returns HOST:PORT for a broker in a response. Addresses are compared in this form.
func JoinAddress(host string, port int32) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

// learn notes the brokers in the response to the proxy's own Metadata request, and reports whether they have changed.
func (c *Cluster) learn(metadata *kmsg.MetadataResponse) (changed bool) {
	brokers := map[int32]string{}
	for _, a := range protocol.Addresses(metadata) {
		brokers[a.NodeID] = JoinAddress(*a.Host, *a.Port)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listedAt = time.Now()
	if changed = len(brokers) > 0 && !maps.Equal(brokers, c.brokers); changed {
		c.onBrokers(c.brokers, brokers)
		c.brokers = brokers
	}
	return changed
}

// learnIfAuthenticated is learn for a request on a client's connection, which is needed only where the probe cannot ask.
func (c *Cluster) learnIfAuthenticated(metadata *kmsg.MetadataResponse) {
	if c.RequiresSASL() && c.learn(metadata) {
		c.requestProbe()
	}
}

func (c *Cluster) requestProbe() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// awaitFirstProbe waits until the cluster has been tried once, or ctx ends.
func (c *Cluster) awaitFirstProbe(ctx context.Context) {
	select {
	case <-c.firstProbe:
	case <-ctx.Done():
	}
}

// dialFailed asks for a probe that does not rely on what the address has shown before: an open connection says nothing of
// new ones, as after a change of password, or at a balancer that drains.
func (c *Cluster) dialFailed(address string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if address == c.responding {
		c.redial = true
	}
	if address == c.reached {
		c.reached = ""
	}
	c.requestProbe()
}

// DialAny connects to a broker that responds.
func (c *Cluster) DialAny(ctx context.Context) (*broker.Conn, error) {
	tries := 0
	return c.dial(ctx, func() (string, error) {
		// With SASL only a client's connection can show that an address leads to the cluster again.
		if tries++; tries > 1 && c.requiresSASL && c.failure != nil {
			for address := range c.foreign {
				return address, nil
			}
		}
		return c.responding, c.failure
	})
}

// dial connects to the address that choose returns. If that fails, what is known may be out of date: it tries
// once more after a probe. Choose runs under the lock.
func (c *Cluster) dial(ctx context.Context, choose func() (string, error)) (*broker.Conn, error) {
	for probed := false; ; probed = true {
		c.mu.Lock()
		address, err := choose()
		nextProbe := c.nextProbe
		c.mu.Unlock()
		if err == nil {
			var conn *broker.Conn
			if conn, err = c.dialer.Dial(ctx, address); err == nil {
				return conn, nil
			} else if ctx.Err() == nil && !probed {
				c.dialFailed(address)
			}
		}
		if probed {
			return nil, err
		}
		c.requestProbe()
		select {
		case <-nextProbe:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
