package offload

import (
	"errors"
	"fmt"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
)

// MaxBufferBytes is the most that a store holds for all its calls together, beyond the bytes of their callers.
const MaxBufferBytes = 32 << 20

// Open returns the store that --offload names. It does no network I/O, so neither the store nor the cluster has to be up.
// Service gives the options of a client with the proxy's own account, and is called only for a topic.
func Open(cfg *config.Config, service func() ([]kgo.Opt, error), log zerolog.Logger) (store Store, err error) {
	switch bucket, prefix := cfg.OffloadBucket(); {
	case bucket != "":
		store, err = openBucket(bucket, prefix)
	case cfg.OffloadTopic() != "":
		store, err = openTopic(cfg.OffloadTopic(), service, log)
	case cfg.OffloadFolder() != "":
		store, err = openFolder(cfg.OffloadFolder(), log)
	default:
		err = errors.New("it names no store")
	}
	if err != nil {
		return nil, fmt.Errorf("--offload %s: %w", cfg.Offload, err)
	}
	return store, nil
}
