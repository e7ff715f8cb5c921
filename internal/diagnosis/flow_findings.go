package diagnosis

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// sizeKinds are the troubles in which oversized batches fail, and failureKinds those in which any do.
var (
	sizeKinds    = []troubleKind{unfit, oversized, offloaded}
	failureKinds = []troubleKind{unfit, oversized, offloaded, failing, forged}
)

// findings returns one for each of the flow's troubles that is worth telling, whether in the window or not.
func (s *situation) findings() (found []Finding) {
	for _, t := range s.troubles {
		f, lost := s.outline(t)
		variant, isTold := "", true
		if t.kind == unseen && s.cause(sizeKinds...) == nil || t.kind == resent && s.cause(failureKinds...) == nil {
			continue // there was no room for its cause
		}
		switch t.kind {
		case unfit:
			s.recordTooLarge(&f, t, lost)
		case oversized:
			s.oversizedBatches(&f, t, lost)
		case offloaded:
			s.recordsOffloaded(&f, t, lost)
		case forged:
			s.forgedStub(&f, t, lost)
		case overSoft:
			s.overSoftLimit(&f, t)
			variant = "soft"
		case failing:
			s.recordsNotStored(&f, t, lost)
			variant, isTold = fmt.Sprint(t.code), !lost.isEmpty() && !s.engine.explainsClosing(s.client, t)
		case unseen:
			s.unseenLoss(&f, t, lost)
		case resent:
			isTold = s.storm.amplification > 0 && !s.resendsForStore()
			s.retryStorm(&f, t)
		case near:
			// A client whose default cap is within the limit fills its batches on purpose.
			isTold = (s.who.defaultCap > t.limit || t.bytes > s.who.defaultCap) && !s.hasSizeTroubleBeside(t)
			s.nearLimit(&f, t)
		case recompressed:
			s.recompression(&f, t)
		}
		if isTold {
			found = append(found, f.complete(variant))
		}
	}
	return found
}

// hasSizeTroubleBeside reports whether batches were over the limit while others were near it.
func (s *situation) hasSizeTroubleBeside(nearness *trouble) bool {
	for _, t := range []*trouble{s.find(unfit), s.find(oversized), s.find(offloaded), s.find(overSoft)} {
		if t != nil && (s.isCurrent(t) || !nearness.lastAt.After(s.endedAt(t))) {
			return true
		}
	}
	return false
}

// start returns from when a trouble is counted. One from before the window has all its counts.
func (s *situation) start(t *trouble) time.Time {
	if t.lastAt.Before(s.since) {
		return time.Time{}
	}
	return s.since
}

// outline returns what every finding of a flow has.
func (s *situation) outline(t *trouble) (Finding, *losses) {
	since := s.start(t)
	sum, _ := t.since(since)
	f := Finding{
		Topic: observe.Text(s.name), FirstSeen: t.timeline[0].first(), LastSeen: t.lastAt,
		Batches: sum.batches, LargestBatch: t.bytes, LargestRecord: t.largestRecord,
	}
	f.Limit, _ = s.limit(t)
	f.State, f.EndedAt = s.state(t)
	f.about(s.who, s.host)
	f.User = observe.Text(cmp.Or(t.user, s.who.user))
	lost := new(losses)
	lost.add(t, since)
	lost.into(&f)
	return f, lost
}

func (s *situation) state(t *trouble) (state string, endedAt time.Time) {
	switch endedAt = s.endedAt(t); {
	case !endedAt.IsZero():
		return Ended, endedAt
	case s.isContained(t):
		return Contained, endedAt
	}
	return Active, endedAt
}

// sends begins the evidence, in the tense of the finding's state.
func (s *situation) sends(f *Finding) string {
	if f.State == Ended {
		return s.who.String() + " sent"
	}
	return s.who.String() + " sends"
}

// limitThen tells of a limit that has changed since a trouble's latest batch.
func (s *situation) limitThen(f *Finding, t *trouble) string {
	if t.limit == f.Limit || s.topic.configs == nil && s.policy.Limit == 0 {
		return ""
	}
	return fmt.Sprintf("The limit was %d bytes then.", t.limit)
}

