//go:build integration

package integration

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// waitFinding waits for a finding of a kind to be in a state.
func waitFinding(t *testing.T, p *proxytest.Proxy, kind diagnosis.StallKind, state string) (found diagnosis.Finding) {
	t.Helper()
	for end := time.Now().Add(time.Minute); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		for _, found = range p.Report().Findings {
			if found.Kind == string(kind) && found.State == state {
				t.Logf("%s: %s %s", state, found.Evidence, found.Remedy)
				return found
			}
		}
	}
	t.Fatalf("no %s finding is %s: %+v", kind, state, p.Report().Findings)
	return found
}

// stalls returns the kinds of the findings about consumers and groups.
func stalls(report diagnosis.Report) string {
	var kinds []string
	for _, f := range report.Findings {
		switch diagnosis.StallKind(f.Kind) {
		case diagnosis.FetchTooSmall, diagnosis.FetchSkips, diagnosis.ResponseTooLarge, diagnosis.NoFetchVersion, diagnosis.CommitTooLarge, diagnosis.AssignmentTooLarge:
			kinds = append(kinds, f.Kind)
		}
	}
	slices.Sort(kinds)
	return strings.Join(kinds, " ")
}

// writeBatch writes a batch of 300 KB, in so many records, to partition 0.
func (c cluster) writeBatch(address, topic string, records int) {
	c.t.Helper()
	errs := make(chan error, records)
	producer := c.accumulate(address, toRecords(topic, 0, lines(0, records, 300_000/records)), func(_ *kgo.Record, err error) { errs <- err })
	k.Must(c.t, producer.Flush(c.ctx()))
	for range records {
		k.Must(c.t, <-errs)
	}
}

const batchRecords = 300

// wantNoStallAtAMarker has an old consumer wait at the end of a transaction, where the broker has nothing that it can convert.
func (c cluster) wantNoStallAtAMarker(t *testing.T) {
	p, topic := proxytest.Start(t, c.Addr()), c.topic()
	producer := c.client(c.Addr(), kgo.TransactionalID(topic))
	k.Must(t, producer.BeginTransaction())
	k.Must(t, producer.ProduceSync(c.ctx(), toRecords(topic, 0, lines(0, 3, 100))...).FirstErr())
	k.Must(t, producer.EndTransaction(c.ctx(), kgo.TryCommit))
	k.Eventually(t, "the marker is stored", func() bool { return c.end(topic, 0) == 4 })
	smallNoKafka.start(t, c, p.Addr(), topic, 0).waitConsumed(3)
	time.Sleep(2 * time.Second) // it asks about five times a second
	k.Equal(t, "findings at a marker", stalls(p.Report()), "")
}

func (d *driver) waitConsumed(records int) {
	d.t.Helper()
	k.Eventually(d.t, "the records are consumed", func() bool { return len(d.printed("record")) >= records })
}

// smallConsumer is a client with settings under which it cannot read the batch from writeBatch.
type smallConsumer struct {
	kind diagnosis.StallKind
	// start runs it from an offset, and it never ends by itself. Later settings replace its own.
	start func(t *testing.T, c cluster, address, topic string, offset int64, settings ...string) *driver
}

var (
	smallKafkaPython = smallConsumer{diagnosis.FetchTooSmall, func(t *testing.T, _ cluster, address, topic string, offset int64, settings ...string) *driver {
		return startDriver(t, python(t, "with_kafka_python.py", "2.0.2"), append([]string{
			"consume", address, topic, "9999", "api_version=(0, 10, 0)", "max_partition_fetch_bytes=100000", fmt.Sprint("offset=", offset),
		}, settings...)...)
	}}
	// It skips an offset whenever it gets the start of a batch, as Kafka 2.0.0 sends it.
	smallNoKafka = smallConsumer{diagnosis.FetchSkips, func(t *testing.T, _ cluster, address, topic string, offset int64, settings ...string) *driver {
		return startDriver(t, node(t, "with_no_kafka.js"), append([]string{"consume", address, topic, "9999", "maxBytes=100000", fmt.Sprint("offset=", offset)}, settings...)...)
	}}
	smallLibrdkafka = smallConsumer{diagnosis.ResponseTooLarge, func(t *testing.T, c cluster, address, topic string, offset int64, settings ...string) *driver {
		group := fmt.Sprint("group-", topicsMade.Add(1)) // a member that was killed would hold up the next
		k.Eventually(t, "the group has a coordinator", func() bool {
			return c.Admin.CommitAllOffsets(c.ctx(), group, kadm.Offsets{topic: {0: {Topic: topic, At: offset, LeaderEpoch: -1}}}) == nil
		})
		return startDriver(t, librdkafka(t), append([]string{"consume", address, topic, "9999", "group.id=" + group,
			"message.max.bytes=100000", "fetch.max.bytes=100000", "receive.message.max.bytes=100512", "reconnect.backoff.max.ms=200"}, settings...)...)
	}}
)

