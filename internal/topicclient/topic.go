package topicclient

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	firstPause, longestPause = 10 * time.Millisecond, 250 * time.Millisecond
	// patience is how long Retry pauses in all. A leader that is moved on purpose is found well within it.
	patience = 3 * time.Second
)

// NewClient returns a client that dials when it is first used, and soon gives up on a cluster that is down.
func NewClient(options ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(slices.Concat(options, []kgo.Opt{
		kgo.RequiredAcks(kgo.AllISRAcks()), kgo.MetadataMinAge(firstPause), kgo.RequestRetries(4), kgo.RetryBackoffFn(func(int) time.Duration { return firstPause }),
	})...)
}

// Topic sends requests to the leaders of one topic. It is safe for concurrent use.
type Topic struct {
	Client *kgo.Client
	Name   string

	known atomic.Pointer[Metadata]
	// refreshing lets one call at a time ask for Metadata.
	refreshing chan struct{}
}

// New does no I/O.
func New(client *kgo.Client, name string) *Topic {
	return &Topic{Client: client, Name: name, refreshing: make(chan struct{}, 1)}
}

// Metadata returns the last that was read, and asks for it the first time.
func (t *Topic) Metadata(ctx context.Context) (*Metadata, error) {
	if known := t.known.Load(); known != nil {
		return known, nil
	}
	return t.Refresh(ctx)
}

// Refresh is Describe, except that calls which wait for each other share a response.
func (t *Topic) Refresh(ctx context.Context) (*Metadata, error) {
	stale := t.known.Load()
	select {
	case t.refreshing <- struct{}{}:
		defer func() { <-t.refreshing }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if known := t.known.Load(); known != stale {
		return known, nil
	}
	m, err := Describe(ctx, t.Client, t.Name)
	if err == nil {
		t.known.Store(m)
	}
	return m, err
}

type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

// Final marks an error after which Retry must not try again.
func Final(err error) error { return finalError{err} }

func mayPass(err error) bool {
	_, final := errors.AsType[finalError](err)
	_, fromKafka := errors.AsType[*kerr.Error](err)
	// kerr takes a stale leader epoch as final, since the same request would fail again.
	return err != nil && !final && (!fromKafka || kerr.IsRetriable(err) || errors.Is(err, kerr.FencedLeaderEpoch))
}

// Retry repeats an attempt, with new Metadata, while it fails for a reason that may pass: a lost connection, or a
// retriable error code.
func (t *Topic) Retry(ctx context.Context, attempt func(*Metadata) error) error {
	m, err := t.Metadata(ctx)
	if err != nil {
		return err
	}
	var cause error
	for pause, paused := firstPause, time.Duration(0); ; pause, paused = min(2*pause, longestPause), paused+pause {
		if err = attempt(m); !mayPass(err) {
			return err
		}
		if cause == nil || ctx.Err() == nil {
			cause = err
		}
		if paused >= patience || !Pause(ctx, pause) {
			return cause
		}
		switch fresh, err := t.Refresh(ctx); {
		case err == nil:
			m = fresh
		case ctx.Err() != nil:
			return cause
		case fresh == nil || !kerr.IsRetriable(err): // no broker responds, or the ACLs have changed
			return err
		}
	}
}

// Pause sleeps, and reports whether ctx has lasted.
func Pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Confirm fails unless other brokers say the same of a partition as m does. A leader that is cut off from its cluster
// goes on responding, and knows nothing of what its successor has stored.
func (t *Topic) Confirm(ctx context.Context, m *Metadata, partition int32) error {
	const enough = 2
	asked := slices.DeleteFunc(slices.Clone(m.Brokers), func(id int32) bool { return len(m.Brokers) > 1 && id == m.Leader(partition) })
	agreed, failure := 0, error(kerr.BrokerNotAvailable)
	for i := 0; i < len(asked) && agreed < enough; i++ {
		switch other, err := Describe(ctx, t.Client.Broker(int(asked[i])), t.Name); {
		case other == nil:
			failure = err
		case err != nil:
			return err
		case other.ID != m.ID || len(other.Partitions) != len(m.Partitions) || other.Leader(partition) != m.Leader(partition):
			return kerr.NotLeaderForPartition
		default:
			agreed++
		}
	}
	if agreed == 0 {
		return failure
	}
	return nil
}
