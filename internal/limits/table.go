package limits

import (
	"encoding/base64"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	// These are about what an entry takes beside its name. A topic that is dropped only has its configs read again.
	bytesPerTopic, bytesPerID = 512, 96
	// maxNameLength is Kafka's own bound. Longer names are cut, so that they cannot fill the table's memory.
	maxNameLength = 249
)

// Table holds every topic that clients have produced to. It is safe for concurrent use.
type Table struct {
	mu     sync.RWMutex // guards the rest
	topics map[string]*Topic
	names  map[[16]byte]string
	// topicsLeft and namesLeft are the bytes that each map may still take.
	topicsLeft, namesLeft int
}

// NewTable returns an empty table for about 100000 topics.
func NewTable() *Table { return NewTableWithin(56 << 20) }

// NewTableWithin returns an empty table that takes at most about so many bytes.
func NewTableWithin(bytes int) *Table {
	return &Table{topics: map[string]*Topic{}, names: map[[16]byte]string{}, topicsLeft: bytes - bytes/4, namesLeft: bytes / 4}
}

// Topic returns the entry for a name. It keeps a copy of the name, never the caller's.
func (t *Table) Topic(name string) *Topic {
	name = name[:min(len(name), maxNameLength+1)]
	t.mu.RLock()
	topic := t.topics[name]
	t.mu.RUnlock()
	if topic != nil {
		return topic
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	if topic = t.topics[name]; topic == nil {
		t.topicsLeft -= bytesPerTopic + len(name)
		for other := range t.topics { // a random one
			if t.topicsLeft >= 0 {
				break
			}
			t.topicsLeft += bytesPerTopic + len(other)
			delete(t.topics, other)
		}
		topic = newTopic(strings.Clone(name))
		t.topics[topic.Name] = topic
	}
	return topic
}

// TopicByID returns the entry for a topic id. If the id's name is unknown, the entry is a stand-in that learns
// from the broker's responses like any other.
func (t *Table) TopicByID(id [16]byte) (topic *Topic, named bool) {
	t.mu.RLock()
	name, named := t.names[id]
	t.mu.RUnlock()
	if !named {
		name = "id:" + base64.RawURLEncoding.EncodeToString(id[:])
	}
	return t.Topic(name), named
}

// NameAll notes the names behind the topic ids in a Metadata response, and returns them.
func (t *Table) NameAll(resp *kmsg.MetadataResponse) map[[16]byte]string {
	names := map[[16]byte]string{}
	for _, topic := range resp.Topics {
		if topic.Topic != nil && topic.ErrorCode == 0 && topic.TopicID != [16]byte{} {
			t.name(topic.TopicID, *topic.Topic)
			names[topic.TopicID] = *topic.Topic
		}
	}
	return names
}

// Overhear notes a name in a Metadata response that passes to a client, which saves a lookup should it produce to that id.
// Most such topics are never produced to, so none takes the place of another.
func (t *Table) Overhear(id [16]byte, name []byte) {
	t.mu.RLock()
	_, known := t.names[id]
	fits := t.namesLeft >= bytesPerID+len(name)
	t.mu.RUnlock()
	if !known && fits {
		t.name(id, string(name))
	}
}

// name relies on an id never changing its name.
func (t *Table) name(id [16]byte, name string) {
	t.mu.RLock()
	_, known := t.names[id]
	t.mu.RUnlock()
	if known || id == [16]byte{} {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, known = t.names[id]; known {
		return
	}
	t.namesLeft -= bytesPerID + len(name)
	for other, otherName := range t.names {
		if t.namesLeft >= 0 {
			break
		}
		t.namesLeft += bytesPerID + len(otherName)
		delete(t.names, other)
	}
	t.names[id] = name
}
