package offload_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	st "github.com/batchfit/batchfit/internal/testkit/storetest"
	"github.com/batchfit/batchfit/internal/topicclient"
)

// testdata/v1 is a store in layout version 1, which every later release must read. It is never written again: a new version
// gets a sample beside it. topic.log has the batches of one partition, as a Fetch returns them: this object, a second one,
// and the second one's tombstones.

func sampleStub() *stub.Stub {
	var value strings.Builder
	for line := range 300 {
		fmt.Fprintf(&value, "line %04d\n", line)
	}
	return &stub.Stub{
		Object: stub.Object{Cluster: "sample-cluster", Topic: "AQIDBAUGBwgJCgsMDQ4PEA", Name: "00112233445566778899aabbccddeeff"},
		Size:   value.Len(), SHA256: sha256.Sum256([]byte(value.String())), Chunks: stub.Chunks{First: 0, Last: 2},
	}
}

func wantSample(t *testing.T, store offload.Store) {
	s := sampleStub()
	k.Must(t, st.Read(t.Context(), store, s))
	listed := st.List(t, store, s.Object.Cluster)
	k.Equal(t, "objects", len(listed), 1)
	k.Equal(t, "size", listed[s.Object].Size, 3000)
	s.Object.Name = strings.Repeat("0", 32)
	k.Equal(t, "another object is missing", errors.Is(store.Get(t.Context(), s, nil), offload.ErrMissing), true)
}

func TestFolderOfVersion1IsRead(t *testing.T) { wantSample(t, st.Open(t, "testdata/v1/folder")) }

func TestTopicOfVersion1IsRead(t *testing.T) {
	log, err := os.ReadFile("testdata/v1/topic.log")
	k.Must(t, err)
	c := newCluster(t).withTopic(1)
	for batch := range topicclient.Batches(log, 0) {
		const baseOffset, leaderEpoch = "\x00\x00\x00\x00\x00\x00\x00\x00", "\xff\xff\xff\xff" // as a producer has them
		c.append(0, slices.Concat([]byte(baseOffset), batch[8:12], []byte(leaderEpoch), batch[16:]))
	}
	wantSample(t, c.open())
}