func (s *situation) recordTooLarge(f *Finding, t *trouble, lost *losses) {
	f.Kind, f.Title, f.Options = "record_too_large", "A single record is too large", s.optionsForRecord(t)
	r := t.record
	f.Record = &Record{Partition: t.partition, KeyBytes: r.KeyBytes, HeaderBytes: r.HeaderBytes, ValueBytes: r.ValueBytes}
	key, at := "a null key", ""
	if !r.NullKey {
		f.Record.KeyHash = hex.EncodeToString(r.KeyHash[:])
		key = fmt.Sprintf("a key of %s whose SHA-256 starts with %s", count(r.KeyBytes, "byte", "bytes"), f.Record.KeyHash)
	}
	if when := time.UnixMilli(r.Timestamp).UTC(); r.Timestamp > 0 && when.Year() <= 9999 { // JSON has no later years
		f.Record.Timestamp, at = when, "the timestamp "+when.Format("2006-01-02T15:04:05.000Z")+", "
	}
	latest := fmt.Sprintf("The latest, at index %d of %s for partition %d, takes %d bytes even alone.", t.recordIndex, count(t.records, "record", "records"), t.partition, t.recordBytes)
	if r == (protocol.Outline{}) { // its batch could not be opened
		f.Record = nil
	} else {
		latest += fmt.Sprintf(" It has %s%s, %d bytes of headers and a value of %d bytes.", at, key, r.HeaderBytes, r.ValueBytes)
	}
	var whole, fate string
	if t.overRequestLimit && lost.isEmpty() && t.outcome == observe.Flagged {
		whole = "They go to the broker as they are, and none is known to have failed."
	} else if t.records > 1 {
		whole = "The whole batch fails with it."
	}
	switch {
	case f.State == Active:
		fate = s.whyNotOffloaded(t)
	case f.State == Contained && s.isOffloadedNow(t):
		fate = "batchfit now offloads such records. " + throughProxy
	case f.State == Contained:
		fate = "batchfit now compresses such records, and they are stored."
	}
	f.Evidence = sentences(fmt.Sprintf("%s records that cannot fit to %s; %s had one.", s.sends(f), s.topicAndLimit(t), count(f.Batches, "batch", "batches")),
		s.limitThen(f, t), latest, whole, lost.String(), fate, endedResends(t))
	s.addInvalidRecords(f, t)
}

func (s *situation) oversizedBatches(f *Finding, t *trouble, lost *losses) {
	f.Kind, f.Title, f.Options = "oversized_batches", "Batches are over the limit", s.optionsForBatches(t)
	var fault, fate string
	switch record := s.find(unfit); {
	case record != nil && record.lastAt.Equal(t.lastAt):
		fault = "One of its records is too large by itself, but the batch would be over the limit without that one too."
	case t.needsCompression():
		fault = fmt.Sprintf("Its largest record is %s, and fits only as batchfit compresses it.", size(t.largestRecord))
	case t.largestRecord > t.limit:
		fault = fmt.Sprintf("Its largest record is %s, but fits once compressed, so the batch is at fault.", size(t.largestRecord))
	case t.largestRecord > 0:
		fault = fmt.Sprintf("Its largest record is %s, so the batch is at fault.", size(t.largestRecord))
	}
	if record := s.find(unfit); f.State != Ended && s.isCurrent(record) && !s.isContained(record) && !record.lastAt.Equal(t.lastAt) {
		fault = sentences(fault, "Other batches have a record that is too large, so the remedies deal with that too.")
	}
	switch failure := s.failureDespiteSplitting(t); {
	case f.State == Active && s.splits() && failure != nil && !errcode.TooLarge(failure.code) && s.isSplittable(t):
		fate, f.Options = "batchfit splits them, but they fail for another reason.", s.optionsForError(failure.code, t)
	case f.State == Active && !s.isSplittable(t):
		fate = "batchfit cannot split them: " + observe.Printable(t.cause) + "."
	case f.State == Contained && !t.splitMode:
		fate = "The mode is now split, so batchfit will make them fit."
	case f.State == Contained && lost.isEmpty():
		fate = "batchfit makes them fit, and they are stored."
	case f.State == Contained:
		fate = "batchfit now makes them fit."
	case f.State == Ended && t.saved && lost.isEmpty():
		fate = "batchfit made them fit."
	}
	f.Evidence = sentences(fmt.Sprintf("%s batches of up to %s to %s; %s over it.", s.sends(f), size(t.bytes), s.topicAndLimit(t), count(f.Batches, "was", "were")),
		s.limitThen(f, t), fault, lost.String(), fate, endedResends(t))
	s.addInvalidRecords(f, t)
}

