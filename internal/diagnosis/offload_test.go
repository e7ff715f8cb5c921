package diagnosis_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func offloadSettings(mode config.Mode, rules ...config.Rule) *config.Config {
	settings := &config.Config{Mode: mode, Rules: rules}
	settings.Offload = "kafka://large"
	return settings
}

func withSettings(settings *config.Config) *diagnosis.Engine {
	e := diagnosis.New()
	e.Settings(settings, now)
	return e
}

func offloaded(b *observe.Batch) {
	b.Outcome, b.Error, b.SplitMode, b.LargestRecord, b.Offload = observe.Offloaded, 0, true, 4_500_010, observe.Offload{Records: 1, Bytes: 4_500_000}
}

func storeFails(b *observe.Batch) {
	offloaded(b)
	b.Error, b.Offload = kerr.RequestTimedOut.Code, observe.Offload{StoreError: "the bucket denies it"}
}

func withUnfitValue(bytes int) func(*observe.Batch) {
	return func(b *observe.Batch) {
		b.Outcome, b.SplitMode, b.Bytes, b.SentBytes = observe.Unsplittable, true, bytes+1000, bytes+1000
		b.UnfitRecord, b.LargestRecord, b.Unfit = bytes+70, bytes+10, protocol.Outline{NullKey: true, ValueBytes: bytes}
	}
}

func TestOffloadedRecordsAreContainedAndCountedInTheWindow(t *testing.T) {
	e := withSettings(offloadSettings(config.Split))
	for n := range 3 {
		e.Batch(at(2*n, oversized("app", offloaded)))
	}
	r := e.Report(minute(5))
	k.Equal(t, "findings", states(r), "records_offloaded contained warning 0")
	k.Contains(t, r.Findings[0].Evidence, "stored 3 stubs, for 14 MB", "Consumers must read the topic through batchfit")
	k.Contains(t, e.ReportSince(minute(3), minute(5)).Findings[0].Evidence, "stored 1 stub, for 4.5 MB")

	e.Settings(offloadSettings(config.Split, config.Rule{Offload: new(false)}), minute(6))
	r = e.Report(minute(6))
	k.Equal(t, "once a rule stops it", states(r), "records_offloaded active warning 0")
	k.Contains(t, r.Findings[0].Evidence+r.Findings[0].Remedy, "rule 1 has offload: false", "Set offload to true in rule 1")
}

func TestBatchesThatTheStoreFailsAreNotStoredUntilTheirRetryIs(t *testing.T) {
	e := withSettings(offloadSettings(config.Split))
	for range 6 {
		e.Batch(oversized("app", storeFails))
	}
	r := e.Report(now)
	k.Equal(t, "findings", states(r), "records_offloaded active error 1852")
	for _, f := range r.Findings {
		k.Contains(t, f.Evidence, "The offload store failed: the bucket denies it. The client has sent each record 6 times.")
		k.Contains(t, f.Options[0].String(), "Restore the offload store")
	}
	e.Batch(oversized("app", offloaded))
	k.Equal(t, "after the retry", states(e.Report(now)), "records_offloaded contained warning 0")
}

func TestBatchesHeldBehindAFailureOfTheStoreCountInItsFinding(t *testing.T) {
	e := withSettings(offloadSettings(config.Split))
	for range 6 {
		e.Batch(oversized("app", storeFails))
		for i, outcome := range []observe.Outcome{observe.Fit, observe.Split, observe.Offloaded} {
			b := fitting("app", 500+i)
			b.Outcome, b.Error, b.Offload.BehindStoreFailure = outcome, kerr.RequestTimedOut.Code, true
			e.Batch(b)
		}
	}
	r := e.Report(now)
	k.Equal(t, "findings", states(r), "records_offloaded active error 1855")
	k.Contains(t, r.Findings[0].Evidence, "6 batches had one", "batches in flight behind", "store failed: the bucket denies it.")
	k.Contains(t, r.Findings[0].Options[0].String(), "Restore the offload store")
}

