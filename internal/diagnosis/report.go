package diagnosis

import (
	"cmp"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/usage"
)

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
	Admin       string    `json:"admin"`
	Bootstrap   string    `json:"bootstrap"`
	Mode        string    `json:"mode"`
	Rules       int       `json:"rules"`
	StartedAt   time.Time `json:"started_at"`
	Status      string    `json:"status"`
	StatusSince time.Time `json:"status_since"`
	// Published is the bootstrap address as clients dial it, if the flags make that differ. It lacks the host if that is not known.
	Published string `json:"published,omitempty"`
	// Transparent is true if clients keep the brokers' own addresses.
	Transparent bool `json:"transparent,omitempty"`
	// Offload is the URI of the offload store, as stubs name it. It is absent while offload is off.
	Offload string `json:"offload,omitempty"`
}

// The values of a proxy's Status.
const (
	Starting = "starting"
	Ready    = "ready"
	NoBroker = "no_broker"
	Stopping = "stopping"
	// TooFewPorts means that clients cannot reach some of the brokers.
	TooFewPorts = tooFewPorts
	// AuthenticationFailed means that the brokers reject the proxy's own credentials.
	AuthenticationFailed = authenticationFailed
	// OnlySeedReachable means that no broker responds at its advertised address.
	OnlySeedReachable = onlySeedReachable
)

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

// Report returns the report on all that was seen, with the rates up to now.
func (e *Engine) Report(now time.Time) Report { return e.ReportSince(time.Time{}, now) }

// ReportSince is Report for a window. That narrows the totals and the findings with their counts, and leaves out the topics
// and clients that were idle.
func (e *Engine) ReportSince(since, now time.Time) Report {
	s, w := e.snapshot(), window{since, now}
	r := Report{Now: now, Since: since, Proxies: []Proxy{}, Findings: []Finding{}, Topics: []Topic{}, Clients: []Client{}, Rates: s.rates.until(now), Notes: []string{}}
	if sum, found := s.total.since(since); found {
		r.From, r.To, r.Batches, r.Records, r.Bytes = sum.first(), sum.last(), sum.batches, sum.records, sum.bytes
		r.RecordsNotStored, r.RecordsInDoubt = sum.notStored, sum.inDoubt
	}
	found := collector{since: since, most: e.maxFindings}
	found.add(s.ownFindings(now))
	found.add(s.unfollowedLosses(w))

	views, siblings := map[clientKey]*clientView{}, map[flowKey][]*flow{}
	namesakes := s.namesakes()
	for key, c := range s.clients {
		views[key] = &clientView{window: w, client: c, engine: s, who: s.identify(key), host: key.host, namesakes: namesakes[key.id]}
	}
	anyHost := func(key flowKey) flowKey { return flowKey{clientKey{id: key.client.id}, key.topic} }
	topics := map[clientKey][]string{}
	for key, f := range s.flows {
		views[key.client].flows, siblings[anyHost(key)] = append(views[key.client].flows, f), append(siblings[anyHost(key)], f)
		topics[key.client] = append(topics[key.client], observe.Text(key.topic))
	}
	for key, f := range s.flows {
		if len(f.troubles) > 0 {
			v := views[key.client]
			findings := s.situation(w, key, v.who, siblings[anyHost(key)]).findings()
			if i := slices.IndexFunc(findings, func(f Finding) bool { return f.Kind == "unseen_loss" && f.LastSeen.After(v.unseenLoss.LastSeen) }); i >= 0 {
				v.unseenLoss = findings[i]
			}
			found.add(findings)
		}
	}
	for key, v := range views {
		if found.add(v.findings()); !v.seenAt.Before(since) {
			c := v.summary(v.who, key.host)
			c.Topics = append(c.Topics, slices.Sorted(slices.Values(topics[key]))...)
			r.Clients = append(r.Clients, c)
		}
	}
	found.add(e.Consumers.findings(now, s))
	for name, t := range s.topics {
		if !t.seenAt.Before(since) {
			r.Topics = append(r.Topics, t.summary(name))
		}
	}

	if s.untracked > 0 {
		r.Notes = append(r.Notes, count(s.untracked, "batch is", "batches are")+" counted only in the totals, as there are too many topics or clients to follow.")
	}
	if s.untold > 0 {
		r.Notes = append(r.Notes, count(s.untold, "batch with trouble is", "batches with trouble are")+" in no finding, as there are too many findings to follow.")
	}
	if len(s.total) > 0 && s.total[0].first().Before(since) {
		r.Notes = append(r.Notes, "The figures of the topics and clients are not narrowed to the window.")
	}
	if !r.From.IsZero() && since.Sub(r.From) > time.Second {
		r.Notes = append(r.Notes, "The totals start at "+clock(r.From)+", as older counts are kept in longer steps.")
	}
	found.into(&r)
	r.sort()
	return r
}

func (e *Engine) identify(key clientKey) identity {
	who := identify(key.id, cmp.Or(e.clients[key], new(client)))
	who.broker = e.broker
	return who
}

// sort puts the topics that are closest to their limits first, and producers before other clients.
func (r *Report) sort() {
	slices.SortFunc(r.Topics, func(a, b Topic) int {
		return cmp.Or(cmp.Compare(b.Max*a.Limit, a.Max*b.Limit), cmp.Compare(a.Name, b.Name))
	})
	slices.SortFunc(r.Clients, func(a, b Client) int {
		return cmp.Or(cmp.Compare(min(b.Batches, 1), min(a.Batches, 1)), cmp.Compare(a.ID, b.ID), cmp.Compare(a.Address, b.Address))
	})
}
