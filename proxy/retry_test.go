package proxy_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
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

// halfStore leaves the first 18 records of a batch stored, and returns other records under the same sequence numbers. Their
// fourth piece starts just where the broker expects the next.
func halfStore(t *testing.T, broker *k.Broker, client *k.Client) (others k.Batch) {
	t.Helper()
	broker.OnProduce(3, func(e *k.Exchange) { e.Reject(kerr.InvalidRecord) })
	k.WantCode(t, client.Produce(topic, idempotent(large(1), 0)), kerr.InvalidRecord)
	return idempotent(k.Uncompressed(k.Noise(2, 36, 1500)), 0)
}

func TestNoPieceOfOtherRecordsIsAppendedBehindAHalfStoredBatch(t *testing.T) {
	broker, _, client := start(t)
	k.WantCode(t, client.Produce(topic, halfStore(t, broker, client)), kerr.OutOfOrderSequenceNumber)
	k.Equal(t, "records", len(broker.Stored(topic, 0).Records), 18)
}

func TestPlannedPiecesAreNotTakenAsStoredWhereOtherRecordsMayBe(t *testing.T) {
	broker, p, client := start(t)
	withoutEcho(broker)
	k.WantCode(t, client.Produce(topic, idempotent(large(1), 0)), nil)
	batch, others := idempotent(large(2), 45), idempotent(k.Uncompressed(k.Noise(3, 18, 10)), 45)
	other := p.Dial()
	k.WantCode(t, other.Produce(topic, k.Batch{Magic: 2, Producer: &k.Producer{ID: 8}, Records: small(4).Records}), nil) // it may write
	planned := k.NewGate(t)
	broker.Script(func(e *k.Exchange) {
		switch {
		case e.Key == kmsg.Produce && e.Nth == 7: // the batch's first piece, with all five planned
			planned.Hold()
		case e.Key == kmsg.Produce && e.Nth == 8:
			loseResponse(e)
		}
	})
	client.Send(k.Produce(topic, batch))
	<-planned.Reached
	other.Send(k.Produce(topic, others))
	other.WantClosed()
	k.WantCode(t, p.Dial().Produce(topic, batch), kerr.OutOfOrderSequenceNumber)
	k.Equal(t, "records", len(broker.Stored(topic, 0).Records), 45+5+18)
}

func TestPieceThatAnEarlierProbeAppendedProvesNothingOfThoseBeforeIt(t *testing.T) {
	broker, _, client := start(t)
	others, restarted := halfStore(t, broker, client), proxytest.Start(t, broker.Addr())
	broker.OnProduce(3+4, loseResponse)
	first := restarted.Dial()
	first.Send(k.Produce(topic, others))
	first.WantClosed()
	k.Equal(t, "records", len(broker.Stored(topic, 0).Records), 24)
	k.WantCode(t, restarted.Dial().Produce(topic, others), kerr.OutOfOrderSequenceNumber)
}

func TestPieceInDoubtThatHasGrownIsNotSentOverTheRequestLimit(t *testing.T) {
	broker, p, client := start(t, requestLimit)
	broker.OnProduce(2, loseResponse)
	batch := idempotent(k.Uncompressed(k.Noise(1, 1500, 10)), 0)
	client.Send(k.Produce(topic, batch))
	client.WantClosed()
	for i := range batch.Records {
		batch.Records[i].Timestamp += int64(i) << 20 // each takes more bytes
	}
	k.WantCode(t, p.Dial().Produce(topic, batch), nil)
	wantStored(t, broker, batch)
	for _, sent := range broker.Requests(kmsg.Produce) {
		k.Equal(t, "within the limit", len(sent.Frame)+4 <= 8000, true)
	}
}

func TestRetryOnANewConnectionTakesTheDeliveryOver(t *testing.T) {
	broker, p, old := start(t)
	batch := idempotent(twelvePieces(1), 0)
	// Each connection is held at a piece until the other has had its turn.
	oldPiece, retryPiece := k.NewGate(t), k.NewGate(t)
	broker.Script(func(e *k.Exchange) {
		switch {
		case e.Key == kmsg.Produce && e.Nth == 2:
			oldPiece.Hold()
		case e.Key == kmsg.Produce && e.Nth == 5:
			oldPiece.Open()
			retryPiece.Hold()
		}
	})
	old.Send(k.Produce(topic, batch))
	<-oldPiece.Reached
	retry := p.Dial()
	retry.Send(k.Produce(topic, batch))
	k.WantCode(t, old.Response(), kerr.RequestTimedOut)
	retryPiece.Open()
	k.WantCode(t, retry.Response(), nil)
	wantStored(t, broker, batch)
}