func endedResends(t *trouble) string {
	if t.outcome != observe.Ended {
		return ""
	}
	return "batchfit ended its resends with RECORD_LIST_TOO_LARGE, which Java reports as RecordBatchTooLargeException."
}

// addInvalidRecords tells of an error that the broker, which checks size first, has not given yet.
func (s *situation) addInvalidRecords(f *Finding, t *trouble) {
	switch {
	case t.invalid == 0 || f.State != Active:
	case s.splits() && !s.isCurrent(s.find(unfit)):
		f.Options = s.optionsForError(t.invalid, t)
	case s.splits() && s.wouldOffload(s.find(unfit)):
		f.Evidence += fmt.Sprintf(" batchfit would offload what is too large, but the records fail with %s.", observe.ErrorName(t.invalid))
		f.Options = s.optionsForError(t.invalid, t)
	default:
		f.Evidence += fmt.Sprintf(" Even in a batch that fits, the records would fail with %s.", observe.ErrorName(t.invalid))
		for i, o := range f.Options {
			f.Options[i] = o.with(s.optionsForError(t.invalid, t)[0])
		}
	}
}

// isSplittable is false if the proxy has declined to split the latest batch, for a reason other than a record's size.
func (s *situation) isSplittable(t *trouble) bool {
	record := s.find(unfit)
	return t.saved || t.cause == "" || !t.splitMode || record != nil && record.lastAt.Equal(t.lastAt)
}

func (s *situation) overSoftLimit(f *Finding, t *trouble) {
	f.Kind, f.Title = "oversized_batches", "Batches are over your own limit"
	own, fate := "", "They go to the broker whole, and none has failed for its size."
	if s.topic.configs != nil {
		own = fmt.Sprintf("The broker's own limit is %d bytes.", s.topic.own)
	}
	if t.saved {
		fate = "batchfit holds them to that limit, and the broker would take them whole."
	}
	f.Options = offered(s.smallerBatches(t, t.largestRecord), s.higherLimit(t))
	if t.hasRecordOverLimit() {
		fate = fmt.Sprintf("A record of %s is over it even alone, and goes to the broker whole.", size(t.largestRecord))
		f.Options = offered(s.higherLimit(t), s.smallerRecords(t, t.beside))
	}
	f.Evidence = sentences(fmt.Sprintf("%s batches of up to %s to %s; %s over it.", s.sends(f), size(t.bytes), s.topicAndLimit(t), count(f.Batches, "was", "were")),
		s.limitThen(f, t), own, fate)
}

func (s *situation) recordsNotStored(f *Finding, t *trouble, lost *losses) {
	name := observe.Failure{Code: t.code}.Name()
	f.Kind, f.Title, f.Options = "records_not_stored", "Records fail with "+name, s.optionsForError(t.code, t)
	what, doubt := "The error is "+name+", and size is not the reason.", ""
	switch {
	case t.code == 0:
		f.Title, what = "Records get no response", "The connection ended before the broker had responded."
	case errcode.OutOfOrder(t.code):
		what = "The error is " + name + ", which an idempotent producer gets behind a batch that failed."
	}
	if f.RecordsInDoubt > 0 && !lost.unsettled {
		doubt = "Later batches were stored, and may have held their retries."
	}
	f.Evidence = sentences(fmt.Sprintf("%s sent %s to %s.", s.who, count(f.Batches, "batch", "batches"), observe.Printable(s.name)), what, lost.String(), doubt)
}

// cause returns the trouble that has cost records most lately, for a finding that is only its consequence.
func (s *situation) cause(kinds ...troubleKind) (latest *trouble) {
	var latestAt time.Time
	for _, kind := range kinds {
		for _, t := range s.troubles {
			for _, c := range t.errors {
				// An out-of-order error only follows another.
				if t.kind == kind && (latest == nil || c.lastAt.After(latestAt) && !errcode.OutOfOrder(c.code)) {
					latest, latestAt = t, c.lastAt
				}
			}
		}
	}
	return latest
}

// follow gives a finding the state and the options of its cause.
func (s *situation) follow(f *Finding, cause *trouble) Finding {
	of, lost := s.outline(cause)
	switch cause.kind {
	case unfit:
		s.recordTooLarge(&of, cause, lost)
	case oversized:
		s.oversizedBatches(&of, cause, lost)
	case offloaded:
		s.recordsOffloaded(&of, cause, lost)
	case forged:
		s.forgedStub(&of, cause, lost)
	default:
		s.recordsNotStored(&of, cause, lost)
	}
	if f.Options = of.Options; f.State != Ended || of.State == Ended && of.EndedAt.Before(f.EndedAt) {
		f.State, f.EndedAt = of.State, of.EndedAt
	}
	return of
}

