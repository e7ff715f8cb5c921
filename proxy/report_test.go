package proxy_test

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func TestReportTellsOfADeadClusterAndOfItsReturn(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		network := new(k.VirtualNetwork)
		broker := virtualBroker(t, network)
		p := startVirtualProxy(t, network, broker, nil)
		time.Sleep(time.Minute)
		k.Equal(t, "status", p.Report().Proxies[0].Status, diagnosis.Ready)
		broker.Close()
		diedAt := time.Now()
		time.Sleep(time.Minute)
		own, f := p.Report().Proxies[0], findingOf(t, p, "no_broker")
		k.Equal(t, "status and state", own.Status+" "+f.State, "no_broker active")
		k.Equal(t, "it was noticed within 15 s", own.StatusSince.Sub(diedAt) <= 15*time.Second, true)
		virtualBroker(t, network)
		time.Sleep(time.Minute)
		k.Equal(t, "status and state", p.Report().Proxies[0].Status+" "+findingOf(t, p, "no_broker").State, "ready ended")
	})
}

func TestSoftLimitIsAWarningThatNamesItsFlagOrRule(t *testing.T) {
	_, p, client := start(t, proxytest.Mode(config.Flag), func(c *config.Config) {
		c.Limit, c.Rules = 2000, []config.Rule{{Topic: "ruled", Limit: new(config.Size(3000))}}
	})
	k.WantCode(t, client.Produce(topic, small(1)), nil)
	k.WantCode(t, client.Produce("ruled", small(1)), nil)
	findings := p.Report().Findings
	k.Equal(t, "findings", len(findings), 2)
	for i, origin := range []string{"set by --limit", "set by rule 1"} {
		k.Contains(t, findings[i].Severity+findings[i].Evidence, "warning", origin, "none has failed")
		k.Equal(t, "the topic's limit is to be changed", strings.Contains(findings[i].Remedy, "the topic's max.message.bytes"), false)
	}
}

func TestBatchWithAcks0OverTheAssumedLimitIsNotOnlyOverASoftOne(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		denyConfigs(broker)
		client.Send(withoutAcks(k.Produce(topic, k.Uncompressed(k.Noise(1, 2000, 1000)))))
		time.Sleep(time.Minute)
		k.Contains(t, findingOf(t, p, "oversized_batches").Evidence, "2000 records may or may not be stored")
		k.Equal(t, "batches over a soft limit", p.Metric("batchfit_soft_limit_batches_total"), 0)
	}, proxytest.Mode(config.Flag), func(c *config.Config) { c.Limit = 9000 })
}

func TestRecordThatIsTooLargeCanBeFoundAgainWithoutItsContent(t *testing.T) {
	_, p, client := start(t)
	record := k.Noise(1, 1, 2*limit)[0]
	record.Key, record.Headers = []byte("customer-4711"), []kmsg.Header{{Key: "trace", Value: []byte("secret-trace")}}
	client.Produce(topic, k.Uncompressed(append(k.Noise(2, 3, 100), record)))
	sum := sha256.Sum256(record.Key)
	k.Equal(t, "record", *findingOf(t, p, "record_too_large").Record, diagnosis.Record{
		Timestamp: time.UnixMilli(record.Timestamp).UTC(), KeyHash: fmt.Sprintf("%x", sum[:4]), KeyBytes: 13, HeaderBytes: 17, ValueBytes: 2 * limit,
	})
	_, body := p.Get("/api/v1/report")
	k.Equal(t, "content is shown", strings.Contains(body+p.Log(), "customer-") || strings.Contains(body+p.Log(), "secret-"), false)
}

func TestWindowOfAReportIsADurationOrATime(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy, client *k.Client) {
		client.Produce(topic, small(1))
		time.Sleep(2 * time.Minute)
		client.Produce(topic, small(2))
		for since, want := range map[string]string{
			"": `"batches":2,"records":10`, "1m": `"batches":1,"records":5`, "1d12h": `"batches":2,"records":10`,
			time.Now().Add(-time.Minute).UTC().Format(time.RFC3339): `"batches":1,"records":5`,
			"2000-01-01": `"batches":2`, "2000-01-01+00:01+UTC": `"batches":1`,
			"yesterday": "neither a duration", "-5m": "neither a duration", "2999-01-01T00:00:00Z": "in the future",
		} {
			_, body := p.Get("/api/v1/report?since=" + since)
			k.Contains(t, body[:min(len(body), 250)], want)
		}
	})
}

func TestPageAndAPITurnAwayForeignHostsOnLoopback(t *testing.T) {
	_, p, _ := start(t, func(c *config.Config) { c.AdminHosts = []string{"Batchfit.Internal"} })
	status := func(host, path string) int {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+p.AdminAddr()+path, nil)
		k.Must(t, err)
		req.Host, req.Close = host, true
		resp, err := http.DefaultClient.Do(req)
		k.Must(t, err)
		defer resp.Body.Close()
		return resp.StatusCode
	}
	for _, path := range []string{"/", "/page.js", "/api/v1/report"} {
		for _, host := range []string{"localhost", "LOCALHOST.:80", "127.0.0.1:19090", "[::1]:19090", "10.1.2.3", "batchfit.internal:8080"} {
			k.Equal(t, host+path, status(host, path), http.StatusOK)
		}
		for _, host := range []string{"rebound.example", "localhost.rebound.example", "127.0.0.1.rebound.example:19090"} {
			k.Equal(t, host+path, status(host, path), http.StatusForbidden)
		}
	}
	k.Equal(t, "tail", status("rebound.example", "/api/v1/tail"), http.StatusForbidden)
	for _, path := range []string{"/metrics", "/healthz", "/readyz"} {
		k.Equal(t, path, status("rebound.example", path), http.StatusOK)
	}
}
