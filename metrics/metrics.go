// Package metrics turns what the proxy sees into Prometheus series. The series' names and labels are the
// interface for users; the proxy is the only caller of the methods.
package metrics

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/batchfit/batchfit/internal/observe"
)

// Metrics is safe for concurrent use.
type Metrics struct {
	records      *prometheus.CounterVec
	pieces       *prometheus.CounterVec
	interleaved  *prometheus.CounterVec
	recovered    *prometheus.CounterVec
	failed       *prometheus.CounterVec
	notStored    *prometheus.CounterVec
	failedAgain  *prometheus.CounterVec
	brokerErrors *prometheus.CounterVec
	limit        *prometheus.GaugeVec

	latency           prometheus.Histogram
	connections       prometheus.Gauge
	memory, producers prometheus.Gauge
	accepted, inDoubt prometheus.Counter
	evictions         prometheus.Counter
	faults, passed    *prometheus.CounterVec

	bound   prometheus.Gauge
	waiting *prometheus.GaugeVec
	waited  *prometheus.CounterVec

	offload offloadSeries

	sources atomic.Pointer[Sources]

	maxLabels int
	mu        sync.Mutex // guards the rest, and the series in the maps
	topics    map[string]*topicSeries
	clients   map[clientKey]*clientSeries
	sweptAt   time.Time
	sweeps    int
	// waitedSoFar is what has been added to waited, for each pool.
	waitedSoFar map[string]time.Duration
}

// New registers the series. At most maxLabels topics, and as many pairs of topic and client id, get series of
// their own; the rest are counted under the label "(other)".
func New(registry prometheus.Registerer, maxLabels int) (*Metrics, error) {
	m := &Metrics{
		records:      counter("batchfit_records_total", "Records that clients sent, resends included.", "topic"),
		pieces:       counter("batchfit_pieces_total", "Pieces of split batches that the broker stored.", "topic"),
		interleaved:  counter("batchfit_interleaved_batches_total", "Split batches whose clients were told inexact offsets: other records lie between their pieces, or a retry had its offset derived from a later piece.", "topic"),
		recovered:    counter("batchfit_recovered_batches_total", "Retried batches whose records, or the first of them, were found to be stored already and were not stored again.", "topic"),
		failed:       counter("batchfit_failed_batches_total", "Batches that ended in an error, by the error that the client was given.", "topic", "error"),
		notStored:    counter("batchfit_records_not_stored_total", "Records that were not stored, or are not known to be, by the error. A batch that keeps failing with one error counts once.", "topic", "client_id", "error"),
		failedAgain:  counter("batchfit_failed_resends_total", "Batches that failed again with the same error.", "topic", "client_id", "error"),
		brokerErrors: counter("batchfit_broker_errors_total", "Errors that brokers gave for batches and pieces, including those that the client never saw.", "topic", "error"),
		faults:       counter("batchfit_connection_faults_total", "Connections that ended in a fault.", "fault"),
		passed:       counter("batchfit_passed_connections_total", "Redirected connections that were passed on unread, by what they carry.", "protocol"),
		limit: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "batchfit_topic_limit_bytes",
			Help: "The limit that applied to the topic's latest batch, and where it came from.",
		}, []string{"topic", "source"}),
		latency: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "batchfit_produce_duration_seconds",
			Help:    "Time from reading a Produce request to having its response. Requests with acks=0 are left out.",
			Buckets: []float64{0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30},
		}),
		connections: prometheus.NewGauge(prometheus.GaugeOpts{Name: "batchfit_connections", Help: "Open client connections."}),
		memory:      prometheus.NewGauge(prometheus.GaugeOpts{Name: "batchfit_memory_bytes", Help: "Bytes that count against the memory budget."}),
		producers:   prometheus.NewGauge(prometheus.GaugeOpts{Name: "batchfit_ledger_producers", Help: "Pairs of idempotent producer and partition in memory."}),
		accepted:    prometheus.NewCounter(prometheus.CounterOpts{Name: "batchfit_connections_accepted_total", Help: "Client connections accepted."}),
		evictions:   prometheus.NewCounter(prometheus.CounterOpts{Name: "batchfit_ledger_evictions_total", Help: "Pairs of idempotent producer and partition that were evicted from memory, beyond --max-producers."}),
		inDoubt: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "batchfit_acks0_records_in_doubt_total",
			Help: "Records with acks=0 that a broker had not confirmed when their connection ended, and that may be lost.",
		}),

		bound: prometheus.NewGauge(prometheus.GaugeOpts{Name: "batchfit_memory_bound_bytes", Help: "The most resident memory that the settings allow."}),
		waiting: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "batchfit_memory_waiting_connections",
			Help: "Connections that wait for memory: for frames to read a request, for working memory to open or split a batch, or with --offload to hold what a consumer has fetched.",
		}, []string{"pool"}),
		waited:      counter("batchfit_memory_wait_seconds_total", "Time that connections have waited for memory.", "pool"),
		waitedSoFar: map[string]time.Duration{},

		offload: newOffloadSeries(),

		maxLabels: maxLabels,
		topics:    map[string]*topicSeries{},
		clients:   map[clientKey]*clientSeries{},
	}
	var err error
	for _, c := range append(m.offload.collectors(),
		batchCounters{m}, scraped{m}, m.notStored, m.failedAgain, m.records, m.pieces, m.interleaved, m.recovered, m.failed, m.brokerErrors, topicHistograms{m}, m.limit,
		m.latency, m.connections, m.memory, m.producers, m.accepted, m.inDoubt, m.evictions, m.faults, m.passed, m.bound, m.waiting, m.waited,
	) {
		err = errors.Join(err, registry.Register(c))
	}
	return m, err
}