func (s *situation) unseenLoss(f *Finding, t *trouble, lost *losses) {
	f.Kind, f.Title = "unseen_loss", "Records are silently lost"
	f.State, f.EndedAt = Active, time.Time{}
	if at := t.endedAt(s.now); !at.IsZero() {
		f.State, f.EndedAt = Ended, at
	}
	cause, why := s.cause(sizeKinds...), ""
	if s.follow(f, cause); cause.storeFailed {
		why = "The offload store failed."
	}
	f.Evidence = sentences(fmt.Sprintf("%s oversized batches with acks=0 to %s.", s.sends(f), s.topicAndLimit(t)), s.limitThen(f, t), why, lost.String(),
		fmt.Sprintf("The client is never told; with %s it would see its errors.", s.who.acks))
}

func (s *situation) retryStorm(f *Finding, t *trouble) {
	f.Kind, f.Title, f.Amplification = "retry_storm", "The same batches are sent again and again", s.storm.amplification
	if f.State, f.EndedAt = Active, s.storm.storedAt; !f.EndedAt.IsZero() {
		f.State = Ended
	}
	cause := s.cause(failureKinds...)
	of := s.follow(f, cause)
	f.Severity, f.RecordsNotStored, f.RecordsInDoubt, f.Errors = of.Severity, of.RecordsNotStored, of.RecordsInDoubt, of.Errors
	_, lost := s.outline(cause)
	var why string
	switch {
	case errcode.TooLarge(s.storm.code) && s.who.loops():
		if why = "Java up to 4.1 resends a rejected batch that is within batch.size, whatever its retries."; s.who.broker.NewestProduce >= produceOfKafka21 {
			why += " From 4.2 on it splits it."
		}
	case errcode.TooLarge(s.storm.code):
		why = "Retrying cannot make a batch smaller."
	case errcode.OutOfOrder(s.storm.code):
		why = "They get " + observe.ErrorName(s.storm.code) + " behind a batch that failed; the count that follows is for that one."
	case cause.storeFailed:
		why = "They get REQUEST_TIMED_OUT while the offload store fails."
	case cause.kind == oversized && cause.splitMode && !cause.idempotent:
		why = "Without idempotence, each retry stores the first pieces again."
	}
	sum, _ := t.since(time.Time{})
	f.Evidence = sentences(fmt.Sprintf("%s sent each record to %s %s times: %s had failed before, and came again unchanged (%s).",
		s.who, observe.Printable(s.name), humanize.FtoaWithDigits(f.Amplification, 1), count(sum.batches, "batch", "batches"), size(sum.bytes)), why, lost.String())
}

func (s *situation) nearLimit(f *Finding, t *trouble) {
	f.Kind, f.Title = "near_limit", "Batches are close to the limit"
	f.Options = offered(s.smallerBatches(t, t.meanRecord), s.higherLimit(t))
	f.Evidence = sentences(fmt.Sprintf("%s sent %s of up to %d bytes to %s.", s.who, count(f.Batches, "batch", "batches"), t.bytes, s.topicAndLimit(t)), s.limitThen(f, t),
		fmt.Sprintf("That is %d%% of it. None has failed for its size.", 100*t.bytes/max(t.limit, 1)))
}

func (s *situation) recompression(f *Finding, t *trouble) {
	f.Kind, f.Title = "recompression", "The topic recompresses"
	var grew string
	if t.growth > 1 && t.bytes > t.sent {
		grew = fmt.Sprintf("Batches of up to %s grew to as much as %s.", size(t.sent), size(t.bytes))
	}
	f.Options = offered(keepCodec(), s.who.compressing(t.storedCodec))
	if size := s.cause(unfit, oversized); s.isCurrent(size) && !s.isContained(size) {
		for i := range f.Options {
			f.Options[i].Note = "That ends the recompression; the finding on size says what gets the records stored."
		}
	}
	f.Evidence = sentences(fmt.Sprintf("%s batches with the codec %s to %s. The topic stores them with %s, and the limit applies to both forms.",
		s.sends(f), t.codec, s.topicAndLimit(t), t.storedCodec), grew)
}
