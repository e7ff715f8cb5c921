package diagnosis

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
)

// maxFindings bounds the memory of a report.
const maxFindings = 500

// Report is the JSON of /api/v1/report. Its field names are a promise to users. Lists are never null.
type Report struct {
	// From and To are the times of the first and the latest batch.
	From    time.Time `json:"from,omitzero"`
	To      time.Time `json:"to,omitzero"`
	Batches int       `json:"batches"`
	Records int       `json:"records"`
	Bytes   int       `json:"bytes"`

	Findings []Finding `json:"findings"`
	Topics   []Topic   `json:"topics"`
	Clients  []Client  `json:"clients"`
	Rates    []Rate    `json:"rates"`
	// Notes say what the report lacks.
	Notes []string `json:"notes"`
}

// Topic sums the batches of a topic. Its percentiles are at most a sixteenth too high.
type Topic struct {
	Name        string                  `json:"name"`
	Limit       int                     `json:"limit_bytes"`
	LimitSource limits.Source           `json:"limit_source"`
	Batches     int                     `json:"batches"`
	Records     int                     `json:"records"`
	Bytes       int                     `json:"bytes"`
	P50         int                     `json:"p50_bytes"`
	P99         int                     `json:"p99_bytes"`
	Max         int                     `json:"max_bytes"`
	Outcomes    map[observe.Outcome]int `json:"outcomes"`
	Sizes       []Bucket                `json:"sizes"`
}

// Client sums the connections with one client id from one host.
type Client struct {
	ID              string `json:"id"`
	Address         string `json:"address"`
	Software        string `json:"software"`
	SoftwareGuessed bool   `json:"software_guessed"`
	// APIVersions holds the lowest version used of each API.
	APIVersions   map[string]int16 `json:"api_versions"`
	Formats       []string         `json:"formats"`
	Codecs        []string         `json:"codecs"`
	Acks          []string         `json:"acks"`
	Idempotent    bool             `json:"idempotent"`
	Transactional bool             `json:"transactional"`
	Batches       int              `json:"batches"`
	Records       int              `json:"records"`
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
