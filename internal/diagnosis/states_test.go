package diagnosis_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func minute(n int) time.Time { return now.Add(time.Duration(n) * time.Minute) }

// at gives a batch a time, and records of its own.
func at(n int, b *observe.Batch) *observe.Batch {
	b.Time, b.Checksum, b.Origin.MaxTimestamp = minute(n), uint32(n), minute(n).UnixMilli()
	return b
}

func inMode(mode config.Mode) *diagnosis.Engine {
	e := diagnosis.New()
	e.Settings(&config.Config{Mode: mode}, now)
	return e
}

// reconnect sends a batch on a new connection.
func reconnect(e *diagnosis.Engine, b *observe.Batch) {
	recorder := e.Recorder()
	recorder.Batches([]observe.Batch{*b})
}

func saved(b *observe.Batch) { b.Outcome, b.Error, b.SplitMode = observe.Split, 0, true }

func states(r diagnosis.Report) string {
	var all []string
	for _, f := range r.Findings {
		all = append(all, fmt.Sprintf("%s %s %s %d", f.Kind, f.State, f.Severity, f.RecordsNotStored))
	}
	return strings.Join(all, ", ")
}

func TestFindingEndsAfterFiveMinutesOfHealthyBatchesAndNotOfSilence(t *testing.T) {
	e := inMode(config.Flag)
	e.Batch(at(1, oversized("app", nil)))
	e.Batch(at(2, oversized("app", nil)))
	k.Equal(t, "after silence", states(e.Report(minute(9))), "oversized_batches active error 3704")
	reconnect(e, at(10, fitting("app", 100)))
	k.Equal(t, "after four minutes", states(e.Report(minute(14))), "oversized_batches active error 3704")
	f := e.Report(minute(15)).Findings[0]
	k.Equal(t, "state and times", fmt.Sprint(f.State, f.FirstSeen, f.LastSeen, f.EndedAt, f.Options), fmt.Sprint(diagnosis.Ended, minute(1), minute(2), minute(15), []int{}))
	k.Equal(t, "it fails the check", f.FailsCheck(), true)

	e.Batch(at(20, oversized("app", nil)))
	again := e.Report(minute(20)).Findings[0]
	k.Equal(t, "when it recurs", again.ID+again.State, f.ID+diagnosis.Active)
}

func TestSmallLastBatchOfAFailingJobDoesNotEndItsFinding(t *testing.T) {
	e := inMode(config.Flag)
	connection := e.Recorder()
	connection.Batches([]observe.Batch{*at(1, oversized("job", nil)), *at(2, fitting("job", 100))})
	k.Equal(t, "between two runs", states(e.Report(minute(50))), "oversized_batches active error 1852")
	connection.Batches([]observe.Batch{*at(51, fitting("job", 100))})
	k.Equal(t, "with healthy batches over five minutes", states(e.Report(minute(51))), "oversized_batches ended error 1852")
}

func TestFindingsEndWhenAHealthyClientTakesThePlaceOfTheirs(t *testing.T) {
	for _, c := range []struct {
		id    string
		error int16
		want  string
	}{
		{"app", 0, "oversized_batches ended error 1852, refused_by_kafka_4 ended warning 0"},
		{"sarama", 0, "refused_by_kafka_4 active warning 0, oversized_batches ended error 1852"},
		{"app", kerr.TopicAuthorizationFailed.Code, "oversized_batches active error 1852, records_not_stored active error 8, refused_by_kafka_4 ended warning 0"},
	} {
		e := inMode(config.Flag)
		e.Request(observe.Client{ID: c.id}, kmsg.Produce, 2, minute(1))
		e.Batch(at(1, oversized(c.id, nil)))
		for n := 2; n < 10; n++ {
			b := at(n, fitting(c.id, 100))
			b.Host, b.Error = "new-pod", c.error
			e.Request(observe.Client{ID: c.id, Host: b.Host}, kmsg.Produce, 9, b.Time)
			e.Batch(b)
		}
		k.Equal(t, "findings", states(e.Report(minute(10))), c.want)
		k.Equal(t, "the metric has it", len(e.RejectedByKafka4(minute(10))) > 0, c.id == "sarama")
	}
}

