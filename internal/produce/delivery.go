package produce

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

// maxRejections ends a delivery to a broker whose size rejections follow no limit. Halving reaches one byte sooner.
const maxRejections = 40

// delivery takes a batch to the broker in split mode: whole if that may work, and otherwise in pieces. Next leaves the
// batch chosen or done, prepare takes it on to ready, and takeResponse leaves it pending or done, unless more
// pieces are in flight.
type delivery struct {
	batch    *partition
	pipeline *Pipeline
	session  *ledger.Session

	cutter *split.Cutter // nil while the batch is not open
	// violation forbids cutting. The batch is then sent whole, so that only the broker rejects it.
	violation *limits.Violation

	// attempt describes the batch's sent to the ledger. InDoubt is true from when it leaves until it is rejected for
	// certain, or known to be stored.
	attempt ledger.Attempt
	inDoubt bool
	// position is the first record that is not yet stored, and digest that of those before it. First is the response
	// to the first piece, with an offset that is derived if a later piece's had to serve.
	position int
	digest   uint64
	first    errcode.Response
	derived  bool
	retry    retry
	intent   intent
	uploads  uploads
	pipelined

	// wholeRejection is the broker's response to the whole batch, if it was too large. Rejections counts the sends that
	// were, and lastRejected is the latest.
	wholeRejection *errcode.Response
	lastRejected   send
	rejections     int

	result
}

// result is what a delivery tells the batch's observation.
type result struct {
	// cut is true if pieces were sent; pieces counts those that were stored.
	cut    bool
	pieces int
	// codec is the one that the proxy applied, if any. Compressed is true if the batch then went as one piece.
	codec      protocol.Codec
	compressed bool
	// inexact is true if the records are not, or may not be, at the offsets that the client is told.
	inexact, recovered bool
	largest            split.Examination
	// hasStubs is true if records were to be offloaded, whatever came of that.
	hasStubs  bool
	offloaded observe.Offload
}

func newDelivery(b *partition, p *Pipeline) *delivery {
	b.lane.hasDeliveries, b.of.changed = true, true
	return &delivery{batch: b, pipeline: p, session: p.session, intent: intent{forecast: ledger.MaxPlanPieces}}
}

// resume takes over a batch that was forwarded, with the response that it got.
func (d *delivery) resume(now time.Time) {
	d.attempt = d.batch.Whole()
	d.retry.tried = []ledger.Range{d.attempt.Range}
	d.takeResponse(now)
}

// open leaves either cutter or violation set, and reports whether it is cutter.
func (d *delivery) open() bool {
	b, p := d.batch, d.pipeline
	if d.cutter != nil || d.violation != nil {
		return d.cutter != nil
	}
	d.cutter, b.openErr = split.OpenOffloading(b.data, b.size, p.budget, b.limit, p.offloadingFor(b))
	if bad, failed := errors.AsType[*protocol.BatchError](b.openErr); failed {
		d.violation = &limits.Violation{Code: bad.Code, Reason: bad.Reason}
		return false
	}
	d.largest.LargestIndex, d.largest.LargestBytes = d.cutter.Largest(0, d.cutter.Count)
	if p.shared.StoreURI != "" {
		if d.violation = forgedIn(d.cutter.Records); d.violation != nil {
			d.cutter.Close()
			d.cutter, d.offloaded.Forged = nil, true
		}
	}
	return d.cutter != nil
}

func (d *delivery) close() {
	if d.cutter != nil {
		d.noteOffloaded()
		d.cutter.Close()
		d.cutter = nil
		d.settle()
	}
	d.session.Release(&d.batch.PartitionBatch)
}

// next chooses what to send.
func (d *delivery) next(oversized bool, now time.Time) {
	b, limit := d.batch, d.batch.limit
	d.upcoming = upcoming{}
	if last := &d.lastRejected; d.rejections > 0 && !last.Size.Predicted() && last.configs.Equal(limit.Configs) {
		limit = limit.Below(last.Size.Bytes)
	}
	if d.retry.whole {
		b.state, b.sent, d.attempt = chosen, b.whole(), b.Whole()
		return
	}
	switch piece, ok := d.nextPiece(oversized, limit, now); {
	case ok:
		d.cut = true
		if reason := d.session.Claim(&b.PartitionBatch); reason != "" {
			d.timeOut(reason)
			return
		}
		if d.needsUploads(piece) {
			return
		}
		d.choose(piece, limit)
	case d.wholeRejection != nil || limit.Unsendable(len(b.data)):
		d.giveUp()
		return
	default:
		if reason := d.session.HeldBack(&b.PartitionBatch); reason != "" {
			d.timeOut(reason)
			return
		}
		b.sent, d.attempt = b.whole(), b.Whole()
	}
	b.state = chosen
}

