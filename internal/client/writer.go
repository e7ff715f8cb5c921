package client

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/monitor"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/protocol"
)

// writer observes finished requests, and writes their responses to the client.
type writer struct {
	*Conn
	budget   working
	recorder monitor.Recorder
	frames   [][]byte
	// sentOversizedAcks0 is true once the broker has a reason of its own to close the connection.
	sentOversizedAcks0 atomic.Bool
	// tried is the latest batch that other codecs were tried on. Java resends such a batch without end.
	tried struct {
		checksum uint32
		limit    int
		sizes    observe.AloneSizes
	}
}

func newWriter(c *Conn) writer {
	budget := newWorking(c)
	budget.neverWaits = true // a batch is rather described without its largest record
	return writer{Conn: c, budget: budget, recorder: c.shared.Monitor.Recorder()}
}

// observations are recorded together, so that a request with many partitions takes the statistics' locks seldom.
type observations [32]observe.Batch

var spareObservations sync.Pool

func (w *writer) observe(r *produce.Request, now time.Time) {
	space, found := spareObservations.Get().(*observations)
	if !found {
		space = new(observations)
	}
	defer spareObservations.Put(space)
	for from := 0; from < r.Batches(); from += len(space) {
		batches := space[:min(r.Batches()-from, len(space))]
		for i := range batches {
			b := &batches[i]
			if r.Observe(from+i, b, &w.budget, now); b.UnfitRecord > 0 && b.Failure().Records > 0 {
				w.tryCodecs(r, from+i, b)
			}
			if b.Client, b.Host, b.User = w.peer, w.host, w.sasl.user(); b.ClosesConnection() {
				w.sentOversizedAcks0.Store(true)
			}
		}
		w.recorder.Batches(batches)
	}
}

func (w *writer) tryCodecs(r *produce.Request, batch int, b *observe.Batch) {
	if t := &w.tried; t.checksum != b.Checksum || t.limit != b.Limit || t.sizes.Counted != b.Alone.Counted || t.sizes.Gzipped == 0 {
		r.TryCodecs(batch, b, &w.budget)
		t.checksum, t.limit, t.sizes = b.Checksum, b.Limit, b.Alone
	}
	b.Alone = w.tried.sizes
}

// write observes first, so that a client which has its response finds its batch in the metrics. A failed write does
// not end the connection, since batches with acks=0 may still be on their way.
func (w *writer) write(finished []*produce.Request) {
	now := time.Now()
	var err error
	for _, r := range finished {
		if w.observe(r, now); r.LostLeader() {
			w.Stop()
		}
		if !r.HasResponse() || err != nil {
			continue
		}
		if r.Key == kmsg.Produce {
			w.shared.Monitor.Metrics.Produced(now.Sub(r.ReadAt))
		}
		if r.Resolving {
			w.frames = append(w.frames, r.Parts...)
		} else if err = w.rewrite(r, now); err == nil && r.Response != nil {
			w.frames = append(w.frames, r.Response.B)
		}
	}
	if len(w.frames) > 0 && w.socket.WriteAll(w.frames...) != nil {
		w.gone.Store(true)
	}
	clear(w.frames)
	if w.frames = w.frames[:0]; err != nil {
		w.failWith(observe.BadResponse, err)
	}
}

// rewrite lets the API's handler replace the response. One that was streamed has been written already.
func (w *writer) rewrite(r *produce.Request, now time.Time) error {
	api := apiOf(r.Key)
	switch {
	case r.Response == nil && r.Key != kmsg.Produce:
		return nil
	case api.edit != nil:
		return api.edit(w.Conn, r)
	case api.response == nil:
		return nil
	}
	resp, err := api.response(w.Conn, r, now)
	if resp != nil {
		old := r.Response
		defer old.Release()
		if r.Response = buffer.Get(0); old != nil {
			r.Response.Grow(len(old.B))
		}
		r.Response.B = protocol.AppendResponse(r.Response.B, r.CorrelationID, resp)
	}
	return err
}
