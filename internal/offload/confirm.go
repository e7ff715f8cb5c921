package offload

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
)

// Confirm fails if what --offload names is definitely not a store, where List would only find nothing. It writes nothing. A
// bucket always passes, since nothing marks a prefix.
func Confirm(ctx context.Context, store Store) error {
	switch store := store.(type) {
	case *folderStore:
		return explainFolder("opening", store.inRoot(store.findMarker))
	case *topicStore:
		return store.explain("opening", store.confirm(ctx))
	}
	return nil
}

func (t *topicStore) confirm(ctx context.Context) error {
	m, err := t.topic.Refresh(ctx)
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		return fmt.Errorf("there is no such topic (%s); check --offload and --brokers, unless nothing has been offloaded yet", kerr.UnknownTopicOrPartition.Message)
	} else if err != nil {
		return err
	}
	used, err := t.holdsChunk(ctx, m)
	if err == nil && !used {
		_, err = t.readConfigs(ctx)
	}
	return err
}
