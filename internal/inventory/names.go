package inventory

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
)

// names has the random part of each object that must stay. The store, cluster and topic that a stub gives are left out: a
// folder can be mounted at two paths, and a doubt is to keep an object.
type names map[string]bool

var objectName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`/(n?[0-9a-f]{32})\b`) })

// readNames adds what a topic's stubs name, and fails unless it has understood every batch.
func (inv *Inventory) readNames(ctx context.Context, m *topicclient.Metadata, named names) error {
	return topicclient.New(inv.client, m.Name).Scan(ctx, m, fetchBytes, func(partition int32, batch []byte) error {
		records, err := topicclient.Records(batch)
		if err != nil {
			return fmt.Errorf("the batch at offset %d cannot be decoded: %w", stub.Offset(batch), err)
		}
		for _, record := range records {
			named.addLookalike(record)
		}
		e, err := inv.entryOf(ownerOf(m), partition, batch)
		switch {
		case e == nil:
			return err
		case e.State == UnknownVersion:
			return fmt.Errorf("offset %d: %w; upgrade batchfit, or name the other topics to prune", e.Offset, stub.ErrVersion)
		}
		named[e.stub.Object.Name] = true
		return nil
	})
}

// addLookalike keeps what a record may name although the proxy would not resolve it: a stub that is malformed, has lost its
// headers to an old message format, or shares a batch. A person, or a deserializer that reads the URI, can still use that.
func (n names) addLookalike(record *kgo.Record) {
	header := slices.IndexFunc(record.Headers, func(h kgo.RecordHeader) bool { return h.Key == stub.HeaderKey })
	if header < 0 && !stub.MayBeURI(record.Value) {
		return
	}
	n.addAllIn(record.Value)
	if header >= 0 {
		n.addAllIn(record.Headers[header].Value)
	}
}

func (n names) addAllIn(text []byte) {
	const longest = 16 << 10
	for _, match := range objectName().FindAllSubmatch(text[:min(len(text), longest)], -1) {
		n[string(match[1])] = true
	}
}
