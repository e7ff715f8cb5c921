package usage_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/usage"
)

const day = 24 * time.Hour

// store stands for a folder, or for a topic if it is shared. A test's clock starts at 2000-01-01 00:00 UTC.
type store struct {
	shared bool

	mu      sync.Mutex // guards the rest
	parts   [][]byte
	times   []time.Time
	readers []*usage.Record
	failure error
}

func (s *store) write(_ context.Context, parts [][]byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure != nil {
		return s.failure
	}
	if !s.shared {
		s.parts, s.times, s.readers = nil, nil, nil
	}
	for _, part := range parts {
		s.parts, s.times = append(s.parts, part), append(s.times, time.Now())
		for _, r := range s.readers {
			if err := r.Load(part, time.Now()); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *store) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failure = err
}

type process struct {
	*usage.Record
	stop func()
}

// start runs a record on the store, if there is one. A shared store has kept only the last day.
func start(t *testing.T, s *store, settings ...func(*config.Config)) process {
	var cfg config.Config
	for _, set := range settings {
		set(&cfg)
	}
	r := usage.New(&cfg, time.Now())
	if s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		r.UseStore(usage.Store{SharedName: map[bool]string{true: "kafka://state"}[s.shared], RewriteEvery: time.Hour, Ready: func() error { return nil }, Write: s.write})
		for i, part := range s.parts {
			if !s.shared || time.Since(s.times[i]) < day {
				k.Must(t, r.Load(part, time.Now()))
			}
		}
		s.readers = append(s.readers, r)
	}
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { r.Run(ctx, zerolog.Nop()) })
	stop := func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return process{r, stop}
}

// kill stops a process without its last write.
func (p process) kill(s *store) {
	s.fail(errors.New("killed"))
	p.stop()
	s.fail(nil)
}

func batch(clientID string, outcome observe.Outcome) observe.Batch {
	return observe.Batch{Time: time.Now(), ClientID: clientID, Host: "10.0.0.7", Topic: "span", Acks: -1, Magic: 2, Records: 10, Outcome: outcome}
}

func (p process) see(clientID string, outcome observe.Outcome) {
	p.Batches([]observe.Batch{batch(clientID, outcome)})
}

func (p process) summary() usage.Summary { return p.Summary(time.Now(), time.Time{}) }

func needs(s usage.Summary) string {
	var list []string
	for _, n := range s.Needs {
		list = append(list, fmt.Sprintf("%s:%s:%d", n.ClientID, n.Reason, n.Batches))
	}
	slices.Sort(list)
	return strings.Join(list, " ")
}

func onBothStores(t *testing.T, test func(*testing.T, *store)) {
	for name, shared := range map[string]bool{"folder": false, "topic": true} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, &store{shared: shared}) }) })
	}
}

func TestOnlyBatchesThatTheProxyGotStoredAreNeeds(t *testing.T) {
	r := usage.New(&config.Config{Bridge: true}, time.Now())
	var batches []observe.Batch
	for _, outcome := range []observe.Outcome{observe.Fit, observe.Split, observe.Compressed, observe.Regrouped, observe.Bridged, observe.Flagged} {
		batches = append(batches, batch("stored", outcome))
	}
	for _, outcome := range observe.Outcomes {
		failed := batch("failed", outcome)
		failed.Error = kerr.MessageTooLarge.Code
		batches = append(batches, failed)
	}
	half, old := batch("half", observe.Unsplittable), batch("old", observe.Split)
	half.Error, half.StoredRecords, old.Magic = kerr.MessageTooLarge.Code, 4, 1
	r.Batches(append(batches, half, old))
	k.Equal(t, "needs", needs(r.Summary(time.Now(), time.Time{})),
		"half:split:1 old:bridged:1 old:split:1 stored:bridged:1 stored:compressed:1 stored:regrouped:1 stored:split:1")
}

