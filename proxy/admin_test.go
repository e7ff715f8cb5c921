package proxy_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/google/pprof/profile"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/tail"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func TestReportAgreesWithTheMetricsAndNamesTheClient(t *testing.T) {
	_, p, client := start(t, proxytest.Mode(config.Flag))
	k.Ask[*kmsg.ApiVersionsResponse](client, &kmsg.ApiVersionsRequest{Version: 3, ClientSoftwareName: "sarama", ClientSoftwareVersion: "v1.62.0"})
	client.Produce(topic, small(1))
	client.Produce(topic, large(2))
	client.Produce("blobs", k.Uncompressed(append(k.Noise(1, 3, 100), k.Noise(2, 1, 2*limit)...)))

	report := p.Report()
	k.Equal(t, "records", report.Records, p.Metric("batchfit_records_total"))
	k.Equal(t, "bytes", report.Bytes, p.Metric("batchfit_batch_size_bytes_sum"))
	k.Equal(t, "findings", len(report.Findings), 2)
	k.Contains(t, report.Findings[0].Evidence, "index 3 of 4 records for partition 0, takes 20072 bytes")
	k.Contains(t, report.Findings[1].Remedy, "Set the producer's Producer.MaxMessageBytes to 9000.")
	c := report.Clients[0]
	k.Equal(t, "client", fmt.Sprint(c.ID, c.Software, c.APIVersions, c.Formats, c.Acks), fmt.Sprint("test-client", "Sarama v1.62.0", "map[ApiVersions:3 Produce:7] [magic 2] [all]"))
}

func TestAdminServerIsReadOnlyAndKeepsProfilesBehindAFlag(t *testing.T) {
	broker, p, _ := start(t)
	status, _ := p.Get("/debug/pprof/")
	k.Equal(t, "profiles without the flag", status, http.StatusNotFound)
	status, _ = proxytest.Start(t, broker.Addr(), func(c *config.Config) { c.Pprof = true }).Get("/debug/pprof/")
	k.Equal(t, "profiles with it", status, http.StatusOK)
	resp, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Post("http://"+p.AdminAddr()+"/api/v1/report", "", nil)
	k.Must(t, err)
	defer resp.Body.Close()
	k.Equal(t, "POST", resp.StatusCode, http.StatusMethodNotAllowed)
}

// Only /debug/vars is there: Prometheus's client imports expvar.
func TestProxyAddsNoRouteOfItsOwnToTheDefaultServeMux(t *testing.T) {
	start(t, func(c *config.Config) { c.Pprof = true })
	for _, path := range []string{"/", "/debug/pprof/", "/debug/pprof/profile", "/debug/requests", "/metrics"} {
		_, pattern := http.DefaultServeMux.Handler(httptest.NewRequest(http.MethodGet, path, nil))
		k.Equal(t, "the handler of "+path, pattern, "")
	}
}

func TestProfilesAreInTheFormatThatPprofReads(t *testing.T) {
	_, p, _ := start(t, func(c *config.Config) { c.Pprof = true })
	for _, path := range []string{"heap?gc=1", "allocs?seconds=0.1", "profile?seconds=0.1"} {
		_, body := p.Get("/debug/pprof/" + path)
		_, err := profile.ParseData([]byte(body))
		k.Must(t, err)
	}
	_, body := p.Get("/debug/pprof/goroutine?debug=2")
	k.Contains(t, body, "proxy.(*Proxy).Serve")
	status, _ := p.Get("/debug/pprof/nonesuch")
	k.Equal(t, "an unknown profile", status, http.StatusNotFound)
}

func openTail(t *testing.T, p *proxytest.Proxy, query string) *bufio.Scanner {
	t.Helper()
	resp, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: 4 * k.Patience}).Get("http://" + p.AdminAddr() + "/api/v1/tail?" + query)
	k.Must(t, err)
	t.Cleanup(func() { _ = resp.Body.Close() })
	return bufio.NewScanner(resp.Body)
}

func TestTailGivesTheBatchesThatItsFilterChooses(t *testing.T) {
	_, p, client := start(t)
	lines := openTail(t, p, "topic=ev*&outcome=split&client=test-*")
	client.Produce(topic, small(1))
	client.Produce("other", large(1))
	client.Produce(topic, large(2))
	var line tail.Line
	lines.Scan()
	k.Must(t, json.Unmarshal(lines.Bytes(), &line))
	k.Contains(t, strings.Join(strings.Fields(line.String()), " "), "split 45466 B 454% 45 records none events/0 test-client 5 pieces")

	status, body := p.Get("/api/v1/tail?outcome=splt")
	k.Equal(t, "status", status, http.StatusBadRequest)
	k.Contains(t, body, "split")
}

func TestSlowTailLosesLinesAndIsToldHowMany(t *testing.T) {
	_, p, client := start(t)
	lines := openTail(t, p, "")
	const requests, partitions = 40, 1000
	batches := make([]k.Batch, partitions)
	for i := range batches {
		batches[i] = k.Uncompressed(k.Noise(1, 1, 1))
	}
	client.ID = strings.Repeat("long", 60) // so that the sockets' buffers fill
	for range requests {
		k.Ask[*kmsg.ProduceResponse](client, k.Produce(topic, batches...))
	}
	read, lost := 0, 0
	for read+lost < requests*partitions && lines.Scan() {
		var gap tail.Gap
		k.Must(t, json.Unmarshal(lines.Bytes(), &gap))
		if lost += int(gap.Dropped); gap.Dropped == 0 {
			read++
		}
	}
	k.Equal(t, "lines read and lost", read+lost, requests*partitions)
	k.Equal(t, "some were lost", lost > 0, true)
}

func TestReportSaysThatBatchesAreMadeToFitOnlyOnceTheyAreStored(t *testing.T) {
	broker, p, client := start(t)
	reached, open := gate(t, broker)
	batches := []k.Batch{idempotent(large(1), 0), idempotent(large(2), 45)}
	client.Send(k.Produce(topic, batches[0]), k.Produce(topic, batches[1]))
	<-reached
	broker.OnProduce(3, func(e *k.Exchange) { e.Hangup = true })
	client.SendRaw([]byte{0, 0, 0, 0}) // the proxy logs this only when it has read both
	p.WantLog("bad_request")
	open()
	p.WaitIdle()
	k.Equal(t, "split, unsent and flagged", fmt.Sprint(p.Batches("split"), p.Batches("unsent"), p.Batches("flagged")), "1 1 0")
	finding := findingOf(t, p, "oversized_batches")
	k.Contains(t, finding.Severity+finding.Evidence, "error", "45 records were not stored: NO_RESPONSE. 27 records may or may not be stored")
	k.Equal(t, "the remedy is the mode in force", strings.Contains(finding.Remedy, "--mode split"), false)

	for _, batch := range batches {
		k.WantCode(t, p.Dial().Produce(topic, batch), nil)
	}
	finding = findingOf(t, p, "oversized_batches")
	k.Contains(t, finding.Severity+finding.Evidence, "warning", "batchfit makes them fit")
}