func counter(name, help string, labels ...string) *prometheus.CounterVec {
	return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
}

// Batch counts a batch.
func (m *Metrics) Batch(b *observe.Batch) {
	r := m.Recorder()
	r.Batches([]observe.Batch{*b})
}

// Batches counts some batches that were observed at the same time.
func (r *Recorder) Batches(batches []observe.Batch) {
	m := r.metrics
	m.mu.Lock()
	defer m.mu.Unlock()
	records := 0
	for i := range batches {
		b := &batches[i]
		topic, client := r.observe(b)
		client.count(b)
		// The counter is atomic, so a run of batches that share it is added at once.
		if records += b.Records; i+1 == len(batches) || b.Topic != batches[i+1].Topic {
			topic.records.Add(float64(records))
			records = 0
		}
		m.countUnusual(b, topic, client)
	}
}

func (m *Metrics) countUnusual(b *observe.Batch, topic *topicSeries, client *clientSeries) {
	switch failure := b.Failure(); {
	case failure.Records == 0:
	case b.FailedBefore:
		m.failedAgain.WithLabelValues(client.key.topic, client.key.clientID, failure.Name()).Inc()
	default:
		m.notStored.WithLabelValues(client.key.topic, client.key.clientID, failure.Name()).Add(float64(failure.Records))
	}
	if b.Outcome != observe.Fit {
		m.offload.count(b, client.key)
	}
	if b.Pieces > 0 {
		m.pieces.WithLabelValues(topic.label).Add(float64(b.Pieces))
	}
	if b.Interleaved {
		m.interleaved.WithLabelValues(topic.label).Inc()
	}
	if b.Recovered {
		m.recovered.WithLabelValues(topic.label).Inc()
	}
	if b.Error != 0 {
		m.failed.WithLabelValues(topic.label, observe.ErrorName(b.Error)).Inc()
	}
	for _, code := range b.BrokerErrors {
		m.brokerErrors.WithLabelValues(topic.label, observe.ErrorName(code)).Inc()
	}
}

// Produced notes how long a Produce request took.
func (m *Metrics) Produced(took time.Duration) { m.latency.Observe(took.Seconds()) }

// Connected counts a new client connection.
func (m *Metrics) Connected() {
	m.accepted.Inc()
	m.connections.Inc()
}

// Disconnected notes the end of a client connection.
func (m *Metrics) Disconnected() { m.connections.Dec() }

// Fault counts a failed connection.
func (m *Metrics) Fault(fault observe.Fault) { m.faults.WithLabelValues(string(fault)).Inc() }

// Passed counts a redirected connection that passes unread.
func (m *Metrics) Passed(passage observe.Passage) { m.passed.WithLabelValues(string(passage)).Inc() }

// Acks0InDoubt counts records with acks=0 that a closed connection may have lost.
func (m *Metrics) Acks0InDoubt(records int) { m.inDoubt.Add(float64(records)) }

// Evicted counts producers that the ledger evicted.
func (m *Metrics) Evicted(producers int) { m.evictions.Add(float64(producers)) }

// Usage notes how much of its bounded resources the proxy holds.
func (m *Metrics) Usage(memoryBytes, producers int) {
	m.memory.Set(float64(memoryBytes))
	m.producers.Set(float64(producers))
}

// MemoryBound notes the most resident memory that the settings allow.
func (m *Metrics) MemoryBound(bytes int) { m.bound.Set(float64(bytes)) }

// Memory notes the waits for memory.
func (m *Metrics) Memory(memory *observe.Memory) {
	m.mu.Lock()
	defer m.mu.Unlock()
	pools := map[string]observe.Waits{"frames": memory.Frames, "working": memory.Working}
	if _, known := m.waitedSoFar["fetched"]; known || memory.Fetched != (observe.Waits{}) { // only offload has that pool
		pools["fetched"] = memory.Fetched
	}
	for pool, waits := range pools {
		m.waiting.WithLabelValues(pool).Set(float64(waits.Connections))
		m.waited.WithLabelValues(pool).Add(max(waits.Total-m.waitedSoFar[pool], 0).Seconds())
		m.waitedSoFar[pool] = waits.Total
	}
}
