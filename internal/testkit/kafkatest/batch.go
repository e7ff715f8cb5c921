// Package kafkatest holds what tests need to talk Kafka: batches, a raw client, and a model of a broker. It
// shares no code with the protocol package, so that the two check each other.
package kafkatest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"time"

	"github.com/klauspost/compress/snappy/xerial"
	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Codecs names the codecs in the order of their numbers.
var Codecs = []string{"none", "gzip", "snappy", "lz4", "zstd"}

// The codecs' numbers.
const (
	None = iota
	Gzip
	Snappy
	LZ4
	Zstd
)

// Record is a record's contents.
type Record struct {
	Key, Value []byte
	Headers    []kmsg.Header
	Timestamp  int64
}

// Producer is the state that an idempotent producer puts in a batch.
type Producer struct {
	ID            int64
	Epoch         int16
	Sequence      int32
	Transactional bool
}

// Batch is a batch or message set. Magic is the format's number, so the zero value is the oldest.
type Batch struct {
	Magic    int8
	Codec    int8
	Xerial   bool
	Producer *Producer
	Records  []Record
	// ZeroOffsetDeltas numbers every record 0, as Sarama did before 1.16.
	ZeroOffsetDeltas bool
}

// Uncompressed returns an uncompressed batch in today's format, without idempotence.
func Uncompressed(records []Record) Batch { return Batch{Magic: 2, Records: records} }

// Noise returns n records that do not compress, with values of the given size. Equal seeds give equal values.
func Noise(seed uint64, n, size int) []Record {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	noise := rand.NewChaCha8(key)
	records := make([]Record, n)
	for i := range records {
		records[i] = Record{Value: make([]byte, size), Timestamp: 1_700_000_000_000 + int64(i)}
		_, _ = noise.Read(records[i].Value)
	}
	return records
}

// Stamped gives records timestamps that lead up to a time, and returns them. Those of Noise lie years back, so that a
// proxy sends their pieces one at a time.
func Stamped(at time.Time, records []Record) []Record {
	for i := range records {
		records[i].Timestamp = at.UnixMilli() - int64(len(records)-i)
	}
	return records
}

