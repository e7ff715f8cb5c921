package ledger

import (
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kbin"
)

// This file holds a stored format, which docs/journal.md describes. Every later release must read each version of it.

const (
	entryVersion = 1
	// firstPrintable is the tab. Data that starts with it, or above, is text and no later version.
	firstPrintable = 9
	// MaxPlanPieces bounds the pieces of a plan.
	MaxPlanPieces = 32
	// MaxEntryBytes is more than the largest entry takes.
	MaxEntryBytes = 64 << 10
)

// The flags of a stored batch, and those of a plan.
const (
	flagPiece, flagDerived                   = 1, 2
	flagAuthorized, flagInOrder, flagSettled = 1, 2, 4
)

var errMalformedEntry = errors.New("it is not a journal's entry")

// entry is what the journal knows of one producer on one partition. It holds nothing of the records but digests.
type entry struct {
	id        uint64
	writtenAt int64 // in Unix milliseconds
	// readTo is the position after the last entry that the writer had read.
	readTo  int64
	cluster string
	key     producerKey
	stored  []Progress
	plans   []*Plan
}

func (e *entry) isAuthorized() bool {
	return len(e.stored) > 0 || slices.ContainsFunc(e.plans, func(plan *Plan) bool { return plan.authorized })
}

func flag(set bool, bit int8) int8 {
	if set {
		return bit
	}
	return 0
}

func (e *entry) encode() []byte {
	const usualBytes = 512
	dst := kbin.AppendInt8(make([]byte, 0, usualBytes), entryVersion)
	dst = kbin.AppendInt64(dst, int64(e.id))
	dst = kbin.AppendVarlong(kbin.AppendVarlong(dst, e.writtenAt), e.readTo)
	dst = kbin.AppendVarintString(kbin.AppendVarintString(dst, e.cluster), e.key.partition.Topic)
	dst = kbin.AppendVarlong(kbin.AppendVarint(dst, e.key.partition.Index), e.key.id)

	dst = kbin.AppendUvarint(dst, uint32(len(e.stored)))
	for _, s := range e.stored {
		dst = kbin.AppendInt8(dst, flag(s.Piece, flagPiece)|flag(s.Derived, flagDerived))
		dst = kbin.AppendVarint(appendStart(dst, s.Range, s.CRC), s.Count)
		if s.Piece {
			dst = kbin.AppendInt64(dst, int64(s.Digest))
		}
		dst = kbin.AppendVarlong(kbin.AppendVarlong(kbin.AppendVarlong(dst, s.Offset), s.End-s.Offset), s.AppendTime)
	}

	dst = kbin.AppendUvarint(dst, uint32(len(e.plans)))
	for _, plan := range e.plans {
		dst = kbin.AppendInt8(dst, flag(plan.authorized, flagAuthorized)|flag(plan.InOrder, flagInOrder)|flag(plan.settled, flagSettled))
		dst = kbin.AppendVarlong(kbin.AppendInt64(dst, int64(plan.delivery)), plan.Floor)
		dst = kbin.AppendUvarint(appendStart(dst, plan.Pieces[0].Range, plan.Pieces[0].CRC), uint32(len(plan.Pieces)))
		for _, piece := range plan.Pieces {
			dst = kbin.AppendVarlong(kbin.AppendInt64(kbin.AppendVarint(dst, piece.Count), int64(piece.Digest)), piece.MaxTimestamp-e.writtenAt)
		}
	}
	return dst
}

func appendStart(dst []byte, r Range, crc uint32) []byte {
	return kbin.AppendUint32(kbin.AppendVarint(kbin.AppendInt16(dst, r.epoch), r.sequence), crc)
}

// entryReader ends in an error at the first value that no writer makes.
type entryReader struct{ kbin.Reader }

func (r *entryReader) require(holds bool) {
	if !holds {
		r.Span(-1)
	}
}

func (r *entryReader) length(most uint32) int {
	n := r.Uvarint()
	r.require(n <= most)
	return int(min(n, most))
}

func (r *entryReader) records() int32 {
	n := r.Varint()
	r.require(n > 0)
	return n
}

func (r *entryReader) start() (start Range, crc uint32) {
	return Range{epoch: r.Int16(), sequence: r.Varint()}, r.Uint32()
}

// CheckEntry fails unless data is an entry that this release can read.
func CheckEntry(data []byte) error {
	_, err := parseEntry(data)
	return err
}

func parseEntry(data []byte) (*entry, error) {
	r := entryReader{kbin.Reader{Src: data}}
	if version := r.Int8(); version > entryVersion && version < firstPrintable {
		return nil, fmt.Errorf("the entry has format version %d, and this release reads only version %d", version, entryVersion)
	} else if version != entryVersion {
		return nil, errMalformedEntry
	}
	e := &entry{id: uint64(r.Int64()), writtenAt: r.Varlong(), readTo: r.Varlong(), cluster: r.VarintString()}
	e.key = producerKey{Partition{r.VarintString(), r.Varint()}, r.Varlong()}

	e.stored = make([]Progress, r.length(keptBatches))
	for i := range e.stored {
		s, flags := &e.stored[i], r.Int8()
		s.Piece, s.Derived = flags&flagPiece != 0, flags&flagDerived != 0
		s.Range, s.CRC = r.start()
		if s.Count = r.records(); s.Piece {
			s.Digest = uint64(r.Int64())
		}
		s.Offset = r.Varlong()
		s.End, s.AppendTime = s.Offset+r.Varlong(), r.Varlong()
	}

	e.plans = make([]*Plan, r.length(keptPlans+keptUnauthorizedPlans))
	for i := range e.plans {
		flags := r.Int8()
		plan := &Plan{authorized: flags&flagAuthorized != 0, InOrder: flags&flagInOrder != 0, settled: flags&flagSettled != 0, journaled: true}
		plan.delivery, plan.Floor = uint64(r.Int64()), r.Varlong()
		next, crc := r.start()
		plan.Pieces = make([]Attempt, r.length(MaxPlanPieces))
		r.require(len(plan.Pieces) > 0)
		for j := range plan.Pieces {
			next.Count = r.records()
			plan.Pieces[j] = Attempt{next, Content{Digest: uint64(r.Int64()), CRC: crc, Piece: true}, e.writtenAt + r.Varlong()}
			next = next.next()
		}
		e.plans[i] = plan
	}
	if !r.Ok() || len(r.Src) > 0 {
		return nil, errMalformedEntry
	}
	return e, nil
}
