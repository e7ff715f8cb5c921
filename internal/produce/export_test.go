package produce

import "time"

// SpendUpgrades leaves only some upgrades to acks=1 for the next second, as a burst of requests would.
func (p *Pipeline) SpendUpgrades(left int, now time.Time) { p.upgradesLeft, p.upgradesFrom = left, now }
