package fetch_test

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/budget"
	"github.com/batchfit/batchfit/internal/fetch"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestMain(m *testing.M) { k.RunSeeded(m) }

const (
	storeURI           = "file:///store/"
	maxValue, maxBytes = 100_000, 250_000
)

var (
	events  = stub.Topic{ClusterID: "cluster", Name: "events", ID: [16]byte{1}}
	errDown = errors.New("the store is down")
)

// store is one in memory.
type store struct {
	offload.Store
	mu      sync.Mutex // guards the rest
	objects map[string][]byte
	// fails holds the errors of single objects, and under "" that of all.
	fails map[string]error
	// hangs holds the objects that it says it has, and does not send.
	hangs  map[string]bool
	opened []string
}

func (*store) URI() string { return storeURI }

func (s *store) set(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *store) Get(ctx context.Context, of *stub.Stub, dst []byte) (err error) {
	var hangs bool
	if s.set(func() { s.opened, hangs = append(s.opened, of.Object.Path()), s.hangs[of.Object.Path()] }); hangs && len(dst) > 0 {
		<-ctx.Done()
		return ctx.Err()
	}
	s.set(func() {
		value, found := s.objects[of.Object.Path()]
		if err = errors.Join(s.fails[""], s.fails[of.Object.Path()]); err == nil && (!found || len(value) != of.Size) {
			err = offload.ErrMissing
		}
		copy(dst, value)
	})
	return err
}

// memory notes the most that was held. If its spare bytes are negative, another response has overdrawn the pool.
type memory struct{ held, most, spare int }

func (m *memory) Take(n int) { m.held += n; m.most = max(m.most, m.held) }
func (m *memory) Give(n int) { m.held -= n }

func (m *memory) BeginAside(ctx context.Context, n int) error {
	if m.spare < 0 {
		<-ctx.Done()
		return ctx.Err()
	}
	m.Take(n)
	return nil
}

func (m *memory) TryBegin(n int) bool {
	if m.held+n <= m.spare {
		m.Take(n)
		return true
	}
	return false
}

// consumer is one connection, with its broker and its store.
type consumer struct {
	t        testing.TB
	ctx      context.Context
	shared   *fetch.Shared
	resolver *fetch.Resolver
	store    *store
	memory   memory
	version  int16
	terms    protocol.FetchTerms
	// topicID is what Metadata gives, and stored what a Fetch v4 does.
	topicID  [16]byte
	stored   map[int64][]byte
	asked    int
	observed []observe.Stub
}

func newConsumer(t testing.TB) *consumer {
	c := &consumer{t: t, ctx: t.Context(), version: 17, topicID: events.ID, stored: map[int64][]byte{}, store: &store{objects: map[string][]byte{}, fails: map[string]error{}}}
	c.terms, c.memory.spare = protocol.FetchTerms{MaxBytes: maxBytes}, 1<<30
	c.shared = &fetch.Shared{
		Store: &offload.Verified{Store: c.store, Observe: func(*observe.StoreRequest) {}}, Topics: limits.NewTable(), MaxValue: maxValue, Pool: budget.New(2 * maxBytes),
		Observe: func(s *observe.Stub) { c.observed = append(c.observed, *s) },
	}
	c.reconnect()
	return c
}

func (c *consumer) reconnect() {
	c.resolver = c.shared.NewResolver(limits.Broker{ClusterID: events.ClusterID, MetadataWithIDs: 12}, func(req kmsg.Request, resp kmsg.Response) error {
		switch c.asked++; resp := resp.(type) {
		case *kmsg.MetadataResponse:
			resp.Topics = []kmsg.MetadataResponseTopic{{Topic: &events.Name, TopicID: c.topicID}}
		case *kmsg.FetchResponse:
			offset := req.(*kmsg.FetchRequest).Topics[0].Partitions[0].FetchOffset
			resp.Topics = []kmsg.FetchResponseTopic{{Partitions: []kmsg.FetchResponseTopicPartition{{RecordBatches: c.stored[offset]}}}}
		}
		return nil
	})
}

// batch is one in a partition, and what a consumer is to get for it.
type batch struct {
	stored, want []byte
	object       string
}

func at(offset int64, b k.Batch) []byte {
	data := b.Encode()
	binary.BigEndian.PutUint64(data, uint64(offset))
	return data
}

func plain(offset int64, bytes int) batch {
	data := at(offset, k.Uncompressed(k.Noise(uint64(offset), 1, bytes)))
	return batch{stored: data, want: data}
}

