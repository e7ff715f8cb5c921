// Package storetest holds the behaviour that every store must have.
package storetest

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// Open opens the store that --offload would name, until the test ends. A topic needs the options of its client.
func Open(t testing.TB, flag string, options ...kgo.Opt) offload.Store {
	t.Helper()
	var cfg config.Config
	cfg.Offload = flag
	store, err := offload.Open(&cfg, func() ([]kgo.Opt, error) { return options, nil }, zerolog.Nop())
	k.Must(t, err)
	t.Cleanup(store.Close)
	return store
}

// NewTopic returns a topic of a cluster that no other test has.
func NewTopic() stub.Topic {
	return stub.Topic{ClusterID: rand.Text(), Name: "events", ID: [16]byte([]byte(rand.Text()))}
}

// Noise returns bytes that do not compress.
func Noise(size int) []byte {
	value := make([]byte, size)
	_, _ = rand.Read(value)
	return value
}

// StubOf returns the stub of a value that is yet to be put.
func StubOf(store offload.Store, topic stub.Topic, value []byte) *stub.Stub {
	return &stub.Stub{Store: store.URI(), Object: topic.NewObject(), Size: len(value), SHA256: sha256.Sum256(value)}
}

// Put stores noise of a size.
func Put(t testing.TB, store offload.Store, topic stub.Topic, size int) *stub.Stub {
	t.Helper()
	value := Noise(size)
	s := StubOf(store, topic, value)
	k.Must(t, store.Put(t.Context(), s, value))
	return s
}

// Read gets an object and checks its digest.
func Read(ctx context.Context, store offload.Store, s *stub.Stub) error {
	dst := make([]byte, s.Size)
	if err := store.Get(ctx, s, dst); err != nil {
		return err
	} else if sha256.Sum256(dst) != s.SHA256 {
		return errors.New("the bytes differ")
	}
	return store.Get(ctx, s, nil)
}

// WantMissing fails the test unless an object is missing, to a Get with and without a destination.
func WantMissing(t testing.TB, store offload.Store, s *stub.Stub) {
	t.Helper()
	for _, dst := range [][]byte{make([]byte, s.Size), nil} {
		if err := store.Get(t.Context(), s, dst); !errors.Is(err, offload.ErrMissing) {
			t.Fatalf("Get into %d bytes gave %v, want ErrMissing", len(dst), err)
		}
	}
}

// WantDoubt fails the test unless an error leaves open whether the object is there, and has the parts in its text.
func WantDoubt(t testing.TB, err error, parts ...string) {
	t.Helper()
	if err == nil || errors.Is(err, offload.ErrMissing) {
		t.Fatalf("got %v, want an error that is not ErrMissing", err)
	}
	k.Contains(t, err.Error(), parts...)
}

// List returns a cluster's objects.
func List(t testing.TB, store offload.Store, clusterID string) map[stub.Object]offload.Listed {
	t.Helper()
	found := map[stub.Object]offload.Listed{}
	k.Must(t, store.List(t.Context(), stub.ClusterFolder(clusterID), func(l offload.Listed) error {
		if _, twice := found[l.Object]; twice {
			t.Errorf("%s is listed twice", l.Path())
		}
		found[l.Object] = l
		return nil
	}))
	return found
}

// Run tests a store. Open returns a new handle on the same store each time, as another process would have.
func Run(t *testing.T, open func(testing.TB) offload.Store) {
	for _, behaviour := range []struct {
		name string
		test func(t *testing.T, writer, reader offload.Store)
	}{
		{"another process reads what was put", roundTrip},
		{"calls at once keep apart", concurrentCalls},
		{"an absent object or a wrong size is missing", missing},
		{"a cluster's objects are listed and deleted", listAndDelete},
		{"a cancelled call lets go of its bytes", cancelledCalls},
	} {
		t.Run(behaviour.name, func(t *testing.T) { behaviour.test(t, open(t), open(t)) })
	}
}

func roundTrip(t *testing.T, writer, reader offload.Store) {
	withID, byName := NewTopic(), stub.Topic{ClusterID: rand.Text(), Name: "no.id"}
	for _, size := range []int{0, 1, 1023, 1024, 1025, 1 << 20, 3_000_000, 9_000_001} {
		k.Must(t, Read(t.Context(), reader, Put(t, writer, withID, size)))
	}
	k.Must(t, Read(t.Context(), reader, Put(t, writer, byName, 5000)))
}

