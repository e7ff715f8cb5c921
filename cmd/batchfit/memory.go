package main

import (
	"math"
	"os"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/footprint"
)

// containerLimit returns the memory that the process may have, or 0 if there is no limit.
func (s *settings) containerLimit() int {
	if s.ContainerMemory > 0 {
		return int(s.ContainerMemory)
	}
	limit, err := memlimit.FromCgroup()
	if err != nil || limit > math.MaxInt {
		return 0
	}
	return int(limit)
}

// fitTo lowers the guards that the user has not set until the proxy fits in a container's limit, unless that is 0.
func (s *settings) fitTo(limit int, log zerolog.Logger) {
	before := footprint.Bound(&s.Config)
	if limit == 0 || before <= limit {
		return
	}
	fits := footprint.Fit(&s.Config, limit, func(flag string) bool { return s.set[flag] })
	level, message := zerolog.InfoLevel, "lowered the guards that are not set, to fit the container's memory"
	if !fits {
		level, message = zerolog.WarnLevel, "these guards allow more memory than the container has, so heavy traffic can get the proxy killed; lower them, or raise the container's limit"
	}
	log.WithLevel(level).Int("container_bytes", limit).Int("bound_bytes", footprint.Bound(&s.Config)).
		Int("memory", int(s.Memory)).Int("max_client_request", int(s.MaxClientRequest)).Int("max_decompressed", int(s.MaxDecompressed)).
		Int("max_connections", s.MaxConnections).Int("max_producers", s.MaxProducers).Msg(message)
}

// limitGarbage makes Go's collector keep the process within its bound and its container, unless GOMEMLIMIT is set.
func (s *settings) limitGarbage(limit int, log zerolog.Logger) {
	if os.Getenv("GOMEMLIMIT") == "" {
		bound := footprint.Bound(&s.Config)
		if limit > footprint.Program*2 {
			bound = min(bound, limit)
		}
		debug.SetMemoryLimit(int64(footprint.GoLimit(bound)))
	} else if own := debug.SetMemoryLimit(-1); limit > 0 && own > int64(footprint.GoLimit(limit)) {
		log.Warn().Int("container_bytes", limit).Int64("gomemlimit_bytes", own).Int("most_bytes", footprint.GoLimit(limit)).
			Msg("GOMEMLIMIT is too high for the container, so garbage can get the proxy killed; lower it, or leave it unset")
	}
}
