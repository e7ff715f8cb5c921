package eventlog

import (
	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/observe"
)

func addOffload(line *zerolog.Event, o *observe.Offload) {
	if o.Records > 0 {
		line.Int("offloaded_records", o.Records).Int("offloaded_bytes", o.Bytes)
	}
	if o.StoreError != "" {
		line.Str("store_error", o.StoreError)
	}
	if o.Obstacle != "" {
		line.Str("not_offloaded", string(o.Obstacle))
	}
}

// StoreRequest reports a request that the offload store failed. Its error can name an object, so repeats are told by the
// operation alone.
func (l *Log) StoreRequest(r *observe.StoreRequest) {
	if r.Err == nil || r.Missing { // the stub's line tells of a missing object
		return
	}
	if s := (subject{operation: r.Operation, failed: true}); l.isNews(s, 0, r.Bytes) {
		l.out.Warn().Str("operation", string(r.Operation)).Int("bytes", r.Bytes).Err(r.Err).Msg(s.headline())
	}
}

// Stub reports a stub for which a consumer did not get the record.
func (l *Log) Stub(stub *observe.Stub) {
	if stub.Result == observe.StubResolved {
		return
	}
	s := subject{clientID: observe.Text(stub.Client.ID), topic: observe.Text(stub.Topic), stub: stub.Result, otherStore: stub.Flaw == observe.OtherStore, failed: true}
	if !l.isNews(s, 1, stub.Bytes) {
		return
	}
	line := l.out.Warn().Str("client_id", s.clientID).Str("client", stub.Client.Host).
		Str("topic", s.topic).Int32("partition", stub.Partition).Int64("offset", stub.Offset).
		Str("result", string(stub.Result)).Str("cause", stub.Cause)
	if stub.Object != "" {
		line.Str("object", stub.Object).Int("value_bytes", stub.Bytes)
	}
	if stub.Store != "" {
		line.Str("stub_store", stub.Store)
	}
	if stub.ShareGroup != "" {
		line.Str("share_group", observe.Text(stub.ShareGroup)).Int("delivery_count", stub.Deliveries)
	}
	line.Msg(s.headline())
}

var stubHeadlines = map[observe.StubResult]string{
	observe.StubPassed:      "consumer got a stub, as its object is missing or damaged",
	observe.StubMissing:     "consumer got INVALID_RECORD, as a stub's object is missing or damaged",
	observe.StubUnreachable: "consumer waits at a stub, as its object cannot be read now",
	observe.StubTooLarge:    "consumer waits at a stub, as its object is over --offload-max",
}
