package proxy_test

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func twelvePieces(seed uint64) k.Batch { return k.Uncompressed(k.Noise(seed, 108, 1000)) }

func loseResponse(e *k.Exchange) {
	e.Handle()
	e.Hangup = true
}

func TestRetryWithRenewedTimestampsIsRecognised(t *testing.T) {
	broker, p, client := start(t)
	broker.OnProduce(8, loseResponse)
	batch := idempotent(twelvePieces(1), 0)
	client.Send(k.Produce(topic, batch))
	client.WantClosed()
	for i := range batch.Records {
		batch.Records[i].Timestamp += 30_000
	}
	k.WantCode(t, p.Dial().Produce(topic, batch), nil)
	wantStored(t, broker, batch)
}

func TestRetryOfAnUnsplitBatchThatPiecesPushedOutIsAcknowledgedWithItsOffset(t *testing.T) {
	broker, p, client := start(t)
	batches := []k.Batch{idempotent(small(1), 0), idempotent(small(2), 5), idempotent(twelvePieces(3), 10)}
	for _, batch := range batches {
		k.WantCode(t, client.Produce(topic, batch), nil)
	}
	retry := p.Dial()
	retry.Send(k.Produce(topic, batches[1]), k.Produce(topic, batches[2]))
	k.Equal(t, "offset", retry.Response().BaseOffset, 5)
	k.Equal(t, "offset", retry.Response().BaseOffset, 10)
	wantStored(t, broker, batches...)
}

func TestUnsplitBatchWithThePiecesRangeIsNotAcknowledged(t *testing.T) {
	broker, _, client := start(t)
	broker.OnProduce(3, func(e *k.Exchange) { e.Reject(kerr.InvalidRecord) })
	k.WantCode(t, client.Produce(topic, idempotent(large(1), 0)), kerr.InvalidRecord)
	k.WantCode(t, client.Produce(topic, idempotent(k.Uncompressed(k.Noise(2, 9, 10)), 0)), kerr.OutOfOrderSequenceNumber)
}

func TestConnectionThatMayNotWriteCannotSpoilAProducersRetry(t *testing.T) {
	broker, p, client := start(t)
	batch := idempotent(twelvePieces(1), 0)
	broker.OnProduce(8, loseResponse)
	client.Send(k.Produce(topic, batch))
	client.WantClosed()

	broker.Script(func(e *k.Exchange) { e.Hangup = e.Produce() != nil }) // as for a client that has not authenticated
	for i := range int32(40) {
		stranger := p.Dial()
		stranger.Send(k.Produce(topic, idempotent(large(uint64(i)+2), 9*(i%12))))
		stranger.WantClosed()
	}
	broker.Script(nil)
	k.WantCode(t, p.Dial().Produce(topic, batch), nil)
	wantStored(t, broker, batch)
}

func TestUnsplitBatchWithRenewedTimestampsIsAcknowledgedAtEveryRetry(t *testing.T) {
	broker, _, client := start(t)
	batch := idempotent(small(1), 0)
	for range 4 {
		k.WantCode(t, client.Produce(topic, batch), nil)
		for i := range batch.Records {
			batch.Records[i].Timestamp += 30_000
		}
	}
	wantStored(t, broker, batch)
}
