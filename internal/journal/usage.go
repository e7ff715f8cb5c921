package journal

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/internal/usage"
)

// This file keeps the usage record beside the journal. It is written by its own goroutine, to its own file or on its own
// connections, so that no batch ever waits for it.

const (
	usageFile = "usage.json"
	// usageHeader holds a part of the usage record, in a record of the topic whose value is expiredEntry.
	usageHeader = "batchfit-usage"
	// expiredEntry is an entry of format 1, written in 1970 for producer id -1. Every release ignores it. Any other value would
	// make a release without the usage record report damage, or take the topic for an application's and not use it.
	expiredEntry = "\x01" + "\x00\x00\x00\x00\x00\x00\x00\x00" + "\x00\x00" + "\x00\x00\x00\x01" + "\x00\x00"
)

// KeepUsage makes the journal's store that of a usage record, which Run then runs too. It must be called before Run.
func (j *Journal) KeepUsage(record *usage.Record) {
	j.usage = record
	j.store.keepUsage()
}

func (f *folder) keepUsage() {
	path := filepath.Join(f.dir, usageFile)
	f.usage.UseStore(usage.Store{
		Ready: func() error { return nil },
		Write: func(_ context.Context, parts [][]byte) error { return replaceFile(path, append(parts[0], '\n')) },
	})
	data, err := readFile(path, usage.MaxBytes+1)
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	if unreadable := f.usage.Load(data, time.Now()); unreadable != nil {
		aside := asideName(path)
		f.log.Error().Err(cmp.Or(err, unreadable)).AnErr("move_error", os.Rename(path, aside)).Str("file", aside).
			Msg("the usage record is unreadable and was moved aside; which clients need the proxy is watched from now on")
	}
}

func readFile(path string, maxBytes int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxBytes))
}

// replaceFile leaves the old contents or the new, whenever the process or the machine stops.
func replaceFile(path string, data []byte) error {
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Sync(), file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		_ = os.Remove(file.Name())
		return err
	}
	return syncFolder(filepath.Dir(path))
}

// usageWriter appends the usage record to the journal's topic. The journal's reader reads it back.
type usageWriter struct {
	// read is true once the topic has been read to its end, and usable unless it has since failed to open: it may have been
	// replaced by an application's.
	read, usable atomic.Bool
	// client belongs to the record's goroutine, and complained to the journal's.
	client     *topicClient
	complained bool
}

func (t *topic) keepUsage() {
	t.usage.UseStore(usage.Store{SharedName: "kafka://" + t.name, RewriteEvery: min(t.retention/4, time.Hour), Ready: t.writer.ready, Write: t.writeUsage})
}

func (w *usageWriter) ready() error {
	switch {
	case !w.read.Load():
		return usage.ErrNotRead
	case !w.usable.Load():
		return errors.New("the journal's topic cannot be opened")
	}
	return nil
}

func (t *topic) writeUsage(ctx context.Context, parts [][]byte) (err error) {
	w := &t.writer
	if w.client == nil {
		if w.client, err = newTopicClient(t.name, t.options); err != nil {
			w.client = nil
			return err
		}
	}
	records := make([]*kgo.Record, len(parts))
	for i, part := range parts {
		records[i] = &kgo.Record{Topic: t.name, Value: []byte(expiredEntry), Headers: []kgo.RecordHeader{{Key: usageHeader, Value: part}}}
	}
	if err = w.client.produce(ctx, records); err != nil {
		w.close()
	}
	return err
}

func (w *usageWriter) close() {
	if w.client != nil {
		w.client.Close()
		w.client = nil
	}
}

func (t *topic) readUsage(record *kgo.Record) {
	if t.usage == nil || len(record.Headers) == 0 || record.Headers[0].Key != usageHeader {
		return
	}
	if err := t.usage.Load(record.Headers[0].Value, time.Now()); err != nil && !t.writer.complained {
		t.writer.complained = true
		t.log.Error().Err(err).Int64("offset", record.Offset).Msg("a part of the usage record is unreadable and was skipped, as further ones will be; clients that need the proxy may be missing from the report")
	}
}
