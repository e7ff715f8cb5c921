// Package offload keeps the values of records that are too large for their topic: in a topic, a bucket or a folder.
package offload

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/batchfit/batchfit/internal/stub"
)

// ErrMissing is wrapped by the error for an object that is definitely not in the store, or not as its stub describes it.
// Any other error, a denial or a timeout too, leaves open whether it is there.
var ErrMissing = errors.New("the object is missing or damaged")

// Store is safe for concurrent use. Its errors name the cause and the likely remedy, and never quote a value or a credential.
// Once a method has returned, it no longer touches the bytes that it was given.
type Store interface {
	// URI names the store. It ends in a slash, and an object's path follows it in a stub.
	URI() string
	// Put returns once the value is durable. It fills in the stub's Chunks, if the store has such. After an error the object
	// may exist, and its name is not used again.
	Put(ctx context.Context, s *stub.Stub, value []byte) error
	// Get fills dst with the object, having checked that it has the stub's Size. With an empty dst it only checks that. The
	// caller checks the digest.
	Get(ctx context.Context, s *stub.Stub, dst []byte) error
	// List visits the objects in a cluster's folder, and what is left of uploads that did not finish.
	List(ctx context.Context, cluster string, visit func(Listed) error) error
	// Delete removes what List has found. An object that is gone already is no error.
	Delete(ctx context.Context, objects []Listed) error
	Close()
}

// Listed is an object that a store has.
type Listed struct {
	stub.Object
	Size      int64
	WrittenAt time.Time
	// chunks has the length of each chunk in a store topic.
	chunks map[chunkPlace]int
}

func wrongSize(size int64, s *stub.Stub) error {
	return fmt.Errorf("%w: it has %d bytes, and its stub says %d", ErrMissing, size, s.Size)
}
