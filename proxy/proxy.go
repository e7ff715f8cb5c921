// Package proxy is batchfit itself: a TCP proxy for a whole Kafka cluster that measures each record batch, and
// splits, flags or rejects those that the broker would refuse for their size.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/admin"
	"github.com/batchfit/batchfit/internal/budget"
	"github.com/batchfit/batchfit/internal/certs"
	"github.com/batchfit/batchfit/internal/cluster"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/eventlog"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/internal/tail"
	"github.com/batchfit/batchfit/internal/upstream"
	"github.com/batchfit/batchfit/metrics"
)

// finishTimeout bounds how long the requests in hand may take once the proxy stops.
const finishTimeout = 10 * time.Second

// Options holds what the surrounding program provides. The zero value is valid.
type Options struct {
	// Log receives the proxy's log. The zero Logger discards it.
	Log zerolog.Logger
	// Registry receives the metrics, and is served at /metrics. If nil, the proxy makes its own, with the Go
	// runtime's and the process's series.
	Registry *prometheus.Registry
}

// Proxy is a proxy whose ports are open.
type Proxy struct {
	// rules are the latest settings. Only their Mode, Limit, Compress and Rules are used; all else is from config.
	rules                 atomic.Pointer[config.Config]
	dialer                *upstream.Dialer
	tls                   *certs.Source // nil unless the listeners use TLS
	config                config.Config
	log                   zerolog.Logger
	events                *eventlog.Log
	metrics               *metrics.Metrics
	cluster               *cluster.Cluster
	topics                *limits.Table
	diagnosis             *diagnosis.Engine
	tail                  tail.Hub
	repeats               split.Repeats
	closings              closings
	ledger                *split.Ledger
	frames, decompressing *budget.Budget

	// listeners holds the bootstrap port, then the brokers' ports in order.
	listeners     []net.Listener
	adminListener net.Listener
	admin         *http.Server

	stopping atomic.Bool
	// watchedAt is when the watchdog last got round all connections, in Unix nanoseconds.
	watchedAt atomic.Int64

	mu    sync.Mutex // guards conns; never held while taking a connection's lock
	conns map[*conn]struct{}
}

// Listen checks the settings and opens every port. It does not need the cluster to be up. The caller must call
// Serve, which closes the ports when it returns.
func Listen(cfg config.Config, options Options) (*Proxy, error) {
	if err := cfg.Check(); err != nil {
		return nil, err
	}
	registry := options.Registry
	if registry == nil {
		registry = prometheus.NewRegistry()
		registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	}
	p := &Proxy{
		config: cfg, log: options.Log, events: eventlog.New(options.Log), diagnosis: diagnosis.New(),
		topics: limits.NewTable(), ledger: split.NewLedger(cfg.MaxProducers),
		frames: budget.New(int(cfg.Memory / 2)), decompressing: budget.New(int(cfg.Memory / 2)), conns: map[*conn]struct{}{},
	}
	p.rules.Store(&cfg)
	var err error
	if p.dialer, err = upstream.NewDialer(cfg.Security, p.log); err != nil {
		return nil, err
	}
	if cfg.TLSCert != "" {
		if p.tls, err = certs.Open(certs.Files{CA: cfg.TLSClientCA, Cert: cfg.TLSCert, Key: cfg.TLSKey}, p.log); err != nil {
			return nil, fmt.Errorf("TLS on the listeners: %w", err)
		}
	}
	if p.listeners, err = listenOnRange(cfg.Listen, cfg.BrokerPorts); err != nil {
		return nil, err
	}
	if p.adminListener, err = net.Listen("tcp", cfg.Admin); err != nil {
		closeAll(p.listeners)
		return nil, fmt.Errorf("--admin: %w", err)
	}
	if p.metrics, err = metrics.New(registry, cfg.MaxLabels); err != nil {
		closeAll(append(p.listeners, p.adminListener))
		return nil, fmt.Errorf("registering the metrics: %w", err)
	}
	p.cluster = cluster.New(cfg.Seeds(), portOf(p.listeners[1]), cfg.BrokerPorts, p.dialer, p.log)
	p.admin = admin.NewServer(admin.Source{Metrics: registry, Healthy: p.healthy, Ready: p.Ready, Diagnosis: p.diagnosis, Tail: &p.tail, Pprof: cfg.Pprof})
	p.watchedAt.Store(time.Now().UnixNano())
	return p, nil
}

