package diagnosis

import (
	"maps"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/observe"
)

// clientKey leaves the port out, so that a client's connections count as one.
type clientKey struct{ id, host string }

type client struct {
	tally
	seenAt                  time.Time
	software, version, user string
	isJava                  bool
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
			c.oldVersions.healthy(at)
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
