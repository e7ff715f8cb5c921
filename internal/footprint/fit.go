package footprint

import (
	"math/bits"

	"github.com/batchfit/batchfit/config"
)

// Fit lowers the guards that are at their defaults, all by the same factor, until the Bound is within a limit. If
// none does it, it changes nothing. It returns the lowest Bound that it reached, which is then above the limit. IsSet
// says which flags the user has set; those are kept.
func Fit(c *config.Config, limit int, isSet func(flag string) bool) (lowest int) {
	const steps = 1000
	full, lowest := *c, Bound(c)
	for step := steps; step >= 0; step-- {
		scaled := func(flag string, value, least int) int {
			if isSet(flag) {
				return value
			}
			return max(value*step/steps, least)
		}
		size := func(flag string, value config.Size, least int) config.Size {
			if isSet(flag) {
				return value
			}
			return config.Size(roundDown(scaled(flag, int(value), least)))
		}
		c.Memory = size("memory", full.Memory, 8*miB)
		c.MaxClientRequest = size("max-client-request", full.MaxClientRequest, 2*miB)
		c.MaxDecompressed = size("max-decompressed", full.MaxDecompressed, 4*miB)
		if c.Offloads() && !isSet("offload-max") { // only a compressed request can bring a larger value
			c.OffloadMax = min(full.OffloadMax, c.MaxClientRequest)
		}
		c.MaxConnections = scaled("max-connections", full.MaxConnections, leastConnections)
		c.MaxProducers = scaled("max-producers", full.MaxProducers, leastProducers)
		if lowest = min(lowest, Bound(c)); lowest <= limit {
			return lowest
		}
	}
	*c = full
	return lowest
}

// Below these, a proxy that turns its clients away would be no better than one that may run out of memory.
const leastConnections, leastProducers = 100, 1000

// roundDown keeps the three highest bits, as the sizes of buffers do.
func roundDown(n int) int {
	shift := bits.Len(uint(n)) - 3
	return n >> shift << shift
}
