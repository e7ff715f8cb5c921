package proxy_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

const reportedValueBytes = 3 * limit

// withLargeRecord returns five records, of which the one at index 2 is over the limit even alone.
func withLargeRecord(seed uint64) k.Batch {
	return k.Uncompressed(slices.Insert(k.Noise(seed, 4, 100), 2, k.Noise(seed, 1, reportedValueBytes)[0]))
}

// awaitFinding returns the finding of a kind once it has a state.
func awaitFinding(t *testing.T, p *proxytest.Proxy, kind, state string) (f diagnosis.Finding) {
	t.Helper()
	k.Eventually(t, kind+" is "+state, func() bool {
		findings := p.Report().Findings
		i := slices.IndexFunc(findings, func(f diagnosis.Finding) bool { return f.Kind == kind && f.State == state })
		if i >= 0 {
			f = findings[i]
		}
		return i >= 0
	})
	return f
}

// blockPath puts a link to itself in place of a file or a folder, which not even root can open.
func blockPath(t *testing.T, path string) (restore func()) {
	t.Helper()
	aside := filepath.Join(t.TempDir(), "aside")
	k.Must(t, os.Symlink(path, aside+".link"))
	k.Must(t, os.Rename(path, aside))
	k.Must(t, os.Rename(aside+".link", path))
	return func() {
		k.Must(t, os.Remove(path))
		k.Must(t, os.Rename(aside, path))
	}
}

func TestProxyWithoutOffloadHasNoneOfItsSeries(t *testing.T) {
	_, p, client := start(t)
	k.WantCode(t, client.Produce(topic, withLargeRecord(1)), kerr.MessageTooLarge)
	k.Contains(t, findingOf(t, p, "record_too_large").Remedy, "--offload to kafka://")
	_, series := p.Get("/metrics")
	k.Equal(t, "there is one", strings.Contains(series, "offload") || strings.Contains(series, "stub") || strings.Contains(series, "fetched"), false)
}

func TestStoreThatFailsWritesIsReportedWithWhatItCosts(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "store")
	broker, p, client := start(t, offloadTo(folder))
	client.ID = "uploader"
	restore := blockPath(t, folder)
	k.WantCode(t, client.Produce(topic, withLargeRecord(1)), kerr.RequestTimedOut)
	k.Contains(t, awaitFinding(t, p, "offload_store_down", diagnosis.Active).Title, "cannot be written")
	k.Equal(t, "records not stored", awaitFinding(t, p, "records_offloaded", diagnosis.Active).RecordsNotStored, 5)
	k.Contains(t, strings.Join(p.Series("batchfit_offload_store_up"), ""), `{operation="put"} 0`)

	careless := p.Dial()
	careless.ID = "careless"
	careless.Send(withoutAcks(k.Produce("other", withLargeRecord(2))))
	k.Equal(t, "records lost", awaitFinding(t, p, "unseen_loss", diagnosis.Active).RecordsNotStored, 5)
	p.WantLog("with acks=0 lost, as the offload store failed", "careless", "store_error")
	k.Equal(t, "records lost", p.Metric("batchfit_offload_acks0_records_lost_total", `client_id="careless"`), 5)

	restore()
	k.WantCode(t, client.Produce(topic, withLargeRecord(1)), nil)
	awaitFinding(t, p, "offload_store_down", diagnosis.Ended)
	k.Equal(t, "records not stored after the retry", awaitFinding(t, p, "records_offloaded", diagnosis.Contained).RecordsNotStored, 0)
	k.Equal(t, "records stored", len(broker.Stored(topic, 0).Records), 5)
	k.Equal(t, "the store is up", p.Metric("batchfit_offload_store_up"), 1)
}

