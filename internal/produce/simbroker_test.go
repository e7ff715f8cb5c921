package produce_test

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/errcode"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

type simPartition struct {
	topic string
	index int32
}

// partitions are those that a client may write to. A topic's id starts with its name.
var partitions = []simPartition{{"events", 0}, {"events", 1}, {"orders", 0}}

func topicID(topic string) (id [16]byte) {
	copy(id[:], topic)
	return id
}

func topicName(name string, id [16]byte) string {
	return name + string(bytes.TrimRight(id[:], "\x00"))
}

// partitionAt returns a partition's place in partitions.
func partitionAt(name string, id [16]byte, index int32) int {
	return slices.Index(partitions, simPartition{topicName(name, id), index})
}

// simBroker handles one request of a connection at a time, as Kafka does.
type simBroker struct {
	*world
	logs []*simLog
	// These wait for the next batch, and the next Produce request.
	nextAppend   fault
	nextThrottle time.Duration
	// expires is true once it drops, before each append, the producers whose last timestamp is ten minutes old.
	expires bool
	// loweredAt is when the proxy could last have heard of a limit that has been lowered since.
	loweredAt time.Time
	// rejectedAcks0 is true once it has closed a connection on a batch with acks=0, which loses those behind it.
	rejectedAcks0 bool
}

type simLog struct {
	k.Log
	// deleted holds the records of the topic's earlier lives.
	deleted [][]k.Record
	// unsplit holds the first value of each batch that arrived whole, by its range.
	unsplit map[batchRange][]string
	// misleading holds, above all, the late sends: those that reached the broker after the client had given their sequence
	// numbers to other records, where no echoed timestamp shows that.
	misleading []misleadingSend
}

// misleadingSend is unheralded if no other process could have learned of it from the journal, or from an authorized connection.
type misleadingSend struct {
	batchRange
	unheralded bool
}

type batchRange struct {
	k.Producer
	count int
}

// noteMisleading notes the sends under which a known limit can strike.
func (b *simBroker) noteMisleading(at int, data []byte, resp k.Response, late, unheralded bool) {
	sent, _ := k.Decode(data)
	b.resolve(at, sent.Records)
	log, r := b.logs[at], batchRange{*sent.Producer, len(sent.Records)}
	if late && (b.noEcho || b.appendTime != 0 || b.configsDenied || !b.client.distinctTimestamps) {
		log.misleading = append(log.misleading, misleadingSend{r, unheralded})
	}
	// Where no entry tells of a send, an echo is proof; and other records can have the same timestamp.
	if unknown := b.journal.troubled || b.lives > 1 && len(log.unsplit[r]) > 0; unknown && resp.LogAppendTime == sent.Records[r.count-1].Timestamp && !log.holds(sent.Records) {
		log.misleading = append(log.misleading, misleadingSend{r, true})
	}
}

func (b *simBroker) newLog() k.Log {
	return k.Log{StrictStart: b.strictStart, AppendTime: b.appendTime, NoEcho: b.noEcho}
}

// holds reports whether the records are in the log, in order, or were when the topic was deleted.
func (l *simLog) holds(records []k.Record) bool {
	for _, log := range append(l.deleted, l.Records) {
		for _, r := range log {
			if len(records) > 0 && bytes.Equal(r.Value, records[0].Value) {
				records = records[1:]
			}
		}
	}
	return len(records) == 0
}

// mistook reports whether the broker was misled as it can be without a proxy: by two unsplit batches with the same range,
// or by a late send under a batch's sequence numbers. Only between pieces does the journal prevent the latter.
func (l *simLog) mistook(b *k.Batch) bool {
	if b.Producer == nil {
		return false
	}
	unsplit := l.unsplit[batchRange{*b.Producer, len(b.Records)}]
	return len(unsplit) > 1 || slices.ContainsFunc(l.misleading, func(late misleadingSend) bool {
		at := (late.Sequence - b.Producer.Sequence) & math.MaxInt32
		return late.Epoch == b.Producer.Epoch && int(at)+late.count <= len(b.Records) && (late.unheralded || len(unsplit) > 0 || len(l.unsplit[late.batchRange]) > 0)
	})
}

// handle returns the response to a request, or nil if there is none.
func (b *simBroker) handle(c *simConn, sent simSend) kmsg.Response {
	switch req := sent.Request.(type) {
	case *kmsg.MetadataRequest:
		resp := &kmsg.MetadataResponse{Version: req.Version}
		for _, t := range req.Topics {
			if t.Topic == nil {
				t.Topic = new(topicName("", t.TopicID))
			} else {
				t.TopicID = topicID(*t.Topic)
				t.TopicID[15] = b.offload.topicLife
			}
			resp.Topics = append(resp.Topics, kmsg.MetadataResponseTopic{Topic: t.Topic, TopicID: t.TopicID})
		}
		return resp
	case *kmsg.DescribeConfigsRequest:
		return describeConfigs(req, b.limit, b.appendTime != 0, b.configsDenied || !c.authorized)
	case *kmsg.ListOffsetsRequest:
		return k.ListEnds(req, func(topic string, index int32) *k.Log {
			if !c.authorized && c.number%2 == 0 { // the others may describe the topic, but not write to it
				return nil
			}
			return &b.logs[partitionAt(topic, [16]byte{}, index)].Log
		})
	case *kmsg.ProduceRequest:
		return b.produce(c, sent, req)
	case *kmsg.EndTxnRequest:
		for _, r := range sent.of.ends {
			r.ended = true
		}
	}
	return sent.Request.ResponseKind()
}

