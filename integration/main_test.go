//go:build integration

package integration

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// roundTrip is that of the slow links, as between two regions.
const roundTrip = 40 * time.Millisecond

// The clusters are started when first needed, and shared: each test has its own topics.
var (
	oldKafka = shared(realkafka.Options{Version: "2.0.0", Brokers: 1, Properties: []string{
		"authorizer.class.name=kafka.security.auth.SimpleAclAuthorizer", "allow.everyone.if.no.acl.found=true",
	}})
	newKafka = shared(realkafka.Options{Version: "4.4.0", Brokers: 1, Properties: []string{
		"authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer", "allow.everyone.if.no.acl.found=true",
		"log.cleaner.backoff.ms=500", "group.share.min.record.lock.duration.ms=1000", "group.share.min.heartbeat.interval.ms=500",
		"share.coordinator.state.topic.replication.factor=1", "share.coordinator.state.topic.min.isr=1", "share.coordinator.state.topic.num.partitions=1",
	}})
	threeBrokers = shared(realkafka.Options{Version: "4.4.0", Brokers: 3})

	cleanups struct {
		sync.Mutex
		funcs []func()
	}
)

func TestMain(m *testing.M) {
	code := m.Run()
	for _, cleanup := range cleanups.funcs {
		cleanup()
	}
	os.Exit(code)
}

func atExit(cleanup func()) {
	cleanups.Lock()
	defer cleanups.Unlock()
	cleanups.funcs = append(cleanups.funcs, cleanup)
}

// cluster is a cluster as one test uses it.
type cluster struct {
	*realkafka.Cluster
	t testing.TB
}

func shared(options realkafka.Options) func(*testing.T) cluster {
	start := sync.OnceValues(func() (*realkafka.Cluster, error) {
		c, err := realkafka.Start(options)
		if err == nil {
			atExit(c.Close)
		}
		return c, err
	})
	return func(t *testing.T) cluster {
		t.Helper()
		c, err := start()
		k.Must(t, err)
		return cluster{c, t}
	}
}

// onBoth runs a test on the oldest and on the newest Kafka.
func onBoth(t *testing.T, test func(*testing.T, cluster)) {
	t.Parallel()
	for version, kafka := range map[string]func(*testing.T) cluster{"2.0.0": oldKafka, "4.4.0": newKafka} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			test(t, kafka(t))
		})
	}
}

func (c cluster) isOld() bool { return c.Version == "2.0.0" }

func (c cluster) ctx() context.Context {
	ctx, cancel := context.WithTimeout(c.t.Context(), 2*time.Minute)
	c.t.Cleanup(cancel)
	return ctx
}

var topicsMade atomic.Int32

// topic creates a topic with one partition and the given configs, each as name=value.
func (c cluster) topic(lines ...string) string { return c.topicOf(1, lines...) }

func (c cluster) topicOf(partitions int32, lines ...string) string {
	c.t.Helper()
	name := fmt.Sprint("topic-", topicsMade.Add(1))
	configs := map[string]*string{}
	for _, line := range lines {
		key, value, _ := strings.Cut(line, "=")
		configs[key] = &value
	}
	_, err := c.Admin.CreateTopic(c.ctx(), partitions, int16(c.Brokers), configs, name)
	k.Must(c.t, err)
	k.Eventually(c.t, "the topic has leaders", func() bool {
		ends, err := c.Admin.ListEndOffsets(c.ctx(), name)
		return err == nil && ends.Error() == nil && len(ends[name]) == int(partitions)
	})
	c.awaitMetadata(name)
	return name
}

// awaitMetadata waits until every broker knows a new topic. Each applies the metadata log at its own pace, and any may be asked next.
func (c cluster) awaitMetadata(topic string) {
	c.t.Helper()
	client := c.client(c.Addr())
	defer client.Close()
	for _, node := range c.Nodes {
		c.describeAt(client.Broker(int(node.ID)), topic)
	}
}

// settle gives brokers the moment that they take to act on a new config or ACL; nothing reports when they have.
func settle() { time.Sleep(700 * time.Millisecond) }

func (c cluster) setLimit(topic string, bytes int) {
	c.t.Helper()
	results, err := c.Admin.AlterTopicConfigsState(c.ctx(), []kadm.AlterConfig{{Name: "max.message.bytes", Value: new(fmt.Sprint(bytes))}}, topic)
	k.Must(c.t, err)
	k.Must(c.t, results[0].Err)
	settle()
}

// denyConfigs denies DESCRIBE_CONFIGS on a topic, and allows every other operation.
func (c cluster) denyConfigs(topic string) { c.deny(topic, kadm.OpDescribeConfigs) }

