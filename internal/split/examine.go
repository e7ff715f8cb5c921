package split

import (
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// Examination says whether an oversized batch is at fault, or one of its records.
type Examination struct {
	// LargestBytes is the uncompressed size of the largest record.
	LargestIndex, LargestBytes int
	// UnfitBytes, unless 0, is the size of a record that is over the limit even alone and compressed. Then the rest is set.
	UnfitIndex, UnfitBytes int
	Unfit                  protocol.Outline
	Alone                  observe.AloneSizes
	// Invalid, unless 0, is the error that the topic has for the records however they are batched.
	Invalid int16
}

// Examine opens a batch to find that out.
func Examine(data []byte, limit limits.Limit, budget protocol.Room, now time.Time) (e Examination, err error) {
	records, err := openRecords(data, budget)
	if err != nil {
		return e, err
	}
	c := &Cutter{Records: records, onlyMeasures: true} // it cuts nothing, so it needs no ratio
	defer c.Close()
	e.LargestIndex, e.LargestBytes = c.Largest(0, c.Count)
	if violation := limit.Configs.Validate(records, now); violation != nil {
		e.Invalid = violation.Code
	}
	for i := range c.Count {
		if !c.mayBeOver(i, limit.Bytes) {
			continue
		}
		if alone := c.Build(limit, i, i+1).Size.Bytes; alone > limit.Bytes {
			if e.Alone.AllUnfit += alone; alone > e.UnfitBytes {
				e.UnfitIndex, e.UnfitBytes = i, alone
			}
		}
	}
	if err = c.starved; e.UnfitBytes > 0 {
		e.Unfit, e.Alone.Counted = c.Outline(e.UnfitIndex), e.UnfitBytes
	}
	return e, err
}

// TryCodecs fills in what the largest record takes with other codecs, which tells whether compression is a remedy. That
// takes far longer than Examine. A size that cannot be measured stays 0.
func TryCodecs(data []byte, limit limits.Limit, budget protocol.Room, alone *observe.AloneSizes) {
	records, err := openRecords(data, budget)
	if err != nil {
		return
	}
	c := &Cutter{Records: records, onlyMeasures: true}
	defer c.Close()
	if alone.Sent = alone.Counted; limit.Configs.StoredCodec(c.Codec) != c.Codec {
		alone.Sent = c.largestAloneWith(c.Codec, limit)
	}
	alone.Gzipped = c.largestAloneWith(protocol.Gzip, limit)
}

// largestAloneWith bounds what a record takes alone with a codec that the topic keeps, or returns 0 if there is no memory
// to find out. Records that are far below the limit are not compressed for that.
func (c *Cutter) largestAloneWith(codec protocol.Codec, limit limits.Limit) int {
	if c.setCodec(codec); c.CheckRuns(1) != nil {
		return 0
	}
	floor := limit.Bytes / 4
	if _, size := c.largestAlone(limits.Limit{}, floor); c.starved == nil {
		return max(size, floor)
	}
	return 0
}

// Describe puts the result in a batch's observation.
func (e *Examination) Describe(b *observe.Batch) {
	b.LargestIndex, b.LargestRecord, b.UnfitIndex, b.UnfitRecord, b.Unfit, b.Alone = e.LargestIndex, e.LargestBytes, e.UnfitIndex, e.UnfitBytes, e.Unfit, e.Alone
	b.Invalid = e.Invalid
}
