package config

import (
	"fmt"
	"math"
	"regexp"
	"strings"

	"github.com/dustin/go-humanize"
)

// Size is a number of bytes. As text it is a plain number, or a number and a unit: kB, MB and GB count in
// thousands, KiB, MiB and GiB in 1024s.
type Size int

// sizeSyntax is stricter than humanize, which would read "1,5 MB" as 15 MB and "1.000" as one byte.
var sizeSyntax = regexp.MustCompile(`^(?i)(?:(?:\d+|[1-9]\d{0,2}(?:[,_ ]\d{3})+) ?(?:b|[kmg]i?b?)?|\d*\.\d+ ?[kmg]i?b?)$`)

// UnmarshalText reads a size as people type it. Empty text is 0.
func (s *Size) UnmarshalText(text []byte) error {
	typed := strings.Join(strings.Fields(string(text)), " ")
	if typed == "" {
		*s = 0
		return nil
	}
	if !sizeSyntax.MatchString(typed) {
		return fmt.Errorf("%q is not a size; write it like 1000012, 900kB or 1.5MiB", text)
	}
	bytes, err := humanize.ParseBytes(strings.NewReplacer(" ", "", "_", "").Replace(typed))
	if err != nil || bytes > math.MaxInt {
		return fmt.Errorf("%q is too large a size", text)
	}
	*s = Size(bytes)
	return nil
}
