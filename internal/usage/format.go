package usage

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

// This file holds a stored format, which docs/journal.md describes. Every later release must read each version of it.

const (
	formatVersion = 1
	// MaxPartBytes bounds a part in a log.
	MaxPartBytes = 32 << 10
	// MaxBytes bounds a whole record.
	MaxBytes = 2 << 20
)

// A release without offload rejects a part with a reason that it does not know, and could then answer yes. So the reasons of
// offload are stored in a field of their own, with "split" for such a release.
var (
	reasons        = []observe.Outcome{observe.Split, observe.Compressed, observe.Regrouped, observe.Bridged}
	offloadReasons = []string{string(observe.Offloaded), resolved}
)

// part is a record, or some of one.
type part struct {
	writtenAt time.Time
	// complete is true if it has all that its writer knew, together with the parts written along with it.
	complete bool
	// lastBatch is in Unix seconds.
	lastBatch int64
	offloadAt time.Time
	watched   periods
	needs     []Need
}

// storedPart and storedNeed give times in Unix milliseconds.
type storedPart struct {
	Version   int          `json:"batchfit_usage"`
	WrittenAt int64        `json:"written_at"`
	Complete  bool         `json:"complete,omitempty"`
	LastBatch int64        `json:"last_batch,omitempty"`
	OffloadAt int64        `json:"last_offload_setting,omitempty"`
	Watched   [][2]int64   `json:"watched,omitempty"`
	Needs     []storedNeed `json:"needs,omitempty"`
}

type storedNeed struct {
	ClientID  string `json:"client_id"`
	Address   string `json:"address"`
	User      string `json:"sasl_user,omitempty"`
	Topic     string `json:"topic"`
	Reason    string `json:"reason"`
	SoftLimit bool   `json:"soft_limit,omitempty"`
	Batches   int    `json:"batches"`
	First     int64  `json:"first"`
	Last      int64  `json:"last"`
	Offload   string `json:"offload_reason,omitempty"`
}

// encode returns the part in pieces of at most maxBytes, or in one if that is 0.
func (p *part) encode(maxBytes int) [][]byte {
	s := storedPart{Version: formatVersion, WrittenAt: p.writtenAt.UnixMilli(), Complete: p.complete, LastBatch: p.lastBatch * 1000}
	if !p.offloadAt.IsZero() {
		s.OffloadAt = p.offloadAt.UnixMilli()
	}
	for _, period := range p.watched {
		s.Watched = append(s.Watched, [2]int64{period.From.UnixMilli(), period.To.UnixMilli()})
	}
	for _, n := range slices.SortedFunc(slices.Values(p.needs), latestFirst) {
		stored := storedNeed{n.ClientID, n.Address, n.User, n.Topic, n.Reason, n.SoftLimit, n.Batches, n.FirstAt.UnixMilli(), n.LastAt.UnixMilli(), ""}
		if slices.Contains(offloadReasons, n.Reason) {
			stored.Reason, stored.Offload = string(observe.Split), n.Reason
		}
		s.Needs = append(s.Needs, stored)
	}
	return s.encode(maxBytes)
}

// encode puts the time watched in the first piece, which a log deletes first, and Complete in the last, which is written last.
func (s storedPart) encode(maxBytes int) [][]byte {
	data, _ := json.Marshal(s) // it has only strings and numbers
	if maxBytes == 0 || len(data) <= maxBytes || len(s.Needs) < 2 {
		return [][]byte{data}
	}
	first, second := s, s
	first.Needs, first.Complete = s.Needs[:len(s.Needs)/2], false
	second.Needs, second.Watched = s.Needs[len(s.Needs)/2:], nil
	return append(first.encode(maxBytes), second.encode(maxBytes)...)
}

func decode(data []byte) (*part, error) {
	if len(data) > MaxBytes {
		return nil, fmt.Errorf("it is over %d bytes", MaxBytes)
	}
	var s storedPart
	switch err := json.Unmarshal(data, &s); { // that goes on past a field of another type, so the version is known
	case s.Version > formatVersion:
		return nil, fmt.Errorf("it has format version %d, and this release reads only version %d", s.Version, formatVersion)
	case err != nil:
		return nil, fmt.Errorf("it is damaged: %w", err)
	case s.Version != formatVersion:
		return nil, errors.New("it has no format version")
	}
	at := func(millis int64) time.Time { // JSON has no time beyond the year 9999
		const year9000 = 221_845_392_000_000
		return time.UnixMilli(min(max(millis, 0), year9000)).UTC()
	}
	p := &part{writtenAt: at(s.WrittenAt), complete: s.Complete, lastBatch: at(s.LastBatch).Unix()}
	if s.OffloadAt != 0 {
		p.offloadAt = at(s.OffloadAt)
	}
	for _, period := range s.Watched {
		p.watched = append(p.watched, Period{at(period[0]), at(period[1])})
	}
	for _, n := range s.Needs {
		if !slices.Contains(reasons, observe.Outcome(n.Reason)) {
			return nil, errors.New("it names an unknown reason")
		}
		if slices.Contains(offloadReasons, n.Offload) {
			n.Reason = n.Offload
		}
		need := Need{observe.Text(n.ClientID), observe.Text(n.Address), observe.Text(n.User), observe.Text(n.Topic), n.Reason, n.SoftLimit, max(n.Batches, 1), at(n.First), at(n.Last)}
		if need.Topic == Other {
			need.ClientID, need.Address, need.User = Other, "", ""
		}
		p.needs = append(p.needs, need)
	}
	return p, nil
}
