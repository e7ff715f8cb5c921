package journal

import (
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

type metrics struct {
	entries, unreadable prometheus.Counter
	duration            prometheus.Histogram
}

func newMetrics() *metrics {
	return &metrics{
		entries:    prometheus.NewCounter(prometheus.CounterOpts{Name: "batchfit_journal_entries_total", Help: "Entries that this process wrote to the journal."}),
		unreadable: prometheus.NewCounter(prometheus.CounterOpts{Name: "batchfit_journal_unreadable_total", Help: "Entries of the journal that could not be read, and were skipped."}),
		duration: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "batchfit_journal_write_duration_seconds",
			Help:    "Time that a write to the journal took. One write can hold many entries.",
			Buckets: []float64{0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5},
		}),
	}
}

func (m *metrics) wrote(entries int, took time.Duration) {
	m.entries.Add(float64(entries))
	m.duration.Observe(took.Seconds())
}

var upOptions = prometheus.GaugeOpts{Name: "batchfit_journal_up", Help: "1 if the journal can be written, and 0 if it has failed, hangs, is full or could not be had."}

// RegisterMissing adds the one series of a journal that was wanted and could not be had.
func RegisterMissing(registry prometheus.Registerer) error {
	return registry.Register(prometheus.NewGauge(upOptions))
}

// Register adds the journal's series.
func (j *Journal) Register(registry prometheus.Registerer) (err error) {
	up := prometheus.NewGaugeFunc(upOptions, func() float64 {
		if j.ledger.JournalState(time.Now()).Err() != nil || j.Ready() != nil {
			return 0
		}
		return 1
	})
	producers := prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "batchfit_journal_producers", Help: "Pairs of idempotent producer and partition that the journal holds."}, func() float64 {
		return float64(j.ledger.JournalState(time.Now()).Producers)
	})
	for _, c := range []prometheus.Collector{up, producers, j.metrics.entries, j.metrics.unreadable, j.metrics.duration} {
		err = errors.Join(err, registry.Register(c))
	}
	return err
}
