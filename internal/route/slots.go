package route

import (
	"fmt"
	"maps"
	"slices"

	"github.com/batchfit/batchfit/protocol"
)

// maxRetired bounds the server names that are kept for brokers that have left.
const maxRetired = 256

// Slots gives each broker a slot, which is one of the ports above the bootstrap port, or with SNI its node id.
type Slots struct {
	cluster *Cluster // its lock guards the rest
	// ports is how many slots there are, and 0 with SNI.
	ports int
	// describe says in the log where a slot is.
	describe func(nodeID int32, address string, slot int)
	slots    map[int32]int
	// targets holds each slot's address. A slot that its broker has left keeps the address until another needs
	// the slot, for clients that still come with old metadata.
	targets  map[int]string
	variants variants
}

func newSlots(cluster *Cluster, ports int, describe func(nodeID int32, address string, slot int)) *Slots {
	s := &Slots{cluster: cluster, ports: ports, describe: describe, targets: map[int]string{}, variants: variants{}}
	cluster.onBrokers = s.assign
	return s
}

// Shortage returns an error if some broker has no port. A nil Slots has no shortage.
func (s *Slots) Shortage() error {
	if s == nil {
		return nil
	}
	s.cluster.mu.Lock()
	defer s.cluster.mu.Unlock()
	if brokers := len(s.cluster.brokers); brokers > len(s.slots) {
		return fmt.Errorf("the cluster has %d brokers, but --broker-ports is %d", brokers, s.ports)
	}
	return nil
}

func (s *Slots) assign(before, brokers map[int32]string) {
	slots, log := assignSlots(brokers, s.ports), s.cluster.log
	if s.ports == 0 && len(s.targets) > len(brokers)+maxRetired {
		clear(s.targets)
	}
	for _, id := range slices.Sorted(maps.Keys(brokers)) {
		slot, ok := slots[id]
		if ok && s.targets[slot] != brokers[id] {
			s.variants.retarget(slot, brokers[id], before[id] != "")
			s.targets[slot] = brokers[id]
		}
		if old, had := s.slots[id]; brokers[id] == before[id] && had == ok && old == slot {
			continue
		}
		if !ok {
			log.Error().Int32("node_id", id).Int("brokers", len(brokers)).Msg("no port is left for this broker, so clients cannot reach it; raise --broker-ports")
			continue
		}
		if s.describe(id, brokers[id], slot); s.ports > 0 && slot != int(id)%s.ports {
			log.Warn().Int32("node_id", id).Msg("a lower node id holds this broker's own port, so its port can change when that broker leaves; another --broker-ports avoids this")
		}
	}
	s.slots = slots
}

// slotsFor returns the slots of the brokers in a client's response. One that the proxy's own Metadata does not list takes
// a free slot, and so moves no other.
func (s *Slots) slotsFor(addresses []protocol.Address) map[int32]int {
	var unlisted []int32
	for _, a := range addresses {
		if _, listed := s.slots[a.NodeID]; !listed {
			unlisted = append(unlisted, a.NodeID)
		}
	}
	if unlisted == nil {
		return s.slots
	}
	slices.Sort(unlisted)
	return addSlots(s.slots, slices.Compact(unlisted), s.ports)
}

// assignSlots gives each node id one of n slots, or with n of 0 the id itself. The result depends on nothing but the ids, so
// every replica and every restart agrees without stored state.
//
// A node gets its id modulo n. Where two would share a slot the lower id keeps it, so that adding a broker with
// a higher id, the usual way to grow, moves nobody. The other goes to the far side of the range, clear of the
// slots of neighbouring ids. Nodes beyond the n-th get no slot.
func assignSlots(brokers map[int32]string, n int) map[int32]int {
	return addSlots(nil, slices.Sorted(maps.Keys(brokers)), n)
}

func addSlots(given map[int32]int, ids []int32, n int) map[int32]int {
	slots, taken := map[int32]int{}, map[int]bool{}
	for id, slot := range given {
		slots[id], taken[slot] = slot, true
	}
	for _, id := range ids {
		slot := int(id)
		if n > 0 {
			if len(slots) == n {
				break
			}
			if slot %= n; taken[slot] {
				slot = (slot + n/2) % n
			}
			for taken[slot] {
				slot = (slot + 1) % n
			}
		}
		slots[id], taken[slot] = slot, true
	}
	return slots
}
