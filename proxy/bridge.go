package proxy

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/split"
	"github.com/batchfit/batchfit/protocol"
)

// bridgeVersion is the first Produce version with record batches. Every broker from Kafka 0.11 on takes it, and
// its header is laid out as the older ones are.
const bridgeVersion = 3

// bridge turns a request of an older version into one that Kafka 4 takes. From then on it is a request like any
// other, until its answer is put in the client's version.
func (c *conn) bridge(r *request) error {
	p := r.produce
	p.bridged, p.changed, p.request.Version = true, true, bridgeVersion
	converted := buffer.Get(len(r.frame.B))
	defer converted.Release()
	var ends []int
	for i := range p.parts {
		converted.B = c.convert(converted.B, &p.parts[i])
		ends = append(ends, len(converted.B))
	}
	sends, start := make(round, len(p.parts)), 0
	for i, end := range ends {
		sends[i], start = send{&p.parts[i], split.Send{Data: converted.B[start:end]}}, end
	}

	req, bytes := p.requestFor(sends)
	r.memory.Seize(buffer.Capacity(bytes) - cap(r.frame.B))
	frame := buffer.Get(bytes)
	frame.B = protocol.AppendRequest(frame.B, p.header, req)
	binary.BigEndian.PutUint16(frame.B[4+2:], bridgeVersion)

	old, oldParts := r.frame, slices.Clone(p.parts)
	defer old.Release()
	r.frame = frame
	header, _ := protocol.ParseRequestHeader(frame.B) // as it was, but for the version
	if err := c.decodeParts(r, header); err != nil {
		return err
	}
	for i := range p.parts {
		p.parts[i].unreadable, p.parts[i].noRoom, p.parts[i].sentMagic = oldParts[i].unreadable, oldParts[i].noRoom, oldParts[i].sentMagic
	}
	return nil
}

// convert appends a part's message set as a record batch. A set that cannot be read is answered by the proxy.
func (c *conn) convert(dst []byte, pt *part) []byte {
	records, err := protocol.OpenRecords(pt.Data, &c.readerRoom)
	if err != nil {
		pt.unreadable, _ = errors.AsType[*protocol.BatchError](err)
		pt.noRoom = errors.Is(err, protocol.ErrNoRoom)
		return append(dst, pt.Data...)
	}
	defer records.Close()
	pt.sentMagic = records.Magic
	records.Upgrade()
	return records.AppendBatch(dst, 0, records.Count)
}

// legacyError returns an error that the clients of a Produce version before 3 know, and act on in the same way.
func legacyError(code, version int16) int16 {
	newestKnown := [bridgeVersion]*kerr.Error{kerr.NotEnoughReplicasAfterAppend, kerr.ClusterAuthorizationFailed, kerr.InvalidTimestamp}
	switch {
	case code <= newestKnown[version].Code:
		return code
	case kerr.IsRetriable(kerr.ErrorForCode(code)):
		return kerr.NotLeaderForPartition.Code
	}
	return kerr.UnknownServerError.Code
}
