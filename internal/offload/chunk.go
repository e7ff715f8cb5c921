package offload

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/protocol"
)

// This file is the stored format of a store topic. A chunk is a record in a batch of its own. Its key is
// v1/CLUSTER/TOPIC/NAME/SIZE/POSITION, and its value is the object's bytes from that position on.

const (
	chunkVersion = "v1"
	// recordOverhead is at least what a record takes beside its key and value.
	recordOverhead = 24
	// largestBatch is the most that a chunk's batch takes, whatever the topic allows.
	largestBatch = 1 << 20
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type chunkKey struct {
	object stub.Object
	// size is that of the whole object.
	size, position int
}

func (k chunkKey) encode() []byte {
	return fmt.Appendf(nil, "%s/%s/%d/%d", chunkVersion, k.object.Path(), k.size, k.position)
}

// parseChunkKey fails for anything that encode could not have made.
func parseChunkKey(key []byte) (k chunkKey, ok bool) {
	const fields, longest = 6, 1 << 10
	parts := strings.Split(string(key[:min(len(key), longest)]), "/")
	if len(parts) != fields {
		return chunkKey{}, false
	}
	k.object, ok = stub.ParseObject(strings.Join(parts[1:4], "/"))
	k.size, _ = strconv.Atoi(parts[4])
	k.position, _ = strconv.Atoi(parts[5])
	return k, ok && 0 <= k.position && k.position <= k.size && k.size <= math.MaxInt32 && string(k.encode()) == string(key)
}

// isStoreKey is also true of a later version's key: each starts with its version and the object's path.
func isStoreKey(key []byte) bool {
	parts := strings.SplitN(string(key), "/", 5)
	if len(parts) < 4 || !strings.HasPrefix(parts[0], "v") {
		return false
	}
	_, ok := stub.ParseObject(strings.Join(parts[1:4], "/"))
	return ok
}

// appendBatch appends an uncompressed batch with a record for each key, all with the same value: nil makes tombstones.
func appendBatch(dst []byte, now time.Time, value []byte, keys ...[]byte) []byte {
	const lengthAt, leaderEpochAt, crcAt, attributesAt = 8, 12, 17, 21
	start := len(dst)
	dst = (&kmsg.RecordBatch{
		Length: protocol.BatchOverhead - leaderEpochAt, PartitionLeaderEpoch: -1, Magic: 2, LastOffsetDelta: int32(len(keys) - 1), NumRecords: int32(len(keys)),
		FirstTimestamp: now.UnixMilli(), MaxTimestamp: now.UnixMilli(), ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1,
	}).AppendTo(dst)
	for i, key := range keys {
		const attributesTimestampAndHeaders = 3
		length := attributesTimestampAndHeaders + kbin.VarintLen(int32(i)) + kbin.VarintLen(int32(len(key))) + len(key) + kbin.VarintLen(int32(len(value))) + len(value)
		dst = (&kmsg.Record{Length: int32(length), OffsetDelta: int32(i), Key: key, Value: value}).AppendTo(dst)
	}
	batch := dst[start:]
	binary.BigEndian.PutUint32(batch[lengthAt:], uint32(len(batch)-leaderEpochAt))
	binary.BigEndian.PutUint32(batch[crcAt:], crc32.Checksum(batch[attributesAt:], castagnoli))
	return dst
}
