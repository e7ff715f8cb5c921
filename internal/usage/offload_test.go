package usage_test

import (
	"context"
	"encoding/json"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/usage"
)

func withOffload(c *config.Config) { c.Offload = "kafka://large" }

func (p process) seeOffload() {
	stored, failed := batch("uploader", observe.Offloaded), batch("failed", observe.Offloaded)
	stored.Offload.Records, failed.Error = 1, kerr.RequestTimedOut.Code
	p.Batches([]observe.Batch{stored, failed})
	for _, result := range observe.StubResults {
		p.Stub(&observe.Stub{Time: time.Now(), Client: observe.Client{ID: "got-" + string(result)}, Topic: "span", Result: result})
	}
}

func TestProducersAndConsumersOfOffloadedRecordsNeedTheProxy(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *store) {
		p := start(t, s, withOffload)
		p.seeOffload()
		p.stop()
		summary := start(t, s).summary()
		k.Equal(t, "needs after a restart", summary.Answer+" "+needs(summary), "no got-resolved:resolved:1 uploader:offloaded:1")
	})
}

func TestThereIsNoYesOnceOffloadWasSet(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *store) {
		p := start(t, s, withOffload)
		time.Sleep(6 * time.Second)
		p.kill(s)

		p = start(t, s)
		time.Sleep(2 * day) // the shared store has then deleted all that the first process wrote
		p.stop()
		p = start(t, s)
		p.see("app", observe.Fit)
		time.Sleep(2 * time.Hour)
		summary := p.Summary(time.Now(), time.Now().Add(-3*time.Hour))
		k.Equal(t, "answer", summary.Answer, usage.Unknown)
		k.Contains(t, summary.Text, "may retain stubs from up to 2000-01-01 00:00 UTC", "batchfit offload list")
	})
}

func TestReplicaWithOffloadKeepsTheMergedAnswerFromYes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		without, with := start(t, nil), start(t, nil, withOffload)
		without.see("app", observe.Fit)
		time.Sleep(2 * time.Hour)
		k.Equal(t, "alone", without.summary().Answer, usage.Yes)
		k.Equal(t, "merged", usage.Merge(without.summary(), with.summary()).Answer, usage.Unknown)
	})
}

func TestReleaseWithoutOffloadReadsItsNeedsAsSplits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(store)
		p := start(t, s, withOffload)
		p.seeOffload()
		p.stop()
		var known struct { // all that decides whether such a release takes a part, and says no
			Version int `json:"batchfit_usage"`
			Needs   []struct {
				Reason    string `json:"reason"`
				SoftLimit bool   `json:"soft_limit"`
			} `json:"needs"`
		}
		k.Must(t, json.Unmarshal(s.parts[0], &known))
		k.Equal(t, "version", known.Version, 1)
		k.Equal(t, "needs", len(known.Needs), 2)
		for _, need := range known.Needs {
			k.Equal(t, "it is a split that the broker needs", need.Reason == "split" && !need.SoftLimit, true)
		}
	})
}

// The sample is never made again: it is what the first release with offload wrote.
func TestRecordOfFormat1WithOffloadIsRead(t *testing.T) {
	sample, err := os.ReadFile("testdata/usage-v1-offload.json")
	k.Must(t, err)
	now := time.Date(2000, 1, 1, 1, 0, 0, 0, time.UTC)
	r := usage.New(new(config.Config), now)
	k.Must(t, r.Load(sample, now))
	s := r.Summary(now, time.Time{})
	k.Equal(t, "needs", needs(s), "got-resolved:resolved:1 uploader:offloaded:1")
	k.Equal(t, "offload", s.OffloadAt, now.Add(-59*time.Minute))
	k.Equal(t, "offload, once the needs have expired", r.Summary(now.Add(100*day), time.Time{}).OffloadAt, s.OffloadAt)
}

func TestProxyThatHasLostItsOffloadWarnsOnce(t *testing.T) {
	stored, err := os.ReadFile("testdata/usage-v1-offload.json")
	k.Must(t, err)
	for offload, want := range map[string]int{"": 1, "kafka://large": 0} {
		synctest.Test(t, func(t *testing.T) {
			var cfg config.Config
			cfg.Offload = offload
			r := usage.New(&cfg, time.Now())
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			time.AfterFunc(time.Second, func() { k.Must(t, r.Load(stored, time.Now())) })
			var log strings.Builder
			r.Run(ctx, zerolog.New(&log))
			k.Equal(t, "warnings", strings.Count(log.String(), "--offload is not set"), want)
		})
	}
}
