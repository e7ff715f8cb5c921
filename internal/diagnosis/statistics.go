package diagnosis

import (
	"math/bits"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

const (
	// Each doubling of size has 1<<fineBits buckets, so a percentile is at most 1/16 too high.
	fineBits = 4
	// drawnBits is how many of those bits the report's buckets drop.
	drawnBits = 2
)

// histogram counts sizes below 2^31.
type histogram struct {
	counts  [32 << fineBits]int
	largest int
	// marked holds the buckets with batches that did not simply fit.
	marked map[int]marks
}

type marks struct{ failed, oversized int }

// mark notes that a batch which was added has failed, or else was oversized.
func (h *histogram) mark(size int, failed bool) {
	if h.marked == nil {
		h.marked = map[int]marks{}
	}
	bucket := min(bucketOf(size), len(h.counts)-1)
	m := h.marked[bucket]
	if failed {
		m.failed++
	} else {
		m.oversized++
	}
	h.marked[bucket] = m
}

func bucketOf(size int) int {
	shift := max(bits.Len(uint(size))-fineBits-1, 0)
	return shift<<fineBits + size>>shift
}

// bucketStart is the smallest size of a bucket.
func bucketStart(bucket int) int {
	shift := max(bucket>>fineBits-1, 0)
	return (bucket - shift<<fineBits) << shift
}

func (h *histogram) add(size int) {
	h.counts[min(bucketOf(size), len(h.counts)-1)]++
	h.largest = max(h.largest, size)
}

func (h *histogram) percentile(percent, total int) int {
	seen := 0
	for bucket, count := range h.counts {
		if seen += count; 100*seen >= percent*total {
			return min(bucketStart(bucket+1)-1, h.largest)
		}
	}
	return h.largest
}

// Bucket counts the batches from one size up to, but not including, another.
type Bucket struct {
	From    int `json:"from_bytes"`
	To      int `json:"to_bytes"`
	Batches int `json:"batches"`
	// Of those, Failed ended in an error, whatever their size, and Oversized were over the limit and did not.
	Failed    int `json:"failed"`
	Oversized int `json:"oversized"`
}

// buckets returns coarser buckets that are not empty. They break at the limit, as near as the fine ones allow.
func (h *histogram) buckets(limit int) (drawn []Bucket) {
	over := bucketOf(limit) + 1
	for from := 0; from < len(h.counts); {
		to := (from>>drawnBits + 1) << drawnBits
		if from < over && over < to {
			to = over
		}
		b := Bucket{From: bucketStart(from), To: bucketStart(to)}
		for ; from < to; from++ {
			if h.counts[from] > 0 {
				b.Batches, b.Failed, b.Oversized = b.Batches+h.counts[from], b.Failed+h.marked[from].failed, b.Oversized+h.marked[from].oversized
			}
		}
		if b.Batches > 0 {
			drawn = append(drawn, b)
		}
	}
	return drawn
}

const (
	rateStep  = 5 * time.Second
	rateSteps = 60
)

// Rate is the traffic of one step of five seconds.
type Rate struct {
	Start     time.Time `json:"start"`
	Batches   int       `json:"batches"`
	Oversized int       `json:"oversized"`
	// Failed counts the batches that ended in an error, oversized or not, and OversizedFailed those that are in both counts.
	Failed          int `json:"failed"`
	OversizedFailed int `json:"oversized_failed"`
	Records         int `json:"records"`
	Bytes           int `json:"bytes"`
}

// rates is a ring of the latest steps.
type rates [rateSteps]struct {
	step int64
	Rate
}

func stepOf(t time.Time) int64 { return max(t.Unix(), 0) / int64(rateStep/time.Second) }

func (r *rates) at(t time.Time) *Rate {
	step := stepOf(t)
	slot := &r[step%rateSteps]
	if slot.step != step {
		slot.step, slot.Rate = step, Rate{}
	}
	return &slot.Rate
}

func (r *rates) add(b *observe.Batch, failed bool) {
	slot := r.at(b.Time)
	slot.Batches, slot.Records, slot.Bytes = slot.Batches+1, slot.Records+b.Records, slot.Bytes+b.Bytes
	if failed {
		slot.Failed++
	}
	if isOversized(b) {
		if slot.Oversized++; failed {
			slot.OversizedFailed++
		}
	}
}

// until returns the steps up to the one that holds now, oldest first.
func (r *rates) until(now time.Time) []Rate {
	list := make([]Rate, 0, rateSteps)
	for step := max(stepOf(now)-rateSteps+1, 0); step <= stepOf(now); step++ {
		var rate Rate
		if slot := &r[step%rateSteps]; slot.step == step {
			rate = slot.Rate
		}
		rate.Start = time.Unix(step*int64(rateStep/time.Second), 0).UTC()
		list = append(list, rate)
	}
	return list
}
