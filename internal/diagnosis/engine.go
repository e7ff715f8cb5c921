// Package diagnosis turns observations into a report: what is wrong, the evidence, and how to fix it. The proxy
// and the reader of packet captures both feed it, and every view shows its figures.
package diagnosis

import (
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// These bound the memory, with that for making a report, to FullBytes. At a bound, what has been idle for idleAfter is dropped; if nothing
	// has, new traffic is counted only in the totals.
	maxTopics, maxClients, maxFlows = 2000, 2000, 10_000
	idleAfter                       = 15 * time.Minute
	// FullBytes is the most memory that an engine from New takes.
	FullBytes = 120 << 20

	// keptFailures is how many of a flow's failed batches are recognised when they come again.
	keptFailures = 64
	// nearShare is the share of the limit above which a batch is close to it.
	nearShare = 0.9
)

// Engine is safe for concurrent use.
type Engine struct {
	Consumers Consumers

	maxTopics, maxClients, maxFlows int

	mu          sync.Mutex // guards the rest
	first, last time.Time
	sweptAt     time.Time
	total       tally
	untracked   int
	rates       rates
	topics      map[string]*topic
	clients     map[clientKey]*client
	flows       map[flowKey]*flow
	// foreign is the latest broker that was turned away for belonging to another cluster, or nil.
	foreign *foreignBroker
	// pressure is the latest spell of waiting for memory.
	pressure pressure
	own      ownTrouble
}

type foreignBroker struct {
	address, id, ownID string
	at                 time.Time
}

type tally struct{ batches, records, bytes int }

func (t *tally) add(b *observe.Batch) {
	t.batches, t.records, t.bytes = t.batches+1, t.records+b.Records, t.bytes+b.Bytes
}

type topic struct {
	tally
	seenAt          time.Time
	limit, accepted int
	source          limits.Source
	sizes           histogram
	fit             int
	outcomes        map[observe.Outcome]int // the others
}

// clientKey leaves the port out, so that a client's connections count as one.
type clientKey struct{ id, host string }

type client struct {
	tally
	seenAt            time.Time
	software, version string
	// apis holds the lowest version used of each API.
	apis map[kmsg.Key]int16
	// These have a bit for each value seen; acks is shifted by one.
	magics, codecs, acks      uint8
	idempotent, transactional bool
	// rejectedRequests counts the connections closed, it seems, for a request of rejectedRequestBytes or more.
	rejectedRequests, rejectedRequestBytes int
	// acks0InDoubt counts the records with acks=0 that were unconfirmed when their connection ended, lastly at acks0At.
	acks0InDoubt int
	acks0At      time.Time
}

type flowKey struct {
	client clientKey
	topic  string
}

// flow is what one client sends to one topic.
type flow struct {
	tally
	topic  *topic
	client *client
	seenAt time.Time

	// oversized batches are at fault themselves; unfit ones hold a record that is; unseen ones were lost with acks=0.
	oversized, unfit, unseen, near, recompressed trouble
	// Of the oversized batches, splitMode were in split mode, and the proxy got fixed of those stored.
	splitMode, fixed int
	largestRecord    int
	compresses       bool

	failures []fingerprint
	resent   tally
}

func (f *flow) isDropped() bool { return f.topic == nil }

// trouble counts batches of one kind, and keeps the largest as evidence.
type trouble struct {
	tally
	worst  *observe.Batch
	lastAt time.Time
}

func (t *trouble) add(b *observe.Batch) {
	if t.tally.add(b); t.worst == nil || b.Bytes > t.worst.Bytes || b.Limit != t.worst.Limit {
		t.worst = new(*b)
		t.worst.ClientID, t.worst.Cause, t.worst.BrokerErrors = "", "", nil // no finding reads them, and they can be long
	}
	t.lastAt = b.Time
}

type fingerprint struct {
	partition int32
	checksum  uint32
	bytes     int
}

// New returns an engine that has seen nothing.
func New() *Engine { return NewWithin(FullBytes) }

