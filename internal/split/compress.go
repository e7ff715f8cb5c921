package split

import (
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// Compression says how an oversized batch may be compressed. The zero value forbids it.
type Compression struct {
	Codec protocol.Codec
	// AllowsZstd is true from Produce v7 on (KIP-110).
	AllowsZstd bool
}

// codecFor returns the codec to try on a topic, or None.
func (c Compression) codecFor(magic int8, configs *limits.Configs) protocol.Codec {
	if c.Codec == protocol.None {
		return protocol.None
	}
	// A topic that forces a codec would undo any other, and its consumers know that one.
	codec := configs.StoredCodec(c.Codec)
	if codec == protocol.Zstd && (!c.AllowsZstd || magic < 2 || configs != nil && configs.OldFormat) {
		return protocol.Gzip
	}
	return codec
}

// Compress makes the pieces use another codec if that may help, and reports whether it did.
func (c *Cutter) Compress(allowed Compression, limit limits.Limit, whole limits.Size, now time.Time) bool {
	sent, codec := c.Codec, allowed.codecFor(c.Magic, limit.Configs)
	if codec == protocol.None || codec == sent {
		return false
	}
	whole = c.measured(limit, whole)
	// Compressing can get a record rejected: by max.decompressed.message.bytes, or because it grows. Only a certain
	// rejection counts here, since a retry must choose the same codec or a piece in doubt may no longer fit.
	floor := largestSendable(limit)
	_, aloneAsSent := c.largestAlone(limit, floor)
	var unfit []int // as sent; offloaded, such a record may grow as it likes
	if c.offloading != nil && aloneAsSent > 0 {
		unfit = slices.Collect(c.recordsOver(limit, floor))
	}
	wasUnfit := func(i int) bool {
		_, found := slices.BinarySearch(unfit, i)
		return found
	}
	c.setCodec(codec)
	if c.CheckRuns(1) != nil {
		c.setCodec(sent)
		return false
	}
	stillUnfit, harmless := map[int]bool{}, true
	if unfit == nil {
		_, alone := c.largestAlone(limit, floor)
		harmless = alone <= aloneAsSent
	} else {
		for i := range c.recordsOver(limit, floor) {
			stillUnfit[i], harmless = true, harmless && wasUnfit(i)
		}
	}
	if harmless && limit.Configs.ValidateBeside(c.Records, func(i int) bool { return stillUnfit[i] }, now) == nil {
		// If there is no memory to compress it all at once, its start stands for the rest, and it goes in pieces.
		to := c.LongestRun(0)
		size := c.Build(limit, 0, to).Size.Bytes
		ratio := float64(size) / float64(c.PlainSize(0, to))
		if to < c.Count {
			size = int(ratio * float64(c.PlainSize(0, c.Count)))
		}
		if sent == protocol.None || size < whole.Bytes {
			if c.ratio = ratio; to == c.Count {
				c.compressed = size
			}
			return true
		}
	}
	c.setCodec(sent)
	return false
}

func (c *Cutter) setCodec(codec protocol.Codec) {
	c.SetCodec(codec)
	c.last, c.ahead = Piece{}, false
}