// followsRemedy shows the consumer to be stuck, follows one option of its finding, and demands that it then reads on.
func (s smallConsumer) followsRemedy(t *testing.T, c cluster, records, option int) {
	p, topic := proxytest.Start(t, c.Addr()), c.topic()
	c.writeBatch(p.Addr(), topic, records)
	stuck := s.start(t, c, p.Addr(), topic, 0)
	f := waitFinding(t, p, s.kind, diagnosis.Active)
	stuck.kill()
	k.Equal(t, "records that it has read", len(stuck.printed("record")), 0)
	k.Contains(t, f.Evidence, "offset 0 in partition 0 of "+topic)

	var offset int64
	var settings []string
	for _, change := range f.Options[option].Changes {
		switch change.Where {
		case "client":
			settings = append(settings, change.Setting+"="+change.Value)
		case "application":
			_, err := fmt.Sscanf(change.Text, "move the consumer to offset %d", &offset)
			k.Must(t, err)
		case "batchfit":
			limit, err := strconv.Atoi(change.Value)
			k.Must(t, err)
			c.writeBatch(proxytest.Start(t, c.Addr(), func(c *config.Config) { c.Limit = config.Size(limit) }).Addr(), topic, records)
		}
	}
	s.start(t, c, p.Addr(), topic, offset, settings...).waitConsumed(records)
	k.Equal(t, "the id once it has ended", waitFinding(t, p, s.kind, diagnosis.Ended).ID, f.ID)
}

func TestConsumerStuckOnABatchReadsOnAfterEachRemedy(t *testing.T) {
	t.Parallel()
	t.Run("no-kafka/one large record", func(t *testing.T) {
		t.Parallel()
		smallNoKafka.followsRemedy(t, oldKafka(t), 1, 0)
	})
	for option, name := range []string{"a larger size", "smaller batches"} {
		t.Run("kafka-python/"+name, func(t *testing.T) {
			t.Parallel()
			smallKafkaPython.followsRemedy(t, oldKafka(t), batchRecords, option)
		})
		t.Run("librdkafka/"+name, func(t *testing.T) {
			t.Parallel()
			smallLibrdkafka.followsRemedy(t, newKafka(t), batchRecords, option)
		})
	}
}

// Kafka 3 sends nothing of a batch that it would have to convert, so no-kafka is stuck there.
func TestStuckConsumersOnKafka3AreFoundByTheProxyAndInACapture(t *testing.T) {
	t.Parallel()
	started, err := realkafka.Start(realkafka.Options{Version: "3.9.1", Brokers: 1})
	k.Must(t, err)
	t.Cleanup(started.Close)
	c, noKafka := cluster{started, t}, smallConsumer{diagnosis.FetchTooSmall, smallNoKafka.start}
	p, topic := proxytest.Start(t, c.Addr()), c.topic()
	c.writeBatch(c.Addr(), topic, batchRecords)
	report := c.record(func() {
		for _, s := range []smallConsumer{noKafka, smallLibrdkafka} {
			stuck := s.start(t, c, p.Addr(), topic, 0)
			waitFinding(t, p, s.kind, diagnosis.Active)
			stuck.kill()
		}
	}).inspect()
	k.Equal(t, "findings in the capture", stalls(report), "fetch_response_too_large fetch_size_too_small")
	noKafka.followsRemedy(t, c, 1, 0)
	c.wantNoStallAtAMarker(t)
}

