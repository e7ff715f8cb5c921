package offload_test

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"
	"go.uber.org/goleak"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/offload"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func configFor(flag string) *config.Config {
	return &config.Config{Offloading: config.Offloading{Offload: flag}}
}

func tryCheck(t *testing.T, flag string, options ...kgo.Opt) (offload.Checked, error) {
	return offload.Check(t.Context(), configFor(flag), func() ([]kgo.Opt, error) { return options, nil })
}

func check(t *testing.T, flag string, options ...kgo.Opt) offload.Checked {
	t.Helper()
	result, err := tryCheck(t, flag, options...)
	k.Must(t, err)
	return result
}

// wantWarnings takes a part of each warning, in order.
func wantWarnings(t *testing.T, result offload.Checked, parts ...string) {
	t.Helper()
	if len(result.Warnings) != len(parts) {
		t.Fatalf("got the warnings %q, want %q", result.Warnings, parts)
	}
	for i, part := range parts {
		k.Contains(t, result.Warnings[i], part)
	}
}
