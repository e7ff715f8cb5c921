package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/batchfit/batchfit/internal/observe"
)

var (
	batchLabels   = []string{"topic", "client_id", "outcome"}
	batchesDesc   = prometheus.NewDesc("batchfit_batches_total", "Batches that clients sent, by what became of them.", batchLabels, nil)
	softLimitDesc = prometheus.NewDesc("batchfit_soft_limit_batches_total",
		"Those of batchfit_batches_total that were over only --limit or a rule, and that the broker would take whole.", batchLabels, nil)
)

// outcomeSeries counts a client's batches with one outcome.
type outcomeSeries struct {
	outcome        observe.Outcome
	all, softLimit uint64
	createdAt      time.Time
}

// count needs Metrics.mu.
func (c *clientSeries) count(b *observe.Batch) {
	i := 0
	for i < len(c.outcomes) && c.outcomes[i].outcome != b.Outcome {
		i++
	}
	if i == len(c.outcomes) {
		c.outcomes = append(c.outcomes, outcomeSeries{outcome: b.Outcome, createdAt: time.Now()})
	}
	if c.outcomes[i].all++; b.Outcome != observe.Fit && b.OverSoftLimitOnly() {
		c.outcomes[i].softLimit++
	}
}

// batchCounters collects both counters of batches at one instant. The alerts subtract one from the other, and would fire if a
// scrape saw a batch in only one.
type batchCounters struct{ *Metrics }

func (batchCounters) Describe(descs chan<- *prometheus.Desc) {
	descs <- batchesDesc
	descs <- softLimitDesc
}

func (c batchCounters) Collect(series chan<- prometheus.Metric) {
	type labelled struct {
		clientKey
		outcomeSeries
	}
	c.mu.Lock()
	all := make([]labelled, 0, len(c.clients))
	for key, client := range c.clients {
		for _, outcome := range client.outcomes {
			all = append(all, labelled{key, outcome})
		}
	}
	c.mu.Unlock()
	for _, s := range all {
		send := func(desc *prometheus.Desc, n uint64) {
			series <- prometheus.MustNewConstMetricWithCreatedTimestamp(desc, prometheus.CounterValue, float64(n), s.createdAt, s.topic, s.clientID, string(s.outcome))
		}
		if send(batchesDesc, s.all); s.softLimit > 0 {
			send(softLimitDesc, s.softLimit)
		}
	}
}