func TestRecordsThatNeverLeftForTheBrokerAreNotInDoubt(t *testing.T) {
	left := func(interrupted bool) *observe.Batch {
		b := oversized("app", offloaded)
		b.NoResponse, b.Offload = true, observe.Offload{Interrupted: interrupted}
		return b
	}
	for name, c := range map[string]struct {
		batches []*observe.Batch
		inDoubt int
	}{
		"a small batch is stored later":       {[]*observe.Batch{oversized("app", storeFails), at(1, fitting("app", 500))}, 0},
		"a later stub may be the retry":       {[]*observe.Batch{oversized("app", storeFails), at(1, oversized("app", offloaded))}, 1852},
		"the client left during the upload":   {[]*observe.Batch{left(true), oversized("app", storeFails)}, 0},
		"the client left with the stubs sent": {[]*observe.Batch{left(false), oversized("app", storeFails)}, 1852},
	} {
		e := withSettings(offloadSettings(config.Split))
		for _, b := range c.batches {
			e.Batch(b)
		}
		f := e.Report(minute(1)).Findings[0]
		k.Equal(t, name, fmt.Sprint(f.RecordsNotStored, f.RecordsInDoubt), fmt.Sprint(1852-c.inDoubt, c.inDoubt))
	}
}

func TestBatchWithAcks0ThatTheStoreFailsIsASilentLoss(t *testing.T) {
	e := withSettings(offloadSettings(config.Split))
	for n, change := range []func(*observe.Batch){storeFails, offloaded} {
		b := at(n, oversized("app", change))
		b.Acks = 0
		e.Batch(b)
	}
	r := e.Report(minute(1))
	k.Equal(t, "findings", states(r), "records_offloaded contained error 1852, unseen_loss contained error 1852")
	k.Contains(t, r.Findings[1].Evidence, "The offload store failed. 1852 records were not stored")
}

func TestStoreIsDownForAnOperationUntilOneSucceeds(t *testing.T) {
	e, denied := diagnosis.New(), errors.New("denied")
	e.StoreRequest(&observe.StoreRequest{Time: now, Operation: observe.StorePut, Err: denied})
	e.StoreRequest(&observe.StoreRequest{Time: now, Operation: observe.StoreGet, Err: denied, Missing: true})
	r := e.ReportSince(minute(30), minute(60))
	k.Equal(t, "findings", states(r), "offload_store_down active error 0")
	k.Contains(t, r.Findings[0].Title+r.Findings[0].Evidence, "cannot be written", "cause: denied")
	e.StoreRequest(&observe.StoreRequest{Time: minute(61), Operation: observe.StoreGet, Err: denied})
	e.StoreRequest(&observe.StoreRequest{Time: minute(61), Operation: observe.StorePut})
	r = e.Report(minute(61))
	k.Equal(t, "findings", states(r)+" "+r.Findings[0].Title, "offload_store_down active error 0, offload_store_down ended error 0 The offload store cannot be read")
}

func TestOffloadIsARemedyOnlyWhereItWorks(t *testing.T) {
	const usual = 3_000_000
	for name, c := range map[string]struct {
		settings *config.Config
		value    int
		change   func(*observe.Batch)
		// want is the settings of the option, and why a part of the evidence.
		want, why string
	}{
		"no store":     {settings: &config.Config{Mode: config.Split}, value: usual, want: "--offload=kafka://batchfit-offload"},
		"a capture":    {value: usual, want: "--mode=split --offload=kafka://batchfit-offload"},
		"flag mode":    {settings: offloadSettings(config.Flag), value: usual, want: "--mode=split", why: "only in split mode, and the mode is flag"},
		"a rule":       {settings: offloadSettings(config.Split, config.Rule{Offload: new(false)}), value: usual, want: "rule 1: offload=true", why: "rule 1 has offload: false"},
		"a huge value": {settings: &config.Config{Mode: config.Split}, value: 96_000_000, want: "--offload=kafka://batchfit-offload --offload-max=115MiB"},
		"over --offload-max": {
			settings: offloadSettings(config.Split), value: 96_000_000, change: func(b *observe.Batch) { b.Offload.Obstacle = observe.OverOffloadMax },
			want: "--offload-max=115MiB", why: "not offloaded, as its value is over --offload-max",
		},
		"over any --offload-max": {value: 1<<30 + 1},
		"large headers":          {value: usual, change: func(b *observe.Batch) { b.Unfit.HeaderBytes = 999_900 }},
		"an old topic":           {value: usual, change: func(b *observe.Batch) { b.Configs = &limits.Configs{OldFormat: true} }},
		"an old cluster":         {value: usual, change: func(b *observe.Batch) { b.Magic = 1 }},
		"an unopened batch":      {value: usual, change: func(b *observe.Batch) { b.Unfit = protocol.Outline{} }},
	} {
		b := oversized("app", withUnfitValue(c.value))
		if c.change != nil {
			c.change(b)
		}
		e := withSettings(c.settings)
		e.Batch(b)
		f := e.Report(now).Findings[0]
		var settings []string
		for _, o := range f.Options {
			for i := 0; strings.Contains(o.Note, "Consumers must read the topic through batchfit") && i < len(o.Changes); i++ {
				settings = append(settings, o.Changes[i].Setting+"="+o.Changes[i].Value)
			}
		}
		k.Equal(t, name, f.Kind+" "+f.State+" "+strings.Join(settings, " "), "record_too_large active "+c.want)
		k.Contains(t, f.Evidence, c.why)
	}
}

