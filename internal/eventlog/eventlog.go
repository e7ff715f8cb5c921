// Package eventlog writes a line for each oversized batch, each failed connection and each failure of offload, until
// they become a storm: repeats are counted, and reported in a summary.
package eventlog

import (
	"context"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// Interval is the time between summaries.
	Interval = 10 * time.Second
	// maxSubjects is how many subjects get lines of their own in an interval.
	maxSubjects = 20
)

// subject is what makes two events repeats of each other.
type subject struct {
	clientID, topic   string
	outcome           observe.Outcome
	failed, recovered bool
	fault             observe.Fault
	cause             string

	forged, storeFailed, acks0 bool // acks0 is set only with storeFailed
	behindStoreFailure         bool
	operation                  observe.StoreOperation
	stub                       observe.StubResult
	otherStore                 bool
}

// repeats sums the events of a subject that got no line.
type repeats struct {
	events, records, bytes, largest int
}

// Log is safe for concurrent use.
type Log struct {
	out zerolog.Logger

	mu       sync.Mutex // guards the rest
	subjects map[subject]*repeats
	others   repeats
	// waitingAt is the time of the latest line on waiting for memory.
	waitingAt time.Time
}

// New returns a Log that writes to out. Summaries are written only while Run runs.
func New(out zerolog.Logger) *Log { return &Log{out: out, subjects: map[subject]*repeats{}} }

// Run writes a summary at every Interval, and a last one when ctx ends.
func (l *Log) Run(ctx context.Context) {
	ticker := time.NewTicker(Interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			l.summarize()
		case <-ctx.Done():
			l.summarize()
			return
		}
	}
}

// Batch reports a batch, unless it fits and its client knows what became of it and why.
func (l *Log) Batch(b *observe.Batch) {
	if b.Outcome == observe.Fit && (b.Acks != 0 || b.Error == 0) && !b.Offload.BehindStoreFailure {
		return
	}
	s := subject{clientID: observe.Text(b.ClientID), topic: observe.Text(b.Topic), outcome: b.Outcome, failed: b.Error != 0 || b.NoResponse, recovered: b.Recovered}
	s.forged, s.storeFailed = b.Offload.Forged, b.Offload.StoreError != ""
	s.acks0, s.behindStoreFailure = s.storeFailed && b.Acks == 0, b.Offload.BehindStoreFailure
	if !l.isNews(s, b.Records, b.Bytes) {
		return
	}
	// Users' text goes in fields only: a console writer quotes those, and prints the message as it is.
	line := l.out.WithLevel(s.level()).
		Str("client_id", s.clientID).Str("client", b.Client).
		Str("topic", s.topic).Int32("partition", b.Partition).
		Int("batch_bytes", b.Bytes).Int("records", b.Records).Stringer("codec", b.Codec).
		Int("limit_bytes", b.Limit).Str("limit_source", string(b.LimitSource)).
		Str("outcome", string(b.Outcome))
	if b.Outcome.Oversized() && !b.Offload.Forged {
		line.Int("largest_record_bytes", b.LargestRecord).Int("largest_record_index", b.LargestIndex)
	}
	if b.CompressedWith != protocol.None {
		line.Stringer("compressed_with", b.CompressedWith)
	}
	if b.Outcome == observe.Split || b.Pieces > 0 {
		line.Int("pieces", b.Pieces)
	}
	addOffload(line, &b.Offload)
	if b.Recovered {
		line.Bool("recovered", true)
	}
	if b.Cause != "" {
		line.Str("cause", b.Cause)
	}
	switch {
	case b.NoResponse:
		line.Str("answer", "none: the connection ended")
	case b.Error != 0:
		line.Str("answer", observe.ErrorName(b.Error))
	}
	line.Msg(s.headline())
}

// Fault reports trouble with a connection. Peer is the client's address, if there is a client.
func (l *Log) Fault(fault observe.Fault, peer, clientID string, err error) {
	s := subject{fault: fault, cause: withoutNumbers(err.Error()), failed: true}
	message := "connection failed"
	if fault == observe.DecompressionLimit {
		message = "batch not opened"
	}
	if l.isNews(s, 0, 0) {
		l.out.Warn().Str("fault", string(fault)).Str("client", peer).Str("client_id", observe.Text(clientID)).
			Err(err).Msg(message)
	}
}

// WaitingForMemory reports that connections wait for memory, once in an Interval.
func (l *Log) WaitingForMemory(m *observe.Memory) {
	l.mu.Lock()
	due := m.Time.Sub(l.waitingAt) >= Interval
	if due {
		l.waitingAt = m.Time
	}
	l.mu.Unlock()
	if due {
		l.out.Warn().Int("waiting_for_frames", m.Frames.Connections).Int("waiting_for_working_memory", m.Working.Connections).
			Int("waiting_to_fetch", m.Fetched.Connections).
			Int("held_bytes", m.Held).Int("slow_broker_connections", m.Slow).
			Str("heaviest_client_id", observe.Text(m.Heaviest.ID)).Str("heaviest_client", m.Heaviest.Host).Int("heaviest_bytes", m.HeaviestBytes).
			Msg("connections are waiting for memory")
	}
}

