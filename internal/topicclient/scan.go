package topicclient

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/protocol"
)

// ErrRecreated is for a topic that was deleted and created again in the middle of a task.
var ErrRecreated = errors.New("the topic was deleted and created again meanwhile")

var decompressor = sync.OnceValue(func() kgo.Decompressor { return kgo.DefaultDecompressor() })

// LastOffset returns the last offset that a batch or message spans, also once compaction has removed its record.
func LastOffset(batch []byte) int64 {
	const lastOffsetDeltaAt = 23
	if stub.IsMessage(batch) || len(batch) < protocol.BatchOverhead {
		return stub.Offset(batch)
	}
	return stub.Offset(batch) + int64(int32(binary.BigEndian.Uint32(batch[lastOffsetDeltaAt:])))
}

// Batches yields the whole batches of a Fetch response that reach an offset.
func Batches(fetched []byte, from int64) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for batch, rest := stub.NextBatch(fetched); batch != nil; batch, rest = stub.NextBatch(rest) {
			if LastOffset(batch) >= from && !yield(batch) {
				return
			}
		}
	}
}

// Records decodes a batch in any format, whatever compaction has left of it. A control batch has none.
func Records(batch []byte) ([]*kgo.Record, error) {
	fetched, _ := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{}, &kmsg.FetchResponseTopicPartition{RecordBatches: batch}, decompressor(), nil)
	return fetched.Records, fetched.Err
}

// Scan visits every batch of every partition, those of aborted and open transactions too, up to the end that the partition
// has when its turn comes. It fails if it cannot show that it has, or if the topic is no longer the one that was described.
func (t *Topic) Scan(ctx context.Context, described *Metadata, fetchBytes int32, visit func(partition int32, batch []byte) error) error {
	for partition := int32(0); ; partition++ {
		latest, err := t.Metadata(ctx) // it can have more partitions by now
		if err != nil || !latest.Has(partition) && !described.Has(partition) {
			return err
		}
		if err := t.scanPartition(ctx, described, partition, fetchBytes, func(batch []byte) error { return visit(partition, batch) }); err != nil {
			return fmt.Errorf("partition %d: %w", partition, err)
		}
	}
}

func (t *Topic) scanPartition(ctx context.Context, described *Metadata, partition, fetchBytes int32, visit func(batch []byte) error) error {
	retry := func(attempt func(*Metadata) error) error {
		return t.Retry(ctx, func(m *Metadata) error {
			if m.ID != described.ID || m.ClusterID != described.ClusterID {
				return Final(ErrRecreated)
			}
			return attempt(m)
		})
	}
	var next, end int64
	err := retry(func(m *Metadata) (err error) {
		if next, err = t.Start(ctx, m, partition); err != nil {
			return err
		}
		if end, err = t.End(ctx, m, partition); err != nil {
			return err
		}
		return t.Confirm(ctx, m, partition)
	})
	for err == nil && next < end {
		err = retry(func(m *Metadata) error {
			from := next
			fetched, err := t.Fetch(ctx, m, partition, from, fetchBytes)
			if errors.Is(err, kerr.OffsetOutOfRange) { // retention may have overtaken the scan
				start, failure := t.Start(ctx, m, partition)
				if next = max(next, start); failure != nil || next > from {
					return failure
				}
			}
			if err != nil {
				return err
			}
			for batch := range Batches(fetched, from) {
				if err := visit(batch); err != nil {
					return Final(err)
				}
				next = LastOffset(batch) + 1
			}
			if next <= from {
				return fmt.Errorf("offset %d is below the log's end, %d, but not yet readable; are its replicas in sync?", from, end)
			}
			return nil
		})
	}
	return err
}
