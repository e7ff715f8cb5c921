package split

import (
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/protocol"
)

// Partition names a partition.
type Partition struct {
	Topic string
	Index int32
}

// Gaps remembers, for one connection, the idempotent batches that were left half delivered. The broker refuses
// the batches in flight behind such a batch as out of order, which is fatal to some clients; since the gap is
// of the proxy's making, they are told to retry like the batch before them. The zero value is ready to use.
type Gaps struct {
	next map[Partition]position
}

// position is where a producer's next batch starts.
type position struct {
	producerID int64
	epoch      int16
	sequence   int32
}

func positionAt(batch protocol.Batch, record int) position {
	return position{batch.ProducerID, batch.ProducerEpoch, batch.SequenceAt(record)}
}

// Review takes a batch's final answer, and replaces it if it is the echo of a gap. Only an unbroken chain of
// batches is excused, each of them once, so a true gap stays an error.
func (g *Gaps) Review(partition Partition, batch protocol.Batch, answer *Answer) {
	if batch.ProducerID < 0 {
		return
	}
	if next, ok := g.next[partition]; ok && OutOfOrder(answer.ErrorCode) && next == positionAt(batch, 0) {
		fail(answer, kerr.RequestTimedOut.Code, "the batch before this one was not delivered in full")
	}
	if !InDoubt(answer.ErrorCode) {
		delete(g.next, partition)
		return
	}
	if g.next == nil {
		g.next = map[Partition]position{}
	}
	g.next[partition] = positionAt(batch, batch.Count)
}