func TestYesTakesTrafficAndAnHourWithoutANeed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := start(t, new(store))
		want := func(since time.Time, answer string, text ...string) {
			t.Helper()
			s := p.Summary(time.Now(), since)
			k.Contains(t, s.Text, text...)
			k.Equal(t, "answer", s.Answer, answer)
		}
		time.Sleep(2 * time.Hour)
		want(time.Time{}, usage.Unknown, "no batch was stored through it in the 2 hours watched")
		p.see("checkout", observe.Fit)
		want(time.Time{}, usage.Yes, "nightly", "watching since 2000-01-01 00:00 UTC.")
		p.see("tracer", observe.Split)
		time.Sleep(time.Minute)
		fixedAt := time.Now()
		want(time.Time{}, usage.No, "1 client needed it", "most recently 1 minute ago")
		p.see("tracer", observe.Fit)
		want(fixedAt, usage.Unknown, "at least an hour")
		time.Sleep(3 * time.Hour)
		want(fixedAt, usage.Yes, "Before that, 1 client needed it, most recently 3 hours 1 minute ago")
		want(time.Time{}, usage.No, "--since")
	})
}

func TestSoftLimitIsListedAndDoesNotMakeANo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, b := start(t, nil), batch("tracer", observe.Split)
		b.Bytes, b.TopicLimit, b.LimitSource, b.OverOperatorLimitOnly = 50, 100, limits.SourceOperator, true
		b.Configs = new(limits.Configs)
		p.Batches([]observe.Batch{b})
		time.Sleep(time.Hour)
		s := p.summary()
		k.Equal(t, "answer and needs", s.Answer+" "+needs(s), "yes tracer:split:1")
		k.Contains(t, s.Text, "only --limit or a rule", "in memory only")
	})
}

func TestRecordSurvivesRestartsAndTellsTheirGaps(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *store) {
		p := start(t, s)
		time.Sleep(time.Hour)
		p.see("tracer", observe.Split)
		p.stop()
		time.Sleep(5 * time.Hour)
		p = start(t, s)
		k.Contains(t, p.summary().Text, "in the 1 hour watched", "since 2000-01-01 00:00 UTC, except for 5 hours from 2000-01-01 01:00 UTC.")
		p.see("tracer", observe.Split)
		time.Sleep(time.Hour)
		p.stop()
		time.Sleep(time.Minute)
		summary := start(t, s).summary()
		k.Equal(t, "needs", needs(summary), "tracer:split:2")
		k.Equal(t, "seconds watched", summary.WatchedSeconds, 7200)
		k.Contains(t, summary.Text, "2 gaps of 5 hours 1 minute in all; the longest is 5 hours from 2000-01-01 01:00 UTC")
	})
}

func TestKillLosesAboutAMinuteAndNotARareNeed(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *store) {
		p := start(t, s)
		time.Sleep(time.Hour)
		p.see("nightly", observe.Split)
		time.Sleep(6 * time.Second)
		p.kill(s)
		p = start(t, s)
		k.Equal(t, "needs", needs(p.summary()), "nightly:split:1")
		time.Sleep(time.Hour)
		p.kill(s)
		if watched := start(t, s).summary().WatchedSeconds; watched < 7200-80 || watched > 7206 {
			t.Errorf("%d seconds were watched", watched)
		}
	})
}

func TestSuspendedProcessWasNotWatching(t *testing.T) {
	now := time.Now()
	r := usage.New(new(config.Config), now)
	r.Summary(now.Add(5*time.Second), time.Time{})
	k.Equal(t, "seconds watched", r.Summary(now.Add(day), time.Time{}).WatchedSeconds, 5)
}

