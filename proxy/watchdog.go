package proxy

import (
	"context"
	"fmt"
	"time"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/client"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/socket"
)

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
		p.shared.Monitor.Evictions(p.shared.Produce.Ledger.Evictions(), p.journal != nil)
		if p.journal != nil {
			p.shared.Monitor.Diagnosis.Journal(p.journal.Watch(), time.Now())
		}
		p.updateStatus()
		p.shared.Monitor.ReviewClosings()
		p.shared.Monitor.ReviewBootstraps(p.config.SNIHost != "")
		buffer.Expire(time.Now())
		conns := p.connections()
		pressed := p.reportMemory(conns)
		for _, c := range conns {
			c.Watch(p.config.StallTimeout, pressed)
		}
		p.watchedAt.Store(time.Now().UnixNano())
	}
}

// reportMemory reports the state of the pools, and whether any connection waits for memory.
func (p *Proxy) reportMemory(conns []*client.Conn) (pressed bool) {
	pools := p.shared.Memory
	frames, working, fetched := pools.Frames.Usage(), pools.Working.Usage(), pools.Fetched.Usage()
	m := observe.Memory{
		Time: time.Now(), Budget: int(p.config.Memory), Held: frames.Held + working.Held + pools.Responses.Usage().Held + fetched.Held,
		Frames: observe.Waits{Connections: frames.Waiting, Total: frames.Waited}, Working: observe.Waits{Connections: working.Waiting, Total: working.Waited},
		Fetched: observe.Waits{Connections: fetched.Waiting, Total: fetched.Waited},
	}
	for i := 0; m.Waiting() > 0 && i < len(conns); i++ {
		if who, bytes := conns[i].Holding(); bytes > m.HeaviestBytes {
			m.Heaviest, m.HeaviestBytes = who, bytes
		}
		if conns[i].HasSlowBroker() {
			m.Slow++
		}
	}
	p.shared.Monitor.Metrics.Usage(m.Held, p.shared.Produce.Ledger.Len())
	p.shared.Monitor.Memory(&m)
	return m.Waiting() > 0
}

// healthy fails if the watchdog is stuck. It takes the locks that connections share, so a deadlock on one shows here.
func (p *Proxy) healthy() error {
	if idle := time.Since(time.Unix(0, p.watchedAt.Load())); idle > time.Minute {
		return fmt.Errorf("the connections could not be checked for %s", idle.Round(time.Second))
	}
	return nil
}