func TestBatchesBehindOneThatTheStoreFailsAreBlamedOnTheStore(t *testing.T) {
	_, p, client, folder := startOffloading(t)
	breakStore(t, folder)
	for range 4 {
		client.Send(k.Produce(topic, idempotent(giant(1), 0)), k.Produce(topic, idempotent(small(2), 1)), k.Produce(topic, idempotent(small(3), 6)))
		for range 3 {
			k.WantCode(t, client.Response(), kerr.RequestTimedOut)
		}
	}
	var found []string
	for _, f := range p.Report().Findings {
		found = append(found, fmt.Sprint(f.Kind, " ", f.RecordsNotStored, f.RecordsInDoubt))
	}
	k.Equal(t, "findings", strings.Join(found, ", "), "offload_store_down 0 0, records_offloaded 11 0, no_journal 0 0")
	p.WantLog("batch held behind one that the offload store failed")
}

func TestReportSaysWhyARecordWasNotOffloaded(t *testing.T) {
	for want, setting := range map[string]proxytest.Setting{
		"its value is over --offload-max": func(c *config.Config) { c.OffloadMax = 2 * limit },
		"rule 1 has offload: false":       func(c *config.Config) { c.Rules = []config.Rule{{Topic: topic, Offload: new(false)}} },
		"the mode is reject":              proxytest.Mode(config.Reject),
	} {
		t.Run(want, func(t *testing.T) {
			_, p, client := start(t, offloadTo(t.TempDir()), setting)
			client.Produce(topic, withLargeRecord(1))
			k.Contains(t, awaitFinding(t, p, "record_too_large", diagnosis.Active).Evidence, want)
		})
	}
}

func TestForgedStubIsReportedAsSuchAtAnySize(t *testing.T) {
	_, p, client := start(t, offloadTo(t.TempDir()))
	for _, batch := range []k.Batch{k.Uncompressed(k.Noise(1, 1, 100)), large(1)} {
		batch.Records[0].Headers = []kmsg.Header{{Key: stub.HeaderKey, Value: []byte("secret")}}
		k.WantCode(t, client.Produce(topic, batch), kerr.InvalidRecord)
	}
	findings := p.Report().Findings
	k.Equal(t, "findings", len(findings), 1)
	k.Equal(t, "finding", fmt.Sprint(findings[0].Kind, findings[0].Errors), "forged_stubmap[INVALID_RECORD:46]")
	k.Equal(t, "batches", p.Metric("batchfit_forged_stub_batches_total"), 2)
	_, report := p.Get("/api/v1/report")
	k.Equal(t, "content is shown", strings.Contains(report+p.Log(), "secret"), false)
}

// offloadedTopic is an embedded cluster whose topic has withLargeRecord, and the proxy that offloaded it.
type offloadedTopic struct {
	*proxytest.Proxy
	broker, folder, object string
}

func withOffloadedTopic(t *testing.T, settings ...proxytest.Setting) offloadedTopic {
	t.Helper()
	t.Parallel()
	configs := map[string]string{"max.message.bytes": strconv.Itoa(limit)}
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1))
	k.Must(t, err)
	t.Cleanup(cluster.Close)
	k.Must(t, cluster.CreateTopic(topic, 1, configs))
	o := offloadedTopic{broker: cluster.ListenAddrs()[0], folder: t.TempDir()}
	o.Proxy = proxytest.Start(t, o.broker, append(settings, offloadTo(o.folder))...)
	client := o.Dial()
	client.ID = "uploader"
	k.WantCode(t, client.Produce(topic, withLargeRecord(1)), nil)
	o.object = objectsIn(t, o.folder)[0]
	return o
}

func readFrom(t *testing.T, p *proxytest.Proxy, offset int64) (*kgo.Client, <-chan int64) {
	t.Helper()
	return pollOffsets(t, p, kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: {0: kgo.NewOffset().At(offset)}}))
}

