package split

import (
	"cmp"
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

// compress switches the cutter to another codec if that may help, and reports whether it did.
func (c *cutter) compress(allowed Compression, limit limits.Limit, whole limits.Size, now time.Time) bool {
	records, sent := c.records, c.records.Codec
	codec := allowed.codecFor(records.Magic, limit.Configs)
	if codec == protocol.None || codec == sent {
		return false
	}
	// A topic can bound the records of compressed batches alone, and noise can outgrow the limit when compressed.
	// Only a certain refusal counts: a retry must choose the same codec, or a piece in doubt may no longer fit.
	floor := min(limit.Rejected-1, cmp.Or(limit.MaxSent, limits.Unbounded))
	_, plainAlone := c.largestAlone(limit, floor)
	records.SetCodec(codec)
	if checkRecords(records, limit.Configs, now) == nil {
		_, alone := c.largestAlone(limit, floor)
		size := c.build(limit, 0, records.Count).size
		if alone <= plainAlone && (sent == protocol.None || size.Bytes < whole.Bytes) {
			c.ratio, c.compressed = float64(size.Bytes)/float64(records.PlainSize(0, records.Count)), size.Bytes
			return true
		}
	}
	records.SetCodec(sent)
	return false
}
