//go:build integration

package integration

import (
	"bytes"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// This file has what the tests of offload with real clients share.

// overDefaultLimit is the size from which these tests' records do not fit a topic with Kafka's default limit.
const overDefaultLimit = 2_000_000

var storeKinds = []string{"folder", "topic", "S3"}

// storeOf returns the --offload value of a new, empty store.
func storeOf(t testing.TB, kind string) string {
	t.Helper()
	switch kind {
	case "topic":
		return fmt.Sprint("kafka://store-", topicsMade.Add(1))
	case "S3":
		return newBucket(t)
	}
	return filepath.Join(t.TempDir(), "store")
}

func offloadTo(store string) proxytest.Setting { return func(c *config.Config) { c.Offload = store } }

// filesIn returns the paths of the objects in a folder store.
func filesIn(t testing.TB, folder string) (paths []string) {
	t.Helper()
	k.Must(t, filepath.WalkDir(folder, func(path string, entry fs.DirEntry, err error) error {
		if _, named := stub.ParseObject(strings.TrimPrefix(path, folder+"/")); err == nil && named && !entry.IsDir() {
			paths = append(paths, path)
		}
		return err
	}))
	return paths
}

// amongSmall returns a line of each size, with ten small ones before, between and after them.
func amongSmall(sizes ...int) [][]byte {
	values := lines(0, 10, 1000)
	for _, size := range sizes {
		values = append(values, line(len(values), size))
		values = append(values, lines(len(values), 10, 1000)...)
	}
	return values
}

// thinned puts 300 dots in each 1000 bytes of the values, as some clients send a batch uncompressed unless that saves something.
func thinned(values [][]byte) [][]byte {
	dots := bytes.Repeat([]byte("."), 300)
	for _, value := range values {
		for at := 700; at < len(value); at += 1000 {
			copy(value[at:], dots)
		}
	}
	return values
}

// largeProducer returns an idempotent franz-go producer that takes any record which can be offloaded.
func (c cluster) largeProducer(address string, options ...kgo.Opt) *kgo.Client {
	c.t.Helper()
	return c.client(address, slices.Concat(largeBatches(), []kgo.Opt{kgo.ProducerBatchMaxBytes(100 << 20), kgo.StopProducerOnDataLossDetected()}, options)...)
}

// write has a largeProducer send values to partition 0.
func (c cluster) write(address, topic string, values [][]byte) {
	c.t.Helper()
	producer := c.largeProducer(address)
	defer producer.Close()
	k.Must(c.t, producer.ProduceSync(c.ctx(), toRecords(topic, 0, values)...).FirstErr())
}

func isStub(r *kgo.Record) bool {
	return len(r.Headers) > 0 && r.Headers[len(r.Headers)-1].Key == stub.HeaderKey
}

// wantStubs reads partition 0 straight from the broker. It must hold the values, with a stub for each large one.
func (c cluster) wantStubs(topic string, values [][]byte) (stubs []*kgo.Record) {
	c.t.Helper()
	stored := c.read(topic, 0)
	k.Equal(c.t, "records stored", len(stored), len(values))
	for i, r := range stored {
		large := len(values[i]) >= overDefaultLimit
		k.Equal(c.t, fmt.Sprintf("record %d is a stub", i), isStub(r), large)
		k.Equal(c.t, fmt.Sprintf("record %d is stored as it was sent", i), bytes.Equal(r.Value, values[i]), !large)
		if large {
			stubs = append(stubs, r)
		}
	}
	return stubs
}
