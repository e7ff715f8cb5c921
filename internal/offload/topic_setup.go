package offload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/topicclient"
)

// This file creates a store topic, and makes sure that one which exists would keep objects.

const (
	newPartitions = 8
	// assumedLimit is the lower of Kafka's two defaults for max.message.bytes.
	assumedLimit = 1_000_012
	// approvalLasts is how long a change to the topic configs can go unnoticed.
	approvalLasts = time.Minute
	createTimeout = 10 * time.Second
)

var errApplication = errors.New("it holds records that are not chunks, so it seems to be an application's; name another topic")

// approval says that a topic was fit to write to.
type approval struct {
	topicID [16]byte
	at      time.Time
}

// topicConfigs is nil where they cannot be read.
type topicConfigs map[string]string

// number returns -1, which is Kafka's "no limit", for a config that the server does not have.
func (c topicConfigs) number(name string) int64 {
	n, err := strconv.ParseInt(c[name], 10, 64)
	if err != nil {
		return -1
	}
	return n
}

// problem says why the topic would lose objects, or never free them.
func (c topicConfigs) problem() error {
	switch policy, known := c["cleanup.policy"]; {
	case known && !strings.Contains(policy, "compact"):
		return errors.New("it is not compacted; if it is meant for the store, set cleanup.policy=compact on it")
	case strings.Contains(policy, "delete") && (c.number("retention.ms") >= 0 || c.number("retention.bytes") >= 0):
		return fmt.Errorf("it has cleanup.policy=%s, so retention would delete objects; set cleanup.policy=compact on it", policy)
	}
	return nil
}

// approve returns the topic's id once it exists and is fit to write to.
func (t *topicStore) approve(ctx context.Context) (id [16]byte, err error) {
	err = holding(ctx, t.approving, func() error {
		last := t.approval.Load()
		if last != nil && time.Since(last.at) < approvalLasts {
			id = last.topicID
			return nil
		}
		m, err := t.findOrCreate(ctx)
		if err != nil {
			return err
		}
		if _, err = t.readConfigs(ctx); err == nil && (last == nil || last.topicID != m.ID) {
			err = t.checkRecords(ctx)
		}
		if id = m.ID; err == nil {
			t.approval.Store(&approval{id, time.Now()})
		}
		return err
	})
	return id, err
}

func (t *topicStore) findOrCreate(ctx context.Context) (*topicclient.Metadata, error) {
	m, err := t.topic.Refresh(ctx)
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		if err := t.create(ctx, m, false); err == nil && len(m.Brokers) < topicclient.Replicas {
			t.log.Warn().Str("topic", t.topic.Name).Int("replicas", len(m.Brokers)).
				Msg("created the offload store's topic, with only as many replicas as brokers are up; give it as many as the topics that offload to it")
		} else if err == nil {
			t.log.Info().Str("topic", t.topic.Name).Msg("created the offload store's topic")
		} else if !errors.Is(err, kerr.TopicAlreadyExists) { // another replica may be first
			return nil, err
		}
	}
	for began := time.Now(); m != nil && kerr.IsRetriable(err) && time.Since(began) < createTimeout && topicclient.Pause(ctx, 20*time.Millisecond); {
		m, err = t.topic.Refresh(ctx)
	}
	return m, err
}

func (t *topicStore) create(ctx context.Context, m *topicclient.Metadata, validateOnly bool) error {
	configs := map[string]string{
		"cleanup.policy": "compact", "retention.ms": "-1", "retention.bytes": "-1", "compression.type": "producer", "unclean.leader.election.enable": "false",
		"segment.ms": "86400000", // a tombstone takes effect only once its segment is closed
	}
	if len(m.Brokers) >= topicclient.Replicas {
		configs["min.insync.replicas"] = "2"
	}
	err := topicclient.NewTopic{Name: t.topic.Name, Partitions: newPartitions, Brokers: len(m.Brokers), Timeout: createTimeout, ValidateOnly: validateOnly, Configs: configs}.Create(ctx, t.topic.Client)
	if err != nil {
		return fmt.Errorf("creating it: %w", err)
	}
	return nil
}

// readConfigs fails if they have a problem, and sets batchBytes.
func (t *topicStore) readConfigs(ctx context.Context) (configs topicConfigs, err error) {
	err = t.topic.Retry(ctx, func(*topicclient.Metadata) (err error) {
		configs, err = topicclient.Configs(ctx, t.topic.Client, t.topic.Name,
			"cleanup.policy", "retention.ms", "retention.bytes", "max.message.bytes", "min.insync.replicas", "unclean.leader.election.enable")
		return err
	})
	if topicclient.Denied(err) {
		t.warnUnchecked.Do(func() {
			t.log.Warn().Str("topic", t.topic.Name).Msg("the offload store's topic is not checked: " + riskUnchecked)
		})
		return nil, nil
	}
	if limit := configs.number("max.message.bytes"); limit > 0 {
		t.batchBytes.Store(min(limit, largestBatch))
	}
	if err != nil {
		return nil, err
	}
	return configs, configs.problem()
}

const riskUnchecked = "its configs cannot be read without DESCRIBE_CONFIGS; make sure that it has cleanup.policy=compact"

// checkRecords fails if the topic seems to be an application's, whose consumers must not get chunks: its partitions start
// with records, and no chunk is among them.
func (t *topicStore) checkRecords(ctx context.Context) error {
	const mostPartitions, sampleBytes = 32, 16 << 10
	var chunks, others int
	sample := func(m *topicclient.Metadata, partition int32) error {
		start, err := t.topic.Start(ctx, m, partition)
		if err != nil {
			return err
		}
		fetched, err := t.topic.Fetch(ctx, m, partition, start, sampleBytes)
		for batch := range topicclient.Batches(fetched, start) {
			records, _ := topicclient.Records(batch) // what cannot be read tells nothing
			for _, record := range records {
				if isStoreKey(record.Key) {
					chunks++
				} else {
					others++
				}
			}
		}
		return err
	}
	return t.topic.Retry(ctx, func(m *topicclient.Metadata) (failure error) {
		for partition := int32(0); m.Has(partition) && partition < mostPartitions && chunks == 0; partition++ {
			if m.Leader(partition) >= 0 {
				failure = cmp.Or(holding(ctx, t.reads, func() error { return sample(m, partition) }), failure)
			}
		}
		if chunks > 0 {
			return nil
		} else if others > 0 && failure == nil {
			return topicclient.Final(errApplication)
		}
		return failure
	})
}
