// Package proxy is batchfit itself: a TCP proxy for a whole Kafka cluster that measures each record batch, and
// splits, flags or rejects those that are too large for their topic.
package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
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
	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/certs"
	"github.com/batchfit/batchfit/internal/client"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/footprint"
	"github.com/batchfit/batchfit/internal/ingress"
	"github.com/batchfit/batchfit/internal/journal"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/monitor"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/internal/route"
	"github.com/batchfit/batchfit/internal/socket"
	"github.com/batchfit/batchfit/internal/usage"
	"github.com/batchfit/batchfit/metrics"
)

// finishTimeout bounds how long the requests already read may take once the proxy stops.
const finishTimeout = 10 * time.Second

// Options holds what the surrounding program provides. The zero value is valid.
type Options struct {
	// Log receives the proxy's log. The zero Logger discards it.
	Log zerolog.Logger
	// Registry receives the metrics, and is served at /metrics. If nil, the proxy makes its own, with the Go
	// runtime's and the process's series.
	Registry *prometheus.Registry
	// DefaultState is the journal's folder if the settings have no State. If that is empty too, or the folder cannot be
	// used, the proxy runs without a journal.
	DefaultState string
	// NoDefaultState says why DefaultState is empty. The report then warns of that from the start, and otherwise only once
	// an idempotent producer's batch is split.
	NoDefaultState error
}

// Proxy is a proxy whose ports are open.
type Proxy struct {
	// config holds the settings at the start. Those that Reload changes are read from shared.Produce.
	config  config.Config
	log     zerolog.Logger
	shared  client.Shared
	cluster *route.Cluster
	journal *journal.Journal // nil without one
	network socket.Network
	dialer  *broker.Dialer

	gate ingress.Gate
	// With --transparent there is only redirected. Slots is nil unless each broker has a port.
	redirected    *route.Redirected
	routeFor      func(port int, dialled net.Addr) route.Route
	slots         *route.Slots
	hasRedirected atomic.Bool
	latestLoop    atomic.Pointer[loop]

	listeners     []net.Listener
	adminListener net.Listener
	admin         *http.Server

	startedAt time.Time
	status    status
	stopping  atomic.Bool
	// accepting ends once the ports are closed. Serve sets it.
	accepting context.Context
	// watchedAt is when the watchdog last finished a round, in Unix nanoseconds.
	watchedAt atomic.Int64

	// clients counts the accepted connections, and conns holds those of them that are served as Kafka's.
	clients atomic.Int64
	mu      sync.Mutex // guards conns and the raising of clients; never held while taking a connection's lock
	conns   map[*client.Conn]struct{}
}

// Listen checks the settings and opens every port. It does not need the cluster to be up. The caller must call
// Serve, which closes the ports when it returns.
func Listen(cfg config.Config, options Options) (*Proxy, error) {
	return listen(new(socket.Tracked), cfg, options)
}

func listen(network socket.Network, cfg config.Config, options Options) (*Proxy, error) {
	if err := cfg.Check(); err != nil {
		return nil, err
	}
	registry := options.Registry
	if registry == nil {
		registry = prometheus.NewRegistry()
		registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	}
	p := &Proxy{config: cfg, log: options.Log, network: network, gate: ingress.NewGate(&cfg.Network), startedAt: time.Now(), conns: map[*client.Conn]struct{}{}}
	buffer.Keep(footprint.KeptBuffers(&cfg))
	statistics := footprint.Statistics(&cfg)
	p.shared = client.Shared{
		Config: &p.config, Produce: &produce.Shared{Topics: limits.NewTableWithin(statistics / 7), Ledger: ledger.New(cfg.MaxProducers)},
		Memory: client.NewPools(&cfg),
	}
	p.shared.Produce.Config.Store(&p.config)
	var err error
	if p.dialer, err = broker.NewDialer(network, &cfg, p.log); err != nil {
		return nil, err
	}
	if p.shared.TLS, err = certs.OpenListener(&cfg, p.log); err != nil {
		return nil, err
	}
	if p.listeners, err = listenForClients(network, &cfg); err != nil {
		return nil, err
	}
	if p.adminListener, err = network.Listen("tcp", cfg.Admin); err != nil {
		closeAll(p.listeners)
		return nil, fmt.Errorf("--admin: %w", err)
	}
	series, err := metrics.New(registry, cfg.MaxLabels)
	if err != nil {
		closeAll(append(p.listeners, p.adminListener))
		return nil, fmt.Errorf("registering the metrics: %w", err)
	}
	series.MemoryBound(footprint.Bound(&cfg))
	m := monitor.New(p.log, series, diagnosis.NewWithin(statistics-statistics/7), usage.New(&cfg, p.startedAt))
	p.shared.Monitor, p.cluster = m, route.NewCluster(cfg.Seeds(), p.dialer, p.log)
	m.Diagnosis.Settings(&p.config, p.startedAt)
	p.cluster.OnAnotherCluster = m.Diagnosis.AnotherCluster
	series.ReadAtScrape(metrics.Sources{ClusterUp: func() bool { return p.clusterTrouble() == nil }, RejectedByKafka4: m.RejectedByKafka4})
	m.Bootstraps.Replicated = cfg.StateTopic() != ""
	p.openRoutes()
	if err = p.openStore(); err == nil {
		err = p.openJournal(options, registry) // after the ports, whose error says more of a second start
	}
	if err != nil {
		p.closeStore()
		closeAll(append(p.listeners, p.adminListener))
		return nil, err
	}
	bound, _ := netip.ParseAddrPort(p.AdminAddr())
	p.admin = admin.NewServer(admin.Source{
		Metrics: registry, Healthy: p.healthy, Ready: p.Ready, Report: p.report, Tail: &m.Tail, Pprof: cfg.Pprof,
		Hosts: admin.Hosts{Checked: bound.Addr().IsLoopback(), Listed: cfg.AdminHosts},
	})
	p.updateStatus()
	p.watchedAt.Store(time.Now().UnixNano())
	return p, nil
}

