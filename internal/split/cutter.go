// Package split cuts a batch into pieces: smaller batches of the same format that hold its records in order.
package split

import (
	"cmp"
	"fmt"
	"math"
	"sort"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// A compressed piece aims a little under the limit, so that one compression is usually enough. It is cut
	// again if it comes out over the limit or under goodFill.
	aimFill  = 0.95
	goodFill = 0.85

	// guidedTries is how many cuts follow the compression ratio before bisection takes over.
	guidedTries = 4
)

// Piece is the records From up to To, encoded as a batch. Its Data lasts until the Cutter makes another.
type Piece struct {
	From, To int
	Data     []byte
	Size     limits.Size
	// IsStub is true if it is an offloaded record. It has no Data until that has its Stub.
	IsStub bool
}

// Cutter makes the pieces of one batch. A cut depends only on the batch, its start, the limit and --max-decompressed, so a
// restarted proxy makes the same.
type Cutter struct {
	*protocol.Records
	// whole is the size that the broker counts for the batch, and sent its length.
	whole limits.Size
	sent  int
	// ratio is the size that the broker counts for each uncompressed byte of the whole batch, or 0 until it is needed.
	ratio float64
	// compressed is the size of the whole batch, if Compress has changed its codec.
	compressed int

	offloading *Offloading // nil unless records may be offloaded
	offloaded  []*Offloaded
	// Obstacle is why a record could not be offloaded, if one was tried.
	Obstacle observe.Obstacle

	// out holds the last piece, which was built under lastLimit. If ahead is true, it is the one that Next returns.
	out       *buffer.Buffer
	last      Piece
	lastLimit limits.Limit
	ahead     bool
	// counted is what the budget has for out. It stays at promised or more, so that a batch which is open takes no more
	// memory later, however many others its connection opens meanwhile.
	counted, promised int
	// onlyMeasures is true if a piece without memory may be left unmade. Starved is then the budget's error.
	onlyMeasures bool
	starved      error
}

// Open verifies and decompresses a batch of the given size. Errors are of type *protocol.BatchError.
func Open(data []byte, whole limits.Size, budget protocol.Room) (*Cutter, error) {
	return OpenOffloading(data, whole, budget, limits.Limit{}, nil)
}

// OpenOffloading is Open for a batch whose records may be offloaded, unless offloading is nil.
func OpenOffloading(data []byte, whole limits.Size, budget protocol.Room, limit limits.Limit, offloading *Offloading) (*Cutter, error) {
	records, err := protocol.OpenRecords(data, budget)
	if err != nil {
		return nil, err
	}
	c := &Cutter{Records: records, whole: whole, sent: len(data), offloading: offloading}
	if err := records.CheckRuns(1); err != nil && !c.offloadUnencodable(limit) {
		records.Close()
		return nil, err
	}
	return c, nil
}

// openRecords fails too if there would be no memory to encode one of the records.
func openRecords(data []byte, budget protocol.Room) (*protocol.Records, error) {
	records, err := protocol.OpenRecords(data, budget)
	if err != nil {
		return nil, err
	}
	if err := records.CheckRuns(1); err != nil {
		records.Close()
		return nil, err
	}
	return records, nil
}

// Close frees the decompressed records and the last piece.
func (c *Cutter) Close() {
	c.out.Release()
	c.Records.Close()
}

// Build returns the piece with exactly these records, whatever its size.
func (c *Cutter) Build(limit limits.Limit, from, to int) Piece {
	if c.last.From == from && c.last.To == to && c.lastLimit == limit {
		return c.last
	}
	switch at, offloaded := c.findOffloaded(from); {
	case offloaded && to == from+1:
		c.last = c.buildStub(limit, c.offloaded[at])
	case c.encode(from, to):
		c.last = Piece{From: from, To: to, Data: c.out.B, Size: limit.MeasureRun(c.Records, from, to, len(c.out.B))}
	default:
		return Piece{}
	}
	c.lastLimit, c.ahead = limit, false
	return c.last
}

// Next returns the piece that starts at a record. Asking again for the same piece costs nothing.
func (c *Cutter) Next(limit limits.Limit, from int) Piece {
	if !c.ahead || c.last.From != from || c.lastLimit != limit {
		c.cut(limit, from, limit.PieceSize())
		c.ahead = true
	}
	return c.last
}

