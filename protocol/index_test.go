package protocol_test

import (
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// readRecord reads what follows a record's length with kbin, as kmsg does, but is as strict as a broker.
func readRecord(body []byte) (record protocol.Record, ok bool) {
	r := kbin.Reader{Src: body}
	r.Int8()
	record = protocol.Record{Bytes: len(body), Timestamp: r.Varlong()}
	r.Varint()
	record.NullKey = r.VarintBytes() == nil
	r.VarintBytes()
	headers := r.Varint()
	for i := int32(0); i < headers && r.Ok(); i++ {
		r.Span(int(r.Varint()))
		r.VarintBytes()
	}
	return record, headers >= 0 && r.Ok() && len(r.Src) == 0
}

func FuzzRecordWalk(f *testing.F) {
	for _, record := range []kmsg.Record{
		{},
		{TimestampDelta64: -1 << 40, OffsetDelta: 1 << 20, Key: []byte{}, Value: make([]byte, 64)},
		{TimestampDelta64: 8191, Key: []byte("key"), Headers: []kmsg.Header{{Key: "h", Value: []byte("v")}, {}}},
	} {
		body := record.AppendTo(nil)[1:]
		for at := range body {
			f.Add(body[:at+1])
			for _, changed := range []byte{0x01, 0x03, 0x80, 0xff} {
				f.Add(slices.Concat(body[:at], []byte{changed}, body[at+1:]))
			}
		}
	}
	header := k.Uncompressed([]k.Record{{}}).Encode()[:protocol.BatchOverhead]
	f.Fuzz(func(t *testing.T, body []byte) {
		want, ok := readRecord(body)
		opened, err := protocol.OpenRecords(k.Seal(kbin.AppendVarintBytes(slices.Clone(header), body)), protocol.FixedRoom(1<<20))
		if k.Equal(t, "it is valid", err == nil, ok); ok {
			defer opened.Close()
			k.Equal(t, "the record", opened.At(0), want)
		}
	})
}

func TestWrongCRCIsFoundInEveryBlockAndExplainsOtherFaults(t *testing.T) {
	data := k.Uncompressed(k.Noise(1, 2000, 50)).Encode()
	for at := 23; at < len(data); at += 97 {
		data[at] ^= 0x40
		_, err := protocol.OpenRecords(data, protocol.FixedRoom(1<<30))
		k.Contains(t, fmt.Sprint(err), "batch's CRC")
		data[at] ^= 0x40
	}
}

func TestSnappyThatOnlyOtherDecodersReadIsRejected(t *testing.T) {
	plain := k.Uncompressed([]k.Record{{Value: []byte("aaaaaaaaa")}}).Encode()
	header, record := plain[:protocol.BatchOverhead], plain[protocol.BatchOverhead:]
	header[22] = k.Snappy
	// A literal up to the first letter, two copies of four letters, and a literal of the header count.
	open := func(length []byte, secondOffset byte) error {
		block := slices.Concat(length, []byte{6 << 2}, record[:7], []byte{1, 1, 1, secondOffset, 0, 0})
		opened, err := protocol.OpenRecords(k.Seal(slices.Concat(header, block)), protocol.FixedRoom(1<<20))
		if err == nil {
			opened.Close()
		}
		return err
	}
	length := binary.AppendUvarint(nil, uint64(len(record)))
	k.Must(t, open(length, 1))
	k.Contains(t, fmt.Sprint(open(length, 0)), "not valid snappy") // S2's repeated offset
	k.Contains(t, fmt.Sprint(open([]byte{length[0] | 0x80, 0x80, 0x80, 0x80, 0x80, 0}, 1)), "not valid snappy")
}
