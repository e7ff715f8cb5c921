package main

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	"go.yaml.in/yaml/v3"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/footprint"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/loadtest"
)

// startIn returns the settings, Go's memory limit and the log with which serve would start in a container.
func startIn(t *testing.T, container loadtest.Settings, flags ...string) (s *settings, goLimit int, log string) {
	var own config.Size = math.MaxInt
	t.Setenv("GOMEMLIMIT", "")
	for _, variable := range container.Env {
		name, value, _ := strings.Cut(variable, "=")
		if t.Setenv(name, value); name == "GOMEMLIMIT" {
			k.Must(t, own.UnmarshalText([]byte(value)))
		}
	}
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(int64(own)))
	text, err := yaml.Marshal(container.File)
	k.Must(t, err)
	file := filepath.Join(t.TempDir(), "settings.yaml")
	k.Must(t, os.WriteFile(file, text, 0o644))
	s, err = load(append(flags, "--config", file, "--brokers", "127.0.0.1:1"))
	k.Must(t, err)
	var out strings.Builder
	s.fitTo(container.Limit, zerolog.New(&out))
	s.limitGarbage(container.Limit, zerolog.New(&out))
	k.Must(t, s.Check())
	t.Logf("bound %d MiB: %s", footprint.Bound(&s.Config)>>20, guards(s))
	return s, int(debug.SetMemoryLimit(-1)), out.String()
}

func guards(s *settings) string {
	return fmt.Sprintf("memory %g, request %g, decompressed %g, connections %d, producers %d",
		float64(s.Memory)/(1<<20), float64(s.MaxClientRequest)/(1<<20), float64(s.MaxDecompressed)/(1<<20), s.MaxConnections, s.MaxProducers)
}

func TestShippedManifestsAreWithinTheirLimits(t *testing.T) {
	for _, manifest := range []loadtest.Settings{loadtest.Sidecar(t, "../.."), loadtest.Chart(t, "../..")} {
		t.Run(manifest.Name, func(t *testing.T) {
			s, goLimit, log := startIn(t, manifest)
			k.Equal(t, "the bound is within the limit", footprint.Bound(&s.Config) <= manifest.Limit, true)
			k.Equal(t, "so is Go's own", goLimit <= footprint.GoLimit(manifest.Limit), true)
			k.Equal(t, "there is a warning", strings.Contains(log, `"warn"`), false)
			k.Equal(t, "it takes 300 connections", s.MaxConnections >= 300, true)
		})
	}
}

func TestDefaultsShrinkToFitAContainer(t *testing.T) {
	for _, mebibytes := range []int{128, 256, 512, 1024} {
		s, goLimit, log := startIn(t, loadtest.Settings{Limit: mebibytes << 20})
		bound := footprint.Bound(&s.Config)
		k.Equal(t, "the bound is within the limit, and uses most of it", bound <= mebibytes<<20 && bound > mebibytes<<20*85/100, true)
		k.Equal(t, "Go's limit", goLimit, footprint.GoLimit(bound))
		k.Contains(t, log, `"level":"info"`, "lowered the guards")
	}
}

func TestOffloadMaxFollowsTheLargestRequestDownUnlessItIsSet(t *testing.T) {
	s, _, log := startIn(t, loadtest.Settings{Limit: 1 << 30}, "--offload", "store")
	k.Equal(t, "--offload-max", s.OffloadMax, s.MaxClientRequest)
	k.Equal(t, "the bound is within the limit", footprint.Bound(&s.Config) <= 1<<30, true)
	k.Contains(t, log, "offload_max")
	s, _, _ = startIn(t, loadtest.Settings{Limit: 1 << 30}, "--offload", "store", "--offload-max", "80MB")
	k.Equal(t, "--offload-max", s.OffloadMax, 80_000_000)
}

func TestDefaultsStayWhereThereIsMemoryForThem(t *testing.T) {
	for _, limit := range []int{0, 2 << 30} {
		s, goLimit, log := startIn(t, loadtest.Settings{Limit: limit})
		k.Equal(t, "guards", guards(s), "memory 512, request 128, decompressed 256, connections 10000, producers 50000")
		k.Equal(t, "Go's limit", goLimit, footprint.GoLimit(footprint.Bound(&s.Config)))
		k.Equal(t, "log", log, "")
	}
}

func TestValuesThatTheUserSetAreKeptWithAWarningIfTheyCannotFit(t *testing.T) {
	s, goLimit, log := startIn(t, loadtest.Settings{
		Limit: 256 << 20, Env: []string{"BATCHFIT_MAX_CONNECTIONS=10000", "GOMEMLIMIT=1GiB"},
		File: map[string]yaml.Node{"max-decompressed": {Kind: yaml.ScalarNode, Value: "256MiB"}},
	}, "--memory", "512MiB")
	k.Equal(t, "guards", guards(s), "memory 512, request 128, decompressed 256, connections 10000, producers 50000")
	k.Equal(t, "Go's limit", goLimit, 1<<30)
	k.Contains(t, log, "more memory than the container has", "GOMEMLIMIT is too high")
}

func TestWarningNamesTheLeastContainerThatFits(t *testing.T) {
	_, _, log := startIn(t, loadtest.Settings{Limit: 100 << 20})
	_, advice, _ := strings.Cut(log, "limit to at least ")
	var least int
	_, err := fmt.Sscanf(advice, "%dMiB", &least)
	k.Must(t, err)
	_, _, log = startIn(t, loadtest.Settings{Limit: least << 20})
	k.Contains(t, log, "lowered the guards")
	_, _, log = startIn(t, loadtest.Settings{Limit: (least - 1) << 20})
	k.Contains(t, log, "more memory than the container has")
}

func TestContainerMemoryWithoutAUnitIsRejected(t *testing.T) {
	_, err := load([]string{"--brokers", "127.0.0.1:1", "--container-memory", "512"})
	k.Contains(t, fmt.Sprint(err), "--container-memory", "is a unit missing, as in 512MiB?")
}

func TestCheckPrintsTheLoweredGuardsOrTheWarning(t *testing.T) {
	printed := func(mebibytes int) string {
		s, err := load([]string{"--brokers", "127.0.0.1:1"})
		k.Must(t, err)
		var out strings.Builder
		s.printFit(mebibytes<<20, &out)
		return out.String()
	}
	k.Contains(t, printed(512), "lowered the guards", "--memory 112MiB --max-client-request 28MiB --max-decompressed 56MiB")
	k.Contains(t, printed(100), "Warning: ", "limit to at least")
	k.Equal(t, "with enough memory", printed(4096), "")
}
