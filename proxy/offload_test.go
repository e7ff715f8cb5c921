package proxy_test

import (
	"context"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func offloadTo(store string) proxytest.Setting { return func(c *config.Config) { c.Offload = store } }

// objectsIn returns the paths of a folder store's objects.
func objectsIn(t *testing.T, folder string) (paths []string) {
	t.Helper()
	k.Must(t, fs.WalkDir(os.DirFS(folder), ".", func(path string, _ fs.DirEntry, err error) error {
		if _, isObject := stub.ParseObject(path); isObject {
			paths = append(paths, filepath.Join(folder, path))
		}
		return err
	}))
	return paths
}

func objectAt(t *testing.T, uri []byte) []byte {
	t.Helper()
	parsed, err := url.Parse(string(uri))
	k.Must(t, err)
	object, err := os.ReadFile(parsed.Path)
	k.Must(t, err)
	return object
}

func consumeAll(t *testing.T, address string, n int) (records []*kgo.Record) {
	t.Helper()
	consumer, err := kgo.NewClient(kgo.SeedBrokers(address), kgo.ConsumeTopics(topic))
	k.Must(t, err)
	defer consumer.Close()
	ctx, cancel := context.WithTimeout(t.Context(), k.Patience)
	defer cancel()
	for len(records) < n {
		fetches := consumer.PollFetches(ctx)
		k.Must(t, fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records
}

func TestOffloadedRecordsComeBackAsTheyWereSent(t *testing.T) {
	codecs := []kgo.CompressionCodec{kgo.NoCompression(), kgo.GzipCompression(), kgo.SnappyCompression(), kgo.Lz4Compression(), kgo.ZstdCompression()}
	for number, codec := range codecs {
		t.Run(k.Codecs[number], func(t *testing.T) {
			t.Parallel()
			cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, topic), kfake.BrokerConfigs(map[string]string{"message.max.bytes": "50000"}))
			k.Must(t, err)
			defer cluster.Close()
			folder := t.TempDir()
			p := proxytest.Start(t, cluster.ListenAddrs()[0], offloadTo(folder))
			producer, err := kgo.NewClient(kgo.SeedBrokers(p.Addr()), kgo.DefaultProduceTopic(topic), kgo.ProducerBatchCompression(codec))
			k.Must(t, err)
			defer producer.Close()

			var sent []*kgo.Record
			for i, r := range k.Noise(1, 300, 1000) {
				if i%100 == 7 {
					r = k.Noise(uint64(i), 1, 200_000)[0]
					clear(r.Value[:50_000]) // or the client would send it uncompressed
				}
				sent = append(sent, &kgo.Record{
					Key: fmt.Append(nil, i), Value: r.Value, Timestamp: time.UnixMilli(1_700_000_000_000 + int64(i)),
					Headers: []kgo.RecordHeader{{Key: "b", Value: []byte("1")}, {Key: "a"}, {Key: "b", Value: []byte{}}},
				})
			}
			k.Must(t, producer.ProduceSync(t.Context(), sent...).FirstErr())

			for i, got := range consumeAll(t, p.Addr(), len(sent)) {
				want := sent[i]
				if !slices.Equal(got.Value, want.Value) || string(got.Key) != string(want.Key) || !reflect.DeepEqual(got.Headers, want.Headers) ||
					!got.Timestamp.Equal(want.Timestamp) || got.Offset != want.Offset || got.ProducerID != want.ProducerID {
					t.Fatalf("record %d differs", i)
				}
			}
			stubs := slices.DeleteFunc(consumeAll(t, cluster.ListenAddrs()[0], len(sent)), func(r *kgo.Record) bool { return len(r.Headers) == 3 })
			k.Equal(t, "stubs", len(stubs), 3)
			k.SameValues(t, [][]byte{objectAt(t, stubs[0].Value)}, [][]byte{sent[7].Value})
			k.Equal(t, "objects", len(objectsIn(t, folder)), 3)
			k.Equal(t, "a batch was offloaded", p.Batches("offloaded") > 0, true)
		})
	}
}
