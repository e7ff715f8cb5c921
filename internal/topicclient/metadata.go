package topicclient

import (
	"context"
	"errors"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Metadata is what a broker says of a topic. It is not changed once it is made.
type Metadata struct {
	ClusterID, Name string
	// ID is zero where brokers have no topic ids.
	ID       [16]byte
	Internal bool
	Brokers  []int32
	// Partitions are at their own index.
	Partitions []kmsg.MetadataResponseTopicPartition
	// Err is the topic's error code, such as UNKNOWN_TOPIC_OR_PARTITION.
	Err error
}

// Describe asks for a topic's metadata, without creating it. If the error is the topic's own, the Metadata is not nil.
func Describe(ctx context.Context, from kmsg.Requestor, name string) (*Metadata, error) {
	return describeOne(ctx, from, kmsg.MetadataRequestTopic{Topic: &name})
}

func describeOne(ctx context.Context, from kmsg.Requestor, which kmsg.MetadataRequestTopic) (*Metadata, error) {
	_, topics, err := describe(ctx, from, []kmsg.MetadataRequestTopic{which})
	if err != nil {
		return nil, err
	} else if len(topics) != 1 {
		return nil, ErrNoEntry
	}
	return topics[0], topics[0].Err
}

// ErrNoLookupByID is for a broker before Kafka 3.1, which cannot be asked about a topic id.
var ErrNoLookupByID = errors.New("the broker cannot look up a topic id")

// DescribeID is Describe for a topic id. A topic that the ACLs hide gives TOPIC_AUTHORIZATION_FAILED, not UNKNOWN_TOPIC_ID.
func DescribeID(ctx context.Context, from kmsg.Requestor, id [16]byte) (*Metadata, error) {
	const firstWithLookup = 12
	empty := kmsg.NewPtrMetadataRequest()
	empty.Topics = []kmsg.MetadataRequestTopic{}
	if resp, err := empty.RequestWith(ctx, from); err != nil {
		return nil, err
	} else if resp.Version < firstWithLookup {
		return nil, ErrNoLookupByID
	}
	return describeOne(ctx, from, kmsg.MetadataRequestTopic{TopicID: id})
}

// DescribeAll returns the topics that the ACLs let this client describe. Nothing shows whether there are others.
func DescribeAll(ctx context.Context, from kmsg.Requestor) (clusterID string, topics []*Metadata, err error) {
	return describe(ctx, from, nil)
}

func describe(ctx context.Context, from kmsg.Requestor, which []kmsg.MetadataRequestTopic) (clusterID string, topics []*Metadata, err error) {
	req := kmsg.NewPtrMetadataRequest()
	req.Topics = which
	resp, err := req.RequestWith(ctx, from)
	if err != nil {
		return "", nil, err
	}
	if resp.ClusterID != nil {
		clusterID = *resp.ClusterID
	}
	var brokers []int32
	for _, broker := range resp.Brokers {
		brokers = append(brokers, broker.NodeID)
	}
	for _, topic := range resp.Topics {
		m := &Metadata{ClusterID: clusterID, ID: topic.TopicID, Internal: topic.IsInternal, Brokers: brokers, Err: kerr.ErrorForCode(topic.ErrorCode)}
		if topic.Topic != nil {
			m.Name = *topic.Topic
		}
		m.Partitions = make([]kmsg.MetadataResponseTopicPartition, len(topic.Partitions))
		for _, partition := range topic.Partitions {
			if partition.Partition < 0 || int(partition.Partition) >= len(m.Partitions) {
				return "", nil, errors.New("the Metadata response leaves out a partition")
			}
			m.Partitions[partition.Partition] = partition
		}
		if m.Err == nil && len(m.Partitions) == 0 { // it is being created
			m.Err = kerr.LeaderNotAvailable
		}
		topics = append(topics, m)
	}
	return clusterID, topics, nil
}

// Has reports whether the topic has a partition.
func (m *Metadata) Has(partition int32) bool {
	return partition >= 0 && int(partition) < len(m.Partitions)
}

// Leader returns the node id of a partition's leader, or -1.
func (m *Metadata) Leader(partition int32) int32 {
	if !m.Has(partition) {
		return -1
	}
	return m.Partitions[partition].Leader
}
