//go:build unix

package offload_test

import (
	"cmp"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/offload"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	st "github.com/batchfit/batchfit/internal/testkit/storetest"
)

func TestFolderBehavesAsAStore(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "made", "here")
	st.Run(t, func(t testing.TB) offload.Store { return st.Open(t, dir) })
}

func TestFolderURIIsAbsoluteAndEscapedAndKeepsSymlinks(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	k.Must(t, os.Symlink(t.TempDir(), "link"))
	k.Equal(t, "URI", st.Open(t, "./link/a b#%/").URI(), "file://"+dir+"/link/a%20b%23%25/")
}

func TestFolderThatCannotBeMadeFailsOpen(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	k.Must(t, os.WriteFile(file, nil, 0o600))
	for _, dir := range []string{file, filepath.Join(file, "below")} {
		_, err := offload.Open(configFor(dir), nil, zerolog.Nop())
		st.WantDoubt(t, err, "--offload "+dir, "not a directory")
	}
}

func TestFolderIsClosedToOtherUsers(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0))
	dir, seen := filepath.Join(t.TempDir(), "store"), 0
	st.Put(t, st.Open(t, dir), st.NewTopic(), 10)
	k.Must(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		k.Must(t, err)
		k.Equal(t, path, info.Mode().Perm()&0o007, 0)
		seen++
		return nil
	}))
	k.Equal(t, "three folders, the marker and the object", seen, 5)
}

func TestVolumeThatIsNotMountedIsUnreachableAlsoAfterARestart(t *testing.T) {
	dir, topic := filepath.Join(t.TempDir(), "store"), st.NewTopic()
	running := st.Open(t, dir)
	s := st.Put(t, running, topic, 10)

	k.Must(t, os.Rename(dir, dir+".away"))
	st.WantDoubt(t, running.Get(t.Context(), s, nil), "is its volume mounted?")
	restarted := st.Open(t, dir) // this makes an empty folder
	for _, store := range []offload.Store{running, restarted} {
		st.WantDoubt(t, store.Get(t.Context(), s, nil), "mount its volume")
		st.WantDoubt(t, store.Put(t.Context(), st.StubOf(store, topic, nil), nil), "create that file")
	}

	k.Must(t, os.Remove(dir))
	k.Must(t, os.Rename(dir+".away", dir))
	for _, store := range []offload.Store{running, restarted} {
		k.Must(t, st.Read(t.Context(), store, s))
	}
}

func TestFolderOpensNothingButItsOwnRegularFiles(t *testing.T) {
	dir, outside, topic := t.TempDir(), t.TempDir(), st.NewTopic()
	store := st.Open(t, dir)
	link, pipe, moved := st.Put(t, store, topic, 10), st.Put(t, store, topic, 0), st.Put(t, store, st.NewTopic(), 10)
	for _, path := range []string{link.Object.Path(), moved.Object.Cluster} {
		target := filepath.Join(outside, filepath.Base(path))
		k.Must(t, os.Rename(filepath.Join(dir, path), target))
		k.Must(t, os.Symlink(target, filepath.Join(dir, path)))
	}
	k.Must(t, os.Remove(filepath.Join(dir, pipe.Object.Path())))
	k.Must(t, syscall.Mkfifo(filepath.Join(dir, pipe.Object.Path()), 0o600))

	st.WantMissing(t, store, link)
	st.WantMissing(t, store, pipe)
	k.Equal(t, "listed", len(st.List(t, store, topic.ClusterID)), 0)
	st.WantDoubt(t, store.Get(t.Context(), moved, make([]byte, 10)), "escapes")
	st.WantDoubt(t, store.Delete(t.Context(), []offload.Listed{{Object: moved.Object}}), "escapes")
}

func TestPutSucceedsWhileEmptyFoldersAreRemoved(t *testing.T) {
	store, topic := st.Open(t, t.TempDir()), st.NewTopic()
	var writers sync.WaitGroup
	for range 3 {
		writers.Go(func() {
			for range 40 {
				s := st.StubOf(store, topic, nil)
				if err := cmp.Or(store.Put(t.Context(), s, nil), store.Delete(t.Context(), []offload.Listed{{Object: s.Object}})); err != nil {
					t.Error(err)
				}
			}
		})
	}
	writers.Wait()
}

func TestCheckLeavesAFolderAsItWas(t *testing.T) {
	parent := t.TempDir()
	k.Equal(t, "state", check(t, filepath.Join(parent, "a", "b")).State, "will be created")
	wantWarnings(t, check(t, parent), "no object has ever been offloaded")
	left, err := os.ReadDir(parent)
	k.Must(t, err)
	k.Equal(t, "files left", len(left), 0)

	st.Put(t, st.Open(t, parent), st.NewTopic(), 1)
	wantWarnings(t, check(t, parent))
}
