// Package diagnosis turns observations into a report: what is wrong, the evidence, and how to fix it. The proxy
// and the reader of packet captures both feed it, and every view shows its figures.
package diagnosis

import (
	"cmp"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
)

const (
	// These bound the memory, with that for making a report, to FullBytes. At a bound, what has ended or has been idle for
	// idleAfter is dropped; if nothing has, new traffic is counted only in the totals.
	maxTopics, maxClients, maxFlows = 2000, 2000, 10_000
	maxTimelines, maxFindings       = 10_000, 500
	idleAfter                       = 15 * time.Minute
	// FullBytes is the most memory that an engine from New takes.
	FullBytes = 120 << 20
)

// Engine is safe for concurrent use.
type Engine struct {
	Consumers Consumers

	maxTopics, maxClients, maxFlows, maxTimelines, maxFindings int

	mu sync.Mutex // guards the rest
	// settings are those in force since settingsAt. A capture has none.
	settings   *config.Config
	settingsAt time.Time
	// broker is the latest that was identified.
	broker limits.Broker
	// largestSent is the largest batch that a broker has responded to, as it was sent.
	largestSent int
	// suspectsRequests is true while the broker is thought to limit the size of requests.
	suspectsRequests bool

	sweptAt   time.Time
	total     timeline
	untracked int
	rates     rates
	topics    map[string]*topic
	clients   map[clientKey]*client
	flows     map[flowKey]*flow
	// failures counts the failed batches that the flows keep, and timelines their troubles and the errors of those.
	failures, timelines int
	// untold counts the batches that had a trouble for which there was no room.
	untold int
	// unfollowed counts the failures of those, and of the untracked ones.
	unfollowed spell
	own        ownTrouble
}

// New returns an engine that has seen nothing.
func New() *Engine { return NewWithin(FullBytes) }

// NewWithin is New for an engine that follows fewer topics and clients, so that it takes at most so many bytes.
func NewWithin(bytes int) *Engine {
	share := func(full int) int { return int(float64(full) * min(float64(bytes)/FullBytes, 1)) }
	return &Engine{
		maxTopics: share(maxTopics), maxClients: share(maxClients), maxFlows: share(maxFlows), maxTimelines: share(maxTimelines), maxFindings: share(maxFindings),
		topics: map[string]*topic{}, clients: map[clientKey]*client{}, flows: map[flowKey]*flow{}, own: ownTrouble{conditions: map[string]condition{}},
	}
}

// Settings takes the proxy's settings, at its start and at each reload. They must not change afterwards.
func (e *Engine) Settings(settings *config.Config, now time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.settings, e.settingsAt = settings, now
}

// Broker notes what a broker's versions tell of it, so that remedies suit the cluster.
func (e *Engine) Broker(broker limits.Broker) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.broker = broker
}

func (e *Engine) flow(key flowKey, now time.Time) *flow {
	key.client.id = key.client.id[:min(len(key.client.id), observe.MaxText)]
	if f := e.flows[key]; f != nil {
		return f
	}
	if len(e.flows) >= e.maxFlows || len(e.topics) >= e.maxTopics || len(e.clients) >= e.maxClients {
		e.sweep(now)
	}
	c, t := e.client(key.client, now, e.maxClients), e.topics[key.topic]
	if c == nil || len(e.flows) >= e.maxFlows || t == nil && len(e.topics) >= e.maxTopics {
		return nil
	}
	if t == nil {
		t = &topic{outcomes: map[observe.Outcome]int{}}
		e.topics[key.topic] = t
	}
	key.client.id = strings.Clone(key.client.id)
	e.flows[key] = &flow{topic: t, client: c, firstAt: now}
	return e.flows[key]
}

// client returns nil for a new one if there are most already.
func (e *Engine) client(key clientKey, now time.Time, most int) *client {
	key.id = key.id[:min(len(key.id), observe.MaxText)]
	if e.clients[key] == nil {
		if len(e.clients) >= most {
			e.sweep(now)
		}
		if len(e.clients) < most {
			c := &client{apis: map[kmsg.Key]int16{}, firstAt: now, seenAt: now}
			who := identify(key.id, c)
			c.isJava, c.hasDefaultID = who.software == java, who.guessed
			e.clients[clientKey{strings.Clone(key.id), key.host}] = c
		}
	}
	return e.clients[key]
}

// withClient changes what is known of a client, unless there are too many. A quarter of the room is kept for producers.
func (e *Engine) withClient(who observe.Client, at time.Time, change func(*client)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if c := e.client(clientKey{who.ID, who.Host}, at, e.maxClients-e.maxClients/4); c != nil {
		c.seenAt, c.user = at, cmp.Or(who.User, c.user)
		change(c)
	}
}

// sweep drops what is idle, and ended troubles if their room is needed. A topic or client is never idler than its flows.
func (e *Engine) sweep(now time.Time) {
	if now.Sub(e.sweptAt) < time.Minute {
		return
	}
	e.sweptAt = now
	isFull := e.timelines+timelinesPerBatch > e.maxTimelines
	for key, f := range e.flows {
		e.expireFailures(f, now)
		idle := now.Sub(f.seenAt) > idleAfter
		if idle || isFull && f.hasRecovered(now) {
			e.forgetTroubles(f)
		}
		if idle {
			delete(e.flows, key)
			*f = flow{} // an idle connection's Recorder may still point at it, and must not keep its topic in memory
		} else { // a batch that is observed late can have set theirs back
			f.topic.seenAt, f.client.seenAt = later(f.topic.seenAt, f.seenAt), later(f.client.seenAt, f.seenAt)
		}
	}
	maps.DeleteFunc(e.topics, func(_ string, t *topic) bool { return now.Sub(t.seenAt) > idleAfter })
	maps.DeleteFunc(e.clients, func(_ clientKey, c *client) bool { return now.Sub(c.seenAt) > idleAfter })
}

// snapshot copies what a report needs, so that the traffic does not wait while the report is worded.
func (e *Engine) snapshot() *Engine {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := New()
	s.settings, s.settingsAt, s.broker, s.largestSent = e.settings, e.settingsAt, e.broker, e.largestSent
	s.total, s.untracked, s.untold, s.rates, s.own = append(s.total, e.total...), e.untracked, e.untold, e.rates, e.own
	s.own.conditions, s.unfollowed = maps.Clone(e.own.conditions), e.unfollowed.clone()
	for name, t := range e.topics {
		s.topics[name] = t.clone()
	}
	for key, c := range e.clients {
		s.clients[key] = c.clone()
	}
	for key, f := range e.flows {
		s.flows[key] = f.clone()
		s.flows[key].topic, s.flows[key].client = s.topics[key.topic], s.clients[key.client]
	}
	return s
}
