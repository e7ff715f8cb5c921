package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
)

const (
	// otherLabel cannot be a topic's name: Kafka allows no brackets.
	otherLabel = "(other)"

	// When the cap is reached, series that have been idle for idleAfter are dropped. Without that, client ids
	// that change at each restart would use it up for good.
	idleAfter     = 15 * time.Minute
	sweepInterval = time.Minute
)

// topicSeries and clientSeries hold resolved series, so that a batch costs no hashing of label sets.
type topicSeries struct {
	label      string
	records    prometheus.Counter
	size, fill histogram
	limit      int
	source     limits.Source
	createdAt  time.Time
	usedAt     time.Time
}

type clientKey struct{ topic, clientID string }

type clientSeries struct {
	key clientKey
	// outcomes has those that occurred, which are few.
	outcomes []outcomeSeries
	usedAt   time.Time
}

// Recorder counts the batches of one connection. It keeps the series of the last, as the next is mostly for the same
// topic. It is not safe for concurrent use.
type Recorder struct {
	metrics *Metrics
	// topic and client are the series for key, until the next sweep may drop them or make space for others.
	key    clientKey
	sweeps int
	topic  *topicSeries
	client *clientSeries
}

// Recorder returns a Recorder for a new connection.
func (m *Metrics) Recorder() Recorder { return Recorder{metrics: m} }

// observe counts a batch in its topic's histograms, and returns the series of its topic and its client. It needs mu.
func (r *Recorder) observe(b *observe.Batch) (*topicSeries, *clientSeries) {
	m := r.metrics
	if m.isFull() {
		m.sweep(b.Time)
	}

	if r.topic == nil || r.sweeps != m.sweeps || r.key.topic != b.Topic || r.key.clientID != b.ClientID {
		r.key, r.sweeps, r.topic = clientKey{b.Topic, b.ClientID}, m.sweeps, m.topic(observe.Text(b.Topic))
		r.client = m.client(clientKey{r.topic.label, observe.Text(b.ClientID)})
	}
	topic, client := r.topic, r.client
	topic.usedAt, client.usedAt = b.Time, b.Time
	topic.size.observe(sizeBounds[:], float64(b.Bytes))
	topic.fill.observe(fillBounds[:], float64(b.Bytes)/float64(max(b.Limit, 1)))
	if topic.label != otherLabel && (topic.limit != b.Limit || topic.source != b.LimitSource) {
		m.limit.WithLabelValues(topic.label, string(b.LimitSource)).Set(float64(b.Limit))
		if topic.source != b.LimitSource {
			m.limit.DeleteLabelValues(topic.label, string(topic.source))
		}
		topic.limit, topic.source = b.Limit, b.LimitSource
	}
	return topic, client
}

func (m *Metrics) topic(label string) *topicSeries {
	if series := m.topics[label]; series != nil {
		return series
	}
	if len(m.topics) >= m.maxLabels && label != otherLabel {
		return m.topic(otherLabel)
	}
	series := &topicSeries{
		label:     label,
		records:   m.records.WithLabelValues(label),
		createdAt: time.Now(),
	}
	m.topics[label] = series
	return series
}

func (m *Metrics) client(key clientKey) *clientSeries {
	if series := m.clients[key]; series != nil {
		return series
	}
	if len(m.clients) >= m.maxLabels && key.clientID != otherLabel {
		return m.client(clientKey{key.topic, otherLabel})
	}
	series := &clientSeries{key: key}
	m.clients[key] = series
	return series
}

func (m *Metrics) isFull() bool { return max(len(m.topics), len(m.clients)) >= m.maxLabels }

// sweep drops the idle series, unless it has done so within the sweepInterval.
func (m *Metrics) sweep(now time.Time) {
	if now.Sub(m.sweptAt) < sweepInterval {
		return
	}
	m.sweptAt, m.sweeps = now, m.sweeps+1
	for key, series := range m.clients {
		if now.Sub(series.usedAt) > idleAfter {
			delete(m.clients, key)
			labels := prometheus.Labels{"topic": key.topic, "client_id": key.clientID}
			for _, vec := range []*prometheus.CounterVec{m.notStored, m.failedAgain, m.offload.acks0Lost, m.offload.forged} {
				vec.DeletePartialMatch(labels)
			}
		}
	}
	for label, series := range m.topics {
		if now.Sub(series.usedAt) <= idleAfter {
			continue
		}
		delete(m.topics, label)
		for _, vec := range []*prometheus.MetricVec{
			m.records.MetricVec, m.pieces.MetricVec, m.interleaved.MetricVec, m.recovered.MetricVec, m.failed.MetricVec,
			m.brokerErrors.MetricVec, m.limit.MetricVec, m.offload.records.MetricVec, m.offload.bytes.MetricVec, m.offload.stubs.MetricVec,
		} {
			vec.DeletePartialMatch(prometheus.Labels{"topic": label})
		}
	}
}
