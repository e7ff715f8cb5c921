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
	findings := "no findings"
	if len(r.Findings) > 0 {
		findings = count(len(r.Findings), "finding", "findings")
	}
	if r.Batches == 0 {
		fmt.Fprintln(w, "No batches were seen.")
	} else {
		fmt.Fprintf(w, "%s with %s (%s) in %s: %s.\n", count(r.Batches, "batch", "batches"), count(r.Records, "record", "records"),
			size(r.Bytes), r.To.Sub(r.From).Round(time.Second), findings)
	}
	for _, f := range r.Findings {
		fmt.Fprintf(w, "\n%s: %s\n%s%s", strings.ToUpper(f.Severity), observe.Printable(f.Title), wrap(f.Evidence), wrap("Remedy: "+f.Remedy))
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
	return w.Flush()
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
	var versions []string
	for _, api := range slices.Sorted(maps.Keys(c.APIVersions)) {
		versions = append(versions, fmt.Sprintf("%s v%d", api, c.APIVersions[api]))
	}
	return strings.Join([]string{observe.Printable(c.ID), software, c.Address, list(c.Formats), list(c.Codecs), list(c.Acks), idempotent, list(versions)}, "\t")
}

func list(items []string) string { return cmp.Or(strings.Join(items, ", "), "-") }

// wrap indents a paragraph.
func wrap(text string) string {
	const width = 110
	var lines strings.Builder
	column := 0
	for word := range strings.FieldsSeq(text) {
		if column > 0 && column+len(word) > width {
			lines.WriteString("\n")
			column = 0
		}
		if column == 0 {
			lines.WriteString(" ")
		}
		lines.WriteString(" " + observe.Printable(word))
		column += 1 + len(word)
	}
	return lines.String() + "\n"
}
