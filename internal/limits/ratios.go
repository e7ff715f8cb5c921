package limits

import (
	"sync"

	"github.com/batchfit/batchfit/protocol"
)

const (
	// clearShare is the share of the limit up to which a predicted size clearly fits.
	clearShare = 0.8
	// maxUnmeasured is how many batches in a row may be predicted. An estimate costs about as much as forwarding 60 does.
	maxUnmeasured = 128
	// A ratio up to steadyGrowth times the highest recent one shows that the content is much as before.
	steadyGrowth = 1.125
	// fading is how far each estimate draws an earlier extreme towards its own ratio.
	fading = 1.0 / 16
)

// ratios predicts what a topic that recompresses will store of a batch, from its recent estimates. It lasts as long as
// the topic's Configs pointer. Nil ratios predict nothing.
type ratios struct {
	mu sync.Mutex // guards the rest
	// sentWith has an entry for each codec but None, whose batches need no decompressing.
	sentWith [protocol.Zstd]ratio
}

// ratio holds sizes for each byte sent.
type ratio struct {
	latestStored, highestStored, lowestUncompressed float32
	// interval is how many batches the latest estimate stands for, and left how many of those are still to come.
	interval, left uint8
}

// newRatios returns nil for a topic that stores batches as sent or uncompressed. Their sizes there are exact, so those that
// fit are pipelined and reject mode rejects the others. A prediction would give up both.
func newRatios(c *Configs) *ratios {
	if !c.Recompresses || c.Codec == protocol.None {
		return nil
	}
	return new(ratios)
}

func (rs *ratios) covers(batch protocol.Batch) bool {
	return rs != nil && batch.Magic == 2 && batch.Codec != protocol.None
}

// predict returns the size of a batch of sent bytes, if it clearly fits and need not be measured as a sample.
func (rs *ratios) predict(batch protocol.Batch, sent int, l Limit) (Size, bool) {
	// The broker corrects a wrong prediction only against its own limit.
	if !rs.covers(batch) || l.Source == SourceOperator {
		return Size{}, false
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	r, bound := &rs.sentWith[batch.Codec-1], min(l.Safe, l.Cap)
	if r.left == 0 || sent > bound || float32(sent)*r.highestStored > clearShare*float32(bound) || r.mayBeAdmitted(sent, l) {
		return Size{}, false
	}
	r.left--
	return Size{Bytes: max(sent, int(float32(sent)*r.latestStored)), Least: sent, Most: Unbounded}, true
}

// mayBeAdmitted reports whether a batch may fit even uncompressed. Then it is worth opening: it needs no estimate, and
// other requests can follow it without waiting.
func (r *ratio) mayBeAdmitted(sent int, l Limit) bool {
	return float32(sent)*r.lowestUncompressed <= float32(l.Safe)
}

// learn notes a batch that was opened. Estimate is 0 if it needed none.
func (rs *ratios) learn(batch protocol.Batch, sent, uncompressed, estimate int, l Limit) {
	if !rs.covers(batch) {
		return
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	r, inflation := &rs.sentWith[batch.Codec-1], float32(uncompressed)/float32(sent)
	if estimate == 0 {
		if !r.mayBeAdmitted(sent, l) {
			r.lowestUncompressed, r.interval, r.left = inflation, 0, 0
		}
		return
	}
	stored := float32(estimate) / float32(sent)
	if r.highestStored == 0 {
		r.lowestUncompressed = inflation
	}
	if stored <= steadyGrowth*r.highestStored {
		r.interval = uint8(min(max(2*int(r.interval), 1), maxUnmeasured))
	} else {
		r.interval = 0
	}
	r.left, r.latestStored = r.interval, stored
	r.highestStored = max(stored, r.highestStored+fading*(stored-r.highestStored))
	r.lowestUncompressed = min(inflation, r.lowestUncompressed+fading*(inflation-r.lowestUncompressed))
}

// expire has the next batch of each codec measured.
func (rs *ratios) expire() {
	if rs == nil {
		return
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for i := range rs.sentWith {
		rs.sentWith[i].left = 0
	}
}
