package inventory

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
	"github.com/batchfit/batchfit/protocol"
)

// State says whether a stub would be resolved, or why not.
type State string

// The states. Only a look into the store turns Unchecked into Present or Missing.
const (
	Unchecked      State = "unchecked"
	Present        State = "present"
	Missing        State = "missing"
	OtherStore     State = "other-store"
	OtherTopic     State = "other-topic"
	Malformed      State = "malformed"
	UnknownVersion State = "unknown-version"
)

// Entry describes a stub, and has nothing of its record's key or headers.
type Entry struct {
	Partition int32 `json:"partition"`
	Offset    int64 `json:"offset"`
	// Time is the record's timestamp, if it has one.
	Time  time.Time `json:"time,omitzero"`
	State State     `json:"state"`
	// These are empty for a stub that cannot be read.
	Size   int    `json:"size,omitempty"`
	SHA256 string `json:"sha256,omitempty"`
	Object string `json:"object,omitempty"`
	// Store is the URI that the stub gives, cut to observe.MaxText. It is empty if a forged stub has other text there.
	Store string `json:"store,omitempty"`

	stub stub.Stub
}

// PrintableStore names the stub's store for a terminal.
func (e *Entry) PrintableStore() string {
	return observe.Printable(cmp.Or(e.Store, "(not a store's URI)"))
}

// entryOf returns nil unless a batch is a stub.
func (inv *Inventory) entryOf(topic stub.Topic, partition int32, batch []byte) (*Entry, error) {
	records, err := stub.Open(batch, protocol.FixedRoom(0)) // it sets its own bound
	if records == nil {
		return nil, err
	}
	defer records.Close()
	e := &Entry{Partition: partition, Offset: stub.Offset(batch), State: Unchecked}
	if at := time.UnixMilli(records.MaxTimestamp).UTC(); records.MaxTimestamp >= 0 && at.Year() <= 9999 { // JSON has no later year
		e.Time = at
	}
	switch e.stub, _, err = stub.Read(records.Fields(0)); {
	case errors.Is(err, stub.ErrVersion):
		e.State = UnknownVersion
	case errors.Is(err, stub.ErrMalformed):
		e.State = Malformed
	case err != nil:
		return nil, err
	case !topic.Owns(e.stub.Object):
		e.State = OtherTopic
	case inv.store != nil && e.stub.Store != inv.store.URI():
		e.State = OtherStore
	}
	if err == nil {
		e.Size, e.SHA256, e.Object = e.stub.Size, hex.EncodeToString(e.stub.SHA256[:]), e.stub.Object.Path()
		if stub.MayBeURI([]byte(e.stub.URI())) {
			e.Store = observe.Text(e.stub.Store)
		}
	}
	return e, nil
}

// Depth says how far List looks into the store.
type Depth int

// The depths: not at all, at each object's size, or at all its bytes.
const (
	StubsOnly Depth = iota
	Sizes
	Digests
)

// List visits a topic's stubs in order, those of aborted and open transactions too.
func (inv *Inventory) List(ctx context.Context, name string, depth Depth, visit func(*Entry) error) error {
	if depth != StubsOnly && inv.store == nil {
		return errNoStore
	}
	topic := topicclient.New(inv.client, name)
	m, err := topic.Metadata(ctx)
	if err != nil {
		return explain(name, err)
	}
	var notTheTopics error
	err = topic.Scan(ctx, m, fetchBytes, func(partition int32, batch []byte) error {
		e, err := inv.entryOf(ownerOf(m), partition, batch)
		if e == nil {
			return err
		}
		if depth != StubsOnly && e.State == Unchecked {
			e.State, notTheTopics = inv.lookUp(ctx, e, depth)
		}
		if notTheTopics == nil {
			notTheTopics = visit(e)
		}
		return notTheTopics
	})
	return cmp.Or(notTheTopics, explain(name, err))
}

func (inv *Inventory) lookUp(ctx context.Context, e *Entry, depth Depth) (state State, err error) {
	if depth == Digests {
		_, err = inv.read(ctx, e)
	} else {
		err = inv.store.Get(ctx, &e.stub, nil)
	}
	switch {
	case errors.Is(err, offload.ErrMissing):
		return Missing, nil
	case err != nil:
		return Unchecked, fmt.Errorf("the object of offset %d in partition %d: %w", e.Offset, e.Partition, err)
	}
	return Present, nil
}