func (c cluster) deny(topic string, operation kadm.ACLOperation) {
	c.t.Helper()
	for _, acl := range []*kadm.ACLBuilder{
		kadm.NewACLs().Allow("User:*").Operations(kadm.OpAll),
		kadm.NewACLs().Deny("User:*").Operations(operation),
	} {
		results, err := c.Admin.CreateACLs(c.ctx(), acl.Topics(topic).ResourcePatternType(kadm.ACLPatternLiteral))
		k.Must(c.t, err)
		k.Must(c.t, results[0].Err)
	}
	settle()
}

func (c cluster) end(topic string, partition int32) int64 {
	c.t.Helper()
	var end kadm.ListedOffset
	k.Eventually(c.t, "the leader gives the end offset", func() bool {
		ends, err := c.Admin.ListEndOffsets(c.ctx(), topic)
		var found bool
		end, found = ends.Lookup(topic, partition)
		return err == nil && found && end.Err == nil
	})
	return end.Offset
}

// read returns the committed records of a partition, straight from the broker.
func (c cluster) read(topic string, partition int32) []*kgo.Record {
	c.t.Helper()
	return c.readAt(c.Addr(), topic, partition)
}

// readAt is read from any address, such as a proxy's.
func (c cluster) readAt(address, topic string, partition int32) []*kgo.Record {
	c.t.Helper()
	var records []*kgo.Record
	c.scanAt(address, topic, partition, func(r *kgo.Record) { records = append(records, r) })
	return records
}

func (c cluster) scan(topic string, partition int32, visit func(*kgo.Record)) {
	c.t.Helper()
	c.scanAt(c.Addr(), topic, partition, visit)
}

func (c cluster) scanAt(address, topic string, partition int32, visit func(*kgo.Record)) {
	c.t.Helper()
	end := c.end(topic, partition)
	consumer := c.client(address, kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.KeepControlRecords(), kgo.FetchMaxWait(50*time.Millisecond),
		kgo.FetchMaxPartitionBytes(8<<20), kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: {partition: kgo.NewOffset().At(0)}}))
	defer consumer.Close()
	for next := int64(0); next < end; {
		fetches := consumer.PollFetches(c.ctx())
		k.Must(c.t, fetches.Err())
		for record := range fetches.RecordsAll() {
			if next = record.Offset + 1; !record.Attrs.IsControl() {
				visit(record)
			}
		}
	}
}

// wantStored compares partition 0 with the values that it should hold.
func (c cluster) wantStored(topic string, want [][]byte) {
	c.t.Helper()
	k.SameValues(c.t, valuesOf(c.read(topic, 0)), want)
}

// waitStored is wantStored for a producer whose responses, if any, do not wait for the high watermark.
func (c cluster) waitStored(topic string, want [][]byte) {
	c.t.Helper()
	k.Eventually(c.t, "the records are stored", func() bool { return c.end(topic, 0) >= int64(len(want)) })
	c.wantStored(topic, want)
}

func valuesOf(records []*kgo.Record) [][]byte {
	values := make([][]byte, len(records))
	for i, r := range records {
		values[i] = r.Value
	}
	return values
}

// client returns a franz-go client, which is closed when the test ends.
func (c cluster) client(bootstrap string, options ...kgo.Opt) *kgo.Client {
	c.t.Helper()
	client, err := kgo.NewClient(append([]kgo.Opt{kgo.SeedBrokers(strings.Split(bootstrap, ",")...), kgo.MetadataMinAge(50 * time.Millisecond)}, options...)...)
	k.Must(c.t, err)
	c.t.Cleanup(client.Close)
	return client
}

func (c cluster) describe(topic string) kmsg.MetadataResponseTopic {
	c.t.Helper()
	client := c.client(c.Addr())
	defer client.Close()
	return c.describeAt(client, topic)
}

func (c cluster) describeAt(broker kmsg.Requestor, topic string) (described kmsg.MetadataResponseTopic) {
	c.t.Helper()
	req := kmsg.NewPtrMetadataRequest()
	req.Topics = []kmsg.MetadataRequestTopic{{Topic: &topic}}
	k.Eventually(c.t, "the broker knows "+topic, func() bool {
		resp, err := req.RequestWith(c.ctx(), broker)
		k.Must(c.t, err)
		described = resp.Topics[0]
		return len(described.Partitions) > 0
	})
	return described
}

// moveLeader makes another broker the leader of partition 0.
func (c cluster) moveLeader(topic string) {
	c.t.Helper()
	partition := c.describe(topic).Partitions[0]
	leader := partition.Leader%3 + 1
	var assignment kadm.AlterPartitionAssignmentsReq
	assignment.Assign(topic, 0, []int32{leader, leader%3 + 1, partition.Leader})
	_, err := c.Admin.AlterPartitionAssignments(c.ctx(), assignment)
	k.Must(c.t, err)
	k.Eventually(c.t, "the leader has moved", func() bool {
		_, err := c.Admin.ElectLeaders(c.ctx(), kadm.ElectPreferredReplica, kadm.TopicsSet{topic: {0: {}}})
		return err == nil && c.describe(topic).Partitions[0].Leader == leader
	})
}
