package route

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/batchfit/batchfit/internal/broker"
)

const (
	probeInterval = 5 * time.Second
	retryInterval = time.Second
	// unreadInterval is for brokers whose TLS passes unread: each probe is a failed handshake in their log.
	unreadInterval = 10 * time.Minute
	// listLifetime is how long the proxy is unready for brokers that it cannot reach, unless their addresses are confirmed. With
	// SASL only a client can show that they have moved, and a balancer sends none to a proxy that is not ready.
	listLifetime = time.Minute
	// probeSpacing keeps clients that redial a dead port from driving a flood of probes.
	probeSpacing = 100 * time.Millisecond
	// headStart is how long an address has to itself before the next is tried beside it. The kept connection has longer, or a
	// distant cluster would get a new one at every probe.
	headStart, keptHeadStart = 200 * time.Millisecond, time.Second
)

// ErrNotProbed is the cluster's failure until the first probe has ended.
var ErrNotProbed = errors.New("no broker has responded yet")

// Run probes the cluster until ctx ends: at intervals, and when a connection finds its broker gone.
func (c *Cluster) Run(ctx context.Context) {
	defer c.Close()
	var verifying sync.WaitGroup
	defer verifying.Wait()
	for verified := len(c.seeds) == 1; ctx.Err() == nil; {
		interval := probeInterval
		switch err := c.Probe(ctx); {
		case err != nil && !errors.Is(err, broker.ErrAuthentication):
			interval = retryInterval
		case c.RequiresTLS():
			interval = unreadInterval
		case err == nil && !verified: // a seed of another cluster is reported before it is needed
			verified = true
			verifying.Go(func() { c.Verify(ctx, c.seeds) })
		}
		select {
		case <-time.After(probeSpacing):
		case <-ctx.Done():
		}
		select {
		case <-time.After(interval):
		case <-c.wake:
		case <-ctx.Done():
		}
	}
}

// Close closes the connection that Probe keeps.
func (c *Cluster) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.kept != nil {
		_ = c.kept.Close()
		c.kept = nil
	}
}

// Probe asks the cluster once, and fails if none of its brokers responds. It keeps its connection for the next time: MSK takes
// only 100 new connections with IAM a second.
func (c *Cluster) Probe(ctx context.Context) error {
	c.mu.Lock()
	done, kept, redial := c.nextProbe, c.kept, c.redial
	c.nextProbe, c.kept, c.redial = make(chan struct{}), nil, false
	var candidates []string
	for _, address := range slices.Concat([]string{c.responding}, c.seeds, slices.Sorted(maps.Values(c.brokers))) {
		if address != "" && !slices.Contains(candidates, address) {
			candidates = append(candidates, address)
		}
	}
	c.mu.Unlock()
	defer close(done)

	if kept != nil && (redial || kept.Address != candidates[0]) {
		_ = kept.Close()
		kept = nil
	}
	first := c.firstToRespond(ctx, candidates, kept)
	if first.metadata != nil {
		c.learn(first.metadata)
	}
	if first.err == nil {
		c.noteListener(&first)
		c.reachAdvertised(ctx, first.address)
	}
	if ctx.Err() != nil {
		first.close()
		return ctx.Err()
	}
	c.noteProbe(&first)
	return first.err
}

func (c *Cluster) noteListener(r *probeResult) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r.requiresSASL && !c.requiresSASL {
		c.log.Info().Msg("the cluster requires SASL, so its brokers are learned from the clients' connections")
	}
	if r.requiresTLS && !c.requiresTLS {
		c.log.Warn().Msg("the cluster requires TLS, which passes unread, so no batch is measured or split; to read it, set --broker-tls and --tls-cert")
	}
	c.requiresSASL, c.requiresTLS = r.requiresSASL, r.requiresTLS
}

