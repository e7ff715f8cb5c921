package split_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/split"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestCutsDoNotDependOnAPredictedSize(t *testing.T) {
	data, now, budget := k.Batch{Magic: 2, Codec: k.Gzip, Records: jsonRecords(1000)}.Encode(), time.UnixMilli(0), protocol.FixedRoom(1<<30)
	topic := limits.NewTable().Topic("events")
	topic.Read(now, limits.Configs{Bytes: 100_000, Recompresses: true, Codec: protocol.LZ4})
	limit := topic.Limit(now)
	cuts := func(size limits.Size) string {
		c, err := split.Open(data, size, budget)
		k.Must(t, err)
		defer c.Close()
		var ends []int
		for from := 0; from < c.Count; ends = append(ends, from) {
			from = c.Next(limit, from).To
		}
		return fmt.Sprint(ends)
	}
	_, own, _ := limit.Measure(data, budget)
	k.Equal(t, "cuts", cuts(limits.Size{Bytes: own.Bytes * 21 / 20, Least: own.Least, Most: limits.Unbounded}), cuts(own))
}
