package proxy_test

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestBatchThatFitsPassesByteForByte(t *testing.T) {
	broker, p, client := start(t)
	sent := client.Send(k.Produce(topic, small(1)))
	k.WantCode(t, client.Response(), nil)
	k.Equal(t, "the same bytes", bytes.Equal(broker.Requests(kmsg.Produce)[0].Frame, sent[4:]), true)
	k.Equal(t, "fit", p.Batches("fit"), 1)
}

func TestBatchOfExactlyTheLimitIsNotSplit(t *testing.T) {
	broker, p, client := start(t)
	batch := large(1)
	setLimit(broker, len(batch.Encode()))
	k.WantCode(t, client.Produce(topic, batch), nil)
	k.Equal(t, "fit", p.Batches("fit"), 1)

	setLimit(broker, len(batch.Encode())-1)
	k.WantCode(t, client.Produce("other", batch), nil)
	k.Equal(t, "pieces", p.Metric("batchfit_pieces_total"), 2)
}

func TestOversizedBatchIsSplitAtEveryProduceVersion(t *testing.T) {
	broker, p, client := start(t)
	var sent []k.Batch
	for version := range int16(14) {
		batch := large(uint64(version))
		batch.Magic = int8(min(max(version-1, 0), 2))
		req := k.Produce(topic, batch)
		req.Version, req.Topics[0].TopicID = version, broker.TopicID(topic)
		client.Send(req)
		response := client.Response()
		k.WantCode(t, response, nil)
		k.Equal(t, "offset", response.BaseOffset, int64(45*len(sent)))
		sent = append(sent, batch)
	}
	wantStored(t, broker, sent...)
	k.Equal(t, "split", p.Metric("batchfit_batches_total", `topic="events"`, `outcome="split"`), 14)
	k.Equal(t, "requests", len(broker.Requests(kmsg.Produce)), 14*5)
}

func TestPartitionsOfOneRequestAdvanceSideBySideAndGetOneResponse(t *testing.T) {
	broker, _, client := start(t)
	batches := []k.Batch{large(1), small(2), large(3)}
	resp := k.Ask[*kmsg.ProduceResponse](client, k.Produce(topic, batches...))
	k.Equal(t, "partitions in the response", len(resp.Topics[0].Partitions), 3)
	for i, response := range resp.Topics[0].Partitions {
		k.WantCode(t, response, nil)
		k.Equal(t, "partition", response.Partition, int32(i))
		k.SameValues(t, k.Values(broker.Stored(topic, int32(i)).Records), k.Values(batches[i].Records))
	}
	k.Equal(t, "requests", len(broker.Requests(kmsg.Produce)), 5)
}

func TestLaterRequestsDoNotOvertakePieces(t *testing.T) {
	broker, _, client := start(t)
	batches := []k.Batch{small(1), large(2), small(3), large(4), small(5)}
	for _, batch := range batches {
		client.Send(k.Produce(topic, batch), kmsg.NewPtrMetadataRequest())
	}
	for range batches {
		k.WantCode(t, client.Response(), nil)
		k.Receive[*kmsg.MetadataResponse](client)
	}
	wantStored(t, broker, batches...)
}

func TestErrorsOfPiecesNeverClaimThatNothingWasWritten(t *testing.T) {
	for _, c := range []struct {
		piece       int
		given, want *kerr.Error
	}{
		{1, kerr.NotLeaderForPartition, kerr.NotLeaderForPartition},
		{3, kerr.NotLeaderForPartition, kerr.RequestTimedOut},
		{3, kerr.NotEnoughReplicas, kerr.RequestTimedOut},
		{3, kerr.NotEnoughReplicasAfterAppend, kerr.NotEnoughReplicasAfterAppend},
		{3, kerr.CorruptMessage, kerr.InvalidRecord},
		{3, kerr.TopicAuthorizationFailed, kerr.TopicAuthorizationFailed},
	} {
		t.Run(fmt.Sprint(c.given.Message, " at piece ", c.piece), func(t *testing.T) {
			broker, _, client := start(t)
			broker.OnProduce(c.piece, func(e *k.Exchange) { e.Reject(c.given) })
			k.WantCode(t, client.Produce(topic, large(1)), c.want)
			k.Equal(t, "requests", len(broker.Requests(kmsg.Produce)), c.piece)
		})
	}
}