func TestRecordsStayInDoubtWhenTheirRetryIsRejected(t *testing.T) {
	e := inMode(config.Flag)
	for _, err := range []*kerr.Error{kerr.NotEnoughReplicasAfterAppend, kerr.NotEnoughReplicas} {
		b := fitting("app", 27_000)
		b.Error, b.BrokerErrors = err.Code, []int16{err.Code}
		e.Batch(b)
	}
	r := e.Report(now)
	k.Equal(t, "not stored and in doubt", fmt.Sprint(r.RecordsNotStored, r.RecordsInDoubt), "0 11")
}

func TestRecordsThatAClientGaveUpOnStayNotStored(t *testing.T) {
	for pause, want := range map[time.Duration]string{time.Second: "0 11", time.Minute: "11 0"} {
		e, failed, next := inMode(config.Flag), at(1, fitting("app", 27_000)), at(2, fitting("app", 100))
		failed.Error, next.Time = kerr.NotEnoughReplicas.Code, minute(1).Add(pause)
		e.Batch(failed)
		e.Batch(next)
		r := e.Report(minute(3))
		k.Equal(t, "not stored and in doubt", fmt.Sprint(r.RecordsNotStored, r.RecordsInDoubt), want)
	}
}

func TestPartsThatJavaSendsUnderANewEpochAreTakenOffTheCount(t *testing.T) {
	e := inMode(config.Split)
	for i, part := range []struct {
		records, sequence, epoch int
		fails                    bool
	}{{21, 0, 0, true}, {10, 0, 0, false}, {1, 10, 0, true}, {10, 0, 1, false}} {
		b := fitting("producer-1", 27_000)
		if part.fails {
			b = oversized("producer-1", nil)
		}
		b.Records, b.Checksum, b.Idempotent, b.Origin = part.records, uint32(i), true, observe.Origin{Sequence: int32(part.sequence), Epoch: int16(part.epoch)}
		e.Batch(b)
	}
	k.Equal(t, "records not stored", e.Report(now).RecordsNotStored, 1)
}

func TestFailuresAreFoundThoughThereAreTooManyClients(t *testing.T) {
	e := diagnosis.NewWithin(diagnosis.FullBytes / 100) // 20 clients
	for i := range 30 {
		e.Request(observe.Client{ID: fmt.Sprint("consumer-", i)}, kmsg.Metadata, 9, now)
	}
	e.Batch(oversized("app", nil))
	k.Equal(t, "among consumers", states(e.Report(now)), "oversized_batches active error 1852")
	for i := range 30 {
		e.Batch(fitting(fmt.Sprint("producer-", i), 100))
	}
	e.Batch(oversized("late", nil))
	k.Equal(t, "among producers", states(e.Report(now)), "records_not_stored active error 1852, oversized_batches active error 1852")
}

func TestClientOutlivesItsFlowsThoughABatchIsObservedLate(t *testing.T) {
	e, late := diagnosis.NewWithin(diagnosis.FullBytes/100), at(1, fitting("app", 100))
	e.Batch(at(20, fitting("app", 100)))
	late.Topic = "other"
	e.Batch(late)
	for i := range 25 {
		e.Request(observe.Client{ID: fmt.Sprint("consumer-", i)}, kmsg.Metadata, 9, minute(21))
	}
	k.Equal(t, "the first client", e.Report(minute(21)).Clients[0].ID, "app")
}

