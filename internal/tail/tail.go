// Package tail streams observations to readers. A slow reader loses lines; it never slows the proxy.
package tail

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
)

const maxReaders, backlog = 16, 1024

// Line is one batch, as /api/v1/tail gives it.
type Line struct {
	Time          time.Time       `json:"time"`
	ClientID      string          `json:"client_id"`
	Client        string          `json:"client"`
	Topic         string          `json:"topic"`
	Partition     int32           `json:"partition"`
	Bytes         int             `json:"batch_bytes"`
	Records       int             `json:"records"`
	Codec         string          `json:"codec"`
	Limit         int             `json:"limit_bytes"`
	Outcome       observe.Outcome `json:"outcome"`
	LargestRecord int             `json:"largest_record_bytes,omitempty"`
	Pieces        int             `json:"pieces,omitempty"`
	Error         string          `json:"error,omitempty"`

	OffloadedRecords int `json:"offloaded_records,omitempty"`
	OffloadedBytes   int `json:"offloaded_bytes,omitempty"`
	// OffloadProblem says why a record was not offloaded, that one would pass for a stub, or that the batch was held
	// behind one that the store failed.
	OffloadProblem string `json:"offload_problem,omitempty"`
}

// Gap stands in the stream for the lines that its reader lost.
type Gap struct {
	Dropped int64 `json:"dropped"`
}

func (l Line) String() string {
	text := fmt.Sprintf("%s  %-12s %9d B %4d%% %6d records  %-6s  %s/%d  %s", l.Time.Local().Format("15:04:05.000"), l.Outcome,
		l.Bytes, 100*l.Bytes/max(l.Limit, 1), l.Records, l.Codec, observe.Printable(l.Topic), l.Partition, observe.Printable(l.ClientID))
	if l.Pieces > 0 {
		text += fmt.Sprintf("  %d pieces", l.Pieces)
	}
	if l.OffloadedRecords > 0 {
		text += fmt.Sprintf("  %d offloaded (%d B)", l.OffloadedRecords, l.OffloadedBytes)
	}
	if l.Error != "" {
		text += "  " + l.Error
	}
	if l.OffloadProblem != "" {
		text += "  " + observe.Printable(l.OffloadProblem)
	}
	return text
}

func offloadProblem(o *observe.Offload) string {
	switch {
	case o.Forged:
		return "a record would pass for a stub"
	case o.StoreError != "":
		return "the offload store failed: " + observe.Text(o.StoreError)
	case o.BehindStoreFailure:
		return "held behind a batch that the offload store failed"
	case o.Obstacle != "":
		return "a record is not offloaded, as " + string(o.Obstacle)
	}
	return ""
}

// Filter chooses batches. Topic and Client are patterns, as in a rule. Empty fields match everything.
type Filter struct {
	Topic, Client string
	Outcomes      []string
}

// Reader is one subscription.
type Reader struct {
	Lines   chan Line
	rule    config.Rule
	filter  Filter
	dropped atomic.Int64
}

// Lost returns how many lines were dropped since the last call.
func (r *Reader) Lost() int64 { return r.dropped.Swap(0) }

// Hub is safe for concurrent use, and the zero value is ready.
type Hub struct {
	changing sync.Mutex
	readers  atomic.Pointer[[]*Reader]
}

func (h *Hub) current() []*Reader {
	if readers := h.readers.Load(); readers != nil {
		return *readers
	}
	return nil
}

// Subscribe adds a reader, which Unsubscribe must remove.
func (h *Hub) Subscribe(filter Filter) (*Reader, error) {
	filter.Outcomes = slices.Clone(filter.Outcomes)
	for i, outcome := range filter.Outcomes {
		if filter.Outcomes[i] = strings.ToLower(strings.TrimSpace(outcome)); !slices.Contains(observe.Outcomes, observe.Outcome(filter.Outcomes[i])) {
			return nil, fmt.Errorf("the outcome %q is not one of %v", outcome, observe.Outcomes)
		}
	}
	h.changing.Lock()
	defer h.changing.Unlock()
	if len(h.current()) >= maxReaders {
		return nil, errors.New("too many tails are open")
	}
	r := &Reader{Lines: make(chan Line, backlog), filter: filter, rule: config.Rule{Topic: filter.Topic, ClientID: filter.Client}}
	h.readers.Store(new(append(slices.Clone(h.current()), r)))
	return r, nil
}

// Unsubscribe removes a reader.
func (h *Hub) Unsubscribe(r *Reader) {
	h.changing.Lock()
	defer h.changing.Unlock()
	h.readers.Store(new(slices.DeleteFunc(slices.Clone(h.current()), func(other *Reader) bool { return other == r })))
}

// Batch gives an observation to the readers that want it.
func (h *Hub) Batch(b *observe.Batch) {
	for _, r := range h.current() {
		if !r.rule.Matches(b.Topic, b.ClientID) || len(r.filter.Outcomes) > 0 && !slices.Contains(r.filter.Outcomes, string(b.Outcome)) {
			continue
		}
		line := Line{
			Time: b.Time, ClientID: observe.Text(b.ClientID), Client: b.Client, Topic: observe.Text(b.Topic), Partition: b.Partition, Bytes: b.Bytes,
			Records: b.Records, Codec: b.Codec.String(), Limit: b.Limit, Outcome: b.Outcome, LargestRecord: b.LargestRecord, Pieces: b.Pieces,
			OffloadedRecords: b.Offload.Records, OffloadedBytes: b.Offload.Bytes, OffloadProblem: offloadProblem(&b.Offload),
		}
		if b.Error != 0 {
			line.Error = observe.ErrorName(b.Error)
		}
		select {
		case r.Lines <- line:
		default:
			r.dropped.Add(1)
		}
	}
}
