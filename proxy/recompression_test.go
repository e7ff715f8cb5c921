package proxy_test

import (
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// storeAsLZ4 makes the broker hold its limit against each batch in lz4, and counts the rejections for that.
func storeAsLZ4(broker *k.Broker) (rejections *atomic.Int32) {
	rejections = new(atomic.Int32)
	broker.Set(func(s *k.BrokerState) { s.Configs = map[string]string{"compression.type": "lz4"} })
	broker.Script(func(e *k.Exchange) {
		if req := e.Produce(); req != nil {
			batch, _ := k.Decode(req.Topics[0].Partitions[0].Records)
			if batch.Codec = k.LZ4; len(batch.Encode()) > limit {
				rejections.Add(1)
				e.Reject(kerr.MessageTooLarge)
			}
		}
	})
	return rejections
}

// growsInLZ4 returns gzip of about half the limit, which is well over it in lz4.
func growsInLZ4() k.Batch {
	records := k.Noise(2, 30, 1000)
	for _, r := range records {
		for i := range r.Value {
			r.Value[i] &= 1
		}
	}
	return k.Batch{Magic: 2, Codec: k.Gzip, Records: records}
}

// produceSteadily sends enough alike batches that the size of the next few is predicted.
func produceSteadily(t *testing.T, client *k.Client) (sent []k.Batch) {
	batch := repetitive(40)
	batch.Codec = k.Gzip
	for range 13 {
		k.WantCode(t, client.Produce(topic, batch), nil)
		sent = append(sent, batch)
	}
	return sent
}

func TestWronglyPredictedBatchIsSplitAsIfItHadBeenMeasured(t *testing.T) {
	for name, c := range map[string]struct {
		batch k.Batch
		acks  int16
	}{"acks=all": {growsInLZ4(), -1}, "idempotent": {idempotent(growsInLZ4(), 0), -1}, "acks=0": {growsInLZ4(), 0}} {
		t.Run(name, func(t *testing.T) {
			broker, p, client := start(t)
			rejections := storeAsLZ4(broker)
			sent, behind := produceSteadily(t, client), small(3)
			req := k.Produce(topic, c.batch)
			req.Acks = c.acks
			if client.Send(req, k.Produce(topic, behind)); c.acks != 0 {
				k.WantCode(t, client.Response(), nil)
			}
			k.WantCode(t, client.Response(), nil)
			wantStored(t, broker, append(sent, c.batch, behind)...)
			k.Equal(t, "rejections", rejections.Load(), 1)
			k.Equal(t, "batches split", p.Batches("split"), 1)

			other := k.NewBroker(t, limit)
			rejections = storeAsLZ4(other)
			client = proxytest.Start(t, other.Addr()).Dial()
			k.WantCode(t, client.Produce(topic, small(1)), nil) // a topic's first batch does not wait for its configs
			k.WantCode(t, client.Produce(topic, c.batch), nil)
			k.Equal(t, "rejections when it is measured", rejections.Load(), 0)
			pieces := broker.Stored(topic, 0).Sizes[len(sent):]
			k.Equal(t, "the pieces", fmt.Sprint(pieces[:len(pieces)-1]), fmt.Sprint(other.Stored(topic, 0).Sizes[1:]))
		})
	}
}

func TestWronglyPredictedBatchIsFlaggedWithItsOwnSize(t *testing.T) {
	for _, mode := range []config.Mode{config.Flag, config.Reject} {
		t.Run(string(mode), func(t *testing.T) {
			broker, p, client := start(t, proxytest.Mode(mode))
			storeAsLZ4(broker)
			produceSteadily(t, client)
			k.WantCode(t, client.Produce(topic, growsInLZ4()), kerr.MessageTooLarge)
			k.Equal(t, "batches flagged", p.Batches("flagged"), 1)
			finding := findingOf(t, p, "recompression")
			k.Equal(t, "the size is over the limit", finding.LargestBatch > limit, true)
		})
	}
}

func TestBatchWithoutAResponseIsMeasuredAndNeverPredicted(t *testing.T) {
	broker, p, client := start(t, proxytest.Mode(config.Reject))
	storeAsLZ4(broker)
	produceSteadily(t, client)
	client.Send(withoutAcks(k.Produce(topic, growsInLZ4())))
	p.WantLog(`"outcome":"flagged"`)
	k.Equal(t, "the size is over the limit", findingOf(t, p, "recompression").LargestBatch > limit, true)
}

// As with a low compression.lz4.level, the broker stores three times what batchfit estimates.
func TestEstimatesThatTheBrokerRejectsAreCorrected(t *testing.T) {
	broker, p, client := start(t)
	var rejections atomic.Int32
	broker.Set(func(s *k.BrokerState) { s.Configs = map[string]string{"compression.type": "lz4"} })
	broker.Script(func(e *k.Exchange) {
		if req := e.Produce(); req != nil {
			batch, _ := k.Decode(req.Topics[0].Partitions[0].Records)
			if batch.Codec = k.LZ4; 3*len(batch.Encode()) > limit {
				rejections.Add(1)
				e.Reject(kerr.MessageTooLarge)
			}
		}
	})
	var sent []k.Batch
	for i := range 5 + 40 {
		batch := current(repetitive(40), int32(40*i))
		batch.Codec = k.Gzip
		if i < 40 {
			client.Send(k.Produce(topic, batch))
			sent = append(sent, batch)
		}
		if i >= 5 {
			k.WantCode(t, client.Response(), nil)
		}
	}
	wantStored(t, broker, sent...)
	k.Equal(t, "batches split", p.Batches("split"), 40)
	k.Equal(t, fmt.Sprint(rejections.Load(), " rejections are fewer than the batches"), rejections.Load() < 20, true)
}
