package diagnosis

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/usage"
)

// Replica is the report of the proxy at an admin address.
type Replica struct {
	Admin string
	Report
}

// Upgrade fills in what the report of a release without states lacks.
func (r *Report) Upgrade() {
	for i := range r.Findings {
		if f := &r.Findings[i]; f.State == "" {
			f.State, f.FirstSeen, f.Options = Active, f.LastSeen, []Option{}
			known := f.complete("")
			f.ID, f.About = known.ID, known.About
		}
	}
	if r.Proxies == nil {
		r.Proxies = []Proxy{}
	}
}

// Merge returns one report for the replicas of a proxy. It may change theirs.
func Merge(replicas []Replica) Report {
	if replicas = distinct(replicas); len(replicas) == 1 {
		return replicas[0].Report
	}
	r := Report{Since: replicas[0].Since, Proxies: []Proxy{}, Removal: mergeRemovals(replicas), Findings: []Finding{}, Notes: []string{}}
	findings, topics, clients, rates := map[string]Finding{}, map[string]Topic{}, map[clientKey]Client{}, map[int64]Rate{}
	for _, replica := range replicas {
		r.Now, r.From, r.To = later(r.Now, replica.Now), earlier(r.From, replica.From), later(r.To, replica.To)
		r.Batches, r.Records, r.Bytes = r.Batches+replica.Batches, r.Records+replica.Records, r.Bytes+replica.Bytes
		r.RecordsNotStored, r.RecordsInDoubt = r.RecordsNotStored+replica.RecordsNotStored, r.RecordsInDoubt+replica.RecordsInDoubt
		for _, p := range replica.Proxies {
			p.Admin = replica.Admin // several may listen on 0.0.0.0:19090
			r.Proxies = append(r.Proxies, p)
		}
		for _, f := range replica.Findings {
			f.Replicas = []string{replica.Admin}
			mergeInto(findings, f.ID, f, mergeFindings)
		}
		for _, t := range replica.Topics {
			mergeInto(topics, t.Name, t, mergeTopics)
		}
		for _, c := range replica.Clients {
			mergeInto(clients, clientKey{c.ID, c.Address}, c, mergeClients)
		}
		for _, rate := range replica.Rates {
			mergeInto(rates, rate.Start.Unix(), rate, mergeRates)
		}
		if len(replica.Proxies) == 0 {
			r.Notes = append(r.Notes, replica.Admin+": This release does not count records that were not stored, and its findings never end.")
		}
		for _, note := range replica.Notes {
			r.Notes = append(r.Notes, replica.Admin+": "+note)
		}
	}
	r.Topics, r.Clients = slices.AppendSeq([]Topic{}, maps.Values(topics)), slices.AppendSeq([]Client{}, maps.Values(clients))
	r.Rates = slices.AppendSeq([]Rate{}, maps.Values(rates))
	slices.SortFunc(r.Rates, func(a, b Rate) int { return a.Start.Compare(b.Start) })
	var found collector
	for f := range maps.Values(findings) {
		if n := len(f.Replicas); n > 1 && f.RecordsNotStored+f.RecordsInDoubt > 0 {
			lost := Report{RecordsNotStored: f.RecordsNotStored, RecordsInDoubt: f.RecordsInDoubt}
			f.Evidence = sentences(f.Evidence, fmt.Sprintf("Those figures are one replica's. Summed over the %d that have this finding,", n), lost.losses())
		}
		found.add([]Finding{f})
	}
	if slices.ContainsFunc(found.kept, func(f Finding) bool { return f.Kind == "records_not_stored" }) {
		r.Notes = append(r.Notes, "A record that failed through one replica counts as not stored, even if its retry was stored through another.")
	}
	r.Notes = append(r.Notes, differingStores(r.Proxies)...)
	found.into(&r)
	r.sort()
	return r
}

// differingStores returns a note unless all proxies have the same --offload.
func differingStores(proxies []Proxy) []string {
	if !slices.ContainsFunc(proxies, func(p Proxy) bool { return p.Offload != proxies[0].Offload }) {
		return nil
	}
	var stores []string
	for _, p := range proxies {
		stores = append(stores, p.Admin+" has "+cmp.Or(p.Offload, "none"))
	}
	return []string{"The replicas differ in --offload: " + enumerated(stores) + ". A replica resolves only the stubs of its own store, so give all the same."}
}

// mergeRemovals returns nil if every replica is of a release without the usage record.
func mergeRemovals(replicas []Replica) *usage.Summary {
	var summaries []usage.Summary
	for _, replica := range replicas {
		if replica.Removal != nil {
			summaries = append(summaries, *replica.Removal)
		}
	}
	if len(summaries) == 0 {
		return nil
	}
	for _, replica := range replicas {
		if replica.Removal == nil {
			summaries = append(summaries, summaries[0].Missing(replica.Admin))
		}
	}
	return new(usage.Merge(summaries...))
}

