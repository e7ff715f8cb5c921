package diagnosis

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/batchfit/batchfit/internal/observe"
)

func size(bytes int) string { return humanize.Bytes(uint64(bytes)) }

func count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprint(n, " ", many)
}

// enumerated joins items as "a, b and c".
func enumerated(items []string) string {
	if last := len(items) - 1; last > 0 {
		return strings.Join(items[:last], ", ") + " and " + items[last]
	}
	return strings.Join(items, "")
}

// sentences joins those that are not empty.
func sentences(all ...string) string {
	return strings.Join(slices.DeleteFunc(all, func(s string) bool { return s == "" }), " ")
}

func clock(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// roundingUnit returns the unit that leaves a number two significant digits.
func roundingUnit(n int) int {
	unit := 1
	for n/unit >= 100 {
		unit *= 10
	}
	return unit
}

func roundDown(n int) int { return n / roundingUnit(n) * roundingUnit(n) }
func roundUp(n int) int   { return roundDown(n + roundingUnit(n) - 1) }

// mebibytes rounds a size up, as a flag takes it.
func mebibytes(bytes int) string { return fmt.Sprint((bytes+1<<20-1)>>20, "MiB") }

func oneLine(text string) string { return strings.ReplaceAll(text, "\n", "; ") }

// asCause makes an error's text the end of a sentence. Some have a full stop or a question mark of their own.
func asCause(text string) string {
	text = observe.Printable(oneLine(text))
	if strings.HasSuffix(text, ".") || strings.HasSuffix(text, "?") {
		return text
	}
	return text + "."
}
