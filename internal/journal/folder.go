package journal

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/gofrs/flock"
	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/ledger"
)

const (
	// The file is rewritten with only its live entries when it has grown to twice their size and compactFrom more.
	compactFrom = 4 << 20
	// The file grows by so many zeros at a time. Syncing bytes that overwrite those needs no commit of the file system's
	// own journal, which takes several times as long and waits for other programs' writes.
	growth = 256 << 10
)

// ErrInUse is wrapped by the error for a folder that another process has.
var ErrInUse = errors.New("another batchfit uses this folder")

// folder is a store in one file, which only this process appends to. A position is an offset in that file.
type folder struct {
	*Journal
	dir  string
	lock *flock.Flock

	file *os.File
	// size is where the next frame goes, and compacted what it was after the last rewrite. From there to length are zeros.
	size, compacted, length int64
	frames                  []byte
}

// OpenFolder creates a folder if it is missing and locks it. It waits with some patience for a process that is stopping. The
// caller must call Run or Release.
func OpenFolder(dir string, patience time.Duration, l *ledger.Ledger, retention time.Duration, log zerolog.Logger) (*Journal, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	lock, err := lockFolder(ctx, dir)
	if err != nil {
		return nil, err
	}
	j := newJournal(l, dir, false, retention, log)
	j.store = &folder{Journal: j, dir: dir, lock: lock}
	return j, nil
}

// lockFolder also makes sure that the folder can be written.
func lockFolder(ctx context.Context, dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if err := tryWriting(dir, 0); err != nil { // a full disk is no reason to serve nobody
		return nil, err
	}
	lock := flock.New(filepath.Join(dir, "lock"))
	locked, err := lock.TryLock()
	if !locked && err == nil {
		locked, _ = lock.TryLockContext(ctx, 20*time.Millisecond)
	}
	if !locked && err == nil {
		err = fmt.Errorf("%s: %w; give each process its own, or let replicas share kafka://TOPIC", dir, ErrInUse)
	}
	return lock, err
}

func tryWriting(dir string, bytes int) error {
	probe, err := os.CreateTemp(dir, "probe")
	if err == nil {
		_, err = probe.Write(make([]byte, bytes))
		_, _ = probe.Close(), os.Remove(probe.Name())
	}
	if err != nil {
		return fmt.Errorf("%s cannot be written: %w", dir, errors.Unwrap(err))
	}
	return nil
}

func (f *folder) path() string { return filepath.Join(f.dir, "journal") }

func (f *folder) open(ctx context.Context) (err error) {
	if !f.hasLock() {
		ctx, cancel := context.WithTimeout(ctx, firstPause)
		defer cancel()
		lock, err := lockFolder(ctx, f.dir)
		if err != nil {
			return err
		}
		f.release()
		f.lock = lock
	}
	f.file, err = os.OpenFile(f.path(), os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		f.ledger.Rewind(0)
		return f.rewrite(false)
	} else if err != nil {
		return err
	}
	switch sound, err := f.readAll(); {
	case err != nil:
		return err
	case !sound:
		return f.rewrite(true)
	}
	// What a process wrote before it was killed may not have reached the disk, and is relied on from now on.
	return errors.Join(f.file.Truncate(f.size), syncData(f.file))
}

// hasLock is false once the lock's file has been deleted.
func (f *folder) hasLock() bool {
	held, err := f.lock.Stat()
	return err == nil && isFileAt(held, f.lock.Path())
}

func isFileAt(file fs.FileInfo, path string) bool {
	named, err := os.Stat(path)
	return err == nil && os.SameFile(file, named)
}

func (f *folder) readAll() (sound bool, err error) {
	f.ledger.Rewind(0)
	sound = true
	f.size, err = scan(io.NewSectionReader(f.file, 0, math.MaxInt64), func(position int64, entry []byte) {
		sound = f.read(position, entry) && sound
	}, func(damage error) {
		sound = false
		f.skipped(damage)
	})
	f.length = f.size
	return sound, err
}

// rewrite replaces the file with one that holds only the live entries. With keepOld, the old one is moved aside.
func (f *folder) rewrite(keepOld bool) error {
	next := f.path() + ".new"
	if err := f.copyLive(next); err != nil {
		_ = os.Remove(next)
		return err
	}
	f.close() // Windows renames no open file
	if keepOld {
		aside := asideName(f.path())
		if os.Link(f.path(), aside) != nil { // a link leaves no moment without a journal
			if err := os.Rename(f.path(), aside); err != nil {
				return err
			}
		}
		f.log.Warn().Str("file", aside).Msg("the damaged journal was moved aside, and its readable entries were kept")
	}
	err := os.Rename(next, f.path())
	if err == nil {
		err = syncFolder(f.dir)
	}
	if err == nil {
		f.file, err = os.OpenFile(f.path(), os.O_RDWR, 0)
	}
	if err == nil {
		_, err = f.readAll()
	}
	f.compacted = f.size
	return err
}

// asideName returns where an unreadable file is moved to.
func asideName(path string) string {
	return path + ".unreadable-" + time.Now().UTC().Format("20060102T150405.000Z")
}

func (f *folder) copyLive(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	w := bufio.NewWriter(file)
	_, _ = w.WriteString(fileHeader) // Flush returns the error
	for _, position := range f.ledger.LivePositions() {
		entry, err := readEntry(f.file, position)
		if err != nil {
			return err
		}
		if entry != nil {
			_, _ = w.Write(appendFrame(w.AvailableBuffer(), entry))
		}
	}
	return errors.Join(w.Flush(), file.Sync())
}

func (f *folder) load(_ context.Context, position int64) ([]byte, error) {
	entry, err := readEntry(f.file, position)
	if entry == nil && err == nil {
		err = fmt.Errorf("the entry at position %d has been damaged", position) // opening the file again deals with that
	}
	return entry, err
}

func (f *folder) append(_ context.Context, entries [][]byte) error {
	f.frames = f.frames[:0]
	for _, entry := range entries {
		f.frames = appendFrame(f.frames, entry)
	}
	if f.size+int64(len(f.frames)) > f.length {
		f.frames = append(f.frames, make([]byte, growth)...)
		f.length = f.size + int64(len(f.frames))
	}
	_, err := f.file.WriteAt(f.frames, f.size)
	if err == nil {
		err = syncData(f.file)
	}
	if err != nil {
		_ = f.file.Truncate(f.size) // after a failed sync, the bytes can be read back though they are not on the disk
		return err
	}
	for _, entry := range entries {
		f.read(f.size, entry)
		f.size += int64(frameHeaderSize + len(entry))
	}
	return nil
}

func (*folder) catchUp(context.Context) error { return nil }

func (f *folder) tidy() error {
	open, err := f.file.Stat()
	if err != nil {
		return err
	}
	if !f.hasLock() || !isFileAt(open, f.path()) || open.Size() != f.length {
		return errors.New("its file has been deleted or changed by another program")
	}
	if f.size < 2*f.compacted+compactFrom {
		return nil
	}
	if err = f.rewrite(false); err != nil && f.file != nil && f.size > f.compacted { // the old file still serves
		f.log.Warn().Err(err).Msg("the journal could not be rewritten, and keeps growing")
		f.compacted, err = f.size, nil
	}
	return err
}

func (f *folder) close() {
	if f.file != nil {
		_ = f.file.Close()
		f.file = nil
	}
}

func (f *folder) release() { _ = f.lock.Close() }

// syncFolder makes a rename durable. Windows has no call for that.
func syncFolder(path string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
