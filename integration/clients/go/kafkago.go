package main

import (
	"context"
	"errors"
	"io"
	"log"
	"runtime"
	"time"

	"github.com/segmentio/kafka-go"
)

// produceKafkaGo keeps the Writer's defaults, acks=0 among them, unless settings say otherwise.
func produceKafkaGo(j job) error {
	// kafka-go reports a send before it returns the connection to its pool. On a second processor the next batch can
	// find the pool empty and open another connection, and with acks=0 nothing orders the two.
	runtime.GOMAXPROCS(1)
	w := &kafka.Writer{
		Addr: kafka.TCP(j.bootstrap), Topic: j.topic, RequiredAcks: kafka.RequiredAcks(j.number("acks", 0)),
		BatchSize: j.number("BatchSize", 0), BatchBytes: int64(j.number("BatchBytes", 0)),
	}
	if err := w.Compression.UnmarshalText([]byte(j.codec)); err != nil {
		return err
	}
	var messages []kafka.Message
	for value := range input() {
		messages = append(messages, kafka.Message{Value: value})
	}
	err := w.WriteMessages(context.Background(), messages...)
	for _, m := range messages {
		report(m.Value, err)
	}
	return w.Close()
}

func consumeKafkaGo(j job) error {
	r := kafka.NewReader(kafka.ReaderConfig{
		Brokers: []string{j.bootstrap}, Topic: j.topic, GroupID: j.topic, CommitInterval: time.Second,
		ErrorLogger: log.Default(),
	})
	for left := j.count(); left > 0; {
		m, err := r.ReadMessage(context.Background())
		if errors.Is(err, io.EOF) { // the reader has ended
			return err
		} else if err != nil {
			failedToConsume(err)
			continue
		}
		consumed(m.Value)
		left--
	}
	return nil // Close would wait for the Fetch in flight, up to 10 s
}
