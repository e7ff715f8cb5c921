//go:build integration && linux

package integration

import (
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/loadtest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// throttledProducers starts a proxy with 20 producers of 5 MB batches that share a quota of 1 MB a second. It returns once
// they have spent its memory and the broker has throttled them.
func (c cluster) throttledProducers(settings loadtest.Settings) (p *loadtest.Proxy, topic string) {
	topic = c.topic()
	_, err := c.Admin.AlterClientQuotas(c.ctx(), []kadm.AlterClientQuotaEntry{{
		Entity: kadm.ClientQuotaEntity{{Type: "client-id", Name: &topic}},
		Ops:    []kadm.AlterClientQuotaOp{{Key: "producer_byte_rate", Value: 1e6}},
	}})
	k.Must(c.t, err)
	settle()
	p = loadtest.Start(c.t, batchfit(c.t), settings, c.Addr())
	loadtest.Flood(c.t, p.Address, 20, loadtest.Frame(topic, k.Produce(topic, k.Uncompressed(k.Noise(1, 5000, 990)))))
	p.WaitForReport("A quota or a slow broker")
	return p, topic
}

func TestLightClientIsServedBesideProducersUnderAQuota(t *testing.T) {
	t.Parallel()
	for _, settings := range []loadtest.Settings{loadtest.Sidecar(t, ".."), loadtest.Defaults} {
		t.Run(settings.Name, func(t *testing.T) {
			c := newKafka(t)
			topic := c.topic()
			p, throttled := c.throttledProducers(settings)
			loadtest.Light(t, p.Address, topic, 200)
			k.Equal(t, "the light client's records", c.end(topic, 0), 201*20)
			k.Equal(t, "the producers still wait", p.Metric("batchfit_memory_waiting_connections") > 0, true)
			k.Contains(t, p.Output(1<<20), "connections are waiting for memory", `"heaviest_client_id":"`+throttled)
			p.WantWithinBound()
		})
	}
}

// BenchmarkLightClientBesideAQuota compares a light client's pace through that proxy with that through an idle one. Each
// iteration is one round of both.
func BenchmarkLightClientBesideAQuota(b *testing.B) {
	started, err := realkafka.Start(realkafka.Options{Version: "4.4.0", Brokers: 1})
	k.Must(b, err)
	defer started.Close()
	for _, settings := range []loadtest.Settings{loadtest.Sidecar(b, ".."), loadtest.Defaults} {
		b.Run(settings.Name, func(b *testing.B) {
			c := cluster{started, b}
			topic, idle := c.topic(), loadtest.Start(b, batchfit(b), settings, c.Addr())
			loadtest.Light(b, idle.Address, topic, 2000) // warms the broker up
			pressed, _ := c.throttledProducers(settings)
			var ratios []float64
			for b.Loop() {
				ratios = append(ratios, loadtest.Light(b, pressed.Address, topic, 500)/loadtest.Light(b, idle.Address, topic, 500))
			}
			slices.Sort(ratios)
			b.ReportMetric(ratios[len(ratios)/2], "pressed/idle")
			b.ReportMetric(float64(pressed.Peak()>>20), "peak-MiB")
		})
	}
}
