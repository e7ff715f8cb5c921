package metrics_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/metrics"
)

func TestSeriesAreCappedAndIdleOnesAreDropped(t *testing.T) {
	registry := prometheus.NewRegistry()
	m, err := metrics.New(registry, 5)
	k.Must(t, err)
	gather := func() (series int, text string) {
		families, err := registry.Gather()
		k.Must(t, err)
		for _, family := range families {
			series += len(family.GetMetric())
		}
		return series, fmt.Sprint(families)
	}
	flood := func(from, to int) {
		for i := from; i < to; i++ {
			m.Batch(&observe.Batch{Time: time.Unix(0, 0), Topic: fmt.Sprint("topic-", i%50), ClientID: fmt.Sprint("client-", i), Outcome: observe.Fit, Limit: 1})
		}
	}
	flood(0, 100)
	capped, _ := gather()
	flood(100, 10_000)
	series, _ := gather()
	k.Equal(t, "series", series, capped)

	m.Batch(&observe.Batch{Time: time.Unix(3600, 0), Topic: "later-topic", ClientID: "later-client", Outcome: observe.Fit})
	_, text := gather()
	k.Contains(t, text, "later-topic", "later-client")
}

func TestRecorderFollowsTheTopicAndOutlivesDroppedSeries(t *testing.T) {
	registry := prometheus.NewRegistry()
	m, err := metrics.New(registry, 2)
	k.Must(t, err)
	counts := func() (text string) {
		families, err := registry.Gather()
		k.Must(t, err)
		for _, family := range families {
			for _, series := range family.GetMetric() {
				if labels := series.GetLabel(); family.GetName() == "batchfit_batches_total" {
					text += fmt.Sprintf("%s/%s=%.0f ", labels[0].GetValue(), labels[2].GetValue(), series.GetCounter().GetValue())
				}
			}
		}
		return text
	}
	batch := func(second int64, clientID, topic string) *observe.Batch {
		return &observe.Batch{Time: time.Unix(second, 0), Topic: topic, ClientID: clientID, Outcome: observe.Fit, Limit: 1}
	}
	idle, late := m.Recorder(), m.Recorder()
	for _, b := range []*observe.Batch{batch(0, "app", "a"), batch(0, "app", "a"), batch(0, "app", "b"), batch(0, "new", "b"), batch(0, "app", "b")} {
		idle.Batches([]observe.Batch{*b})
	}
	late.Batches([]observe.Batch{*batch(0, "app", "c")})
	k.Equal(t, "at the cap", counts(), "(other)/(other)=1 (other)/b=1 app/a=2 app/b=2 ")

	late.Batches([]observe.Batch{*batch(3600, "app", "c")})
	idle.Batches([]observe.Batch{*batch(3600, "app", "b")})
	k.Equal(t, "once the idle series are dropped", counts(), "app/b=1 app/c=1 ")
}
