package offload_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	st "github.com/batchfit/batchfit/internal/testkit/storetest"
	"github.com/batchfit/batchfit/internal/topicclient"
)

const storeTopic, storeFlag = "store", "kafka://store"

type fakeCluster struct {
	*kfake.Cluster
	t testing.TB
}

func newCluster(t testing.TB, options ...kfake.Opt) fakeCluster {
	c, err := kfake.NewCluster(options...)
	k.Must(t, err)
	t.Cleanup(c.Close)
	return fakeCluster{c, t}
}

// withTopic makes a compacted store topic. Configs are names and values in turn.
func (c fakeCluster) withTopic(partitions int32, configs ...string) fakeCluster {
	all := map[string]string{"cleanup.policy": "compact"}
	for pair := range slices.Chunk(configs, 2) {
		all[pair[0]] = pair[1]
	}
	k.Must(c.t, c.CreateTopic(storeTopic, partitions, all))
	return c
}

func (c fakeCluster) seeds() kgo.Opt      { return kgo.SeedBrokers(c.ListenAddrs()...) }
func (c fakeCluster) open() offload.Store { return st.Open(c.t, storeFlag, c.seeds()) }

func (c fakeCluster) topic() (*topicclient.Topic, *topicclient.Metadata) {
	client, err := topicclient.NewClient(c.seeds())
	k.Must(c.t, err)
	c.t.Cleanup(client.Close)
	topic := topicclient.New(client, storeTopic)
	m, err := topic.Metadata(c.t.Context())
	k.Must(c.t, err)
	return topic, m
}

func (c fakeCluster) append(partition int32, batch []byte) {
	topic, m := c.topic()
	_, _, err := topic.Produce(c.t.Context(), m, partition, batch)
	k.Must(c.t, err)
}

func (c fakeCluster) fail(key kmsg.Key, err *kerr.Error) {
	c.Fault(kfake.Fault{Keys: []kmsg.Key{key}, Err: err, Count: -1})
}

func tryPut(ctx context.Context, store offload.Store, size int) error {
	value := st.Noise(size)
	return store.Put(ctx, st.StubOf(store, st.NewTopic(), value), value)
}

// briefly is for a call that would go on retrying.
func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestTopicBehavesAsAStore(t *testing.T) {
	c := newCluster(t)
	st.Run(t, func(t testing.TB) offload.Store { return st.Open(t, storeFlag, c.seeds()) })
}

func TestOpenDialsNothingAndADeadClusterIsUnreachable(t *testing.T) {
	c := newCluster(t)
	s := st.Put(t, c.open(), st.NewTopic(), 10)
	var dials atomic.Int32
	store := st.Open(t, storeFlag, c.seeds(), kgo.Dialer(func(context.Context, string, string) (net.Conn, error) {
		dials.Add(1)
		return nil, errors.New("no route")
	}))
	k.Equal(t, "dials", dials.Load(), 0)
	st.WantDoubt(t, store.Get(t.Context(), s, nil), "reading the store's topic store", "no route")
	st.WantDoubt(t, tryPut(t.Context(), store, 10), "no route")
}

func TestOnlyPutCreatesTheTopic(t *testing.T) {
	c := newCluster(t, kfake.AllowAutoTopicCreation())
	store := c.open()
	st.WantDoubt(t, store.Get(t.Context(), st.StubOf(store, st.NewTopic(), nil), nil), "UNKNOWN_TOPIC_OR_PARTITION")
	k.Equal(t, "listed", len(st.List(t, store, "cluster")), 0)
	k.Equal(t, "state", check(t, storeFlag, c.seeds()).State, "will be created")
	k.Equal(t, "the topic exists", c.TopicInfo(storeTopic) != nil, false)

	st.Put(t, store, st.NewTopic(), 10)
	topic, m := c.topic()
	configs, err := topicclient.Configs(t.Context(), topic.Client, storeTopic, "cleanup.policy", "retention.ms")
	k.Must(t, err)
	k.Equal(t, "policy and retention", configs["cleanup.policy"]+" "+configs["retention.ms"], "compact -1")
	k.Equal(t, "partitions and replicas", [2]int{len(m.Partitions), len(m.Partitions[0].Replicas)}, [2]int{8, 3})
}

