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

// topicSeries and clientSeries hold resolved series, so that a batch costs two map look-ups and no hashing of
// label sets.
type topicSeries struct {
	label      string
	records    prometheus.Counter
	size, fill prometheus.Observer
	limit      int
	source     limits.Source
	usedAt     time.Time
}

type clientKey struct{ topic, clientID string }

type clientSeries struct {
	key    clientKey
	fit    prometheus.Counter
	usedAt time.Time
}

func (m *Metrics) seriesFor(b *observe.Batch) (*topicSeries, prometheus.Counter) {
	name, clientID := observe.Text(b.Topic), observe.Text(b.ClientID)
	m.mu.Lock()
	defer m.mu.Unlock()
	if max(len(m.topics), len(m.clients)) >= m.maxLabels && b.Time.Sub(m.sweptAt) >= sweepInterval {
		m.sweep(b.Time)
	}

	topic := m.topic(name)
	client := m.client(clientKey{topic.label, clientID})
	topic.usedAt, client.usedAt = b.Time, b.Time
	if topic.label != otherLabel && (topic.limit != b.Limit || topic.source != b.LimitSource) {
		m.limit.WithLabelValues(topic.label, string(b.LimitSource)).Set(float64(b.Limit))
		if topic.source != b.LimitSource {
			m.limit.DeleteLabelValues(topic.label, string(topic.source))
		}
		topic.limit, topic.source = b.Limit, b.LimitSource
	}

	if b.Outcome != observe.Fit {
		return topic, m.batches.WithLabelValues(client.key.topic, client.key.clientID, string(b.Outcome))
	}
	if client.fit == nil {
		client.fit = m.batches.WithLabelValues(client.key.topic, client.key.clientID, string(observe.Fit))
	}
	return topic, client.fit
}

func (m *Metrics) topic(label string) *topicSeries {
	if series := m.topics[label]; series != nil {
		return series
	}
	if len(m.topics) >= m.maxLabels && label != otherLabel {
		return m.topic(otherLabel)
	}
	series := &topicSeries{
		label:   label,
		records: m.records.WithLabelValues(label),
		size:    m.size.WithLabelValues(label),
		fill:    m.fill.WithLabelValues(label),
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

func (m *Metrics) sweep(now time.Time) {
	m.sweptAt = now
	for key, series := range m.clients {
		if now.Sub(series.usedAt) > idleAfter {
			delete(m.clients, key)
			m.batches.DeletePartialMatch(prometheus.Labels{"topic": key.topic, "client_id": key.clientID})
		}
	}
	for label, series := range m.topics {
		if now.Sub(series.usedAt) <= idleAfter {
			continue
		}
		delete(m.topics, label)
		for _, vec := range []*prometheus.MetricVec{
			m.records.MetricVec, m.pieces.MetricVec, m.interleaved.MetricVec, m.recovered.MetricVec, m.failed.MetricVec,
			m.brokerErrors.MetricVec, m.size.MetricVec, m.fill.MetricVec, m.limit.MetricVec,
		} {
			vec.DeletePartialMatch(prometheus.Labels{"topic": label})
		}
	}
}
