package metrics_test

import (
	"fmt"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/metrics"
)

func TestHistogramsOfBatchesAreAsPrometheusWouldMakeThem(t *testing.T) {
	const limit = 1000
	own, reference := prometheus.NewPedanticRegistry(), prometheus.NewRegistry()
	m, err := metrics.New(own, 5)
	k.Must(t, err)
	histogram := func(name string, buckets ...float64) *prometheus.HistogramVec {
		vec := prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Buckets: buckets}, []string{"topic"})
		k.Must(t, reference.Register(vec))
		return vec
	}
	size := histogram("batchfit_batch_size_bytes", 1<<8, 1<<10, 1<<12, 1<<14, 1<<16, 1<<18, 1<<19, 1<<20, 1<<21, 1<<22, 1<<24, 1<<26)
	fill := histogram("batchfit_batch_limit_ratio", 0.1, 0.5, 0.8, 0.9, 1, 2, 5)
	for i, bytes := range []int{0, 100, 101, 256, 257, 900, 1000, 1001, 5000, 5001, 1 << 20, 1 << 26, 1<<26 + 1} {
		topic := []string{"a", "b", "not UTF-8: \xff"}[i%3]
		m.Batch(&observe.Batch{Topic: topic, Outcome: observe.Fit, Bytes: bytes, Limit: limit})
		size.WithLabelValues(observe.Text(topic)).Observe(float64(bytes))
		fill.WithLabelValues(observe.Text(topic)).Observe(float64(bytes) / limit)
	}
	gather := func(registry *prometheus.Registry) (text string) {
		families, err := registry.Gather()
		k.Must(t, err)
		for _, family := range families {
			for _, series := range family.GetMetric() {
				if h := series.GetHistogram(); h != nil && len(series.GetLabel()) > 0 {
					text += fmt.Sprintln(family.GetName(), series.GetLabel(), h.GetSampleCount(), h.GetSampleSum(), h.GetBucket(), h.GetCreatedTimestamp().GetSeconds() > 0)
				}
			}
		}
		return text
	}
	k.Equal(t, "the histograms", gather(own), gather(reference))
}
