package proxy

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

const (
	watchInterval = time.Second
	// pressedTimeout replaces the stall timeout for clients while others wait for memory.
	pressedTimeout = 5 * time.Second
	// lingerTimeout is how long the broker may make no progress once the client's requests have ended.
	lingerTimeout = 30 * time.Second
)

// wait times one kind of waiting. It counts the watchdog's rounds, so starting it reads no clock and sets no
// timer: that would be paid for on every request.
type wait struct {
	rounds atomic.Int32 // 0 while nothing waits
}

func (w *wait) begin() { w.rounds.Store(1) }

// end reports whether anything waited.
func (w *wait) end() bool { return w.rounds.Swap(0) != 0 }

// tick counts a round and returns the least that the wait has lasted.
func (w *wait) tick() time.Duration {
	rounds := w.rounds.Load()
	if rounds == 0 || !w.rounds.CompareAndSwap(rounds, rounds+1) {
		return 0
	}
	return time.Duration(rounds-1) * watchInterval
}

// stalls are the waits of one connection.
type stalls struct {
	// clientRead runs from the latest bytes of a request that is not complete.
	clientRead               wait
	clientWrite, brokerWrite wait
	// stream runs while an answer is passed on as it arrives.
	stream wait
	// answer runs from when the oldest awaited request became the oldest.
	response wait
	// ending runs from when the client's requests ended, or from the last progress since.
	ending wait
}

// watch ends the connections whose peers have stalled, until ctx ends.
func (p *Proxy) watch(ctx context.Context) {
	ticker := time.NewTicker(watchInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
		p.ledger.Expire(time.Now())
		used, waiting := p.memoryUsage()
		p.metrics.Usage(used, p.ledger.Len())
		clientTimeout := p.config.StallTimeout
		if waiting > 0 {
			clientTimeout = min(clientTimeout, pressedTimeout)
		}
		for _, c := range p.connections() {
			if fault, err := c.stalled(clientTimeout, p.config.StallTimeout); err != nil {
				_ = c.fail(fault, err)
			}
		}
		p.watchedAt.Store(time.Now().UnixNano())
	}
}

// healthy fails if the watchdog is stuck. It takes the lock of every connection, so a deadlock shows here.
func (p *Proxy) healthy() error {
	if idle := time.Since(time.Unix(0, p.watchedAt.Load())); idle > time.Minute {
		return fmt.Errorf("the connections could not be checked for %s", idle.Round(time.Second))
	}
	return nil
}

func (c *conn) stalled(clientTimeout, brokerTimeout time.Duration) (observe.Fault, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &c.stalls
	clientRead, clientWrite, stream := s.clientRead.tick(), s.clientWrite.tick(), s.stream.tick()
	brokerWrite, response, ending := s.brokerWrite.tick(), s.response.tick(), s.ending.tick()
	oldest, linger := c.awaited.head, min(lingerTimeout, brokerTimeout)
	switch {
	case clientRead >= clientTimeout:
		return observe.ClientStalled, fmt.Errorf("the client has sent nothing for %s in the middle of a request", clientRead)
	case clientWrite >= clientTimeout:
		return observe.ClientStalled, fmt.Errorf("the client has not read an answer for %s", clientWrite)
	case stream >= brokerTimeout:
		return observe.ClientStalled, fmt.Errorf("the client has not read a large answer, or the broker has not finished it, for %s", stream)
	case clientWrite > 0 || stream > 0: // the broker may be waiting for the client too
	case time.Now().Before(c.mutedUntil):
		s.response.begin()
		if ending > 0 {
			s.ending.begin()
		}
	case oldest != nil && oldest.patience > 0 && response >= oldest.patience+brokerTimeout:
		return observe.BrokerStalled, fmt.Errorf("the broker has not answered %s for %s", oldest.key.Name(), response)
	case oldest == nil && brokerWrite >= brokerTimeout:
		return observe.BrokerStalled, fmt.Errorf("the broker has not read a request for %s", brokerWrite)
	case ending >= linger && (oldest == nil || response >= linger):
		return observe.BrokerStalled, fmt.Errorf("the broker has not finished the last requests %s after the client did", ending)
	}
	return "", nil
}