func TestPutRejectsATopicThatWouldLoseObjects(t *testing.T) {
	for want, configs := range map[string][]string{
		"not compacted":          {"cleanup.policy", "delete", "retention.ms", "-1"},
		"retention would delete": {"cleanup.policy", "compact,delete", "retention.ms", "1000000"},
		"compact,delete, so":     {"cleanup.policy", "compact,delete", "retention.ms", "-1", "retention.bytes", "1000000"},
	} {
		c := newCluster(t).withTopic(1, configs...)
		st.WantDoubt(t, tryPut(t.Context(), c.open(), 10), want, "set cleanup.policy=compact")
		_, err := tryCheck(t, storeFlag, c.seeds())
		st.WantDoubt(t, err, want)
		k.Equal(t, "records", c.PartitionInfo(storeTopic, 0).HighWatermark, 0)
	}
	k.Must(t, tryPut(t.Context(), newCluster(t).withTopic(1, "cleanup.policy", "compact,delete", "retention.ms", "-1").open(), 10))
}

func TestPutRejectsAnApplicationsTopicButNotAStrayRecord(t *testing.T) {
	stray := k.Uncompressed([]k.Record{{Key: []byte("customer"), Value: []byte("x")}}).Encode()
	c := newCluster(t).withTopic(4)
	c.append(3, stray)
	st.WantDoubt(t, tryPut(t.Context(), c.open(), 10), "seems to be an application's")

	c = newCluster(t).withTopic(1)
	st.Put(t, c.open(), st.NewTopic(), 10)
	c.append(0, stray)
	k.Must(t, tryPut(t.Context(), c.open(), 10))
}

func TestChunksFitALowLimitWhetherOrNotItCanBeRead(t *testing.T) {
	for _, denied := range []bool{false, true} {
		c, topic := newCluster(t).withTopic(1, "max.message.bytes", "3000"), st.NewTopic()
		if denied {
			c.fail(kmsg.DescribeConfigs, kerr.TopicAuthorizationFailed)
		}
		store := c.open()
		k.Must(t, st.Read(t.Context(), store, st.Put(t, store, topic, 1_200_000)))
		pruner := c.open() // it has yet to learn the limit
		k.Must(t, pruner.Delete(t.Context(), slices.Collect(maps.Values(st.List(t, pruner, topic.ClusterID)))))
		k.Equal(t, "objects left", len(st.List(t, store, topic.ClusterID)), 0)
	}
	st.WantDoubt(t, tryPut(t.Context(), newCluster(t).withTopic(1, "max.message.bytes", "200").open(), 5000), "raise its max.message.bytes")
}

func TestObjectsOutlastCompactionUntilTheirTombstones(t *testing.T) {
	c, topic := newCluster(t).withTopic(1, "max.message.bytes", "20000"), st.NewTopic()
	store := c.open()
	before, deleted, after := st.Put(t, store, topic, 50_000), st.Put(t, store, topic, 50_000), st.Put(t, store, topic, 50_000)
	k.Must(t, store.Delete(t.Context(), []offload.Listed{st.List(t, store, topic.ClusterID)[deleted.Object]}))
	st.Put(t, store, topic, 1) // the last batch is not compacted
	c.Compact()
	st.WantMissing(t, store, deleted)
	k.Must(t, errors.Join(st.Read(t.Context(), store, before), st.Read(t.Context(), store, after)))
	k.Equal(t, "objects", len(st.List(t, store, topic.ClusterID)), 3)

	k.Must(t, c.DeleteRecords(storeTopic, 0, before.Chunks.First+1))
	st.WantMissing(t, store, before)
}

func TestChunkThatIsSentAgainAfterItWasAppendedOutlastsCompaction(t *testing.T) {
	c := newCluster(t).withTopic(1, "max.message.bytes", "20000")
	store, requests := c.open(), 0
	timeouts := c.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.RequestTimedOut, Count: 4, When: func(kmsg.Request) bool {
		requests++
		return requests%2 == 1
	}})
	s := st.Put(t, store, st.NewTopic(), 100_000)
	k.Equal(t, "chunks appended twice", timeouts.Hits(), 4)
	k.Must(t, st.Read(t.Context(), store, s))
	st.Put(t, store, st.NewTopic(), 1)
	c.Compact()
	k.Must(t, st.Read(t.Context(), store, s))
}

// loseSecondChunk closes the connection on an upload's second Produce request. The result appends that chunk late.
func loseSecondChunk(c fakeCluster) (appendLate func() (partition int32)) {
	lost, requests := make(chan kmsg.ProduceRequestTopicPartition, 1), 0
	c.ControlKey(kmsg.Produce.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		if requests++; requests != 2 {
			return nil, nil, false
		}
		entry := req.(*kmsg.ProduceRequest).Topics[0].Partitions[0]
		entry.Records = slices.Clone(entry.Records)
		lost <- entry
		return nil, errors.New("connection lost"), true
	})
	return func() int32 {
		entry := <-lost
		c.append(entry.Partition, entry.Records)
		return entry.Partition
	}
}

