package proxy_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/check"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func brokerOf(t *testing.T, address string, clusterID *string) *k.Broker {
	t.Helper()
	broker := k.NewBrokerAt(t, k.Loopback, address, limit)
	setClusterID(broker, clusterID)
	return broker
}

func setClusterID(broker *k.Broker, id *string) {
	broker.Set(func(s *k.BrokerState) { s.ClusterID = id })
}

// wantTurnedAway checks that a client's batch does not reach a broker of another cluster, and that the proxy says why.
func wantTurnedAway(t *testing.T, p *proxytest.Proxy, client *k.Client, other *k.Broker) {
	t.Helper()
	_, _ = client.Write(kmsg.NewRequestFormatter().AppendRequest(nil, k.Produce(topic, small(2)), 1)) // it may be closed already
	client.WantClosed()
	k.Equal(t, "requests to the other cluster", len(other.Requests(kmsg.Produce)), 0)
	p.WantLog(`"level":"error"`, "another cluster", other.Addr(), "second", "first")
	k.Equal(t, "faults", p.Faults("another_cluster") > 0, true)
	k.Contains(t, findingOf(t, p, "another_cluster").Evidence, other.Addr(), "second", "first")
}

func TestSeedOfAnotherClusterIsTurnedAwayWhenTheFirstDies(t *testing.T) {
	t.Parallel()
	first, second := brokerOf(t, "127.0.0.1:0", new("first")), brokerOf(t, "127.0.0.1:0", new("second"))
	second.Script(func(*k.Exchange) {
		k.Eventually(t, "the first has responded", func() bool { return len(first.Requests(kmsg.Metadata)) > 1 })
	})
	p := proxytest.Start(t, first.Addr()+","+second.Addr())
	k.WantCode(t, p.Dial().Produce(topic, small(1)), nil)
	p.WantLog("rejecting a broker", second.Addr())
	first.Close()
	wantTurnedAway(t, p, p.Dial(), second)
	status, body := p.Get("/readyz")
	k.Equal(t, "/readyz", status, http.StatusServiceUnavailable)
	k.Contains(t, body, "another cluster")

	back := brokerOf(t, first.Addr(), new("first"))
	k.WantCode(t, p.Dial().Produce(topic, small(3)), nil)
	wantStored(t, back, small(3))
}

func TestAddressThatComesToLeadToAnotherClusterIsTurnedAwayOnEveryPort(t *testing.T) {
	t.Parallel()
	first := brokerOf(t, "127.0.0.1:0", new("first"))
	p := proxytest.Start(t, first.Addr())
	brokerPort := advertised(p.Dial())[1]
	first.Close()
	second := brokerOf(t, first.Addr(), new("second"))
	wantTurnedAway(t, p, k.Dial(t, brokerPort), second)
	wantTurnedAway(t, p, p.Dial(), second)
}

func TestAnotherClusterIsTurnedAwayWhereOnlyClientsCanAuthenticate(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, _ *k.Client) {
		// The model has no sessions, so Metadata is allowed only just after a SaslAuthenticate.
		var authenticated atomic.Bool
		broker.Script(func(e *k.Exchange) {
			if e.Key == kmsg.SASLAuthenticate {
				authenticated.Store(true)
			}
			e.Hangup = e.Key == kmsg.Metadata && !authenticated.Swap(false)
		})
		authenticate := func() *k.Client {
			client := p.Dial()
			k.Ask[*kmsg.SASLHandshakeResponse](client, &kmsg.SASLHandshakeRequest{Version: 1, Mechanism: "PLAIN"})
			k.Ask[*kmsg.SASLAuthenticateResponse](client, new(kmsg.SASLAuthenticateRequest))
			return client
		}
		p.WantLog("requires SASL")
		setClusterID(broker, new("first"))
		k.Ask[*kmsg.HeartbeatResponse](authenticate(), new(kmsg.HeartbeatRequest))

		setClusterID(broker, new("second"))
		wantTurnedAway(t, p, authenticate(), broker)
		time.Sleep(10 * time.Minute)
		k.Contains(t, fmt.Sprint(p.Ready()), "another cluster")

		setClusterID(broker, new("first"))
		k.WantCode(t, authenticate().Produce(topic, small(1)), nil)
		time.Sleep(2 * time.Second)
		k.Must(t, p.Ready())
	})
}

func TestMissingAndPlaceholderClusterIDsPinNothing(t *testing.T) {
	broker, p, _ := start(t)
	for _, id := range []*string{nil, new("redpanda.initializing"), new("redpanda.1234"), new("redpanda.initializing"), nil, new("redpanda.1234")} {
		setClusterID(broker, id)
		k.WantCode(t, p.Dial().Produce(topic, small(1)), nil)
	}
	k.Equal(t, "findings", len(p.Report().Findings), 0)
}

func TestCheckFailsOnBrokersOfTwoClusters(t *testing.T) {
	t.Parallel()
	first, second := brokerOf(t, "127.0.0.1:0", new("first")), brokerOf(t, "127.0.0.1:0", new("second"))
	run := func(seeds ...string) error {
		cfg := config.Default()
		cfg.Brokers = seeds
		return check.Run(t.Context(), cfg, "", io.Discard)
	}
	k.Must(t, run(first.Addr(), closedPort(t)))
	k.Contains(t, fmt.Sprint(run(first.Addr(), second.Addr())), "more than one cluster", `"first"`, `"second"`)
	formCluster(map[int32]*k.Broker{1: first, 2: second})
	k.Contains(t, fmt.Sprint(run(first.Addr())), "node 2", "another cluster")
}

// Redpanda is modelled from its source: it lists Kafka's configs but accepts these batches, and its Fetch starts at v4.
func TestKafkasOwnRulesAreNotAppliedToRedpanda(t *testing.T) {
	for id, isKafka := range map[string]bool{"redpanda.1234": false, "redpanda.initializing": false, "MkU3OEVBNTcwNTJENDM2Qk": true} {
		t.Run(id, func(t *testing.T) {
			broker, p, client := start(t)
			broker.Set(func(s *k.BrokerState) {
				s.ClusterID, s.OldestFetch, s.Configs = &id, 4, map[string]string{"cleanup.policy": "compact", "segment.bytes": "4000"}
			})
			k.WantCode(t, client.Produce(topic, large(1)), map[bool]*kerr.Error{true: kerr.InvalidRecord}[isKafka])
			k.Equal(t, "limit", p.Metric("batchfit_topic_limit_bytes"), map[bool]int{true: 4000, false: limit}[isKafka])

			broker.Script(func(e *k.Exchange) { e.Hangup = e.Key == kmsg.Produce })
			client.Send(k.Produce(topic, k.Batch{Records: k.Noise(1, 1, 10)}))
			client.WantClosed()
			k.Equal(t, "taken for Kafka 4", strings.Contains(p.Log(), "Kafka 4"), isKafka)
		})
	}
}