// First returns the first piece, unless the broker would reject a later one: the pieces before a rejected one would
// be stored again at each of the client's retries.
func (c *Cutter) First(limit limits.Limit, now time.Time) (Piece, *limits.Violation) {
	if c.compressed > 0 && !limit.Exceeds(c.compressed) && len(c.offloaded) == 0 { // as one batch it stays atomic, with exact offsets
		return c.Build(limit, 0, c.Count), nil
	}
	// A first piece is over half the target, so once it is stored, every record up to that size is known to fit.
	target := limit.PieceSize()
	index, alone := c.largestAlone(limit, min(max(limit.Safe, target/2), cmp.Or(limit.MaxSent, limits.Unbounded)))
	if c.runEnd(0) < c.Count { // then memory or a stub, not the target, may end the first piece
		index, alone = c.largestAlone(limit, min(limit.Safe, cmp.Or(limit.MaxSent, limits.Unbounded)))
	}
	if alone >= limit.Rejected || alone > 0 && limit.Unsendable(len(c.Build(limit, index, index+1).Data)) {
		return Piece{}, c.tooLarge(index, alone)
	}
	if violation := limit.Configs.ValidateBeside(c.Records, c.isOffloaded, now); violation != nil {
		return Piece{}, violation
	}
	if p := c.cut(limit, 0, target); p.Size.Bytes >= alone {
		return p, nil
	}
	// The limit is not known closely enough to tell whether that record fits. A first piece of its size either
	// proves that it does, or is rejected while nothing is stored yet.
	last := sort.Search(min(index, c.runEnd(0)-1), func(last int) bool { return c.Build(limit, 0, last+1).Size.Bytes >= alone })
	if p := c.Build(limit, 0, last+1); (last == index || p.Size.Bytes >= alone) && p.Size.Bytes < limit.Rejected && !limit.Unsendable(len(p.Data)) {
		return p, nil
	}
	// No piece can prove it. Go on only if it probably fits: the record is within Kafka's default limit and, on a
	// topic with a lower one, well under the size that was rejected.
	// A stub never shares a piece, so that is all there is to go by for it, and it has to be far smaller.
	likely, likelyStub := limits.Default, limits.Default
	if limit.Rejected <= limits.Default {
		likely, likelyStub = protocol.BatchOverhead+2*(limit.Rejected-protocol.BatchOverhead)/3, limit.Rejected/16
	}
	switch before := len(c.offloaded); {
	case alone <= likely:
	case c.offloading == nil, !c.offloadOver(limit, max(likely, limit.Safe)):
		return Piece{}, RecordTooLarge(index, alone)
	case len(c.offloaded) > before: // their stubs have to fit too
		return c.First(limit, now)
	}
	for _, o := range c.offloaded {
		if c.Fields(o.Index).BytesBesideValue() > max(likelyStub, limit.Safe) {
			return Piece{}, c.tooLarge(o.Index, c.Build(limit, o.Index, o.Index+1).Size.Bytes)
		}
	}
	return c.cut(limit, 0, target), nil
}

func (c *Cutter) tooLarge(index, alone int) *limits.Violation {
	if c.isOffloaded(index) {
		c.Obstacle = observe.LargeKeyOrHeader
	}
	return RecordTooLarge(index, alone)
}

// RecordTooLarge describes a record that takes alone bytes as a batch by itself, which is over the limit.
func RecordTooLarge(index, alone int) *limits.Violation {
	return &limits.Violation{Code: kerr.MessageTooLarge.Code, Reason: fmt.Sprintf("record %d is too large even alone, as a batch of %d bytes", index, alone)}
}

// cut returns a well-filled piece of at most target bytes that starts at a record, or that record alone if even
// it is larger.
func (c *Cutter) cut(limit limits.Limit, from, target int) Piece {
	if c.isOffloaded(from) {
		return c.Build(limit, from, from+1)
	}
	// A piece that ends at fits is within the target. One that ends at over is not, or cannot be made.
	fits, over := from, c.runEnd(from)+1
	c.promised = buffer.Capacity(min(target, c.MaxEncodedSize(from, over-1)))
	to, certain := c.firstTry(limit, from, target)
	if certain {
		over = min(over, to+1)
	}
	for try := 1; ; try++ {
		p := c.Build(limit, from, max(min(to, over-1), fits+1))
		if p.Size.Bytes <= target {
			fits = p.To
		} else {
			over = p.To
		}
		switch {
		case p.To == fits && (fits+1 >= over || float64(p.Size.Bytes) >= goodFill*float64(target)), over == from+1:
			return p
		case over == fits+1:
			return c.Build(limit, from, fits)
		case try < guidedTries:
			to = c.guess(from, target, float64(p.Size.Bytes)/float64(c.PlainSize(from, p.To)))
		case fits > from: // no more than twice what fits, since a try costs as much as it covers
			to = min((fits+over)/2, 2*fits-from)
		default:
			to = (fits + over) / 2
		}
	}
}

// LikelyEnd returns where the piece that Next would return probably ends, without building it.
func (c *Cutter) LikelyEnd(limit limits.Limit, from int) int {
	to, _ := c.firstTry(limit, from, limit.PieceSize())
	return max(min(to, c.runEnd(from)), from+1)
}

// firstTry returns where to cut first. That is certain if the limit applies to the uncompressed size, as received or as stored.
func (c *Cutter) firstTry(limit limits.Limit, from, target int) (to int, certain bool) {
	if limit.Configs.StoredCodec(c.Codec) == protocol.None || c.Codec == protocol.None && c.Magic == 2 {
		return c.Reach(from, target), true
	}
	if c.ratio == 0 {
		c.ratio = float64(c.measured(limit, c.whole).Bytes) / float64(c.PlainSize(0, c.Count))
	}
	return c.guess(from, target, c.ratio), false
}

// measured returns the whole batch's own size in place of a predicted one, which would make cuts depend on other batches.
func (c *Cutter) measured(limit limits.Limit, whole limits.Size) limits.Size {
	if whole.Predicted() {
		return limit.MeasureRun(c.Records, 0, c.Count, c.sent)
	}
	return whole
}

func (c *Cutter) guess(from, target int, ratio float64) int {
	return c.Reach(from, int(min(aimFill*float64(target)/ratio, math.MaxInt32)))
}

// mayBeOver reports whether a record may take more than so many bytes alone. Its own length leaves out its batch's header
// and, at most, a wrapper message's.
func (c *Cutter) mayBeOver(i, bytes int) bool {
	return limits.WorstCase(c.At(i).Bytes+2*protocol.BatchOverhead) > bytes
}

// largestAlone finds the record or stub that makes the largest batch by itself, if that is over floor. Otherwise the
// size is 0.
func (c *Cutter) largestAlone(limit limits.Limit, floor int) (index, size int) {
	for i := range c.Count {
		if !c.mayBeOver(i, max(floor, size)) {
			continue
		}
		if alone := c.Build(limit, i, i+1).Size.Bytes; alone > max(floor, size) {
			index, size = i, alone
		}
	}
	return index, size
}
