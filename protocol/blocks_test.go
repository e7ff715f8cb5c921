package protocol_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/klauspost/compress/snappy/xerial"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestPiecesOfManyBlocksAreSound(t *testing.T) {
	records := slices.Concat(k.Noise(1, 9000, 10), k.Noise(2, 3, 200_000), k.Noise(3, 100, 1000))
	opened, err := protocol.OpenRecords(k.Uncompressed(records).Encode(), protocol.FixedRoom(1<<30))
	k.Must(t, err)
	defer opened.Close()
	for _, run := range [][2]int{{0, len(records)}, {1, 9001}, {9001, 9002}, {8999, 9050}} {
		from, to := run[0], run[1]
		encode := func(codec protocol.Codec) []byte {
			const prefix = "a request's start"
			opened.SetCodec(codec)
			encoded := opened.AppendBatch([]byte(prefix), from, to)[len(prefix):]
			piece, err := k.Decode(encoded)
			k.Must(t, err)
			k.SameValues(t, k.Values(piece.Records), k.Values(records[from:to]))
			return encoded
		}
		uncompressed := encode(protocol.None)
		k.Equal(t, "its size", opened.PlainSize(from, to), len(uncompressed))
		k.Equal(t, "the reach of that size", opened.Reach(from, len(uncompressed)), to)
		k.Equal(t, "and of a byte less", opened.Reach(from, len(uncompressed)-1), to-1)

		encode(protocol.LZ4)
		atOnce := xerial.Encode(nil, uncompressed[protocol.BatchOverhead:])
		k.Equal(t, "snappy is as if compressed at once", bytes.Equal(encode(protocol.Snappy)[protocol.BatchOverhead:], atOnce), true)
	}
}
