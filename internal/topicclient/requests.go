package topicclient

import (
	"cmp"
	"context"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	// The timestamps by which ListOffsets is asked for a partition's ends.
	latest, earliest = -1, -2
	// The replica ids of ListOffsets. A consumer is told the high watermark, and a tool the log end offset.
	consumer, tool = -1, -2

	produceTimeout = 10 * time.Second
	// grace is how long a request may go on after its context. Ending it closes a connection that other calls share.
	grace = 100 * time.Millisecond
)

// leader sends requests to the leader of a partition.
type leader struct {
	*Topic
	node int32
}

func (l leader) Request(ctx context.Context, req kmsg.Request) (kmsg.Response, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(grace, cancel) })()
	resp, err := l.Client.Broker(int(l.node)).Request(lingering, req)
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return resp, nil
}

// Produce appends a batch with acks=all. If it fails and responded is false, the batch can still be appended later.
func (t *Topic) Produce(ctx context.Context, m *Metadata, partition int32, batch []byte) (offset int64, responded bool, err error) {
	if m.Leader(partition) < 0 {
		return 0, true, kerr.LeaderNotAvailable
	}
	req := kmsg.NewPtrProduceRequest()
	req.Acks, req.TimeoutMillis = -1, int32(produceTimeout.Milliseconds())
	req.Topics = []kmsg.ProduceRequestTopic{{Topic: t.Name, TopicID: m.ID, Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: partition, Records: batch}}}}
	resp, err := req.RequestWith(ctx, leader{t, m.Leader(partition)})
	if err != nil || len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
		return 0, false, cmp.Or(err, ErrNoEntry)
	}
	entry := &resp.Topics[0].Partitions[0]
	return entry.BaseOffset, true, kerr.ErrorForCode(entry.ErrorCode)
}

// Fetch reads uncommitted, and does not wait for records. The first batch is whole, whatever maxBytes is.
func (t *Topic) Fetch(ctx context.Context, m *Metadata, partition int32, offset int64, maxBytes int32) (batches []byte, err error) {
	if m.Leader(partition) < 0 {
		return nil, kerr.LeaderNotAvailable
	}
	req, asked := kmsg.NewPtrFetchRequest(), kmsg.NewFetchRequestTopicPartition()
	// Without the epoch, a broker that has become a follower would respond from its own log (KIP-392).
	asked.Partition, asked.CurrentLeaderEpoch, asked.FetchOffset, asked.PartitionMaxBytes = partition, m.Partitions[partition].LeaderEpoch, offset, maxBytes
	req.MaxBytes, req.Topics = maxBytes, []kmsg.FetchRequestTopic{{Topic: t.Name, TopicID: m.ID, Partitions: []kmsg.FetchRequestTopicPartition{asked}}}
	resp, err := req.RequestWith(ctx, leader{t, m.Leader(partition)})
	if err != nil {
		return nil, err
	} else if len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
		return nil, cmp.Or(kerr.ErrorForCode(resp.ErrorCode), ErrNoEntry)
	}
	entry := &resp.Topics[0].Partitions[0]
	return entry.RecordBatches, kerr.ErrorForCode(entry.ErrorCode)
}

// Start returns a partition's log start offset.
func (t *Topic) Start(ctx context.Context, m *Metadata, partition int32) (int64, error) {
	return t.listOffset(ctx, m, partition, consumer, earliest)
}

// End returns a partition's log end offset. That can be above the high watermark: records wait there for replicas, for as
// long as too few are in sync. From a server that tells only the high watermark, it returns that.
func (t *Topic) End(ctx context.Context, m *Metadata, partition int32) (int64, error) {
	end, unsupported := t.listOffset(ctx, m, partition, tool, latest)
	if mayPass(unsupported) {
		return 0, unsupported
	}
	highWatermark, err := t.listOffset(ctx, m, partition, consumer, latest)
	if unsupported != nil {
		return highWatermark, err
	}
	return max(end, highWatermark), err
}

func (t *Topic) listOffset(ctx context.Context, m *Metadata, partition, replica int32, which int64) (int64, error) {
	if m.Leader(partition) < 0 {
		return 0, kerr.LeaderNotAvailable
	}
	req, asked := kmsg.NewPtrListOffsetsRequest(), kmsg.NewListOffsetsRequestTopicPartition()
	asked.Partition, asked.CurrentLeaderEpoch, asked.Timestamp = partition, m.Partitions[partition].LeaderEpoch, which
	req.ReplicaID, req.Topics = replica, []kmsg.ListOffsetsRequestTopic{{Topic: t.Name, Partitions: []kmsg.ListOffsetsRequestTopicPartition{asked}}}
	resp, err := req.RequestWith(ctx, leader{t, m.Leader(partition)})
	if err != nil || len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
		return 0, cmp.Or(err, ErrNoEntry)
	}
	entry := &resp.Topics[0].Partitions[0]
	if entry.ErrorCode == 0 && entry.Offset < 0 {
		return 0, kerr.OffsetNotAvailable
	}
	return entry.Offset, kerr.ErrorForCode(entry.ErrorCode)
}
