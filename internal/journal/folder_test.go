package journal_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/journal"
	"github.com/batchfit/batchfit/internal/ledger"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func inFolder(t *testing.T, dir string, retention time.Duration) *process {
	return start(t, func(l *ledger.Ledger, log zerolog.Logger) *journal.Journal {
		j, err := journal.OpenFolder(dir, 3*time.Second, l, retention, log)
		k.Must(t, err)
		return j
	})
}

func fileIn(t *testing.T, dir string) []byte {
	data, err := os.ReadFile(filepath.Join(dir, "journal"))
	k.Must(t, err)
	return data
}

func folderWith(t *testing.T, file []byte) string {
	dir := t.TempDir()
	k.Must(t, os.WriteFile(filepath.Join(dir, "journal"), file, 0o600))
	return dir
}

// threeEntries returns a journal of three producers, and where each one's entry ends.
func threeEntries(t *testing.T) (file []byte, ends []int) {
	dir := t.TempDir()
	p := inFolder(t, dir, time.Hour)
	for id := range int64(3) {
		k.Must(t, p.plan(id+1))
		end, _ := journal.Scan(bytes.NewReader(fileIn(t, dir)), func(int64, []byte) {}, func(error) {})
		ends = append(ends, int(end))
	}
	p.stop()
	return fileIn(t, dir)[:ends[2]], ends
}

func TestTornLastEntryIsDroppedQuietly(t *testing.T) {
	file, ends := threeEntries(t)
	zeroed := slices.Concat(file[:ends[1]+20], make([]byte, 200_000))
	for _, torn := range [][]byte{file[:ends[1]+1], file[:ends[1]+9], file[:ends[1]+10], file[:ends[2]-1], zeroed} {
		dir := folderWith(t, torn)
		p := inFolder(t, dir, time.Hour)
		k.Equal(t, "producers", p.knows(3), "yyn")
		k.Must(t, p.plan(4))
		p.stop()
		again := inFolder(t, dir, time.Hour)
		k.Equal(t, "producers after another write", again.knows(4), "yyny")
		k.Equal(t, "damage is reported", strings.Contains(p.log()+again.log(), "unreadable"), false)
	}
}

func TestUnreadableJournalIsReportedAndMovedAsideAndItsSoundEntriesAreKept(t *testing.T) {
	file, ends := threeEntries(t)
	flipped := slices.Clone(file)
	flipped[ends[0]+40] ^= 1
	lastTwo := slices.Clone(flipped)
	lastTwo[ends[1]+40] ^= 1
	for name, c := range map[string]struct {
		file         []byte
		known, cause string
	}{
		"a flipped bit":        {flipped, "yny", "hold no entry"},
		"two bad last entries": {lastTwo, "ynn", "hold no entry"},
		"a long bad end":       {slices.Concat(file, bytes.Repeat([]byte{1}, 100_000)), "yyy", "ends in 100000 bytes"},
		"a newer file":         {bytes.Replace(file, []byte("journal 1"), []byte("journal 2"), 1), "nnn", "format version"},
		"a newer entry":        {journal.AppendFrame(slices.Clone(file), []byte{2, 0}), "yyy", "format version 2"},
		"some other file":      {[]byte("dear diary"), "nnn", "does not start as a journal does"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := folderWith(t, c.file)
			p := inFolder(t, dir, time.Hour)
			k.Equal(t, "producers", p.knows(3), c.known)
			p.wantLog(c.cause)
			aside, _ := filepath.Glob(filepath.Join(dir, "journal.unreadable-*"))
			k.Equal(t, "files moved aside", len(aside), 1)
			kept, _ := os.ReadFile(aside[0])
			k.Equal(t, "the file is kept as it was", bytes.Equal(kept, c.file), true)
			p.stop()
			again := inFolder(t, dir, time.Hour)
			k.Equal(t, "producers at the next start", again.knows(3), c.known)
			k.Equal(t, "it is reported again", strings.Contains(again.log(), "unreadable"), false)
		})
	}
}

func TestTwoProcessesCannotShareAFolder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		first := inFolder(t, dir, time.Hour)
		_, err := journal.OpenFolder(dir, time.Second, ledger.New(1), time.Hour, zerolog.Nop())
		k.Equal(t, "the folder is in use", errors.Is(err, journal.ErrInUse), true)
		time.AfterFunc(time.Second, first.stop)
		k.Must(t, inFolder(t, dir, time.Hour).plan(1)) // it waits for one that is stopping
	})
}

func TestFolderThatIsDeletedIsMadeAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := filepath.Join(t.TempDir(), "state")
		p := inFolder(t, dir, time.Hour)
		k.Must(t, os.RemoveAll(dir))
		time.Sleep(3 * time.Second)
		k.Contains(t, p.log(), "deleted or changed")
		k.Must(t, p.plan(1))
		p.stop()
		k.Equal(t, "producers", inFolder(t, dir, time.Hour).knows(1), "y")
	})
}

func TestDeletedFolderIsLeftToAProcessThatHasTakenIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := filepath.Join(t.TempDir(), "state")
		first := inFolder(t, dir, time.Hour)
		k.Must(t, os.RemoveAll(dir))
		second := inFolder(t, dir, time.Hour)
		time.Sleep(5 * time.Second)
		k.Equal(t, "the first finds it in use", errors.Is(first.plan(1), journal.ErrInUse), true)
		k.Must(t, second.plan(2))
	})
}

func TestFileIsRewrittenWithOnlyItsLiveEntries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		p := inFolder(t, dir, time.Hour)
		k.Must(t, p.plan(1))
		time.Sleep(40 * time.Minute)
		k.Must(t, p.plan(2))
		time.Sleep(40 * time.Minute)
		p.ledger.Expire(time.Now())
		for range 1000 {
			k.Must(t, p.plan(3))
		}
		k.Equal(t, "the file has grown", len(fileIn(t, dir)) > 4<<20, true)
		time.Sleep(2 * time.Second)
		k.Equal(t, "the file is small again", len(fileIn(t, dir)) < 300<<10, true)
		k.Must(t, p.plan(4))
		p.stop()
		k.Equal(t, "producers", inFolder(t, dir, 2*time.Hour).knows(4), "nyyy")
	})
}

func FuzzFile(f *testing.F) {
	sample, err := os.ReadFile(samplePath)
	k.Must(f, err)
	f.Add(sample)
	f.Fuzz(func(t *testing.T, file []byte) {
		next := int64(0)
		end, err := journal.Scan(bytes.NewReader(file), func(position int64, entry []byte) {
			frame := journal.AppendFrame(nil, entry)
			k.Equal(t, "an entry is the file's own bytes, after the last", position >= next && bytes.HasPrefix(file[position:], frame), true)
			next = position + int64(len(frame))
		}, func(error) {})
		k.Must(t, err)
		k.Equal(t, "the end is that of the last entry", end == next || next == 0, true)
	})
}