func TestRecordThatFailedIsContainedOnceAReloadOffloadsIt(t *testing.T) {
	for value, want := range map[int]string{3_000_000: diagnosis.Contained, 96_000_000: diagnosis.Active} {
		e := withSettings(offloadSettings(config.Split, config.Rule{Offload: new(false)}))
		b := oversized("app", withUnfitValue(value))
		b.Bytes += 2_000_000
		e.Batch(b)
		e.Settings(offloadSettings(config.Split), minute(1))
		k.Equal(t, "findings", states(e.Report(minute(1))), fmt.Sprintf("oversized_batches %s error 1852, record_too_large %[1]s error 1852", want))
	}
}

func TestForgedStubIsNotTakenForAnOversizedBatch(t *testing.T) {
	e, b := withSettings(offloadSettings(config.Split)), fitting("mirror", 500)
	b.Acks, b.Outcome, b.Error, b.Offload.Forged = 0, observe.Rejected, kerr.InvalidRecord.Code, true
	e.Batch(b)
	r := e.Report(now)
	k.Equal(t, "findings", states(r), "forged_stub active error 1")
	k.Contains(t, r.Findings[0].Evidence+r.Findings[0].Remedy, "INVALID_RECORD", "never told", "Remove the header batchfit.offload")
	k.Equal(t, "oversized batches", r.Rates[len(r.Rates)-1].Oversized+r.Topics[0].Sizes[0].Oversized, 0)
}

var reader = observe.Client{ID: "reader", Host: "10.0.0.7"}

func stubAt(offset int64, result observe.StubResult) *observe.Stub {
	return &observe.Stub{Time: now, Client: reader, Topic: "span", Partition: 3, Offset: offset, Bytes: 96_000_000, Object: "c/t/o", Result: result, Cause: "the cause"}
}

func TestConsumerThatDoesNotGetARecordHasAFindingWithItsPlace(t *testing.T) {
	for result, want := range map[observe.StubResult][]string{
		observe.StubMissing:     {"offloaded_record_missing", "INVALID_RECORD", "1. Restore the object", "2. Set batchfit's --offload-missing to pass", "3. Move the consumer to offset 42"},
		observe.StubUnreachable: {"offloaded_record_unreachable", "no error", "The cause: the cause", "Remedy: Remove that cause"},
		observe.StubTooLarge:    {"offloaded_record_too_large", "1. Set batchfit's --offload-max to 115MiB", "2. Move the consumer to offset 42"},
		observe.StubPassed:      {"stubs_passed", "got 1 stub in place", "back to offset 41"},
	} {
		settings := offloadSettings(config.Split)
		settings.Offload = "s3://bucket"
		e := withSettings(settings)
		e.Stub(stubAt(40, observe.StubResolved))
		e.Stub(stubAt(41, result))
		kinds, text := diagnose(t, e)
		k.Equal(t, "kinds", kinds, want[0])
		k.Contains(t, text, append(want[1:], "offset 41 in partition 3 of span", "c/t/o")...)
		k.Equal(t, "stub", *e.Report(now).Findings[0].Stub, diagnosis.Stub{Partition: 3, Offset: 41, Object: "c/t/o", ValueBytes: 96_000_000})
	}
}

