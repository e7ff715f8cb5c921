package offload

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/twmb/franz-go/pkg/kerr"
	"golang.org/x/sync/errgroup"

	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
)

// downloadWindow is how many Fetch requests for an object are in flight.
const downloadWindow = 3

// Get reads the first and the last chunk before any other. A forged stub so costs two batches at most, unless it names
// offsets between which its object really lies.
func (t *topicStore) Get(ctx context.Context, s *stub.Stub, dst []byte) error {
	d := download{store: t, assembly: assembly{stub: s, dst: dst}}
	err := d.run(ctx)
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		err = fmt.Errorf("%w; check --offload and --brokers", err)
	}
	return t.explain("reading", err)
}

// download reads one object.
type download struct {
	store *topicStore
	assembly
}

func (d *download) run(ctx context.Context) error {
	first, last := d.stub.Chunks.First, d.stub.Chunks.Last
	if err := d.readChunk(ctx, first); err != nil || len(d.dst) == 0 {
		return err
	}
	if last > first {
		if err := d.readChunk(ctx, last); err != nil {
			return err
		}
	}
	// Runs of an even length waste least, as a response holds two full chunks.
	var readers errgroup.Group
	run := ((last-first-1)/(2*downloadWindow) + 1) * 2
	for next := first + 1; next < last; {
		from, end := next, next+min(run, last-next)
		readers.Go(func() error { return d.readRun(ctx, from, end) })
		next = end
	}
	if err := readers.Wait(); err != nil || d.complete() {
		return err
	}
	return fmt.Errorf("%w: some of its chunks are gone", ErrMissing)
}

// readChunk reads an offset that must have a chunk of the object.
func (d *download) readChunk(ctx context.Context, offset int64) error {
	return d.fetch(ctx, offset, 1, func(batch []byte) (more bool, err error) {
		found := false
		if stub.Offset(batch) == offset {
			found, err = d.add(batch)
		}
		if err == nil && !found {
			err = fmt.Errorf("%w: offset %d of partition %d has no chunk of it", ErrMissing, offset, d.stub.Chunks.Partition)
		}
		return false, err
	})
}

func (d *download) readRun(ctx context.Context, next, end int64) (err error) {
	for err == nil && next < end {
		maxBytes := int32(fetchBytes)
		if next == end-1 {
			maxBytes = 1
		}
		err = d.fetch(ctx, next, maxBytes, func(batch []byte) (more bool, err error) {
			if stub.Offset(batch) < end {
				_, err = d.add(batch)
			}
			next = min(topicclient.LastOffset(batch), end-1) + 1
			return next < end, err
		})
	}
	return err
}

// fetch visits at least one batch that reaches an offset, or fails.
func (d *download) fetch(ctx context.Context, offset int64, maxBytes int32, visit func(batch []byte) (more bool, err error)) error {
	topic, partition := d.store.topic, d.stub.Chunks.Partition
	return topic.Retry(ctx, func(m *topicclient.Metadata) error {
		if !m.Has(partition) {
			return d.missingIfConfirmed(ctx, m, fmt.Sprintf("the topic has no partition %d", partition))
		}
		err := holding(ctx, d.store.reads, func() error {
			fetched, err := topic.Fetch(ctx, m, partition, offset, maxBytes)
			if err != nil {
				return err
			}
			visited := false
			for batch := range topicclient.Batches(fetched, offset) {
				more, err := visit(batch)
				if visited = true; err != nil {
					return topicclient.Final(err)
				} else if !more {
					break
				}
			}
			if visited {
				return nil
			}
			// Either the log ends here, or a new leader's high watermark has yet to catch up. In that case it has the chunk,
			// so the offset after it is in range.
			if _, err = topic.Fetch(ctx, m, partition, min(offset, math.MaxInt64-1)+1, 1); err != nil {
				return err
			}
			return kerr.OffsetNotAvailable
		})
		if errors.Is(err, kerr.OffsetOutOfRange) {
			return d.missingIfConfirmed(ctx, m, fmt.Sprintf("partition %d has no offset %d", partition, offset))
		}
		return err
	})
}

func (d *download) missingIfConfirmed(ctx context.Context, m *topicclient.Metadata, why string) error {
	if err := d.store.topic.Confirm(ctx, m, d.stub.Chunks.Partition); err != nil {
		return err
	}
	return topicclient.Final(fmt.Errorf("%w: %s", ErrMissing, why))
}
