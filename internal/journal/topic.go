package journal

import (
	"context"
	"errors"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/internal/ledger"
)

const fetchBytes = 512 << 10

var errTruncated = errors.New("its topic has lost records, or was recreated")

// topic is a store in partition 0 of a Kafka topic, which replicas share. A position is an offset. It fetches only when it has
// to: a consumer that followed the partition would cost each replica a Fetch for every write of any.
type topic struct {
	*Journal
	name    string
	options []kgo.Opt
	client  *topicClient
	writer  usageWriter

	// If known is true, the topic with that id has been read up to the offset next.
	known bool
	id    [16]byte
	next  int64
}

// OpenTopic does not need the cluster to be up. The options are those of the proxy's own account. The caller must call
// Run or Release.
func OpenTopic(name string, options []kgo.Opt, l *ledger.Ledger, retention time.Duration, log zerolog.Logger) *Journal {
	j := newJournal(l, "kafka://"+name, true, retention, log)
	j.store = &topic{Journal: j, name: name, options: options}
	return j
}

func (t *topic) open(ctx context.Context) error {
	end, err := t.connect(ctx)
	if err == nil {
		err = t.readTo(ctx, end)
	}
	if ctx.Err() == nil {
		t.writer.usable.Store(err == nil)
	}
	if err == nil {
		t.writer.read.Store(true)
	}
	return err
}

// connect finds or creates the topic, decides where to read on from, and returns its end offset.
func (t *topic) connect(ctx context.Context) (end int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	if t.client, err = newTopicClient(t.name, t.options); err != nil {
		return 0, err
	}
	created, err := t.client.findOrCreate(ctx, t.retention)
	if err != nil {
		return 0, err
	}
	if created {
		t.log.Info().Int("replication_factor", min(t.client.brokers, replicas)).Msg("created the journal's topic")
	} else if warning, err := t.client.checkConfigs(ctx, t.retention); err != nil && !errors.Is(err, errConfigsUnknown) {
		return 0, err
	} else if warning != "" && !t.known {
		t.log.Warn().Msg("the journal's topic " + warning)
	}
	first, err := t.client.offset(ctx, earliest)
	if err == nil {
		end, err = t.client.offset(ctx, latest)
	}
	if err == nil && !t.known {
		err = t.client.checkRecords(ctx, first, end)
	}
	if err != nil {
		return 0, err
	}
	if t.known && (t.id != t.client.id || end < t.next) {
		t.known = false
		t.log.Warn().Msg("the journal's topic has lost records or was recreated, and is read again from its start")
	}
	if !t.known || t.next < first {
		t.known, t.id, t.next = true, t.client.id, first
		t.ledger.Rewind(first)
		if t.usage != nil && t.writer.read.Load() {
			t.usage.Rewrite()
		}
	}
	return end, nil
}

// readTo reads all before an offset, for as long as the reading makes progress.
func (t *topic) readTo(ctx context.Context, end int64) error {
	for t.next < end {
		records, next, err := t.client.fetch(ctx, t.next, fetchBytes)
		if err != nil {
			return err
		}
		for _, record := range records {
			t.read(record.Offset, record.Value)
			t.readUsage(record)
		}
		t.next = next
	}
	return nil
}

func (t *topic) append(ctx context.Context, entries [][]byte) error {
	records := make([]*kgo.Record, len(entries))
	for i, entry := range entries {
		records[i] = &kgo.Record{Topic: t.name, Value: entry}
	}
	if err := t.client.produce(ctx, records); err != nil {
		return err
	}
	end := t.next
	for _, record := range records {
		switch end = max(end, record.Offset+1); {
		case record.Offset == t.next: // nobody wrote in between
			t.read(record.Offset, record.Value)
			t.next++
		case record.Offset < t.next:
			t.known = false
			return errTruncated
		}
	}
	return t.readTo(ctx, end)
}

// catchUp asks with ListOffsets, since the high watermark in a new leader's Fetch response can be behind (KIP-207).
func (t *topic) catchUp(ctx context.Context) error {
	end, err := t.client.offset(ctx, latest)
	switch {
	case err != nil:
		return err
	case end < t.next:
		return errTruncated
	}
	return t.readTo(ctx, end)
}

func (t *topic) load(ctx context.Context, offset int64) ([]byte, error) {
	records, _, err := t.client.fetch(ctx, offset, 1)
	switch {
	case errors.Is(err, kerr.OffsetOutOfRange): // the topic's retention has deleted it
		return nil, nil
	case len(records) == 0:
		return nil, err
	}
	return records[0].Value, nil
}

func (*topic) tidy() error { return nil }

func (t *topic) close() {
	if t.client != nil {
		t.client.Close()
		t.client = nil
	}
}

func (t *topic) release() { t.writer.close() }