func recordAt(offset int64, bytes int) k.Record {
	r := k.Noise(uint64(offset), 1, bytes)[0]
	r.Key, r.Headers = []byte("key"), []kmsg.Header{{Key: "b", Value: []byte("1")}, {Key: "a"}}
	return r
}

func stubOf(r k.Record, store, path string) k.Record {
	text := fmt.Appendf(nil, "v1 size=%d sha256=%x object=%s", len(r.Value), sha256.Sum256(r.Value), path)
	r.Value, r.Headers = []byte(store+path), append(slices.Clip(r.Headers), kmsg.Header{Key: stub.HeaderKey, Value: text})
	return r
}

func (c *consumer) offloaded(offset int64, bytes int) batch {
	return c.offloadedIn(events, storeURI, offset, bytes)
}

func (c *consumer) offloadedIn(topic stub.Topic, store string, offset int64, bytes int) batch {
	r, path := recordAt(offset, bytes), topic.NewObject().Path()
	c.store.objects[path] = r.Value
	producer := &k.Producer{ID: 9, Epoch: 2, Sequence: int32(offset), Transactional: true}
	codec := int8(offset % 5)
	if offset >= 100 {
		codec = k.None // an encoder for each of thousands of batches takes a minute under the race detector
	}
	return batch{
		stored: at(offset, k.Batch{Magic: 2, Codec: codec, Producer: producer, Records: []k.Record{stubOf(r, store, path)}}),
		want:   at(offset, k.Batch{Magic: 2, Producer: producer, Records: []k.Record{r}}), object: path,
	}
}

func stored(batches ...batch) (records []byte) {
	for _, b := range batches {
		records = append(records, b.stored...)
	}
	return records
}

func wanted(batches ...batch) (records []byte) {
	for _, b := range batches {
		records = append(records, b.want...)
	}
	return records
}

// pass takes a response through the resolver as a connection does.
func (c *consumer) pass(resp kmsg.Response) (frame []byte, err error) {
	resp.SetVersion(c.version)
	frame, c.observed, c.memory.held = k.ResponseFrame(1, resp), nil, 0
	request := &fetch.Request{Key: kmsg.Key(resp.Key()), Version: c.version, FetchTerms: c.terms}
	if !c.resolver.Needs(request, frame, &c.memory) {
		return frame, nil
	}
	response, err := c.resolver.Resolve(c.ctx, request, frame, &c.memory)
	if err != nil {
		return nil, err
	}
	defer response.Release()
	frame = slices.Concat(response.Parts...)
	k.Equal(c.t, "length", int(binary.BigEndian.Uint32(frame)), len(frame)-4)
	return frame, nil
}

// fetch returns what the consumer gets for the records of some partitions, and the length of that.
func (c *consumer) fetch(partitions ...[]byte) (got []kmsg.FetchResponseTopicPartition, length int) {
	c.t.Helper()
	topic := kmsg.FetchResponseTopic{Topic: events.Name, TopicID: events.ID}
	for i, records := range partitions {
		p := kmsg.NewFetchResponseTopicPartition()
		p.Partition, p.HighWatermark, p.RecordBatches = int32(i), 99, records
		p.AbortedTransactions = []kmsg.FetchResponseTopicPartitionAbortedTransaction{{ProducerID: 4, FirstOffset: 5}}
		topic.Partitions = append(topic.Partitions, p)
	}
	frame, err := c.pass(&kmsg.FetchResponse{Topics: []kmsg.FetchResponseTopic{topic}})
	k.Must(c.t, err)
	resp := kmsg.FetchResponse{Version: c.version}
	k.Must(c.t, protocol.DecodeResponse(frame, &resp))
	got = resp.Topics[0].Partitions
	k.Equal(c.t, "partitions", len(got), len(partitions))
	for _, p := range got {
		k.Equal(c.t, "offsets and aborted transactions are kept", p.HighWatermark == 99 && (c.version < 4 || len(p.AbortedTransactions) == 1), true)
	}
	return got, len(frame)
}

// wantFetched fetches one partition.
func (c *consumer) wantFetched(records, want []byte, code int16, results string) {
	c.t.Helper()
	got, _ := c.fetch(records)
	k.Equal(c.t, "results", c.results(), results)
	k.Equal(c.t, "error", got[0].ErrorCode, code)
	k.SameValues(c.t, [][]byte{got[0].RecordBatches}, [][]byte{want})
}

func (c *consumer) results() string {
	var results []string
	for _, s := range c.observed {
		results = append(results, fmt.Sprint(s.Offset, " ", s.Result))
	}
	return strings.Join(results, ", ")
}
