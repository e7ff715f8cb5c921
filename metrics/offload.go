package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/batchfit/batchfit/internal/observe"
)

// offloadSeries all have labels, so that none exists before offload has done something.
type offloadSeries struct {
	records, bytes, acks0Lost, forged, stubs *prometheus.CounterVec

	storeRequests, storeBytes *prometheus.CounterVec
	storeDuration             *prometheus.HistogramVec
	storeUp                   *prometheus.GaugeVec
}

func newOffloadSeries() offloadSeries {
	return offloadSeries{
		records:   counter("batchfit_offloaded_records_total", "Records that are stored as stubs, with their values in the offload store. Resends count again.", "topic"),
		bytes:     counter("batchfit_offloaded_bytes_total", "Bytes of the values of those records.", "topic"),
		acks0Lost: counter("batchfit_offload_acks0_records_lost_total", "Records with acks=0 that were lost because the offload store failed.", "topic", "client_id"),
		forged:    counter("batchfit_forged_stub_batches_total", "Batches that got INVALID_RECORD for a record that would pass for a stub.", "topic", "client_id"),
		stubs:     counter("batchfit_stubs_total", "Stubs in responses to consumers, by what the consumer got. One that is fetched again counts again.", "topic", "result"),

		storeRequests: counter("batchfit_offload_store_requests_total", "Requests to the offload store, by their result: ok, missing or failed.", "operation", "result"),
		storeBytes:    counter("batchfit_offload_store_bytes_total", "Bytes of the values that were put in the offload store, or got from it.", "operation"),
		storeDuration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "batchfit_offload_store_duration_seconds",
			Help:    "Time of a request to the offload store, whatever its result.",
			Buckets: []float64{0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30},
		}, []string{"operation"}),
		storeUp: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "batchfit_offload_store_up",
			Help: "0 if the latest request of this operation to the offload store failed, and otherwise 1. A missing object is no failure of the store.",
		}, []string{"operation"}),
	}
}

func (s *offloadSeries) collectors() []prometheus.Collector {
	return []prometheus.Collector{s.records, s.bytes, s.acks0Lost, s.forged, s.stubs, s.storeRequests, s.storeBytes, s.storeDuration, s.storeUp}
}

func (s *offloadSeries) count(b *observe.Batch, labels clientKey) {
	if b.Offload.Records > 0 {
		s.records.WithLabelValues(labels.topic).Add(float64(b.Offload.Records))
		s.bytes.WithLabelValues(labels.topic).Add(float64(b.Offload.Bytes))
	}
	if b.Offload.StoreError != "" && b.Acks == 0 {
		s.acks0Lost.WithLabelValues(labels.topic, labels.clientID).Add(float64(b.Failure().Records))
	}
	if b.Offload.Forged {
		s.forged.WithLabelValues(labels.topic, labels.clientID).Inc()
	}
}

// StoreRequest counts a request to the offload store.
func (m *Metrics) StoreRequest(r *observe.StoreRequest) {
	s, operation, result, up := &m.offload, string(r.Operation), "ok", 1.0
	switch {
	case r.Missing:
		result = "missing"
	case r.Err != nil:
		result, up = "failed", 0
	default:
		s.storeBytes.WithLabelValues(operation).Add(float64(r.Bytes))
	}
	s.storeRequests.WithLabelValues(operation, result).Inc()
	s.storeDuration.WithLabelValues(operation).Observe(r.Took.Seconds())
	s.storeUp.WithLabelValues(operation).Set(up)
}

// Stub counts what a consumer got for a stub.
func (m *Metrics) Stub(s *observe.Stub) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.isFull() {
		m.sweep(s.Time)
	}
	topic := m.topic(observe.Text(s.Topic))
	topic.usedAt = s.Time
	m.offload.stubs.WithLabelValues(topic.label, string(s.Result)).Inc()
}