func (c *Cluster) noteProbe(r *probeResult) {
	c.mu.Lock()
	defer c.mu.Unlock()
	rejected := errors.Is(r.err, broker.ErrAuthentication)
	isNews := c.failure == nil || errors.Is(c.failure, ErrNotProbed) || rejected != errors.Is(c.failure, broker.ErrAuthentication)
	switch {
	case r.err == nil && c.failure != nil:
		c.log.Info().Str("broker", r.address).Msg("the cluster responds")
	case rejected:
		if r.err = fmt.Errorf("the cluster responds, but the proxy cannot authenticate; check %s: %w", c.dialer.CredentialFlags(), r.err); isNews {
			c.log.Error().Err(r.err).Msg("the proxy's authentication fails; retrying")
		}
	case r.err != nil:
		if r.err = fmt.Errorf("no broker of the cluster responds: %w", r.err); isNews {
			c.log.Warn().Err(r.err).Msg("the cluster does not respond; retrying")
		}
	}
	c.responding, c.failure, c.kept = r.address, r.err, r.conn
}

// reachAdvertised makes sure that some broker responds at the address that it advertises. Through a tunnel only the seeds may.
// Once one has, it is tried again only after a failed dial, or when it is no longer advertised.
func (c *Cluster) reachAdvertised(ctx context.Context, responding string) {
	c.mu.Lock()
	advertised := slices.Sorted(maps.Values(c.brokers))
	if time.Since(c.listedAt) > listLifetime {
		advertised = nil
	}
	if slices.Contains(advertised, responding) {
		c.reached = responding
	} else if !slices.Contains(advertised, c.reached) {
		c.reached = ""
	}
	result := probeResult{address: c.reached}
	c.mu.Unlock()
	if result.address == "" && len(advertised) > 0 {
		result = c.firstToRespond(ctx, advertised, nil)
		if result.close(); ctx.Err() != nil {
			return
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if result.err != nil {
		result.err = fmt.Errorf("%s responds, but no broker does at the address that it advertises; reach them with --broker-map or --broker-socks5: %w", responding, result.err)
	}
	switch {
	case result.err != nil && c.unreachable == nil:
		c.log.Error().Err(result.err).Msg("only the seed can be dialled, so no record can be stored")
	case result.address != "" && c.unreachable != nil:
		c.log.Info().Str("broker", result.address).Msg("a broker responds at its advertised address")
	}
	c.reached, c.unreachable = result.address, result.err
}

// firstToRespond tries the addresses in order, overlapping them, so that a silent one costs little. It takes over the kept
// connection, which is nil or to the first.
func (c *Cluster) firstToRespond(ctx context.Context, addresses []string, kept *broker.Conn) probeResult {
	var probes sync.WaitGroup
	results := make(chan probeResult, len(addresses))
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		probes.Wait()
		close(results)
		for late := range results {
			late.close()
		}
	}()

	var failures []error
	for started := 0; len(failures) < len(addresses); {
		var next <-chan time.Time
		if started < len(addresses) {
			address, conn := addresses[started], kept
			probes.Go(func() { results <- c.probeOne(ctx, address, conn) })
			if next = time.After(headStart); kept != nil {
				next = time.After(keptHeadStart)
			}
			started, kept = started+1, nil
		}
		select {
		case result := <-results:
			if result.err == nil {
				return result
			}
			failures = append(failures, fmt.Errorf("%s: %w", result.address, result.err))
		case <-next:
		}
	}
	return probeResult{err: errors.Join(failures...)}
}

// Verify returns an error for each address whose broker does not respond, or belongs to another cluster.
func (c *Cluster) Verify(ctx context.Context, addresses []string) []error {
	failures := make([]error, len(addresses))
	var probes sync.WaitGroup
	for i, address := range addresses {
		probes.Go(func() {
			result := c.probeOne(ctx, address, nil)
			result.close()
			failures[i] = result.err
		})
	}
	probes.Wait()
	return failures
}

func (c *Cluster) probeOne(ctx context.Context, address string, kept *broker.Conn) probeResult {
	r := probeResult{address: address, conn: kept, requiresSASL: c.RequiresSASL()}
	if r.requiresSASL { // each Metadata request would be a failed authentication in the broker's log
		r.err = c.ping(ctx, &r)
	} else {
		r = c.describe(ctx, address, kept)
	}
	if r.err == nil && r.metadata != nil {
		r.err = c.admit(address, r.metadata.ClusterID)
	}
	if r.err = cmp.Or(r.err, c.Foreign(address)); r.err != nil { // with SASL the probe cannot see the cluster id
		r.close()
	}
	return r
}
