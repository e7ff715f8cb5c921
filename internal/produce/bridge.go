package produce

import (
	"encoding/binary"
	"errors"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/protocol"
)

// bridgeVersion is the first Produce version with record batches. Every broker from Kafka 0.11 on accepts it, and
// its header is laid out as the older ones are.
const bridgeVersion = 3

// conversion is the format in which a bridged batch came, or the reason why it could not be converted.
type conversion struct {
	magic int8
	err   *protocol.BatchError
}

// bridge turns a request of an older version into one that Kafka 4 accepts. From then on it is a request like any
// other, until its response is put in the client's version. It returns a conversion for each partition.
func bridge(r *Request, budget protocol.Room) (conversions []conversion) {
	p, old, batches := r.produce, r.Frame, buffer.Get(len(r.Frame.B))
	defer old.Release()
	defer batches.Release()
	for _, t := range p.request.Topics {
		for i, entry := range t.Partitions {
			var c conversion
			if records, err := protocol.OpenRecords(entry.Records, budget); err != nil {
				c.err, _ = errors.AsType[*protocol.BatchError](err)
			} else {
				start := len(batches.B)
				c.magic = records.Magic
				records.Upgrade()
				batches.B = records.AppendBatch(batches.B, 0, records.Count)
				t.Partitions[i].Records = batches.B[start:]
				records.Close()
			}
			conversions = append(conversions, c)
		}
	}
	p.bridged, p.changed, p.request.Version = true, true, bridgeVersion
	slices, bytes := protocol.ProduceFrame(p.header, &p.request)
	r.Memory.Seize(buffer.Capacity(bytes) - cap(old.B))
	r.Frame = buffer.Get(bytes)
	for _, slice := range slices {
		r.Frame.B = append(r.Frame.B, slice...)
	}
	binary.BigEndian.PutUint16(r.Frame.B[4+2:], bridgeVersion)

	// Decoding again makes the request point into its new frame. It cannot fail: only the batches differ.
	header, _ := protocol.ParseRequestHeader(r.Frame.B)
	p.header, _ = protocol.DecodeProduce(r.Frame.B, header, &p.request, func(int) error { return nil })
	return conversions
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
