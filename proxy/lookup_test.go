package proxy_test

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// holdLookup has the broker wait at its next request of an API, and respond to all else as soon as it can.
func (s *steps) holdLookup(key kmsg.Key) *k.Gate {
	gate, next := k.NewGate(s.t), len(s.broker.Requests(key))+1
	s.broker.Script(func(e *k.Exchange) {
		if e.Key == key && e.Nth == next {
			gate.Hold()
		}
	})
	s.responded = len(s.broker.Requests(kmsg.Produce))
	return gate
}

func topicsOf(lookup *k.Exchange) (topics []string) {
	req, _ := lookup.Request.(*kmsg.DescribeConfigsRequest)
	for _, resource := range req.Resources {
		topics = append(topics, resource.ResourceName)
	}
	return slices.Sorted(slices.Values(topics))
}

func TestRoutineRefreshHoldsUpNothingAndCoversAllDueTopicsAtOnce(t *testing.T) {
	inSteps(t, func(t *testing.T, s *steps) {
		topics, all := []string{"a", "b", "c", "d"}, k.Produce("", small(0))
		all.Topics = nil
		for _, name := range topics {
			all.Topics = append(all.Topics, k.Produce(name, small(1)).Topics...)
		}
		s.letGo()
		k.Ask[*kmsg.ProduceResponse](s.client, all)
		time.Sleep(limits.Routine)

		gate := s.holdLookup(kmsg.DescribeConfigs)
		s.client.Send(all, k.Produce("a", small(2)), k.Produce("d", small(3)))
		<-gate.Reached
		s.wantInFlight(3)
		gate.Open()
		k.Receive[*kmsg.ProduceResponse](s.client)
		k.WantCode(t, s.client.Response(), nil)
		k.WantCode(t, s.client.Response(), nil)
		lookups := s.broker.Requests(kmsg.DescribeConfigs)
		k.Equal(t, "lookups", len(lookups), 2)
		k.Equal(t, "topics of the refresh", fmt.Sprint(topicsOf(lookups[1])), fmt.Sprint(topics))
	})
}

func TestTopicsThatFallDueInSeparateRequestsShareARefresh(t *testing.T) {
	inSteps(t, func(t *testing.T, s *steps) {
		topics := []string{"a", "b", "c", "d", "e", "f"}
		produceToEach := func() {
			for _, name := range topics {
				k.WantCode(t, s.client.Produce(name, small(1)), nil)
			}
		}
		s.letGo()
		produceToEach()
		before := len(s.broker.Requests(kmsg.DescribeConfigs))
		time.Sleep(limits.Routine)
		produceToEach()
		time.Sleep(2 * time.Second)
		produceToEach()

		var refreshed []string
		lookups := s.broker.Requests(kmsg.DescribeConfigs)[before:]
		for _, lookup := range lookups {
			refreshed = append(refreshed, topicsOf(lookup)...)
		}
		k.Equal(t, "topics refreshed", fmt.Sprint(refreshed), fmt.Sprint(topics))
		k.Equal(t, "lookups: one as the first fell due, and one for the rest", len(lookups), 2)
	})
}

func TestSmallFirstBatchesOfNewTopicsDoNotWaitForTheirLookups(t *testing.T) {
	inSteps(t, func(t *testing.T, s *steps) {
		gate, topics := s.holdLookup(kmsg.DescribeConfigs), []string{"a", "b", "c", "d", "e"}
		for _, name := range topics {
			s.client.Send(k.Produce(name, current(small(1), 0)))
		}
		<-gate.Reached
		s.wantInFlight(len(topics))
		gate.Open()
		for range topics {
			k.WantCode(t, s.client.Response(), nil)
		}
	})
}

func TestLargeFirstBatchOfANewTopicWaitsForItsLookupAndIsNeverSentWhole(t *testing.T) {
	inSteps(t, func(t *testing.T, s *steps) {
		gate := s.holdLookup(kmsg.DescribeConfigs)
		s.client.Send(k.Produce(topic, large(1)))
		<-gate.Reached
		s.wantInFlight(0)
		gate.Open()
		k.WantCode(t, s.client.Response(), nil)
		k.Equal(t, "requests", len(s.broker.Requests(kmsg.Produce)), 5)
		wantStored(t, s.broker, large(1))
	})
}

