package proxy

import (
	"errors"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/route"
)

// status is what the report says of the proxy as a whole, and since when.
type status struct {
	mu    sync.Mutex // guards the rest
	name  string
	since time.Time
}

// updateStatus tells the diagnosis of the cluster's state, and returns the proxy's.
func (p *Proxy) updateStatus() (name string, since time.Time) {
	p.status.mu.Lock()
	defer p.status.mu.Unlock()
	now, failure := time.Now(), p.cluster.Failure()
	if errors.Is(failure, route.ErrNotProbed) {
		failure = nil
	}
	p.shared.Monitor.Diagnosis.Cluster(failure, now)
	p.shared.Monitor.Diagnosis.Ports(p.ports.Shortage(), now)
	switch {
	case p.stopping.Load():
		name = diagnosis.Stopping
	case p.ports.Shortage() != nil:
		name = diagnosis.TooFewPorts
	case failure != nil:
		name = diagnosis.NoBroker
	case p.Ready() != nil:
		name = diagnosis.Starting
	default:
		name = diagnosis.Ready
	}
	if name != p.status.name {
		p.status.name, p.status.since = name, now
		p.shared.Monitor.Usage.Pause(name == diagnosis.NoBroker, now)
	}
	return name, p.status.since
}

// report covers all that the proxy has seen if since is zero.
func (p *Proxy) report(since time.Time) diagnosis.Report {
	settings := p.shared.Produce.Config.Load()
	own := diagnosis.Proxy{Admin: p.AdminAddr(), Bootstrap: p.Addr(), Mode: string(settings.Mode), Rules: len(settings.Rules), StartedAt: p.startedAt}
	own.Offload = p.shared.Produce.StoreURI
	own.Status, own.StatusSince = p.updateStatus()
	r := p.shared.Monitor.Diagnosis.ReportSince(since, time.Now())
	removal := p.shared.Monitor.Usage.Summary(r.Now, since)
	r.Proxies, r.Removal = append(r.Proxies, own), &removal
	return r
}
