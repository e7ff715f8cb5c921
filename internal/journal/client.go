package journal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/topicclient"
)

// The timestamps by which ListOffsets is asked for a partition's ends.
const latest, earliest = -1, -2

// replicas is the replication factor of a topic that is created, if as many brokers are up.
const replicas = topicclient.Replicas

var (
	errNoPartition    = errors.New("the response leaves out the partition")
	errConfigsUnknown = errors.New("its configs cannot be read without DESCRIBE_CONFIGS; make sure that it is not compacted")
)

// topicClient makes the requests for partition 0 of the journal's topic.
type topicClient struct {
	*kgo.Client
	topic string
	// These are set by find.
	id      [16]byte
	leader  int32
	brokers int
}

// newTopicClient does without idempotence, which needs a further ACL before Kafka 2.8: readers ignore an entry that
// arrives twice or late.
func newTopicClient(topic string, options []kgo.Opt) (*topicClient, error) {
	client, err := kgo.NewClient(slices.Concat(options, []kgo.Opt{
		// Producers wait while a new leader is sought.
		kgo.MetadataMinAge(firstPause), kgo.RetryBackoffFn(func(tries int) time.Duration { return time.Duration(min(tries, 5)) * firstPause }),
		kgo.RequiredAcks(kgo.AllISRAcks()), kgo.DisableIdempotentWrite(), kgo.ProduceRequestTimeout(ledger.JournalTimeout), kgo.RetryTimeout(ledger.JournalTimeout),
		kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.ProducerBatchMaxBytes(2 * ledger.MaxEntryBytes),
	})...)
	return &topicClient{Client: client, topic: topic}, err
}

// explain names what failed, and the likely remedy. It returns nil for nil.
func explain(doing string, err error) error {
	if errors.Is(err, kerr.InvalidRecord) {
		err = fmt.Errorf("%w; if it is compacted, set cleanup.policy=delete on it", err)
	}
	return topicclient.Explain(doing+" its topic", err, "the proxy's own account needs READ and WRITE on it, and CREATE if it is missing")
}

// find fails with UNKNOWN_TOPIC_OR_PARTITION if the topic is missing.
func (c *topicClient) find(ctx context.Context) error {
	req := kmsg.NewPtrMetadataRequest()
	req.Topics = []kmsg.MetadataRequestTopic{{Topic: &c.topic}}
	resp, err := req.RequestWith(ctx, c)
	if err != nil {
		return explain("looking for", err)
	}
	c.brokers, err = len(resp.Brokers), kerr.UnknownTopicOrPartition
	for _, topic := range resp.Topics {
		c.id, err = topic.TopicID, kerr.ErrorForCode(topic.ErrorCode)
		for _, partition := range topic.Partitions {
			if partition.Partition == 0 {
				c.leader = partition.Leader
			}
		}
	}
	return explain("looking for", err)
}

func (c *topicClient) findOrCreate(ctx context.Context, retention time.Duration) (created bool, err error) {
	if err = c.find(ctx); !errors.Is(err, kerr.UnknownTopicOrPartition) {
		return false, err
	}
	if err = c.create(ctx, retention, false); err != nil && !errors.Is(err, kerr.TopicAlreadyExists) { // another replica may be first
		return false, err
	}
	created = err == nil
	for err = c.find(ctx); kerr.IsRetriable(err) && ctx.Err() == nil; err = c.find(ctx) {
		time.Sleep(firstPause)
	}
	return created, err
}

func (c *topicClient) create(ctx context.Context, retention time.Duration, validateOnly bool) error {
	millis := func(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }
	return explain("creating", topicclient.NewTopic{Name: c.topic, Partitions: 1, Brokers: c.brokers, Timeout: ledger.JournalTimeout, ValidateOnly: validateOnly, Configs: map[string]string{
		"cleanup.policy": "delete", "retention.ms": millis(retention), "retention.bytes": "-1",
		"segment.ms": millis(max(retention/4, 4*time.Hour)), // only whole segments are deleted
	}}.Create(ctx, c))
}

// checkConfigs fails for a compacted topic, and warns of one that deletes entries early.
func (c *topicClient) checkConfigs(ctx context.Context, retention time.Duration) (warning string, err error) {
	req := kmsg.NewPtrDescribeConfigsRequest()
	req.Resources = []kmsg.DescribeConfigsRequestResource{{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: c.topic, ConfigNames: []string{"cleanup.policy", "retention.ms", "retention.bytes"}}}
	resp, err := req.RequestWith(ctx, c)
	if err != nil || len(resp.Resources) != 1 || resp.Resources[0].ErrorCode != 0 {
		return "", errConfigsUnknown
	}
	for _, config := range resp.Resources[0].Configs {
		if config.Value == nil {
			continue
		}
		switch n, _ := strconv.ParseInt(*config.Value, 10, 64); {
		case config.Name == "cleanup.policy" && strings.Contains(*config.Value, "compact"):
			err = errors.New("its topic is compacted; set cleanup.policy=delete on it")
		case config.Name == "retention.ms" && n >= 0 && n < retention.Milliseconds():
			warning = fmt.Sprintf("has retention.ms=%d, and so deletes entries before --state-retention; raise it to %d", n, retention.Milliseconds())
		case config.Name == "retention.bytes" && n >= 0 && warning == "":
			warning = fmt.Sprintf("has retention.bytes=%d, and so can delete entries before --state-retention; set it to -1", n)
		}
	}
	return warning, err
}

