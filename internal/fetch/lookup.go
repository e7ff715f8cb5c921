package fetch

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
)

// This file asks the broker what a response does not say: a topic's id or name, and the headers that it left out.

const (
	// idLife is how long a topic's id is believed. The topic may be deleted and created again.
	idLife      = 10 * time.Second
	maxTopicIDs = 16
)

var errLeftOut = errors.New("the response leaves it out")

// topicIDs holds the latest lookups by name.
type topicIDs map[string]topicID

type topicID struct {
	id      [16]byte
	askedAt time.Time
}

// owns reports whether an entry's object is one of its topic's. Otherwise it gives the entry its result.
func (w *resolution) owns(e *entry) bool {
	topic, object := e.of.topic, e.stub.Object
	var err error
	switch {
	case object.Cluster != stub.ClusterFolder(topic.ClusterID):
	case object.ByName() && topic.Name == "":
		topic.Name, err = w.nameOf(topic.ID)
	case !object.ByName() && topic.Name != "" && w.broker.MetadataWithIDs > 0:
		if topic.ID, err = w.idOf(topic.Name, w.startedAt.Add(-idLife)); err == nil && !topic.Owns(object) {
			topic.ID, err = w.idOf(topic.Name, w.startedAt)
		}
	}
	switch {
	case err != nil:
		e.result, e.cause = observe.StubUnreachable, fmt.Sprintf("asking the broker for the topic's Metadata: %v", err)
	case !topic.Owns(object):
		w.miss(e, "the stub names an object of another topic or cluster")
		e.flaw = observe.OtherTopic
	}
	e.isOwned = e.result == ""
	return e.isOwned
}

func (w *resolution) idOf(name string, since time.Time) ([16]byte, error) {
	if known := w.topics[name]; !known.askedAt.Before(since) {
		return known.id, nil
	}
	now := time.Now()
	topic, err := w.metadataOf(kmsg.MetadataRequestTopic{Topic: &name})
	if err == nil {
		if w.topics == nil || len(w.topics) >= maxTopicIDs {
			w.topics = topicIDs{}
		}
		w.topics[name] = topicID{topic.TopicID, now}
	}
	return topic.TopicID, err
}

func (w *resolution) nameOf(id [16]byte) (string, error) {
	if topic, named := w.shared.Topics.TopicByID(id); named {
		return topic.Name, nil
	}
	topic, err := w.metadataOf(kmsg.MetadataRequestTopic{TopicID: id})
	if err != nil || topic.Topic == nil {
		return "", cmp.Or(err, errLeftOut)
	}
	return *topic.Topic, nil
}

func (w *resolution) metadataOf(topic kmsg.MetadataRequestTopic) (described kmsg.MetadataResponseTopic, err error) {
	var resp kmsg.MetadataResponse
	if err := w.ask(&kmsg.MetadataRequest{Version: w.broker.MetadataWithIDs, Topics: []kmsg.MetadataRequestTopic{topic}}, &resp); err != nil || len(resp.Topics) != 1 {
		return described, cmp.Or(err, errLeftOut)
	}
	w.shared.Topics.NameAll(&resp)
	return resp.Topics[0], kerr.ErrorForCode(resp.Topics[0].ErrorCode)
}

// askForStored fetches a message again, at a version that has its headers.
func (w *resolution) askForStored(e *entry) {
	req, partition := kmsg.NewPtrFetchRequest(), kmsg.NewFetchRequestTopicPartition()
	partition.Partition, partition.FetchOffset, partition.PartitionMaxBytes = e.of.Partition, e.offset(), 1 // a first batch comes whole
	req.Version, req.MaxBytes, req.Topics = firstWithHeaders, 1, []kmsg.FetchRequestTopic{{Topic: e.of.topic.Name, Partitions: []kmsg.FetchRequestTopicPartition{partition}}}
	var resp kmsg.FetchResponse
	var stored []byte
	w.memory.Take(len(e.batch) + stub.MaxBytes) // for the same batch with its headers
	defer w.memory.Give(len(e.batch) + stub.MaxBytes)
	err := w.ask(req, &resp)
	if err == nil && len(resp.Topics) == 1 && len(resp.Topics[0].Partitions) == 1 {
		err = kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode)
		stored, _ = stub.NextBatch(resp.Topics[0].Partitions[0].RecordBatches)
	}
	switch {
	case err != nil, stored == nil:
		e.result, e.cause = observe.StubUnreachable, fmt.Sprintf("fetching the stub's headers from the broker: %v", cmp.Or(err, errLeftOut))
	case stub.Offset(stored) > e.offset(): // compaction has just removed it, so the consumer's next Fetch will not have it
		e.skipped = true
	default:
		if w.readStub(e, stored); e.isOpen() {
			e.stored = append([]byte(nil), stored...)
			w.memory.Take(len(stored))
		} else {
			e.stored = e.batch
		}
	}
}
