//go:build integration

package integration

import (
	"encoding/json"
	"flag"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
	"github.com/batchfit/batchfit/protocol"
)

var screenshots = flag.String("screenshots", "", "a directory in which to keep the screenshots of the live page")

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

// browse opens the live page in headless Chromium, and returns its DOM once it has drawn.
func browse(t *testing.T, admin, name string, dark bool) string {
	t.Helper()
	dir := *screenshots
	if dir == "" {
		dir = t.TempDir()
	}
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--user-data-dir=" + t.TempDir(), "--virtual-time-budget=1500", "--hide-scrollbars",
		"--window-size=1240,1120", "--screenshot=" + filepath.Join(dir, name+".png"), "--dump-dom",
	}
	if dark {
		args = append(args, "--blink-settings=preferredColorScheme=0")
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox")
	}
	dom, err := realkafka.Command("chromium", append(args, "http://"+admin+"/")...).Output()
	k.Must(t, err)
	k.Contains(t, string(dom), ">live</p>")
	return string(dom)
}

func TestLivePageWhenEmptyAndWithAThousandTopicsAndMarkup(t *testing.T) {
	t.Parallel()
	p := proxytest.Start(t, k.NewBroker(t, 10_000).Addr(), proxytest.Mode(config.Flag))
	k.Contains(t, browse(t, p.AdminAddr(), "empty", false), "No batches yet", "No client has connected")

	client := p.Dial()
	for i := range 1000 {
		for j := range 3 {
			client.Produce(fmt.Sprint("a-rather-long-name-for-a-topic-with-the-number-", i), k.Uncompressed(k.Noise(1, 1+(i+3*j)%8, 100+i%900)))
		}
	}
	client.ID = `<img src=x onerror="document.title='run'"><script>document.title='run'</script>`
	client.Produce("<b>markup</b>", k.Batch{Magic: 2, Codec: int8(protocol.Gzip), Records: k.Noise(1, 50, 1000)})
	for _, dark := range []bool{false, true} {
		dom := browse(t, p.AdminAddr(), fmt.Sprint("crowded-dark-", dark), dark)
		k.Contains(t, dom, "<title>batchfit</title>", "<td>&lt;img src=x", "&lt;b&gt;markup&lt;/b&gt;</h3>", "Batches are over the limit", "992 further topics")
		k.Equal(t, "markup became elements", strings.Contains(dom, "<img") || strings.Count(dom, "<script") != 1, false)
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
	k.Contains(t, browse(t, admin, "demo", false), "A single record is too large", "tracer")
}
