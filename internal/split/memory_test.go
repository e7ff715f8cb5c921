//go:build !race

package split

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/footprint"
	"github.com/batchfit/batchfit/internal/limits"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

const maxDecompressed = 8 << 20

// peakRoom notes the most that is held. It fails beyond most, unless that is 0.
type peakRoom struct{ held, peak, most int }

func (*peakRoom) MaxBytes() int { return maxDecompressed }
func (r *peakRoom) Give(n int)  { r.held -= n }

func (r *peakRoom) Take(n int) error {
	if r.most > 0 && r.held+n > r.most {
		return errors.New("spent")
	}
	r.held += n
	r.peak = max(r.peak, r.held)
	return nil
}

func zeros(n, size int) []k.Record {
	records := k.Noise(1, n, 8)
	for i, r := range records {
		records[i].Value = slices.Concat(r.Value, make([]byte, size))
	}
	return records
}

func TestCuttingStaysWithinItsMemoryHoweverWellABatchCompresses(t *testing.T) {
	records, now := zeros(750, 10_000), time.UnixMilli(0)
	limit := limits.NewTable().Topic("events").Limit(now).Capped(5_000_000)
	for _, batch := range []k.Batch{{Magic: 2}, {Magic: 2, Codec: k.Gzip}, {Magic: 2, Codec: k.Snappy}, {Magic: 2, Codec: k.Zstd}, {Magic: 1, Codec: k.LZ4}} {
		t.Run(fmt.Sprint(k.Codecs[batch.Codec], " in magic ", batch.Magic), func(t *testing.T) {
			batch.Records = records
			data, room := batch.Encode(), new(peakRoom)
			_, size, _ := limit.Measure(data, room)
			c, err := Open(data, size, room)
			k.Must(t, err)
			opened := room.held
			c.Compress(Compression{Codec: protocol.Gzip}, limit, size, now)
			piece, violation := c.First(limit, now)
			k.Equal(t, "it can be cut", violation, nil)
			k.Equal(t, "memory ends the first piece", piece.To < c.Count, true)
			var got []k.Record
			for ; ; piece = c.Next(limit, piece.To) {
				k.Equal(t, "the piece is counted", room.held >= opened+len(piece.Data), true)
				decoded, err := k.Decode(append([]byte(nil), piece.Data...))
				k.Must(t, err)
				if got = append(got, decoded.Records...); piece.To == c.Count {
					break
				}
			}
			c.Close()
			k.SameValues(t, k.Values(got), k.Values(records))
			k.Equal(t, "the peak is within the bound", room.peak <= maxDecompressed*3/2+protocol.SpareBytes+footprint.CodecState, true)
			k.Equal(t, "bytes still held", room.held, 0)
		})
	}
}

func TestBatchWithARecordTooLargeToCompressAgainIsNotOpened(t *testing.T) {
	room := new(peakRoom)
	_, err := Open(k.Batch{Magic: 2, Codec: k.Gzip, Records: zeros(1, 7<<20)}.Encode(), limits.Size{}, room)
	k.Equal(t, "there is no room", errors.Is(err, protocol.ErrNoRoom), true)
	k.Equal(t, "bytes still held", room.held, 0)
}

func TestExaminingFailsRatherThanEncodeWithoutMemory(t *testing.T) {
	limit, data := limits.NewTable().Topic("events").Limit(time.UnixMilli(0)), k.Uncompressed(zeros(2, 2<<20)).Encode()
	e, err := Examine(data, limit, new(peakRoom), time.Time{})
	k.Must(t, err)
	k.Equal(t, "with memory, the record is found", e.UnfitBytes > 2<<20, true)
	_, err = Examine(data, limit, &peakRoom{most: 1 << 20}, time.Time{})
	k.Equal(t, "without, it fails", err != nil, true)
}