func TestFindingIsContainedBySplitModeAndEndedByAHigherLimit(t *testing.T) {
	e := inMode(config.Flag)
	e.Batch(at(1, oversized("app", nil)))
	e.Settings(&config.Config{Mode: config.Split}, minute(2))
	e.Batch(at(3, oversized("app", saved)))
	k.Equal(t, "in split mode", states(e.Report(minute(3))), "oversized_batches contained error 1852")
	k.Equal(t, "since then", states(e.ReportSince(minute(2), minute(3))), "oversized_batches contained warning 0")

	other := at(4, fitting("other", 100))
	other.Limit, other.Configs = 8_000_000, &limits.Configs{Bytes: 8_000_000}
	e.Batch(other)
	f := e.Report(minute(4)).Findings[0]
	k.Equal(t, "with a higher limit", fmt.Sprint(f.State, f.EndedAt, f.Limit), fmt.Sprint(diagnosis.Ended, minute(4), 8_000_000))
	k.Contains(t, f.Evidence, "The limit was 1000012 bytes then.")
}

func TestCurrentFindingsComeFirstAndAWindowLeavesOutEarlierOnes(t *testing.T) {
	e := inMode(config.Split)
	e.Batch(at(1, oversized("a-fixed", nil)))
	reconnect(e, at(2, fitting("a-fixed", 100)))
	e.Batch(at(30, oversized("b-saved", saved)))
	keyless := at(31, fitting("c-keyless", 100))
	keyless.Error = kerr.InvalidRecord.Code
	e.Batch(keyless)
	k.Equal(t, "all", states(e.Report(minute(32))), "records_not_stored active error 1, oversized_batches contained warning 0, oversized_batches ended error 1852")

	recent := e.ReportSince(minute(20), minute(32))
	k.Equal(t, "findings", states(recent), "records_not_stored active error 1, oversized_batches contained warning 0")
	k.Equal(t, "batches, records not stored and clients", fmt.Sprint(recent.Batches, recent.RecordsNotStored, len(recent.Clients)), "2 1 2")
	k.Contains(t, strings.Join(recent.Notes, " "), "1 finding was last seen before the window")
}

func TestSplitBatchThatThenFailsIsAnErrorWithTheBrokersCause(t *testing.T) {
	e := inMode(config.Split)
	e.Batch(at(1, oversized("app", func(b *observe.Batch) {
		saved(b)
		b.Error, b.StoredRecords = kerr.NotEnoughReplicas.Code, 852
	})))
	r := e.Report(minute(1))
	k.Equal(t, "findings", states(r), "oversized_batches active error 1000")
	k.Contains(t, r.Findings[0].Evidence+r.Findings[0].Remedy, "1000 records were not stored: NOT_ENOUGH_REPLICAS", "fail for another reason", "min.insync.replicas")
}

func TestRecordsThatARetryStoresAreNoLongerCounted(t *testing.T) {
	e, failed := inMode(config.Flag), fitting("app", 100)
	failed.Error = kerr.NotEnoughReplicas.Code
	e.Batch(failed)
	e.Batch(failed)
	k.Equal(t, "after two tries", states(e.Report(now)), "records_not_stored active error 1")
	e.Batch(fitting("app", 100))
	r := e.Report(now)
	k.Equal(t, "after the third", fmt.Sprint(len(r.Findings), r.RecordsNotStored), "0 0")
}

func TestHealthyBatchDoesNotRenewAStorm(t *testing.T) {
	e := inMode(config.Flag)
	for range 10 {
		e.Batch(oversized("producer-1", nil))
	}
	reconnect(e, at(3, fitting("producer-1", 100)))
	r := e.Report(minute(8))
	k.Equal(t, "findings", states(r), "oversized_batches ended error 1852, retry_storm ended error 1852")
	k.Equal(t, "last seen", r.Findings[1].LastSeen, now)
}

