package split

import (
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// Examination says whether an oversized batch is at fault, or one of its records.
type Examination struct {
	// LargestBytes is the uncompressed size of the largest record.
	LargestIndex, LargestBytes int
	// UnfitBytes, unless 0, is the size of a record that is over the limit even alone and compressed.
	UnfitIndex, UnfitBytes int
}

// Examine opens a batch to find that out.
func Examine(data []byte, limit limits.Limit, budget protocol.Room) (e Examination, err error) {
	records, err := openRecords(data, budget)
	if err != nil {
		return e, err
	}
	c := &Cutter{Records: records, onlyMeasures: true} // it cuts nothing, so it needs no ratio
	defer c.Close()
	e.LargestIndex, e.LargestBytes = c.Largest(0, c.Count)
	e.UnfitIndex, e.UnfitBytes = c.largestAlone(limit, limit.Bytes)
	return e, c.starved
}
