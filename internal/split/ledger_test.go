package split_test

import (
	"testing"
	"time"

	k "github.com/batchfit/batchfit/internal/kafkatest"
	"github.com/batchfit/batchfit/internal/split"
)

func TestLedgerIsBoundedAndExpires(t *testing.T) {
	ledger := split.NewLedger(100)
	producer, stranger := ledger.NewSession(), ledger.NewSession()
	send := func(session *split.Session, id int64) *split.Parcel {
		parcel := parcelOf(k.Batch{Magic: 2, Producer: &k.Producer{ID: id}, Records: k.Noise(1, 1, 1)}.Encode(), now)
		session.Sending(parcel)
		return parcel
	}
	for id := range int64(1000) {
		producer.Answered(send(producer, id), &split.Answer{})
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
