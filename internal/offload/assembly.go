package offload

import (
	"fmt"
	"slices"
	"sync"

	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
	"github.com/batchfit/batchfit/protocol"
)

// assembly puts an object together from chunks, which can come in any order, twice, and among those of other objects.
type assembly struct {
	stub *stub.Stub
	// dst is empty if only the chunks' keys matter.
	dst []byte

	mu sync.Mutex
	// filled are the parts of dst that have their bytes, in order. No two touch.
	filled []span
}

type span struct{ from, to int }

// add reports whether a fetched batch is a chunk of the object.
func (a *assembly) add(batch []byte) (bool, error) {
	if header, err := protocol.ParseBatch(batch); err == nil && header.Magic == 2 && (header.Count != 1 || topicclient.LastOffset(batch) != stub.Offset(batch)) {
		return false, nil // tombstones, or what compaction has left of a batch
	}
	records, err := protocol.OpenFetched(batch, protocol.FixedRoom(largestBatch))
	if err != nil { // another replica's copy may be sound
		return false, fmt.Errorf("the batch at offset %d cannot be read: %w", stub.Offset(batch), err)
	}
	defer records.Close()
	chunk := records.Fields(0)
	switch key, ok := parseChunkKey(chunk.Key); {
	case !ok || key.object != a.stub.Object || chunk.Value == nil:
		return false, nil
	case key.size != a.stub.Size:
		return false, wrongSize(int64(key.size), a.stub)
	case len(chunk.Value) > key.size-key.position:
		return false, fmt.Errorf("%w: the chunk at offset %d goes beyond its end", ErrMissing, stub.Offset(batch))
	case len(a.dst) == 0:
		return true, nil
	default:
		return true, a.fill(key.position, chunk.Value)
	}
}

func (a *assembly) fill(position int, value []byte) error {
	const mostGaps = 1 << 10 // an upload leaves a few at a time
	a.mu.Lock()
	defer a.mu.Unlock()
	copy(a.dst[position:], value)
	merged := span{position, position + len(value)}
	first, _ := slices.BinarySearchFunc(a.filled, merged.from, func(s span, from int) int { return s.to - from })
	end := first
	for ; end < len(a.filled) && a.filled[end].from <= merged.to; end++ {
		merged = span{min(merged.from, a.filled[end].from), max(merged.to, a.filled[end].to)}
	}
	if a.filled = slices.Replace(a.filled, first, end, merged); len(a.filled) > mostGaps {
		return fmt.Errorf("%w: its chunks do not join up", ErrMissing)
	}
	return nil
}

func (a *assembly) complete() bool {
	return len(a.dst) == 0 || slices.Equal(a.filled, []span{{0, len(a.dst)}})
}