func TestChunkWithoutAResponseIsNeverSentToThatPartitionAgain(t *testing.T) {
	c, topic := newCluster(t).withTopic(2), st.NewTopic()
	store, appendLate := c.open(), loseSecondChunk(c)
	s := st.Put(t, store, topic, 5000)
	k.Equal(t, "the partition of the lost chunk", appendLate(), 1-s.Chunks.Partition)
	c.Compact()
	k.Must(t, st.Read(t.Context(), store, s))
	k.Must(t, store.Delete(t.Context(), []offload.Listed{st.List(t, store, topic.ClusterID)[s.Object]}))
	k.Equal(t, "objects left in either partition", len(st.List(t, store, topic.ClusterID)), 0)

	c = newCluster(t).withTopic(1)
	loseSecondChunk(c)
	st.WantDoubt(t, tryPut(t.Context(), c.open(), 5000), "no response from the leader")
}

func TestPutAndGetFollowALeader(t *testing.T) {
	c, topic := newCluster(t).withTopic(1), st.NewTopic()
	writer, reader := c.open(), c.open()
	for node := range int32(4) {
		k.Must(t, c.MoveTopicPartition(storeTopic, 0, node%3))
		k.Must(t, st.Read(t.Context(), reader, st.Put(t, writer, topic, 5000)))
	}
}

func TestTopicThatIsDeletedIsUnreachableUntilPutMakesItAgain(t *testing.T) {
	c := newCluster(t).withTopic(1)
	store := c.open()
	old := st.Put(t, store, st.NewTopic(), 5000)
	k.Must(t, c.DeleteTopic(storeTopic))
	st.WantDoubt(t, store.Get(briefly(t), old, nil))
	st.WantDoubt(t, tryPut(briefly(t), store, 10))
	k.Must(t, st.Read(t.Context(), store, st.Put(t, store, st.NewTopic(), 5000)))
	st.WantMissing(t, store, old)
}

func TestForgedOffsetsAreMissingAndCostFewFetches(t *testing.T) {
	c, topic := newCluster(t).withTopic(1, "max.message.bytes", "20000"), st.NewTopic()
	store := c.open()
	s, other := st.Put(t, store, topic, 100_000), st.Put(t, store, topic, 8_000_000)
	first, last, end := s.Chunks.First, s.Chunks.Last, other.Chunks.Last+1
	for _, chunks := range []stub.Chunks{
		{First: first, Last: math.MaxInt64}, {First: first, Last: end - 1}, {First: first, Last: end}, {First: first, Last: last - 1}, {First: first + 1, Last: last},
		{First: last + 1, Last: end - 1}, {First: end, Last: end}, {First: math.MaxInt64, Last: math.MaxInt64}, {Partition: 1, First: first, Last: last}, {Partition: math.MaxInt32},
	} {
		forged, fetches := *s, c.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Observe: true, Count: -1})
		forged.Chunks = chunks
		if err := store.Get(t.Context(), &forged, make([]byte, s.Size)); !errors.Is(err, offload.ErrMissing) || fetches.Hits() > 5 {
			t.Errorf("%+v gave %v after %d fetches", chunks, err, fetches.Hits())
		}
		fetches.Remove()
	}
}

// respondToFetches has every Fetch get an error code and no records, until the result is called.
func respondToFetches(c fakeCluster, code int16) (stop func()) {
	var stopped atomic.Bool
	c.ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		c.KeepControl()
		req, resp, entry := r.(*kmsg.FetchRequest), r.ResponseKind().(*kmsg.FetchResponse), kmsg.NewFetchResponseTopicPartition()
		entry.ErrorCode = code
		resp.Topics = []kmsg.FetchResponseTopic{{Topic: req.Topics[0].Topic, TopicID: req.Topics[0].TopicID, Partitions: []kmsg.FetchResponseTopicPartition{entry}}}
		return resp, nil, !stopped.Load()
	})
	return func() { stopped.Store(true) }
}

