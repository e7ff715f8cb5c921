package ledger_test

import (
	"errors"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// replica is a ledger with a journal in memory, which others may share.
type replica struct {
	*ledger.Ledger
	t       *testing.T
	entries *[][]byte
	read    int
	now     time.Time
	session *ledger.Session
}

var lives uint64

func newReplica(t *testing.T, entries *[][]byte, capacity int) *replica {
	r := &replica{Ledger: ledger.New(1), t: t, entries: entries, now: now}
	lives++
	r.UseJournal(ledger.JournalOptions{Shared: true, Retention: time.Hour, Capacity: capacity, Random: lives << 40})
	r.session = authorized(r.Ledger)
	r.finish(r.NextRound(true, now))
	return r
}

func (r *replica) finish(round *ledger.Round) {
	for i, position := range round.Loads {
		r.Loaded(round, i, (*r.entries)[position])
	}
	for *r.entries = append(*r.entries, round.Entries...); r.read < len(*r.entries); r.read++ {
		k.Must(r.t, r.Read(int64(r.read), (*r.entries)[r.read], now))
	}
	r.EndRound(round, nil)
}

// await does rounds for as long as a question has to wait.
func (r *replica) await(ask func() (*ledger.Wait, error)) error {
	for {
		if wait, err := ask(); wait == nil {
			return err
		}
		r.finish(r.NextRound(false, r.now))
	}
}

func (r *replica) writeAhead(session *ledger.Session, b *ledger.PartitionBatch) error {
	plan := planOf(session, b, 10)
	return r.await(func() (*ledger.Wait, error) { return session.WriteAhead(b, plan, now) })
}

func (r *replica) piecesInDoubt(b *ledger.PartitionBatch) int {
	k.Must(r.t, r.await(func() (*ledger.Wait, error) { return r.session.Load(b, time.Time{}, now) }))
	return len(r.session.History(b, nil).InDoubt)
}

func TestReplicaThatWritesSecondLearnsOfTheFirstAndWritesAgain(t *testing.T) {
	entries := new([][]byte)
	first, second := newReplica(t, entries, 0), newReplica(t, entries, 0)
	mine, theirs := batch(1, 0, 30, 1), batch(1, 0, 20, 2)
	plan := planOf(second.session, mine, 10)
	ask := func() (*ledger.Wait, error) { return second.session.WriteAhead(mine, plan, now) }
	_, _ = ask()
	overtaken := second.NextRound(false, now)
	k.Must(t, first.writeAhead(first.session, theirs))
	second.finish(overtaken)

	wait, _ := ask()
	k.Equal(t, "the overtaken entry does not count", wait != nil, true)
	k.Equal(t, "pieces that a third replica finds", newReplica(t, entries, 0).piecesInDoubt(mine), 2)
	k.Must(t, second.await(ask))
	k.Equal(t, "pieces that it finds after the second write", newReplica(t, entries, 0).piecesInDoubt(mine), 5)
}

func TestSplitProducerThatComesToAnOpenConnectionIsReadAfresh(t *testing.T) {
	entries := new([][]byte)
	first := newReplica(t, entries, 0)
	k.Must(t, first.writeAhead(first.session, batch(1, 0, 10, 1)))
	second := newReplica(t, entries, 0)
	k.Equal(t, "pieces on its first connection", second.piecesInDoubt(batch(1, 0, 10, 1)), 1)
	second.session = authorized(second.Ledger)
	k.Equal(t, "pieces of another producer", second.piecesInDoubt(batch(2, 0, 10, 1)), 0)
	b := batch(1, 10, 20, 2)
	k.Must(t, first.writeAhead(first.session, b))
	b.ReadAt, second.now = now.Add(time.Millisecond), now.Add(time.Millisecond)
	k.Equal(t, "pieces", second.piecesInDoubt(b), 2)
}

func TestProducerIsKeptUntilTheJournalHasItsResults(t *testing.T) {
	entries := new([][]byte)
	r, b := newReplica(t, entries, 0), batch(1, 0, 10, 1)
	k.Must(t, r.writeAhead(r.session, b))
	piece := r.session.History(b, nil).InDoubt[0].Attempt
	r.session.Stored(b, ledger.Success{Attempt: piece, Reached: ledger.Progress{Range: piece.Range, Content: piece.Content, End: 10}, Appended: true})
	r.Expire(now.Add(2 * ledger.Retention))
	k.Equal(t, "producers before the write", r.Len(), 1)
	r.finish(r.NextRound(true, now))
	k.Equal(t, "pieces in doubt for another replica", newReplica(t, entries, 0).piecesInDoubt(b), 0)
	r.Expire(now.Add(2 * ledger.Retention))
	k.Equal(t, "producers after it", r.Len(), 0)
}

func TestOtherProducersDoNotEvictAnEntryFromTheJournal(t *testing.T) {
	r, b := newReplica(t, new([][]byte), 0), batch(0, 0, 30, 1)
	k.Must(t, r.writeAhead(r.session, b))
	stranger := r.NewSession()
	for id := range int64(10_000) {
		k.Must(t, r.writeAhead(r.session, batch(1+id, 0, 10, 1)))
		k.Must(t, r.writeAhead(stranger, batch(20_000+id, 0, 10, 1)))
	}
	k.Equal(t, "pieces in memory", len(r.session.History(b, nil).InDoubt), 0)
	k.Equal(t, "pieces once it is loaded", r.piecesInDoubt(b), 3)
	k.Equal(t, "the unauthorized are capped", r.JournalState(now).Producers <= 10_001+4096, true)
}

func TestFullJournalTakesOnlyTheProducersThatItHolds(t *testing.T) {
	r := newReplica(t, new([][]byte), 2)
	for id := range int64(10) {
		k.Must(t, r.writeAhead(r.NewSession(), batch(100+id, 0, 10, 1)))
	}
	k.Must(t, r.writeAhead(r.session, batch(1, 0, 10, 1)))
	k.Must(t, r.writeAhead(r.session, batch(2, 0, 10, 1)))
	k.Equal(t, "a third is turned away", errors.Is(r.writeAhead(r.session, batch(3, 0, 10, 1)), ledger.ErrJournalFull), true)
	k.Must(t, r.writeAhead(r.session, batch(1, 10, 10, 1)))

	r.Expire(now.Add(time.Hour + time.Second))
	k.Equal(t, "producers past the retention", r.JournalState(now).Producers, 0)
	k.Must(t, r.writeAhead(r.session, batch(3, 0, 10, 1)))
}

func TestEntriesOfAnotherClusterAreLeftAlone(t *testing.T) {
	entries, b := new([][]byte), batch(1, 0, 30, 1)
	for i, step := range []struct {
		cluster string
		pieces  int
	}{{"old", 0}, {"new", 0}, {"old", 3}} {
		r := newReplica(t, entries, 0)
		r.session.InCluster(step.cluster)
		if k.Equal(t, "pieces in "+step.cluster, r.piecesInDoubt(b), step.pieces); i == 0 {
			k.Must(t, r.writeAhead(r.session, b))
		}
	}
}

func TestJournalThatHangsIsNotWaitedFor(t *testing.T) {
	r, b := newReplica(t, new([][]byte), 0), batch(1, 0, 30, 1)
	plan := planOf(r.session, b, 10)
	wait, _ := r.session.WriteAhead(b, plan, now)
	hung := r.NextRound(false, now)
	_, err := r.session.WriteAhead(b, plan, wait.Until)
	k.Contains(t, err.Error(), "has not responded for 5s")
	r.finish(hung)
	<-wait.RoundEnded
	k.Equal(t, "trouble once it responds", r.JournalState(wait.Until).Trouble, nil)
}

func TestFullJournalsIndexAndEvictedProducersTakeUnder12MiB(t *testing.T) {
	entries := new([][]byte)
	r := newReplica(t, entries, 0)
	before := heapBytes()
	for id := range int64(ledger.MaxJournaled) {
		k.Must(t, r.writeAhead(r.session, batch(id, 0, 30, 1)))
		(*entries)[id] = nil
	}
	*entries = nil
	took := heapBytes() - before
	t.Logf("%d producers in %d KiB", r.JournalState(now).Producers, took>>10)
	k.Equal(t, "within the bound", took < 12<<20, true)
}

func TestWithoutTheJournalOnlyBatchesBeyondARunAreForwardedUnchecked(t *testing.T) {
	r, b := newReplica(t, new([][]byte), 0), batch(1, 10, 5, 1)
	r.EndRound(nil, errors.New("no space is left"))
	b.ReadAt = now.Add(time.Second)
	session := authorized(r.Ledger)
	k.Equal(t, "the first batch", session.CanForward(b, b.ReadAt), false)
	session.Stored(b, ledger.Success{Attempt: ledger.Attempt{Range: b.Range(0, 5)}, Offset: 100, Appended: true, Reached: ledger.Progress{Range: b.Range(0, 5), Offset: 100}})
	k.Equal(t, "the next", session.CanForward(batch(1, 15, 5, 2), b.ReadAt), true)
	k.Equal(t, "an earlier one", session.CanForward(batch(1, 5, 5, 3), b.ReadAt), false)
}

// The journal may know of pieces that these batches would push out of the broker's window.
func TestBatchesBehindOneToBeRetriedAreHeldBackUntilTheJournalIsRead(t *testing.T) {
	r, behind, later := newReplica(t, new([][]byte), 0), batch(1, 10, 1, 2), now.Add(time.Second)
	behind.ReadAt = later
	k.Equal(t, "forwarded at first", r.session.CanForward(behind, later), false)
	r.session.Review(batch(1, 0, 10, 1), new(errcode.New(kerr.RequestTimedOut.Code, "")))
	k.Equal(t, "held back", r.session.HeldBack(behind) != "", true)

	r.finish(r.NextRound(false, later))
	k.Equal(t, "forwarded once it is read", r.session.CanForward(behind, later), true)
}
