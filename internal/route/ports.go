package route

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
)

// ErrWrongBroker ends a connection that was led to some broker because its port's own was not known yet. That is no
// fault: the client's next connection finds the right one.
var ErrWrongBroker = errors.New("the connection reached another broker than its port's")

// Ports gives each broker of a cluster one of the ports above the bootstrap port.
type Ports struct {
	cluster   *Cluster // its lock guards slots and targets
	bootstrap int
	slots     map[int32]int
	// targets holds each slot's address. A slot that its broker has left keeps the address until another needs
	// the slot, for clients that still come with old metadata.
	targets []string
}

// NewPorts returns the routes for a bootstrap port and the n ports above it.
func NewPorts(cluster *Cluster, bootstrap, n int) *Ports {
	p := &Ports{cluster: cluster, bootstrap: bootstrap, targets: make([]string, n)}
	cluster.onBrokers = p.assign
	return p
}

// Ready returns nil if the cluster is ready and every broker has a port.
func (p *Ports) Ready() error { return cmp.Or(p.Shortage(), p.cluster.Failure()) }

// Shortage returns an error if some broker has no port.
func (p *Ports) Shortage() error {
	p.cluster.mu.Lock()
	defer p.cluster.mu.Unlock()
	if brokers := len(p.cluster.brokers); brokers > len(p.slots) {
		return fmt.Errorf("the cluster has %d brokers, but --broker-ports is %d", brokers, len(p.targets))
	}
	return nil
}

func (p *Ports) assign(before, brokers map[int32]string) {
	slots, log := assignSlots(brokers, len(p.targets)), p.cluster.log
	for _, id := range slices.Sorted(maps.Keys(brokers)) {
		slot, ok := slots[id]
		if old, had := p.slots[id]; brokers[id] == before[id] && had == ok && old == slot {
			continue
		}
		if !ok {
			log.Error().Int32("node_id", id).Int("brokers", len(brokers)).Msg("no port is left for this broker, so clients cannot reach it; raise --broker-ports")
			continue
		}
		p.targets[slot] = brokers[id]
		log.Info().Int32("node_id", id).Str("broker", brokers[id]).Int("port", p.bootstrap+1+slot).Msg("broker has a port")
		if slot != int(id)%len(p.targets) {
			log.Warn().Int32("node_id", id).Msg("a lower node id holds this broker's own port, so its port can change when that broker leaves; another --broker-ports avoids this")
		}
	}
	p.slots = slots
}

// assignSlots gives each node id one of n slots. The result depends on nothing but the ids, so every replica and
// every restart agrees without stored state.
//
// A node gets its id modulo n. Where two would share a slot the lower id keeps it, so that adding a broker with
// a higher id, the usual way to grow, moves nobody. The other goes to the far side of the range, clear of the
// slots of neighbouring ids. Nodes beyond the n-th get no slot.
func assignSlots(brokers map[int32]string, n int) map[int32]int {
	slots := make(map[int32]int, len(brokers))
	taken := make([]bool, n)
	for _, id := range slices.Sorted(maps.Keys(brokers))[:min(len(brokers), n)] {
		slot := int(id) % n
		if taken[slot] {
			slot = (slot + n/2) % n
		}
		for taken[slot] {
			slot = (slot + 1) % n
		}
		slots[id], taken[slot] = slot, true
	}
	return slots
}

// Route returns the route of a connection to one of the ports. Its client is told to find the brokers at host.
func (p *Ports) Route(port int, host string) Route {
	return &portRoute{Ports: p, slot: port - p.bootstrap - 1, host: host}
}

type portRoute struct {
	*Ports
	slot int // -1 for the bootstrap port
	host string
	// guessed is true until Confirm if the port's broker was not known, and Dial took any.
	guessed bool
}

// Dial leads the bootstrap port to any broker, and another port to its own. Where the brokers can be learned only once
// a client has authenticated, a port whose broker is not known leads to any, too.
func (r *portRoute) Dial(ctx context.Context) (*broker.Conn, error) {
	if r.slot < 0 {
		return r.cluster.DialAny(ctx)
	}
	conn, err := r.cluster.dial(ctx, func() (string, error) {
		if target := r.targets[r.slot]; target != "" {
			return target, nil
		}
		return "", errors.Join(fmt.Errorf("no broker is known for port %d", r.bootstrap+1+r.slot), r.cluster.failure)
	})
	if r.guessed = err != nil && r.cluster.RequiresSASL(); r.guessed {
		return r.cluster.DialAny(ctx)
	}
	return conn, err
}

func (r *portRoute) Confirm(address string, metadata *kmsg.MetadataResponse) error {
	if err := r.cluster.admit(address, metadata.ClusterID); err != nil || !r.guessed {
		return err
	}
	r.cluster.learn(metadata)
	r.cluster.mu.Lock()
	defer r.cluster.mu.Unlock()
	if r.targets[r.slot] != address {
		return ErrWrongBroker
	}
	r.guessed = false
	return nil
}

// Rewrite gives a broker without a port the port 0, since it must never be reached past the proxy.
func (r *portRoute) Rewrite(resp kmsg.Response) bool {
	addresses := r.cluster.learn(resp)
	if len(addresses) == 0 {
		return false
	}
	r.cluster.mu.Lock()
	defer r.cluster.mu.Unlock()
	for _, a := range addresses {
		*a.Host, *a.Port = r.host, 0
		if slot, ok := r.slots[a.NodeID]; ok {
			*a.Port = int32(r.bootstrap + 1 + slot)
		}
	}
	return true
}
