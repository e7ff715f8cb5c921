//go:build integration

package integration

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// contentsOf describes what an application gives a record. It tells null from empty.
func contentsOf(r *kgo.Record) string {
	return fmt.Sprintf("key %#v, %d bytes with SHA-256 %x, headers %#v", r.Key, len(r.Value), sha256.Sum256(r.Value), r.Headers)
}

// placeOf describes what the producer and the broker add to it.
func placeOf(r *kgo.Record) string {
	return fmt.Sprintf("offset %d, timestamp %d of type %d, producer %d, epoch %d, leader epoch %d, transactional %t", r.Offset, r.Timestamp.UnixMilli(),
		r.Attrs.TimestampType(), r.ProducerID, r.ProducerEpoch, r.LeaderEpoch, r.Attrs.IsTransactional())
}

// wantRestored compares what a consumer gets through the proxy with what was sent, and with what the broker has.
func (c cluster) wantRestored(p *proxytest.Proxy, topic string, sent []*kgo.Record) (consumed []*kgo.Record) {
	c.t.Helper()
	consumed, stored := c.readAt(p.Addr(), topic, 0), c.read(topic, 0)
	k.Equal(c.t, "records consumed", len(consumed), len(sent))
	k.Equal(c.t, "records stored", len(stored), len(sent))
	for i, r := range consumed {
		k.Equal(c.t, "the record", contentsOf(r), contentsOf(sent[i]))
		k.Equal(c.t, "its place", placeOf(r), placeOf(stored[i]))
		k.Equal(c.t, "a stub is stored for it", isStub(stored[i]), len(r.Value) >= overDefaultLimit)
	}
	return consumed
}

func TestOffloadedRecordKeepsItsKeyHeadersAndTimestamp(t *testing.T) {
	headers := []kgo.RecordHeader{{Key: "z", Value: []byte("first")}, {Key: "null"}, {Key: "z", Value: []byte("second")}, {Key: "", Value: []byte{}}, {Key: "a", Value: []byte{0, 255}}}
	onBoth(t, func(t *testing.T, c cluster) {
		p := proxytest.Start(t, c.Addr(), offloadTo(storeOf(t, "folder")))
		producer := c.largeProducer(p.Addr())
		for _, topicConfig := range []string{"compression.type=producer", "compression.type=gzip", "compression.type=lz4", "message.timestamp.type=LogAppendTime"} {
			topic, now := c.topic(topicConfig), time.Now()
			sent := []*kgo.Record{
				{Key: []byte("small"), Value: line(0, 100), Timestamp: now.Add(-2 * time.Second)},
				{Key: []byte("large"), Value: line(1, overDefaultLimit), Headers: headers, Timestamp: now.Add(-5 * time.Second)},
				{Key: []byte{}, Value: line(2, overDefaultLimit), Timestamp: now.Add(-time.Second)},
				{Value: line(3, overDefaultLimit), Headers: headers[1:2], Timestamp: now.Add(-4 * time.Second)},
				{Value: line(4, 100), Headers: headers, Timestamp: now.Add(-3 * time.Second)},
			}
			var created []int64
			for _, r := range sent {
				r.Topic, created = topic, append(created, r.Timestamp.UnixMilli())
			}
			k.Must(t, producer.ProduceSync(c.ctx(), sent...).FirstErr())
			for i, r := range c.wantRestored(p, topic, sent) {
				k.Equal(t, "the offset that the producer was told", sent[i].Offset, r.Offset)
				if topicConfig == "message.timestamp.type=LogAppendTime" {
					k.Equal(t, "the timestamp is the broker's", r.Attrs.TimestampType() == 1 && r.Timestamp.UnixMilli() >= now.UnixMilli(), true)
				} else {
					k.Equal(t, "timestamp", r.Timestamp.UnixMilli(), created[i])
				}
			}
		}
	})
}

