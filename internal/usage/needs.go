package usage

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"
)

const (
	// maxNeeds bounds the needs that have names. The rest are summed under Other, for each reason.
	maxNeeds = 200
	// Other stands for the clients and topics that did not fit in the record. Kafka allows no brackets in a topic's name.
	Other = "(other)"
)

// key is what tells one Need from another.
type key struct {
	clientID, address, user, topic, reason string
	softLimit                              bool
}

func (n *Need) key() key { return key{n.ClientID, n.Address, n.User, n.Topic, n.Reason, n.SoftLimit} }

// cover widens the times of a Need to those of another.
func (n *Need) cover(other *Need) {
	n.FirstAt, n.LastAt = earlier(n.FirstAt, other.FirstAt), later(n.LastAt, other.LastAt)
}

func latestFirst(a, b Need) int {
	return cmp.Or(b.LastAt.Compare(a.LastAt), cmp.Compare(a.ClientID, b.ClientID), cmp.Compare(a.Address, b.Address),
		cmp.Compare(a.User, b.User), cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Reason, b.Reason))
}

// entry is a Need in a Record.
type entry struct {
	Need
	// unshared counts those of its batches that no other replica can know of yet.
	unshared int
	// unwritten is true if it has changed since it was written.
	unwritten bool
}

// needs holds at most maxNeeds entries, and two for Other for each reason.
type needs map[key]*entry

// entry finds an entry, or makes one for a need at a time.
func (ns needs) entry(k key, at time.Time) *entry {
	if e := ns[k]; e != nil {
		return e
	}
	if len(ns) >= maxNeeds && k.topic != Other {
		ns.foldOldest()
	}
	e := &entry{Need: Need{ // a batch's strings can point into its request
		ClientID: strings.Clone(k.clientID), Address: strings.Clone(k.address), User: strings.Clone(k.user), Topic: strings.Clone(k.topic),
		Reason: k.reason, SoftLimit: k.softLimit, FirstAt: at, LastAt: at,
	}}
	ns[e.key()] = e
	return e
}

// foldOldest moves a quarter of the entries to Other, those of soft limits first. Other keeps their times, so the answer stays
// the same for every window.
func (ns needs) foldOldest() {
	named := slices.DeleteFunc(slices.Collect(maps.Values(ns)), func(e *entry) bool { return e.Topic == Other })
	slices.SortFunc(named, func(a, b *entry) int {
		switch {
		case a.SoftLimit == b.SoftLimit:
			return a.LastAt.Compare(b.LastAt)
		case a.SoftLimit:
			return -1
		}
		return 1
	})
	for _, e := range named[:len(named)/4] {
		delete(ns, e.key())
		other := ns.entry(key{clientID: Other, topic: Other, reason: e.Reason, softLimit: e.SoftLimit}, e.LastAt)
		other.cover(&e.Need)
		// What has been shared can come back and be folded again, so only the rest is added.
		other.Batches = max(other.Batches-other.unshared, e.Batches-e.unshared) + other.unshared + e.unshared
		other.unshared, other.unwritten = other.unshared+e.unshared, other.unwritten || e.unwritten
	}
}

// take merges a stored Need. Taking it again changes nothing.
func (ns needs) take(n *Need) {
	e := ns.entry(n.key(), n.LastAt)
	e.cover(n)
	e.Batches = max(e.Batches, n.Batches+e.unshared)
}

func (ns needs) expire(before time.Time) {
	maps.DeleteFunc(ns, func(_ key, e *entry) bool { return e.LastAt.Before(before) })
}
