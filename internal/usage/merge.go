package usage

import (
	"maps"
	"slices"
	"strconv"
)

// Merge gives one answer for several replicas, whose summaries are for the same window. Replicas that share a record count once.
func Merge(summaries ...Summary) Summary {
	var all Summary
	watched := map[string]periods{}
	records := map[string]map[key]Need{}
	for i, s := range summaries {
		if i == 0 {
			all.Since, all.WatchingSince, all.RecordID = s.Since, s.WatchingSince, s.RecordID
		} else if s.RecordID != all.RecordID {
			all.RecordID = ""
		}
		all.Now, all.LastBatchAt = later(all.Now, s.Now), later(all.LastBatchAt, s.LastBatchAt)
		all.Since, all.WatchingSince = earlier(all.Since, s.Since), earlier(all.WatchingSince, s.WatchingSince)
		all.OffloadAt = later(all.OffloadAt, s.OffloadAt)
		all.Watched = periods(all.Watched).with(s.Watched...)
		for _, caveat := range s.Caveats {
			if !slices.Contains(all.Caveats, caveat) {
				all.Caveats = append(all.Caveats, caveat)
			}
		}
		id := s.RecordID
		if id == "" {
			id = strconv.Itoa(i)
		}
		if watched[id] = watched[id].with(s.Watched...); records[id] == nil {
			records[id] = map[key]Need{}
		}
		for _, n := range slices.Concat(s.Needs, s.Earlier) {
			combine(records[id], n, func(a, b int) int { return max(a, b) })
		}
	}

	all.Watched = append([]Period{}, all.Watched...)
	sums, shortest := map[key]Need{}, periods(all.Watched).total()
	for id, record := range records {
		shortest = min(shortest, watched[id].total())
		for _, n := range record {
			combine(sums, n, func(a, b int) int { return a + b })
		}
	}
	all.conclude(slices.Collect(maps.Values(sums)), shortest)
	return all
}

// Missing returns a summary for the same window that stands for a proxy without a record. A Merge with it is never a yes.
func (s *Summary) Missing(admin string) Summary {
	caveat := "The proxy at " + admin + " is of a release that keeps no record, so its clients are missing."
	return Summary{Now: s.Now, Since: s.Since, WatchingSince: s.WatchingSince, Caveats: []string{caveat}}
}

func combine(into map[key]Need, n Need, batches func(a, b int) int) {
	if known, found := into[n.key()]; found {
		n.cover(&known)
		n.Batches = batches(n.Batches, known.Batches)
	}
	into[n.key()] = n
}