func TestReadCommittedConsumerGetsCommittedLargeRecordsAndNoAbortedOne(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		version := map[bool]string{true: "1.1.1", false: "4.4.0"}[c.isOld()]
		p, topic := proxytest.Start(t, c.Addr(), offloadTo(storeOf(t, "topic"))), c.topic()
		producer := startDriver(t, java(t, version, "Produce"), p.Addr(), topic, "none", "transactional.id="+topic, "max.request.size=30000000").call("initTransactions")
		var committed [][]byte
		for i, end := range []string{"abortTransaction", "commitTransaction", "abortTransaction", "commitTransaction"} {
			values := [][]byte{line(3*i, 3_000_000), line(3*i+1, 1000), line(3*i+2, 3_000_000)}
			if producer.call("beginTransaction").send(values...).call("flush", end); end == "commitTransaction" {
				committed = append(committed, values...)
			}
		}
		producer.wantAcknowledged(12)

		// With the small fetch size, each response ends inside a transaction, and keeps its list of aborted ones.
		for _, fetchSize := range []string{"52428800", "4000000"} {
			consumer := startDriver(t, java(t, version, "Consume"), p.Addr(), topic, fmt.Sprint(len(committed)),
				"isolation.level=read_committed", "fetch.max.bytes="+fetchSize, "group.id="+topic+"-"+fetchSize)
			k.SameValues(t, consumer.finish().consumed(), committed)
		}
		c.wantStubs(topic, committed)
		k.SameValues(t, valuesOf(c.readAt(p.Addr(), topic, 0)), committed)
	})
}

func TestCompactedTopicGivesTheLatestLargeRecordOfEachKeyAfterCleaning(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	p := proxytest.Start(t, c.Addr(), offloadTo(storeOf(t, "folder")))
	topic, producer := c.topic("cleanup.policy=compact", "segment.ms=60000", "min.cleanable.dirty.ratio=0"), c.largeProducer(p.Addr())
	earlier := time.Now().Add(-time.Hour)
	var sent []*kgo.Record
	record := func(key string, size int) *kgo.Record {
		r := &kgo.Record{Topic: topic, Key: []byte(key), Timestamp: earlier, Headers: []kgo.RecordHeader{{Key: "size", Value: fmt.Append(nil, size)}}}
		if sent = append(sent, r); size > 0 {
			r.Value = line(len(sent), size)
		}
		return r
	}
	// The cleaner keeps a producer's last batch as an empty one, and this producer's is a stub.
	k.Must(t, c.largeProducer(p.Addr()).ProduceSync(c.ctx(), record("replaced", 3_000_000)).FirstErr())
	record("shrinks", 3_000_000)
	record("deleted", 3_000_000)
	record("grows", 100)
	kept := []*kgo.Record{record("stays", 3_000_000), record("replaced", 3_000_000), record("shrinks", 100), record("deleted", 0), record("grows", 3_000_000)}
	k.Must(t, producer.ProduceSync(c.ctx(), sent[1:]...).FirstErr())
	last := record("rolls the segment", 100)
	last.Timestamp, kept = time.Now(), append(kept, last)
	k.Must(t, producer.ProduceSync(c.ctx(), last).FirstErr())

	k.Eventually(t, "the log is cleaned", func() bool { return len(c.read(topic, 0)) == len(kept) })
	for i, r := range c.wantRestored(p, topic, kept) {
		k.Equal(t, "offset", r.Offset, kept[i].Offset)
		k.Equal(t, "timestamp", r.Timestamp.UnixMilli(), kept[i].Timestamp.UnixMilli())
	}
	k.SameValues(t, startDriver(t, java(t, "4.4.0", "Consume"), p.Addr(), topic, fmt.Sprint(len(kept))).finish().consumed(),
		slices.Replace(valuesOf(kept), 3, 4, []byte("null")))
}

func TestTopicThatIsCreatedAgainGetsObjectsOfItsOwn(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	p, topic := proxytest.Start(t, c.Addr(), offloadTo(storeOf(t, "folder"))), c.topic()
	// Both clients name topics, not their ids, and the producer stays connected.
	producer := p.Dial()
	for life := range uint64(2) {
		records := k.Noise(life, 1, 3_000_000)
		k.WantCode(t, c.produce(producer, topic, k.Uncompressed(records)), nil)
		k.Contains(t, string(c.wantStubs(topic, k.Values(records))[0].Value), "/"+stub.PrintID(c.describe(topic).TopicID)+"/")
		k.SameValues(t, valuesOf(c.readAt(p.Addr(), topic, 0)), k.Values(records))
		k.SameValues(t, k.Values(c.fetchOne(p.Dial(), topic, consumerReplicaID)), k.Values(records))

		_, err := c.Admin.DeleteTopic(c.ctx(), topic)
		k.Must(t, err)
		settle()
		_, err = c.Admin.CreateTopic(c.ctx(), 1, 1, nil, topic)
		k.Must(t, err)
		settle()
	}
}

