package main

import (
	"fmt"
	"io"
	"math"
	"os"
	"runtime/debug"
	"strconv"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/config"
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

// checkContainerMemory rejects a limit that no process could start in.
func (s *settings) checkContainerMemory() error {
	if s.ContainerMemory != 0 && s.ContainerMemory < 1<<20 {
		return fmt.Errorf("--container-memory: must be at least 1MiB; is a unit missing, as in %dMiB?", s.ContainerMemory)
	}
	return nil
}

// fit lowers the guards that the user has not set until the proxy fits in a container's limit, unless that is 0. It
// returns what to tell the user, which is empty if they fit as they are.
func (s *settings) fit(limit int) (message string, fits bool) {
	if limit == 0 || footprint.Bound(&s.Config) <= limit {
		return "", true
	}
	if least := footprint.Fit(&s.Config, limit, func(flag string) bool { return s.set[flag] }); least > limit {
		return fmt.Sprintf("these guards allow more memory than the container has, so heavy traffic can get the proxy killed; raise the container's limit to at least %dMiB, or lower the guards", mebibytesUp(least)), false
	}
	return "lowered the guards that are not set, to fit the container's memory", true
}

func mebibytesUp(bytes int) int { return (bytes + 1<<20 - 1) >> 20 }

// printFit is fit for check's output.
func (s *settings) printFit(limit int, out io.Writer) {
	message, fits := s.fit(limit)
	if message == "" {
		return
	}
	label := "Memory"
	if !fits {
		label = "Warning"
	}
	offloadMax := ""
	if s.Offloads() {
		offloadMax = " --offload-max " + asFlag(s.OffloadMax)
	}
	fmt.Fprintf(out, "%s: %s.\nThe container has %d MiB, and the proxy can take %d MiB with:\n", label, message, mebibytesUp(limit), mebibytesUp(footprint.Bound(&s.Config)))
	fmt.Fprintf(out, "  --memory %s --max-client-request %s --max-decompressed %s --max-connections %d --max-producers %d%s\n\n",
		asFlag(s.Memory), asFlag(s.MaxClientRequest), asFlag(s.MaxDecompressed), s.MaxConnections, s.MaxProducers, offloadMax)
}

func asFlag(size config.Size) string {
	if size%(1<<20) == 0 {
		return fmt.Sprintf("%dMiB", size>>20)
	}
	return strconv.Itoa(int(size))
}

// fitTo is fit for serve's log.
func (s *settings) fitTo(limit int, log zerolog.Logger) {
	message, fits := s.fit(limit)
	if message == "" {
		return
	}
	level := zerolog.InfoLevel
	if !fits {
		level = zerolog.WarnLevel
	}
	line := log.WithLevel(level)
	if s.Offloads() {
		line.Int("offload_max", s.LargestOffloaded())
	}
	line.Int("container_bytes", limit).Int("bound_bytes", footprint.Bound(&s.Config)).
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