// describeConfigs responds for topics that all have the same configs.
func describeConfigs(req *kmsg.DescribeConfigsRequest, limit int, logAppendTime, denied bool) kmsg.Response {
	resp := &kmsg.DescribeConfigsResponse{Version: req.Version}
	timestamps := "CreateTime"
	if logAppendTime {
		timestamps = "LogAppendTime"
	}
	for _, asked := range req.Resources {
		resource := kmsg.DescribeConfigsResponseResource{ResourceName: asked.ResourceName, Configs: []kmsg.DescribeConfigsResponseResourceConfig{
			{Name: "max.message.bytes", Value: new(strconv.Itoa(limit))}, {Name: "message.timestamp.type", Value: &timestamps},
		}}
		if denied {
			resource.ErrorCode, resource.Configs = kerr.TopicAuthorizationFailed.Code, nil
		}
		resp.Resources = append(resp.Resources, resource)
	}
	return resp
}

func (b *simBroker) produce(c *simConn, sent simSend, req *kmsg.ProduceRequest) kmsg.Response {
	b.require(req.Version >= 3, "an old Produce version reached the broker")
	b.require(b.maxRequestSize == 0 || len(sent.Frame)+4 <= b.maxRequestSize || b.mode != "split", "a request is over --max-request-size")
	b.require(!sent.hasPiece || !sent.of.ended || c.closed, "a piece arrived after its transaction had ended")
	if !c.authorized && b.IntN(2) == 0 { // as for a client that has not authenticated
		c.close()
		return nil
	}
	if isProbe(req) {
		return b.probe(c, req)
	}
	failed := false
	resp := k.RespondToEach(req, func(t kmsg.ProduceRequestTopic, p kmsg.ProduceRequestTopicPartition) k.Response {
		at := partitionAt(t.Topic, t.TopicID, p.Partition)
		entry := k.Rejection(kerr.TopicAuthorizationFailed)
		if c.authorized {
			log, of := b.logs[at], sent.of.batches[at]
			end := len(log.Records)
			entry = b.append(log, p.Records, of)
			if b.resolve(at, log.Records[end:]); b.client.reusesSequences {
				b.noteMisleading(at, p.Records, entry, b.client.hasReused(at, of), bytes.Equal(p.Records, of.data) || !c.hasWritten[at])
			}
			c.hasWritten[at] = c.hasWritten[at] || errcode.Authorized(entry.ErrorCode)
		}
		b.note(func() string { return fmt.Sprint("        broker: ", c, " ", describe(at, p.Records, entry)) })
		failed = failed || entry.ErrorCode != 0
		return entry
	})
	if req.Acks == 0 {
		if failed {
			b.require(b.guarantee == honest || sent.at.Sub(b.loweredAt) < time.Second, "acks=0 was sent on stale knowledge")
			b.rejectedAcks0 = true
			c.close()
			c.toBroker = nil
		}
		return nil
	}
	if b.nextThrottle > 0 {
		resp.ThrottleMillis, c.mutedUntil, b.nextThrottle = int32(b.nextThrottle.Milliseconds()), b.clock.Add(b.nextThrottle), 0
	}
	return resp
}

func (b *simBroker) append(log *simLog, data []byte, of *sentBatch) k.Response {
	if of.Producer != nil && bytes.Equal(data, of.data) {
		key := batchRange{*of.Producer, len(of.Records)}
		log.unsplit[key] = slices.Compact(append(log.unsplit[key], string(of.Records[0].Value)))
	}
	if b.expires {
		log.ExpireProducers(b.clock.Add(-10 * time.Minute).UnixMilli())
	}
	f := b.nextAppend
	if b.nextAppend = ""; f == "" || len(data) > b.limit {
		return log.Append(data, b.limit)
	}
	switch f {
	case errorAfterAppend:
		if resp := log.Append(data, b.limit); resp.ErrorCode != 0 {
			return resp
		}
		return k.Rejection([]*kerr.Error{kerr.RequestTimedOut, kerr.NotEnoughReplicasAfterAppend, kerr.NotLeaderForPartition}[b.IntN(3)])
	case permanentError:
		return k.Rejection(kerr.InvalidRecord)
	default:
		return k.Rejection([]*kerr.Error{kerr.NotEnoughReplicas, kerr.NotLeaderForPartition}[b.IntN(2)])
	}
}

func describe(partition int, data []byte, resp k.Response) string {
	b, _ := k.Decode(data)
	message := ""
	if resp.ErrorMessage != nil {
		message = *resp.ErrorMessage
	}
	return fmt.Sprintf("partition %d, %v, %d records from %x in %d bytes: error %d, offset %d, time %d %s",
		partition, b.Producer, len(b.Records), b.Records[0].Value[:3], len(data), resp.ErrorCode, resp.BaseOffset, resp.LogAppendTime, message)
}
