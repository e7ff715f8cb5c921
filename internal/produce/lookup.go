package produce

import (
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// lookup asks the broker for the names or the configs of a request's topics, or for the log end offsets of its partitions.
// It goes over the client's own connection, so the client's ACLs apply; a Produce request shows that the client has
// authenticated.
type lookup struct {
	request  kmsg.Request
	of       *produceRequest
	due      map[string]*limits.Topic // those whose configs are asked for
	locating []*partition             // those whose offsets are
}

// newLookup returns what has to be asked before a request can go on, or nil.
func newLookup(p *Pipeline, of *produceRequest, now time.Time) *lookup {
	const firstMetadataByID = 12 // every broker with Produce v13 has it
	l := &lookup{of: of, due: map[string]*limits.Topic{}}
	var ids []kmsg.MetadataRequestTopic
	for i := range of.partitions {
		b := &of.partitions[i]
		if b.state == unnamed { // an earlier request may have looked it up
			b.findTopic(p.shared.Topics)
		}
		switch {
		case b.state > rechecking, b.decide(p, now) != lookUp:
		case b.state != unnamed:
			l.due[b.topic.Name] = b.topic
		case len(ids) == 0 || ids[len(ids)-1].TopicID != b.name.topicID:
			ids = append(ids, kmsg.MetadataRequestTopic{TopicID: b.name.topicID})
		}
	}
	switch {
	case len(ids) > 0:
		l.request, l.due = &kmsg.MetadataRequest{Version: firstMetadataByID, Topics: ids}, nil
	case len(l.due) > 0 && p.broker.DescribeConfigs >= 0:
		l.request = p.broker.ConfigsRequest(slices.Sorted(maps.Keys(l.due)))
	default:
		l.takeConfigs(*p.broker, nil, now)
		return newEndLookup(p, of)
	}
	return l
}

// newEndLookup asks for the log end offsets that are needed, or else for the last stable offsets, or returns nil. A consumer's
// replica id would get the high watermark in place of the former. WRITE on a topic implies the right to ask.
func newEndLookup(p *Pipeline, of *produceRequest) *lookup {
	const debuggingReplica, consumer, readCommitted, latest = -2, -1, 1, -1
	l := &lookup{of: of}
	for i := range of.partitions {
		if b := &of.partitions[i]; b.state == locating && (len(l.locating) == 0 || b.delivery.needsStable() == l.locating[0].delivery.needsStable()) {
			l.locating = append(l.locating, b)
		}
	}
	if len(l.locating) == 0 {
		return nil
	}
	req := kmsg.NewPtrListOffsetsRequest()
	if req.Version, req.ReplicaID = p.broker.ListOffsets, debuggingReplica; l.locating[0].delivery.needsStable() {
		req.ReplicaID, req.IsolationLevel = consumer, readCommitted
	}
	for _, b := range l.locating {
		if len(req.Topics) == 0 || req.Topics[len(req.Topics)-1].Topic != b.topic.Name {
			req.Topics = append(req.Topics, kmsg.ListOffsetsRequestTopic{Topic: b.topic.Name})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.ListOffsetsRequestTopicPartition{Partition: b.name.index, CurrentLeaderEpoch: -1, Timestamp: latest})
	}
	l.request = req
	return l
}

func (l *lookup) take(p *Pipeline, frame []byte, now time.Time) error {
	resp := l.request.ResponseKind()
	if err := protocol.DecodeResponse(frame, resp); err != nil {
		return err
	}
	switch resp := resp.(type) {
	case *kmsg.DescribeConfigsResponse:
		l.takeConfigs(*p.broker, resp.Resources, now)
	case *kmsg.ListOffsetsResponse:
		l.takeEnds(resp, &p.shared.repeats)
	case *kmsg.MetadataResponse:
		p.shared.Topics.NameAll(resp)
		for i := range l.of.partitions {
			if b := &l.of.partitions[i]; b.state == unnamed && !b.findTopic(p.shared.Topics) {
				b.state = pending // the broker does not know the id, and is left to say so
			}
		}
	}
	return nil
}

func (l *lookup) takeEnds(resp *kmsg.ListOffsetsResponse, repeats *repeats) {
	ends := map[ledger.Partition]kmsg.ListOffsetsResponseTopicPartition{}
	for _, topic := range resp.Topics {
		for _, end := range topic.Partitions {
			ends[ledger.Partition{Topic: topic.Topic, Index: end.Partition}] = end
		}
	}
	for _, b := range l.locating {
		end, found := ends[b.Partition]
		if !found {
			end.Offset = -1
		}
		if b.delivery.located(end); b.state == done {
			b.conclude(repeats)
		}
	}
}

// takeConfigs backs off for the topics that got none. So it does when the connection ends first: a service that closes
// it on DescribeConfigs must not be asked again as soon as the client is back.
func (l *lookup) takeConfigs(broker limits.Broker, resources []kmsg.DescribeConfigsResponseResource, now time.Time) {
	for _, resource := range resources {
		topic := l.due[resource.ResourceName]
		delete(l.due, resource.ResourceName)
		switch configs, ok := broker.ParseConfigs(resource.Configs); {
		case topic == nil:
		case ok && resource.ErrorCode == 0:
			topic.Read(now, configs)
		default:
			topic.Unreadable(now, !errcode.Retriable(resource.ErrorCode), broker.DefaultLimit)
		}
	}
	for _, topic := range l.due {
		topic.Unreadable(now, broker.DescribeConfigs < 0, broker.DefaultLimit)
	}
	for i := range l.of.partitions {
		l.of.partitions[i].configsChecked(now)
	}
}
