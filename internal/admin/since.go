package admin

import (
	"fmt"
	"regexp"
	"strconv"
	"time"
)

var daysAndRest = regexp.MustCompile(`^(\d{1,4})d(.*)$`)

// ParseSince returns the start of a report's window, which is given as a time or as how long ago. It is zero for "".
func ParseSince(text string, now time.Time) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	start, err := time.Parse(time.RFC3339, text)
	for _, layout := range []string{"2006-01-02 15:04 UTC", time.DateOnly} { // the first is how the report prints a need
		if err != nil {
			start, err = time.Parse(layout, text)
		}
	}
	if err != nil {
		days, rest := 0, text
		if match := daysAndRest.FindStringSubmatch(text); match != nil {
			days, _ = strconv.Atoi(match[1])
			rest = "0s" + match[2]
		}
		ago, err := time.ParseDuration(rest)
		if err != nil || ago < 0 || ago == 0 && days == 0 {
			return time.Time{}, fmt.Errorf("%q is neither a duration, such as 15m, 2h or 7d, nor a time, such as 2006-01-02T15:04:05Z", text)
		}
		start = now.Add(-ago).Add(-24 * time.Hour * time.Duration(days))
	}
	if start.After(now) {
		return time.Time{}, fmt.Errorf("%s is in the future", text)
	}
	return start, nil
}
