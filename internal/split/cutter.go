// Package split cuts an oversized batch into pieces and decides, answer by answer, what to send next and what
// to tell the client. It has no sockets and no clock.
package split

import (
	"cmp"
	"math"
	"sort"
	"time"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// A compressed piece aims a little under the limit, so that one compression is usually enough, and is cut
	// again if it comes out over the limit or under goodFill.
	aimFill  = 0.95
	goodFill = 0.85

	// guidedTries is how many cuts follow the compression ratio before plain bisection takes over.
	guidedTries = 4
)

// piece is a run of a batch's records, encoded as a batch.
type piece struct {
	from, to int
	data     []byte
	size     limits.Size
	pinned   bool
}

// cutter makes pieces, one at a time: a piece's data lasts until the cutter's next call.
// A cut depends only on the batch, its start and the limit, so that a restarted proxy makes the same.
type cutter struct {
	records *protocol.Records
	out     *buffer.Buffer
	// ratio is the size that the broker counts for each plain byte of the whole batch.
	ratio float64
	// compressed is the size of the whole batch, if the cutter has changed its codec.
	compressed int
	// ready is the piece in out, if it was cut ahead of its time, for readyFor.
	ready    piece
	readyFor limits.Limit
}

func newCutter(records *protocol.Records, whole limits.Size) *cutter {
	return &cutter{records: records, ratio: float64(whole.Bytes) / float64(records.PlainSize(0, records.Count))}
}

func (c *cutter) close() {
	c.records.Close()
	c.out.Release()
}

func (c *cutter) build(limit limits.Limit, from, to int) piece {
	if room := c.records.MaxEncodedSize(from, to); c.out == nil || cap(c.out.B) < room {
		c.out.Release()
		c.out = buffer.Get(room)
	}
	c.ready = piece{}
	c.out.B = c.records.AppendBatch(c.out.B[:0], from, to)
	return piece{from: from, to: to, data: c.out.B, size: limit.MeasureRun(c.records, from, to, len(c.out.B))}
}

// next is cut for the limit's own piece size. It returns the piece that prepare made, if that still holds.
func (c *cutter) next(limit limits.Limit, from int) piece {
	if c.ready.data != nil && c.ready.from == from && c.readyFor == limit {
		return c.ready
	}
	return c.cut(limit, from, limit.PieceSize())
}

func (c *cutter) prepare(limit limits.Limit, from int) {
	c.ready, c.readyFor = c.next(limit, from), limit
}

// cut returns a well-filled piece of at most target bytes that starts at a record, or that record alone if even
// it is larger.
func (c *cutter) cut(limit limits.Limit, from, target int) piece {
	// A piece that ends at fits is within the target. One that ends at over is not, or does not exist.
	fits, over := from, c.records.Count+1
	to := c.guess(from, target, c.ratio)
	if c.countsPlain(limit) {
		to = c.records.Reach(from, target)
		over = to + 1
	}
	for try := 1; ; try++ {
		p := c.build(limit, from, max(min(to, over-1), fits+1))
		if p.size.Bytes <= target {
			fits = p.to
		} else {
			over = p.to
		}
		switch {
		case p.to == fits && (fits+1 >= over || float64(p.size.Bytes) >= goodFill*float64(target)):
			return p
		case over == from+1:
			return p
		case over == fits+1:
			return c.build(limit, from, fits)
		case try < guidedTries:
			to = c.guess(from, target, float64(p.size.Bytes)/float64(c.records.PlainSize(from, p.to)))
		default:
			// Not beyond twice what fits: a try costs as much as it covers.
			to = (fits + over) / 2
			if fits > from {
				to = min(to, 2*fits-from)
			}
		}
	}
}

// first cuts the first piece, unless a later one would be refused: pieces stored ahead of a refusal are stored
// again at each of the client's retries.
func (c *cutter) first(limit limits.Limit, now time.Time) (piece, *fault) {
	if f := checkRecords(c.records, limit.Configs, now); f != nil {
		return piece{}, f
	}
	if c.compressed > 0 && !limit.Exceeds(c.compressed) { // as one batch it stays atomic, with exact offsets
		return c.build(limit, 0, c.records.Count), nil
	}
	// A first piece is over half the target, so once it is stored, no record up to that size is in doubt.
	target := limit.PieceSize()
	index, alone := c.largestAlone(limit, min(max(limit.Safe, target/2), cmp.Or(limit.MaxSent, limits.Unbounded)))
	if alone >= limit.Rejected || alone > 0 && limit.Unsendable(len(c.build(limit, index, index+1).data)) {
		return piece{}, recordTooLarge(index, alone)
	}
	if p := c.cut(limit, 0, target); p.size.Bytes >= alone {
		return p, nil
	}
	// The limit is not known closely enough to tell whether that record fits. A first piece of its size either
	// proves that it does, or is refused while nothing is stored yet.
	if p := c.firstOfAtLeast(limit, alone, index); p.size.Bytes < limit.Rejected && !limit.Unsendable(len(p.data)) {
		return p, nil
	}
	// No piece can prove it. Go on only if the odds are good: the record is within Kafka's default limit and, on a
	// topic with a lower one, well under what was refused.
	if alone > limits.Default || limit.Rejected <= limits.Default && 3*(alone-protocol.BatchOverhead) > 2*(limit.Rejected-protocol.BatchOverhead) {
		return piece{}, recordTooLarge(index, alone)
	}
	return c.cut(limit, 0, target), nil
}

// countsPlain is true if the broker holds the uncompressed size against the limit, as received or as stored.
func (c *cutter) countsPlain(limit limits.Limit) bool {
	return limit.Configs.StoredCodec(c.records.Codec) == protocol.None ||
		c.records.Codec == protocol.None && c.records.Magic == 2
}

func (c *cutter) guess(from, target int, ratio float64) int {
	return c.records.Reach(from, int(min(aimFill*float64(target)/ratio, math.MaxInt32)))
}

// largestAlone finds the record that makes the largest batch by itself, if that is over floor. Otherwise the
// size is 0.
func (c *cutter) largestAlone(limit limits.Limit, floor int) (index, size int) {
	for i := range c.records.Count {
		// A record's own length leaves out its batch's header and, at most, a wrapper's.
		if limits.WorstCase(c.records.At(i).Bytes+2*protocol.BatchOverhead) <= max(floor, size) {
			continue
		}
		if alone := c.build(limit, i, i+1).size.Bytes; alone > max(floor, size) {
			index, size = i, alone
		}
	}
	return index, size
}

// firstOfAtLeast returns the shortest first piece that is as large as size, which record index reaches alone.
func (c *cutter) firstOfAtLeast(limit limits.Limit, size, index int) piece {
	last := sort.Search(index, func(last int) bool { return c.build(limit, 0, last+1).size.Bytes >= size })
	return c.build(limit, 0, last+1)
}
