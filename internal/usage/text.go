package usage

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

// WriteText writes the summary for a terminal, after an empty line.
func (s *Summary) WriteText(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "\nCan I remove the proxy?\n%s", wrap(s.Text))
	if len(s.Needs)+len(s.Earlier) > 0 {
		fmt.Fprintln(w, "\n  CLIENT\tADDRESS\tTOPIC\tBATCHES\tFIRST NEEDED\tLAST NEEDED\tREASON")
	}
	for i, n := range slices.Concat(s.Needs, s.Earlier) {
		client, reason := observe.Printable(n.ClientID), observe.Printable(n.Reason)
		if n.User != "" {
			client += " (user " + observe.Printable(n.User) + ")"
		}
		if n.SoftLimit {
			reason += "; the broker would take it whole"
		}
		if i >= len(s.Needs) {
			reason += "; before the window"
		}
		fmt.Fprintf(w, "  %s\t%s\t%s\t%d\t%s\t%s\t%s\n", client, observe.Printable(cmp.Or(n.Address, "-")), observe.Printable(n.Topic), n.Batches, clock(n.FirstAt), clock(n.LastAt), reason)
	}
	return w.Flush()
}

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

func clock(t time.Time) string { return t.UTC().Format("2006-01-02 15:04 MST") }

// duration rounds down from a minute on, to two units at most.
func duration(d time.Duration) string {
	both := func(large, small time.Duration, largeName, smallName string) string {
		if d%large < small {
			return count(int(d/large), largeName)
		}
		return count(int(d/large), largeName) + " " + count(int(d%large/small), smallName)
	}
	switch d = max(d.Round(time.Second), 0); {
	case d < time.Minute:
		return count(int(d/time.Second), "second")
	case d < time.Hour:
		return count(int(d/time.Minute), "minute")
	case d < day:
		return both(time.Hour, time.Minute, "hour", "minute")
	}
	return both(day, time.Hour, "day", "hour")
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
