package proxy_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/usage"
)

func needsIn(report diagnosis.Report) string {
	var needs []string
	for _, n := range report.Removal.Needs {
		needs = append(needs, fmt.Sprint(n.ClientID, " ", n.Topic, " ", n.Reason, " ", n.Batches, " soft=", n.SoftLimit))
	}
	return strings.Join(needs, ", ")
}

func TestReportKnowsWhoNeededTheProxyAfterARestart(t *testing.T) {
	dir := t.TempDir()
	broker, p, client := start(t, state(dir))
	client.ID = "tracer"
	k.WantCode(t, client.Produce(topic, small(1)), nil)
	k.Equal(t, "answer", p.Report().Removal.Answer, usage.Unknown)
	k.WantCode(t, client.Produce(topic, large(1)), nil)
	p.Stop()

	report := proxytest.Start(t, broker.Addr(), state(dir)).Report()
	k.Equal(t, "needs", needsIn(report), "tracer events split 1 soft=false")
	var text strings.Builder
	k.Must(t, report.WriteText(&text))
	k.Contains(t, text.String(), "Can I remove the proxy?", "No: 1 client needed it", "tracer")
}

func TestProxyWithoutStateSaysYesAfterAnHourOfBatchesThatFit(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy, client *k.Client) {
		k.WantCode(t, client.Produce(topic, small(1)), nil)
		time.Sleep(time.Hour)
		k.Contains(t, p.Report().Removal.Text, "Yes", "the 1 hour watched", "in memory only")
	})
}

func TestMergedReportHasTheNeedsOfEveryReplica(t *testing.T) {
	broker, first, client := start(t)
	second := proxytest.Start(t, broker.Addr())
	for _, client := range []*k.Client{client, second.Dial()} {
		client.ID = "tracer"
		k.WantCode(t, client.Produce(topic, large(1)), nil)
	}
	old := diagnosis.Replica{Admin: "old"}
	merged := diagnosis.Merge([]diagnosis.Replica{old, {Admin: "a", Report: first.Report()}, {Admin: "b", Report: second.Report()}})
	k.Equal(t, "needs", needsIn(merged), "tracer events split 2 soft=false")
	k.Contains(t, merged.Removal.Text, "The proxy at old")
}

func TestSoftLimitIsToldFromTheBrokersInMetricsAndInTheRecord(t *testing.T) {
	for mode, outcome := range map[config.Mode]string{config.Flag: "flagged", config.Split: "split"} {
		t.Run(outcome, func(t *testing.T) {
			_, p, client := start(t, proxytest.Mode(mode), func(c *config.Config) { c.Limit = 3000 })
			client.ID = "tracer"
			k.WantCode(t, client.Produce(topic, small(1)), nil)
			k.Equal(t, "records not stored", p.Metric("batchfit_records_not_stored_total"), 0)
			k.Equal(t, "needs", needsIn(p.Report()), map[config.Mode]string{config.Split: "tracer events split 1 soft=true"}[mode])
			client.Produce(topic, large(1))
			k.Equal(t, "batches", p.Batches(outcome), 2)
			k.Equal(t, "those over only the soft limit", p.Metric("batchfit_soft_limit_batches_total", outcome), 1)
		})
	}
}

func TestRecordsThatAreSentAgainCountOnceAsNotStored(t *testing.T) {
	_, p, client := start(t, proxytest.Mode(config.Flag))
	client.ID = "tracer"
	for range 2 {
		k.WantCode(t, client.Produce(topic, large(1)), kerr.MessageTooLarge)
	}
	labels := []string{`client_id="tracer"`, `error="MESSAGE_TOO_LARGE"`, `topic="events"`}
	k.Equal(t, "records", p.Metric("batchfit_records_not_stored_total", labels...), 45)
	k.Equal(t, "resends", p.Metric("batchfit_failed_resends_total", labels...), 1)
}

func TestOldClientIsInTheRecordAndInTheKafka4Metric(t *testing.T) {
	_, p, client := start(t, func(c *config.Config) { c.Bridge = true })
	client.ID = "legacy"
	k.WantCode(t, client.Produce(topic, k.Batch{Magic: 1, Records: k.Noise(1, 2, 10)}), nil)
	k.Equal(t, "needs", needsIn(p.Report()), "legacy events bridged 1 soft=false")
	k.Equal(t, "clients", p.Metric("batchfit_clients_rejected_by_kafka4", `api="Produce"`, `client_id="legacy"`), 1)
}

func TestMetricShowsWhetherTheClusterResponds(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, _ *k.Client) {
		k.Contains(t, strings.Join(p.Series("batchfit_cluster_up"), ""), "batchfit_cluster_up 1")
		broker.Close()
		time.Sleep(10 * time.Second)
		k.Contains(t, strings.Join(p.Series("batchfit_cluster_up"), ""), "batchfit_cluster_up 0")
	})
}

func TestProxyGivesNoYesThatALimitOfItsOwnOrADeadClusterHides(t *testing.T) {
	for name, c := range map[string]struct {
		limit, maxRequestSize config.Size
		arrange               func(*k.Broker)
		dies                  bool
		want                  string
	}{
		"the broker's limit is unknown": {limit: 9000, arrange: denyConfigs, want: "no"},
		"the request is too large":      {limit: 9000, maxRequestSize: 40_000, arrange: func(b *k.Broker) { setLimit(b, 100_000) }, want: "no"},
		"the limit is only soft":        {limit: 9000, arrange: func(b *k.Broker) { setLimit(b, 100_000) }, want: "yes"},
		"the cluster is dead":           {arrange: func(b *k.Broker) { setLimit(b, 100_000) }, dies: true, want: "unknown"},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
				c.arrange(broker)
				if k.WantCode(t, client.Produce(topic, large(1)), nil); c.dies {
					broker.Close()
				}
				time.Sleep(time.Hour)
				k.Equal(t, "answer", p.Report().Removal.Answer, c.want)
			}, func(s *config.Config) { s.Limit, s.MaxRequestSize = c.limit, c.maxRequestSize })
		})
	}
}
