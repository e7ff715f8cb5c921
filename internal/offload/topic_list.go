package offload

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
	"github.com/batchfit/batchfit/protocol"
)

// chunkPlace finds a chunk of a known object. An upload that moved to another partition has left chunks in both.
type chunkPlace struct {
	partition      int32
	size, position int
}

// List reads the whole topic, since Kafka cannot fetch keys alone.
func (t *topicStore) List(ctx context.Context, cluster string, visit func(Listed) error) error {
	m, err := t.topic.Refresh(ctx)
	if errors.Is(err, kerr.UnknownTopicOrPartition) { // nothing was written yet
		return nil
	}
	found := listing{}
	if err == nil {
		err = holding(ctx, t.reads, func() error {
			return t.topic.Scan(ctx, m, fetchBytes, func(partition int32, batch []byte) error { return found.add(cluster, partition, batch) })
		})
	}
	if err != nil {
		return t.explain("listing", err)
	}
	for _, object := range found {
		if err := visit(*object); err != nil {
			return err
		}
	}
	return nil
}

// holdsChunk reports whether the topic has a chunk or a chunk's tombstone. It fails if the topic seems to be an application's.
func (t *topicStore) holdsChunk(ctx context.Context, m *topicclient.Metadata) (bool, error) {
	if err := t.checkRecords(ctx); err != nil {
		return false, err
	}
	errFound := errors.New("found a chunk")
	err := t.topic.Scan(ctx, m, fetchBytes, func(_ int32, batch []byte) error {
		records, _ := topicclient.Records(batch) // what cannot be read is no chunk
		for _, record := range records {
			if isStoreKey(record.Key) {
				return errFound
			}
		}
		return nil
	})
	if errors.Is(err, errFound) {
		return true, nil
	}
	return false, err
}

// listing has the objects with a chunk that no tombstone follows.
type listing map[stub.Object]*Listed

func (l listing) add(cluster string, partition int32, batch []byte) error {
	records, err := topicclient.Records(batch)
	for _, record := range records {
		key, ok := parseChunkKey(record.Key)
		if !ok || key.object.Cluster != cluster {
			continue
		}
		object, place := l[key.object], chunkPlace{partition, key.size, key.position}
		if object == nil {
			object = &Listed{Object: key.object, chunks: map[chunkPlace]int{}}
			l[key.object] = object
		}
		object.Size += int64(len(record.Value) - object.chunks[place])
		if record.Value == nil {
			delete(object.chunks, place)
		} else if object.chunks[place] = len(record.Value); record.Timestamp.After(object.WrittenAt) {
			object.WrittenAt = record.Timestamp
		}
		if len(object.chunks) == 0 {
			delete(l, key.object)
		}
	}
	return err
}

// Delete writes tombstones. The chunks can be read until the log cleaner has removed them.
func (t *topicStore) Delete(ctx context.Context, objects []Listed) error {
	keys := map[int32][][]byte{}
	for _, object := range objects {
		for place := range object.chunks {
			keys[place.partition] = append(keys[place.partition], chunkKey{object.Object, place.size, place.position}.encode())
		}
	}
	for partition, keys := range keys {
		if err := t.writeTombstones(ctx, partition, keys); err != nil {
			return t.explain("deleting from", err)
		}
	}
	return nil
}

func (t *topicStore) writeTombstones(ctx context.Context, partition int32, keys [][]byte) error {
	m, err := t.topic.Metadata(ctx)
	for err == nil && len(keys) > 0 {
		count, bytes := 1, protocol.BatchOverhead+recordOverhead+len(keys[0])
		for ; count < len(keys) && bytes+recordOverhead+len(keys[count]) <= int(t.batchBytes.Load()); count++ {
			bytes += recordOverhead + len(keys[count])
		}
		_, err = t.produce(ctx, m.ID, partition, bytes, func(dst []byte) []byte { return appendBatch(dst, time.Now(), nil, keys[:count]...) })
		if err == nil {
			keys = keys[count:]
		} else if t.shrinkAfter(err, bytes) && count > 1 {
			err = nil
		}
	}
	return err
}
