package fetch

import (
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/protocol"
)

// This file makes the new response.

// replacement is what a partition gets.
type replacement struct {
	records  [][]byte
	acquired []protocol.Acquired
	code     int16
	// met are the stubs that the consumer gets, or is stopped by.
	met []*entry
}

// respond reports too whether the response has no records. Unless it is to be sent, nothing is observed.
func (w *resolution) respond(sent bool) (response *Response, empty bool) {
	ends := map[*partition]int{}
	if !w.request.isShare() {
		w.fit(func(*entry, bool) bool { return false }, func(p *partition, end int) { ends[p] = end })
	}
	spliced := protocol.Resplice(w.frame, w.request.Key, w.request.Version)
	response, empty, w.turns.responses = new(Response), true, w.turns.responses+1
	for _, p := range w.partitions {
		r := p.upTo(ends[p])
		if w.request.isShare() {
			r = p.asAcquired()
		}
		empty = empty && len(r.records) == 0
		if len(r.records) > 0 || len(r.met) > 0 {
			w.turns.served(p.turn)
		}
		// An old consumer learns from a message that is cut off that it has to ask for more.
		if onlyCutOff := p.end == 0 && len(p.entries) == 0 && !hasWholeBatch(p.Records); !onlyCutOff {
			spliced.Replace(&p.HeldRecords, r.records, r.acquired, r.code)
		}
		for i := 0; sent && i < len(r.met); i++ {
			w.observe(r.met[i])
		}
		for _, e := range p.entries {
			if e.value != nil {
				response.values = append(response.values, e.value)
			}
		}
	}
	response.Parts = spliced.Parts()
	return response, empty
}

func hasWholeBatch(records []byte) bool {
	batch, _ := stub.NextBatch(records)
	return batch != nil
}

func (r *replacement) keep(batches []byte) {
	if len(batches) > 0 {
		r.records = append(r.records, batches)
	}
}

func (r *replacement) meet(e *entry) {
	if e.isDelivered() {
		r.records = append(r.records, e.parts()...)
	}
	if e.result != "" {
		r.met = append(r.met, e)
	}
}

// upTo is for a Fetch. A stub that cannot be delivered is met only when no batch comes before it.
func (p *partition) upTo(end int) (r replacement) {
	at := 0
	for _, e := range p.entries {
		if e.start == 0 && !e.isDelivered() {
			if r.meet(e); e.result == observe.StubMissing {
				r.code = kerr.InvalidRecord.Code
			}
		}
		if e.start >= end {
			break
		}
		r.keep(p.Records[at:e.start])
		r.meet(e)
		at = e.start + len(e.batch)
	}
	r.keep(p.Records[at:end])
	return r
}

// asAcquired is for a ShareFetch, whose records have no order to keep. A missing object is an error only if nothing else is left.
func (p *partition) asAcquired() (r replacement) {
	at, missing := 0, false
	r.acquired = p.acquired
	for _, e := range p.entries {
		r.keep(p.Records[at:e.start])
		if at = e.start + len(e.batch); e.deliveries() == 0 {
			continue
		}
		if r.meet(e); !e.isDelivered() {
			r.acquired, missing = stillAcquired(r.acquired, e.offset(), e.offset()), missing || e.result == observe.StubMissing
		}
	}
	if r.keep(p.Records[at:p.end]); hasWholeBatch(p.Records[p.end:]) {
		r.acquired = stillAcquired(r.acquired, stub.Offset(p.Records[p.end:]), math.MaxInt64)
	}
	if len(r.acquired) == 0 {
		if r.records = nil; missing {
			r.code = kerr.InvalidRecord.Code
		}
	}
	return r
}

func (w *resolution) observe(e *entry) { w.shared.Observe(new(w.describe(e))) }

func (w *resolution) describe(e *entry) observe.Stub {
	o := observe.Stub{
		Time: time.Now(), Client: w.request.Client, Topic: e.of.topic.Name, Partition: e.of.Partition, Offset: e.offset(),
		Bytes: e.stub.Size, Result: e.result, Cause: e.cause, Flaw: e.flaw, ShareGroup: observe.Text(w.request.ShareGroup), Deliveries: e.deliveries(),
	}
	if o.Topic == "" {
		topic, _ := w.shared.Topics.TopicByID(e.of.topic.ID)
		o.Topic = topic.Name
	}
	if e.flaw == observe.OtherStore {
		o.Store = e.stub.Store
	}
	if e.stub.Object.Name != "" {
		o.Object = e.stub.Object.Path()
	}
	return o
}
