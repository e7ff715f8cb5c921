package ledger

import (
	"container/list"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/errcode"
)

const (
	// keptEntries covers the broker's deduplication window, five batches in flight, and other cuts left in doubt.
	keptEntries             = 16
	keptUnauthorizedEntries = 8
	// keptBatches covers the five batches that a client can still retry.
	keptBatches = 8
)

// producer is what is known of one producer id on one partition.
type producer struct {
	key    producerKey
	order  *list.List
	place  *list.Element
	usedAt time.Time

	// entries are the latest ranges sent, oldest first: those that the broker may take a new batch for a duplicate of.
	entries []entry
	// batches tell how much of each of the client's latest batches is stored, oldest first.
	batches []Progress
	// owner is the one batch whose pieces may be sent.
	owner *PartitionBatch
}

// entry sums up the attempts with one range and content. KafkaJS renews timestamps when it retries, so theirs lie
// between MaxTimestamp and latest.
type entry struct {
	Attempt
	latest, offset int64
	// open counts the attempts that were not rejected for certain.
	open   int32
	stored bool
	// authorized is true once a connection that has passed the broker's ACL check has made an attempt.
	authorized bool
}

func (p *producer) entryOf(at Attempt) *entry {
	for i := len(p.entries) - 1; i >= 0; i-- {
		if e := &p.entries[i]; e.Range == at.Range && e.Same(at.Content) {
			return e
		}
	}
	return nil
}

// add notes an attempt before it is sent, and reports whether an earlier one may have been stored.
func (p *producer) add(at Attempt, authorized bool) (again bool) {
	if e := p.entryOf(at); e != nil {
		e.open++
		e.MaxTimestamp, e.latest = min(e.MaxTimestamp, at.MaxTimestamp), max(e.latest, at.MaxTimestamp)
		e.authorized = e.authorized || authorized
		return true
	}
	kept := keptUnauthorizedEntries
	if authorized {
		kept = keptEntries
	}
	for i := len(p.entries) - 1; i >= 0; i-- {
		if p.entries[i].authorized == authorized {
			if kept--; kept <= 0 {
				p.entries = slices.Delete(p.entries, i, i+1)
			}
		}
	}
	p.entries = append(p.entries, entry{Attempt: at, latest: at.MaxTimestamp, open: 1, authorized: authorized})
	return false
}

// withdraw takes back an attempt that is certain not to be stored.
func (p *producer) withdraw(at Attempt) {
	if e := p.entryOf(at); e != nil {
		e.open--
		p.entries = slices.DeleteFunc(p.entries, func(e entry) bool { return e.open <= 0 && !e.stored })
	}
}

// duplicatesOthers reports whether a success may be the broker taking an attempt for a duplicate of other records.
// For a duplicate, Kafka echoes the stored batch's timestamp in the response's log append time.
func (p *producer) duplicatesOthers(at Attempt, resp *errcode.Response, createTime bool) bool {
	echo, earliest, latest, contested := resp.LogAppendTime, at.MaxTimestamp, at.MaxTimestamp, false
	for i := range p.entries {
		switch e := &p.entries[i]; {
		case e.Range != at.Range:
		case e.Same(at.Content), !e.Piece && !at.Piece: // two unsplit batches fare as they would without a proxy
			earliest, latest = min(earliest, e.MaxTimestamp), max(latest, e.latest)
		case e.stored:
			if resp.BaseOffset == e.offset || resp.BaseOffset < 0 {
				return true
			}
		case e.authorized, echo > 0 && echo == e.MaxTimestamp:
			return true
		default: // anyone may have sent it, so it counts only if the echo is not this attempt's timestamp
			contested = true
		}
	}
	// With no entry at all, a foreign timestamp shows records that were stored before the proxy restarted.
	return (createTime || contested) && echo > 0 && (echo < earliest || echo > latest)
}

// stored notes a success, and how much of the client's batch is stored with it.
func (p *producer) stored(at Attempt, offset int64, reached Progress) {
	if offset >= 0 && slices.ContainsFunc(p.entries, func(e entry) bool { return e.isTruncated(at.Range, offset) }) {
		p.entries = slices.DeleteFunc(p.entries, func(e entry) bool { return e.stored })
		p.batches = p.batches[:0]
	}
	// What is stored may be an earlier attempt with another CRC, and later duplicates echo that one's timestamp.
	earliest := at.MaxTimestamp
	for i := range p.entries {
		if e := &p.entries[i]; e.Range == at.Range && !e.Piece && !at.Piece {
			earliest = min(earliest, e.MaxTimestamp)
		}
	}
	// No other range with these sequence numbers can be stored any more.
	p.entries = slices.DeleteFunc(p.entries, func(e entry) bool { return e.overlaps(at.Range) && (e.Range != at.Range || !e.Same(at.Content)) })
	if p.entryOf(at) == nil {
		p.add(at, true)
	}
	e := p.entryOf(at)
	e.stored, e.authorized, e.offset, e.MaxTimestamp = true, true, offset, min(e.MaxTimestamp, earliest)

	switch known := p.progressAt(reached.Range); {
	case reached.Count == 0:
	case known == nil:
		p.batches = append(slices.Delete(p.batches, 0, max(len(p.batches)+1-keptBatches, 0)), reached)
	case known.Offset != reached.Offset || known.Count <= reached.Count:
		*known = reached
	}
}

// isTruncated reports whether a range stored at an offset shows that the log no longer holds the entry's records:
// the topic was recreated, or the log truncated.
func (e *entry) isTruncated(r Range, offset int64) bool {
	switch {
	case !e.stored || e.epoch != r.epoch || e.offset < 0:
		return false
	case e.overlaps(r):
		return e.Range != r || e.offset != offset
	}
	return e.distanceTo(r.sequence) > 0 && offset < e.offset+int64(e.Count)
}

func (p *producer) progressAt(r Range) *Progress {
	for i := len(p.batches) - 1; i >= 0; i-- {
		if p.batches[i].startsWith(r) {
			return &p.batches[i]
		}
	}
	return nil
}

// Position is where a sequence number lies among the ranges that are known to be stored.
type Position int

// The positions.
const (
	Unknown   Position = iota // no stored range is known
	Follows                   // it is the next that the broker expects
	Conflicts                 // it lies beyond a gap, or among or before stored ranges
)

// History is what the ledger knows about a batch, from one of its records on.
type History struct {
	// Stored is the progress of whichever batch began with the same sequence number. Its Count is 0 if none did.
	Stored Progress
	// InDoubt are the attempts that start at the record, and may or may not be stored.
	InDoubt  []Doubt
	Position Position
}

// Doubt is an attempt whose fate is unknown. It is Authorized if its connection had passed the broker's ACL check.
type Doubt struct {
	Attempt
	Authorized bool
}

func (p *producer) history(batch, record Range) (h History) {
	if known := p.progressAt(batch); known != nil {
		h.Stored = *known
	}
	furthest := int32(-1 << 31) // how far the stored ranges reach beyond the record
	for _, e := range p.entries {
		switch {
		case e.stored && e.epoch == record.epoch:
			furthest, h.Position = max(furthest, e.Count-e.distanceTo(record.sequence)), Conflicts
		case e.startsWith(record):
			h.InDoubt = append(h.InDoubt, Doubt{e.Attempt, e.authorized})
		}
	}
	if furthest == 0 {
		h.Position = Follows
	}
	return h
}
