package diagnosis

import (
	"fmt"
	"math"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// isTransient reports whether an error, or with 0 the lack of a response, passes by itself, so that clients retry.
// Before Kafka 2.4, CORRUPT_MESSAGE is also the error for a null key on a compacted topic.
func isTransient(code int16) bool {
	return code == 0 || errcode.Retriable(code) && code != kerr.CorruptMessage.Code
}

// optionsForError returns the ways to end an error whose cause is not size.
func (s *situation) optionsForError(code int16, t *trouble) []Option {
	topic, configs := observe.Printable(s.name), s.topic.configs
	brokersLog := step(inBroker, "look for the cause in the broker's log, at the finding's last_seen")
	if code == kerr.RequestTimedOut.Code && t.storeFailed {
		return []Option{repairStore()}
	}
	switch code {
	case 0:
		o := step(inBroker, "find out from the broker's log, and from batchfit's, why the connections end")
		if t.kind == oversized || t.kind == offloaded {
			return []Option{o, step(inClient, "raise the producer's request timeout, if it gives up before all pieces are stored")}
		}
		return []Option{o}
	case kerr.InvalidRecord.Code, kerr.CorruptMessage.Code:
		key := step(inApplication, "give every record a key, as "+topic+" is compacted")
		switch {
		case configs == nil:
			return []Option{step(inApplication, "give every record a key, if "+topic+" is compacted"), brokersLog}
		case configs.Compacted:
			return []Option{key, topicConfig("cleanup.policy", "delete").noting("The topic then drops records by age, whatever their keys.")}
		}
	case kerr.InvalidTimestamp.Code:
		return []Option{
			step(inApplication, "give the records timestamps "+s.timestampBounds()),
			topicConfig("message.timestamp.type", "LogAppendTime").noting("The broker then replaces every record's timestamp."),
		}
	case kerr.NotEnoughReplicas.Code, kerr.NotEnoughReplicasAfterAppend.Code:
		return []Option{
			step(inBroker, "bring back the replicas of "+topic+" that are not in sync"),
			topicConfig("min.insync.replicas", "1").noting("A record is then lost if its only broker fails."),
		}
	case kerr.TopicAuthorizationFailed.Code:
		return []Option{step(inBroker, fmt.Sprintf("add an ACL that allows %s Write on the topic %s", s.principal(t), topic))}
	case kerr.ClusterAuthorizationFailed.Code:
		return []Option{step(inBroker, fmt.Sprintf("add an ACL that allows %s IdempotentWrite on the cluster", s.principal(t)))}
	case kerr.TransactionalIDAuthorizationFailed.Code:
		return []Option{step(inBroker, fmt.Sprintf("add an ACL that allows %s Write on its transactional id", s.principal(t)))}
	case kerr.UnknownTopicOrPartition.Code, kerr.UnknownTopicID.Code:
		return []Option{step(inTopic, fmt.Sprintf("create %s with at least %s", topic, count(int(t.partition)+1, "partition", "partitions"))), step(inApplication, "correct the topic's name, or the partition")}
	case kerr.UnsupportedCompressionType.Code:
		if t.storedCodec != t.codec {
			return []Option{keepCodec()}
		}
		return offered(s.who.compressing(protocol.Gzip))
	case kerr.OutOfOrderSequenceNumber.Code, kerr.UnknownProducerID.Code:
		restart := step(inClient, "restart the producer, so that it gets a new producer id")
		if cause := s.cause(unfit, oversized); t.kind == failing && s.isCurrent(cause) && !s.isContained(cause) { // these were in flight behind it
			return s.optionsForBatches(cause)
		}
		if cause := s.find(offloaded); t.kind == failing && s.isCurrent(cause) && !cause.saved && cause.storeFailed {
			return []Option{repairStore()}
		}
		return []Option{restart}
	case kerr.InvalidProducerEpoch.Code, kerr.ProducerFenced.Code, kerr.InvalidTxnState.Code, kerr.InvalidProducerIDMapping.Code:
		return []Option{step(inClient, "restart the producer, with a transactional.id that no other producer has").noting("If its transaction timed out, raise transaction.timeout.ms too.")}
	case kerr.RequestTimedOut.Code, kerr.NotLeaderForPartition.Code, kerr.LeaderNotAvailable.Code, kerr.KafkaStorageError.Code:
		return []Option{step(inBroker, fmt.Sprintf("restore the leader and the replicas of partition %d of %s", t.partition, topic)).noting("Producers retry this error until their own timeout.")}
	}
	return []Option{brokersLog}
}

func (s *situation) principal(t *trouble) string {
	if t.user == "" {
		return "the client's principal"
	}
	return "User:" + observe.Printable(observe.Text(t.user))
}

func (s *situation) timestampBounds() string {
	var bounds []string
	if c := s.topic.configs; c != nil && c.MaxAgeMillis < math.MaxInt64 {
		bounds = append(bounds, fmt.Sprintf("at most %d ms behind", c.MaxAgeMillis))
	}
	if c := s.topic.configs; c != nil && c.MaxAheadMillis < math.MaxInt64 {
		bounds = append(bounds, fmt.Sprintf("at most %d ms ahead of", c.MaxAheadMillis))
	}
	if len(bounds) == 0 {
		bounds = []string{"close to"}
	}
	return "that are " + strings.Join(bounds, " and ") + " the broker's clock"
}
