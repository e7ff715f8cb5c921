package produce

import (
	"encoding/binary"
	"errors"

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
func bridge(r *Request, budget protocol.Room) {
	p, old, batches := r.produce, r.Frame, buffer.Get(len(r.Frame.B))
	defer old.Release()
	defer batches.Release()
	eachEntry(p, func(b *partition, _ string, entry *kmsg.ProduceRequestTopicPartition) {
		records, err := protocol.OpenRecords(entry.Records, budget)
		if bad, failed := errors.AsType[*protocol.BatchError](err); failed {
			b.cause = bad.Reason
			b.respond(observe.Rejected, errcode.New(bad.Code, bad.Reason))
			return
		}
		defer records.Close()
		start := len(batches.B)
		b.sentMagic = records.Magic
		records.Upgrade()
		batches.B = records.AppendBatch(batches.B, 0, records.Count)
		entry.Records = batches.B[start:]
	})
	p.bridged, p.changed, p.request.Version = true, true, bridgeVersion
	_, bytes := protocol.ProduceFrame(p.header, &p.request)
	r.Memory.Seize(buffer.Capacity(bytes) - cap(old.B))
	r.Frame = buffer.Get(bytes)
	r.Frame.B = protocol.AppendRequest(r.Frame.B, p.header, &p.request)
	binary.BigEndian.PutUint16(r.Frame.B[4+2:], bridgeVersion)

	// Decoding again makes the request point into its new frame. It cannot fail: only the batches differ.
	header, _ := protocol.ParseRequestHeader(r.Frame.B)
	p.header, _ = protocol.DecodeProduce(r.Frame.B, header, &p.request, func(int) error { return nil })
	eachEntry(p, func(b *partition, topic string, entry *kmsg.ProduceRequestTopicPartition) {
		b.name.topic, b.data = topic, entry.Records
	})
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
