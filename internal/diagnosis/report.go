package diagnosis

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/usage"
)

// maxFindings bounds the memory of a report.
const maxFindings = 500

// Report is the JSON of /api/v1/report. Its field names are a promise to users. Lists are never null.
type Report struct {
	// Now is when the report was made. Since is the start of its window, if one was asked for.
	Now   time.Time `json:"now,omitzero"`
	Since time.Time `json:"since,omitzero"`
	// From and To are the times of the first and the latest batch that the totals count.
	From    time.Time `json:"from,omitzero"`
	To      time.Time `json:"to,omitzero"`
	Batches int       `json:"batches"`
	Records int       `json:"records"`
	Bytes   int       `json:"bytes"`
	// These count a record once, though several findings may speak of it.
	RecordsNotStored int `json:"records_not_stored"`
	RecordsInDoubt   int `json:"records_in_doubt"`

	// Proxies has an entry for each replica, and none for a capture. Nor has that a Removal.
	Proxies []Proxy        `json:"proxies"`
	Removal *usage.Summary `json:"removal,omitempty"`

	Findings []Finding `json:"findings"`
	Topics   []Topic   `json:"topics"`
	Clients  []Client  `json:"clients"`
	Rates    []Rate    `json:"rates"`
	// Notes say what the report lacks.
	Notes []string `json:"notes"`
}

// Proxy is the state of one proxy.
type Proxy struct {
	Admin     string    `json:"admin"`
	Bootstrap string    `json:"bootstrap"`
	Mode      string    `json:"mode"`
	Rules     int       `json:"rules"`
	StartedAt time.Time `json:"started_at"`
	// Status is "ready", "starting", "no_broker" or "stopping".
	Status      string    `json:"status"`
	StatusSince time.Time `json:"status_since"`
}

// Topic sums the batches of a topic. Its percentiles are at most a sixteenth too high.
type Topic struct {
	Name             string                  `json:"name"`
	Limit            int                     `json:"limit_bytes"`
	LimitSource      limits.Source           `json:"limit_source"`
	Batches          int                     `json:"batches"`
	Records          int                     `json:"records"`
	Bytes            int                     `json:"bytes"`
	RecordsNotStored int                     `json:"records_not_stored"`
	P50              int                     `json:"p50_bytes"`
	P99              int                     `json:"p99_bytes"`
	Max              int                     `json:"max_bytes"`
	Outcomes         map[observe.Outcome]int `json:"outcomes"`
	Sizes            []Bucket                `json:"sizes"`
}

// Client sums the connections with one client id from one host.
type Client struct {
	ID              string `json:"id"`
	Address         string `json:"address"`
	User            string `json:"sasl_user,omitempty"`
	Software        string `json:"software"`
	SoftwareGuessed bool   `json:"software_guessed"`
	// APIVersions holds the lowest version used of each API.
	APIVersions      map[string]int16 `json:"api_versions"`
	Formats          []string         `json:"formats"`
	Codecs           []string         `json:"codecs"`
	Acks             []string         `json:"acks"`
	Idempotent       bool             `json:"idempotent"`
	Transactional    bool             `json:"transactional"`
	Batches          int              `json:"batches"`
	Records          int              `json:"records"`
	RecordsNotStored int              `json:"records_not_stored"`
	// Topics are those that it has produced to.
	Topics   []string  `json:"topics"`
	LastSeen time.Time `json:"last_seen"`
}

// snapshot copies what a report needs, so that the traffic does not wait while the report is worded.
func (e *Engine) snapshot() *Engine {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := New()
	s.first, s.last, s.total, s.untracked, s.rates, s.foreign = e.first, e.last, e.total, e.untracked, e.rates, e.foreign
	s.pressure, s.own = e.pressure, e.own
	for name, t := range e.topics {
		s.topics[name] = new(*t)
		s.topics[name].outcomes = maps.Clone(t.outcomes)
	}
	for key, c := range e.clients {
		s.clients[key] = new(*c)
		s.clients[key].apis = maps.Clone(c.apis)
	}
	for key, f := range e.flows {
		s.flows[key] = new(*f)
		s.flows[key].topic, s.flows[key].client = s.topics[key.topic], s.clients[key.client]
	}
	return s
}