// NewWithin is New for an engine that follows fewer topics and clients, so that it takes at most so many bytes.
func NewWithin(bytes int) *Engine {
	share := func(full int) int { return int(float64(full) * min(float64(bytes)/FullBytes, 1)) }
	return &Engine{
		maxTopics: share(maxTopics), maxClients: share(maxClients), maxFlows: share(maxFlows),
		topics: map[string]*topic{}, clients: map[clientKey]*client{}, flows: map[flowKey]*flow{},
	}
}

// Recorder takes the observations of one connection. It keeps the flow of the last, as the next is mostly for the same
// topic. It is not safe for concurrent use.
type Recorder struct {
	engine *Engine
	key    flowKey
	flow   *flow
}

// Recorder returns a Recorder for a new connection.
func (e *Engine) Recorder() Recorder { return Recorder{engine: e} }

// Batch takes an observation. It keeps nothing that b points to.
func (e *Engine) Batch(b *observe.Batch) {
	r := e.Recorder()
	r.Batches([]observe.Batch{*b})
}

// Batches is Engine.Batch for each.
func (r *Recorder) Batches(batches []observe.Batch) {
	r.engine.mu.Lock()
	defer r.engine.mu.Unlock()
	for i := range batches {
		r.note(&batches[i])
	}
}

func (r *Recorder) note(b *observe.Batch) {
	e := r.engine
	if e.first.IsZero() {
		e.first = b.Time
	}
	e.last = b.Time
	e.total.add(b)
	e.rates.add(b)
	if r.flow == nil || r.flow.isDropped() || r.key.topic != b.Topic || r.key.client.id != b.ClientID || r.key.client.host != b.Host {
		r.key = flowKey{clientKey{b.ClientID, b.Host}, b.Topic}
		r.flow = e.flow(r.key, b.Time)
	}
	f := r.flow
	if f == nil {
		e.untracked++
		return
	}
	f.seenAt, f.topic.seenAt, f.client.seenAt = b.Time, b.Time, b.Time
	f.topic.note(b)
	f.client.note(b)
	f.note(b)
}

func (t *topic) note(b *observe.Batch) {
	t.add(b)
	t.sizes.add(b.Bytes)
	if t.limit, t.source, t.accepted = b.Limit, b.LimitSource, b.Accepted; b.Outcome == observe.Fit {
		t.fit++
	} else {
		t.outcomes[b.Outcome]++
	}
}

func (c *client) note(b *observe.Batch) {
	c.add(b)
	c.magics |= 1 << uint8(b.Magic)
	c.codecs |= 1 << uint8(b.Codec)
	c.acks |= 1 << uint8(b.Acks+1)
	c.idempotent, c.transactional = c.idempotent || b.Idempotent, c.transactional || b.Transactional
}

func (f *flow) note(b *observe.Batch) {
	f.add(b)
	f.compresses = f.compresses || b.Codec != protocol.None
	failed := !errcode.Stored(b.Error) || b.NoResponse
	if mark := (fingerprint{b.Partition, b.Checksum, b.SentBytes}); slices.Contains(f.failures, mark) {
		if f.resent.add(b); !failed {
			f.failures = slices.DeleteFunc(f.failures, func(other fingerprint) bool { return other == mark })
		}
	} else if failed {
		f.failures = append(f.failures[max(len(f.failures)+1-keptFailures, 0):], mark)
	}
	// Compressing what came uncompressed is harmless while it fits.
	if b.StoredCodec != b.Codec && (b.Codec != protocol.None || b.Outcome.Oversized()) {
		f.recompressed.add(b)
	}
	if !b.Outcome.Oversized() {
		if float64(b.Bytes) > nearShare*float64(b.Limit) && b.Bytes <= b.Limit {
			f.near.add(b)
		}
		return
	}
	shrunk := b.Outcome == observe.Split || b.Outcome == observe.Compressed
	if b.UnfitRecord > 0 {
		f.unfit.add(b)
	} else {
		f.oversized.add(b)
		f.largestRecord = max(f.largestRecord, b.LargestRecord)
		if b.SplitMode || shrunk {
			f.splitMode++
		}
		if shrunk && !failed {
			f.fixed++
		}
	}
	// A broker may well take a batch that is over the operator's limit.
	if b.Acks == 0 && !shrunk && (b.Outcome != observe.Flagged || !b.OverOperatorLimitOnly) {
		f.unseen.add(b)
	}
}

