//go:build !race

package protocol_test

import (
	"runtime"
	"testing"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// A new version of a codec's library can need more than is counted for it.
func TestEncodingAllocatesNoMoreThanIsCounted(t *testing.T) {
	for codec := int8(k.Gzip); codec <= k.Zstd; codec++ {
		records, err := protocol.OpenRecords(k.Batch{Magic: 2, Codec: codec, Xerial: codec == k.Snappy, Records: k.Noise(1, 3000, 1000)}.Encode(), protocol.FixedRoom(1<<30))
		k.Must(t, err)
		dst := make([]byte, 0, records.MaxEncodedSize(0, records.Count))
		runtime.GC()
		runtime.GC() // the second empties the pools
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		records.AppendBatch(dst, 0, records.Count)
		runtime.ReadMemStats(&after)
		allocated, counted := int(after.TotalAlloc-before.TotalAlloc), records.EncodingBytes(0, records.Count)
		t.Logf("%s allocates %d bytes, and %d are counted", k.Codecs[codec], allocated, counted)
		k.Equal(t, k.Codecs[codec]+" is within what is counted", allocated <= counted, true)
	}
}
