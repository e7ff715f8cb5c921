package route

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"strconv"
	"sync"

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

	seeds  []string
	dialer *broker.Dialer
	log    zerolog.Logger
	wake   chan struct{} // asks Run for a probe

	mu sync.Mutex // guards the rest
	// id is kept for the life of the process: offsets, producer ids and the ledger mean nothing in another cluster.
	id string
	// foreign holds the addresses at which another cluster was last seen, each with its error.
	foreign   map[string]error
	brokers   map[int32]string
	onBrokers func(before, now map[int32]string)
	// responding is the address that responded to the last probe; if none did, failure says why.
	responding string
	failure    error
	// requiresSASL is true once the cluster is known to give Metadata only to clients that have authenticated.
	requiresSASL bool
	// nextProbe is closed at the end of the next probe to start.
	nextProbe chan struct{}
}

// NewCluster returns a Cluster that knows only its seeds. NewPorts must be called before it is used.
func NewCluster(seeds []string, dialer *broker.Dialer, log zerolog.Logger) *Cluster {
	return &Cluster{
		seeds: seeds, dialer: dialer, log: log, wake: make(chan struct{}, 1),
		foreign: map[string]error{}, brokers: map[int32]string{}, failure: ErrNotProbed, nextProbe: make(chan struct{}),
	}
}

// RequiresSASL reports whether the proxy can learn the brokers only through its clients' connections.
func (c *Cluster) RequiresSASL() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.requiresSASL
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
	other, own := observe.Text(*id), observe.Text(c.id)
	err := fmt.Errorf("%w: its cluster id is %q, and the first one seen was %q", ErrAnotherCluster, other, own)
	if _, before := c.foreign[address]; !before {
		c.log.Error().Str("broker", address).Err(err).Msg("rejecting a broker; correct --brokers or DNS, or restart the proxy to move to that cluster")
	}
	if c.foreign[address] = err; address == c.responding {
		c.responding, c.failure = "", fmt.Errorf("%s: %w", address, err)
	}
	if c.OnAnotherCluster != nil {
		c.OnAnotherCluster(address, other, own)
	}
	return err
}

// Failure returns why no broker responded to the latest probe, or nil.
func (c *Cluster) Failure() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failure
}

// Foreign returns the error of an address at which another cluster was last seen, and nil for any other.
func (c *Cluster) Foreign(address string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.foreign[address]
}

// learn notes the broker addresses in a response, and returns them.
func (c *Cluster) learn(resp kmsg.Response) []protocol.Address {
	addresses := protocol.Addresses(resp)
	if len(addresses) == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// Only Metadata lists every broker, and so shows which have left.
	brokers := make(map[int32]string, len(addresses))
	if resp.Key() != kmsg.Metadata.Int16() {
		maps.Copy(brokers, c.brokers)
	}
	for _, a := range addresses {
		brokers[a.NodeID] = net.JoinHostPort(*a.Host, strconv.Itoa(int(*a.Port)))
	}
	if !maps.Equal(brokers, c.brokers) {
		c.onBrokers(c.brokers, brokers)
	}
	c.brokers = brokers
	return addresses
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
			}
		}
		if probed {
			return nil, err
		}
		select {
		case c.wake <- struct{}{}:
		default:
		}
		select {
		case <-nextProbe:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