const consumerReplicaID = -1

// fetchOne fetches, by the topic's name, a partition 0 that holds one batch.
func (c cluster) fetchOne(client *k.Client, topic string, replicaID int32) []k.Record {
	c.t.Helper()
	req, partition := kmsg.NewPtrFetchRequest(), kmsg.NewFetchRequestTopicPartition()
	partition.PartitionMaxBytes = 1 << 20
	req.Version, req.ReplicaID, req.MaxBytes = 12, replicaID, 50<<20
	req.Topics = []kmsg.FetchRequestTopic{{Topic: topic, Partitions: []kmsg.FetchRequestTopicPartition{partition}}}
	fetched := k.Ask[*kmsg.FetchResponse](client, req).Topics[0].Partitions[0]
	k.Must(c.t, kerr.ErrorForCode(fetched.ErrorCode))
	batch, err := k.Decode(fetched.RecordBatches)
	k.Must(c.t, err)
	return batch.Records
}

func TestFollowerThatFetchesThroughTheProxyGetsTheStub(t *testing.T) {
	t.Parallel()
	c := threeBrokers(t)
	topic, values := c.topic(), [][]byte{line(0, 3_000_000)}
	leader := c.describe(topic).Partitions[0].Leader
	p := proxytest.Start(t, c.Nodes[leader-1].Address, offloadTo(storeOf(t, "topic")))
	c.write(p.Addr(), topic, values)
	k.SameValues(t, k.Values(c.fetchOne(p.Dial(), topic, consumerReplicaID)), values)
	k.SameValues(t, k.Values(c.fetchOne(p.Dial(), topic, leader%3+1)), valuesOf(c.wantStubs(topic, values)))
}

func TestFirstRecordOfAConnectionIsOffloadedOnlyIfItMayWrite(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		folder, allowed, denied := storeOf(t, "folder"), c.topic(), c.topic()
		c.deny(denied, kadm.OpWrite)
		p, batch := proxytest.Start(t, c.Addr(), offloadTo(folder)), k.Uncompressed(k.Noise(1, 1, 3_000_000))
		client := p.Dial()
		k.WantCode(t, c.produce(client, denied, batch), kerr.TopicAuthorizationFailed)
		k.Equal(t, "objects", len(filesIn(t, folder)), 0)

		k.WantCode(t, c.produce(client, allowed, batch), nil)
		k.Equal(t, "offsets taken", c.end(allowed, 0), 1)
		k.SameValues(t, valuesOf(c.readAt(p.Addr(), allowed, 0)), k.Values(batch.Records))
		k.WantCode(t, c.produce(client, denied, batch), kerr.TopicAuthorizationFailed)
		k.Equal(t, "objects", len(filesIn(t, folder)), 1)
	})
}

func TestUserWithoutWritePutsNothingInTheStore(t *testing.T) {
	s := secureKafka(t)
	folder, allowed, denied, values := storeOf(t, "folder"), s.topic(), s.topic(), [][]byte{line(0, 3_000_000)}
	s.deny(denied, kadm.OpWrite)
	p := proxytest.Start(t, s.seed("SASL_PLAINTEXT"), offloadTo(folder))
	producer := s.largeProducer(p.Addr(), kgo.SASL(plain.Auth{User: "app", Pass: password}.AsMechanism()))
	k.Contains(t, fmt.Sprint(producer.ProduceSync(s.ctx(), toRecords(denied, 0, values)...).FirstErr()), "TOPIC_AUTHORIZATION_FAILED")
	k.Equal(t, "objects", len(filesIn(t, folder)), 0)

	k.Must(t, producer.ProduceSync(s.ctx(), toRecords(allowed, 0, values)...).FirstErr())
	s.wantStubs(allowed, values)
	k.Equal(t, "objects", len(filesIn(t, folder)), 1)
}
