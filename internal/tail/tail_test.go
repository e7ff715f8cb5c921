package tail_test

import (
	"testing"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/tail"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestLineSaysWhatOffloadDid(t *testing.T) {
	var hub tail.Hub
	reader, err := hub.Subscribe(tail.Filter{Outcomes: []string{"offloaded"}})
	k.Must(t, err)
	for want, offload := range map[string]observe.Offload{
		"2 offloaded (900 B)":                               {Records: 2, Bytes: 900},
		`"the offload store failed: \x1b[2J"`:               {StoreError: "\x1b[2J"},
		"not offloaded, as its value is over --offload-max": {Obstacle: observe.OverOffloadMax},
		"would pass for a stub":                             {Forged: true},
		"held behind a batch that the offload store failed": {BehindStoreFailure: true},
	} {
		hub.Batch(&observe.Batch{Outcome: observe.Offloaded, Offload: offload})
		k.Contains(t, (<-reader.Lines).String(), want)
	}
}
