package kafkatest

import (
	"bytes"
	"flag"
	"math"
	"os"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"
	"pgregory.net/rapid"
)

// RunSeeded runs a package's tests with a fixed seed for its property tests. -rapid.seed chooses another.
func RunSeeded(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.nofailfile", "true")
	os.Exit(m.Run())
}

// AnyBatch generates batches of every format and codec, with nulls, headers and sequences that wrap.
func AnyBatch() *rapid.Generator[Batch] {
	field := rapid.Custom(func(t *rapid.T) []byte {
		size := rapid.IntRange(-1, 300).Draw(t, "size")
		switch {
		case size < 0:
			return nil
		case rapid.Bool().Draw(t, "compresses"):
			return bytes.Repeat([]byte{'a'}, size)
		}
		return Noise(rapid.Uint64().Draw(t, "seed"), 1, size)[0].Value
	})
	record := rapid.Custom(func(t *rapid.T) Record {
		r := Record{Key: field.Draw(t, "key"), Value: field.Draw(t, "value"), Timestamp: rapid.Int64Range(0, 1<<41).Draw(t, "timestamp")}
		for range rapid.IntRange(0, 2).Draw(t, "headers") {
			r.Headers = append(r.Headers, kmsg.Header{Key: "header", Value: field.Draw(t, "header")})
		}
		return r
	})
	return rapid.Custom(func(t *rapid.T) Batch {
		b := Batch{Magic: rapid.SampledFrom([]int8{2, 2, 1, 0}).Draw(t, "magic"), Codec: rapid.Int8Range(None, Zstd).Draw(t, "codec")}
		if b.Magic < 2 && b.Codec == Zstd {
			b.Codec = None
		}
		b.Xerial = b.Codec == Snappy && rapid.Bool().Draw(t, "xerial")
		if b.Magic == 2 && rapid.Bool().Draw(t, "idempotent") {
			b.Producer = &Producer{ID: 5, Epoch: 2, Transactional: rapid.Bool().Draw(t, "transactional"),
				Sequence: rapid.SampledFrom([]int32{0, 17, math.MaxInt32 - 3}).Draw(t, "sequence")}
		}
		count := rapid.IntRange(1, 200).Draw(t, "count")
		b.Records = rapid.SliceOfN(record, count, count).Draw(t, "records")
		return b
	})
}
