package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/frame"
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

	maxProbeAnswer = 16 << 20
)

var errNotProbed = errors.New("no broker has answered yet")

// Run probes the cluster until ctx ends: at intervals, and when a connection finds its broker gone.
func (c *Cluster) Run(ctx context.Context) {
	for ctx.Err() == nil {
		interval := probeInterval
		if !c.probe(ctx) {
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

func (c *Cluster) probe(ctx context.Context) (answered bool) {
	c.mu.Lock()
	done := c.nextProbe
	c.nextProbe = make(chan struct{})
	var candidates []string
	for _, address := range slices.Concat([]string{c.answering}, c.seeds, slices.Sorted(maps.Values(c.brokers))) {
		if address != "" && !slices.Contains(candidates, address) {
			candidates = append(candidates, address)
		}
	}
	c.mu.Unlock()
	defer close(done)

	first := firstToAnswer(ctx, candidates)
	if ctx.Err() != nil {
		return false
	}
	if first.metadata != nil {
		c.Redirect(first.metadata, "")
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case first.err == nil && c.failure != nil:
		c.log.Info().Str("broker", first.address).Msg("the cluster answers")
	case first.err != nil && (c.failure == nil || errors.Is(c.failure, errNotProbed)):
		c.log.Warn().Err(first.err).Msg("the cluster does not answer; trying on")
	}
	if first.err == nil {
		c.refusesOldProduce = first.refusesOldProduce
	}
	c.answering, c.failure = first.address, first.err
	return first.err == nil
}

type probeResult struct {
	address           string
	metadata          *kmsg.MetadataResponse
	refusesOldProduce bool
	err               error
}

// firstToAnswer tries the addresses in order, overlapping them, so that a silent one costs little.
func firstToAnswer(ctx context.Context, addresses []string) probeResult {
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
			probes.Go(func() {
				result := probeResult{address: address}
				result.err = result.describe(ctx)
				results <- result
			})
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
	return probeResult{err: fmt.Errorf("no broker answers: %w", errors.Join(failures...))}
}

// describe asks one broker for the list of brokers. Every broker from Kafka 0.10 on knows Metadata v1, the first
// version in which no topics means none.
func (r *probeResult) describe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	conn, err := connect(ctx, r.address)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()

	versions := kmsg.NewPtrApiVersionsResponse()
	if err := ask(conn, kmsg.NewPtrApiVersionsRequest(), versions); err != nil {
		return fmt.Errorf("no answer to ApiVersions (is it a plaintext Kafka listener?): %w", err)
	}
	request := kmsg.NewPtrMetadataRequest()
	request.Version, request.Topics = 1, []kmsg.MetadataRequestTopic{}
	for _, api := range versions.ApiKeys {
		if api.ApiKey == request.Key() {
			request.Version = max(request.Version, api.MinVersion)
		}
		// Kafka 4 advertises Produce v0 though it refuses it, so the old Fetch versions that went with it must tell.
		if key := kmsg.Key(api.ApiKey); key == kmsg.Produce && api.MinVersion >= 3 || key == kmsg.Fetch && api.MinVersion >= 4 {
			r.refusesOldProduce = true
		}
	}
	metadata := kmsg.NewPtrMetadataResponse()
	metadata.Version = request.Version
	if err := ask(conn, request, metadata); err != nil {
		return fmt.Errorf("no answer to Metadata (does the listener demand SASL?): %w", err)
	}
	r.metadata = metadata
	return nil
}

func ask(conn net.Conn, req kmsg.Request, resp kmsg.Response) error {
	if _, err := conn.Write(kmsg.NewRequestFormatter(kmsg.FormatterClientID("batchfit")).AppendRequest(nil, req, 0)); err != nil {
		return err
	}
	answer, err := frame.NewReader(conn, maxProbeAnswer).Read(nil)
	if err != nil {
		return err
	}
	defer answer.Release()
	return protocol.DecodeResponse(answer.B, resp)
}