// pollOffsets consumes until the test ends, whatever errors it gets, and passes on the offsets.
func pollOffsets(t *testing.T, p *proxytest.Proxy, options ...kgo.Opt) (*kgo.Client, <-chan int64) {
	t.Helper()
	consumer, err := kgo.NewClient(append(options, kgo.SeedBrokers(p.Addr()), kgo.ClientID("reader"), kgo.FetchMaxWait(50*time.Millisecond), kgo.MetadataMinAge(10*time.Millisecond))...)
	k.Must(t, err)
	offsets, done := make(chan int64, 100), make(chan struct{})
	ctx, cancel := context.WithTimeout(t.Context(), k.Patience)
	go func() {
		defer close(done)
		defer close(offsets)
		for ctx.Err() == nil {
			consumer.PollFetches(ctx).EachRecord(func(r *kgo.Record) { offsets <- r.Offset })
		}
	}()
	t.Cleanup(func() {
		cancel()
		<-done
		consumer.Close()
	})
	return consumer, offsets
}

func wantOffsets(t *testing.T, offsets <-chan int64, want ...int64) {
	t.Helper()
	for _, offset := range want {
		got, open := <-offsets
		k.Equal(t, "the next offset", fmt.Sprint(got, open), fmt.Sprint(offset, true))
	}
}

func TestOffloadedRecordShowsInMetricsLogReportAndUsage(t *testing.T) {
	p := withOffloadedTopic(t)
	_, offsets := readFrom(t, p.Proxy, 2)
	wantOffsets(t, offsets, 2, 3, 4)
	k.Equal(t, "store", p.Report().Proxies[0].Offload, "file://"+p.folder+"/")
	k.Equal(t, "batches", p.Batches("offloaded"), 1)
	k.Equal(t, "records", p.Metric("batchfit_offloaded_records_total", `topic="events"`), 1)
	k.Equal(t, "bytes", p.Metric("batchfit_offloaded_bytes_total"), reportedValueBytes)
	k.Equal(t, "stubs", p.Metric("batchfit_stubs_total", `topic="events"`, `result="resolved"`), 1)
	for _, operation := range []string{`operation="put"`, `operation="get"`} {
		k.Equal(t, "requests", p.Metric("batchfit_offload_store_requests_total", operation, `result="ok"`), 1)
		k.Equal(t, "bytes", p.Metric("batchfit_offload_store_bytes_total", operation), reportedValueBytes)
	}
	p.WantLog("oversized records offloaded", `"offloaded_bytes":30000`)
	k.Contains(t, awaitFinding(t, p.Proxy, "records_offloaded", diagnosis.Contained).Evidence, "1 stub, for 30 kB", "through batchfit")
	k.Contains(t, needsIn(p.Report()), "reader events resolved 1", "uploader events offloaded 1")
}

func TestConsumerAtAMissingObjectIsReportedUntilARemedyIsFollowed(t *testing.T) {
	for _, remedy := range []string{"restore", "seek"} {
		t.Run(remedy, func(t *testing.T) {
			p := withOffloadedTopic(t)
			k.Must(t, os.Rename(p.object, p.object+".aside"))
			consumer, offsets := readFrom(t, p.Proxy, 0)
			wantOffsets(t, offsets, 0, 1)
			f := awaitFinding(t, p.Proxy, "offloaded_record_missing", diagnosis.Active)
			k.Equal(t, "place", fmt.Sprint(f.ClientID, " ", f.Topic, " ", f.Stub.Partition, f.Stub.Offset), "reader events 0 2")
			k.Equal(t, "object", filepath.Join(p.folder, f.Stub.Object), p.object)
			k.Equal(t, "the store is up", p.Metric("batchfit_offload_store_up", `operation="get"`), 1)
			p.WantLog("INVALID_RECORD", f.Stub.Object, `"offset":2`)

			if remedy == "restore" {
				k.Must(t, os.Rename(p.object+".aside", p.object))
				wantOffsets(t, offsets, 2)
			} else {
				next, err := strconv.ParseInt(f.Options[2].Changes[0].Value, 10, 64)
				k.Must(t, err)
				consumer.SetOffsets(map[string]map[int32]kgo.EpochOffset{topic: {0: {Epoch: -1, Offset: next}}})
			}
			wantOffsets(t, offsets, 3, 4)
			awaitFinding(t, p.Proxy, "offloaded_record_missing", diagnosis.Ended)
		})
	}
}

