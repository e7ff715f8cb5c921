package produce

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/protocol"
)

// This file holds how a delivery has values put in the offload store. That comes before its first piece, so that nothing of a
// batch is written if the store fails.

// maxUploads is how many values of one connection are on their way to the store at once.
const maxUploads = 4

// Upload asks the caller to put a value in the store, and then to call Uploaded.
type Upload struct {
	// Stub lacks its SHA256 and Chunks, which the caller fills in.
	Stub  stub.Stub
	Value []byte
	// Acks0 is true if the upload has to go on though the client has gone.
	Acks0 bool

	delivery *delivery
	record   *split.Offloaded
}

// uploads is a delivery's state while its batch is offloading.
type uploads struct {
	// due are the records whose uploads have yet to begin, and running counts those that have.
	due     []*split.Offloaded
	running int
	// topic is the one under which values are stored, if hasTopic. Confirmed is true if the broker has given its id since the
	// latest upload: by name, a stub reaches whichever topic has that name now, and could not name an object of an earlier one.
	topic               stub.Topic
	hasTopic, confirmed bool
	// asking is true while a lookup for the batch is in flight.
	asking bool
}

// Uploads returns the uploads to begin. The caller asks after each Step.
func (p *Pipeline) Uploads() []*Upload {
	begin := p.toUpload
	p.toUpload = nil
	return begin
}

// Uploaded says that an upload has ended, and that its Value is no longer in use. Without an error the object is durable.
// The caller may cancel it once the client has gone.
func (p *Pipeline) Uploaded(u *Upload, err error) {
	d := u.delivery
	p.stirred, p.uploading, d.uploads.running = true, p.uploading-1, d.uploads.running-1
	switch {
	case err == nil:
		d.cutter.SetStub(u.record, &u.Stub)
	case !errors.Is(err, context.Canceled):
		d.offloaded.StoreError = cmp.Or(d.offloaded.StoreError, err.Error())
	}
}

// offloadingFor returns nil unless a batch's records may be offloaded.
func (p *Pipeline) offloadingFor(b *partition) *split.Offloading {
	cfg := b.of.config
	if p.shared.StoreURI == "" || !cfg.OffloadsFor(b.topic.Name, b.of.clientID) {
		return nil
	}
	return &split.Offloading{
		MaxValue: cfg.LargestOffloaded(), NoHeaders: !p.broker.HasHeaders(),
		Longest: stub.Longest(p.shared.StoreURI, stub.Topic{ClusterID: p.broker.ClusterID, Name: b.topic.Name}),
	}
}

// needsUploads reports whether values have to be stored before a piece may leave, and leaves the batch offloading then.
func (d *delivery) needsUploads(piece split.Piece) bool {
	b := d.batch
	lacking := func(to int) []*split.Offloaded {
		return slices.DeleteFunc(slices.Clone(d.cutter.OffloadedIn(piece.From, to)), func(o *split.Offloaded) bool { return o.Stub != nil })
	}
	due := lacking(b.Count)
	if len(due) > 0 && b.Idempotent() {
		if _, ahead := d.storedAhead(d.history()); ahead { // the piece only asks the broker, and most of the rest is stored
			due = lacking(piece.To)
		}
	}
	if len(due) == 0 {
		return false
	}
	if b.state, d.uploads.due = offloading, due; b.before != nil {
		d.intent.ends = ends{} // it will no longer follow the batch before it closely
	}
	return true
}

// offload takes the uploads of a batch that is the first in its lane one step further. Once they are done it leaves the batch
// pending, since much may have changed meanwhile.
func (d *delivery) offload(r *Request, now time.Time) {
	b, p, u := d.batch, d.pipeline, &d.uploads
	switch reason := d.reasonToStop(r, now); {
	case u.asking, u.running > 0 && (reason != "" || len(u.due) == 0):
	case reason != "":
		d.timeOut(reason)
		p.stirred = true
		b.conclude(p)
	case len(u.due) > 0 && !p.permits.mayWrite(b.topic, now):
		d.ask(r, newProbe)
	case !d.findTopic(), len(u.due) == 0 && !u.confirmed:
		d.ask(r, newIDLookup)
	case len(u.due) == 0:
		b.state, p.stirred = pending, true
	default:
		for ; len(u.due) > 0 && p.uploading < maxUploads; u.due = u.due[1:] {
			value := d.cutter.Fields(u.due[0].Index).Value
			s := stub.Stub{Store: p.shared.StoreURI, Object: u.topic.NewObject(), Size: len(value)}
			p.toUpload = append(p.toUpload, &Upload{Stub: s, Value: value, Acks0: r.Acks0(), delivery: d, record: u.due[0]})
			p.uploading, u.running, u.confirmed = p.uploading+1, u.running+1, !d.needsIDLookup()
		}
	}
}

