package proxy_test

import (
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestRulesApplyToEachTopicOfARequestAndReloadWithoutDroppingAConnection(t *testing.T) {
	var cfg config.Config
	broker, p, client := start(t, func(c *config.Config) {
		c.Mode, c.Rules = config.Flag, []config.Rule{{Topic: "ev*", ClientID: "test-*", Mode: config.Split}, {Topic: "banned", Mode: config.Reject}}
		cfg = *c
	})
	outcomes := func() string {
		req := k.Produce(topic, large(1))
		for _, other := range []string{"watched", "banned"} {
			req.Topics = append(req.Topics, k.Produce(other, large(1)).Topics...)
		}
		for i, t := range req.Topics {
			req.Version, req.Topics[i].TopicID = 13, broker.TopicID(t.Topic)
		}
		k.Ask[*kmsg.ProduceResponse](client, req)
		return fmt.Sprint(p.Batches("split"), p.Batches("flagged"), p.Batches("rejected"))
	}
	k.Equal(t, "split, flagged and rejected", outcomes(), "1 1 1")
	wantStored(t, broker, large(1))

	cfg.Rules = []config.Rule{{Topic: "*", Mode: "cut"}}
	k.Contains(t, fmt.Sprint(p.Reload(cfg)), "rule 1: mode")
	k.Equal(t, "under the old rules", outcomes(), "2 2 2")

	cfg.Rules = []config.Rule{{Topic: "*", Mode: config.Split, Limit: new(config.Size(3000))}}
	k.Must(t, p.Reload(cfg))
	k.Equal(t, "under the new rules", outcomes(), "5 2 2")
	k.Equal(t, "pieces within the rule's limit", len(broker.Stored("watched", 0).Sizes), 23)
}

func TestNothingIsDecidedBeforeATopicsNameIsKnown(t *testing.T) {
	broker, p, first := start(t, func(c *config.Config) {
		c.Mode, c.Rules = config.Flag, []config.Rule{{Topic: topic, Mode: config.Split}}
	})
	byID := func(batch k.Batch, partition int32) *kmsg.ProduceRequest {
		req := k.Produce("", batch)
		req.Version, req.Topics[0].TopicID, req.Topics[0].Partitions[0].Partition = 13, broker.TopicID(topic), partition
		return req
	}
	// The first connection's lookup is held until a second one has produced.
	var lookups atomic.Int32
	lookup := k.NewGate(t)
	broker.Script(func(e *k.Exchange) {
		if req, ok := e.Request.(*kmsg.MetadataRequest); ok && len(req.Topics) > 0 && lookups.Add(1) == 1 {
			lookup.Hold()
		}
	})
	first.Send(byID(large(1), 0), byID(large(2), 0), byID(large(3), 0))
	<-lookup.Reached
	second := p.Dial()
	second.Send(byID(large(4), 1))
	k.WantCode(t, second.Response(), nil)
	lookup.Open()
	for range 3 {
		k.WantCode(t, first.Response(), nil)
	}
	wantStored(t, broker, large(1), large(2), large(3))
	k.Equal(t, "split under the topic's name", p.Metric("batchfit_batches_total", `topic="events"`, `outcome="split"`), 4)
	k.Equal(t, "lookups", lookups.Load(), 2)
}