func TestEarlierAttemptThatIsStoredWholeAfterTheRetryWasRejectedIsRecognised(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, first *k.Client) {
		denyConfigs(broker)
		broker.Script(func(e *k.Exchange) {
			switch {
			case e.Key == kmsg.Produce && e.Nth == 1: // the first attempt is slow, and meets a raised limit
				time.Sleep(2 * time.Second)
				setLimit(broker, 100_000)
				loseResponse(e)
			case e.Key == kmsg.Produce && e.Nth == 3: // the retry's first piece
				time.Sleep(2 * time.Second)
			}
		})
		batch := idempotent(large(1), 0)
		first.Send(k.Produce(topic, batch))
		time.Sleep(time.Second)
		k.WantCode(t, p.Dial().Produce(topic, batch), nil)
		wantStored(t, broker, batch)
	})
}

func TestRetryOfABatchThatATruncationTookIsNotAcknowledged(t *testing.T) {
	broker, p, client := start(t)
	batches := []k.Batch{idempotent(small(1), 0), idempotent(small(2), 5), idempotent(small(3), 10), idempotent(large(4), 15)}
	for _, batch := range batches {
		k.WantCode(t, client.Produce(topic, batch), nil)
	}
	broker.Truncate(topic, 0, batches[0])
	for _, batch := range batches[2:] {
		k.WantCode(t, p.Dial().Produce(topic, batch), kerr.OutOfOrderSequenceNumber)
	}
}

func TestRetryIsRecognisedUnderANewEpochInARecreatedTopic(t *testing.T) {
	broker, p, client := start(t)
	withoutEcho(broker)
	for i := range int32(8) {
		k.WantCode(t, client.Produce(topic, idempotent(twelvePieces(1), 108*i)), nil)
	}
	broker.Truncate(topic, 0)
	batch := idempotent(twelvePieces(2), 0)
	batch.Producer.Epoch++
	broker.OnProduce(8*12+8, loseResponse)
	client.Send(k.Produce(topic, batch))
	client.WantClosed()
	k.WantCode(t, p.Dial().Produce(topic, batch), nil)
	wantStored(t, broker, batch)
}

func TestRecordsOfAnAbortedTransactionAreNotTakenAsStoredInTheNext(t *testing.T) {
	t.Parallel()
	transactional := func(id int64, batch k.Batch, renewed int64) k.Batch {
		batch.Producer = &k.Producer{ID: id, Transactional: true}
		for i := range batch.Records {
			batch.Records[i].Timestamp += renewed
		}
		return batch
	}
	for name, c := range map[string]struct {
		aborted, olderIsOpen bool
		renewed              int64
		want                 *kerr.Error
	}{
		"a retry":                                   {},
		"a retry with new timestamps":               {renewed: 5000},
		"a retry behind an open transaction":        {olderIsOpen: true},
		"the same batch after an abort":             {aborted: true, want: kerr.OutOfOrderSequenceNumber},
		"new timestamps behind an open transaction": {aborted: true, olderIsOpen: true, renewed: 5000, want: kerr.OutOfOrderSequenceNumber},
	} {
		for _, lost := range []int{1, 4} {
			t.Run(fmt.Sprint(name, ", piece ", lost), func(t *testing.T) {
				broker, p, client := start(t)
				direct := k.Dial(t, broker.Addr())
				if c.olderIsOpen {
					k.WantCode(t, direct.Produce(topic, transactional(8, small(1), 0)), nil)
				}
				broker.OnProduce(len(broker.Requests(kmsg.Produce))+lost, loseResponse)
				client.Send(k.Produce(topic, transactional(7, large(2), 0)))
				if client.WantClosed(); c.aborted { // as through another replica
					broker.EndTransaction(topic, 0, 7)
				}
				k.WantCode(t, p.Dial().Produce(topic, transactional(7, large(2), c.renewed)), c.want)
			})
		}
	}
}
