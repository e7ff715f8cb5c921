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

// takesRoom notes each amount that is taken.
type takesRoom struct {
	protocol.FixedRoom
	takes []int
}

func (r *takesRoom) Take(n int) error { r.takes = append(r.takes, n); return nil }

func TestLZ4IsDecompressedWithoutOutgrowingItsBuffer(t *testing.T) {
	records := k.Noise(1, 6000, 1000)
	for _, r := range records {
		clear(r.Value[250:])
	}
	data := k.Batch{Magic: 2, Codec: k.LZ4, Records: records}.Encode()
	for range 2 { // in franz-go's blocks of 4 MiB, and then in those of 64 KiB, as pieces and other clients have
		room := &takesRoom{FixedRoom: 1 << 30}
		opened, err := protocol.OpenRecords(data, room)
		k.Must(t, err)
		k.Equal(t, "one take each for the records, the reader and the index", len(room.takes), 3)
		k.Equal(t, "the buffer is under twice the records", room.takes[0] < 12_000_000, true)
		data = opened.AppendBatch(nil, 0, opened.Count)
		opened.Close()
	}
}