func TestHealthyConsumersWithSmallFetchSizesGetNoFinding(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		p, topic := proxytest.Start(t, c.Addr()), c.topic()
		c.writeBatch(c.Addr(), topic, batchRecords)
		c.writeBatch(c.Addr(), topic, batchRecords)
		all := fmt.Sprint(2 * batchRecords)
		consumers := []*driver{
			startDriver(t, librdkafka(t), "consume", p.Addr(), topic, all, "group.id=a"+topic, "client.id=overshot", "message.max.bytes=10000", "fetch.max.bytes=10000"),
		}
		if c.isOld() {
			consumers = append(consumers, smallNoKafka.start(t, c, p.Addr(), topic, 0, "maxBytes=400000"), // which cuts the second batch off
				startDriver(t, java(t, "0.10.2.2", "Consume"), p.Addr(), topic, all, "max.partition.fetch.bytes=10000"),
				startDriver(t, librdkafka(t), "consume", p.Addr(), topic, all, "group.id=b"+topic, "client.id=doubling", "fetch.message.max.bytes=10000",
					"api.version.request=false", "broker.version.fallback=0.9.0"))
		}
		for range 6 { // each leaves a large response unread
			k.Must(t, run(".", "kcat", "-C", "-b", p.Addr(), "-t", topic, "-o", "beginning", "-c", "1", "-X", "message.max.bytes=10000", "-X", "fetch.max.bytes=10000"))
		}
		for _, consumer := range consumers {
			consumer.waitConsumed(2 * batchRecords)
		}
		k.Equal(t, "findings", stalls(p.Report()), "")
		if c.isOld() {
			c.wantNoStallAtAMarker(t)
		}
	})
}

func TestJavaThatCannotFetchFromKafka4ReadsOnceItIsUpgraded(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	p, topic := proxytest.Start(t, c.Addr()), c.topic()
	c.writeBatch(c.Addr(), topic, batchRecords)
	stuck := startDriver(t, java(t, "0.10.2.2", "Consume"), p.Addr(), topic, "9999", "session.timeout.ms=6000", "heartbeat.interval.ms=500")
	f := waitFinding(t, p, diagnosis.NoFetchVersion, diagnosis.Active)
	stuck.kill()
	k.Equal(t, "records that it has read", len(stuck.printed("record")), 0)
	k.Equal(t, "group", f.Group, topic)
	startDriver(t, java(t, f.Options[0].Changes[0].Value, "Consume"), p.Addr(), topic, "9999").waitConsumed(batchRecords)
	waitFinding(t, p, diagnosis.NoFetchVersion, diagnosis.Ended)
}

func TestGroupOverTheLimitOfConsumerOffsetsRecoversAfterEachRemedy(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		const topics, partitions, offsetsTopic = 40, 3, "__consumer_offsets"
		var names []string
		var records []*kgo.Record
		for i := range topics {
			names = append(names, fmt.Sprintf("wide-%0230d", i))
			for partition := range int32(partitions) {
				records = append(records, toRecords(names[i], partition, lines(0, 1, 10))...)
			}
		}
		created, err := c.Admin.CreateTopics(c.ctx(), partitions, 1, nil, names...)
		k.Must(t, err)
		k.Must(t, created.Error())
		k.Must(t, c.client(c.Addr(), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.UnknownTopicRetries(-1)).ProduceSync(c.ctx(), records...).FirstErr())
		k.Eventually(t, "asking for offsets has created their topic", func() bool {
			_, err := c.Admin.FetchOffsets(c.ctx(), "wide")
			return err == nil
		})
		c.setLimit(offsetsTopic, 10_000) // the other tests' groups write far less

		p := proxytest.Start(t, c.Addr())
		consumer := startDriver(t, librdkafka(t), "consume", p.Addr(), "^wide-.*", "9999", "group.id=wide", "auto.commit.interval.ms=300", "session.timeout.ms=6000")
		for _, kind := range []diagnosis.StallKind{diagnosis.AssignmentTooLarge, diagnosis.CommitTooLarge} {
			f := waitFinding(t, p, kind, diagnosis.Active)
			k.Equal(t, "group", f.Group, "wide")
			k.Equal(t, "it has read records", len(consumer.printed("record")) > 0, kind == diagnosis.CommitTooLarge)
			limit, err := strconv.Atoi(f.Options[0].Changes[0].Value)
			k.Must(t, err)
			c.setLimit(offsetsTopic, limit)
			waitFinding(t, p, kind, diagnosis.Ended)
		}
		consumer.waitConsumed(len(records))
		k.Eventually(t, "every partition has a commit", func() bool {
			committed, err := c.Admin.FetchOffsets(c.ctx(), "wide")
			return err == nil && len(committed.Sorted()) == len(records)
		})
	})
}
