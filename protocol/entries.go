package protocol

import (
	"math/bits"
	"sync"
)

const (
	entryBytes = 32
	// largestPooledIndex is the class of 1 MiB. Rounding a larger index up would cost more than allocating it does.
	largestPooledIndex = 15
)

// entry locates a record in Records.data. It holds no pointers, so a large index costs the collector nothing.
type entry struct {
	timestamp int64
	// hash is that of the bytes from start to end, if the Records are hashed.
	hash uint64
	// start and end enclose, for magic 2, what follows the offset delta; for a message, all of it.
	start, end int32
	// size is the record's length as it was sent.
	size       int32
	attributes byte
	nullKey    bool
}

// indexes[c] holds indexes of 1<<c entries. Without them, the index is nearly all the garbage that a split makes.
var indexes [largestPooledIndex + 1]sync.Pool

func indexClass(records int) int { return bits.Len(uint(max(records, 1) - 1)) }

// indexCapacity returns how many entries the index of so many records has.
func indexCapacity(records int) int {
	if class := indexClass(records); class <= largestPooledIndex {
		return 1 << class
	}
	return records
}

// getIndex returns an index that may still hold another batch's entries.
func getIndex(records int) []entry {
	if class := indexClass(records); class <= largestPooledIndex {
		if index, ok := indexes[class].Get().(*[]entry); ok {
			return (*index)[:records]
		}
	}
	return make([]entry, records, indexCapacity(records))
}

func releaseIndex(index []entry) {
	if class := indexClass(cap(index)); index != nil && class <= largestPooledIndex {
		indexes[class].Put(&index)
	}
}
