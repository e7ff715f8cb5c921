package diagnosis

import (
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
)

// This file holds the findings on what producers send to be offloaded.

func (s *situation) recordsOffloaded(f *Finding, t *trouble, lost *losses) {
	f.Kind, f.Title = "records_offloaded", "Records over the limit are offloaded"
	f.Options = offered(s.higherLimit(t), s.smallerRecords(t, 0))
	var fate string
	switch failure := t.latestError(); {
	case f.State != Active:
	case !s.offloads():
		f.Title, fate = "Records over the limit are no longer offloaded", sentences(s.whyNotOffloaded(t), "The next will fail, with its whole batch.")
		f.Options = append(offered(s.offloading(t)), f.Options...)
	case t.storeFailed:
		f.Title, fate = "Records cannot be offloaded", s.storeFailure(f, t)
		f.Options = append([]Option{repairStore()}, f.Options...)
	case failure != nil && errcode.TooLarge(failure.code):
		f.Title, fate = "Records cannot be offloaded", "The broker rejects their batches as too large even with stubs."
	case failure != nil:
		f.Title, fate, f.Options = "Records cannot be offloaded", "Their batches fail for a reason other than size.", s.optionsForError(failure.code, t)
		if failure.code == kerr.RequestTimedOut.Code {
			f.Options = append(f.Options, step(inClient, "raise the producer's request timeout, if it runs out while the values go to the store"))
		}
	}
	var stored, held string
	if t.heldOthers && !lost.isEmpty() {
		held = "That includes the batches in flight behind one that the store failed, which batchfit holds back to keep their order."
	}
	if sum, _ := t.since(s.start(t)); sum.records > 0 {
		stored = fmt.Sprintf("batchfit stored %s, for %s of values in the offload store. %s", count(sum.records, "stub", "stubs"), size(sum.bytes), throughProxy)
	}
	f.Evidence = sentences(fmt.Sprintf("%s records of up to %s to %s; %s had one that cannot fit.", s.sends(f), size(t.largestRecord), s.topicAndLimit(t), count(f.Batches, "batch", "batches")),
		s.limitThen(f, t), stored, lost.String(), held, fate)
}

// storeFailure tells of the store's failure, and of the resends that it causes.
func (s *situation) storeFailure(f *Finding, t *trouble) string {
	var doubt, resends string
	if f.RecordsInDoubt > 0 {
		doubt = "The doubt comes from other attempts to send those records."
	}
	if s.resendsForStore() && s.storm.amplification > 0 && s.storm.storedAt.IsZero() {
		f.Amplification = s.storm.amplification
		resends = fmt.Sprintf("The client has sent each record %s times.", humanize.FtoaWithDigits(f.Amplification, 1))
	}
	return sentences(doubt, "The offload store failed: "+asCause(t.cause), resends)
}

// resendsForStore reports whether the flow's batches come again because the store fails. That needs no finding of its own.
func (s *situation) resendsForStore() bool {
	cause := s.cause(failureKinds...)
	return cause != nil && cause.kind == offloaded && cause.storeFailed && s.storm.code == kerr.RequestTimedOut.Code
}

func (t *trouble) latestError() (latest *errorCount) {
	var latestAt time.Time
	for _, c := range t.errors {
		if !c.lastAt.Before(latestAt) {
			latest, latestAt = c, c.lastAt
		}
	}
	return latest
}

func (s *situation) forgedStub(f *Finding, t *trouble, lost *losses) {
	f.Kind, f.Title, f.Limit = "forged_stub", "A producer sends records that would pass for stubs", 0
	f.Options = []Option{
		step(inApplication, "remove the header "+stub.HeaderKey+" from the records"),
		step(inApplication, "if it copies records from another topic, have it consume them through batchfit").noting("It then gets the offloaded records, and not their stubs."),
	}
	var unseen string
	if t.acks0 {
		unseen = fmt.Sprintf("The client is never told; with %s it would see its errors.", s.who.acks)
	}
	f.Evidence = sentences(fmt.Sprintf("%s sent %s to %s with a record whose last header is %s, which marks a stub. batchfit rejects such a batch whole, as the record could stop the partition's consumers.",
		s.who, count(f.Batches, "batch", "batches"), observe.Printable(s.name), stub.HeaderKey), lost.String(), unseen)
}