func TestSmallFirstBatchOverANewTopicsLimitIsSplitAndNotOvertaken(t *testing.T) {
	for name, batchAt := range map[string]func(k.Batch, int32) k.Batch{"idempotent": current, "not idempotent": func(b k.Batch, _ int32) k.Batch { return b }} {
		t.Run(name, func(t *testing.T) {
			inSteps(t, func(t *testing.T, s *steps) {
				setLimit(s.broker, 3000)
				gate, batches := s.holdLookup(kmsg.DescribeConfigs), []k.Batch{batchAt(small(1), 0), batchAt(k.Uncompressed(k.Noise(2, 1, 100)), 5)}
				s.client.Send(k.Produce(topic, batches[0]), k.Produce(topic, batches[1]))
				<-gate.Reached
				s.wantInFlight(1) // a broker with no state for the producer would store the second
				gate.Open()
				k.WantCode(t, s.client.Response(), nil)
				k.WantCode(t, s.client.Response(), nil)
				wantStored(t, s.broker, batches...)
			})
		})
	}
}

func nameLookups(broker *k.Broker) (lookups int) {
	for _, e := range broker.Requests(kmsg.Metadata) {
		if req, _ := e.Request.(*kmsg.MetadataRequest); len(req.Topics) > 0 && req.Topics[0].Topic == nil {
			lookups++
		}
	}
	return lookups
}

func produceByID(broker *k.Broker, name string, batch k.Batch) *kmsg.ProduceRequest {
	req := k.Produce("", batch)
	req.Version, req.Topics[0].TopicID = 13, broker.TopicID(name)
	return req
}

func TestTopicIDsInTheClientsOwnMetadataNeedNoLookup(t *testing.T) {
	for name, topics := range map[string]int{"held": 3, "streamed": 5000} {
		t.Run(name, func(t *testing.T) {
			broker, p, client := start(t)
			ask := &kmsg.MetadataRequest{Version: 12}
			for i := range topics {
				name := fmt.Sprint("topic-", i)
				ask.Topics = append(ask.Topics, kmsg.MetadataRequestTopic{Topic: &name, TopicID: broker.TopicID(name)})
			}
			k.Equal(t, "topics", len(k.Ask[*kmsg.MetadataResponse](client, ask).Topics), topics)
			for _, name := range []string{"topic-0", fmt.Sprint("topic-", topics-1)} {
				client.Send(produceByID(broker, name, small(1)))
				k.WantCode(t, client.Response(), nil)
				k.Equal(t, "batches under its name", p.Metric("batchfit_batches_total", `topic="`+name+`"`), 1)
			}
			k.Equal(t, "lookups", nameLookups(broker), 0)
		})
	}
}

func TestQueuedRequestsShareALookupOfTheirTopicIDs(t *testing.T) {
	inSteps(t, func(t *testing.T, s *steps) {
		gate := s.holdLookup(kmsg.Metadata) // with which the connection identifies its broker
		s.client.Send(produceByID(s.broker, "a", small(1)), produceByID(s.broker, "b", small(2)), produceByID(s.broker, "c", small(3)))
		synctest.Wait() // all three are queued
		gate.Open()
		for range 3 {
			k.WantCode(t, s.client.Response(), nil)
		}
		k.Equal(t, "lookups", nameLookups(s.broker), 1)
	})
}

func TestBatchesAreSplitThoughTheTableOfTopicIDsIsFull(t *testing.T) {
	broker, p, client := start(t, func(c *config.Config) { c.Memory = 128 << 20 })
	others := &kmsg.MetadataRequest{Version: 12}
	for i := range 8000 {
		name := fmt.Sprintf("other-teams-topic-%05d", i)
		others.Topics = append(others.Topics, kmsg.MetadataRequestTopic{Topic: &name, TopicID: broker.TopicID(name)})
	}
	k.Ask[*kmsg.MetadataResponse](p.Dial(), others)
	for round := range 10 {
		req := k.Produce("", small(0))
		req.Version, req.Topics = 13, nil
		for i := range 100 {
			topic := k.Produce("", k.Uncompressed(k.Noise(1, 11, 1000))).Topics[0]
			topic.TopicID = broker.TopicID(fmt.Sprintf("this-producers-topic-%d-%02d", round, i))
			req.Topics = append(req.Topics, topic)
		}
		resp := k.Ask[*kmsg.ProduceResponse](client, req)
		k.Equal(t, "topics", len(resp.Topics), 100)
		for _, topic := range resp.Topics {
			k.Equal(t, "error", kerr.TypedErrorForCode(topic.Partitions[0].ErrorCode), nil)
		}
	}
}
