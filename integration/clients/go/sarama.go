package main

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/IBM/sarama"
)

func saramaConfig(j job) (*sarama.Config, error) {
	cfg := sarama.NewConfig()
	var err error
	cfg.Version, err = sarama.ParseKafkaVersion(cmp.Or(j.settings["version"], "2.8.0"))
	return cfg, err
}

func produceSarama(j job) error {
	cfg, err := saramaConfig(j)
	if err != nil {
		return err
	}
	cfg.Producer.MaxMessageBytes, cfg.Producer.Flush.Frequency = cmp.Or(j.number("MaxMessageBytes", 20<<20), cfg.Producer.MaxMessageBytes), 500*time.Millisecond
	cfg.Producer.Return.Successes = true
	if err := cfg.Producer.Compression.UnmarshalText([]byte(j.codec)); err != nil {
		return err
	}
	producer, err := sarama.NewAsyncProducer([]string{j.bootstrap}, cfg)
	if err != nil {
		return err
	}
	var unreported sync.WaitGroup
	go func() {
		for m := range producer.Successes() {
			value, _ := m.Value.Encode()
			report(value, nil)
			unreported.Done()
		}
	}()
	go func() {
		for failure := range producer.Errors() {
			value, _ := failure.Msg.Value.Encode()
			report(value, failure.Err)
			unreported.Done()
		}
	}()
	for value := range input() {
		unreported.Add(1)
		producer.Input() <- &sarama.ProducerMessage{Topic: j.topic, Value: sarama.ByteEncoder(value)}
	}
	unreported.Wait() // a closing producer flushes at once, which would cut the batches wherever it has got to
	return producer.Close()
}

// saramaReader stops the group's session after a number of records.
type saramaReader struct {
	left int
	stop context.CancelFunc
}

func (*saramaReader) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (*saramaReader) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (r *saramaReader) ConsumeClaim(_ sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for m := range claim.Messages() {
		consumed(m.Value)
		if r.left--; r.left == 0 {
			r.stop()
		}
	}
	return nil
}

func consumeSarama(j job) error {
	cfg, err := saramaConfig(j)
	if err != nil {
		return err
	}
	cfg.Consumer.Offsets.Initial, cfg.Consumer.MaxWaitTime = sarama.OffsetOldest, 100*time.Millisecond
	cfg.Consumer.Return.Errors = true
	sarama.MaxResponseSize = int32(j.number("MaxResponseSize", int(sarama.MaxResponseSize)))
	group, err := sarama.NewConsumerGroup([]string{j.bootstrap}, j.topic, cfg)
	if err != nil {
		return err
	}
	defer group.Close()
	go func() {
		for err := range group.Errors() {
			failedToConsume(err)
		}
	}()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	return group.Consume(ctx, []string{j.topic}, &saramaReader{j.count(), stop})
}