// Addr returns the bootstrap address.
func (p *Proxy) Addr() string { return p.listeners[0].Addr().String() }

// AdminAddr returns the address of the admin server.
func (p *Proxy) AdminAddr() string { return p.adminListener.Addr().String() }

// Ready returns nil if a broker answers and the proxy takes connections, and otherwise the reason.
func (p *Proxy) Ready() error {
	if p.stopping.Load() {
		return errors.New("the proxy is stopping")
	}
	return p.cluster.Ready()
}

// Reload puts the Mode, Limit, Compress and Rules of new settings in force, from the next request on. The other
// settings need a restart. If the new settings are not valid, nothing changes.
func (p *Proxy) Reload(cfg config.Config) error {
	if err := cfg.Check(); err != nil {
		return err
	}
	p.rules.Store(new(cfg))
	p.log.Info().Str("mode", string(cfg.Mode)).Int("rules", len(cfg.Rules)).Msg("rules reloaded")
	if cfg.Mode, cfg.Limit, cfg.Compress, cfg.Rules = p.config.Mode, p.config.Limit, p.config.Compress, p.config.Rules; !reflect.DeepEqual(cfg, p.config) {
		p.log.Warn().Msg("settings other than mode, limit, compress and rules have changed; they take effect at the next start")
	}
	return nil
}

// Drain makes the proxy unready, and waits until its clients have left or ctx ends. The proxy serves on meanwhile,
// new connections too: an application that is flushing may have to open one.
func (p *Proxy) Drain(ctx context.Context) {
	p.stopping.Store(true)
	p.log.Info().Int("connections", len(p.connections())).Msg("serving on until the clients have left")
	// A client that is between two connections has not left.
	const step, emptySteps = 100 * time.Millisecond, 5
	ticker := time.NewTicker(step)
	defer ticker.Stop()
	for empty := 0; empty < emptySteps && ctx.Err() == nil; <-ticker.C {
		if empty++; len(p.connections()) > 0 {
			empty = 0
		}
	}
}

// Serve serves until ctx ends, then finishes the requests in hand and closes every port. It returns an error
// only if the admin server failed. It may be called once.
func (p *Proxy) Serve(ctx context.Context) error {
	background, stopBackground := context.WithCancel(context.WithoutCancel(ctx))
	var helpers, acceptors, conns sync.WaitGroup
	helpers.Go(func() { p.cluster.Run(background) })
	helpers.Go(func() { p.events.Run(background) })
	helpers.Go(func() { p.watch(background) })
	adminFailed := make(chan error, 1)
	helpers.Go(func() { adminFailed <- p.admin.Serve(p.adminListener) })
	for _, listener := range p.listeners {
		acceptors.Go(func() { p.accept(listener, &conns) })
	}
	p.log.Info().Str("listen", p.Addr()).Str("admin", p.AdminAddr()).Str("mode", string(p.config.Mode)).
		Str("broker_ports", fmt.Sprintf("%d-%d", portOf(p.listeners[1]), portOf(p.listeners[p.config.BrokerPorts]))).
		Msg("listening")

	var err error
	select {
	case <-ctx.Done():
	case err = <-adminFailed:
		err = fmt.Errorf("the admin server failed: %w", err)
	}

	p.stopping.Store(true)
	closeAll(p.listeners)
	acceptors.Wait()
	p.finish(&conns)
	_ = p.admin.Close()
	stopBackground()
	helpers.Wait()
	p.log.Info().Msg("stopped")
	return err
}

// finish lets each connection complete what it has read, and cuts off those that take too long.
func (p *Proxy) finish(conns *sync.WaitGroup) {
	for _, c := range p.connections() {
		c.stopReading()
	}
	cutOff := time.AfterFunc(finishTimeout, func() {
		for _, c := range p.connections() {
			c.close()
		}
	})
	defer cutOff.Stop()
	conns.Wait()
}

func (p *Proxy) connections() []*conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.conns))
}

func (p *Proxy) observe(b *observe.Batch) {
	p.metrics.Batch(b)
	p.events.Batch(b)
	p.diagnosis.Batch(b)
	p.tail.Batch(b)
}

func (p *Proxy) fault(fault observe.Fault, peer, clientID string, err error) {
	p.metrics.Fault(fault)
	p.events.Fault(fault, peer, clientID, err)
}
