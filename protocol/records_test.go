package protocol_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"reflect"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"pgregory.net/rapid"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestMain(m *testing.M) { k.RunSeeded(m) }

func TestAnyRunOfRecordsIsAFaithfulBatch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		original := k.AnyBatch().Draw(t, "batch")
		want, err := k.Decode(original.Encode())
		if err != nil {
			t.Fatal(err)
		}
		records, err := protocol.OpenRecords(original.Encode(), protocol.FixedRoom(1<<30))
		if err != nil {
			t.Fatal(err)
		}
		defer records.Close()
		from := rapid.IntRange(0, records.Count-1).Draw(t, "from")
		to := rapid.IntRange(from+1, records.Count).Draw(t, "to")

		got, err := k.Decode(records.AppendBatch(nil, from, to))
		if err != nil {
			t.Fatal(err)
		}
		want.Records = want.Records[from:to]
		if p := want.Producer; p != nil {
			p.Sequence = int32((int64(p.Sequence) + int64(from)) & math.MaxInt32)
		}
		if !reflect.DeepEqual(got, want) {
			t.Fatalf("got %+v, want %+v", got, want)
		}
		if uncompressed := len(k.Uncompressed(want.Records).Encode()); records.PlainSize(from, to) != uncompressed {
			t.Fatalf("PlainSize is %d, want %d", records.PlainSize(from, to), uncompressed)
		}
	})
}

func TestConvertedBatchHasTheSameRecords(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		data := k.AnyBatch().Draw(t, "batch").Encode()
		want, _ := k.Decode(data)
		records, err := protocol.OpenRecords(data, protocol.FixedRoom(1<<30))
		if err != nil {
			t.Fatal(err)
		}
		defer records.Close()
		codec := rapid.Int8Range(k.None, k.Zstd).Draw(t, "codec")
		records.Upgrade()
		records.SetCodec(protocol.Codec(codec))
		got, err := k.Decode(records.AppendBatch(nil, 0, records.Count))
		if err != nil || got.Magic != 2 || got.Codec != codec || !reflect.DeepEqual(got.Records, want.Records) {
			t.Fatalf("got %+v and %v, want %+v", got, err, want)
		}
	})
}

func TestMalformedBatchesAreRejectedWithTheirCause(t *testing.T) {
	changed := func(batch k.Batch, change func([]byte) []byte) []byte {
		batch.Records = k.Noise(1, 3, 20)
		return change(batch.Encode())
	}
	sealed := func(at int, value ...byte) []byte {
		return changed(k.Batch{Magic: 2}, func(b []byte) []byte { copy(b[at:], value); return k.Seal(b) })
	}
	flip := func(b []byte) []byte { b[len(b)-5] ^= 1; return b }
	counted := func(n uint32) []byte {
		return changed(k.Batch{Magic: 2}, func(b []byte) []byte {
			binary.BigEndian.PutUint32(b[23:], n-1)
			binary.BigEndian.PutUint32(b[57:], n)
			return k.Seal(b)
		})
	}
	for cause, data := range map[string][]byte{
		"too few for a header":  nil,
		"unknown magic":         sealed(16, 9),
		"has no codec 7":        sealed(22, 7),
		"control":               sealed(22, 0x20),
		"base offset":           sealed(7, 1),
		"last offset delta":     sealed(26, 9),
		"not valid gzip":        sealed(22, 1),
		"not valid snappy":      sealed(22, 2),
		"not valid lz4":         sealed(22, 3),
		"not valid zstd":        sealed(22, 4),
		"bytes follow them":     counted(2),
		"ends in record 3":      counted(4),
		"too many for its":      counted(math.MaxInt32),
		"batch's CRC":           changed(k.Batch{Magic: 2}, flip),
		"CRC of message 2":      changed(k.Batch{Magic: 1}, flip),
		"length does not match": changed(k.Batch{Magic: 2}, func(b []byte) []byte { return b[:len(b)-1] }),
		"ends in message 2":     changed(k.Batch{}, func(b []byte) []byte { return b[:len(b)-1] }),
		"holds one batch":       changed(k.Batch{Magic: 2}, func(b []byte) []byte { return append(b, b...) }),
	} {
		_, err := protocol.OpenRecords(data, protocol.FixedRoom(1<<30))
		k.Contains(t, fmt.Sprint(err), cause)
	}
}

func TestOddBatchesThatBrokersAcceptComeOutAsSoundPieces(t *testing.T) {
	records := k.Noise(1, 200, 20)
	withHorizon := k.Uncompressed(records).Encode()
	withHorizon[22] |= 0x40
	for name, data := range map[string][]byte{
		"offset deltas of 0":       k.Batch{Magic: 2, Records: records, ZeroOffsetDeltas: true}.Encode(),
		"a delete horizon":         k.Seal(withHorizon),
		"a padded batch":           append(k.Uncompressed(records).Encode(), 0, 0, 0),
		"a padded message set":     append(k.Batch{Magic: 1, Records: records}.Encode(), 0, 0, 0),
		"a padded, compressed set": append(k.Batch{Magic: 1, Codec: k.Gzip, Records: records}.Encode(), 0, 0, 0),
	} {
		t.Run(name, func(t *testing.T) {
			opened, err := protocol.OpenRecords(data, protocol.FixedRoom(1<<30))
			k.Must(t, err)
			defer opened.Close()
			encoded := opened.AppendBatch(nil, 100, 200)
			piece, err := k.Decode(encoded)
			k.Must(t, err)
			k.Equal(t, "the same records", reflect.DeepEqual(piece.Records, records[100:]), true)
			if opened.Magic == 2 {
				k.Equal(t, "size", len(encoded), opened.PlainSize(100, 200))
				k.Equal(t, "the base timestamp is kept", bytes.Equal(encoded[27:35], data[27:35]), name == "a delete horizon")
			}
		})
	}
}

func TestDecompressionStopsAtItsBound(t *testing.T) {
	for codec := int8(k.Gzip); codec <= k.Zstd; codec++ {
		bomb := k.Batch{Magic: 2, Codec: codec, Records: []k.Record{{Value: make([]byte, 1<<20)}}}
		_, err := protocol.OpenRecords(bomb.Encode(), protocol.FixedRoom(1<<16))
		rejection, ok := errors.AsType[*protocol.BatchError](err)
		k.Equal(t, k.Codecs[codec]+" is rejected for its size", ok && rejection.Code == kerr.MessageTooLarge.Code, true)
	}
}

func TestOldLZ4HeaderChecksumIsReadAndKept(t *testing.T) {
	// The frame header that Kafka 0.8 and 0.9 write: the right checksum would be 0x82.
	const right, old = "\x04\x22\x4d\x18\x60\x40\x82", "\x04\x22\x4d\x18\x60\x40\x1a"
	piece := func(data []byte) []byte {
		records, err := protocol.OpenRecords(data, protocol.FixedRoom(1<<30))
		k.Must(t, err)
		defer records.Close()
		return records.AppendBatch(nil, 0, records.Count)
	}
	data := piece(k.Batch{Codec: k.LZ4, Records: k.Noise(1, 3, 20)}.Encode())
	k.Equal(t, "a right checksum stays right", bytes.Contains(data, []byte(right)), true)
	data = bytes.Replace(data, []byte(right), []byte(old), 1)
	binary.BigEndian.PutUint32(data[12:], crc32.ChecksumIEEE(data[16:]))
	k.Equal(t, "an old checksum stays old", bytes.Contains(piece(data), []byte(old)), true)
}