// withoutNumbers drops the ports and sizes in which repeats of one cause differ.
func withoutNumbers(cause string) string {
	kept := make([]byte, 0, len(cause))
	for _, c := range []byte(cause) {
		if c < '0' || c > '9' {
			kept = append(kept, c)
		}
	}
	return string(kept)
}

func (s subject) level() zerolog.Level {
	if fixed := s.outcome == observe.Split || s.outcome == observe.Compressed || s.outcome == observe.Offloaded || !s.outcome.Oversized(); fixed && !s.failed {
		return zerolog.InfoLevel
	}
	return zerolog.WarnLevel
}

func (s subject) headline() string {
	switch {
	case s.operation != "":
		return "request to the offload store failed"
	case s.otherStore && s.stub == observe.StubPassed:
		return "consumer got a stub, as it was written with another --offload"
	case s.otherStore:
		return "consumer got INVALID_RECORD, as a stub was written with another --offload"
	case s.stub != "":
		return stubHeadlines[s.stub]
	case s.forged:
		return "batch rejected, as a record would pass for a stub"
	case s.storeFailed && s.acks0:
		return "oversized batch with acks=0 lost, as the offload store failed"
	case s.storeFailed:
		return "oversized batch not sent, as the offload store failed"
	case s.behindStoreFailure:
		return "batch held behind one that the offload store failed"
	case s.outcome == observe.Offloaded && s.failed:
		return "oversized batch with records to offload not delivered in full"
	case s.outcome == observe.Offloaded:
		return "oversized records offloaded"
	case s.outcome == observe.Fit:
		return "batch with acks=0 rejected by the broker, and lost"
	case s.outcome == observe.Split && s.failed:
		return "oversized batch split, but not delivered in full"
	case s.outcome == observe.Split:
		return "oversized batch split"
	case s.outcome == observe.Compressed:
		return "oversized batch compressed to fit"
	case s.outcome == observe.Ended:
		return "endless retry of an oversized batch ended"
	case s.outcome == observe.Regrouped:
		return "oversized request sent as several"
	case s.outcome == observe.Bridged:
		return "old message set converted"
	case s.outcome == observe.Unsent:
		return "oversized batch not sent, as its connection had ended"
	case s.outcome == observe.Flagged:
		return "oversized batch forwarded unchanged"
	case s.outcome == observe.Rejected:
		return "oversized batch rejected"
	default:
		return "oversized batch cannot be split"
	}
}

// isNews reports whether an event gets a line of its own, and counts it if not.
func (l *Log) isNews(s subject, records, bytes int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	r, known := l.subjects[s]
	if !known {
		if len(l.subjects) < maxSubjects {
			l.subjects[s] = new(repeats)
			return true
		}
		r = &l.others
	}
	r.events++
	r.records += records
	r.bytes += bytes
	r.largest = max(r.largest, bytes)
	return false
}

// summarize reports the repeats. A subject that had none is forgotten, so that its next event is news.
func (l *Log) summarize() {
	l.mu.Lock()
	subjects, others := l.subjects, l.others
	l.subjects, l.others = map[subject]*repeats{}, repeats{}
	for s, r := range subjects {
		// Half the places stay free, so that lasting storms cannot hide a new subject for good.
		if r.events > 0 && len(l.subjects) < maxSubjects/2 {
			l.subjects[s] = new(repeats)
		}
	}
	l.mu.Unlock()

	for s, r := range subjects {
		switch {
		case r.events == 0:
		case s.fault != "":
			l.out.Warn().Str("fault", string(s.fault)).Int("times", r.events).Msg("summary: the fault was repeated")
		case s.operation != "":
			l.out.Warn().Str("operation", string(s.operation)).Int("times", r.events).Msg("summary: " + s.headline())
		case s.stub != "":
			l.out.Warn().Str("client_id", s.clientID).Str("topic", s.topic).Str("result", string(s.stub)).Int("times", r.events).Msg("summary: " + s.headline())
		default:
			l.out.WithLevel(s.level()).Str("client_id", s.clientID).Str("topic", s.topic).Str("outcome", string(s.outcome)).
				Int("batches", r.events).Int("records", r.records).Int("bytes", r.bytes).Int("largest_batch_bytes", r.largest).
				Msg("summary: " + s.headline())
		}
	}
	if others.events > 0 {
		l.out.Warn().Int("events", others.events).Msg("summary: events of further clients and topics; the metrics count them")
	}
}