func concurrentCalls(t *testing.T, writer, reader offload.Store) {
	topic := NewTopic()
	var calls sync.WaitGroup
	for i := range 12 {
		calls.Go(func() {
			value, store := Noise(1_200_000+i), []offload.Store{writer, reader}[i%2]
			s := StubOf(store, topic, value)
			if err := errors.Join(store.Put(t.Context(), s, value), Read(t.Context(), reader, s)); err != nil {
				t.Error(err)
			}
		})
	}
	calls.Wait()
}

func missing(t *testing.T, writer, reader offload.Store) {
	topic := NewTopic()
	s := Put(t, writer, topic, 5000)
	absent, elsewhere, shorter, longer := *s, *s, *s, *s
	absent.Object, elsewhere.Object.Topic, shorter.Size, longer.Size = topic.NewObject(), "other", s.Size-1, s.Size+1
	for _, forged := range []*stub.Stub{&absent, &elsewhere, &shorter, &longer} {
		WantMissing(t, reader, forged)
	}
}

func listAndDelete(t *testing.T, writer, reader offload.Store) {
	topic, began := NewTopic(), time.Now()
	neighbour := stub.Topic{ClusterID: topic.ClusterID + "x", Name: topic.Name}
	k.Equal(t, "objects of a new cluster", len(List(t, reader, topic.ClusterID)), 0)
	kept, deleted, foreign := Put(t, writer, topic, 4000), Put(t, writer, topic, 2_500_000), Put(t, writer, neighbour, 10)
	listed := List(t, reader, topic.ClusterID)
	k.Equal(t, "objects", len(listed), 2)
	for _, s := range []*stub.Stub{kept, deleted} {
		k.Equal(t, "size", listed[s.Object].Size, int64(s.Size))
		if at := listed[s.Object].WrittenAt; at.Before(began.Add(-2*time.Second)) || at.After(time.Now().Add(2*time.Second)) {
			t.Errorf("written at %v, in a test that began at %v", at, began)
		}
	}
	stop := errors.New("enough")
	if err := reader.List(t.Context(), topic.ClusterID, func(offload.Listed) error { return stop }); !errors.Is(err, stop) {
		t.Errorf("List gave %v, want its visitor's error", err)
	}
	for range 2 {
		k.Must(t, reader.Delete(t.Context(), []offload.Listed{listed[deleted.Object]}))
	}
	left := List(t, writer, topic.ClusterID)
	k.Equal(t, "objects left", len(left), 1)
	k.Equal(t, "the one left", left[kept.Object].Object, kept.Object)
	k.Must(t, errors.Join(Read(t.Context(), writer, kept), Read(t.Context(), writer, foreign)))
}

// cancelledCalls overwrites the bytes as soon as a call returns, which the race detector sees if the store still uses them.
func cancelledCalls(t *testing.T, writer, reader offload.Store) {
	topic := NewTopic()
	stored, original := Put(t, writer, topic, 3_000_000), Noise(3_000_000)
	for _, after := range []time.Duration{0, time.Millisecond, 5 * time.Millisecond} {
		value := bytes.Clone(original)
		s := StubOf(writer, topic, value)
		ctx, cancel := context.WithTimeout(t.Context(), after)
		err := writer.Put(ctx, s, value)
		clear(value)
		cancel()
		if err == nil && after > 0 {
			k.Must(t, Read(t.Context(), reader, s))
		} else {
			WantDoubt(t, err)
		}

		ctx, cancel = context.WithTimeout(t.Context(), after)
		err = reader.Get(ctx, stored, value)
		digest := sha256.Sum256(value)
		clear(value)
		cancel()
		if err == nil && after > 0 {
			k.Equal(t, "digest", digest, stored.SHA256)
		} else {
			WantDoubt(t, err)
		}
	}
	k.Must(t, Read(t.Context(), reader, Put(t, writer, topic, 5000)))
}

// Record returns a stub as the proxy would write it. It must be produced alone to be one.
func Record(s *stub.Stub, topic string, partition int32) *kgo.Record {
	fields := s.For(protocol.Fields{Key: []byte("secret key of " + s.Object.Name)})
	record := &kgo.Record{Topic: topic, Partition: partition, Key: fields.Key, Value: fields.Value}
	for key, value := range fields.Headers() {
		record.Headers = append(record.Headers, kgo.RecordHeader{Key: string(key), Value: value})
	}
	return record
}
