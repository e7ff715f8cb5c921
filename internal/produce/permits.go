package produce

import (
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/limits"
)

// This file holds what a connection has to learn from the broker before anything is put in the offload store for it: that it
// may write to the topic, and the topic's id. The store knows nothing of Kafka's ACLs.

const (
	permitLife = 5 * time.Minute
	// maxPermits bounds a connection's topics. One that is dropped costs a probe.
	maxPermits = 32
)

type permits map[*limits.Topic]permit

type permit struct {
	grantedAt time.Time
	id        [16]byte
	hasID     bool
}

func (all permits) mayWrite(topic *limits.Topic, now time.Time) bool {
	p, found := all[topic]
	return found && now.Sub(p.grantedAt) < permitLife
}

func (all permits) idOf(topic *limits.Topic) (id [16]byte, known bool) {
	return all[topic].id, all[topic].hasID
}

func (all permits) noteID(topic *limits.Topic, id [16]byte) {
	if p, found := all[topic]; found {
		all[topic] = permit{p.grantedAt, id, true}
	}
}

// note takes the broker's error code for a batch of the topic.
func (all *permits) note(topic *limits.Topic, code int16, now time.Time) {
	switch p, found := (*all)[topic]; {
	case code == kerr.TopicAuthorizationFailed.Code:
		delete(*all, topic)
	case !errcode.Authorized(code), found && now.Sub(p.grantedAt) < time.Second:
	case *all == nil:
		*all = permits{topic: {grantedAt: now}}
	default:
		if !found && len(*all) >= maxPermits {
			all.dropAny()
		}
		p.grantedAt = now
		(*all)[topic] = p
	}
}

func (all permits) dropAny() {
	for topic := range all {
		delete(all, topic)
		return
	}
}

// noteAll takes the response that a request has just had.
func (all *permits) noteAll(p *produceRequest, now time.Time) {
	var last *limits.Topic
	for i := range p.partitions {
		if b := &p.partitions[i]; b.topic != last && b.respondedAt.Equal(now) {
			last = b.topic
			all.note(b.topic, b.response.ErrorCode, now)
		}
	}
}

// newProbe returns a Produce request that cannot be stored. A broker checks the ACLs before the records.
func newProbe(d *delivery) *lookup {
	b, records := d.batch, []byte{}
	if d.pipeline.broker.ClosesOnEmptyRecords() { // a wrong CRC is the last resort, as operators watch the count of those
		records = (&kmsg.RecordBatch{Length: 49, Magic: 2, ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1}).AppendTo(nil)
	}
	return &lookup{of: b.of, offloading: d, request: &kmsg.ProduceRequest{
		Version: max(b.of.request.Version, bridgeVersion), Acks: 1, TimeoutMillis: b.of.request.TimeoutMillis,
		Topics: []kmsg.ProduceRequestTopic{{
			Topic: b.name.Topic, TopicID: b.name.TopicID, Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: b.name.Index, Records: records}},
		}},
	}}
}

func (d *delivery) takeProbe(resp *kmsg.ProduceResponse, now time.Time) {
	code := kerr.UnknownServerError.Code
	if len(resp.Topics) == 1 && len(resp.Topics[0].Partitions) == 1 {
		code = resp.Topics[0].Partitions[0].ErrorCode
	}
	if code == kerr.CorruptMessage.Code {
		code = kerr.InvalidRecord.Code
	}
	d.pipeline.noteThrottle(resp.ThrottleMillis, now)
	if d.pipeline.permits.note(d.batch.topic, code, now); !errcode.Authorized(code) {
		d.denied(code, "the check that the client may write")
	}
}

// newIDLookup asks for the id of a batch's topic. WRITE on a topic implies the right to.
func newIDLookup(d *delivery) *lookup {
	topics := []kmsg.MetadataRequestTopic{{Topic: &d.batch.topic.Name}}
	return &lookup{of: d.batch.of, offloading: d, request: &kmsg.MetadataRequest{Version: d.pipeline.broker.MetadataWithIDs, Topics: topics}}
}

func (d *delivery) takeID(resp *kmsg.MetadataResponse) {
	switch {
	case len(resp.Topics) != 1:
		d.denied(kerr.UnknownServerError.Code, "Metadata")
	case resp.Topics[0].ErrorCode != 0:
		d.denied(resp.Topics[0].ErrorCode, "Metadata")
	default:
		d.identified(resp.Topics[0].TopicID)
	}
}