func TestNeedIsKeptFor30DaysThoughATopicKeepsOne(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *store) {
		p := start(t, s)
		p.see("monthly", observe.Split)
		for days := 1; days <= 61; days++ { // it runs twice a day
			time.Sleep(2 * time.Minute)
			p.stop()
			time.Sleep(day/2 - 2*time.Minute)
			p = start(t, s)
			k.Equal(t, fmt.Sprint("needs after ", days, " half days"), needs(p.summary()), map[bool]string{true: "monthly:split:1"}[days <= 60])
		}
		k.Equal(t, "seconds watched", p.summary().WatchedSeconds, 60*120)
	})
}

func TestTopicGetsAboutOneWriteAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &store{shared: true}
		p := start(t, s)
		for range 3600 {
			p.see("tracer", observe.Split)
			time.Sleep(time.Second)
		}
		if p.stop(); len(s.parts) < 45 || len(s.parts) > 75 {
			t.Errorf("%d writes in an hour", len(s.parts))
		}
	})
}

func TestFailedWriteIsSaidAndMadeUp(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *store) {
		p := start(t, s)
		time.Sleep(5 * time.Minute)
		s.fail(errors.New("no space left"))
		p.see("tracer", observe.Split)
		time.Sleep(5 * time.Minute)
		k.Contains(t, p.summary().Text, "cannot be written")
		s.fail(nil)
		time.Sleep(2 * time.Minute)
		k.Equal(t, "caveats", len(p.summary().Caveats), 0)
		p.kill(s)
		summary := start(t, s).summary()
		k.Equal(t, "needs", needs(summary), "tracer:split:1")
		k.Equal(t, "the failure's time counts as watched", summary.WatchedSeconds >= 600, true)
	})
}

func TestRecordIsBoundedAndKeepsItsAnswer(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *store) {
		p, long := start(t, s), strings.Repeat("\x01", 300) // JSON takes six bytes for each
		for i := range 5000 {
			b := batch(fmt.Sprint(i, long), observe.Split)
			b.User, b.Topic, b.Host = long, long, long
			p.Batches([]observe.Batch{b})
			time.Sleep(time.Millisecond)
		}
		p.stop()
		for _, part := range s.parts {
			k.Equal(t, "the part is within its bound", len(part) <= map[bool]int{true: usage.MaxPartBytes, false: usage.MaxBytes}[s.shared], true)
		}
		summary := start(t, s).summary()
		k.Equal(t, "the needs are bounded", len(summary.Needs) <= 201, true)
		k.Equal(t, "the latest is named", strings.HasPrefix(summary.Needs[0].ClientID, "4999"), true)
		k.Contains(t, needs(summary), "(other):split:")
		k.Contains(t, summary.Text, "No: at least")
	})
}

func viaJSON(t *testing.T, s usage.Summary) (back usage.Summary) {
	data, err := json.Marshal(s)
	k.Must(t, err)
	k.Equal(t, "a list is null", strings.Contains(string(data), "null"), false)
	k.Must(t, json.Unmarshal(data, &back))
	return back
}

func TestMergeAddsSeparateRecordsAndCountsASharedOneOnce(t *testing.T) {
	onBothStores(t, func(t *testing.T, s *store) {
		first, second := start(t, s), start(t, map[bool]*store{true: s, false: {}}[s.shared])
		first.see("tracer", observe.Split)
		time.Sleep(time.Hour)
		second.see("tracer", observe.Split)
		second.see("old", observe.Bridged)
		time.Sleep(time.Hour)
		merged := viaJSON(t, usage.Merge(viaJSON(t, first.summary()), viaJSON(t, second.summary())))
		k.Equal(t, "needs", needs(merged), "old:bridged:1 tracer:split:2")
		k.Equal(t, "seconds watched", merged.WatchedSeconds, 7200)
		k.Contains(t, merged.Text, "No: 2 clients", "most recently 1 hour ago")
	})
}

