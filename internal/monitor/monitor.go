// Package monitor hands what the proxy observes to the metrics, the log, the diagnosis, the usage record and the tails.
package monitor

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/eventlog"
	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/tail"
	"github.com/batchfit/batchfit/internal/usage"
	"github.com/batchfit/batchfit/metrics"
)

const maxWarned = 1000

// Monitor is safe for concurrent use.
type Monitor struct {
	Log        zerolog.Logger
	Events     *eventlog.Log
	Metrics    *metrics.Metrics
	Diagnosis  *diagnosis.Engine
	Usage      *usage.Record
	Tail       tail.Hub
	Closings   observe.Closings
	Bootstraps observe.Bootstraps
	Leaders    observe.Leaders

	evictions struct { // the caller's of Evictions
		counted, logged int
		loggedAt        time.Time
	}

	mu sync.Mutex // guards the rest
	// These hold the ids of the clients that were reported as too old, and the destinations and mechanisms that were reported.
	warned, warnedOfNetwork map[string]bool
}

// New returns a Monitor. Events.Run must run for the log to get its summaries.
func New(log zerolog.Logger, m *metrics.Metrics, engine *diagnosis.Engine, record *usage.Record) *Monitor {
	return &Monitor{Log: log, Events: eventlog.New(log), Metrics: m, Diagnosis: engine, Usage: record, warned: map[string]bool{}, warnedOfNetwork: map[string]bool{}}
}

// Recorder reports the batches of one connection. It looks their statistics up once for a run of the same topic. It is
// not safe for concurrent use.
type Recorder struct {
	monitor   *Monitor
	metrics   metrics.Recorder
	diagnosis diagnosis.Recorder
}

// Recorder returns a Recorder for a new connection.
func (m *Monitor) Recorder() Recorder {
	return Recorder{m, m.Metrics.Recorder(), m.Diagnosis.Recorder()}
}

// Batches reports batches that were observed at the same time, and keeps nothing that they point to.
func (r *Recorder) Batches(batches []observe.Batch) {
	r.diagnosis.Batches(batches) // first, as it recognises the records that have failed before
	r.metrics.Batches(batches)
	r.monitor.Usage.Batches(batches)
	for i := range batches {
		r.monitor.tell(&batches[i])
	}
}

func (m *Monitor) tell(b *observe.Batch) {
	m.Events.Batch(b)
	m.Tail.Batch(b)
	if b.Acks == 0 && b.NoResponse {
		m.Acks0InDoubt(observe.Client{ID: b.ClientID, Host: b.Host, User: b.User}, b.Records)
	}
	if b.OverDecompressionLimit {
		m.Fault(observe.DecompressionLimit, b.Client, b.ClientID, fmt.Errorf("a batch of %d bytes decompresses to more than --max-decompressed allows", b.SentBytes))
	}
}

// Fault reports trouble with the connection of the client at peer.
func (m *Monitor) Fault(fault observe.Fault, peer, clientID string, err error) {
	m.Metrics.Fault(fault)
	m.Events.Fault(fault, peer, clientID, err)
	m.Diagnosis.Fault(fault, err, time.Now())
	if long, is := errors.AsType[frame.TooLongError](err); is && fault == observe.BadRequest && clientID != "" { // a port scan has no client id
		host, _, _ := net.SplitHostPort(peer)
		m.Diagnosis.RequestTooLong(observe.Client{ID: clientID, Host: host}, long.Length, long.Limit, time.Now())
	}
}

// RejectedByKafka4 gives the metrics the clients that now use a version which Kafka 4 rejects.
func (m *Monitor) RejectedByKafka4() (old []metrics.OldAPI) {
	for _, use := range m.Diagnosis.RejectedByKafka4(time.Now()) {
		old = append(old, metrics.OldAPI{ClientID: use.ClientID, API: use.API})
	}
	return old
}

// Memory reports the state of the memory pools.
func (m *Monitor) Memory(memory *observe.Memory) {
	if m.Metrics.Memory(memory); memory.Waiting() > 0 {
		m.Events.WaitingForMemory(memory)
		m.Diagnosis.WaitingForMemory(memory)
	}
}

// Evictions takes how many producers the ledger has evicted so far, and whether it has a journal. One goroutine calls it.
func (m *Monitor) Evictions(total int, journaled bool) {
	m.Metrics.Evicted(total - m.evictions.counted)
	if m.evictions.counted = total; total == m.evictions.logged || time.Since(m.evictions.loggedAt) < eventlog.Interval {
		return
	}
	line, effect := m.Log.Warn(), "with no journal, their retries can be stored twice"
	if journaled {
		line, effect = m.Log.Info(), "those that were split are read from the journal when they return"
	}
	line.Int("producers", total-m.evictions.logged).Msg("the ledger evicted pairs of producer and partition; " + effect + "; raise --max-producers to keep more")
	m.evictions.logged, m.evictions.loggedAt = total, time.Now()
}

// Acks0InDoubt reports that a connection ended before the broker had confirmed some records with acks=0.
func (m *Monitor) Acks0InDoubt(who observe.Client, records int) {
	m.Metrics.Acks0InDoubt(records)
	m.Diagnosis.Acks0InDoubt(who, records, time.Now())
}

// ExplainClosing reports why a broker closed a connection on a Produce request, if there is a likely reason.
func (m *Monitor) ExplainClosing(c observe.Closing, peer string, who observe.Client) (explained bool) {
	switch fault := m.Closings.Explain(c); fault {
	case observe.LegacyProduce:
		if m.Metrics.Fault(fault); m.isFirstWarning(m.warned, observe.Text(who.ID)) {
			m.Log.Warn().Str("fault", string(fault)).Str("client", peer).Str("client_id", observe.Text(who.ID)).Int16("produce_version", c.Version).
				Msg("this client can write nothing: Kafka 4 closes the connection on Produce v0 to v2; run batchfit with --bridge, or upgrade the client to Kafka 0.11 or later")
		}
		return true
	case observe.RequestTooLarge:
		bytes, closings := m.Closings.TooLarge()
		if closings > 0 {
			m.Diagnosis.RequestsRejected(who, closings, bytes, c.ClosedAt)
			m.Fault(fault, peer, who.ID, fmt.Errorf("the broker keeps closing the connection on Produce requests of %d bytes or more; "+
				"it likely limits their size (socket.request.max.bytes, or 1046528 on Event Hubs), so set --max-request-size to that limit", bytes))
		}
		return closings > 0
	}
	return false
}

// ReviewClosings ends the findings on the size of requests once one as large has had a response.
func (m *Monitor) ReviewClosings() {
	if _, closings := m.Closings.TooLarge(); closings == 0 {
		m.Diagnosis.RequestsAccepted(time.Now())
	}
}

func (m *Monitor) isFirstWarning(warned map[string]bool, subject string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	first := !warned[subject] && len(warned) < maxWarned
	if first {
		warned[subject] = true
	}
	return first
}