func TestAStubThatCannotBeResolvedGetsOnlyRemediesThatWork(t *testing.T) {
	for flaw, first := range map[observe.StubFlaw]string{
		0: "Set batchfit's --offload-missing", observe.OtherTopic: "Set batchfit's --offload-missing",
		observe.OtherStore: "Give this batchfit the --offload", observe.LaterFormat: "Upgrade batchfit",
	} {
		e, s := withSettings(offloadSettings(config.Split)), stubAt(41, observe.StubMissing)
		s.Flaw = flaw
		e.Stub(s)
		_, text := diagnose(t, e)
		k.Contains(t, text, "1. "+first)
		k.Equal(t, "the object is said to be missing", strings.Contains(text, "is missing"), flaw == 0)
	}
}

func TestFindingAtAStubEndsWhenItIsReadOrPassed(t *testing.T) {
	const missing = "offloaded_record_missing %s error 0"
	byAnother := stubAt(41, observe.StubResolved)
	byAnother.Client.ID = "another"
	for name, c := range map[string]struct {
		then func(*diagnosis.Engine)
		want string
	}{
		"it asks again":         {func(e *diagnosis.Engine) { e.Consumers.FetchesAt(reader, "span", 3, 41, 1, now) }, diagnosis.Active},
		"it asks from a gap":    {func(e *diagnosis.Engine) { e.Consumers.FetchesAt(reader, "span", 3, 39, 1, now) }, diagnosis.Active},
		"another stub resolves": {func(e *diagnosis.Engine) { e.Stub(stubAt(7, observe.StubResolved)) }, diagnosis.Active},
		"it seeks past":         {func(e *diagnosis.Engine) { e.Consumers.FetchesAt(reader, "span", 3, 42, 1, now) }, diagnosis.Ended},
		"another reads it":      {func(e *diagnosis.Engine) { e.Stub(byAnother) }, diagnosis.Ended},
	} {
		e := diagnosis.New()
		e.Stub(stubAt(41, observe.StubMissing))
		c.then(e)
		k.Equal(t, name, states(e.Report(now)), fmt.Sprintf(missing, c.want))
	}
	e := diagnosis.New()
	e.Stub(stubAt(41, observe.StubUnreachable))
	e.Stub(stubAt(41, observe.StubMissing))
	k.Equal(t, "once the store responds", states(e.Report(now)), "offloaded_record_missing active error 0, offloaded_record_unreachable ended error 0")
}

func TestShareGroupIsWarnedOfItsDeliveryLimit(t *testing.T) {
	e := diagnosis.New()
	deliver := func(group string, deliveries int, result observe.StubResult) diagnosis.Finding {
		s := stubAt(41, result)
		s.Client.ID, s.ShareGroup, s.Deliveries = fmt.Sprint("member-", deliveries), group, deliveries
		s.GroupWaits = result == observe.StubUnreachable && deliveries == 1
		e.Stub(s)
		findings := e.Report(now).Findings
		k.Equal(t, "findings", len(findings), 1)
		return findings[0]
	}
	f := deliver("jobs", 1, observe.StubUnreachable)
	k.Contains(t, f.Title, "waits")
	k.Equal(t, "the record is to be sent again", strings.Contains(f.Remedy, "again"), false)
	k.Contains(t, deliver("jobs", 2, observe.StubUnreachable).Title, "will drop")
	f = deliver("jobs", 1, observe.StubMissing)
	k.Contains(t, f.Kind+f.Title+f.Evidence, "share_group_drops_record", "will drop", "group.share.delivery.count.limit", "delivery count is 1")
	k.Equal(t, "it is told to seek", strings.Contains(f.Remedy, "Move the consumer"), false)
	k.Contains(t, deliver("jobs", 5, observe.StubMissing).Title, "may have dropped")
	k.Equal(t, "after another group got it", deliver("others", 1, observe.StubResolved).State, diagnosis.Active)
	k.Equal(t, "after it got it", deliver("jobs", 6, observe.StubResolved).State, diagnosis.Ended)
}

