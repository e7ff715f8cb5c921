package offload

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/topicclient"
	"github.com/batchfit/batchfit/protocol"
)

var someObject = stub.Object{Cluster: "cluster", Topic: "events", Name: "n0123456789abcdef0123456789abcdef"}

func chunkOf(value []byte, from, to int) []byte {
	return appendBatch(nil, time.UnixMilli(1), value[from:to], chunkKey{someObject, len(value), from}.encode())
}

func TestAssemblyIsCompleteExactlyWhenEveryByteHasCome(t *testing.T) {
	value := []byte("abcdefghijklmnopqrstuvwx")
	rapid.Check(t, func(t *rapid.T) {
		a := assembly{stub: &stub.Stub{Object: someObject, Size: len(value)}, dst: make([]byte, len(value))}
		for range rapid.IntRange(1, 20).Draw(t, "chunks") {
			from := rapid.IntRange(0, len(value)).Draw(t, "from")
			if found, err := a.add(chunkOf(value, from, rapid.IntRange(from, len(value)).Draw(t, "to"))); !found || err != nil {
				t.Fatalf("found: %t, error: %v", found, err)
			}
			if a.complete() != bytes.Equal(a.dst, value) {
				t.Fatalf("complete is %t with %q", a.complete(), a.dst)
			}
		}
	})
}

func TestChunkThatFailsItsChecksumLeavesTheObjectInDoubt(t *testing.T) {
	a, batch := assembly{stub: &stub.Stub{Object: someObject, Size: 5}, dst: make([]byte, 5)}, chunkOf([]byte("value"), 0, 5)
	batch[len(batch)-2]++
	if _, err := a.add(batch); err == nil || errors.Is(err, ErrMissing) {
		t.Errorf("got %v", err)
	}
}

// FuzzStoredChunks gives the readers of a store topic any bytes, with the checksums made right.
func FuzzStoredChunks(f *testing.F) {
	value := []byte("the value of a record")
	key := chunkKey{someObject, len(value), 0}.encode()
	f.Add(slices.Concat(chunkOf(value, 0, 4), chunkOf(value, 9, len(value)), chunkOf(value, 4, 9)))
	f.Add(slices.Concat(chunkOf(value, 0, 4), appendBatch(nil, time.UnixMilli(1), nil, key, key)))
	f.Add(appendBatch(nil, time.UnixMilli(1), value, chunkKey{someObject, len(value), 3}.encode()))
	f.Add(k.Batch{Magic: 2, Codec: int8(protocol.Snappy), Records: []k.Record{{Key: key, Value: value}}}.Encode())
	f.Add(k.Batch{Magic: 1, Records: []k.Record{{Key: key, Value: value}}}.Encode())
	f.Fuzz(func(t *testing.T, fetched []byte) {
		// Two destinations that differ in every byte agree only where they were written to.
		s, found := &stub.Stub{Object: someObject, Size: len(value)}, listing{}
		a, b := assembly{stub: s, dst: make([]byte, s.Size)}, assembly{stub: s, dst: bytes.Repeat([]byte{1}, s.Size)}
		for batch := range topicclient.Batches(slices.Clone(fetched), 0) {
			if !stub.IsMessage(batch) && len(batch) >= protocol.BatchOverhead {
				batch = k.Seal(batch)
			}
			_, _ = a.add(batch)
			_, _ = b.add(batch)
			_ = found.add(someObject.Cluster, 0, batch)
		}
		k.Equal(t, "complete", a.complete(), bytes.Equal(a.dst, b.dst))
		for object, listed := range found {
			if _, ok := stub.ParseObject(object.Path()); !ok || object.Cluster != someObject.Cluster || listed.Size < 0 {
				t.Errorf("listed %+v", listed)
			}
		}
	})
}