func TestReplicaWithAShortRecordKeepsTheMergedAnswerOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := start(t, nil)
		old.see("checkout", observe.Fit)
		time.Sleep(2 * time.Hour)
		young := start(t, nil)
		time.Sleep(time.Minute)
		merged := usage.Merge(old.summary(), young.summary())
		k.Equal(t, "answer", merged.Answer, usage.Unknown)
		k.Contains(t, merged.Text, "covers only 1 minute")

		alone := old.summary()
		k.Equal(t, "answer", alone.Answer, usage.Yes)
		k.Contains(t, usage.Merge(alone, alone.Missing("b:19090")).Text, "It cannot tell", "b:19090 is of a release that keeps no record")
	})
}

// The sample is never made again: it is what the first release with a usage record wrote.
func TestRecordOfFormat1IsRead(t *testing.T) {
	sample, err := os.ReadFile("testdata/usage-v1.json")
	k.Must(t, err)
	now := time.Date(2000, 1, 1, 1, 30, 0, 0, time.UTC)
	r := usage.New(new(config.Config), now)
	r.UseStore(usage.Store{Ready: func() error { return nil }})
	k.Must(t, errors.Join(r.Load(sample, now), r.Load(sample, now)))
	var text strings.Builder
	s := r.Summary(now, now.Add(-80*time.Minute))
	k.Must(t, s.WriteText(&text))
	k.Contains(t, strings.Join(strings.Fields(text.String()), " "), "Can I remove the proxy? No: 1 client needed it in the 50 minutes watched since 2000-01-01 00:10 UTC",
		"except for 30 minutes from 2000-01-01 00:30 UTC", "tracer (user alice) 10.0.0.7 span 14 2000-01-01 00:01 UTC 2000-01-01 01:10 UTC split",
		"compressed; the broker would take it whole; before the window")
}

func TestUnreadableRecordIsRejectedAndSaid(t *testing.T) {
	for data, want := range map[string]string{
		"":                                 "damaged",
		"{}":                               "no format version",
		`{"batchfit_usage":2,"needs":"?"}`: "format version 2",
		`{"batchfit_usage":1,"needs":[{"reason":"?"}]}`: "unknown reason",
	} {
		r := usage.New(new(config.Config), time.Now())
		r.UseStore(usage.Store{Ready: func() error { return nil }})
		k.Contains(t, fmt.Sprint(r.Load([]byte(data), time.Now())), want)
		k.Contains(t, r.Summary(time.Now(), time.Time{}).Text, "unreadable")
	}
}

func TestClientIDCannotSteerATerminal(t *testing.T) {
	p := process{Record: usage.New(new(config.Config), time.Now())}
	p.see("\x1b[2J\t\n\xff", observe.Split)
	var text strings.Builder
	s := p.summary()
	k.Must(t, s.WriteText(&text))
	k.Contains(t, text.String(), `"\x1b[2J\t\n�"`)
}

func TestProxyThatAuthenticatesForItsClientsSaysSo(t *testing.T) {
	var cfg config.Config
	cfg.SASLMechanism = "PLAIN"
	k.Contains(t, usage.New(&cfg, time.Now()).Summary(time.Now(), time.Time{}).Text, "--sasl-mechanism")
}

func TestBatchesCauseNoAllocation(t *testing.T) {
	r, batches := usage.New(new(config.Config), time.Now()), []observe.Batch{batch("checkout", observe.Fit), batch("tracer", observe.Split)}
	k.Equal(t, "allocations", testing.AllocsPerRun(100, func() { r.Batches(batches) }), 0)
}

func FuzzLoad(f *testing.F) {
	sample, err := os.ReadFile("testdata/usage-v1.json")
	k.Must(f, err)
	f.Add(sample)
	f.Fuzz(func(t *testing.T, data []byte) {
		now := time.Date(2000, 1, 1, 1, 30, 0, 0, time.UTC)
		r := usage.New(new(config.Config), now)
		_ = r.Load(data, now)
		s := r.Summary(now, time.Time{})
		_, err := json.Marshal(s)
		k.Must(t, errors.Join(err, s.WriteText(new(strings.Builder))))
	})
}
