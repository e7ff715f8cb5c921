//go:build integration

package integration

import (
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
	"github.com/batchfit/batchfit/internal/testkit/reals3"
	st "github.com/batchfit/batchfit/internal/testkit/storetest"
	"github.com/batchfit/batchfit/internal/topicclient"
)

func (c cluster) openStore(t testing.TB, topic string) offload.Store {
	return st.Open(t, "kafka://"+topic, kgo.SeedBrokers(strings.Split(c.Addr(), ",")...))
}

// allowApp gives the secure cluster's user operations on a topic. The ACL takes effect after settle.
func (c cluster) allowApp(topic string, operations ...kadm.ACLOperation) {
	c.t.Helper()
	results, err := c.Admin.CreateACLs(c.ctx(), kadm.NewACLs().Allow("User:app").Operations(operations...).Topics(topic).ResourcePatternType(kadm.ACLPatternLiteral))
	k.Must(c.t, err)
	k.Must(c.t, results[0].Err)
}

func TestStoreTopicOnRealKafka(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		topic := fmt.Sprint("chunks-", topicsMade.Add(1))
		st.Run(t, func(t testing.TB) offload.Store { return c.openStore(t, topic) })

		store := c.openStore(t, topic)
		s := st.Put(t, store, st.NewTopic(), 5000)
		for _, offset := range []int64{s.Chunks.Last + 1, s.Chunks.Last + 2, math.MaxInt64} {
			forged := *s
			forged.Chunks.First, forged.Chunks.Last = offset, offset
			st.WantMissing(t, store, &forged)
		}
		s.Chunks.Partition = 99
		st.WantMissing(t, store, s)
	})
}

func TestStoreTopicThatCompressesAndHasALowLimit(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		store := c.openStore(t, c.topic("cleanup.policy=compact", "compression.type=snappy", "max.message.bytes=20000"))
		k.Must(t, st.Read(t.Context(), store, st.Put(t, store, st.NewTopic(), 200_000)))
	})
}

func TestStoreTopicKeepsObjectsThroughCleaningAndFreesDeletedOnes(t *testing.T) {
	t.Parallel()
	c, owner := newKafka(t), st.NewTopic()
	store := c.openStore(t, c.topic("cleanup.policy=compact", "segment.ms=100", "min.cleanable.dirty.ratio=0", "delete.retention.ms=0"))
	before, deleted, after := st.Put(t, store, owner, 2_500_000), st.Put(t, store, owner, 2_500_000), st.Put(t, store, owner, 2_500_000)
	k.Must(t, store.Delete(t.Context(), []offload.Listed{st.List(t, store, owner.ClusterID)[deleted.Object]}))
	k.Eventually(t, "the log cleaner has removed the chunks", func() bool {
		st.Put(t, store, st.NewTopic(), 1) // this closes a segment
		return errors.Is(store.Get(t.Context(), deleted, nil), offload.ErrMissing)
	})
	st.WantMissing(t, store, deleted)
	k.Must(t, errors.Join(st.Read(t.Context(), store, before), st.Read(t.Context(), store, after)))
	k.Equal(t, "objects", len(st.List(t, store, owner.ClusterID)), 2)
}

func TestStoreTopicFailsNoCallWhileItsLeaderMoves(t *testing.T) {
	t.Parallel()
	c := threeBrokers(t)
	topic := c.topic("cleanup.policy=compact", "min.insync.replicas=2", "max.message.bytes=20000")
	writer, reader := c.openStore(t, topic), c.openStore(t, topic)
	stubs := []*stub.Stub{st.Put(t, writer, st.NewTopic(), 100_000)}
	var moved atomic.Bool
	var writing sync.WaitGroup
	stop := func() {
		moved.Store(true)
		writing.Wait()
	}
	defer stop()
	writing.Go(func() {
		for last := false; !last; {
			last = moved.Load()
			value := st.Noise(100_000)
			s := st.StubOf(writer, st.NewTopic(), value)
			if err := errors.Join(writer.Put(t.Context(), s, value), st.Read(t.Context(), reader, s)); err != nil {
				t.Error(err)
				return
			}
			stubs = append(stubs, s)
		}
	})
	c.moveLeader(topic)
	c.moveLeader(topic)
	stop()
	for _, s := range stubs {
		k.Must(t, st.Read(t.Context(), reader, s))
	}
}

func TestStoreTopicNeedsOnlyReadWriteAndCreate(t *testing.T) {
	c := secureKafka(t)
	open := func(topic string) offload.Store {
		return st.Open(t, "kafka://"+topic, kgo.SeedBrokers(c.seed("SASL_PLAINTEXT")), kgo.SASL(plain.Auth{User: "app", Pass: password}.AsMechanism()))
	}
	allowed, writeOnly := fmt.Sprint("chunks-", topicsMade.Add(1)), c.topic("cleanup.policy=compact")
	c.allowApp(allowed, kadm.OpRead, kadm.OpWrite, kadm.OpCreate)
	settle()
	store := open(allowed)
	k.Must(t, st.Read(t.Context(), store, st.Put(t, store, st.NewTopic(), 2_500_000)))

	s := st.Put(t, c.openStore(t, writeOnly), st.NewTopic(), 10)
	for _, denied := range []offload.Store{open(writeOnly), open("hidden")} {
		st.WantDoubt(t, denied.Get(t.Context(), s, nil), "TOPIC_AUTHORIZATION_FAILED", "needs READ and WRITE")
		st.WantDoubt(t, denied.Put(t.Context(), st.StubOf(denied, st.NewTopic(), nil), nil), "needs READ and WRITE")
	}
}

