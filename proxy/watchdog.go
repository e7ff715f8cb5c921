package proxy

import (
	"context"
	"fmt"
	"time"

	"github.com/batchfit/batchfit/internal/socket"
)

// pressedTimeout replaces the stall timeout for clients while others wait for memory.
const pressedTimeout = 5 * time.Second

// watch expires the ledger, updates the gauges and ends the connections whose peers have stalled, until ctx ends.
func (p *Proxy) watch(ctx context.Context) {
	ticker := time.NewTicker(socket.TickInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
		p.shared.Produce.Ledger.Expire(time.Now())
		frames, waitingForFrames := p.shared.Frames.Usage()
		decompressed, waitingToDecompress := p.shared.Decompression.Usage()
		p.shared.Monitor.Metrics.Usage(frames+decompressed, p.shared.Produce.Ledger.Len())
		clientTimeout := p.config.StallTimeout
		if waitingForFrames+waitingToDecompress > 0 {
			clientTimeout = min(clientTimeout, pressedTimeout)
		}
		for _, c := range p.connections() {
			c.Watch(clientTimeout, p.config.StallTimeout)
		}
		p.watchedAt.Store(time.Now().UnixNano())
	}
}

// healthy fails if the watchdog is stuck. It takes the locks that connections share, so a deadlock on one shows here.
func (p *Proxy) healthy() error {
	if idle := time.Since(time.Unix(0, p.watchedAt.Load())); idle > time.Minute {
		return fmt.Errorf("the connections could not be checked for %s", idle.Round(time.Second))
	}
	return nil
}
