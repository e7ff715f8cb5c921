package diagnosis

import (
	"cmp"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// spell follows whether something that went wrong still does.
type spell struct {
	timeline
	lastAt time.Time
	// healthySince is the time of the first healthy batch after lastAt, or zero.
	healthySince time.Time
	// recovered is false while that may be only the small last batch of a job that will fail again.
	recovered bool
}

func (s *spell) recur(at time.Time, counts tally) {
	s.add(at, counts, findingSpans)
	s.lastAt, s.healthySince, s.recovered = at, time.Time{}, false
}

// healthy notes a healthy batch, or request. Reconnected is true if its connection is newer than the trouble, as after a fix.
func (s *spell) healthy(at time.Time, reconnected bool) {
	if s.lastAt.IsZero() || s.recovered {
		return
	}
	if s.healthySince.IsZero() || reconnected {
		s.healthySince = at
	}
	s.recovered = reconnected || at.Sub(s.healthySince) >= healthyFor
}

// endedAt returns when the client had been healthy for healthyFor, or zero if it has not yet.
func (s *spell) endedAt(now time.Time) time.Time {
	if end := s.healthySince.Add(healthyFor); s.recovered && !end.After(now) {
		return end
	}
	return time.Time{}
}

func (s *spell) clone() spell {
	return spell{slices.Clone(s.timeline), s.lastAt, s.healthySince, s.recovered}
}

// troubleKind is what can be wrong with a batch.
type troubleKind uint8

const (
	unfit        troubleKind = iota // it holds a record that is over the limit even alone
	oversized                       // it is over the limit without such a record
	offloaded                       // it holds such a record, for the offload store
	overSoft                        // it is over only the operator's limit, and went to the broker
	failing                         // it failed, and its size is not the reason
	forged                          // it holds a record that would pass for a stub
	unseen                          // it was too large, and lost with acks=0
	resent                          // it came again after it had failed
	near                            // it is close to the limit
	recompressed                    // the topic stores it with another codec
)

// maxErrors bounds the kinds of error that a trouble, or a flow, tells apart.
const maxErrors = 8

// trouble counts a flow's batches of one kind, and keeps the evidence. For offloaded, its records and bytes are only those that
// went to the store.
type trouble struct {
	kind troubleKind
	// code is the error of a failing batch. Each has a trouble of its own.
	code int16
	spell
	errors []*errorCount
	evidence
}

// errorCount counts the records that failed with one error.
type errorCount struct {
	code int16
	timeline
	// lastAt is the latest such failure, and splitMode is true if that was in split mode.
	lastAt    time.Time
	splitMode bool
	configs   *limits.Configs // the topic's at that time
	// waiting counts those behind which no batch of their partition has been stored.
	waiting int
}

func (c *errorCount) name() string { return observe.Failure{Code: c.code}.Name() }

// evidence holds the worst that a trouble's batches have shown, and how the latest was treated.
type evidence struct {
	// The largest batch as the broker counts it, the largest as it was sent, and the largest uncompressed record.
	bytes, sent, largestRecord int
	// meanRecord is the most that a batch took for each record, and growth the most that one grew by when it was stored.
	meanRecord int
	growth     float64
	// record is the latest that was too large, with its place in its batch and its size alone.
	record                   protocol.Outline
	recordIndex, recordBytes int
	alone                    observe.AloneSizes
	// beside is the most that the other records of such a batch took.
	beside int
	// The most that such a record had in its value and in the rest, and why the latest was not offloaded.
	largestValue, largestKeyAndHeaders int
	obstacle                           observe.Obstacle

	limit                        int
	overRequestLimit             bool
	codec, storedCodec           protocol.Codec
	partition                    int32
	records                      int
	acks0, splitMode, idempotent bool
	invalid                      int16
	outcome                      observe.Outcome
	compressedWith               protocol.Codec
	// saved is true if the proxy got the latest batch stored, by splitting, compressing or offloading.
	saved bool
	// storeFailed is true if the offload store is the cause of the latest failure, and heldOthers if batches behind
	// one that it failed are counted too.
	storeFailed, heldOthers bool
	user, cause             string
}

func (t *trouble) note(b *observe.Batch, failure observe.Failure) {
	if b.StoredCodec != t.storedCodec || b.Codec != t.codec || !t.endedAt(b.Time).IsZero() {
		t.evidence = evidence{}
	}
	counts := tallyOf(b)
	if t.kind == offloaded {
		counts.records, counts.bytes = b.Offload.Records, b.Offload.Bytes
	}
	t.recur(b.Time, counts)
	t.bytes, t.sent, t.largestRecord = max(t.bytes, b.Bytes), max(t.sent, b.SentBytes), max(t.largestRecord, b.LargestRecord)
	t.meanRecord, t.growth = max(t.meanRecord, b.Bytes/max(b.Records, 1)), max(t.growth, float64(b.Bytes)/float64(max(b.SentBytes, 1)))
	if b.UnfitRecord > 0 {
		t.record, t.recordIndex, t.recordBytes, t.beside = b.Unfit, b.UnfitIndex, b.UnfitRecord, max(t.beside, b.Bytes-b.UnfitRecord)
		t.alone = t.alone.Max(observe.AloneSizes{Counted: b.UnfitRecord, Sent: b.Alone.Sent, Gzipped: b.Alone.Gzipped})
		t.largestValue, t.largestKeyAndHeaders = max(t.largestValue, b.Unfit.ValueBytes), max(t.largestKeyAndHeaders, b.Unfit.KeyBytes+b.Unfit.HeaderBytes)
		t.obstacle = b.Offload.Obstacle
	}
	t.limit, t.overRequestLimit, t.codec, t.storedCodec = b.Limit, b.OverRequestLimit(), b.Codec, b.StoredCodec
	t.partition, t.records, t.acks0, t.splitMode, t.user = b.Partition, b.Records, b.Acks == 0, b.SplitMode, b.User
	t.invalid, t.outcome, t.compressedWith, t.idempotent = b.Invalid, b.Outcome, b.CompressedWith, b.Idempotent
	t.saved = failure.Records == 0 && (b.Outcome == observe.Split || b.Outcome == observe.Compressed || b.Outcome == observe.Offloaded)
	if failure.Records > 0 {
		t.cause, t.storeFailed = observe.Text(cmp.Or(b.Offload.StoreError, b.Cause)), b.Offload.StoreError != "" || b.Offload.BehindStoreFailure
	}
}

// errorCount returns nil if there are too many kinds of error, or there is no room for one.
func (e *Engine) errorCount(t *trouble, code int16) *errorCount {
	i := slices.IndexFunc(t.errors, func(c *errorCount) bool { return c.code == code })
	if i < 0 && len(t.errors) < maxErrors && e.timelines < e.maxTimelines {
		e.timelines++
		i, t.errors = len(t.errors), append(t.errors, &errorCount{code: code})
	}
	if i < 0 {
		return nil
	}
	return t.errors[i]
}

// hasRecordOverLimit reports whether one record is over the limit as its client sends it.
func (t *trouble) hasRecordOverLimit() bool {
	return t.recordBytes > 0 || t.compressedWith == protocol.None && t.meanRecord > t.limit || t.codec == protocol.None && t.storedCodec == protocol.None && t.compressedWith == protocol.None && t.largestRecord > t.limit
}

// needsCompression reports whether a record fits only as the proxy compresses it.
func (t *trouble) needsCompression() bool {
	return t.compressedWith != protocol.None && t.compressedWith != t.codec && t.largestRecord > t.limit
}

func (t *trouble) clone() *trouble {
	c := *t
	c.spell, c.errors = t.spell.clone(), make([]*errorCount, len(t.errors))
	for i, count := range t.errors {
		c.errors[i] = new(*count)
		c.errors[i].timeline = slices.Clone(count.timeline)
	}
	return &c
}
