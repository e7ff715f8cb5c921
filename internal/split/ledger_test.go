package split_test

import (
	"math"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/split"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestLedgerIsBoundedAndExpires(t *testing.T) {
	ledger := split.NewLedger(100)
	producer, stranger := ledger.NewSession(), ledger.NewSession()
	send := func(session *split.Session, id int64) *split.PartitionBatch {
		parcel := batchOf(k.Batch{Magic: 2, Producer: &k.Producer{ID: id}, Records: k.Noise(1, 1, 1)}.Encode(), now)
		session.Sending(parcel)
		return parcel
	}
	for id := range int64(1000) {
		producer.Responded(send(producer, id), &split.Response{})
	}
	k.Equal(t, "producers", ledger.Len(), 100)
	for id := range int64(1000) {
		send(stranger, 1000+id)
	}
	k.Equal(t, "producers, with those of strangers apart", ledger.Len(), 111)

	ledger.Expire(now.Add(split.Retention))
	k.Equal(t, "producers at the end of their retention", ledger.Len(), 111)
	ledger.Expire(now.Add(split.Retention + time.Second))
	k.Equal(t, "producers after it", ledger.Len(), 0)
}

// produce delivers an idempotent batch of 40 records, which takes ten pieces.
func produce(session *split.Session, log *k.Log, seed uint64, sequence int32) split.Response {
	batch := k.Batch{Magic: 2, Producer: &k.Producer{ID: 1, Sequence: sequence}, Records: k.Noise(seed, 40, 100)}
	return deliverIn(session, batch.Encode(), topicWithLimit(500), log, 500).Response
}

func TestRecordsOfADeletedTopicAreNotRespondedFromMemory(t *testing.T) {
	session := split.NewLedger(1).NewSession()
	var deleted, log k.Log
	k.WantCode(t, produce(session, &deleted, 1, 0), nil)
	k.WantCode(t, produce(session, &log, 2, 40), nil)
	k.WantCode(t, produce(session, &log, 1, 0), kerr.OutOfOrderSequenceNumber)
}

func TestRangesAreComparedAcrossTheWrap(t *testing.T) {
	session := split.NewLedger(1).NewSession()
	var log k.Log
	k.WantCode(t, produce(session, &log, 1, math.MaxInt32-39), nil)
	log = k.Log{}
	k.WantCode(t, produce(session, &log, 2, 0), nil)
	k.WantCode(t, produce(session, &log, 1, math.MaxInt32-39), kerr.OutOfOrderSequenceNumber)
}

func TestRangeInDoubtIsNotTrustedEvenIfTheBrokerEchoesNothing(t *testing.T) {
	session := split.NewLedger(1).NewSession()
	k.WantCode(t, produce(session, new(k.Log), 1, 0), nil)
	batch := k.Batch{Magic: 2, Producer: &k.Producer{ID: 1, Sequence: 40}, Records: k.Noise(2, 40, 100)}
	limit := topicWithLimit(500).Limit(now)
	_, size, _ := limit.Measure(batch.Encode(), room)
	pending := session.Deliver(batchOf(batch.Encode(), now), room)
	pending.Next(limit, size, now)
	pending.Close()

	batch.Records = k.Noise(3, 4, 100)
	other, response := batchOf(batch.Encode(), now), split.Response{BaseOffset: 40, LogAppendTime: -1}
	session.Sending(other)
	session.Responded(other, &response)
	k.WantCode(t, response, kerr.OutOfOrderSequenceNumber)
}
