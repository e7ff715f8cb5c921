package split

import (
	"container/list"
	"slices"
	"time"
)

const (
	// keptNotes covers the broker's five batches, the five that may be in flight, and variants left in doubt.
	keptNotes         = 16
	keptUnprovenNotes = 8
	// keptBatches covers the five batches that a client can still retry.
	keptBatches = 8
)

// account is the ledger's memory of one producer and partition.
type account struct {
	key    accountKey
	order  *list.List
	place  *list.Element
	usedAt time.Time

	// notes are the latest ranges sent, oldest first: what the broker may take a new batch for a duplicate of.
	notes []note
	// batches tell how much of each of the client's latest batches is stored, oldest first.
	batches []progress
	// runner is the one delivery that may send pieces.
	runner *Delivery
}

// span is a range of sequence numbers.
type span struct {
	epoch           int16
	sequence, count int32
}

// distanceTo returns how far a sequence number lies beyond the span's first; sequences wrap at 2^31.
func (s span) distanceTo(sequence int32) int32 { return (sequence - s.sequence) << 1 >> 1 }

func (s span) overlaps(other span) bool {
	distance := s.distanceTo(other.sequence)
	return s.epoch == other.epoch && distance < s.count && -distance < other.count
}

func (s span) startsWith(other span) bool {
	return s.epoch == other.epoch && s.sequence == other.sequence
}

// content identifies the records of a span.
type content struct {
	// crc is that of the client's whole batch. It costs nothing, so it is all that an unsplit batch has.
	crc uint32
	// digest is set if cut is. It leaves out timestamps, which KafkaJS renews when it retries.
	digest uint64
	cut    bool
}

func (c content) same(other content) bool {
	if c.cut && other.cut {
		return c.digest == other.digest
	}
	return c.crc == other.crc
}

// attempt is one sending of a batch or piece.
type attempt struct {
	span
	content
	timestamp int64 // its largest
}

// note is what is known of the attempts with one span and content. Their timestamps, which KafkaJS renews, lie
// from its timestamp to latest.
type note struct {
	attempt
	latest, offset int64
	// open counts the attempts that were not refused for certain.
	open   int32
	stored bool
	// proven is false while only connections that the broker has not let write have made attempts.
	proven bool
}

// progress is the stored beginning of a client's batch, or all of it, and the answer that its first piece got.
type progress struct {
	span
	content
	offset, appendTime int64
}

func (a *account) noteOf(at attempt) *note {
	for i := len(a.notes) - 1; i >= 0; i-- {
		if n := &a.notes[i]; n.span == at.span && n.same(at.content) {
			return n
		}
	}
	return nil
}

// announce notes an attempt before it is sent, and reports whether an earlier one may have been stored.
func (a *account) announce(at attempt, proven bool) (again bool) {
	if n := a.noteOf(at); n != nil {
		n.open++
		n.timestamp, n.latest = min(n.timestamp, at.timestamp), max(n.latest, at.timestamp)
		n.proven = n.proven || proven
		return true
	}
	kept := keptUnprovenNotes
	if proven {
		kept = keptNotes
	}
	for i := len(a.notes) - 1; i >= 0; i-- {
		if a.notes[i].proven == proven {
			if kept--; kept <= 0 {
				a.notes = slices.Delete(a.notes, i, i+1)
			}
		}
	}
	a.notes = append(a.notes, note{attempt: at, latest: at.timestamp, open: 1, proven: proven})
	return false
}

// withdraw takes back an attempt that is certain not to be stored.
func (a *account) withdraw(at attempt) {
	if n := a.noteOf(at); n != nil {
		n.open--
		a.notes = slices.DeleteFunc(a.notes, func(n note) bool { return n.open <= 0 && !n.stored })
	}
}

// mistaken reports whether a success may be the broker taking an attempt for a duplicate of other records.
// CreateTime says that the topic keeps its producers' timestamps.
func (a *account) mistaken(at attempt, response *Response, createTime bool) bool {
	// For a duplicate the broker echoes the stored batch's timestamp.
	echo, earliest, latest, contested := response.LogAppendTime, at.timestamp, at.timestamp, false
	for i := range a.notes {
		switch n := &a.notes[i]; {
		case n.span != at.span:
		case n.same(at.content), !n.cut && !at.cut: // between unsplit batches the proxy changes nothing
			earliest, latest = min(earliest, n.timestamp), max(latest, n.latest)
		case n.stored:
			if response.BaseOffset == n.offset || response.BaseOffset < 0 {
				return true
			}
		case n.proven, echo > 0 && echo == n.timestamp:
			return true
		default: // it may be a stranger's, so it counts only if the echo is not the attempt's own
			contested = true
		}
	}
	// Without any note, a foreign timestamp shows what the broker holds from before a restart.
	return (createTime || contested) && echo > 0 && (echo < earliest || echo > latest)
}

// stored notes a success, and how far it takes the client's batch.
func (a *account) stored(at attempt, offset int64, reached progress) {
	if offset >= 0 && slices.ContainsFunc(a.notes, func(n note) bool { return n.isLost(at.span, offset) }) {
		a.notes = slices.DeleteFunc(a.notes, func(n note) bool { return n.stored })
		a.batches = a.batches[:0]
	}
	// What is stored may be an earlier attempt with another CRC, and later duplicates echo that one's timestamp.
	earliest := at.timestamp
	for i := range a.notes {
		if n := &a.notes[i]; n.span == at.span && !n.cut && !at.cut {
			earliest = min(earliest, n.timestamp)
		}
	}
	// No other range with these sequence numbers can be stored any more.
	a.notes = slices.DeleteFunc(a.notes, func(n note) bool { return n.overlaps(at.span) && (n.span != at.span || !n.same(at.content)) })
	if a.noteOf(at) == nil {
		a.announce(at, true)
	}
	n := a.noteOf(at)
	n.stored, n.proven, n.offset, n.timestamp = true, true, offset, min(n.timestamp, earliest)

	if reached.count == 0 {
		return
	}
	switch known := a.progressAt(reached.span); {
	case known == nil:
		if len(a.batches) == keptBatches {
			a.batches = slices.Delete(a.batches, 0, 1)
		}
		a.batches = append(a.batches, reached)
	case known.offset != reached.offset || known.count <= reached.count:
		*known = reached
	}
}

// isLost reports whether a range stored at an offset shows that the log no longer holds what the note says: the
// topic was made again, or cut back.
func (n *note) isLost(s span, offset int64) bool {
	switch {
	case !n.stored || n.epoch != s.epoch || n.offset < 0:
		return false
	case n.overlaps(s):
		return n.span != s || n.offset != offset
	}
	return n.distanceTo(s.sequence) > 0 && offset < n.offset+int64(n.count)
}

func (a *account) progressAt(s span) *progress {
	for i := len(a.batches) - 1; i >= 0; i-- {
		if a.batches[i].startsWith(s) {
			return &a.batches[i]
		}
	}
	return nil
}

// standing is how a range relates to what is known to be stored.
type standing int

const (
	unknown   standing = iota // nothing before it is known
	follows                   // it starts where the stored ranges end
	conflicts                 // it lies beyond a gap, or among or before stored ranges
)

func (a *account) standingOf(s span) standing {
	result := unknown
	for i := range a.notes {
		if n := &a.notes[i]; n.stored && n.epoch == s.epoch {
			switch distance := n.distanceTo(s.sequence); {
			case distance < n.count:
				return conflicts
			case distance == n.count:
				result = follows
			case result == unknown:
				result = conflicts
			}
		}
	}
	return result
}
