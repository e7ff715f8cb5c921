package ledger_test

import (
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

var now = time.UnixMilli(1_700_000_000_000)

func batch(producerID int64, sequence int32, count int, crc uint32) *ledger.PartitionBatch {
	return &ledger.PartitionBatch{Batch: protocol.Batch{ProducerID: producerID, Sequence: sequence, Count: count, CRC: crc}, ReadAt: now}
}

// send sends a batch whole, and returns what becomes of a success at an offset.
func send(session *ledger.Session, b *ledger.PartitionBatch, offset int64) errcode.Response {
	resp := errcode.Response{BaseOffset: offset, LogAppendTime: -1}
	session.Sending(b, b.Whole())
	session.RespondedWhole(b, b.Whole(), &resp, false)
	return resp
}

func TestLedgerIsBoundedAndExpires(t *testing.T) {
	l := ledger.New(100)
	producer, stranger := l.NewSession(), l.NewSession()
	for id := range int64(1000) {
		send(producer, batch(id, 0, 1, 1), 0)
	}
	k.Equal(t, "producers", l.Len(), 100)
	for id := range int64(1000) {
		b := batch(1000+id, 0, 1, 1)
		stranger.Sending(b, b.Whole())
	}
	k.Equal(t, "producers, with those of unauthorized connections apart", l.Len(), 111)

	l.Expire(now.Add(ledger.Retention))
	k.Equal(t, "producers at the end of their retention", l.Len(), 111)
	l.Expire(now.Add(ledger.Retention + time.Second))
	k.Equal(t, "producers after it", l.Len(), 0)
}

func TestRangeInDoubtIsNotTrustedEvenIfTheBrokerEchoesNothing(t *testing.T) {
	session := ledger.New(1).NewSession()
	k.WantCode(t, send(session, batch(1, 0, 40, 1), 0), nil)
	halfSent := batch(1, 40, 40, 2)
	session.Sending(halfSent, ledger.Attempt{Range: halfSent.Range(0, 4), Content: ledger.Content{CRC: 2, Digest: 7, Piece: true}})
	k.WantCode(t, send(session, batch(1, 40, 4, 3), 40), kerr.OutOfOrderSequenceNumber)
}
