package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/internal/ledger"
)

const fetchBytes = 256 << 10

var errTruncated = errors.New("its topic has lost records, or was recreated")

// topic is a store in partition 0 of a Kafka topic, which replicas share. A position is an offset.
type topic struct {
	*Journal
	name    string
	options []kgo.Opt

	// consumer follows the partition. Client does the rest, on connections where no Fetch waits for records.
	client    *topicClient
	consumer  *kgo.Client
	following sync.WaitGroup
	// id is that of the topic that was read, if known is true.
	id    [16]byte
	known bool

	mu sync.Mutex // guards the rest, and is held while the ledger reads
	// next is the offset to read next. Advanced is signalled when that or failure has changed.
	next     int64
	failure  error
	advanced chan struct{}
}

// OpenTopic does not need the cluster to be up. The options are those of the proxy's own account. The caller must call
// Run or Release.
func OpenTopic(name string, options []kgo.Opt, l *ledger.Ledger, retention time.Duration, log zerolog.Logger) *Journal {
	j := newJournal(l, "kafka://"+name, true, retention, log)
	j.store = &topic{Journal: j, name: name, options: options, advanced: make(chan struct{}, 1)}
	return j
}

func (t *topic) open(ctx context.Context) error {
	end, err := t.connect(ctx)
	if err != nil {
		return err
	}
	t.consumer, err = kgo.NewClient(slices.Concat(t.options, promptOptions, []kgo.Opt{
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{t.name: {0: kgo.NewOffset().At(t.next)}}), kgo.ConsumeResetOffset(kgo.NoResetOffset()),
		kgo.FetchMaxBytes(fetchBytes), kgo.FetchMaxPartitionBytes(fetchBytes), kgo.KeepControlRecords(), kgo.DisableFetchSessions(),
	})...)
	if err != nil {
		return err
	}
	t.following.Go(t.follow)
	return t.awaitOffset(ctx, end)
}

// connect finds or creates the topic, decides where to read on from, and returns its end offset.
func (t *topic) connect(ctx context.Context) (end int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	if t.client, err = newTopicClient(t.name, t.options); err != nil {
		return 0, err
	}
	created, err := t.client.findOrCreate(ctx, t.retention)
	if err != nil {
		return 0, err
	}
	if created {
		t.log.Info().Msg("created the journal's topic")
	} else if warning, err := t.client.checkConfigs(ctx, t.retention); err != nil {
		return 0, err
	} else if warning != "" && !t.known {
		t.log.Warn().Msg(warning)
	}
	first, err := t.client.offset(ctx, earliest)
	if err == nil {
		end, err = t.client.offset(ctx, latest)
	}
	if err != nil {
		return 0, err
	}
	lost := t.known && (t.id != t.client.id || end < t.next || errors.Is(t.failure, errTruncated))
	if lost {
		t.log.Warn().Msg("the journal's topic has lost records or was recreated, and is read again from its start")
	}
	if t.failure = nil; lost || !t.known || t.next < first {
		t.id, t.known, t.next = t.client.id, true, first
		t.ledger.Rewind(first)
	}
	return end, nil
}

// follow reads the partition until the consumer fails or is closed.
func (t *topic) follow() {
	for err := error(nil); err == nil; {
		fetches := t.consumer.PollFetches(context.Background())
		err = fetches.Err()
		if _, lost := errors.AsType[*kgo.ErrDataLoss](err); lost {
			err = errTruncated
		}
		t.mu.Lock()
		for record := range fetches.RecordsAll() {
			if record.Offset >= t.next {
				t.take(record)
			}
		}
		t.failure = err
		t.mu.Unlock()
		select {
		case t.advanced <- struct{}{}:
		default:
		}
	}
}

// take needs mu.
func (t *topic) take(record *kgo.Record) {
	if t.next = record.Offset + 1; !record.Attrs.IsControl() {
		t.read(record.Offset, record.Value)
	}
}

func (t *topic) position() (next int64, failure error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.next, explain("reading", t.failure)
}

// awaitOffset waits until all before an offset has been read, for as long as the reading makes progress.
func (t *topic) awaitOffset(ctx context.Context, end int64) error {
	for {
		if next, err := t.position(); err != nil || next >= end {
			return err
		}
		select {
		case <-t.advanced:
		case <-time.After(roundTimeout):
			return fmt.Errorf("its topic has given no records for %s", roundTimeout)
		case <-ctx.Done():
			return explain("reading", ctx.Err())
		}
	}
}

func (t *topic) append(ctx context.Context, entries [][]byte) error {
	before, _ := t.position()
	records := make([]*kgo.Record, len(entries))
	for i, entry := range entries {
		records[i] = &kgo.Record{Topic: t.name, Value: entry}
	}
	if err := t.client.produce(ctx, records); err != nil {
		return err
	}
	end := before
	t.mu.Lock()
	for _, record := range records {
		if record.Offset == t.next { // nobody wrote in between, so the consumer need not be waited for
			t.take(record)
		} else if record.Offset < before {
			t.failure = errTruncated
		}
		end = max(end, record.Offset+1)
	}
	t.mu.Unlock()
	return t.awaitOffset(ctx, end)
}

func (t *topic) catchUp(ctx context.Context) error {
	before, _ := t.position()
	end, err := t.client.offset(ctx, latest)
	switch {
	case err != nil:
		return err
	case end < before:
		return errTruncated
	}
	return t.awaitOffset(ctx, end)
}

func (t *topic) load(ctx context.Context, offset int64) ([]byte, error) {
	leader, _, err := t.consumer.PartitionLeader(t.name, 0)
	if err != nil || leader < 0 {
		leader = t.client.leader
	}
	switch record, err := t.client.fetch(ctx, leader, offset); {
	case errors.Is(err, kerr.OffsetOutOfRange): // the topic's retention has deleted it
		return nil, nil
	case err != nil:
		return nil, err
	case record == nil:
		return nil, errors.New("the leader of its topic has yet to catch up")
	default:
		return record.Value, nil
	}
}

func (t *topic) tidy() error {
	_, err := t.position()
	return err
}

func (t *topic) close() {
	if t.consumer != nil {
		_, failure := t.position()
		t.consumer.Close()
		t.following.Wait()
		t.consumer, t.failure = nil, failure
	}
	if t.client != nil {
		t.client.Close()
		t.client = nil
	}
}

func (*topic) release() {}