func TestStubThatIsPassedIsReported(t *testing.T) {
	p := withOffloadedTopic(t, func(c *config.Config) { c.OffloadMissing = config.MissingPasses })
	k.Must(t, os.WriteFile(p.object, make([]byte, reportedValueBytes), 0o600))
	_, offsets := readFrom(t, p.Proxy, 0)
	wantOffsets(t, offsets, 0, 1, 2, 3, 4)
	k.Equal(t, "offset", awaitFinding(t, p.Proxy, "stubs_passed", diagnosis.Active).Stub.Offset, 2)
	k.Equal(t, "stubs", p.Metric("batchfit_stubs_total", `result="passed"`), 1)
}

func TestConsumerThatWaitsForTheStoreIsReportedUntilItResponds(t *testing.T) {
	p := withOffloadedTopic(t)
	restore := blockPath(t, p.folder)
	_, offsets := readFrom(t, p.Proxy, 0)
	k.Equal(t, "offset", awaitFinding(t, p.Proxy, "offloaded_record_unreachable", diagnosis.Active).Stub.Offset, 2)
	k.Contains(t, awaitFinding(t, p.Proxy, "offload_store_down", diagnosis.Active).Title, "cannot be read")
	restore()
	wantOffsets(t, offsets, 0, 1, 2, 3, 4)
	awaitFinding(t, p.Proxy, "offloaded_record_unreachable", diagnosis.Ended)
	awaitFinding(t, p.Proxy, "offload_store_down", diagnosis.Ended)
}

func TestObjectOverOffloadMaxIsReportedWithOneThatReadsIt(t *testing.T) {
	written := withOffloadedTopic(t)
	most := config.Size(2 * limit)
	startReplica := func() *proxytest.Proxy {
		return proxytest.Start(t, written.broker, offloadTo(written.folder), func(c *config.Config) { c.OffloadMax = most })
	}
	p := startReplica()
	readFrom(t, p, 0)
	change := awaitFinding(t, p, "offloaded_record_too_large", diagnosis.Active).Options[0].Changes[0]
	k.Equal(t, "setting", change.Setting, "--offload-max")
	k.Must(t, most.UnmarshalText([]byte(change.Value)))
	_, offsets := readFrom(t, startReplica(), 0)
	wantOffsets(t, offsets, 0, 1, 2, 3, 4)
}

func TestShareGroupThatCannotGetARecordIsReported(t *testing.T) {
	p := withOffloadedTopic(t)
	k.Must(t, os.Remove(p.object))
	fromStart := kmsg.NewPtrIncrementalAlterConfigsRequest()
	fromStart.Resources = []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: "jobs",
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: "share.auto.offset.reset", Value: new("earliest")}},
	}}
	k.Equal(t, "error", k.Ask[*kmsg.IncrementalAlterConfigsResponse](k.Dial(t, p.broker), fromStart).Resources[0].ErrorCode, 0)
	pollOffsets(t, p.Proxy, kgo.ShareGroup("jobs"), kgo.ConsumeTopics(topic))
	f := awaitFinding(t, p.Proxy, "share_group_drops_record", diagnosis.Active)
	k.Equal(t, "place", fmt.Sprint(f.Group, " ", f.Topic, " ", f.Stub.Offset), "jobs events 2")
	k.Contains(t, f.Evidence, "is missing or damaged", "group.share.delivery.count.limit")
}

func TestStubOfAnotherStoreIsReportedWithTheOffloadThatReadsIt(t *testing.T) {
	written := withOffloadedTopic(t)
	p := proxytest.Start(t, written.broker, offloadTo(t.TempDir()))
	readFrom(t, p, 0)
	change := awaitFinding(t, p, "offloaded_record_missing", diagnosis.Active).Options[0].Changes[0]
	k.Equal(t, "remedy", change.Setting+" "+change.Value, "--offload "+written.folder)
	p.WantLog("written with another --offload", `"stub_store":"file://`+written.folder+`/"`)
}
