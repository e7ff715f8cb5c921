package produce

import (
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
)

// ends is what a delivery knows of where its partition's log ended before its first piece.
type ends struct {
	// floor, once hasFloor, is an offset that the log had reached. A duplicate below it is of an earlier send. Follows is
	// true if it is the end of the producer's previous batch, and otherwise it was looked up.
	floor             int64
	hasFloor, follows bool
	// knownEnd is where the ledger had the batch's records end, when the floor was asked for.
	knownEnd int64

	// After an abort, KafkaJS and Java before 2.5 send the same records under the same sequence numbers, and what was stored
	// of them is aborted. So the retry of a transactional batch also gets stable, the last stable offset: all below it is of
	// transactions that have ended. An older open transaction holds that back, so where the batch has new timestamps, and
	// there is room for a marker behind its pieces, unsure is true.
	stable            int64
	hasStable, unsure bool

	// resume is the state that the batch was in before its lookup.
	resume state
}

// isTruncated reports whether the log had ended short of what the ledger holds of the batch.
func (e *ends) isTruncated() bool { return e.knownEnd > e.floor }

// findEnds reports whether they are known, and otherwise has the next one looked up.
func (d *delivery) findEnds(history ledger.History) bool {
	b, e := d.batch, &d.intent.ends
	if !e.hasFloor && history.Follows {
		e.floor, e.hasFloor, e.follows = history.Floor, true, true
	}
	switch {
	case d.pipeline.broker.ListOffsets < 0:
		e.hasFloor = true
		return true
	case !e.hasFloor:
		for _, stored := range history.Stored {
			e.knownEnd = max(e.knownEnd, stored.End)
		}
	case e.hasStable, e.follows, !b.Transactional, !history.HasPieces():
		e.hasStable = true
		return true
	default:
		e.unsure = history.HasOtherCRC(b.CRC) && !d.isLastInLog(history)
	}
	e.resume, b.state = b.state, locating
	return false
}

// needsStable reports whether the lookup that is due is for the last stable offset.
func (d *delivery) needsStable() bool { return d.intent.hasFloor }

// located takes the response to that lookup. If the broker will not tell, there is only the echoed timestamp to go by.
func (d *delivery) located(end kmsg.ListOffsetsResponseTopicPartition) {
	e := &d.intent.ends
	switch code := end.ErrorCode; {
	case code == kerr.UnknownTopicOrPartition.Code:
		d.fail(errcode.New(code, "the broker does not have the partition"))
		return
	case errcode.Retriable(code): // only some of these are errors that a producer knows
		d.fail(errcode.New(kerr.NotLeaderForPartition.Code, "ListOffsets failed with "+kerr.TypedErrorForCode(code).Message))
		return
	case d.needsStable():
		e.stable, e.hasStable = end.Offset, true
	case code != 0 || end.Offset < 0:
		e.knownEnd, e.hasFloor = 0, true
	default:
		e.floor, e.hasFloor = end.Offset, true
	}
	d.batch.state = e.resume
}

// isLastInLog reports whether the log ended just where one of the batch's pieces would.
func (d *delivery) isLastInLog(history ledger.History) bool {
	endsAtFloor := func(base int64) bool {
		return slices.ContainsFunc(history.InDoubt, func(doubt ledger.Doubt) bool {
			return base+int64(d.batch.IndexOf(doubt.Range))+int64(doubt.Count) == d.intent.floor
		})
	}
	return slices.ContainsFunc(history.Stored, func(s ledger.Progress) bool { return s.End == d.intent.floor || endsAtFloor(s.End-int64(s.Count)) }) ||
		len(history.Stored) == 0 && slices.ContainsFunc(history.InDoubt, func(doubt ledger.Doubt) bool { return endsAtFloor(doubt.Floor) })
}

// isOfEndedTransaction reports whether a record that is stored at an offset may belong to an earlier transaction.
func (d *delivery) isOfEndedTransaction(offset int64) bool {
	e := &d.intent.ends
	return offset >= 0 && (offset < e.stable || e.unsure && offset < e.floor)
}
