package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// Every batch is counted in two histograms. Prometheus's own take several atomic operations each, so these are plain
// counts under Metrics.mu, which the batch holds anyway.

var (
	sizeBounds = [...]float64{1 << 8, 1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 19, 1 << 20, 1 << 21, 1 << 22, 1 << 24, 1 << 26}
	fillBounds = [...]float64{0.1, 0.5, 0.8, 0.9, 1, 2, 5}

	sizeDesc = prometheus.NewDesc("batchfit_batch_size_bytes", "Size of the batches that clients sent, as the broker counts it.", []string{"topic"}, nil)
	fillDesc = prometheus.NewDesc("batchfit_batch_limit_ratio", "Size of the batches that clients sent, as a share of their topic's limit.", []string{"topic"}, nil)
)

// histogram has a count for each of its bounds, and then one for the values above them all.
type histogram struct {
	sum    float64
	counts [max(len(sizeBounds), len(fillBounds)) + 1]uint64
}

func (h *histogram) observe(bounds []float64, value float64) {
	bucket := 0
	for bucket < len(bounds) && value > bounds[bucket] {
		bucket++
	}
	h.counts[bucket]++
	h.sum += value
}

func (h *histogram) metric(desc *prometheus.Desc, bounds []float64, createdAt time.Time, topic string) prometheus.Metric {
	buckets, count := make(map[float64]uint64, len(bounds)), uint64(0)
	for i, bound := range bounds {
		count += h.counts[i]
		buckets[bound] = count
	}
	return prometheus.MustNewConstHistogramWithCreatedTimestamp(desc, count+h.counts[len(bounds)], h.sum, buckets, createdAt, topic)
}

// topicHistograms is the collector of every topic's histograms.
type topicHistograms struct{ metrics *Metrics }

func (topicHistograms) Describe(descs chan<- *prometheus.Desc) {
	descs <- sizeDesc
	descs <- fillDesc
}

// Collect copies the series first, so that no batch waits for a scrape.
func (c topicHistograms) Collect(out chan<- prometheus.Metric) {
	c.metrics.mu.Lock()
	topics := make([]topicSeries, 0, len(c.metrics.topics))
	for _, topic := range c.metrics.topics {
		topics = append(topics, *topic)
	}
	c.metrics.mu.Unlock()
	for i := range topics {
		topic := &topics[i]
		out <- topic.size.metric(sizeDesc, sizeBounds[:], topic.createdAt, topic.label)
		out <- topic.fill.metric(fillDesc, fillBounds[:], topic.createdAt, topic.label)
	}
}
