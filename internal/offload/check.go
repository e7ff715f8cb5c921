package offload

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
)

// The states of a store that can be used.
const (
	stateWorks   = "works: a test object was written and read back"
	stateMissing = "will be created"
	stateUntried = "exists and holds no chunk yet; writing was not tried, since an empty topic may be an application's"
)

// Checked is what Check has found.
type Checked struct {
	URI string
	// State completes a sentence about the store.
	State string
	// Warnings each name a way in which an object could be lost or the store could fail, and the remedy.
	Warnings []string
}

func (c *Checked) warn(warning string) { c.Warnings = append(c.Warnings, warning) }

// Check tries the store with a small object, which it deletes again. It creates no folder and no topic. It fails if the proxy
// could not use the store.
func Check(ctx context.Context, cfg *config.Config, service func() ([]kgo.Opt, error)) (result Checked, err error) {
	var store Store
	if dir := cfg.OffloadFolder(); dir != "" {
		store, err = newFolder(dir, zerolog.Nop())
	} else {
		store, err = Open(cfg, service, zerolog.Nop())
	}
	if err != nil {
		return Checked{}, err
	}
	defer store.Close()
	result = Checked{URI: store.URI(), State: stateWorks}
	switch store := store.(type) {
	case *folderStore:
		err = explainFolder("trying", store.check(ctx, &result))
	case *topicStore:
		err = store.check(ctx, &result)
	case *bucketStore:
		err = store.check(ctx, &result)
	}
	if err != nil {
		return Checked{}, fmt.Errorf("--offload %s: %w", cfg.Offload, err)
	}
	if result.State == stateMissing {
		result.warn("if records were offloaded to it before, the store is gone, and a new one would make their objects missing; bring it back before batchfit starts")
	}
	return result, nil
}

var testValue = []byte("written by batchfit check, and safe to delete")

// newTestStub names an object of no real cluster.
func newTestStub() *stub.Stub {
	return &stub.Stub{Object: stub.Topic{ClusterID: "batchfit-check", Name: "test"}.NewObject(), Size: len(testValue), SHA256: sha256.Sum256(testValue)}
}

func readBack(get func(dst []byte) error) error {
	dst := make([]byte, len(testValue))
	if err := get(dst); err != nil {
		return err
	} else if !bytes.Equal(dst, testValue) {
		return errors.New("the test object came back with other bytes")
	}
	return nil
}

// check does without Put, which would mark an empty mount point as a store.
func (f *folderStore) check(ctx context.Context, result *Checked) error {
	nearest := f.dir
	for ; nearest != filepath.Dir(nearest); nearest, result.State = filepath.Dir(nearest), stateMissing {
		if _, err := os.Stat(nearest); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	root, err := os.OpenRoot(nearest)
	if err != nil {
		return err
	}
	defer root.Close()
	if nearest == f.dir && errors.Is(f.findMarker(root), errNoMarker) {
		result.warn("no object has ever been offloaded to it; if some should have been, mount its volume before batchfit starts")
	}
	s := newTestStub()
	if err = writeObject(root, s.Object, &loan{ctx: ctx, bytes: testValue}); err == nil {
		err = readBack(func(dst []byte) error { return readObject(root, s, &loan{ctx: ctx, bytes: dst}) })
	}
	return cmp.Or(err, removeObject(root, s.Object))
}

// check leaves a chunk and its tombstone, until the log cleaner comes, but only in a topic that has chunks already.
func (t *topicStore) check(ctx context.Context, result *Checked) error {
	m, err := t.topic.Refresh(ctx)
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		result.State = stateMissing
		warnOfReplicas(result, min(len(m.Brokers), topicclient.Replicas))
		return t.explain("preparing", t.create(ctx, m, true))
	}
	var configs topicConfigs
	if err == nil {
		configs, err = t.readConfigs(ctx)
	}
	if err != nil {
		return t.explain("preparing", err)
	}
	replicas := len(m.Partitions[0].Replicas)
	for _, partition := range m.Partitions {
		replicas = min(replicas, len(partition.Replicas))
	}
	warnOfReplicas(result, replicas)
	switch {
	case configs == nil:
		result.warn(riskUnchecked)
	case replicas > 1 && configs.number("min.insync.replicas") == 1:
		result.warn("it has min.insync.replicas=1, so an object can be acknowledged while one broker alone has it; set that to 2, with 3 replicas")
	}
	if configs["unclean.leader.election.enable"] == "true" {
		result.warn("it has unclean.leader.election.enable=true, so a change of leader can lose objects; set that to false")
	}
	used, err := t.holdsChunk(ctx, m)
	if !used {
		result.State = stateUntried
		return t.explain("preparing", err)
	}
	s := newTestStub()
	if err := t.Put(ctx, s, testValue); err != nil {
		return err
	}
	return cmp.Or(readBack(func(dst []byte) error { return t.Get(ctx, s, dst) }),
		t.Delete(ctx, []Listed{{Object: s.Object, chunks: map[chunkPlace]int{{s.Chunks.Partition, s.Size, 0}: s.Size}}}))
}

func warnOfReplicas(result *Checked, replicas int) {
	if replicas == 1 {
		result.warn("with a replication factor of 1, the loss of one disk loses objects; give it as many replicas as the topics that offload to it")
	}
}
