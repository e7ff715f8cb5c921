package proxy_test

import (
	"slices"
	"testing"
	"testing/synctest"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/proxy"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	topic = "events"
	// At this limit a piece holds nine records of small or large.
	limit = 10_000
)

// small returns a batch that fits, and large one that takes five pieces.
func small(seed uint64) k.Batch { return k.Uncompressed(k.Noise(seed, 5, 1000)) }
func large(seed uint64) k.Batch { return k.Uncompressed(k.Noise(seed, 45, 1000)) }

func idempotent(batch k.Batch, sequence int32) k.Batch {
	batch.Producer = &k.Producer{ID: 7, Sequence: sequence}
	return batch
}

func withoutAcks(req *kmsg.ProduceRequest) *kmsg.ProduceRequest {
	req.Acks = 0
	return req
}

func start(t *testing.T, settings ...proxytest.Setting) (*k.Broker, *proxytest.Proxy, *k.Client) {
	t.Helper()
	t.Parallel()
	broker := k.NewBroker(t, limit)
	p := proxytest.Start(t, broker.Addr(), settings...)
	return broker, p, p.Dial()
}

// inBubble runs a test that waits for timers, on a virtual network and with synctest's clock.
func inBubble(t *testing.T, test func(*testing.T, *k.Broker, *proxytest.Proxy, *k.Client), settings ...proxytest.Setting) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		broker, p := startVirtual(t, nil, settings...)
		synctest.Wait()
		test(t, broker, p, p.Dial())
	})
}

// startVirtual starts a broker and a proxy on a virtual network. The hooks see the proxy's log.
func startVirtual(t *testing.T, hooks []zerolog.Hook, settings ...proxytest.Setting) (*k.Broker, *proxytest.Proxy) {
	network := new(k.VirtualNetwork)
	broker := virtualBroker(t, network)
	return broker, startVirtualProxy(t, network, broker, hooks, settings...)
}

func virtualBroker(t *testing.T, network *k.VirtualNetwork) *k.Broker {
	return k.NewBrokerAt(t, network, "127.0.0.1:9092", limit)
}

func startVirtualProxy(t *testing.T, network *k.VirtualNetwork, broker *k.Broker, hooks []zerolog.Hook, settings ...proxytest.Setting) *proxytest.Proxy {
	listen := func(cfg config.Config, options proxy.Options) (*proxy.Proxy, error) {
		cfg.Listen, cfg.Admin, options.Log = "127.0.0.1:19092", "127.0.0.1:19090", options.Log.Hook(hooks...)
		return proxy.ListenOn(network, cfg, options)
	}
	return proxytest.StartWith(t, listen, network, broker.Addr(), settings...)
}

func findingOf(t *testing.T, p *proxytest.Proxy, kind string) diagnosis.Finding {
	t.Helper()
	findings := p.Report().Findings
	i := slices.IndexFunc(findings, func(f diagnosis.Finding) bool { return f.Kind == kind })
	k.Equal(t, "there is a finding "+kind, i >= 0, true)
	return findings[i]
}

func wantStored(t *testing.T, broker *k.Broker, batches ...k.Batch) {
	t.Helper()
	var want [][]byte
	for _, batch := range batches {
		want = append(want, k.Values(batch.Records)...)
	}
	k.SameValues(t, k.Values(broker.Stored(topic, 0).Records), want)
}

func waitStored(t *testing.T, broker *k.Broker, records int) {
	t.Helper()
	k.Eventually(t, "the records are stored", func() bool { return len(broker.Stored(topic, 0).Records) >= records })
}

func setLimit(broker *k.Broker, bytes int) { broker.Set(func(s *k.BrokerState) { s.Limit = bytes }) }
func denyConfigs(broker *k.Broker)         { broker.Set(func(s *k.BrokerState) { s.DenyConfigs = true }) }

// gate makes the broker wait at its second Produce request. It returns when that has arrived, and how to go on.
func gate(t *testing.T, broker *k.Broker) (reached <-chan struct{}, open func()) {
	g := k.NewGate(t)
	broker.OnProduce(2, func(*k.Exchange) { g.Hold() })
	return g.Reached, g.Open
}

// alwaysRespond makes the broker give this response to every request of its API.
func alwaysRespond(broker *k.Broker, resp kmsg.Response) {
	broker.Script(func(e *k.Exchange) {
		if e.Key.Int16() == resp.Key() {
			e.Response = resp
		}
	})
}
