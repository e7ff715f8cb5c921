package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/upstream"
	"github.com/batchfit/batchfit/protocol"
)

// Cluster is safe for concurrent use. Run must be running for the Dial methods to return.
type Cluster struct {
	seeds     []string
	dialer    *upstream.Dialer
	firstPort int // the port of slot 0
	log       zerolog.Logger
	wake      chan struct{} // asks Run for a probe

	mu      sync.Mutex // guards the rest
	brokers map[int32]string
	slots   map[int32]int
	// targets holds each slot's address. A slot that its broker has left keeps the address until another needs
	// the slot, for clients that still come with old metadata.
	targets []string
	// responding is the address that answered the last probe; if none did, failure says why.
	responding        string
	failure           error
	rejectsOldProduce bool
	// demandsSASL is true once the cluster is known to tell its brokers only to clients that have signed in.
	demandsSASL bool
	// nextProbe is closed at the end of the next probe to start.
	nextProbe chan struct{}
}

// New returns a Cluster whose brokers get the n ports from firstPort up.
func New(seeds []string, firstPort, n int, dialer *upstream.Dialer, log zerolog.Logger) *Cluster {
	return &Cluster{
		seeds: seeds, dialer: dialer, firstPort: firstPort, log: log, wake: make(chan struct{}, 1),
		brokers: map[int32]string{}, targets: make([]string, n),
		failure: errNotProbed, nextProbe: make(chan struct{}),
	}
}

// Ready returns nil if a broker answered the last probe and every broker has a port.
func (c *Cluster) Ready() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.brokers) > len(c.slots) {
		return fmt.Errorf("the cluster has %d brokers, but --broker-ports is %d", len(c.brokers), len(c.targets))
	}
	return c.failure
}

// DemandsSASL reports whether the proxy can learn the brokers only through its clients' connections.
func (c *Cluster) DemandsSASL() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.demandsSASL
}

// Target returns the address of the broker that a port stands for, or "" if none is known.
func (c *Cluster) Target(port int) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.targets[port-c.firstPort]
}

// RejectsOldProduce reports whether the broker that last answered has dropped Produce v0 to v2 (KIP-896).
func (c *Cluster) RejectsOldProduce() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.rejectsOldProduce
}

// Redirect learns the broker addresses in resp and replaces them with the proxy's. It reports whether there
// were any. A broker without a port gets port 0: it must never be reached past the proxy.
func (c *Cluster) Redirect(resp kmsg.Response, host string) bool {
	addresses := protocol.Addresses(resp)
	if len(addresses) == 0 {
		return false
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
		c.adopt(brokers)
	}

	for _, a := range addresses {
		*a.Host, *a.Port = host, 0
		if slot, ok := c.slots[a.NodeID]; ok {
			*a.Port = int32(c.firstPort + slot)
		}
	}
	return true
}

func (c *Cluster) adopt(brokers map[int32]string) {
	slots := assignSlots(brokers, len(c.targets))
	for _, id := range slices.Sorted(maps.Keys(brokers)) {
		slot, ok := slots[id]
		if before, had := c.slots[id]; brokers[id] == c.brokers[id] && had == ok && before == slot {
			continue
		}
		if !ok {
			c.log.Error().Int32("node_id", id).Int("brokers", len(brokers)).Msg("no port is left for this broker, so clients cannot reach it; raise --broker-ports")
			continue
		}
		c.targets[slot] = brokers[id]
		c.log.Info().Int32("node_id", id).Str("broker", brokers[id]).Int("port", c.firstPort+slot).Msg("broker has a port")
		if slot != int(id)%len(c.targets) {
			c.log.Warn().Int32("node_id", id).Msg("a lower node id holds this broker's own port, so its port can change when that broker leaves; another --broker-ports avoids this")
		}
	}
	c.brokers, c.slots = brokers, slots
}

// DialAny connects to a broker that answers, for a client on the bootstrap port.
func (c *Cluster) DialAny(ctx context.Context) (*upstream.Conn, error) {
	return c.dial(ctx, func() (string, error) { return c.responding, c.failure })
}

// DialPort connects to the broker that a port stands for, and never to another.
func (c *Cluster) DialPort(ctx context.Context, port int) (*upstream.Conn, error) {
	return c.dial(ctx, func() (string, error) {
		if target := c.targets[port-c.firstPort]; target != "" {
			return target, nil
		}
		return "", errors.Join(fmt.Errorf("no broker is known for port %d", port), c.failure)
	})
}

// dial connects to the address that choose returns. If that fails, what is known may be out of date: it tries
// once more after a probe. Choose runs under the lock.
func (c *Cluster) dial(ctx context.Context, choose func() (string, error)) (*upstream.Conn, error) {
	for probed := false; ; probed = true {
		c.mu.Lock()
		address, err := choose()
		nextProbe := c.nextProbe
		c.mu.Unlock()
		if err == nil {
			var conn *upstream.Conn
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
