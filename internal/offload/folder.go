package offload

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/rs/zerolog"
	"golang.org/x/sync/semaphore"

	"github.com/batchfit/batchfit/internal/stub"
)

const (
	// markerFile tells a store from an empty mount point, and gives the layout's version. The first Put writes it. Open does
	// not, or a restart without the volume would turn every object into a missing one. No cluster's folder has such a name.
	markerFile = "batchfit+layout-v1"
	// Processes of one group can share a folder if their umask allows it.
	folderMode, fileMode = 0o770, 0o660
)

var errNoMarker = errors.New("the folder has no file " + markerFile + ", so it is not the one that objects were written to; mount its volume, or check --offload")

// folderStore keeps each object in a file at its path. It opens the folder for each call, and so sees a volume come and go.
type folderStore struct {
	dir, uri string
	log      zerolog.Logger
	calls    *semaphore.Weighted
	// marked is set once the marker has been seen, or a stub that names the folder. From then on, a folder without one is not written to.
	marked atomic.Bool
}

func newFolder(dir string, log zerolog.Logger) (*folderStore, error) {
	dir, err := filepath.Abs(dir)
	uri := url.URL{Scheme: "file", Path: path.Join("/", filepath.ToSlash(dir))}
	return &folderStore{dir: dir, uri: strings.TrimSuffix(uri.String(), "/") + "/", log: log, calls: semaphore.NewWeighted(mostFileCalls)}, err
}

func openFolder(dir string, log zerolog.Logger) (*folderStore, error) {
	f, err := newFolder(dir, log)
	if err != nil {
		return nil, err
	}
	if err := makeFolder(f.dir); err != nil {
		return nil, explainFolder("creating", err)
	}
	return f, explainFolder("opening", f.inRoot(func(root *os.Root) error {
		_ = f.findMarker(root) // a new store has none
		return nil
	}))
}

func (f *folderStore) URI() string { return f.uri }
func (f *folderStore) Close()      {}

func (f *folderStore) inRoot(do func(*os.Root) error) error {
	root, err := os.OpenRoot(f.dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return do(root)
}

func (f *folderStore) findMarker(root *os.Root) error {
	_, err := root.Lstat(markerFile)
	if err == nil {
		f.marked.Store(true)
	} else if errors.Is(err, fs.ErrNotExist) {
		return errNoMarker
	}
	return err
}

func (f *folderStore) mark(root *os.Root) error {
	wasMarked := f.marked.Load()
	if err := f.findMarker(root); !errors.Is(err, errNoMarker) {
		return err
	} else if wasMarked {
		return fmt.Errorf("%w; to begin a new store in it, create that file", err)
	}
	err := writeFile(root, markerFile, new(loan))
	if err == nil {
		f.log.Warn().Str("folder", f.dir).Msg("started a new offload store; if the folder should have had objects, its volume is not mounted")
	} else if !errors.Is(err, fs.ErrExist) { // another call or process may be first
		return err
	}
	return f.findMarker(root)
}

// lendInRoot is inRoot for a caller that must be able to give up.
func (f *folderStore) lendInRoot(ctx context.Context, bytes []byte, do func(*os.Root, *loan) error) error {
	return lend(ctx, f.calls, bytes, func(l *loan) error {
		return f.inRoot(func(root *os.Root) error { return do(root, l) })
	})
}

func (f *folderStore) Put(ctx context.Context, s *stub.Stub, value []byte) error {
	object := s.Object
	return explainFolder("writing to", f.lendInRoot(ctx, value, func(root *os.Root, value *loan) error {
		if err := f.mark(root); err != nil {
			return err
		}
		return writeObject(root, object, value)
	}))
}

func (f *folderStore) Get(ctx context.Context, s *stub.Stub, dst []byte) error {
	s = new(*s) // it may be needed after this has returned
	return explainFolder("reading", f.lendInRoot(ctx, dst, func(root *os.Root, dst *loan) error {
		err := readObject(root, s, dst)
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
			err = fmt.Errorf("%w: there is no such file", ErrMissing)
		}
		if !errors.Is(err, ErrMissing) {
			return err
		} else if unmarked := f.findMarker(root); unmarked != nil {
			f.marked.Store(true)
			return unmarked
		}
		return err
	}))
}

func readObject(root *os.Root, s *stub.Stub, dst *loan) error {
	switch info, err := root.Lstat(s.Object.Path()); {
	case err != nil:
		return err
	case !info.Mode().IsRegular(): // opening a pipe would block
		return fmt.Errorf("%w: it is not a regular file", ErrMissing)
	case info.Size() != int64(s.Size):
		return wrongSize(info.Size(), s)
	}
	file, err := root.Open(s.Object.Path())
	if err != nil {
		return err
	}
	defer file.Close()
	return dst.readFrom(file)
}

func (f *folderStore) List(ctx context.Context, cluster string, visit func(Listed) error) error {
	return explainFolder("listing", f.inRoot(func(root *os.Root) error {
		return fs.WalkDir(root.FS(), cluster, func(name string, entry fs.DirEntry, err error) error {
			var info fs.FileInfo
			if err == nil {
				info, err = entry.Info()
			}
			if errors.Is(err, fs.ErrNotExist) { // nothing was written yet, or another process deletes too
				return nil
			} else if err != nil {
				return err
			}
			if object, ok := stub.ParseObject(name); ok && info.Mode().IsRegular() {
				err = visit(Listed{Object: object, Size: info.Size(), WrittenAt: info.ModTime()})
			}
			return errors.Join(err, ctx.Err())
		})
	}))
}

func (f *folderStore) Delete(ctx context.Context, objects []Listed) error {
	return explainFolder("deleting from", f.inRoot(func(root *os.Root) error {
		for _, object := range objects {
			if err := ctx.Err(); err != nil {
				return err
			}
			if err := removeObject(root, object.Object); err != nil {
				return err
			}
		}
		return nil
	}))
}

// explainFolder names what failed, and the likely remedy. It returns nil for nil.
func explainFolder(doing string, err error) error {
	remedy := ""
	switch {
	case err == nil, errors.Is(err, ErrMissing):
		return err
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS):
		remedy = "; batchfit's user needs to read and write there"
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		remedy = "; enlarge the volume, or run batchfit offload prune"
	case errors.Is(err, fs.ErrNotExist):
		remedy = "; is its volume mounted?"
	}
	return fmt.Errorf("%s the store's folder: %w%s", doing, err, remedy)
}
