package produce

import "time"

// SpendAcks leaves only some acks=0 requests to be sent with acks=1 for the next second, as a burst of requests would.
func (p *Pipeline) SpendAcks(left int, now time.Time) { p.acksLeft, p.acksFrom = left, now }