func TestFindingsOfOffloadAreMergedAcrossReplicas(t *testing.T) {
	var replicas []diagnosis.Replica
	for _, admin := range []string{"a", "b"} {
		e := withSettings(offloadSettings(config.Split))
		e.Batch(oversized("app", storeFails))
		e.StoreRequest(&observe.StoreRequest{Time: now, Operation: observe.StorePut, Err: errors.New("denied")})
		e.Stub(stubAt(41, observe.StubMissing))
		replicas = append(replicas, diagnosis.Replica{Admin: admin, Report: e.Report(now)})
	}
	k.Equal(t, "findings", states(diagnosis.Merge(replicas)), "offload_store_down active error 0, records_offloaded active error 3704, offloaded_record_missing active error 0")
}

func TestStubOfAnotherStoreNamesItInTheFirstRemedy(t *testing.T) {
	for _, result := range []observe.StubResult{observe.StubMissing, observe.StubPassed} {
		for store, want := range map[string]string{"s3://bkt/large/": "s3://bkt/large", "kafka://big/": "kafka://big", "file:///var/store/": "/var/store", "file:///a;b/": ""} {
			e, s := withSettings(offloadSettings(config.Split)), stubAt(41, result)
			s.Flaw, s.Store = observe.OtherStore, store
			e.Stub(s)
			f := e.Report(now).Findings[0]
			k.Contains(t, f.Evidence, "names the store "+store)
			k.Contains(t, f.Options[0].String(), "--offload")
			k.Equal(t, "store and setting", f.Stub.Store+" "+f.Options[0].Changes[0].Value, store+" "+want)
		}
	}
}

func TestReplicasThatDifferInOffloadAreNoted(t *testing.T) {
	for other, want := range map[string]string{"s3://bkt/large/": "", "s3://bkt/larg/": "b has s3://bkt/larg/.", "": "b has none."} {
		r := diagnosis.Merge([]diagnosis.Replica{
			{Admin: "a", Report: diagnosis.Report{Proxies: []diagnosis.Proxy{{Admin: "a", Mode: "split", Offload: "s3://bkt/large/"}}}},
			{Admin: "b", Report: diagnosis.Report{Proxies: []diagnosis.Proxy{{Admin: "b", Mode: "split", Offload: other}}}},
		})
		var text strings.Builder
		k.Must(t, r.WriteText(&text))
		k.Contains(t, text.String(), "The proxy at a, in split mode, with the offload store s3://bkt/large/, has been")
		k.Equal(t, "there is a note", len(r.Notes) == 1, want != "")
		k.Contains(t, strings.Join(r.Notes, ""), want)
	}
}

func TestResponseThatIsTooLargeIsBoundedByOffloadMax(t *testing.T) {
	settings := offloadSettings(config.Split)
	settings.OffloadMax = 200_000_000
	e := withSettings(settings)
	for range 5 {
		e.Consumers.Stalled(&diagnosis.Stall{Kind: diagnosis.ResponseTooLarge, Client: reader, Topic: "span", Bytes: 110_000_000, Allowed: 50_000_000}, now)
	}
	k.Contains(t, e.Report(now).Findings[0].Remedy, "as large as --offload-max, which is 200000000 bytes")
}

func TestCauseIsSaidOnceAndEndsWithOneMark(t *testing.T) {
	for cause, want := range map[string]string{
		"the object is missing or damaged: there is no such file": "is missing or damaged. The cause: there is no such file. It",
		"is the endpoint right?":                                  "right? It",
		"no such topic ID.":                                       "topic ID. It",
	} {
		e, s := diagnosis.New(), stubAt(41, observe.StubMissing)
		s.Cause = cause
		e.Stub(s)
		k.Contains(t, e.Report(now).Findings[0].Evidence, want)
	}
	e := diagnosis.New()
	e.StoreRequest(&observe.StoreRequest{Time: now, Operation: observe.StorePut, Err: errors.New("is it mounted?")})
	_, cause, _ := strings.Cut(e.Report(now).Findings[0].Evidence, "cause: ")
	k.Equal(t, "the store's cause", cause, "is it mounted?")
}
