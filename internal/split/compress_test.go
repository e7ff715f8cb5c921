package split

import (
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestBatchThatFitsOnceCompressedIsCompressedOnce(t *testing.T) {
	now, budget := time.UnixMilli(0), protocol.FixedRoom(1<<30)
	data := k.Uncompressed([]k.Record{{Value: make([]byte, 50_000)}, {Value: make([]byte, 100)}}).Encode()
	limit := limits.NewTable().Topic("events").Limit(now).Capped(10_000)
	_, size, _ := limit.Measure(data, budget)
	c, err := Open(data, size, budget)
	k.Must(t, err)
	defer c.Close()
	k.Equal(t, "it compresses", c.Compress(Compression{Codec: protocol.Gzip}, limit, size, now), true)

	const mark = 0xff // compressing again would overwrite it
	c.out.B[0] = mark
	piece, violation := c.First(limit, now)
	k.Equal(t, "it goes whole", violation == nil && piece.To == 2, true)
	k.Equal(t, "the first byte", piece.Data[0], mark)
}
