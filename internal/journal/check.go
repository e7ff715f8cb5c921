package journal

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

// CheckFolder tells whether this user could keep a journal in a folder. It leaves nothing behind.
func CheckFolder(dir string) (state string, err error) {
	state = "can be written"
	if lock := flock.New(filepath.Join(dir, "lock"), flock.SetFlag(os.O_RDONLY)); isHeld(lock) {
		state += ", but a running batchfit has it, and a second cannot"
	}
	for parent := dir; ; parent, state = filepath.Dir(parent), "will be created" {
		if err := tryWriting(parent, growth); !errors.Is(err, fs.ErrNotExist) || parent == filepath.Dir(parent) {
			return state, err
		}
	}
}

func isHeld(lock *flock.Flock) bool {
	defer lock.Close()
	locked, err := lock.TryRLock()
	return err == nil && !locked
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
	state = "exists"
	switch warning, err := c.checkConfigs(ctx, retention); {
	case errors.Is(err, errConfigsUnknown):
		state += ", but " + err.Error()
	case err != nil:
		return "", err
	case warning != "":
		state += ", but " + warning
	}
	first, err := c.offset(ctx, earliest)
	if err != nil {
		return "", err
	}
	end, err := c.offset(ctx, latest)
	if err != nil {
		return "", err
	}
	return state, c.checkRecords(ctx, first, end)
}