// Report returns the report, with the rates up to now. Worse findings, and topics closer to their limits, come first.
func (e *Engine) Report(now time.Time) Report {
	s := e.snapshot()
	r := Report{
		From: s.first, To: s.last, Batches: s.total.batches, Records: s.total.records, Bytes: s.total.bytes,
		Findings: []Finding{}, Topics: []Topic{}, Clients: []Client{}, Rates: s.rates.until(now), Notes: []string{},
	}
	leftOut := 0
	keepWorst := func() {
		slices.SortStableFunc(r.Findings, func(a, b Finding) int {
			return cmp.Or(cmp.Compare(a.Severity, b.Severity), cmp.Compare(a.ClientID, b.ClientID), cmp.Compare(a.Address, b.Address), cmp.Compare(a.Topic, b.Topic))
		})
		kept := min(len(r.Findings), maxFindings)
		leftOut, r.Findings = leftOut+len(r.Findings)-kept, r.Findings[:kept]
	}
	add := func(key clientKey, topic string, findings []Finding) {
		for _, f := range findings {
			f.ClientID, f.Address, f.Topic = observe.Text(key.id), key.host, observe.Text(topic)
			r.Findings = append(r.Findings, f)
		}
		if len(r.Findings) >= 2*maxFindings {
			keepWorst()
		}
	}
	if s.foreign != nil {
		r.Findings = append(r.Findings, s.foreign.finding())
	}
	if s.pressure.isRecent(now) {
		r.Findings = append(r.Findings, s.pressure.finding())
	}
	r.Findings = append(r.Findings, s.own.findings(now)...)
	identities := map[clientKey]identity{}
	for key, c := range s.clients {
		who := identify(key.id, c)
		identities[key], r.Clients = who, append(r.Clients, c.summary(who, key.host))
		add(key, "", c.findings(who))
	}
	for key, f := range s.flows {
		add(key.client, key.topic, f.findings(identities[key.client], key.topic))
	}
	r.Findings = append(r.Findings, e.Consumers.findings(now, func(id, host string) identity {
		return identify(id, cmp.Or(s.clients[clientKey{id, host}], new(client)))
	})...)
	for name, t := range s.topics {
		r.Topics = append(r.Topics, t.summary(name))
	}
	if s.untracked > 0 {
		r.Notes = append(r.Notes, count(s.untracked, "batch is", "batches are")+" counted only in the totals, as there are too many topics or clients to follow.")
	}

	if keepWorst(); leftOut > 0 {
		r.Notes = append(r.Notes, count(leftOut, "further finding is", "further findings are")+" left out.")
	}
	slices.SortFunc(r.Topics, func(a, b Topic) int {
		return cmp.Or(cmp.Compare(b.Max*a.Limit, a.Max*b.Limit), cmp.Compare(a.Name, b.Name))
	})
	slices.SortFunc(r.Clients, func(a, b Client) int {
		return cmp.Or(cmp.Compare(min(b.Batches, 1), min(a.Batches, 1)), cmp.Compare(a.ID, b.ID), cmp.Compare(a.Address, b.Address))
	})
	return r
}

func (t *topic) summary(name string) Topic {
	if t.fit > 0 {
		t.outcomes[observe.Fit] = t.fit
	}
	return Topic{
		Name: observe.Text(name), Limit: t.limit, LimitSource: t.source, Batches: t.batches, Records: t.records, Bytes: t.bytes,
		P50: t.sizes.percentile(50, t.batches), P99: t.sizes.percentile(99, t.batches), Max: t.sizes.largest,
		Outcomes: t.outcomes, Sizes: t.sizes.buckets(t.limit),
	}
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
		ID: observe.Text(who.id), Address: host, Software: who.label, SoftwareGuessed: who.guessed, APIVersions: versions,
		Formats: named(c.magics, "magic 0", "magic 1", "magic 2"), Codecs: named(c.codecs, "none", "gzip", "snappy", "lz4", "zstd"),
		Acks: named(c.acks, "all", "0", "1"), Idempotent: c.idempotent, Transactional: c.transactional, Batches: c.batches, Records: c.records,
	}
}
