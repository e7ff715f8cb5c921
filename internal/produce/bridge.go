package produce

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// bridgeVersion is the first Produce version with record batches. Every broker from Kafka 0.11 on accepts it, and
// its header is laid out as the older ones are.
const bridgeVersion = 3

// bridge turns a request of an older version into one that Kafka 4 accepts. From then on it is a request like any
// other, until its response is put in the client's version.
func bridge(r *Request, header protocol.RequestHeader, budget protocol.Room) {
	p, old := r.produce, r.Frame
	admitted := func(int) error { return nil }
	_, _ = protocol.DecodeProduce(old.B, header, &p.request, admitted) // it has been walked, so this cannot fail
	p.bridged, p.changed, p.request.Version = true, true, bridgeVersion
	// Nothing may wait for frames while it holds working memory. If it has to, it converts the batches again afterwards.
	var bytes, working, reserved int
	for {
		working = convert(p, budget)
		_, bytes = protocol.ProduceFrame(p.header, &p.request)
		more := buffer.Capacity(bytes) - reserved
		if more <= 0 || r.Memory.TryTake(more) {
			break
		}
		eachEntry(p, func(b *partition, _ string, entry *kmsg.ProduceRequestTopicPartition) { entry.Records = b.data })
		budget.Give(working)
		r.Memory.Take(more)
		reserved += more
	}
	defer budget.Give(working)
	defer r.Memory.Give(min(buffer.Capacity(len(old.B)), r.Memory.Held()))
	defer old.Release()
	r.Frame = buffer.Get(bytes)
	r.Frame.B = protocol.AppendRequest(r.Frame.B, p.header, &p.request)
	binary.BigEndian.PutUint16(r.Frame.B[4+2:], bridgeVersion)

	// Decoding again makes the request point into its new frame. It cannot fail: only the batches differ.
	header, _ = protocol.ParseRequestHeader(r.Frame.B)
	p.header, _ = protocol.DecodeProduce(r.Frame.B, header, &p.request, admitted)
	eachEntry(p, func(b *partition, topic string, entry *kmsg.ProduceRequestTopicPartition) {
		b.name.Topic, b.data = topic, entry.Records
	})
	p.request.Topics = nil
}

// convert replaces the request's message sets with batches, and returns the working memory that those take. A set that
// cannot be converted is rejected.
func convert(p *produceRequest, budget protocol.Room) (working int) {
	eachEntry(p, func(b *partition, _ string, entry *kmsg.ProduceRequestTopicPartition) {
		if b.state == done {
			return
		}
		batch, err := convertOne(b, budget, cmp.Or(int(p.config.MaxClientRequest), math.MaxInt)-working)
		if bad, failed := errors.AsType[*protocol.BatchError](err); failed {
			b.cause = bad.Reason
			b.respond(observe.Rejected, errcode.New(bad.Code, bad.Reason))
			return
		}
		entry.Records, working = batch, working+len(batch)
	})
	return working
}

// convertOne returns a batch of at most so many bytes, which stay taken from the budget.
func convertOne(b *partition, budget protocol.Room, most int) ([]byte, error) {
	records, err := protocol.OpenRecords(b.data, budget)
	if err != nil {
		return nil, err
	}
	defer records.Close()
	b.sentMagic = records.Magic
	records.Upgrade()
	size := records.MaxEncodedSize(0, records.Count)
	if err = records.CheckRuns(records.Count); err == nil {
		err = records.Take(buffer.Capacity(size) + records.EncodingBytes(0, records.Count))
	}
	if err != nil {
		return nil, err
	}
	batch := buffer.Get(size)
	defer batch.Release()
	batch.B = records.AppendBatch(batch.B, 0, records.Count)
	if len(batch.B) > most {
		return nil, &protocol.BatchError{Code: kerr.MessageTooLarge.Code, Reason: "once converted, the request is over --max-client-request"}
	}
	if err := budget.Take(len(batch.B)); err != nil {
		return nil, &protocol.BatchError{Code: kerr.RequestTimedOut.Code, Reason: "there was no memory to convert the batch"}
	}
	return slices.Clone(batch.B), nil
}

// ofOneVersion returns those of the batches that can share a request with the first, and its version and header. A stub has
// headers, so it is bridged whatever the settings.
func (p *produceRequest) ofOneVersion(batches []*partition) (same []*partition, version int16, header []byte) {
	if p.request.Version >= bridgeVersion {
		return batches, p.request.Version, p.header
	}
	isStub := batches[0].nextSend().IsStub
	if same = slices.DeleteFunc(batches, func(b *partition) bool { return b.nextSend().IsStub != isStub }); !isStub {
		return same, p.request.Version, p.header
	}
	header = slices.Clone(p.header)
	binary.BigEndian.PutUint16(header[2:], bridgeVersion)
	return same, bridgeVersion, header
}

func eachEntry(p *produceRequest, visit func(b *partition, topic string, entry *kmsg.ProduceRequestTopicPartition)) {
	next := 0
	for _, t := range p.request.Topics {
		for i := range t.Partitions {
			visit(&p.partitions[next+i], t.Topic, &t.Partitions[i])
		}
		next += len(t.Partitions)
	}
}

// legacyError returns an error that the clients of a Produce version before 3 know, and act on in the same way.
func legacyError(code, version int16) int16 {
	newestKnown := [bridgeVersion]*kerr.Error{kerr.NotEnoughReplicasAfterAppend, kerr.ClusterAuthorizationFailed, kerr.InvalidTimestamp}
	switch {
	case code <= newestKnown[version].Code:
		return code
	case errcode.Retriable(code):
		return kerr.NotLeaderForPartition.Code
	}
	return kerr.UnknownServerError.Code
}