func TestLeaderThatLagsOrDeniesIsNoProofOfAMissingObject(t *testing.T) {
	for _, code := range []int16{0, kerr.OffsetNotAvailable.Code, kerr.TopicAuthorizationFailed.Code, kerr.KafkaStorageError.Code} {
		t.Run(fmt.Sprint(code), func(t *testing.T) {
			t.Parallel()
			c := newCluster(t).withTopic(1)
			store := c.open()
			s := st.Put(t, store, st.NewTopic(), 5000)
			stop := respondToFetches(c, code)
			st.WantDoubt(t, store.Get(briefly(t), s, make([]byte, s.Size)))
			stop()
			k.Must(t, st.Read(t.Context(), store, s))
		})
	}
}

func TestFormerLeaderThatLacksTheOffsetIsNoProofOfAMissingObject(t *testing.T) {
	c := newCluster(t).withTopic(1)
	k.Must(t, c.MoveTopicPartition(storeTopic, 0, 0))
	store := c.open()
	s := st.Put(t, store, st.NewTopic(), 5000)
	k.Must(t, c.MoveTopicPartition(storeTopic, 0, 1))
	cutOff := c.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Nodes: []int32{0}, Err: kerr.OffsetOutOfRange, Count: -1})
	k.Must(t, st.Read(t.Context(), store, s))
	k.Equal(t, "fetches from the former leader", cutOff.Hits(), 1)
}

// inFlight counts the requests of one API that are written and have no response yet.
type inFlight struct {
	key       kmsg.Key
	mu        sync.Mutex
	now, most int
}

func (f *inFlight) add(key int16, n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if key == f.key.Int16() {
		f.now += n
		f.most = max(f.most, f.now)
	}
}

func (f *inFlight) OnBrokerWrite(_ kgo.BrokerMetadata, key int16, _ int, _, _ time.Duration, _ error) {
	f.add(key, 1)
}

func (f *inFlight) OnBrokerRead(_ kgo.BrokerMetadata, key int16, _ int, _, _ time.Duration, _ error) {
	f.add(key, -1)
}

func TestRequestsOfAllCallsTogetherStayWithinTheBuffers(t *testing.T) {
	c, produces, fetches := newCluster(t).withTopic(16, "max.message.bytes", "20000"), &inFlight{key: kmsg.Produce}, &inFlight{key: kmsg.Fetch}
	store := st.Open(t, storeFlag, c.seeds(), kgo.WithHooks(produces, fetches))
	var calls sync.WaitGroup
	for range 40 {
		calls.Go(func() {
			value := st.Noise(200_000)
			s := st.StubOf(store, st.NewTopic(), value)
			if err := errors.Join(store.Put(t.Context(), s, value), st.Read(t.Context(), store, s)); err != nil {
				t.Error(err)
			} else if span := s.Chunks.Last - s.Chunks.First + 1; span != 12 {
				t.Errorf("12 chunks span %d offsets, so uploads were interleaved", span)
			}
		})
	}
	calls.Wait()
	if most := produces.most*(2<<20) + fetches.most*(3<<20); most > offload.MaxBufferBytes {
		t.Errorf("%d Produce and %d Fetch requests were in flight, which can take %d bytes", produces.most, fetches.most, most)
	}
}

func TestCheckTriesATopicAndWarnsOfItsConfigs(t *testing.T) {
	c := newCluster(t).withTopic(1, "min.insync.replicas", "2")
	k.Contains(t, check(t, storeFlag, c.seeds()).State, "writing was not tried")
	k.Equal(t, "records in a topic that had no chunk", c.PartitionInfo(storeTopic, 0).HighWatermark, 0)

	st.Put(t, c.open(), st.NewTopic(), 10)
	result := check(t, storeFlag, c.seeds())
	k.Contains(t, result.State, "works")
	wantWarnings(t, result)
	k.Equal(t, "the first chunk, and another with its tombstone", c.PartitionInfo(storeTopic, 0).HighWatermark, 3)
	k.Equal(t, "objects left", len(st.List(t, c.open(), "batchfit-check")), 0)

	c.fail(kmsg.DescribeConfigs, kerr.TopicAuthorizationFailed)
	wantWarnings(t, check(t, storeFlag, c.seeds()), "DESCRIBE_CONFIGS")
	c.fail(kmsg.Produce, kerr.TopicAuthorizationFailed)
	_, err := tryCheck(t, storeFlag, c.seeds())
	st.WantDoubt(t, err, "needs READ and WRITE")

	wantWarnings(t, check(t, storeFlag, newCluster(t).withTopic(1, "min.insync.replicas", "1").seeds()), "min.insync.replicas=1")
	wantWarnings(t, check(t, storeFlag, newCluster(t, kfake.NumBrokers(1)).seeds()), "replication factor of 1", "the store is gone")
}