func TestProxysWarningsPassTheCheckAndItsErrorsFailItWhileTheyLast(t *testing.T) {
	e := inMode(config.Split)
	e.NoJournal(diagnosis.MissingJournal{Cause: errors.New("--state is none"), Risk: "a retry may be stored twice", Since: now})
	e.Cluster(errors.New("connection refused"), minute(1))
	r := e.Report(minute(2))
	k.Equal(t, "findings", states(r), "no_broker active error 0, no_journal active warning 0")
	k.Equal(t, "they fail the check", fmt.Sprint(r.Findings[0].FailsCheck(), r.Findings[1].FailsCheck()), "true false")
	e.Cluster(nil, minute(3))
	f := e.Report(minute(4)).Findings[1]
	k.Equal(t, "afterwards", fmt.Sprint(f.Kind, f.EndedAt, f.FailsCheck()), fmt.Sprint("no_broker", minute(3), false))
	e.Cluster(errors.New("connection refused"), minute(9))
	k.Contains(t, e.Report(minute(9)).Findings[0].Evidence, "It happened 1 time before, most recently from 2023-11-14T22:14:20Z to 2023-11-14T22:16:20Z.")
}

func TestClientThatKafka4RejectsIsToldOfVersionsThatItsBrokerHas(t *testing.T) {
	for _, c := range []struct {
		clientID      string
		newestProduce int16
		want          string
	}{
		{"sarama", 6, "Config.Version to V2_0_0_0"},
		{"sarama", 9, "Config.Version to V2_1_0_0"},
		{"kafka-python-producer-1", 5, "api_version to (1, 0, 0)"},
		{"producer-1", 6, "kafka-clients 3.9.1, as 4.0 needs a broker of 2.1"},
		{"producer-1", 9, "kafka-clients 3.9.1 or later"},
		{"no-kafka-client", 9, "no release of no-kafka has those versions"},
		{"producer-1", 2, "Upgrade the cluster to Kafka 2.1 or later first"},
	} {
		e := inMode(config.Split)
		e.Broker(limits.Broker{NewestProduce: c.newestProduce})
		e.Request(observe.Client{ID: c.clientID}, kmsg.Produce, 2, now)
		k.Contains(t, e.Report(now).Findings[0].Remedy, c.want)
	}
}

func TestReplicasMergeIntoOneFindingWithTheMoreCurrentState(t *testing.T) {
	a, b := inMode(config.Flag), inMode(config.Flag)
	a.Batch(at(1, oversized("app", nil)))
	reconnect(a, at(2, fitting("app", 100)))
	b.Batch(at(9, oversized("app", nil)))
	r := diagnosis.Merge([]diagnosis.Replica{{Admin: "a:1", Report: a.Report(minute(9))}, {Admin: "b:1", Report: b.Report(minute(9))}, {Admin: "b:1", Report: b.Report(minute(9))}})
	k.Equal(t, "findings", states(r), "oversized_batches active error 3704")
	f := r.Findings[0]
	k.Equal(t, "times and replicas", fmt.Sprint(f.FirstSeen, f.LastSeen, f.Replicas), fmt.Sprint(minute(1), minute(9), []string{"a:1", "b:1"}))
	k.Equal(t, "batches in all, of the topic and of the client", fmt.Sprint(r.Batches, r.Topics[0].Batches, r.Clients[0].Batches), "3 3 3")
}

func TestEndedFindingsMakeRoomForNewOnes(t *testing.T) {
	e := diagnosis.NewWithin(diagnosis.FullBytes / 100)
	send := func(n int, b *observe.Batch, flow int) {
		b.ClientID, b.Topic = fmt.Sprint("client-", flow%10), fmt.Sprint("topic-", flow/10)
		reconnect(e, at(n, b))
	}
	for flow := range 90 {
		send(1, oversized("", nil), flow)
		send(2, fitting("", 100), flow)
	}
	k.Contains(t, strings.Join(e.Report(minute(2)).Notes, " "), "batches with trouble are in no finding")
	send(10, oversized("", nil), 95)
	r := e.Report(minute(10))
	k.Equal(t, "findings", states(r), "oversized_batches active error 1852, records_not_stored ended error 81488")
	k.Equal(t, "records not stored", r.RecordsNotStored, 91*1852)
}
