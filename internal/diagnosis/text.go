package diagnosis

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

// WriteText writes the report for a terminal.
func (r *Report) WriteText(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, r.headline())
	if lost := r.losses(); lost != "" {
		fmt.Fprintln(w, lost)
	}
	for _, p := range r.Proxies {
		fmt.Fprintln(w, p.line())
	}
	for _, f := range r.Findings {
		fmt.Fprint(w, "\n", f.text())
	}
	if len(r.Topics) > 0 {
		fmt.Fprintln(w, "\nTOPIC\tLIMIT\tSOURCE\tP50\tP99\tMAX\tOUTCOMES")
	}
	for _, t := range r.Topics {
		var outcomes []string
		for _, outcome := range slices.Sorted(maps.Keys(t.Outcomes)) {
			outcomes = append(outcomes, fmt.Sprint(t.Outcomes[outcome], " ", outcome))
		}
		fmt.Fprintf(w, "%s\t%d\t%s\t%s\t%s\t%s\t%s\n", observe.Printable(t.Name), t.Limit, t.LimitSource, size(t.P50), size(t.P99), size(t.Max), list(outcomes))
	}
	if len(r.Clients) > 0 {
		fmt.Fprintln(w, "\nCLIENT\tSOFTWARE\tADDRESS\tFORMAT\tCODEC\tACKS\tIDEMPOTENT\tAPI VERSIONS")
	}
	for _, c := range r.Clients {
		fmt.Fprintln(w, c.row())
	}
	for _, note := range r.Notes {
		fmt.Fprintf(w, "\nNote:\n%s", wrap(note))
	}
	if err := w.Flush(); err != nil || r.Removal == nil {
		return err
	}
	return r.Removal.WriteText(out)
}

func (r *Report) headline() string {
	findings, states := "no findings", map[string]int{}
	for _, f := range r.Findings {
		states[f.State]++
	}
	var counts []string
	for _, state := range []string{Active, Contained, Ended} {
		if states[state] > 0 {
			counts = append(counts, fmt.Sprint(states[state], " ", state))
		}
	}
	if len(r.Findings) > 0 {
		findings = fmt.Sprintf("%s (%s)", count(len(r.Findings), "finding", "findings"), list(counts))
	}
	var since string
	if !r.Since.IsZero() {
		since = " since " + clock(r.Since)
	}
	switch {
	case r.Batches > 0:
		return fmt.Sprintf("%s with %s (%s) in %s%s: %s.", count(r.Batches, "batch", "batches"), count(r.Records, "record", "records"),
			size(r.Bytes), r.To.Sub(r.From).Round(time.Second), since, findings)
	case len(r.Findings) > 0:
		return fmt.Sprintf("No batches were seen%s: %s.", since, findings)
	}
	return "No batches were seen" + since + "."
}

func (r *Report) losses() string {
	var notStored, inDoubt string
	if r.RecordsNotStored > 0 {
		notStored = count(r.RecordsNotStored, "record was", "records were") + " not stored."
	}
	if r.RecordsInDoubt > 0 {
		inDoubt = count(r.RecordsInDoubt, "record", "records") + " may or may not be stored."
	}
	return sentences(notStored, inDoubt)
}

func (p *Proxy) line() string {
	status := cmp.Or(map[string]string{
		NoBroker: "has had no broker", TooFewPorts: "has had too few ports", Ready: "has been ready",
		AuthenticationFailed: "has been unable to authenticate", OnlySeedReachable: "has reached only the seed",
	}[p.Status], "has been "+observe.Printable(p.Status))
	mode := observe.Printable(p.Mode) + " mode"
	if p.Rules > 0 {
		mode += " with " + count(p.Rules, "rule", "rules")
	}
	if p.Offload != "" {
		mode += ", with the offload store " + observe.Printable(p.Offload)
	}
	return fmt.Sprintf("The proxy at %s, in %s, %s since %s.", observe.Printable(p.Admin), mode, status, clock(p.StatusSince))
}

func (f *Finding) text() string {
	state := capitalized(f.State)
	heading := strings.ToUpper(f.Severity) + ": " + f.Title
	times := fmt.Sprintf("first seen %s, last seen %s.", clock(f.FirstSeen), clock(f.LastSeen))
	if f.State == Ended {
		heading, state = "ENDED: "+f.Title, "Ended at "+clock(f.EndedAt)
	}
	var subject []string
	for _, part := range [][2]string{{"client", f.ClientID}, {"host", f.Address}, {"user", f.User}, {"topic", f.Topic}, {"group", f.Group}, {"seen by", strings.Join(f.Replicas, " and ")}} {
		if part[1] != "" {
			subject = append(subject, part[0]+" "+observe.Printable(part[1]))
		}
	}
	text := observe.Printable(heading) + "\n"
	if len(subject) > 0 {
		text += wrap(capitalized(list(subject)) + ".")
	}
	text += wrap(state+"; "+times) + wrap(f.Evidence)
	switch {
	case f.State == Ended:
	case len(f.Options) <= 1:
		text += wrap("Remedy: " + f.Remedy)
	default:
		text += wrap("Remedy, any one of:")
		for i, o := range f.Options {
			text += hanging(fmt.Sprintf("  %d. ", i+1), o.String())
		}
	}
	return text
}

func (c *Client) row() string {
	software, idempotent := observe.Printable(cmp.Or(c.Software, "-")), "no"
	if c.SoftwareGuessed {
		software += " (a guess)"
	}
	switch {
	case c.Batches == 0:
		idempotent = "-"
	case c.Transactional:
		idempotent = "transactional"
	case c.Idempotent:
		idempotent = "yes"
	}
	host := observe.Printable(c.Address)
	if c.User != "" {
		host = observe.Printable(c.User) + "@" + host
	}
	var versions []string
	for _, api := range slices.Sorted(maps.Keys(c.APIVersions)) {
		versions = append(versions, fmt.Sprintf("%s v%d", api, c.APIVersions[api]))
	}
	return strings.Join([]string{observe.Printable(c.ID), software, host, list(c.Formats), list(c.Codecs), list(c.Acks), idempotent, list(versions)}, "\t")
}

func list(items []string) string { return cmp.Or(strings.Join(items, ", "), "-") }

// wrap indents a paragraph.
func wrap(text string) string { return hanging("  ", text) }

// hanging wraps a paragraph that starts with a label, and indents it by as much.
func hanging(label, text string) string {
	const width = 110
	var lines strings.Builder
	lines.WriteString(label)
	column := len(label)
	for word := range strings.FieldsSeq(text) {
		switch {
		case column == len(label):
		case column+len(word) > width:
			lines.WriteString("\n" + strings.Repeat(" ", len(label)))
			column = len(label)
		default:
			lines.WriteString(" ")
		}
		lines.WriteString(observe.Printable(word))
		column += 1 + len(word)
	}
	return lines.String() + "\n"
}