func TestStoreBucketOnARealServer(t *testing.T) {
	t.Parallel()
	server, uri := sharedS3(t), newBucket(t)
	st.Run(t, func(t testing.TB) offload.Store { return st.Open(t, uri) })

	settings, store, value := config.Config{Offloading: config.Offloading{Offload: uri}}, st.Open(t, uri), st.Noise(5000)
	bucket, prefix := settings.OffloadBucket()
	s := st.StubOf(store, st.NewTopic(), value)
	k.Must(t, store.Put(t.Context(), s, value))
	object, err := server.Client.GetObject(t.Context(), &s3.GetObjectInput{Bucket: &bucket, Key: new(strings.TrimPrefix(s.URI(), "s3://"+bucket+"/"))})
	k.Must(t, err)
	defer object.Body.Close()
	stored, err := io.ReadAll(object.Body)
	k.Must(t, err)
	k.SameValues(t, [][]byte{stored}, [][]byte{value})

	st.WantDoubt(t, store.Put(t.Context(), st.StubOf(store, st.NewTopic(), value), st.Noise(len(value))), "SHA256Mismatch")
	st.WantDoubt(t, st.Open(t, "s3://no-such-bucket").Get(t.Context(), s, nil), "NoSuchBucket")

	warnings := func() string {
		result, err := offload.Check(t.Context(), &settings, nil)
		k.Must(t, err)
		return strings.Join(result.Warnings, "\n")
	}
	k.Equal(t, "warnings", warnings(), "")
	_, err = server.Client.PutBucketLifecycleConfiguration(t.Context(), &s3.PutBucketLifecycleConfigurationInput{Bucket: &bucket, LifecycleConfiguration: &types.BucketLifecycleConfiguration{
		Rules: []types.LifecycleRule{{ID: new("tidy"), Status: types.ExpirationStatusEnabled, Filter: &types.LifecycleRuleFilter{Prefix: &prefix}, Expiration: &types.LifecycleExpiration{Days: new(int32(7))}}},
	}})
	k.Must(t, err)
	k.Contains(t, warnings(), `"tidy"`, "deletes objects after 7 days")
	k.Equal(t, "objects that check left", len(st.List(t, store, "batchfit-check")), 0)

	_, err = commandLine{t, []string{"AWS_SECRET_ACCESS_KEY=not-" + reals3.SecretKey}}.try("check", "--brokers", newKafka(t).Addr(), "--offload", uri)
	st.WantDoubt(t, err, "SignatureDoesNotMatch", "check the AWS credentials")
}

// BenchmarkStoreTopic moves 20 MB in and out of a store topic, and in turn as one record of a topic whose limit was raised.
func BenchmarkStoreTopic(b *testing.B) {
	const size = 20_000_000
	for _, brokers := range []int{1, 3} {
		b.Run(fmt.Sprint("brokers=", brokers), func(b *testing.B) {
			kafka, err := realkafka.Start(realkafka.Options{Version: "4.4.0", Brokers: brokers})
			k.Must(b, err)
			defer kafka.Close()
			c, value, dst := cluster{kafka, b}, st.Noise(size), make([]byte, size)
			store, client := c.openStore(b, "chunks"), c.largeProducer(c.Addr(), kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()))
			raised := topicclient.New(client, c.topic(fmt.Sprint("max.message.bytes=", 2*size)))
			m, err := raised.Metadata(b.Context())
			k.Must(b, err)
			times := map[string][]time.Duration{}
			timed := func(name string, do func() error) {
				began := time.Now()
				k.Must(b, do())
				times[name] = append(times[name], time.Since(began))
			}
			for b.Loop() {
				s, record := st.StubOf(store, st.NewTopic(), value), &kgo.Record{Topic: raised.Name, Value: value}
				timed("put", func() error { return store.Put(b.Context(), s, value) })
				timed("get", func() error { return store.Get(b.Context(), s, dst) })
				timed("produce", func() error { return client.ProduceSync(b.Context(), record).FirstErr() })
				timed("fetch", func() error {
					fetched, err := raised.Fetch(b.Context(), m, 0, record.Offset, 1)
					records, undecoded := topicclient.Records(fetched)
					k.Equal(b, "records", len(records), 1)
					return errors.Join(err, undecoded)
				})
			}
			for name, all := range times {
				slices.Sort(all)
				b.ReportMetric(all[len(all)/2].Seconds()*1000, "ms/"+name)
			}
		})
	}
}
