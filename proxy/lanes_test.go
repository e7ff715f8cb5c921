package proxy_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/loadtest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func TestRequestThatNamesAPartitionTwiceIsForwardedThoughItHadToWait(t *testing.T) {
	for _, acks := range []int16{0, -1} {
		t.Run(fmt.Sprint("acks=", acks), func(t *testing.T) {
			inBubble(t, func(t *testing.T, b *k.Broker, _ *proxytest.Proxy, c *k.Client) {
				twice := k.Produce(topic, small(1), small(2))
				twice.Acks, twice.Topics[0].Partitions[1].Partition = acks, 0
				c.Send(k.Produce("other", small(3)), twice, k.Produce(topic, small(4)))
				for range 2 - acks {
					c.Receive()
				}
				k.Equal(t, "Produce requests", len(b.Requests(kmsg.Produce)), 3)
			})
		})
	}
}

func TestBatchesThatFitAreStoredThoughTheirRequestWentInPartsAndTheClientHasClosed(t *testing.T) {
	inSteps(t, func(t *testing.T, s *steps) {
		s.client.Send(k.Produce(topic, small(1)), k.Produce(topic, small(2), small(3)), k.Produce(topic, small(4)))
		s.wantInFlight(2) // each partition's first batch goes ahead of the topic's configs
		k.Must(t, s.client.Close())
		time.Sleep(20 * time.Millisecond)
		s.letGo()
		time.Sleep(time.Minute)
		wantStored(t, s.broker, small(1), small(2), small(4))
	})
}

func TestRequestWithoutAcksWaitsOnlyForItsOwnPartitions(t *testing.T) {
	inSteps(t, func(t *testing.T, s *steps) {
		s.client.Send(k.Produce("a", small(1)), k.Produce("b", small(2)))
		s.respond(nil)
		s.respond(nil)
		k.WantCode(t, s.client.Response(), nil)
		k.WantCode(t, s.client.Response(), nil)
		s.client.Send(k.Produce("a", small(3)), withoutAcks(k.Produce("b", small(4))), withoutAcks(k.Produce("a", small(5))))
		s.wantInFlight(2)
		k.Equal(t, "the second", s.inFlight()[1].Produce().Topics[0].Topic, "b")
	}, proxytest.Mode(config.Flag))
}

// This runs in real time, since a goroutine that waits for a mutex would stop a bubble's clock.
func TestResponseDoesNotWaitForTheWorkingMemoryOfALaterRequest(t *testing.T) {
	broker, p, heavy := start(t, smallPools)
	inflating := k.Batch{Magic: 2, Codec: k.Gzip, Records: append(k.Noise(1, 30, 1000), loadtest.Text(3000)...)}
	client := p.Dial()
	k.WantCode(t, client.Produce("light", small(1)), nil)
	gate, pieces := k.NewGate(t), 0
	broker.Script(func(e *k.Exchange) {
		if e.Key != kmsg.Produce {
			return
		}
		if e.Produce().Topics[0].Topic == "light" {
			time.Sleep(100 * time.Millisecond) // in which the request behind it could begin to wait
		} else if pieces++; pieces == 2 {
			gate.Hold()
		}
	})
	heavy.Send(k.Produce(topic, inflating))
	<-gate.Reached
	client.Send(k.Produce("light", small(2)), k.Produce(topic, inflating))
	k.WantCode(t, client.Response(), nil)
	gate.Open()
	k.WantCode(t, client.Response(), nil)
}

func TestEachBatchGetsItsOwnResponseInWhateverOrderTheBrokerListsThem(t *testing.T) {
	broker, p, client := start(t)
	broker.Script(func(e *k.Exchange) {
		if e.Key != kmsg.Produce {
			return
		}
		for _, t := range e.Responses().Topics {
			for i, entry := range t.Partitions {
				if t.Topic == "b" && entry.Partition == 0 {
					t.Partitions[i].ErrorCode = kerr.InvalidRecord.Code
				}
			}
			slices.Reverse(t.Partitions)
		}
		slices.Reverse(e.Responses().Topics)
	})
	// Requests of many sizes use each other's memory.
	random, batches := rand.New(rand.NewPCG(1, 2)), map[string]int{}
	const requests = 200
	for range requests {
		req := k.Produce("", small(0))
		req.Topics = nil
		for _, name := range []string{"a", "b", "c"} {
			entry := k.Produce(name, slices.Repeat([]k.Batch{k.Uncompressed(k.Noise(1, 1, 10))}, 1+random.IntN(20))...).Topics[0]
			random.Shuffle(len(entry.Partitions), func(i, j int) { entry.Partitions[i], entry.Partitions[j] = entry.Partitions[j], entry.Partitions[i] })
			req.Topics, batches[name] = append(req.Topics, entry), batches[name]+len(entry.Partitions)
		}
		k.Ask[*kmsg.ProduceResponse](client, req)
	}
	for name, want := range batches {
		k.Equal(t, "batches of "+name, p.Metric("batchfit_batches_total", `topic="`+name+`"`), want)
	}
	k.Equal(t, "errors of b", p.Metric("batchfit_broker_errors_total", `topic="b"`), requests)
	k.Equal(t, "all errors", p.Metric("batchfit_broker_errors_total"), requests)
}
