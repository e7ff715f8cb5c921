package ledger_test

import (
	"runtime"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

var now = time.UnixMilli(1_700_000_000_000)

func batch(producerID int64, sequence int32, count int, crc uint32) *ledger.PartitionBatch {
	return &ledger.PartitionBatch{Partition: ledger.Partition{Topic: "events"}, Batch: protocol.Batch{ProducerID: producerID, Sequence: sequence, Count: count, CRC: crc}, ReadAt: now}
}

// send sends a batch whole, and reports whether a success at an offset is final.
func send(session *ledger.Session, b *ledger.PartitionBatch, offset int64) bool {
	session.Sending(b, 0)
	return session.Forwarded(b, &errcode.Response{BaseOffset: offset, LogAppendTime: -1})
}

// planOf returns a new delivery's plan, with pieces of so many records.
func planOf(session *ledger.Session, b *ledger.PartitionBatch, records int) *ledger.Plan {
	plan := ledger.Plan{InOrder: true}
	for from := 0; from < b.Count; from += records {
		plan.Pieces = append(plan.Pieces, ledger.Attempt{Range: b.Range(from, from+records), Content: ledger.Content{CRC: b.CRC, Digest: uint64(b.CRC) + uint64(from), Piece: true}})
	}
	return session.Replan(b, nil, plan)
}

func authorized(l *ledger.Ledger) *ledger.Session {
	session := l.NewSession()
	session.Responded(batch(0, 0, 1, 0), 0)
	return session
}

func TestLedgerIsBoundedAndExpires(t *testing.T) {
	l := ledger.New(100)
	producer, stranger := authorized(l), l.NewSession()
	for id := range int64(1000) {
		send(producer, batch(id, 0, 1, 1), 0)
	}
	k.Equal(t, "producers", l.Len(), 100)
	for id := range int64(1000) {
		stranger.Sending(batch(1000+id, 0, 1, 1), 0)
	}
	k.Equal(t, "producers, with those of unauthorized connections apart", l.Len(), 111)
	k.Equal(t, "evictions", l.Evictions(), 900)

	l.Expire(now.Add(ledger.Retention))
	k.Equal(t, "producers at the end of their retention", l.Len(), 111)
	l.Expire(now.Add(ledger.Retention + time.Second))
	k.Equal(t, "producers after it", l.Len(), 0)
}

func heapBytes() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestLedgerTakesAKibibyteForEachProducerHoweverMuchIsInDoubt(t *testing.T) {
	const capacity = 20_000
	for name, use := range map[string]func(*ledger.Session, int64){
		"five batches in flight": func(session *ledger.Session, id int64) {
			for i := range int32(12) {
				if session.Sending(batch(id, i, 1, 1), 0); i >= 4 {
					session.Forwarded(batch(id, i-4, 1, 1), &errcode.Response{BaseOffset: int64(i)})
				}
			}
		},
		"many long plans": func(session *ledger.Session, id int64) {
			for crc := range uint32(3) {
				b := batch(id, 0, ledger.MaxPlanPieces, crc)
				_, _ = session.WriteAhead(b, planOf(session, b, 1), now)
			}
		},
	} {
		before, l := heapBytes(), ledger.New(capacity)
		producer, stranger := authorized(l), l.NewSession()
		for id := range int64(2 * capacity) {
			use(producer, id)
			stranger.Sending(batch(2*capacity+id, 0, 1, 1), 0)
		}
		took := heapBytes() - before
		t.Logf("%s: %d producers in %d KiB", name, l.Len(), took>>10)
		k.Equal(t, name+" is within the bound", took <= capacity<<10+2<<20, true)
	}
}

func TestRangeInDoubtIsNotTrustedEvenIfTheBrokerEchoesNothing(t *testing.T) {
	session := ledger.New(1).NewSession()
	k.Equal(t, "the first batch is stored", send(session, batch(1, 0, 40, 1), 0), true)
	halfSent, other := batch(1, 40, 40, 2), batch(1, 40, 4, 3)
	_, err := session.WriteAhead(halfSent, planOf(session, halfSent, 4), now)
	k.Must(t, err)
	k.Equal(t, "final", send(session, other, 40), false)
	owns := func(_ ledger.Range, c ledger.Content) bool { return c.CRC == other.CRC }
	k.Equal(t, "believed", session.History(other, nil).Believes(other.Whole(), &errcode.Response{BaseOffset: 40, LogAppendTime: -1}, 0, ledger.UnknownTimestamps, owns), false)
}

func TestAStrangersTimestampDoesNotMakeAnEchoTheBatchsOwn(t *testing.T) {
	l := ledger.New(10)
	own, strangers := batch(1, 0, 5, 111), batch(1, 0, 5, 222)
	own.MaxTimestamp, strangers.MaxTimestamp = 3000, 1000
	l.NewSession().Sending(strangers, 0)
	history, owns := authorized(l).History(own, nil), func(_ ledger.Range, c ledger.Content) bool { return c.CRC == own.CRC }
	for echo, want := range map[int64]bool{2000: false, 3000: true, 1000: true} { // the last as when KafkaJS has renewed its timestamps
		k.Equal(t, "believed", history.Believes(own.Whole(), &errcode.Response{BaseOffset: 4, LogAppendTime: echo}, 10, ledger.UnknownTimestamps, owns), want)
	}
}
