package offload

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/semaphore"

	"github.com/batchfit/batchfit/internal/topicclient"
)

// These make up MaxBufferBytes. A write takes a batch and the client's copy of it. A read takes a response, and a batch more
// if the topic compresses.
const (
	mostWrites = 7
	mostReads  = 6
	fetchBytes = 2 * largestBatch

	_ = uint(MaxBufferBytes - mostWrites*2*largestBatch - mostReads*(fetchBytes+largestBatch))
)

// topicStore keeps each object as chunks in one partition of a compacted topic.
type topicStore struct {
	topic *topicclient.Topic
	log   zerolog.Logger
	// writes and reads count the requests in flight.
	writes, reads *semaphore.Weighted
	// batchBytes is the size of a full chunk's batch. It follows max.message.bytes, and falls when a batch is too large.
	batchBytes atomic.Int64

	// approval is nil until the topic has been found fit to write to.
	approval  atomic.Pointer[approval]
	approving *semaphore.Weighted
	// warnUnchecked logs that the topic configs cannot be read.
	warnUnchecked sync.Once

	mu sync.Mutex
	// turns lets one upload at a time write to a partition, so that a reader fetches few chunks of other objects.
	turns map[int32]*semaphore.Weighted
}

func openTopic(name string, service func() ([]kgo.Opt, error), log zerolog.Logger) (*topicStore, error) {
	options, err := service()
	if err != nil {
		return nil, err
	}
	// A response is larger than was asked for only if its first batch is, which no chunk's is.
	const largestResponse = fetchBytes + largestBatch
	client, err := topicclient.NewClient(slices.Concat(options, []kgo.Opt{kgo.FetchMaxBytes(fetchBytes), kgo.BrokerMaxReadBytes(largestResponse)})...)
	if err != nil {
		return nil, err
	}
	t := &topicStore{
		topic: topicclient.New(client, name), log: log, turns: map[int32]*semaphore.Weighted{},
		writes: semaphore.NewWeighted(mostWrites), reads: semaphore.NewWeighted(mostReads), approving: semaphore.NewWeighted(1),
	}
	t.batchBytes.Store(assumedLimit)
	return t, nil
}

func (t *topicStore) URI() string { return "kafka://" + t.topic.Name + "/" }
func (t *topicStore) Close()      { t.topic.Client.Close() }

// holding calls do with one unit of a semaphore.
func holding(ctx context.Context, units *semaphore.Weighted, do func() error) error {
	if err := units.Acquire(ctx, 1); err != nil {
		return err
	}
	defer units.Release(1)
	return do()
}

// explain names what failed, and the likely remedy. It returns nil for nil.
func (t *topicStore) explain(doing string, err error) error {
	if errors.Is(err, ErrMissing) {
		return err
	}
	return topicclient.Explain(fmt.Sprintf("%s the store's topic %s", doing, t.topic.Name), err, "the proxy's own account needs READ and WRITE on it, and CREATE if it is missing")
}