// Values returns the records' values.
func Values(records ...[]Record) [][]byte {
	var values [][]byte
	for _, run := range records {
		for _, r := range run {
			values = append(values, r.Value)
		}
	}
	return values
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

const transactionalBit = 0x10

// Encode returns the batch as a producer sends it.
func (b Batch) Encode() []byte {
	if b.Magic < 2 {
		return b.encodeMessageSet()
	}
	h := kmsg.RecordBatch{
		Magic: 2, Attributes: int16(b.Codec), PartitionLeaderEpoch: -1, ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1,
		NumRecords: int32(len(b.Records)), LastOffsetDelta: int32(len(b.Records) - 1),
		FirstTimestamp: b.Records[0].Timestamp, MaxTimestamp: b.Records[0].Timestamp,
	}
	if p := b.Producer; p != nil {
		h.ProducerID, h.ProducerEpoch, h.FirstSequence = p.ID, p.Epoch, p.Sequence
		if p.Transactional {
			h.Attributes |= transactionalBit
		}
	}
	var body []byte
	for i, r := range b.Records {
		record := kmsg.Record{TimestampDelta64: r.Timestamp - h.FirstTimestamp, OffsetDelta: int32(i), Key: r.Key, Value: r.Value, Headers: r.Headers}
		if b.ZeroOffsetDeltas {
			record.OffsetDelta = 0
		}
		body = record.AppendTo(body[:0])[1:] // without its length, which is 0 so far
		h.Records = append(kbin.AppendVarint(h.Records, int32(len(body))), body...)
		h.MaxTimestamp = max(h.MaxTimestamp, r.Timestamp)
	}
	h.Records = b.compress(h.Records)
	return Seal(h.AppendTo(nil))
}

// Seal sets the length and CRC of an encoded magic 2 batch to match its bytes.
func Seal(batch []byte) []byte {
	binary.BigEndian.PutUint32(batch[8:], uint32(len(batch)-12))
	binary.BigEndian.PutUint32(batch[17:], crc32.Checksum(batch[21:], castagnoli))
	return batch
}

func (b Batch) encodeMessageSet() []byte {
	var set []byte
	newest := int64(0)
	for i, r := range b.Records {
		set, newest = b.appendMessage(set, i, None, r), max(newest, r.Timestamp)
	}
	if b.Codec == None {
		return set
	}
	return b.appendMessage(nil, len(b.Records)-1, b.Codec, Record{Value: b.compress(set), Timestamp: newest})
}

func (b Batch) appendMessage(dst []byte, offset int, codec int8, r Record) []byte {
	start := len(dst)
	if b.Magic == 0 {
		dst = (&kmsg.MessageV0{Offset: int64(offset), Attributes: codec, Key: r.Key, Value: r.Value}).AppendTo(dst)
	} else {
		dst = (&kmsg.MessageV1{Offset: int64(offset), Magic: 1, Attributes: codec, Timestamp: r.Timestamp, Key: r.Key, Value: r.Value}).AppendTo(dst)
	}
	m := dst[start:]
	binary.BigEndian.PutUint32(m[8:], uint32(len(m)-12))
	binary.BigEndian.PutUint32(m[12:], crc32.ChecksumIEEE(m[16:]))
	return dst
}

func (b Batch) compress(src []byte) []byte {
	switch {
	case b.Codec == None:
		return src
	case b.Codec == Snappy && b.Xerial:
		return xerial.Encode(nil, src)
	}
	codecs := []kgo.CompressionCodec{Gzip: kgo.GzipCompression(), Snappy: kgo.SnappyCompression(), LZ4: kgo.Lz4Compression(), Zstd: kgo.ZstdCompression()}
	compressor, _ := kgo.DefaultCompressor(codecs[b.Codec])
	packed, _ := compressor.Compress(new(bytes.Buffer), src)
	return packed
}

var decompressor = kgo.DefaultDecompressor()

// Decode reads a batch or message set, and checks its lengths, CRCs and offsets. Magic 0 gives timestamps of -1.
func Decode(data []byte) (Batch, error) {
	if len(data) > 16 && data[16] < 2 {
		return decodeMessageSet(data)
	}
	var h kmsg.RecordBatch
	if err := h.ReadFrom(data); err != nil {
		return Batch{}, err
	}
	if int(h.Length)+12 != len(data) || uint32(h.CRC) != crc32.Checksum(data[21:], castagnoli) || h.LastOffsetDelta != h.NumRecords-1 {
		return Batch{}, errors.New("wrong length, CRC or count")
	}
	b := Batch{Magic: 2, Codec: int8(h.Attributes & 7)}
	if h.ProducerID >= 0 {
		b.Producer = &Producer{h.ProducerID, h.ProducerEpoch, h.FirstSequence, h.Attributes&transactionalBit != 0}
	}
	uncompressed, err := b.decompress(h.Records)
	newest := int64(-1 << 63)
	for len(uncompressed) > 0 && err == nil {
		length, n := kbin.Varint(uncompressed)
		var r kmsg.Record
		if n <= 0 || length < 0 || n+int(length) > len(uncompressed) || r.ReadFrom(uncompressed[:n+int(length)]) != nil || int(r.OffsetDelta) != len(b.Records) {
			return b, fmt.Errorf("record %d is malformed", len(b.Records))
		}
		b.Records = append(b.Records, Record{r.Key, r.Value, r.Headers, h.FirstTimestamp + r.TimestampDelta64})
		uncompressed, newest = uncompressed[n+int(length):], max(newest, h.FirstTimestamp+r.TimestampDelta64)
	}
	if err == nil && (len(b.Records) != int(h.NumRecords) || newest != h.MaxTimestamp) {
		err = errors.New("the header's count or largest timestamp is wrong")
	}
	return b, err
}

func decodeMessageSet(data []byte) (Batch, error) {
	b := Batch{Magic: int8(data[16])}
	for set := (kbin.Reader{Src: data}); len(set.Src) > 0; {
		set.Int64()
		m := kbin.Reader{Src: set.Bytes()}
		if crc := m.Uint32(); !m.Ok() || crc != crc32.ChecksumIEEE(m.Src) {
			return b, errors.New("wrong length or CRC")
		}
		m.Int8()
		codec, r := m.Int8()&7, Record{Timestamp: -1}
		if b.Magic == 1 {
			r.Timestamp = m.Int64()
		}
		if r.Key, r.Value = m.NullableBytes(), m.NullableBytes(); codec == None {
			b.Records = append(b.Records, r)
			continue
		}
		b.Codec = codec
		uncompressed, err := b.decompress(r.Value)
		if err != nil {
			return b, err
		}
		inner, err := decodeMessageSet(uncompressed)
		if err != nil {
			return b, err
		}
		b.Records = append(b.Records, inner.Records...)
	}
	return b, nil
}

func (b *Batch) decompress(src []byte) ([]byte, error) {
	b.Xerial = b.Codec == Snappy && bytes.HasPrefix(src, []byte("\x82SNAPPY"))
	return decompressor.Decompress(src, kgo.CompressionCodecType(b.Codec))
}
