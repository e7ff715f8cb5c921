package offload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// firstChunkBytes keeps the first chunk small. It is all that is read to learn whether an object is there.
	firstChunkBytes = 1 << 10
	// smallestChunk is the least that is worth a batch.
	smallestChunk = 256
	// uploadWindow is how many chunks of an object are in flight.
	uploadWindow = 4
)

// errUnanswered marks a Produce request without a response. Its batch may yet be appended, after any resend. Compaction would
// then keep that copy, outside the offsets that the stub names. So the key is never sent to that partition again.
var errUnanswered = errors.New("no response from the leader")

func (t *topicStore) Put(ctx context.Context, s *stub.Stub, value []byte) error {
	topicID, err := t.approve(ctx)
	if err != nil {
		return t.explain("preparing", err)
	}
	const mostPartitions = 3
	for tried := []int32(nil); len(tried) < mostPartitions; {
		partition, turn, noTurn := t.takeTurn(ctx, tried)
		if noTurn != nil {
			err = cmp.Or(err, noTurn)
			break
		}
		u := upload{store: t, topicID: topicID, object: s.Object, value: value, chunks: stub.Chunks{Partition: partition}}
		err = u.run(ctx)
		turn.Release(1)
		if err == nil {
			s.Chunks = u.chunks
			return nil
		} else if ctx.Err() != nil || !errors.Is(err, errUnanswered) && !kerr.IsRetriable(err) || errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.UnknownTopicID) {
			break
		}
		tried = append(tried, partition)
		_, _ = t.topic.Refresh(ctx) // if it fails, so will the upload
	}
	t.approval.Store(&approval{topicID: topicID}) // the next call looks whether the topic is still there
	return t.explain("writing to", err)
}

// takeTurn chooses a partition that was not tried. It prefers one that has a leader which was not tried, then an idle one.
func (t *topicStore) takeTurn(ctx context.Context, tried []int32) (int32, *semaphore.Weighted, error) {
	m, err := t.topic.Metadata(ctx)
	if err != nil {
		return 0, nil, err
	}
	var good, doubtful []int32
	for _, i := range rand.Perm(len(m.Partitions)) {
		switch partition := int32(i); {
		case slices.Contains(tried, partition):
		case m.Leader(partition) < 0 || slices.ContainsFunc(tried, func(p int32) bool { return m.Leader(p) == m.Leader(partition) }):
			doubtful = append(doubtful, partition)
		default:
			good = append(good, partition)
		}
	}
	if len(good) == 0 {
		good = doubtful
	}
	if len(good) == 0 {
		return 0, nil, kerr.LeaderNotAvailable
	}
	for _, partition := range good {
		if turn := t.turnOf(partition); turn.TryAcquire(1) {
			return partition, turn, nil
		}
	}
	turn := t.turnOf(good[0])
	return good[0], turn, turn.Acquire(ctx, 1)
}

func (t *topicStore) turnOf(partition int32) *semaphore.Weighted {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.turns[partition] == nil {
		t.turns[partition] = semaphore.NewWeighted(1)
	}
	return t.turns[partition]
}

// produce appends the batch that encode appends to a buffer of so many bytes. It resends after a retriable error code, even
// one that leaves open whether the batch was appended: the broker has then finished with it, so a copy can only lie before
// the one that is acknowledged, and compaction keeps the later.
func (t *topicStore) produce(ctx context.Context, topicID [16]byte, partition int32, bytes int, encode func([]byte) []byte) (offset int64, err error) {
	err = t.topic.Retry(ctx, func(m *topicclient.Metadata) error {
		if m.ID != topicID {
			return topicclient.Final(topicclient.ErrRecreated)
		}
		return holding(ctx, t.writes, func() (err error) {
			batch := buffer.Get(bytes)
			defer batch.Release()
			var responded bool
			if offset, responded, err = t.topic.Produce(ctx, m, partition, encode(batch.B)); !responded {
				return topicclient.Final(fmt.Errorf("%w: %w", errUnanswered, err))
			}
			return err
		})
	})
	return offset, err
}

// shrinkAfter reports whether a batch of so many bytes was too large, and then makes later ones smaller.
func (t *topicStore) shrinkAfter(err error, bytes int) bool {
	if !errors.Is(err, kerr.MessageTooLarge) && !errors.Is(err, kerr.RecordListTooLarge) {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.batchBytes.Store(min(t.batchBytes.Load(), int64(bytes)*2/3))
	return true
}

// upload writes one object to one partition.
type upload struct {
	store   *topicStore
	topicID [16]byte
	object  stub.Object
	value   []byte
	// overhead is the most that a chunk's batch takes beside its value.
	overhead int

	mu     sync.Mutex
	chunks stub.Chunks
}

func (u *upload) run(ctx context.Context) error {
	size := len(u.value)
	u.overhead = protocol.BatchOverhead + recordOverhead + len(chunkKey{u.object, size, size}.encode())
	// The first chunk goes alone, so that it has the first offset, and a stale leader costs little.
	next := min(size, firstChunkBytes)
	if err := u.write(ctx, 0, next); err != nil {
		return err
	}
	writers, writing := errgroup.WithContext(ctx)
	writers.SetLimit(uploadWindow)
	for next < size && writing.Err() == nil {
		from, to := next, min(size, next+u.chunkBytes())
		writers.Go(func() error { return u.write(writing, from, to) })
		next = to
	}
	if err := writers.Wait(); err != nil || next == size {
		return err
	}
	return ctx.Err()
}

func (u *upload) chunkBytes() int {
	return max(int(u.store.batchBytes.Load())-u.overhead, smallestChunk)
}

// write stores a part of the value, in as many chunks as the topic's limit takes.
func (u *upload) write(ctx context.Context, from, to int) error {
	for {
		value := u.value[from:min(to, from+u.chunkBytes())]
		if value == nil {
			value = []byte{} // a null would be a tombstone
		}
		key, bytes := chunkKey{u.object, len(u.value), from}.encode(), u.overhead+len(value)
		offset, err := u.store.produce(ctx, u.topicID, u.chunks.Partition, bytes, func(dst []byte) []byte { return appendBatch(dst, time.Now(), value, key) })
		switch tooLarge := u.store.shrinkAfter(err, bytes); {
		case tooLarge && len(value) > smallestChunk:
			continue
		case tooLarge:
			return fmt.Errorf("not even a batch of %d bytes fits; raise its max.message.bytes: %w", bytes, err)
		case err != nil:
			return err
		}
		u.mu.Lock()
		if from == 0 {
			u.chunks.First = offset
		}
		u.chunks.Last = max(u.chunks.Last, offset)
		u.mu.Unlock()
		if from += len(value); from == to {
			return nil
		}
	}
}