func (d *delivery) choose(piece split.Piece, limit limits.Limit) {
	b := d.batch
	b.sent, d.compressed = send{piece, true, limit.Configs}, d.codec != protocol.None && piece.To-piece.From == b.Count && !piece.IsStub
	d.attempt, d.intent.limit = d.attemptOf(piece.From, piece.To), limit
}

// nextPiece returns false if the batch is sent whole, or cannot be cut.
func (d *delivery) nextPiece(oversized bool, limit limits.Limit, now time.Time) (piece split.Piece, ok bool) {
	const firstWithZstd = 7 // KIP-110
	b := d.batch
	if d.cutter == nil && !oversized || !d.open() {
		return piece, false
	}
	allowed := split.Compression{Codec: b.policy.Compress.Codec(), AllowsZstd: b.of.request.Version >= firstWithZstd}
	if oversized && !d.cut && d.codec == protocol.None && d.cutter.Compress(allowed, limit, b.size, now) {
		d.codec = d.cutter.Codec
	}
	if d.position == 0 {
		d.cutter.OffloadUnfit(limit)
	}
	if piece, ok = d.retryPiece(limit); ok {
		return piece, true
	}
	if d.position > 0 {
		return d.cutter.Next(limit, d.position), true
	}
	if d.violation == nil {
		piece, d.violation = d.cutter.First(limit, now)
	}
	return piece, d.violation == nil
}

// takeResponse deals with the broker's response to the oldest send. It leaves the batch responded while it waits for the
// journal or for the sends behind a failed one, and comes back to that state after a lookup.
func (d *delivery) takeResponse(now time.Time) {
	b, resp, code := d.batch, d.batch.response, d.batch.response.ErrorCode
	outOfOrder, believed := b.Idempotent() && code == kerr.OutOfOrderSequenceNumber.Code, errcode.Stored(code)
	var unread error
	if b.Idempotent() && (outOfOrder || believed) {
		var waits bool
		if believed, waits, unread = d.consult(&resp, now); waits {
			return
		}
	}
	if !believed && (d.pipeline.isWriting() || !b.lane.isQuiet()) {
		return
	}
	b.state, d.inDoubt = pending, isUnresolved(code)
	if d.session.Responded(&b.PartitionBatch, code); !d.inDoubt && !b.sent.isPiece {
		d.session.Withdraw(&b.PartitionBatch)
	}
	switch {
	case believed && !b.sent.isPiece:
		d.storedWhole(resp)
	case believed && d.retry.probe > 0:
		d.probed(resp)
	case believed:
		d.stored(resp)
		d.promote()
	case d.failsWithThoseBehind(resp):
	case unread != nil: // on an out-of-order error the client would write the batch again under a new epoch
		d.timeOut("the journal cannot be read; the proxy's log has the cause")
	case errcode.Stored(code):
		d.fail(usedSequence())
	case errcode.TooLarge(code) && d.retry.whole:
		d.fail(d.retry.rejection)
	case errcode.TooLarge(code):
		d.tooLarge(resp)
	case outOfOrder:
		d.outOfOrder(resp)
	default:
		d.fail(resp)
	}
}

func (d *delivery) storedWhole(resp errcode.Response) {
	d.noteStored(resp, d.attempt.StoredAt(&resp))
	d.cut, d.compressed, d.codec = false, false, protocol.None
	d.finish(resp)
}

func (d *delivery) stored(resp errcode.Response) {
	switch {
	case d.position == 0:
		d.first = resp
	case resp.BaseOffset < 0:
	case d.first.BaseOffset < 0:
		d.deriveOffset(resp)
	case resp.BaseOffset != d.first.BaseOffset+int64(d.position):
		d.inexact = true
	}
	if !d.compressed {
		d.pieces++
	}
	d.storedUpTo(d.digest+d.attempt.Digest, resp)
}

// deriveOffset takes the batch's offset from the response to the latest piece.
func (d *delivery) deriveOffset(resp errcode.Response) {
	d.first, d.derived, d.inexact = resp, true, true
	d.first.BaseOffset, d.first.LogAppendTime = max(resp.BaseOffset-int64(d.batch.sent.From), 0), -1
}

