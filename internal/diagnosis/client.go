package diagnosis

import (
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/observe"
)

// clientKey leaves the port out, so that a client's connections count as one.
type clientKey struct{ id, host string }

type client struct {
	tally
	firstAt, seenAt         time.Time
	software, version, user string
	isJava, hasDefaultID    bool
	// apis holds the lowest version used of each API.
	apis map[kmsg.Key]int16
	// These have a bit for each value seen; acks is shifted by one.
	magics, codecs, acks      uint8
	idempotent, transactional bool

	// oldVersions follows its use of versions that Kafka 4 rejects.
	oldVersions spell
	// connections is nil unless its connections have ended in a way that loses records.
	connections *connectionTrouble
	// acks0Failed counts the failed records with acks=0 whose connection may not have ended yet.
	acks0Failed int
}

// Request notes that a client used an API at a version. It need be called only about once a minute for each.
func (e *Engine) Request(who observe.Client, key kmsg.Key, version int16, at time.Time) {
	if key > kmsg.MaxKey {
		return
	}
	e.withClient(who, at, func(c *client) {
		lowest, used := c.apis[key]
		if !used || version < lowest {
			c.apis[key] = version
		}
		if oldest := OldestOnKafka4[key]; version < oldest {
			c.oldVersions.recur(at, tally{})
		} else if used && lowest < oldest {
			c.oldVersions.healthy(at, true)
		}
		if who.Software != "" && (who.Software != c.software || who.SoftwareVersion != c.version) {
			c.software, c.version = observe.Text(who.Software), observe.Text(who.SoftwareVersion)
			c.isJava = identify(who.ID, c).software == java
		}
	})
}

func (c *client) note(b *observe.Batch, failure observe.Failure) {
	c.count(b)
	c.seenAt = b.Time
	c.magics |= 1 << uint8(b.Magic)
	c.codecs |= 1 << uint8(b.Codec)
	c.acks |= 1 << uint8(b.Acks+1)
	c.idempotent, c.transactional = c.idempotent || b.Idempotent, c.transactional || b.Transactional
	switch {
	case failure.Records == 0:
		if c.connections != nil {
			c.connections.healthy(b.Time)
		}
	case b.Acks == 0 && (b.NoResponse || b.Error == 0):
		c.acks0Failed += b.Records
	}
}

// namesakes groups the clients by id. It leaves out libraries' default ids, which unrelated applications share.
func (e *Engine) namesakes() map[string][]*client {
	byID := map[string][]*client{}
	for key, c := range e.clients {
		if !c.hasDefaultID {
			byID[key.id] = append(byID[key.id], c)
		}
	}
	return byID
}

// endedAt returns when one of the client's spells ended, or zero. That is also when a client which came in its place, as a new
// pod does, had been healthy for healthyFor.
func (c *client) endedAt(s *spell, namesakes []*client, now time.Time) time.Time {
	end := s.endedAt(now)
	for _, other := range namesakes {
		at := later(other.firstAt, c.seenAt).Add(healthyFor)
		if !other.firstAt.After(c.firstAt) || other.firstAt.Before(c.seenAt.Add(-healthyFor)) || other.seenAt.Before(at) || other.connections != nil || len(other.oldVersions.timeline) > 0 {
			continue
		}
		if !slices.ContainsFunc(c.oldAPIs(), func(api kmsg.Key) bool { _, uses := other.apis[api]; return !uses }) {
			end = earlier(end, at)
		}
	}
	return end
}

func (c *client) clone() *client {
	copied := *c
	if copied.apis, copied.oldVersions = maps.Clone(c.apis), c.oldVersions.clone(); c.connections != nil {
		copied.connections = c.connections.clone()
	}
	return &copied
}

func (c *client) summary(who identity, host string) Client {
	named := func(set uint8, names ...string) []string {
		found := []string{}
		for i, name := range names {
			if set&(1<<i) != 0 {
				found = append(found, name)
			}
		}
		return found
	}
	versions := map[string]int16{}
	for key, version := range c.apis {
		versions[key.Name()] = version
	}
	return Client{
		ID: observe.Text(who.id), Address: host, User: observe.Text(c.user), Software: who.label, SoftwareGuessed: who.guessed, APIVersions: versions,
		Formats: named(c.magics, "magic 0", "magic 1", "magic 2"), Codecs: named(c.codecs, "none", "gzip", "snappy", "lz4", "zstd"),
		Acks: named(c.acks, "all", "0", "1"), Idempotent: c.idempotent, Transactional: c.transactional, Batches: c.batches, Records: c.records,
		RecordsNotStored: c.notStored, Topics: []string{}, LastSeen: c.seenAt,
	}
}
