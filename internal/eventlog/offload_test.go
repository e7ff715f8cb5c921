package eventlog_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/eventlog"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// logged returns the lines of some events, and their summaries.
func logged(events func(*eventlog.Log)) string {
	var out strings.Builder
	log := eventlog.New(zerolog.New(&out))
	events(log)
	ended, end := context.WithCancel(context.Background())
	end()
	log.Run(ended)
	return out.String()
}

func TestRepeatedFailuresOfOffloadGetOneLineAndASummary(t *testing.T) {
	text := logged(func(log *eventlog.Log) {
		for i := range 100 {
			log.StoreRequest(&observe.StoreRequest{Operation: observe.StoreGet})
			log.StoreRequest(&observe.StoreRequest{Operation: observe.StorePut, Err: fmt.Errorf("object %x: denied", i)})
			log.Stub(&observe.Stub{Topic: "span", Offset: int64(i), Result: observe.StubResolved})
			log.Stub(&observe.Stub{Topic: "span", Offset: int64(i + 7), Result: observe.StubMissing, Object: "c/t/o", ShareGroup: "jobs", Deliveries: 2})
		}
	})
	k.Equal(t, "lines", strings.Count(text, "\n"), 4)
	k.Contains(t, text, "object 0: denied", `"operation":"put","times":99`, `"offset":7`, `"object":"c/t/o"`, `"share_group":"jobs","delivery_count":2`, `"result":"missing","times":99`)
}

func TestLineOfABatchSaysWhatOffloadDid(t *testing.T) {
	timedOut := kerr.RequestTimedOut.Code
	for want, b := range map[string]observe.Batch{
		`"level":"info"`: {Outcome: observe.Offloaded},
		`"offloaded_records":2,"offloaded_bytes":9,"message":"oversized records offloaded"`: {Outcome: observe.Offloaded, Offload: observe.Offload{Records: 2, Bytes: 9}},
		"not sent, as the offload store failed":                                             {Outcome: observe.Offloaded, Acks: 1, Error: timedOut, Offload: observe.Offload{StoreError: "denied"}},
		"with acks=0 lost":                                                                  {Outcome: observe.Offloaded, Error: timedOut, Offload: observe.Offload{StoreError: "denied"}},
		`"not_offloaded":"its value is over --offload-max"`:                                 {Outcome: observe.Unsplittable, Offload: observe.Offload{Obstacle: observe.OverOffloadMax}},
		`"message":"batch rejected, as a record would pass for a stub"`:                     {Outcome: observe.Rejected, Offload: observe.Offload{Forged: true}},
	} {
		k.Contains(t, logged(func(log *eventlog.Log) { log.Batch(&b) }), want)
	}
}
