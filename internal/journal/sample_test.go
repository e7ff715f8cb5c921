package journal_test

import (
	"math"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/ledger"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// The sample is never made again: it is what the first release with a journal wrote.
const samplePath = "testdata/journal-v1"

func TestJournalOfFormat1OpensWhole(t *testing.T) {
	sample, err := os.ReadFile(samplePath)
	k.Must(t, err)
	p := inFolder(t, folderWith(t, sample), math.MaxInt64)
	b := &ledger.PartitionBatch{Partition: ledger.Partition{Topic: "events", Index: 3}, ReadAt: time.Now()}
	b.Batch = protocol.Batch{ProducerID: 4001, ProducerEpoch: 2, Sequence: math.MaxInt32 - 14, Count: 45}
	piece := func(from, to int, digest uint64) ledger.Attempt {
		return ledger.Attempt{Range: b.Range(from, to), Content: ledger.Content{CRC: 0xcafe, Digest: digest, Piece: true}, MaxTimestamp: 1_700_000_000_000 + int64(to)}
	}
	stored := []ledger.Progress{
		{Range: b.Range(0, 5), Content: ledger.Content{CRC: 0xbeef}, Offset: 100, End: 105, AppendTime: -1},
		{Range: b.Range(5, 25), Content: ledger.Content{CRC: 0xcafe, Digest: 1 << 63, Piece: true}, Offset: 107, Derived: true, End: 130, AppendTime: 1_700_000_000_500},
	}
	inDoubt := []ledger.Doubt{
		{Attempt: piece(25, 35, 11), Floor: 105, InOrder: true, Authorized: true},
		{Attempt: piece(35, 45, 12), Floor: 105, InOrder: true, Authorized: true},
		{Attempt: piece(25, 26, 13), Floor: 130},
	}
	if history := p.history(b); !reflect.DeepEqual(history.Stored, stored) || !reflect.DeepEqual(history.InDoubt, inDoubt) {
		t.Errorf("the sample holds %+v", history)
	}
	k.Equal(t, "the other producers", p.knows(2), "yn")
	k.Equal(t, "damage is reported", strings.Contains(p.log(), "unreadable"), false)
}

// A stored digest must match the records of a retry in every later release.
func TestDigestOfFormat1NeverChanges(t *testing.T) {
	records := []k.Record{{Key: []byte("key"), Value: []byte("value"), Timestamp: 1}, {Value: []byte(strings.Repeat("long ", 400)), Timestamp: 2}}
	opened, err := protocol.OpenRecords(k.Batch{Magic: 2, Producer: &k.Producer{ID: 1, Sequence: 41}, Records: records}.Encode(), protocol.FixedRoom(1<<20))
	k.Must(t, err)
	defer opened.Close()
	k.Equal(t, "digest", opened.Digest(0, 2), 4219800634741282562)
}
