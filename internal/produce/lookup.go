package produce

import (
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// lookup asks the broker for the names, ids or configs of topics, or for the log end offsets of a request's partitions.
// It goes over the client's own connection, so the client's ACLs apply; a Produce request shows that the client has
// authenticated.
type lookup struct {
	request  kmsg.Request
	of       *produceRequest // nil for configs
	due      topicSet        // those whose configs are asked for
	locating []*partition    // those whose offsets are
	// offloading is set if it is a probe, or asks for the id of that delivery's topic.
	offloading *delivery
}

// sendLookup sends a lookup, unless it is nil, behind whatever is in flight.
func (p *Pipeline) sendLookup(r *Request, l *lookup) {
	if l == nil {
		return
	}
	if l.of != nil {
		l.of.lookingUp, l.of.linked = true, true
	}
	frame := kmsg.NewRequestFormatter(kmsg.FormatterClientID(r.ClientID)).AppendRequest(nil, l.request, r.CorrelationID)
	p.send(inFlight{request: r, lookup: l}, kmsg.Key(l.request.Key()), l.request.GetVersion(), false, frame)
}

// newNameLookup returns nil if the names of a request's topic ids are known. Otherwise it asks for them, and for those of the
// requests that are queued behind it.
func newNameLookup(p *Pipeline, of *produceRequest) *lookup {
	const firstMetadataByID = 12 // every broker with Produce v13 has it
	ids := of.appendUnnamed(nil, p.shared.Topics)
	if len(ids) == 0 {
		return nil
	}
	for _, r := range p.requests[p.started+1 : min(p.started+maxHeld, len(p.requests))] {
		if r.Key == kmsg.Produce {
			ids = r.produce.appendUnnamed(ids, p.shared.Topics)
		}
	}
	return &lookup{of: of, request: &kmsg.MetadataRequest{Version: firstMetadataByID, Topics: ids}}
}

func (p *produceRequest) appendUnnamed(ids []kmsg.MetadataRequestTopic, topics *limits.Table) []kmsg.MetadataRequestTopic {
	for i := range p.partitions {
		b := &p.partitions[i]
		if b.state == unnamed && !b.findTopic(topics) && (len(ids) == 0 || ids[len(ids)-1].TopicID != b.name.TopicID) {
			ids = append(ids, kmsg.MetadataRequestTopic{TopicID: b.name.TopicID})
		}
	}
	return ids
}

// newEndLookup asks for the log end offsets that are needed, or else for the last stable offsets, or returns nil. A consumer's
// replica id would get the high watermark in place of the former. WRITE on a topic implies the right to ask.
func newEndLookup(p *Pipeline, of *produceRequest) *lookup {
	const debuggingReplica, consumer, readCommitted, latest = -2, -1, 1, -1
	var batches []*partition
	for i := range of.partitions {
		if b := &of.partitions[i]; b.state == locating && (len(batches) == 0 || b.delivery.needsStable() == batches[0].delivery.needsStable()) {
			batches = append(batches, b)
		}
	}
	if len(batches) == 0 {
		return nil
	}
	req := kmsg.NewPtrListOffsetsRequest()
	if req.Version, req.ReplicaID = p.broker.ListOffsets, debuggingReplica; batches[0].delivery.needsStable() {
		req.ReplicaID, req.IsolationLevel = consumer, readCommitted
	}
	for _, b := range batches {
		if len(req.Topics) == 0 || req.Topics[len(req.Topics)-1].Topic != b.topic.Name {
			req.Topics = append(req.Topics, kmsg.ListOffsetsRequestTopic{Topic: b.topic.Name})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.ListOffsetsRequestTopicPartition{Partition: b.name.Index, CurrentLeaderEpoch: -1, Timestamp: latest})
	}
	return &lookup{request: req, of: of, locating: batches}
}

func (l *lookup) take(p *Pipeline, frame []byte, now time.Time) error {
	resp := l.request.ResponseKind()
	if err := protocol.DecodeResponse(frame, resp); err != nil {
		return err
	}
	if l.of != nil {
		l.of.lookingUp = false
	}
	if l.offloading != nil {
		l.offloading.uploads.asking = false
	}
	switch resp := resp.(type) {
	case *kmsg.ProduceResponse:
		l.offloading.takeProbe(resp, now)
	case *kmsg.DescribeConfigsResponse:
		l.takeConfigs(p, resp.Resources, now)
	case *kmsg.ListOffsetsResponse:
		l.takeEnds(p, resp)
	case *kmsg.MetadataResponse:
		if l.offloading != nil {
			l.offloading.takeID(resp)
		} else {
			l.takeNames(p.shared.Topics, resp)
		}
	}
	return nil
}

// takeNames names the request's batches from the response itself, since a full table may drop a name as soon as it has it.
func (l *lookup) takeNames(topics *limits.Table, resp *kmsg.MetadataResponse) {
	names := topics.NameAll(resp)
	for i := range l.of.partitions {
		b := &l.of.partitions[i]
		if b.state != unnamed {
			continue
		}
		if name, found := names[b.name.TopicID]; found {
			b.setTopic(topics.Topic(name), true)
		} else if !b.findTopic(topics) {
			b.state = pending // the broker does not know the id, and is left to say so
		}
	}
}

func (l *lookup) takeEnds(p *Pipeline, resp *kmsg.ListOffsetsResponse) {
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
			b.conclude(p)
		}
	}
}
