package proxy

import (
	"cmp"
	"errors"
	"net"
	"strconv"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/broker"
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
	now, engine := time.Now(), p.shared.Monitor.Diagnosis
	silent, unreachable, shortage := p.orLoop(p.cluster.Failure()), p.orLoop(p.cluster.Unreachable()), p.slots.Shortage()
	var rejected error
	if errors.Is(silent, route.ErrNotProbed) {
		silent = nil
	} else if errors.Is(silent, broker.ErrAuthentication) {
		silent, rejected = nil, silent
	}
	if !errors.Is(cmp.Or(silent, unreachable), errLoop) { // which has a finding of its own
		engine.Cluster(silent, now)
		engine.Advertised(unreachable, now)
	}
	engine.Authentication(rejected, now)
	engine.Ports(shortage, now)
	switch {
	case p.stopping.Load():
		name = diagnosis.Stopping
	case shortage != nil:
		name = diagnosis.TooFewPorts
	case silent != nil:
		name = diagnosis.NoBroker
	case rejected != nil:
		name = diagnosis.AuthenticationFailed
	case unreachable != nil:
		name = diagnosis.OnlySeedReachable
	case p.Ready() != nil:
		name = diagnosis.Starting
	default:
		name = diagnosis.Ready
	}
	if name != p.status.name {
		p.status.name, p.status.since = name, now
		p.shared.Monitor.Usage.Pause(name == diagnosis.NoBroker || name == diagnosis.AuthenticationFailed || name == diagnosis.OnlySeedReachable, now)
	}
	return name, p.status.since
}

func (p *Proxy) published() string {
	cfg := &p.config
	if cfg.AdvertiseHost == "" && cfg.AdvertisePort == 0 && cfg.SNIHost == "" {
		return ""
	}
	return net.JoinHostPort(cfg.AdvertiseHost, strconv.Itoa(cmp.Or(cfg.AdvertisePort, portOf(p.listeners[0]))))
}

// report covers all that the proxy has seen if since is zero.
func (p *Proxy) report(since time.Time) diagnosis.Report {
	settings := p.shared.Produce.Config.Load()
	own := diagnosis.Proxy{Admin: p.AdminAddr(), Bootstrap: p.Addr(), Mode: string(settings.Mode), Rules: len(settings.Rules), StartedAt: p.startedAt}
	own.Offload, own.Published, own.Transparent = p.shared.Produce.StoreURI, p.published(), settings.Transparent
	own.Status, own.StatusSince = p.updateStatus()
	r := p.shared.Monitor.Diagnosis.ReportSince(since, time.Now())
	removal := p.shared.Monitor.Usage.Summary(r.Now, since)
	r.Proxies, r.Removal = append(r.Proxies, own), &removal
	return r
}