// Request notes that a client used an API at a version. It need be called only once for each on a connection.
func (e *Engine) Request(who observe.Client, key kmsg.Key, version int16, at time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	c := e.client(clientKey{who.ID, who.Host}, at)
	if c == nil || key > kmsg.MaxKey {
		return
	}
	if lowest, ok := c.apis[key]; !ok || version < lowest {
		c.apis[key] = version
	}
	if c.seenAt = at; who.Software != "" {
		c.software, c.version = observe.Text(who.Software), observe.Text(who.SoftwareVersion)
	}
}

// RequestsRejected notes that the broker has kept closing the connection on a client's requests of some size.
func (e *Engine) RequestsRejected(who observe.Client, times, bytes int, at time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if c := e.client(clientKey{who.ID, who.Host}, at); c != nil {
		c.rejectedRequests, c.rejectedRequestBytes, c.seenAt = times, bytes, at
	}
}

// Acks0InDoubt notes that a client's connection ended before the broker had confirmed some records with acks=0.
func (e *Engine) Acks0InDoubt(who observe.Client, records int, at time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if c := e.client(clientKey{who.ID, who.Host}, at); c != nil {
		c.acks0InDoubt, c.acks0At, c.seenAt = c.acks0InDoubt+records, at, at
	}
}

// AnotherCluster notes that a broker was turned away, since its cluster id is not the proxy's own.
func (e *Engine) AnotherCluster(address, id, ownID string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.foreign = &foreignBroker{observe.Text(address), id, ownID, time.Now()}
}

func (e *Engine) flow(key flowKey, now time.Time) *flow {
	key.client.id = key.client.id[:min(len(key.client.id), observe.MaxText)]
	if f := e.flows[key]; f != nil {
		return f
	}
	if len(e.flows) >= e.maxFlows || len(e.topics) >= e.maxTopics {
		e.sweep(now)
	}
	c, t := e.client(key.client, now), e.topics[key.topic]
	if c == nil || len(e.flows) >= e.maxFlows || t == nil && len(e.topics) >= e.maxTopics {
		return nil
	}
	if t == nil {
		t = &topic{outcomes: map[observe.Outcome]int{}}
		e.topics[key.topic] = t
	}
	key.client.id = strings.Clone(key.client.id)
	e.flows[key] = &flow{topic: t, client: c}
	return e.flows[key]
}

func (e *Engine) client(key clientKey, now time.Time) *client {
	key.id = key.id[:min(len(key.id), observe.MaxText)]
	if e.clients[key] == nil {
		if len(e.clients) >= e.maxClients {
			e.sweep(now)
		}
		if len(e.clients) < e.maxClients {
			e.clients[clientKey{strings.Clone(key.id), key.host}] = &client{apis: map[kmsg.Key]int16{}, seenAt: now}
		}
	}
	return e.clients[key]
}

// sweep drops what is idle. A topic or client is never idler than its flows.
func (e *Engine) sweep(now time.Time) {
	if now.Sub(e.sweptAt) < time.Minute {
		return
	}
	e.sweptAt = now
	for key, f := range e.flows {
		if now.Sub(f.seenAt) > idleAfter {
			delete(e.flows, key)
			*f = flow{} // an idle connection's Recorder may still point at it, and must not keep its topic in memory
		}
	}
	maps.DeleteFunc(e.topics, func(_ string, t *topic) bool { return now.Sub(t.seenAt) > idleAfter })
	maps.DeleteFunc(e.clients, func(_ clientKey, c *client) bool { return now.Sub(c.seenAt) > idleAfter })
}