// checkRecords fails if the topic seems to be an application's, whose consumers must not get entries: it starts with more
// than a stray record or two, and no entry among them.
func (c *topicClient) checkRecords(ctx context.Context, first, end int64) error {
	const strayRecords = 2
	for foreign := 0; first < end; {
		records, next, err := c.fetch(ctx, first, fetchBytes)
		if err != nil || slices.ContainsFunc(records, func(r *kgo.Record) bool { return ledger.CheckEntry(r.Value) == nil }) {
			return err
		}
		if first, foreign = next, foreign+len(records); foreign > strayRecords {
			return errors.New("its topic holds records that are not a journal's of this release; name another topic")
		}
	}
	return nil
}

// retry repeats a request to the leader while that fails for a passing reason, for at most a roundTimeout.
func (c *topicClient) retry(ctx context.Context, doing string, request func(context.Context, *kgo.Broker) error) error {
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	for {
		err := request(ctx, c.Broker(int(c.leader)))
		if _, fromKafka := errors.AsType[*kerr.Error](err); err == nil || fromKafka && !kerr.IsRetriable(err) {
			return explain(doing, err)
		}
		select {
		case <-time.After(firstPause):
		case <-ctx.Done():
			return explain(doing, err)
		}
		id := c.id
		if err := c.find(ctx); errors.Is(err, kerr.UnknownTopicOrPartition) || err == nil && c.id != id {
			return errTruncated
		} else if err != nil && !kerr.IsRetriable(err) {
			return err
		}
	}
}

// offset returns the partition's earliest or latest offset.
func (c *topicClient) offset(ctx context.Context, which int64) (offset int64, err error) {
	req, partition := kmsg.NewPtrListOffsetsRequest(), kmsg.NewListOffsetsRequestTopicPartition()
	partition.Timestamp = which
	req.Topics = []kmsg.ListOffsetsRequestTopic{{Topic: c.topic, Partitions: []kmsg.ListOffsetsRequestTopicPartition{partition}}}
	err = c.retry(ctx, "reading", func(ctx context.Context, leader *kgo.Broker) error {
		resp, err := req.RequestWith(ctx, leader)
		if err != nil || len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
			return cmp.Or(err, errNoPartition)
		}
		offset = resp.Topics[0].Partitions[0].Offset
		return kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode)
	})
	return offset, err
}

// fetch returns records from an offset below the partition's end, and the offset after them. A broker returns the first batch
// whole, whatever maxBytes is.
func (c *topicClient) fetch(ctx context.Context, offset int64, maxBytes int32) (records []*kgo.Record, next int64, err error) {
	req, partition := kmsg.NewPtrFetchRequest(), kmsg.NewFetchRequestTopicPartition()
	partition.FetchOffset, partition.PartitionMaxBytes = offset, maxBytes
	req.Topics = []kmsg.FetchRequestTopic{{Topic: c.topic, TopicID: c.id, Partitions: []kmsg.FetchRequestTopicPartition{partition}}}
	err = c.retry(ctx, "reading", func(ctx context.Context, leader *kgo.Broker) error {
		resp, err := req.RequestWith(ctx, leader)
		if err != nil {
			return err
		} else if len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
			return cmp.Or(kerr.ErrorForCode(resp.ErrorCode), errNoPartition)
		}
		var fetched kgo.FetchPartition
		fetched, next = kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{Offset: offset}, &resp.Topics[0].Partitions[0], kgo.DefaultDecompressor(), nil)
		if records = fetched.Records; fetched.Err == nil && next <= offset {
			return kerr.OffsetNotAvailable // a new leader has yet to catch up
		}
		return fetched.Err
	})
	return records, next, err
}

// produce returns when ctx ends, even with a request in flight. Closing the client then ends that.
func (c *topicClient) produce(ctx context.Context, records []*kgo.Record) error {
	results := make(chan error, len(records))
	for _, record := range records {
		c.Produce(ctx, record, func(_ *kgo.Record, err error) { results <- err })
	}
	for range records {
		select {
		case err := <-results:
			if err != nil {
				return explain("writing to", err)
			}
		case <-ctx.Done():
			return explain("writing to", ctx.Err())
		}
	}
	return nil
}
