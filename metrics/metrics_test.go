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
