package split

import (
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// LikelyEnd returns where the piece that starts at a record will probably end, without building it. That is certain for
// uncompressed records, and otherwise Next's first try.
func (c *Cutter) LikelyEnd(limit limits.Limit, from int) int {
	if limit.Configs.StoredCodec(c.Codec) == protocol.None || c.Codec == protocol.None && c.Magic == 2 {
		return max(c.Reach(from, limit.PieceSize()), from+1)
	}
	return max(c.guess(from, limit.PieceSize(), c.ratio), from+1)
}
