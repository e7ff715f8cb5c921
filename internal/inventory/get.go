package inventory

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
)

var errNoStub = errors.New("there is no stub at that offset; batchfit offload list shows those of the topic")

// Get returns the value of an offloaded record, checked against its stub. Like the proxy, it opens only an object of that
// topic in the configured store.
func (inv *Inventory) Get(ctx context.Context, name string, partition int32, offset int64) ([]byte, error) {
	if inv.store == nil {
		return nil, errNoStore
	}
	e, err := inv.entryAt(ctx, name, partition, offset)
	switch {
	case err != nil:
		return nil, explain(name, err)
	case e == nil:
		return nil, errNoStub
	case e.State == UnknownVersion:
		return nil, fmt.Errorf("%w; upgrade batchfit", stub.ErrVersion)
	case e.State == Malformed:
		return nil, stub.ErrMalformed
	case e.State == OtherTopic:
		return nil, fmt.Errorf("the stub names %s, which is not an object of this topic; it was copied or forged", e.Object)
	case e.State == OtherStore:
		return nil, fmt.Errorf("the stub names the store %s, not %s; give --offload as the proxy had it", e.PrintableStore(), inv.store.URI())
	}
	return inv.read(ctx, e)
}

// read returns a stub's object, having checked its digest.
func (inv *Inventory) read(ctx context.Context, e *Entry) (value []byte, err error) {
	if e.Size > inv.config.LargestOffloaded() {
		return nil, fmt.Errorf("the value has %d bytes, and --offload-max is %d; raise that", e.Size, inv.config.LargestOffloaded())
	}
	value = make([]byte, e.Size)
	if err = inv.store.Get(ctx, &e.stub, value); err == nil && sha256.Sum256(value) != e.stub.SHA256 {
		err = fmt.Errorf("%w: its SHA-256 differs from the stub's", offload.ErrMissing)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", e.Object, err)
	}
	return value, nil
}

func (inv *Inventory) entryAt(ctx context.Context, name string, partition int32, offset int64) (e *Entry, err error) {
	topic := topicclient.New(inv.client, name)
	err = topic.Retry(ctx, func(m *topicclient.Metadata) error {
		if !m.Has(partition) {
			return topicclient.Final(fmt.Errorf("it has no partition %d, only 0 to %d", partition, len(m.Partitions)-1))
		}
		fetched, err := topic.Fetch(ctx, m, partition, offset, 1)
		if errors.Is(err, kerr.OffsetOutOfRange) {
			return nil
		}
		for batch := range topicclient.Batches(fetched, offset) {
			if stub.Offset(batch) == offset {
				e, err = inv.entryOf(ownerOf(m), partition, batch)
			}
		}
		return err
	})
	return e, err
}