// Addr returns the bootstrap address.
func (p *Proxy) Addr() string { return p.listeners[0].Addr().String() }

// AdminAddr returns the address of the admin server.
func (p *Proxy) AdminAddr() string { return p.adminListener.Addr().String() }

// Ready returns nil if a broker responds and the proxy accepts connections, and otherwise the reason.
func (p *Proxy) Ready() error {
	if p.stopping.Load() {
		return errors.New("the proxy is stopping")
	}
	if err := cmp.Or(p.slots.Shortage(), p.clusterTrouble()); err != nil || p.journal == nil {
		return err
	}
	return p.journal.Ready()
}

// clusterTrouble returns why no broker can serve a client, or nil.
func (p *Proxy) clusterTrouble() error {
	return p.orLoop(cmp.Or(p.cluster.Failure(), p.cluster.Unreachable()))
}

// Reload puts the Mode, Limit, Compress and Rules of new settings in force, from the next request on. The other
// settings need a restart. If the new settings are not valid, nothing changes.
func (p *Proxy) Reload(cfg config.Config) error {
	if err := cfg.Check(); err != nil {
		return err
	}
	rules := p.config
	rules.Mode, rules.Limit, rules.Compress, rules.Rules = cfg.Mode, cfg.Limit, cfg.Compress, cfg.Rules
	p.shared.Produce.Config.Store(&rules)
	p.shared.Monitor.Diagnosis.Settings(&rules, time.Now())
	p.log.Info().Str("mode", string(cfg.Mode)).Int("rules", len(cfg.Rules)).Msg("rules reloaded")
	if !reflect.DeepEqual(cfg, rules) {
		p.log.Warn().Msg("settings other than mode, limit, compress and rules have changed; they take effect at the next start")
	}
	return nil
}

// Drain makes the proxy unready, and waits until its clients have left or ctx ends. It keeps serving meanwhile,
// new connections too: an application that is flushing may have to open one.
func (p *Proxy) Drain(ctx context.Context) {
	p.stopping.Store(true)
	p.log.Info().Int64("connections", p.clients.Load()).Msg("draining: serving until the clients have left")
	// A client that is between two connections has not left.
	const step, emptySteps = 100 * time.Millisecond, 5
	ticker := time.NewTicker(step)
	defer ticker.Stop()
	for empty := 0; empty < emptySteps && ctx.Err() == nil; <-ticker.C {
		if empty++; p.clients.Load() > 0 {
			empty = 0
		}
	}
}

// Serve serves until ctx ends, then finishes the requests that it has read and closes every port. It returns an error
// only if the admin server failed. It may be called once.
func (p *Proxy) Serve(ctx context.Context) error {
	background, stopBackground := context.WithCancel(context.WithoutCancel(ctx))
	var helpers, acceptors, conns sync.WaitGroup
	helpers.Go(func() { p.cluster.Run(background) })
	helpers.Go(func() { p.shared.Monitor.Events.Run(background) })
	helpers.Go(func() { p.watch(background) })
	if len(p.config.BrokerMap) > 0 {
		helpers.Go(func() {
			p.cluster.WatchMap(background, func(failure error) { p.shared.Monitor.Diagnosis.BrokerMap(failure, time.Now()) })
		})
	}
	if p.redirected != nil {
		helpers.Go(func() { p.awaitRedirected(background) })
	}
	if p.journal != nil {
		helpers.Go(func() { p.journal.Run(background) }) // and the usage record, which it keeps
	} else {
		helpers.Go(func() { p.shared.Monitor.Usage.Run(background, p.log) })
	}
	adminFailed := make(chan error, 1)
	helpers.Go(func() { adminFailed <- p.admin.Serve(p.adminListener) })
	var stopAccepting context.CancelFunc
	p.accepting, stopAccepting = context.WithCancel(background)
	for _, listener := range p.listeners {
		acceptors.Go(func() { p.accept(listener, &conns) })
	}
	p.logListening()

	var err error
	select {
	case <-ctx.Done():
	case err = <-adminFailed:
		err = fmt.Errorf("the admin server failed: %w", err)
	}

	p.stopping.Store(true)
	closeAll(p.listeners)
	acceptors.Wait()
	stopAccepting()
	p.finish(&conns)
	p.closeStore()
	_ = p.admin.Close()
	stopBackground()
	helpers.Wait()
	buffer.DropIdle()
	p.log.Info().Msg("stopped")
	return err
}

func (p *Proxy) logListening() {
	line := p.log.Info().Str("listen", p.Addr()).Str("admin", p.AdminAddr()).Str("mode", string(p.config.Mode))
	switch n := p.config.PortRange(); {
	case n > 0:
		line.Str("broker_ports", fmt.Sprintf("%d-%d", portOf(p.listeners[1]), portOf(p.listeners[n])))
	case p.config.Transparent:
		line.Bool("transparent", true).Int("uid", os.Geteuid())
	default:
		line.Str("sni_host", p.config.SNIHost)
	}
	line.Msg("listening")
}

// finish waits for the connections, which have been told to stop, and cuts off those that take too long.
func (p *Proxy) finish(conns *sync.WaitGroup) {
	cutOff := time.AfterFunc(finishTimeout, func() {
		for _, c := range p.connections() {
			c.Close()
		}
	})
	defer cutOff.Stop()
	conns.Wait()
}

func (p *Proxy) connections() []*client.Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.conns))
}
