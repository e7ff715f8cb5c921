// Package proxytest runs a proxy for a test, and reads its log and metrics as an operator would.
package proxytest

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/socket"
	"github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/proxy"
)

// Proxy is a running proxy.
type Proxy struct {
	*proxy.Proxy
	// Stop stops the proxy and waits for it. The test's end does so too.
	Stop func()

	t       testing.TB
	network socket.Network
	mu      sync.Mutex // guards log
	log     strings.Builder
}

// Setting changes the settings of a proxy that is about to start.
type Setting func(*config.Config)

// Mode sets the mode.
func Mode(mode config.Mode) Setting { return func(c *config.Config) { c.Mode = mode } }

// Listen sets the bootstrap address.
func Listen(address string) Setting { return func(c *config.Config) { c.Listen = address } }

// Start starts a proxy on free ports, and waits until it is ready.
func Start(t testing.TB, brokers string, settings ...Setting) *Proxy {
	t.Helper()
	p := StartUnready(t, brokers, settings...)
	kafkatest.Eventually(t, "the proxy is ready", func() bool { return p.Ready() == nil })
	return p
}

// StartUnready is Start without the wait.
func StartUnready(t testing.TB, brokers string, settings ...Setting) *Proxy {
	t.Helper()
	return StartWith(t, proxy.Listen, kafkatest.Loopback, brokers, settings...)
}

// StartWith is StartUnready for a proxy that listen opens on a given network.
func StartWith(t testing.TB, listen func(config.Config, proxy.Options) (*proxy.Proxy, error), network socket.Network, brokers string, settings ...Setting) *Proxy {
	t.Helper()
	cfg := config.Default()
	cfg.Brokers, cfg.Listen, cfg.Admin, cfg.BrokerPorts = []string{brokers}, "127.0.0.1:0", "127.0.0.1:0", 7
	for _, set := range settings {
		set(&cfg)
	}
	p := &Proxy{t: t, network: network}
	var err error
	p.Proxy, err = listen(cfg, proxy.Options{Log: zerolog.New(p)})
	kafkatest.Must(t, err)

	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- p.Serve(ctx) }()
	p.Stop = sync.OnceFunc(func() {
		cancel()
		if err := <-served; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(func() {
		p.Stop()
		if strings.Contains(p.Log(), `"fault":"internal"`) {
			t.Error("the proxy panicked")
		}
		if t.Failed() {
			t.Logf("the proxy's log:\n%s", p.Log())
		}
	})
	return p
}

// Write takes the proxy's log.
func (p *Proxy) Write(line []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.log.Write(line)
}

// Log returns the log so far, as JSON lines.
func (p *Proxy) Log() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.log.String()
}

// WantLog waits for a log line that holds every one of the parts.
func (p *Proxy) WantLog(parts ...string) {
	p.t.Helper()
	kafkatest.Eventually(p.t, "a log line holds "+strings.Join(parts, " and "), func() bool { return len(linesWith(p.Log(), parts)) > 0 })
}

// Dial connects a raw client to the bootstrap port.
func (p *Proxy) Dial() *kafkatest.Client {
	p.t.Helper()
	return kafkatest.DialOn(p.t, p.network, p.Addr())
}

// DialPort connects a raw client to a port that lies above the bootstrap port by so many.
func (p *Proxy) DialPort(above int) *kafkatest.Client {
	p.t.Helper()
	host, _, _ := net.SplitHostPort(p.Addr())
	return kafkatest.DialOn(p.t, p.network, net.JoinHostPort(host, strconv.Itoa(p.Port()+above)))
}

// Port returns the bootstrap port.
func (p *Proxy) Port() int {
	_, port, _ := net.SplitHostPort(p.Addr())
	number, _ := strconv.Atoi(port)
	return number
}

// Get fetches a path from the admin server.
func (p *Proxy) Get(path string) (status int, body string) {
	p.t.Helper()
	client := http.Client{Transport: &http.Transport{DialContext: p.network.DialContext, DisableKeepAlives: true}, Timeout: kafkatest.Patience}
	resp, err := client.Get("http://" + p.AdminAddr() + path)
	kafkatest.Must(p.t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	kafkatest.Must(p.t, err)
	return resp.StatusCode, string(text)
}

// Report fetches the report.
func (p *Proxy) Report() (report diagnosis.Report) {
	p.t.Helper()
	_, body := p.Get("/api/v1/report")
	kafkatest.Must(p.t, json.Unmarshal([]byte(body), &report))
	return report
}

// Series returns the lines of a metric whose labels include the given ones, each written as name="value".
func (p *Proxy) Series(name string, labels ...string) []string {
	p.t.Helper()
	_, body := p.Get("/metrics")
	var series []string
	for _, line := range linesWith(body, labels) {
		if strings.HasPrefix(line, name+"{") || strings.HasPrefix(line, name+" ") {
			series = append(series, line)
		}
	}
	return series
}

// Metric returns the sum of those Series.
func (p *Proxy) Metric(name string, labels ...string) int {
	p.t.Helper()
	sum := 0.0
	for _, line := range p.Series(name, labels...) {
		value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndex(line, " "):]), 64)
		kafkatest.Must(p.t, err)
		sum += value
	}
	return int(sum)
}

// Batches returns how many batches had an outcome.
func (p *Proxy) Batches(outcome string) int {
	p.t.Helper()
	return p.Metric("batchfit_batches_total", `outcome="`+outcome+`"`)
}

// Faults returns how many connections ended in a fault.
func (p *Proxy) Faults(fault string) int {
	p.t.Helper()
	return p.Metric("batchfit_connection_faults_total", `fault="`+fault+`"`)
}

// WaitIdle waits until every connection has ended.
func (p *Proxy) WaitIdle() {
	p.t.Helper()
	kafkatest.Eventually(p.t, "all connections have ended", func() bool { return p.Metric("batchfit_connections") == 0 })
}

func linesWith(text string, parts []string) []string {
	var found []string
lines:
	for line := range strings.Lines(text) {
		for _, part := range parts {
			if !strings.Contains(line, part) {
				continue lines
			}
		}
		found = append(found, line)
	}
	return found
}
