package proxy_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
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

func TestDrainingProxyIsUnreadyAndServesUntilItsClientsLeave(t *testing.T) {
	_, p, client := start(t)
	k.WantCode(t, client.Produce(topic, small(1)), nil)
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		p.Drain(context.Background())
	}()
	k.Eventually(t, "the proxy is unready", func() bool { return p.Ready() != nil })
	latecomer := p.Dial()
	k.WantCode(t, latecomer.Produce(topic, large(2)), nil)
	k.WantCode(t, client.Produce(topic, k.Uncompressed(k.Noise(1, 1, 2*limit))), kerr.MessageTooLarge)
	k.Must(t, client.Close())
	k.Must(t, latecomer.Close())
	<-drained
}
