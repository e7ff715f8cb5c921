package diagnosis_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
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