// reasonToStop says why no more is uploaded, if so.
func (d *delivery) reasonToStop(r *Request, now time.Time) string {
	switch p, deadline := d.pipeline, r.deadline(); {
	case p.client != connected && !r.Acks0():
		p.client = abandoned
		return clientLeftReason
	case d.offloaded.StoreError != "":
		return "the offload store cannot be written; the proxy's log has the cause"
	case !deadline.IsZero() && !now.Before(deadline):
		return r.timeoutReason()
	case r.transaction.ended():
		return transactionEndedReason
	}
	return ""
}

// ask sends a lookup for the batch, unless its request has one in flight. That may make this one needless.
func (d *delivery) ask(r *Request, newLookup func(*delivery) *lookup) {
	if d.uploads.running == 0 && !r.produce.lookingUp {
		d.uploads.asking = true
		d.pipeline.sendLookup(r, newLookup(d))
	}
}

func (d *delivery) needsIDLookup() bool {
	return d.pipeline.broker.MetadataWithIDs > 0 && !protocol.ProduceHasTopicIDs(d.batch.of.request.Version)
}

// findTopic reports whether the topic's id is known, as far as the broker has one.
func (d *delivery) findTopic() bool {
	b, p, u := d.batch, d.pipeline, &d.uploads
	if !u.hasTopic {
		u.topic, u.hasTopic = stub.Topic{ClusterID: p.broker.ClusterID, Name: b.topic.Name, ID: b.name.TopicID}, true
		if d.needsIDLookup() {
			u.topic.ID, u.hasTopic = p.permits.idOf(b.topic)
		}
	}
	return u.hasTopic
}

// identified takes the topic's id. If the topic has been created anew, the values are stored again.
func (d *delivery) identified(id [16]byte) {
	b, u := d.batch, &d.uploads
	d.pipeline.permits.noteID(b.topic, id)
	if u.hasTopic && u.topic.ID != id {
		for _, o := range d.cutter.OffloadedIn(0, b.Count) {
			if o.Stub != nil {
				d.cutter.SetStub(o, nil)
			}
		}
		b.state = pending
	}
	u.topic.ID, u.hasTopic, u.confirmed = id, true, true
}

// denied ends the delivery with the broker's error for a lookup.
func (d *delivery) denied(code int16, lookup string) {
	reason := lookup + " failed with " + observe.ErrorName(code)
	if code != kerr.UnknownTopicOrPartition.Code && code != kerr.UnknownTopicID.Code && errcode.Retriable(code) {
		code = kerr.NotLeaderForPartition.Code // only some of these are errors that a producer knows
	}
	d.batch.brokerErrors = append(d.batch.brokerErrors, code)
	d.fail(errcode.New(code, reason))
	d.batch.conclude(d.pipeline)
}

// withObstacle adds to the reason why a record is too large why it was not offloaded.
func (d *delivery) withObstacle(reason string) string {
	if d.cutter == nil || d.cutter.Obstacle == "" {
		return reason
	}
	return reason + "; a record was not offloaded, since " + string(d.cutter.Obstacle)
}

// noteOffloaded keeps what the batch's observation needs of its cutter.
func (d *delivery) noteOffloaded() {
	stubs := len(d.cutter.OffloadedIn(0, d.batch.Count))
	if d.hasStubs, d.offloaded.Obstacle = stubs > 0, d.cutter.Obstacle; stubs == d.batch.Count {
		d.codec = protocol.None // no piece had it
	}
	for _, o := range d.cutter.OffloadedIn(0, d.position) {
		d.offloaded.Records, d.offloaded.Bytes = d.offloaded.Records+1, d.offloaded.Bytes+len(d.cutter.Fields(o.Index).Value)
	}
}
