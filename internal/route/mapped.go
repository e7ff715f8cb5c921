package route

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/protocol"
)

// This file checks that each broker's address leads to that broker. With a wrong --broker-map clients get only
// NOT_LEADER_OR_FOLLOWER.

// ErrAnotherNode is wrapped by the error for an address that --broker-map leads to the wrong broker.
var ErrAnotherNode = errors.New("--broker-map leads to another node")

// VerifyBrokers returns an error for each broker that does not respond at its address, or for which another does.
func (c *Cluster) VerifyBrokers(ctx context.Context, brokers map[int32]string) map[int32]error {
	var mu sync.Mutex // guards failures
	var probes sync.WaitGroup
	failures := map[int32]error{}
	for id, address := range brokers {
		probes.Go(func() {
			r := c.probeOne(ctx, address, nil)
			defer r.close()
			if to, mapped := c.dialer.Mapped(address); mapped && r.err == nil {
				r.err = c.verifyNode(ctx, &r, id, to, brokers)
			}
			mu.Lock()
			defer mu.Unlock()
			if r.err != nil {
				failures[id] = r.err
			}
		})
	}
	probes.Wait()
	return failures
}

// verifyNode asks for the node's configs, which a broker describes only for itself. Without the ACL for that, it can tell
// only that two brokers have one address, which with TLS may be a router's.
func (c *Cluster) verifyNode(ctx context.Context, r *probeResult, id int32, to string, brokers map[int32]string) error {
	var resp kmsg.DescribeConfigsResponse
	if r.metadata != nil {
		_ = c.visit(ctx, r, func(conn *broker.Conn) error {
			versions, _ := conn.Versions() // known by now
			version, known := protocol.NewestVersion(versions, kmsg.DescribeConfigs)
			if !known {
				return nil
			}
			return conn.Ask(&kmsg.DescribeConfigsRequest{Version: version, Resources: []kmsg.DescribeConfigsRequestResource{
				{ResourceType: kmsg.ConfigResourceTypeBroker, ResourceName: fmt.Sprint(id), ConfigNames: []string{"broker.id"}},
			}}, &resp)
		})
	}
	for _, resource := range resp.Resources {
		if resource.ErrorCode == 0 {
			return nil
		}
		if resource.ErrorCode == kerr.InvalidRequest.Code && resource.ErrorMessage != nil && strings.Contains(*resource.ErrorMessage, "broker id") {
			return fmt.Errorf("%w: the broker at %s is not the one that advertises %s", ErrAnotherNode, to, r.address)
		}
	}
	for other, address := range brokers {
		if also, _ := c.dialer.Mapped(address); also == to && address != r.address && !c.dialer.UsesTLS() {
			return fmt.Errorf("%w: it has %s for both %s and node %d", ErrAnotherNode, to, r.address, other)
		}
	}
	return nil
}

// WatchMap verifies the brokers until ctx ends: whenever their list changes, and again while some fail. It reports each result.
func (c *Cluster) WatchMap(ctx context.Context, report func(failure error)) {
	const retryAfter = 15 * time.Second
	var verified map[int32]string
	var failedAt time.Time
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
		c.mu.Lock()
		brokers, up := c.brokers, c.failure == nil && c.unreachable == nil
		c.mu.Unlock()
		if !up || maps.Equal(brokers, verified) && (failedAt.IsZero() || time.Since(failedAt) < retryAfter) {
			continue
		}
		var failure error
		failures := c.VerifyBrokers(ctx, brokers)
		for _, id := range slices.Sorted(maps.Keys(failures)) {
			failure = errors.Join(failure, fmt.Errorf("node %d: %w", id, failures[id]))
		}
		if ctx.Err() != nil {
			return
		}
		if failure != nil && failedAt.IsZero() {
			c.log.Error().Err(failure).Msg("clients cannot reach some brokers; if those are up, correct --broker-map or its tunnel")
		}
		if verified, failedAt = brokers, (time.Time{}); failure != nil {
			failedAt = time.Now()
		}
		report(failure)
	}
}
