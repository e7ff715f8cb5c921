package main

import (
	"fmt"
	"math"
	"strings"
	"time"
)

// age is a duration that can also be given in days.
type age time.Duration

func (a *age) UnmarshalText(text []byte) error {
	typed, factor := string(text), time.Duration(1)
	if days, found := strings.CutSuffix(typed, "d"); found && strings.Trim(days, "0123456789.") == "" {
		typed, factor = days+"h", 24
	}
	d, err := time.ParseDuration(typed)
	if err != nil || d > math.MaxInt64/factor {
		return fmt.Errorf("%q is not an age; write it like 90m, 36h or 7d", text)
	}
	*a = age(d * factor)
	return nil
}
