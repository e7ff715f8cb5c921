package main

import (
	"context"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func produceFranzGo(j job) error {
	codecs := map[string]kgo.CompressionCodec{
		"none": kgo.NoCompression(), "gzip": kgo.GzipCompression(), "snappy": kgo.SnappyCompression(),
		"lz4": kgo.Lz4Compression(), "zstd": kgo.ZstdCompression(),
	}
	// Without the last option, franz-go hides an out-of-order error by writing everything again.
	options := []kgo.Opt{
		kgo.SeedBrokers(j.bootstrap), kgo.DefaultProduceTopic(j.topic), kgo.ProducerBatchCompression(codecs[j.codec]),
		kgo.ProducerLinger(time.Duration(j.number("linger", 500)) * time.Millisecond),
		kgo.MetadataMinAge(250 * time.Millisecond), kgo.StopProducerOnDataLossDetected(),
	}
	if bytes := j.number("batch", 4<<20); bytes != libraryDefault {
		options = append(options, kgo.ProducerBatchMaxBytes(int32(bytes)))
	}
	client, err := kgo.NewClient(options...)
	if err != nil {
		return err
	}
	defer client.Close()
	sent, keyless := 0, j.number("keyless", -1) // if that names a record, all the others have keys
	for value := range input() {
		record := kgo.SliceRecord(value)
		if keyless >= 0 && sent != keyless {
			record.Key = value[:8]
		}
		client.Produce(context.Background(), record, func(r *kgo.Record, err error) { report(r.Value, err) })
		sent++
	}
	return client.Flush(context.Background())
}

func consumeFranzGo(j job) error {
	options := []kgo.Opt{kgo.SeedBrokers(j.bootstrap), kgo.ConsumeTopics(j.topic), kgo.ConsumerGroup(j.topic),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil))}
	if bytes := j.number("BrokerMaxReadBytes", libraryDefault); bytes != libraryDefault {
		options = append(options, kgo.BrokerMaxReadBytes(int32(bytes)))
	}
	client, err := kgo.NewClient(options...)
	if err != nil {
		return err
	}
	defer client.Close()
	for left := j.count(); left > 0; {
		fetches := client.PollFetches(context.Background())
		if err := fetches.Err(); err != nil {
			failedToConsume(err)
		}
		for record := range fetches.RecordsAll() {
			consumed(record.Value)
			left--
		}
	}
	return nil
}
