package diagnosis_test

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestRecorderFollowsTheTopicAndOutlivesADroppedFlow(t *testing.T) {
	e := diagnosis.NewWithin(diagnosis.FullBytes / 800) // two topics
	batch := func(second int64, topic string) *observe.Batch {
		return &observe.Batch{Time: time.Unix(second, 0), Topic: topic, ClientID: "app", Outcome: observe.Fit, Limit: 1}
	}
	counts := func() map[string]int {
		batches := map[string]int{}
		for _, topic := range e.Report(time.Unix(3600, 0)).Topics {
			batches[topic.Name] = topic.Batches
		}
		return batches
	}
	idle, late := e.Recorder(), e.Recorder()
	for _, topic := range []string{"a", "a", "b", "a", "b"} {
		idle.Batches([]observe.Batch{*batch(0, topic)})
	}
	late.Batches([]observe.Batch{*batch(0, "c")})
	k.Equal(t, "at the bound", fmt.Sprint(counts()), "map[a:3 b:2]")

	late.Batches([]observe.Batch{*batch(3600, "c")})
	idle.Batches([]observe.Batch{*batch(3600, "b")})
	k.Equal(t, "once the idle flows are dropped", fmt.Sprint(counts()), "map[b:1 c:1]")
}

func TestBatchesOfOneRequestGiveTheReportThatTheyGiveOneByOne(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	together, apart := diagnosis.New(), diagnosis.New()
	recorder := together.Recorder()
	for second := range 200 {
		batches := make([]observe.Batch, 20)
		for i := range batches {
			b := fitting(fmt.Sprint("app-", second/10), 1+random.IntN(910_000))
			b.Time, b.Partition, b.Checksum, b.Topic = now.Add(time.Duration(second)*time.Second), int32(i), random.Uint32(), fmt.Sprint("topic-", i/7)
			switch random.IntN(200) {
			case 0:
				b.Error = kerr.InvalidRecord.Code
			case 1:
				b.Codec = protocol.Gzip
			case 2:
				b.Outcome, b.Bytes = observe.Split, 2_000_000
			}
			batches[i] = *b
			apart.Batch(b)
		}
		recorder.Batches(batches)
	}
	k.Equal(t, "the reports are the same", reflect.DeepEqual(together.Report(minute(4)), apart.Report(minute(4))), true)
}

func BenchmarkRequestWith100PartitionsThatFit(b *testing.B) {
	recorder, batches := diagnosis.New().Recorder(), make([]observe.Batch, 100)
	for i := range batches {
		batches[i] = *fitting("app", 1000+i)
		batches[i].Partition = int32(i)
	}
	for b.Loop() {
		recorder.Batches(batches)
	}
}
