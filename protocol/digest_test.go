package protocol_test

import (
	"math"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// The journal stores digests, so a release that changed one would take a retry for other records.
func TestDigestsKeepTheirValues(t *testing.T) {
	records := k.Noise(1, 300, 990)
	records[1].Key, records[2].Value, records[3].Headers = []byte("key"), nil, []kmsg.Header{{Key: "h", Value: []byte("v")}}
	for _, c := range []struct {
		producer    *k.Producer
		whole, part uint64
	}{
		{&k.Producer{ID: 1}, 0xd87b595f6054dee5, 0x759819942cf82af4},
		{&k.Producer{ID: 1, Sequence: math.MaxInt32 - 100}, 0xec1c1e2a205b2bd3, 0x9418977be3ccf82c},
		{nil, 0x9679d3d7b62da7ab, 0xa771e41f97b78c6c},
	} {
		for codec := range int8(k.Zstd + 1) {
			opened, err := protocol.OpenRecords(k.Batch{Magic: 2, Codec: codec, Producer: c.producer, Records: records}.Encode(), protocol.FixedRoom(1<<30))
			k.Must(t, err)
			k.Equal(t, "the batch", opened.Digest(0, 300), c.whole)
			k.Equal(t, "a run", opened.Digest(2, 150), c.part)
			opened.Close()
		}
	}
}
