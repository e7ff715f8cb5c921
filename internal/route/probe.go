package route

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/protocol"
)

const (
	probeInterval = 5 * time.Second
	retryInterval = time.Second
	// probeSpacing keeps clients that redial a dead port from driving a flood of probes.
	probeSpacing = 100 * time.Millisecond
	probeTimeout = 3 * time.Second
	// headStart is how long an address has to itself before the next is tried beside it.
	headStart = 200 * time.Millisecond
	// turnedAwayFor is how long an address is left out after a client's connection found another cluster there. It
	// matters only where the cluster demands SASL, so that a probe cannot see the cluster id.
	turnedAwayFor = 30 * time.Second
)

var errNotProbed = errors.New("no broker has responded yet")

// Run probes the cluster until ctx ends: at intervals, and when a connection finds its broker gone.
func (c *Cluster) Run(ctx context.Context) {
	for ctx.Err() == nil {
		interval := probeInterval
		if err := c.Probe(ctx); err != nil && !errors.Is(err, broker.ErrAuthentication) {
			interval = retryInterval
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

// Probe asks the cluster once, and fails if none of its brokers responds.
func (c *Cluster) Probe(ctx context.Context) error {
	c.mu.Lock()
	done := c.nextProbe
	c.nextProbe = make(chan struct{})
	var candidates []string
	for _, address := range slices.Concat([]string{c.responding}, c.seeds, slices.Sorted(maps.Values(c.brokers))) {
		if address != "" && !slices.Contains(candidates, address) {
			candidates = append(candidates, address)
		}
	}
	// Those that were turned away come last.
	slices.SortStableFunc(candidates, func(a, b string) int { return c.turnedAway[a].at.Compare(c.turnedAway[b].at) })
	c.mu.Unlock()
	defer close(done)

	first := c.firstToRespond(ctx, candidates)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if first.metadata != nil {
		c.learn(first.metadata)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case first.err == nil && c.failure != nil:
		c.log.Info().Str("broker", first.address).Msg("the cluster responds")
	case first.err != nil && (c.failure == nil || errors.Is(c.failure, errNotProbed)):
		c.log.Warn().Err(first.err).Msg("the cluster does not respond; retrying")
	}
	if first.err == nil {
		if first.demandsSASL && !c.demandsSASL {
			c.log.Info().Msg("the cluster demands SASL, so its brokers are learned from the clients' connections")
		}
		c.demandsSASL = first.demandsSASL
	}
	c.responding, c.failure = first.address, first.err
	return first.err
}

type probeResult struct {
	address     string
	metadata    *kmsg.MetadataResponse
	demandsSASL bool
	err         error
}

// firstToRespond tries the addresses in order, overlapping them, so that a silent one costs little.
func (c *Cluster) firstToRespond(ctx context.Context, addresses []string) probeResult {
	var probes sync.WaitGroup
	defer probes.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	results := make(chan probeResult, len(addresses))
	var failures []error
	for started := 0; len(failures) < len(addresses); {
		var next <-chan time.Time
		if started < len(addresses) {
			address := addresses[started]
			probes.Go(func() { results <- c.probeOne(ctx, address) })
			started++
			next = time.After(headStart)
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
	return probeResult{err: fmt.Errorf("no broker of the cluster responds: %w", errors.Join(failures...))}
}

// Verify fails unless the broker at an address responds, and belongs to the cluster as far as a probe can tell.
func (c *Cluster) Verify(ctx context.Context, address string) error {
	return c.probeOne(ctx, address).err
}

func (c *Cluster) probeOne(ctx context.Context, address string) probeResult {
	r := probeResult{address: address}
	if r.err = c.describe(ctx, &r); r.err == nil && r.metadata != nil {
		r.err = c.admit(address, r.metadata.ClusterID)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := c.turnedAway[address]; r.err == nil && time.Since(last.at) < turnedAwayFor {
		r.err = last.err
	}
	return r
}

// describe asks one broker for the cluster id and the list of brokers.
func (c *Cluster) describe(ctx context.Context, r *probeResult) error {
	var metadata kmsg.MetadataResponse
	reached := false
	err := c.visit(ctx, r.address, func(conn *broker.Conn) error {
		versions, err := conn.Versions()
		if err != nil {
			return err
		}
		// On a SASL listener each such request is a failed authentication in the broker's log, so it is made once.
		reached, r.demandsSASL = true, c.DemandsSASL()
		if r.demandsSASL {
			return nil
		}
		if err = conn.Ask(protocol.BrokersRequest(versions), &metadata); err == nil {
			r.metadata = &metadata
		}
		return err
	})
	if !reached || !broker.HungUp(err) || c.dialer.Authenticates() {
		return err
	}
	return c.visit(ctx, r.address, func(conn *broker.Conn) error {
		var handshake kmsg.SASLHandshakeResponse
		if conn.Ask(&kmsg.SASLHandshakeRequest{Version: 1, Mechanism: "PLAIN"}, &handshake) != nil || handshake.ErrorCode == kerr.IllegalSaslState.Code {
			return fmt.Errorf("no response to Metadata: %w", err)
		}
		r.demandsSASL = true
		return nil
	})
}

func (c *Cluster) visit(ctx context.Context, address string, ask func(*broker.Conn) error) error {
	conn, err := c.dialer.Dial(ctx, address)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(probeTimeout))
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	return ask(conn)
}
