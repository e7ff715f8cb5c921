//go:build integration

package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

func TestVersionsSaidToBeRejectedAreThoseThatKafka4Rejects(t *testing.T) {
	t.Parallel()
	oldest := func(c cluster) map[kmsg.Key]int16 {
		versions := map[kmsg.Key]int16{}
		for _, api := range k.Ask[*kmsg.ApiVersionsResponse](k.Dial(t, c.Addr()), kmsg.NewPtrApiVersionsRequest()).ApiKeys {
			versions[kmsg.Key(api.ApiKey)] = api.MinVersion
		}
		return versions
	}
	before := oldest(oldKafka(t))
	for key, version := range oldest(newKafka(t)) {
		// Produce is advertised wrongly, and only brokers write transaction markers.
		if _, existed := before[key]; existed && key != kmsg.Produce && key != kmsg.WriteTxnMarkers {
			k.Equal(t, key.Name(), diagnosis.OldestOnKafka4[key], version)
		}
	}
}

func startProcess(t *testing.T, address string, args ...string) {
	t.Helper()
	p := &realkafka.Process{Args: args, Address: address, LogFile: filepath.Join(t.TempDir(), "log")}
	k.Must(t, p.Restart(os.Kill))
	t.Cleanup(func() { p.Stop(os.Kill) })
}

func TestAlertsPassTheirTests(t *testing.T) {
	t.Parallel()
	k.Must(t, run("../deploy/prometheus", "promtool", "test", "rules", "alerts_test.yaml"))
}

func TestEveryDashboardQueryFindsDataInAPrometheusThatScrapesTheDemo(t *testing.T) {
	t.Parallel()
	admin, listen, server, dir := realkafka.FreeAddress(0), realkafka.FreeAddress(97), realkafka.FreeAddress(0), t.TempDir()
	startProcess(t, admin, batchfit(t)[0], "demo", "--keep", "--listen", listen, "--admin", admin)
	k.Dial(t, listen).SendRaw([]byte("GET / a fault to count"))
	settings := filepath.Join(dir, "prometheus.yaml")
	k.Must(t, os.WriteFile(settings, fmt.Appendf(nil, "scrape_configs: [{job_name: demo, scrape_interval: 500ms, static_configs: [{targets: [%q]}]}]", admin), 0o644))
	startProcess(t, server, "prometheus", "--config.file", settings, "--storage.tsdb.path", dir, "--web.listen-address", server)

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	text, err := os.ReadFile("../deploy/prometheus/dashboard.json")
	k.Must(t, err)
	k.Must(t, json.Unmarshal(text, &dashboard))
	k.Equal(t, "the dashboard has panels", len(dashboard.Panels) > 0, true)
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			query := strings.NewReplacer("$topic", ".*", "$__rate_interval", "1m").Replace(target.Expr)
			k.Eventually(t, query+" finds data", func() bool {
				resp, err := http.Get("http://" + server + "/api/v1/query?query=" + url.QueryEscape(query))
				k.Must(t, err)
				defer resp.Body.Close()
				var response struct {
					Data struct{ Result []json.RawMessage }
				}
				return json.NewDecoder(resp.Body).Decode(&response) == nil && len(response.Data.Result) > 0
			})
		}
	}
}
