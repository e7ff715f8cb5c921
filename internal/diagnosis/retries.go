package diagnosis

import (
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/observe"
)

// This file recognises the records of a failed batch when they come again, so that they are counted once, and no longer
// once they are stored.

const (
	// keptFailures is how many of a partition's failed batches are recognised, for up to retryWithin after their latest try.
	keptFailures = 64
	retryWithin  = 15 * time.Minute
	// longestBackoff is more than any library waits by default between two tries. KafkaJS waits up to 30 s.
	longestBackoff = 40 * time.Second
	// failuresPerFlow, times the most flows, bounds those of all partitions.
	failuresPerFlow = 8
)

// failedBatch is a batch whose records are counted as not stored, or in doubt.
type failedBatch struct {
	at             time.Time
	checksum       uint32
	bytes, records int32
	origin         observe.Origin
	code           int16
	// left counts the records that have not come again.
	left    int32
	inDoubt bool
	// passed is true once a later batch of the partition is stored.
	passed bool
	// storeFailed is true if the offload store failed it.
	storeFailed bool
	counts      [3]*errorCount
}

// holds reports whether a batch has this one's records, or some of them, and whether it is the very same.
func (old *failedBatch) holds(b *observe.Batch, isJava bool) (holds, unchanged bool) {
	was, now, sameSize := old.origin, b.Origin, int(old.bytes) == b.SentBytes && int(old.records) == b.Records
	switch {
	case sameSize && old.checksum == b.Checksum:
		return true, true
	case b.Magic < 2 || now.MaxTimestamp > was.MaxTimestamp: // some clients use a failed batch's sequence numbers for new records
		return false, false
	case b.Idempotent && (now.ProducerID != was.ProducerID || now.Epoch != was.Epoch): // written again under a new epoch
		if sameSize && now.MaxTimestamp == was.MaxTimestamp {
			return true, false
		}
	case b.Idempotent: // cut up by its client
		return b.Records < int(old.records) && int((now.Sequence-was.Sequence)&(1<<31-1))+b.Records <= int(old.records), false
	}
	return isJava && errcode.TooLarge(old.code) && b.Records < int(old.records) && b.Records <= int(old.left), false
}

func (old *failedBatch) asTally(records int) tally {
	if old.inDoubt {
		return tally{inDoubt: records}
	}
	return tally{notStored: records}
}

// amend changes every count that a failed batch is in.
func (e *Engine) amend(f *flow, old *failedBatch, change tally) {
	e.total.amend(old.at, change)
	f.topic.add(change)
	f.client.add(change)
	for _, count := range old.counts {
		if count != nil {
			count.amend(old.at, change)
		}
	}
}

func (old *failedBatch) stopWaiting(records int) {
	for _, count := range old.counts {
		if count != nil && !old.passed {
			count.waiting -= records
		}
	}
}

// takeRetry takes a batch's records out of the counts if they have failed before, and reports whether it came unchanged.
func (e *Engine) takeRetry(f *flow, b *observe.Batch, failure *observe.Failure) (unchanged bool) {
	earlier := f.failures[b.Partition]
	for i := len(earlier) - 1; i >= 0; i-- { // a part of a batch comes after the whole
		old := &earlier[i]
		holds, same := old.holds(b, f.client.isJava)
		if !holds {
			continue
		}
		records := min(int(old.left), max(b.Records, 1))
		e.amend(f, old, old.asTally(-records))
		old.stopWaiting(records)
		old.left, unchanged, b.FailedBefore = old.left-int32(records), same, old.code == failure.Code
		// An earlier try may be stored though this one is not, unless the batch is too large to be.
		failure.InDoubt = failure.InDoubt || old.inDoubt && failure.Records > 0 && (b.SplitMode || !errcode.TooLarge(failure.Code))
		break
	}
	if failure.Records == 0 && !b.FailedBefore && !unchanged {
		for i := range earlier {
			e.pass(f, &earlier[i], b, earlier[len(earlier)-1].at)
		}
	}
	e.keepFailures(f, b.Partition, slices.DeleteFunc(earlier, func(old failedBatch) bool { return old.left == 0 || b.Time.Sub(old.at) > retryWithin }))
	return unchanged
}

// pass notes that a later batch is stored. Sarama, librdkafka and KafkaJS retry in new batches, which nothing but a sequence
// number would tell from new records. So after an error that clients retry, the records are only in doubt from then on.
func (e *Engine) pass(f *flow, old *failedBatch, b *observe.Batch, latestFailure time.Time) {
	if old.passed || old.storeFailed && b.Offload.Records == 0 { // only a batch with a stub can hold its retry
		return
	}
	old.stopWaiting(int(old.left))
	retried := b.Acks != 0 && (isTransient(old.code) && !b.Idempotent || errcode.OutOfOrder(old.code))
	// After other errors a client can wait long for a leader. After this one, it has given up if it has stopped trying.
	gaveUp := old.code == kerr.NotEnoughReplicas.Code && b.Time.Sub(latestFailure) > longestBackoff
	if old.passed = true; retried && !gaveUp && !old.inDoubt {
		e.amend(f, old, tally{notStored: -int(old.left), inDoubt: int(old.left)})
		old.inDoubt = true
	}
}

// addFailure counts a failed batch in the totals, and in the troubles that it belongs to.
func (e *Engine) addFailure(f *flow, b *observe.Batch, failure observe.Failure, troubles []*trouble) {
	failed := failedBatch{
		at: b.Time, checksum: b.Checksum, bytes: int32(b.SentBytes), records: int32(b.Records), origin: b.Origin,
		code: failure.Code, left: int32(failure.Records), inDoubt: failure.InDoubt, storeFailed: b.Offload.StoreError != "",
	}
	for i, t := range troubles {
		if count := e.errorCount(t, failure.Code); count != nil {
			count.add(b.Time, tally{}, findingSpans)
			failed.counts[i], count.lastAt, count.splitMode, count.waiting = count, b.Time, b.SplitMode, count.waiting+failure.Records
			count.configs = b.Configs
		}
	}
	e.amend(f, &failed, failed.asTally(failure.Records))
	if e.failures >= failuresPerFlow*e.maxFlows {
		e.sweep(b.Time)
	}
	earlier := f.failures[b.Partition]
	if full := len(earlier) == keptFailures || e.failures >= failuresPerFlow*e.maxFlows; full && len(earlier) > 0 {
		earlier[0].stopWaiting(int(earlier[0].left))
		e.keepFailures(f, b.Partition, append(slices.Delete(earlier, 0, 1), failed))
	} else if !full {
		e.keepFailures(f, b.Partition, append(earlier, failed))
	}
}

func (e *Engine) keepFailures(f *flow, partition int32, failures []failedBatch) {
	e.failures += len(failures) - len(f.failures[partition])
	switch {
	case len(failures) == 0:
		delete(f.failures, partition)
	case f.failures == nil:
		f.failures = map[int32][]failedBatch{partition: failures}
	default:
		f.failures[partition] = failures
	}
}

func (e *Engine) expireFailures(f *flow, now time.Time) {
	for partition, failures := range f.failures {
		e.keepFailures(f, partition, slices.DeleteFunc(failures, func(old failedBatch) bool { return now.Sub(old.at) > retryWithin }))
	}
}
