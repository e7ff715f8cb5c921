package ledger

import (
	"slices"

	"github.com/batchfit/batchfit/internal/errcode"
)

// History is what the ledger knows of the sequence numbers of one batch, apart from the asking delivery's own plan.
type History struct {
	// Stored is the progress of each batch that has records under these sequence numbers.
	Stored  []Progress
	InDoubt []Doubt
	// Reach is the record of the batch with which the producer's stored records end. It may lie outside the batch, and
	// means nothing unless HasReach.
	Reach    int
	HasReach bool
	// EndBefore is the offset after the producer's records that come just before the batch, or 0.
	EndBefore int64
	// Floor, if Follows, is the offset after the batch before this one. The connection saw that batch appended a moment
	// ago, so nothing that the ledger does not know can lie under these sequence numbers.
	Floor   int64
	Follows bool
}

// Doubt is an attempt that may be stored or not, with what its Plan says of it. It is Authorized if its connection had
// passed the broker's ACL check.
type Doubt struct {
	Attempt
	Floor               int64
	InOrder, Authorized bool
}

// Owns reports whether the content of a range is that of the batch in hand.
type Owns func(Range, Content) bool

func (p *producer) history(b *PartitionBatch, own *Plan) (h History) {
	whole := b.all()
	for _, s := range p.stored {
		if s.overlaps(whole) {
			h.Stored = append(h.Stored, s)
		} else if s.next().startsWith(whole) {
			h.EndBefore = s.End
		}
		if reach := b.IndexOf(s.next()); s.epoch == whole.epoch && (!h.HasReach || reach > h.Reach) {
			h.Reach, h.HasReach = reach, true
		}
	}
	for _, u := range p.unsplit {
		if u.overlaps(whole) {
			h.InDoubt = append(h.InDoubt, Doubt{Attempt{u.Range, Content{CRC: u.crc}, u.maxTimestamp}, u.floor, false, u.authorized})
		}
	}
	for _, plan := range p.plans {
		for _, piece := range plan.Pieces {
			if (own == nil || plan.delivery != own.delivery) && piece.overlaps(whole) && p.isInDoubt(plan, piece) {
				h.InDoubt = append(h.InDoubt, Doubt{piece, plan.Floor, plan.InOrder, plan.authorized})
			}
		}
	}
	return h
}

// IsClear reports whether nothing is, or may be, stored under the batch's sequence numbers but its first so many records.
func (h History) IsClear(stored int) bool {
	return len(h.InDoubt) == 0 && (len(h.Stored) == 0 || len(h.Stored) == 1 && int(h.Stored[0].Count) == stored)
}

// HasPieces reports whether any piece is, or may be, stored.
func (h History) HasPieces() bool { return h.has(func(c Content) bool { return c.Piece }) }

// HasOtherCRC reports whether any of those was cut from a batch with another CRC.
func (h History) HasOtherCRC(crc uint32) bool {
	return h.has(func(c Content) bool { return c.Piece && c.CRC != crc })
}

func (h History) has(matches func(Content) bool) bool {
	return slices.ContainsFunc(h.Stored, func(s Progress) bool { return matches(s.Content) }) ||
		slices.ContainsFunc(h.InDoubt, func(d Doubt) bool { return matches(d.Content) })
}

// Rival reports whether other records may be stored under an attempt's exact range, so that the broker would take the
// attempt for their duplicate. Authorized is true if a connection that may write sent any of them.
func (h History) Rival(at Attempt, owns Owns) (found, authorized bool) {
	for _, doubt := range h.InDoubt {
		if doubt.rivals(at, owns) {
			found, authorized = true, authorized || doubt.Authorized
		}
	}
	return found, authorized
}

// rivals is false for two unsplit batches, which fare as they would without a proxy.
func (d Doubt) rivals(at Attempt, owns Owns) bool {
	return d.Range == at.Range && (d.Piece || at.Piece) && !owns(d.Range, d.Content)
}

// Timestamps is what is known of a topic's message.timestamp.type.
type Timestamps uint8

// The kinds of timestamps.
const (
	UnknownTimestamps Timestamps = iota
	CreateTime
	LogAppendTime
)

// Believes reports whether a success shows that the attempt's own records are stored, and not that the broker took it
// for a duplicate of others. Floor is an offset that the log had reached before the attempt was sent.
//
// For a duplicate, Apache Kafka echoes the stored batch's timestamp in the response's log append time. Other brokers do
// not, so the echo is only a further check, and the proof of last resort for records of which the ledger has no entry.
func (h History) Believes(at Attempt, resp *errcode.Response, floor int64, timestamps Timestamps, owns Owns) bool {
	offset, echo := resp.BaseOffset, resp.LogAppendTime
	earliest, latest, sentBefore := at.MaxTimestamp, at.MaxTimestamp, false
	for _, doubt := range h.InDoubt {
		switch {
		case doubt.Range != at.Range:
		case !doubt.Authorized && !doubt.rivals(at, owns) && echo > 0 && echo != doubt.MaxTimestamp && !owns(doubt.Range, doubt.Content):
			// Anyone may have sent it, with a timestamp that would make any echo look like the batch's own.
		case !doubt.rivals(at, owns):
			earliest, latest = min(earliest, doubt.MaxTimestamp), max(latest, doubt.MaxTimestamp)
			floor, sentBefore = min(floor, doubt.Floor), true
		case doubt.Authorized, echo > 0 && echo == doubt.MaxTimestamp:
			return false
		}
	}
	if i := slices.IndexFunc(h.Stored, func(s Progress) bool {
		return offset < s.End && (s.Range == at.Range || s.Piece && s.overlaps(at.Range))
	}); i >= 0 {
		s := h.Stored[i]
		return !s.Piece && !at.Piece || owns(s.Range, s.Content)
	}
	switch {
	case echo > 0 && timestamps != LogAppendTime && earliest <= echo && echo <= latest:
		return true
	case echo > 0 && timestamps == CreateTime:
		return false
	case offset < 0: // DUPLICATE_SEQUENCE_NUMBER, or a service that gives no offsets
		return sentBefore || resp.ErrorCode == 0
	}
	return offset >= floor
}
