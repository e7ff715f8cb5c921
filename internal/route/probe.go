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
)

// ErrNotProbed is the cluster's failure until the first probe has ended.
var ErrNotProbed = errors.New("no broker has responded yet")

// Run probes the cluster until ctx ends: at intervals, and when a connection finds its broker gone.
func (c *Cluster) Run(ctx context.Context) {
	var verifying sync.WaitGroup
	defer verifying.Wait()
	for verified := len(c.seeds) == 1; ctx.Err() == nil; {
		interval := probeInterval
		if err := c.Probe(ctx); err != nil && !errors.Is(err, broker.ErrAuthentication) {
			interval = retryInterval
		} else if err == nil && !verified { // a seed of another cluster is reported before it is needed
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
	case first.err != nil && (c.failure == nil || errors.Is(c.failure, ErrNotProbed)):
		c.log.Warn().Err(first.err).Msg("the cluster does not respond; retrying")
	}
	if first.err == nil {
		if first.requiresSASL && !c.requiresSASL {
			c.log.Info().Msg("the cluster requires SASL, so its brokers are learned from the clients' connections")
		}
		c.requiresSASL = first.requiresSASL
	}
	c.responding, c.failure = first.address, first.err
	return first.err
}

type probeResult struct {
	address      string
	metadata     *kmsg.MetadataResponse
	requiresSASL bool
	err          error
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

// Verify returns an error for each address whose broker does not respond, or belongs to another cluster.
func (c *Cluster) Verify(ctx context.Context, addresses []string) []error {
	failures := make([]error, len(addresses))
	var probes sync.WaitGroup
	for i, address := range addresses {
		probes.Go(func() { failures[i] = c.probeOne(ctx, address).err })
	}
	probes.Wait()
	return failures
}

func (c *Cluster) probeOne(ctx context.Context, address string) probeResult {
	r := probeResult{address: address}
	if r.err = c.describe(ctx, &r); r.err == nil && r.metadata != nil {
		r.err = c.admit(address, r.metadata.ClusterID)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	r.err = cmp.Or(r.err, c.foreign[address]) // with SASL the probe cannot see the cluster id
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
		reached, r.requiresSASL = true, c.RequiresSASL()
		if r.requiresSASL {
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
		r.requiresSASL = true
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
