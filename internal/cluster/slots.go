// Package cluster knows the brokers: their addresses, which of them answers, and the port that each one gets.
package cluster

import (
	"maps"
	"slices"
)

// assignSlots gives each node id one of n slots. The result depends on nothing but the ids, so every replica and
// every restart agrees without stored state.
//
// A node's home is its id modulo n. Where two share a home the lower id keeps it, so that adding a broker with
// a higher id, the usual way to grow, moves nobody. The other goes to the far side of the range, clear of the
// homes of neighbouring ids. Nodes beyond the n-th get no slot.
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
