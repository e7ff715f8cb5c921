package produce

import (
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/protocol"
)

// This file keeps a client's own record from being stored as a stub. Consumers would get something else for it, or stop at it.

func forgedReason(record int) string {
	return fmt.Sprintf("record %d would pass for a stub, as its last header is %s; to copy a topic, read it through batchfit", record, stub.HeaderKey)
}

// findForgedStubs marks the batches that are stubs as they stand. It applies in every mode, as resolving does.
func (p *produceRequest) findForgedStubs(budget protocol.Room) error {
	for i := range p.partitions {
		b := &p.partitions[i]
		// Before Produce v3 a partition may have several batches.
		for batch, rest := stub.NextBatch(b.data); batch != nil && !b.forged; batch, rest = stub.NextBatch(rest) {
			records, err := stub.Open(batch, budget)
			if err != nil {
				return err
			}
			if b.forged = records != nil; b.forged {
				records.Close()
			}
		}
		if b.forged && p.repeatsPartition { // such a request can only be forwarded as it is
			return errors.New("a Produce request names a partition twice, and " + forgedReason(0))
		}
	}
	return nil
}

// forgedIn returns a violation if a record would be a stub in a piece of its own.
func forgedIn(records *protocol.Records) *limits.Violation {
	for i := range records.Count {
		if stub.Passes(records, i) {
			return &limits.Violation{Code: kerr.InvalidRecord.Code, Reason: forgedReason(i)}
		}
	}
	return nil
}