func TestRecordErrorsAreIndexedInTheClientsBatch(t *testing.T) {
	broker, _, client := start(t)
	broker.OnProduce(3, func(e *k.Exchange) {
		e.Reject(kerr.InvalidRecord)
		e.Responses().Topics[0].Partitions[0].ErrorRecords = []kmsg.ProduceResponseTopicPartitionErrorRecord{{RelativeOffset: 4}, {RelativeOffset: 1}}
	})
	req := k.Produce(topic, large(1))
	req.Version = 9
	client.Send(req)
	records := client.Response().ErrorRecords
	k.Equal(t, "indexes", fmt.Sprint(records[0].RelativeOffset, records[1].RelativeOffset), "19 22")
}

func TestBatchesBehindAHalfStoredOneAreToldToRetry(t *testing.T) {
	broker, _, client := start(t)
	broker.OnProduce(3, func(e *k.Exchange) { e.Reject(kerr.NotEnoughReplicas) })
	client.Send(k.Produce(topic, idempotent(large(1), 0)), k.Produce(topic, idempotent(small(2), 45)), k.Produce(topic, idempotent(large(3), 50)))
	for range 3 {
		k.WantCode(t, client.Response(), kerr.RequestTimedOut)
	}
	k.WantCode(t, client.Produce(topic, idempotent(small(4), 500)), kerr.OutOfOrderSequenceNumber)
}

func TestNothingIsStoredOfABatchThatIsSureToFail(t *testing.T) {
	spoil := func(change func(*k.Record)) []byte {
		batch := large(1)
		for i := range batch.Records {
			batch.Records[i].Key = []byte("key")
		}
		change(&batch.Records[40])
		return batch.Encode()
	}
	corrupt := spoil(func(*k.Record) {})
	corrupt[len(corrupt)-9] ^= 1
	for _, c := range []struct {
		cause string
		data  []byte
		want  *kerr.Error
	}{
		{"record 40 is too large even alone", spoil(func(r *k.Record) { r.Value = make([]byte, limit) }), kerr.MessageTooLarge},
		{"record 40 has no key", spoil(func(r *k.Record) { r.Key = nil }), kerr.InvalidRecord},
		{"record 40 has a timestamp", spoil(func(r *k.Record) { r.Timestamp = time.Now().Add(2 * time.Hour).UnixMilli() }), kerr.InvalidTimestamp},
		{"CRC", corrupt, kerr.CorruptMessage},
	} {
		t.Run(c.cause, func(t *testing.T) {
			broker, p, client := start(t)
			broker.Set(func(s *k.BrokerState) {
				s.Configs = map[string]string{"cleanup.policy": "compact", "message.timestamp.after.max.ms": "3600000"}
			})
			req := k.Produce(topic, small(0))
			req.Version, req.Topics[0].Partitions[0].Records = 9, c.data
			client.Send(req)
			response := client.Response()
			k.WantCode(t, response, c.want)
			k.Contains(t, *response.ErrorMessage, c.cause)
			wantStored(t, broker)
			p.WantLog(`"outcome":"unsplittable"`, c.cause)
		})
	}
}

func TestRecordsOfOthersBetweenPiecesAreCounted(t *testing.T) {
	broker, p, client := start(t)
	reached, open := gate(t, broker)
	client.Send(k.Produce(topic, large(1)))
	<-reached
	k.WantCode(t, p.Dial().Produce(topic, small(2)), nil)
	open()
	k.WantCode(t, client.Response(), nil)
	k.Equal(t, "interleaved", p.Metric("batchfit_interleaved_batches_total"), 1)
}

func TestOperatorsLimitHoldsBatchesBelowTheTopics(t *testing.T) {
	broker, p, client := start(t, func(c *config.Config) { c.Limit = 3000 })
	k.WantCode(t, client.Produce(topic, small(1)), nil)
	k.Equal(t, "batches stored", len(broker.Stored(topic, 0).Sizes), 3)
	k.Equal(t, "limit", p.Metric("batchfit_topic_limit_bytes", `source="operator"`), 3000)
}