// storedUpTo notes that the batch is stored as far as the latest piece reaches.
func (d *delivery) storedUpTo(digest uint64, resp errcode.Response) {
	b := d.batch
	content := ledger.Content{CRC: b.CRC, Digest: digest, Piece: true}
	d.noteStored(resp, ledger.Progress{Range: b.Range(0, b.sent.To), Content: content, Offset: d.first.BaseOffset, Derived: d.derived, AppendTime: d.first.LogAppendTime})
	d.moveTo(b.sent.To, digest, resp)
}

func (d *delivery) moveTo(record int, digest uint64, latest errcode.Response) {
	if d.position, d.digest, d.retry = record, digest, (retry{}); record == d.batch.Count {
		d.first.LogStartOffset = latest.LogStartOffset
		d.finish(d.first)
	}
}

func (d *delivery) tooLarge(resp errcode.Response) {
	b, sent := d.batch, d.batch.sent
	if sent.isPiece && sent.To-sent.From == 1 && d.cutter.Offload(b.limit, sent.From) { // the limit was not known, or has changed
		d.retry.tried = slices.DeleteFunc(d.retry.tried, func(r ledger.Range) bool { return r == d.attempt.Range })
		return
	}
	if d.lastRejected = sent; !d.retry.pinned || d.rejections == 0 { // a batch may have any number of earlier cuts
		d.rejections++
	}
	switch {
	case !sent.isPiece:
		d.wholeRejection = &resp
		d.lastRejected.Size.Bytes = max(sent.Size.Bytes, len(sent.Data)) // segment.bytes counts a message set as sent
		return
	case sent.To-sent.From == 1:
		if b.cause = split.RecordTooLarge(sent.From, sent.Size.Bytes).Reason; sent.IsStub {
			d.cutter.Obstacle = observe.LargeKeyOrHeader
		}
		b.cause = d.withObstacle(b.cause)
	case d.rejections >= maxRejections:
		b.cause = fmt.Sprintf("the broker rejected %d ever smaller pieces", d.rejections)
	default:
		return
	}
	if d.position == 0 {
		errcode.Set(&resp, resp.ErrorCode, b.cause)
	}
	d.fail(resp)
}

// giveUp responds to a batch that cannot be cut, and that the broker rejected whole or must not be sent. The size
// error hides any other, so the violation's error takes its place.
func (d *delivery) giveUp() {
	resp := *cmp.Or(d.wholeRejection, new(errcode.New(kerr.MessageTooLarge.Code, "")))
	if !errcode.TooLarge(d.violation.Code) {
		resp.ErrorCode = d.violation.Code
	}
	if d.batch.cause = d.violation.Reason; errcode.TooLarge(d.violation.Code) {
		d.batch.cause = d.withObstacle(d.batch.cause)
	}
	errcode.Set(&resp, resp.ErrorCode, d.batch.cause)
	resp.ErrorRecords = d.violation.Records
	d.finish(resp)
}

// fail passes the broker's error on, as an error of the client's batch.
func (d *delivery) fail(resp errcode.Response) {
	if sent := d.batch.sent; sent.isPiece {
		for i := range resp.ErrorRecords {
			resp.ErrorRecords[i].RelativeOffset += int32(sent.From)
		}
		slices.SortFunc(resp.ErrorRecords, func(x, y kmsg.ProduceResponseTopicPartitionErrorRecord) int {
			return cmp.Compare(x.RelativeOffset, y.RelativeOffset)
		})
		resp.BaseOffset = -1 // a piece that timed out has an offset, which is not the batch's
	}
	if code := errcode.AfterPartialWrite(resp.ErrorCode); d.position > 0 && code != resp.ErrorCode {
		errcode.Set(&resp, code, d.afterProgress("the broker returned "+kerr.TypedErrorForCode(resp.ErrorCode).Message))
	}
	d.finish(resp)
}

// withdraw times out in place of sending what next chose.
func (d *delivery) withdraw(reason string) {
	if d.inDoubt = false; !d.batch.sent.isPiece {
		d.session.Withdraw(&d.batch.PartitionBatch)
	}
	d.timeOut(reason)
}

func (d *delivery) timeOut(reason string) {
	resp := errcode.New(kerr.RequestTimedOut.Code, reason)
	if d.position > 0 {
		errcode.Set(&resp, resp.ErrorCode, d.afterProgress(reason))
		resp.LogStartOffset = d.first.LogStartOffset
	}
	d.finish(resp)
}

func (d *delivery) afterProgress(reason string) string {
	return fmt.Sprintf("%d of %d records were stored, then %s", d.position, d.batch.Count, reason)
}

func (d *delivery) finish(resp errcode.Response) {
	d.batch.state, d.batch.response = done, resp
	d.close()
}
