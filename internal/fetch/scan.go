package fetch

import (
	"bytes"
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/protocol"
)

// This file finds the stubs in a response.

const (
	// firstWithHeaders is the first Fetch version for which a broker does not convert batches to messages.
	firstWithHeaders = 4
	// maxStubs is how many stubs of one response are looked at. The rest come in a later one.
	maxStubs = 1024
	// These are about what a partition and an entry take, with their parts of the new response.
	bytesPerPartition, bytesPerEntry = 768, 1 << 10
)

// resolution is the work on one response.
type resolution struct {
	*Resolver
	request   *Request
	frame     []byte
	memory    Memory
	startedAt time.Time
	// partitions are those with records, in the response's order. ByTurn has the one that was served longest ago first.
	partitions, byTurn []*partition
	// budget is the most that all records may take.
	budget int
}

type partition struct {
	protocol.HeldRecords
	// topic has its Name or its ID, as the response gives it.
	topic stub.Topic
	turn  turn
	// entries are the stubs before end, which is where a whole batch ends.
	entries  []*entry
	end      int
	acquired []protocol.Acquired
}

// entry is a stub, or a message that may have been converted from one.
type entry struct {
	of *partition
	// batch lies in the partition's records, from start on. Stored is the same, unless the broker converted it; then it is nil
	// until the broker has been asked.
	start         int
	batch, stored []byte
	stub          stub.Stub
	// bytes is about what the record's batch takes, and never less.
	bytes int

	// result is empty until it is known, and stays so for a message that was no stub.
	result observe.StubResult
	cause  string
	flaw   observe.StubFlaw
	// isOwned is true once its object is known to be one of the topic's.
	isStub, isOwned bool
	// before, value and after are the record's batch.
	before, after []byte
	value         *buffer.Buffer
	// skipped is true if it is left for a later response, though it would fit.
	skipped bool
}

func (e *entry) offset() int64 { return stub.Offset(e.batch) }

// nextStub returns the first batch from a place on that is a stub, or a message that may have been one. Without any, it returns
// where the whole batches end.
func (r *Resolver) nextStub(request *Request, records []byte, from int, memory Memory) (at int, batch []byte) {
	converted := !request.isShare() && request.Version < firstWithHeaders && r.broker.HasHeaders()
	for at = from; ; at += len(batch) {
		switch batch, _ = stub.NextBatch(records[at:]); {
		case batch == nil:
			return at, nil
		case stub.IsMessage(batch):
			if converted && stub.MayHaveBeen(batch, room{memory}) {
				return at, batch
			}
		case stub.MayBeIn(batch):
			if opened, _ := stub.Open(batch, room{memory}); opened != nil {
				opened.Close()
				return at, batch
			}
		}
	}
}

// scan reports whether the response is sound.
func (w *resolution) scan() bool {
	var topic stub.Topic
	recordBytes := 0
	ok := protocol.WalkHeldRecords(w.frame, w.request.Key, w.request.Version, func(t *protocol.TopicRef, held *protocol.HeldRecords) {
		if topic.ID != t.ID || !bytes.Equal([]byte(topic.Name), t.Name()) {
			topic = stub.Topic{ClusterID: w.broker.ClusterID, Name: string(t.Name()), ID: t.ID}
		}
		w.memory.Take(bytesPerPartition)
		w.partitions, recordBytes = append(w.partitions, &partition{HeldRecords: *held, topic: topic, turn: w.turns.of(topic, held.Partition)}), recordBytes+len(held.Records)
	})
	if w.budget = w.request.MaxBytes - (len(w.frame) - recordBytes); !w.request.isShare() && w.request.Version < protocol.FirstWholeFetch {
		w.budget = min(recordBytes, w.shared.mostResolved())
	}
	w.byTurn = slices.SortedFunc(slices.Values(w.partitions), func(a, b *partition) int { return cmp.Compare(a.turn.rank, b.turn.rank) })
	stubs := 0
	for _, p := range w.byTurn {
		var batch []byte
		for p.end, batch = w.nextStub(w.request, p.Records, 0, w.memory); batch != nil && stubs < maxStubs; stubs++ {
			w.memory.Take(bytesPerEntry)
			e := &entry{of: p, start: p.end, batch: batch, bytes: len(batch), isStub: true}
			if p.entries = append(p.entries, e); !stub.IsMessage(batch) {
				w.readStub(e, batch)
			}
			p.end, batch = w.nextStub(w.request, p.Records, p.end+len(batch), w.memory)
		}
	}
	return ok
}

// readStub takes the batch that the broker has stored for an entry.
func (w *resolution) readStub(e *entry, stored []byte) {
	records, _ := stub.Open(stored, room{w.memory})
	if e.stored, e.isStub = stored, records != nil && stub.Offset(stored) == e.offset(); records == nil {
		return
	}
	defer records.Close()
	s, _, err := stub.Read(records.Fields(0))
	switch {
	case !e.isStub:
	case errors.Is(err, stub.ErrVersion):
		e.flaw = observe.LaterFormat
		fallthrough
	case err != nil:
		w.miss(e, err.Error())
	case s.Store != w.shared.Store.URI():
		e.stub = stub.Stub{Store: observe.StoreURI(s.Store), Object: s.Object, Size: s.Size} // the rest is a producer's text, of any length
		w.miss(e, "the stub names a store other than --offload")
		e.flaw = observe.OtherStore
	default:
		// The stub's own value and header are longer than the lengths in the batch can grow.
		e.stub, e.bytes = s, protocol.BatchOverhead+records.At(0).Bytes+s.Size
	}
}

// miss notes that an entry's object is definitely not to be had.
func (w *resolution) miss(e *entry, cause string) {
	if e.result, e.cause, e.bytes = observe.StubMissing, cause, len(e.batch); w.shared.PassesMissing {
		e.result = observe.StubPassed
	}
}

// isOpen reports whether it has yet to be found out what the consumer gets for the entry.
func (e *entry) isOpen() bool { return e.isStub && e.result == "" }

// isDelivered reports whether the consumer can get anything for it.
func (e *entry) isDelivered() bool {
	return !e.isStub || e.result == observe.StubResolved || e.result == observe.StubPassed
}

// parts returns what that is.
func (e *entry) parts() [][]byte {
	if e.result == observe.StubResolved {
		return [][]byte{e.before, e.value.B, e.after}
	}
	return [][]byte{e.batch}
}