// distinct keeps one of the reports that a proxy gave under several addresses.
func distinct(replicas []Replica) (kept []Replica) {
	for _, r := range replicas {
		if !slices.ContainsFunc(kept, func(other Replica) bool {
			return other.Admin == r.Admin || len(r.Proxies) == 1 && len(other.Proxies) == 1 && other.Proxies[0].StartedAt.Equal(r.Proxies[0].StartedAt) && other.Proxies[0].Admin == r.Proxies[0].Admin
		}) {
			kept = append(kept, r)
		}
	}
	return kept
}

func mergeInto[K string | int64 | clientKey, V Finding | Topic | Client | Rate](all map[K]V, key K, value V, merge func(a, b V) V) {
	if known, found := all[key]; found {
		value = merge(known, value)
	}
	all[key] = value
}

// mergeFindings keeps the words of the more current one, and sums the counts.
func mergeFindings(a, b Finding) Finding {
	f := a
	if cmp.Or(cmp.Compare(b.stateOrder(), a.stateOrder()), a.LastSeen.Compare(b.LastSeen)) < 0 {
		f = b
	}
	f.Severity, f.Replicas = min(a.Severity, b.Severity), slices.Concat(a.Replicas, b.Replicas)
	if f.FirstSeen, f.LastSeen = earlier(a.FirstSeen, b.FirstSeen), later(a.LastSeen, b.LastSeen); f.State == Ended {
		f.EndedAt = later(a.EndedAt, b.EndedAt)
	}
	f.Batches, f.RecordsNotStored, f.RecordsInDoubt = a.Batches+b.Batches, a.RecordsNotStored+b.RecordsNotStored, a.RecordsInDoubt+b.RecordsInDoubt
	f.LargestBatch, f.LargestRecord, f.Amplification = max(a.LargestBatch, b.LargestBatch), max(a.LargestRecord, b.LargestRecord), max(a.Amplification, b.Amplification)
	f.Errors = sumCounts(a.Errors, b.Errors)
	return f
}

func sumCounts[K string | observe.Outcome](a, b map[K]int) map[K]int {
	sum := map[K]int{}
	maps.Copy(sum, a)
	for key, n := range b {
		sum[key] += n
	}
	return sum
}

// mergeTopics keeps the lower limit. The percentiles come from the report's buckets, which are coarser than a proxy's own.
func mergeTopics(a, b Topic) Topic {
	t := a
	if b.Limit < a.Limit {
		t = b
	}
	t.Batches, t.Records, t.Bytes, t.RecordsNotStored = a.Batches+b.Batches, a.Records+b.Records, a.Bytes+b.Bytes, a.RecordsNotStored+b.RecordsNotStored
	t.Max, t.Outcomes, t.Sizes = max(a.Max, b.Max), sumCounts(a.Outcomes, b.Outcomes), []Bucket{}
	for _, next := range slices.SortedFunc(slices.Values(slices.Concat(a.Sizes, b.Sizes)), func(a, b Bucket) int { return cmp.Compare(a.From, b.From) }) {
		if n := len(t.Sizes); n > 0 && next.From < t.Sizes[n-1].To {
			last := &t.Sizes[n-1]
			last.To, last.Batches, last.Failed, last.Oversized = max(last.To, next.To), last.Batches+next.Batches, last.Failed+next.Failed, last.Oversized+next.Oversized
		} else {
			t.Sizes = append(t.Sizes, next)
		}
	}
	percentile := func(percent, most int) int {
		seen := 0
		for _, bucket := range t.Sizes {
			if seen += bucket.Batches; 100*seen >= percent*t.Batches {
				return min(bucket.To-1, most)
			}
		}
		return most
	}
	t.P50, t.P99 = percentile(50, max(a.P50, b.P50)), percentile(99, max(a.P99, b.P99))
	return t
}

func mergeClients(a, b Client) Client {
	union := func(a, b []string) []string {
		return append(append([]string{}, a...), slices.DeleteFunc(slices.Clone(b), func(s string) bool { return slices.Contains(a, s) })...)
	}
	c := a
	if a.Software == "" || a.SoftwareGuessed && b.Software != "" {
		c.Software, c.SoftwareGuessed = b.Software, b.SoftwareGuessed
	}
	c.User, c.LastSeen, c.APIVersions = cmp.Or(a.User, b.User), later(a.LastSeen, b.LastSeen), map[string]int16{}
	maps.Copy(c.APIVersions, b.APIVersions)
	for api, version := range a.APIVersions {
		if other, both := b.APIVersions[api]; !both || version < other {
			c.APIVersions[api] = version
		}
	}
	c.Formats, c.Codecs, c.Acks, c.Topics = union(a.Formats, b.Formats), union(a.Codecs, b.Codecs), union(a.Acks, b.Acks), union(a.Topics, b.Topics)
	slices.Sort(c.Topics)
	c.Idempotent, c.Transactional = a.Idempotent || b.Idempotent, a.Transactional || b.Transactional
	c.Batches, c.Records, c.RecordsNotStored = a.Batches+b.Batches, a.Records+b.Records, a.RecordsNotStored+b.RecordsNotStored
	return c
}

func mergeRates(a, b Rate) Rate {
	return Rate{a.Start, a.Batches + b.Batches, a.Oversized + b.Oversized, a.Failed + b.Failed, a.OversizedFailed + b.OversizedFailed, a.Records + b.Records, a.Bytes + b.Bytes}
}
