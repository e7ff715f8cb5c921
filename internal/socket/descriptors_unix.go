//go:build unix

package socket

import (
	"math"
	"syscall"
)

// readDescriptorLimit returns the soft limit, which Go has raised to the hard one.
func readDescriptorLimit() int {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return math.MaxInt32
	}
	return int(min(limit.Cur, math.MaxInt32))
}
