package journal

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/internal/ledger"
)

// CheckFolder tells whether this user could keep a journal in a folder. It leaves nothing behind.
func CheckFolder(dir string) (state string, err error) {
	state = "can be written"
	for parent := dir; ; parent, state = filepath.Dir(parent), "will be created" {
		probe, err := os.CreateTemp(parent, "probe")
		if err == nil {
			return state, errors.Join(probe.Close(), os.Remove(probe.Name()))
		} else if !errors.Is(err, fs.ErrNotExist) || parent == filepath.Dir(parent) {
			return "", fmt.Errorf("%s cannot be written: %w", parent, errors.Unwrap(err))
		}
	}
}

// CheckTopic tells whether the proxy's own account could keep a journal in a topic. It creates and writes nothing, so it
// cannot try the WRITE ACL, nor READ on an empty topic.
func CheckTopic(ctx context.Context, name string, options []kgo.Opt, retention time.Duration) (state string, err error) {
	c, err := newTopicClient(name, options)
	if err != nil {
		return "", err
	}
	defer c.Close()
	if err = c.find(ctx); errors.Is(err, kerr.UnknownTopicOrPartition) {
		return "will be created", c.create(ctx, retention, true)
	} else if err != nil {
		return "", err
	}
	warning, err := c.checkConfigs(ctx, retention)
	if err != nil {
		return "", err
	}
	first, err := c.offset(ctx, earliest)
	if err != nil {
		return "", err
	}
	end, err := c.offset(ctx, latest)
	if err == nil && first < end {
		var records []*kgo.Record
		if records, _, err = c.fetch(ctx, first, 1); len(records) > 0 && ledger.CheckEntry(records[0].Value) != nil {
			return "", errors.New("its topic holds records that are not a journal's")
		}
	}
	if state = "exists"; warning != "" {
		state += ", but " + warning
	}
	return state, err
}
