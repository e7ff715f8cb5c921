package demo

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/internal/stub"
)

const (
	records       = 5000
	smallest      = 200
	meanExtra     = 2560
	largestRecord = 9600
	batchBytes    = 5_000_000
)

// traffic returns five seconds' worth of a tracing service's records: mostly small, with a long tail.
func traffic() [][]byte {
	noise := rand.NewChaCha8([32]byte{})
	sizes := rand.New(noise)
	values := make([][]byte, records)
	for i := range values {
		values[i] = make([]byte, min(smallest+int(sizes.ExpFloat64()*meanExtra), largestRecord))
		_, _ = noise.Read(values[i])
	}
	return values
}

// outcome is what was measured of one attempt.
type outcome struct {
	acknowledged, tooLarge int
	readBack, batches      int
	stubs                  int
}

// try produces the values to one address, then reads them back from another.
func try(ctx context.Context, produceTo, readFrom, topic string, values [][]byte) (outcome, error) {
	var o outcome
	if err := o.produce(ctx, produceTo, topic, values); err != nil {
		return o, err
	}
	err := o.read(ctx, readFrom, topic, values)
	return o, err
}

func newProducer(bootstrap, id, topic string, options ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(append(options, kgo.SeedBrokers(bootstrap), kgo.ClientID(id), kgo.DefaultProduceTopic(topic),
		kgo.ProducerBatchMaxBytes(batchBytes), kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.ManualFlushing())...)
}

// batched is a hook of the producer that receives a token for each record that is appended to a batch.
type batched chan struct{}

func (b batched) OnProduceRecordPartitioned(*kgo.Record, int32) { b <- struct{}{} }

func (o *outcome) produce(ctx context.Context, bootstrap, topic string, values [][]byte) error {
	appended := make(batched, len(values))
	client, err := newProducer(bootstrap, "demo-producer", topic, kgo.WithHooks(appended))
	if err != nil {
		return err
	}
	defer client.Close()
	results := make(chan error, len(values))
	for _, value := range values {
		client.Produce(ctx, &kgo.Record{Value: value}, func(_ *kgo.Record, err error) { results <- err })
	}
	// Records wait for the topic's metadata outside any batch. A flush that overtakes them sends a small batch, which fits.
	for range values {
		select {
		case <-appended:
		case err := <-results: // nothing is sent yet, so this is a failure
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	if err := client.Flush(ctx); err != nil {
		return err
	}
	for range values {
		switch err := <-results; {
		case err == nil:
			o.acknowledged++
		case errors.Is(err, kerr.MessageTooLarge):
			o.tooLarge++
		default:
			return err
		}
	}
	return nil
}

// OnFetchBatchRead makes outcome a hook of the consumer.
func (o *outcome) OnFetchBatchRead(kgo.BrokerMetadata, string, int32, kgo.FetchBatchMetrics) {
	o.batches++
}

func (o *outcome) read(ctx context.Context, bootstrap, topic string, values [][]byte) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(bootstrap), kgo.ClientID("demo-consumer"), kgo.ConsumeTopics(topic), kgo.WithHooks(o), kgo.FetchMaxWait(100*time.Millisecond))
	if err != nil {
		return err
	}
	defer client.Close()
	ends, err := kadm.NewClient(client).ListEndOffsets(ctx, topic)
	if err != nil {
		return err
	}
	end, _ := ends.Lookup(topic, 0)
	for seen := 0; seen < int(end.Offset); {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return err
		}
		for record := range fetches.RecordsAll() {
			if seen < len(values) && bytes.Equal(record.Value, values[seen]) {
				o.readBack++
			}
			if n := len(record.Headers); n > 0 && record.Headers[n-1].Key == stub.HeaderKey {
				o.stubs++
			}
			seen++
		}
	}
	return nil
}
