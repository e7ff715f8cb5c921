// Package loadtest puts the real binary under heavy traffic, and reads its resident memory from the system.
package loadtest

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// Proxy is batchfit as a process.
type Proxy struct {
	*realkafka.Process
	Admin string

	t        testing.TB
	settings Settings
}

// Start runs "serve" until the test ends, and waits until it is ready. Command is the binary, with anything that wraps it.
func Start(t testing.TB, command []string, settings Settings, broker string, flags ...string) *Proxy {
	t.Helper()
	const brokerPorts = 3
	p := &Proxy{t: t, settings: settings, Admin: realkafka.FreeAddress(0)}
	listen := realkafka.FreeAddress(brokerPorts)
	args := slices.Concat([]string{"env"}, settings.Env, command, []string{"serve", "--brokers", broker, "--listen", listen, "--admin", p.Admin, "--state", t.TempDir(), "--broker-ports", fmt.Sprint(brokerPorts)}, flags)
	if settings.Limit > 0 {
		args = append(args, "--container-memory", fmt.Sprint(settings.Limit))
	}
	p.Process = &realkafka.Process{Args: args, Address: listen, LogFile: filepath.Join(t.TempDir(), "batchfit.log")}
	k.Must(t, p.Start())
	t.Cleanup(func() {
		if p.Stop(os.Kill); t.Failed() {
			t.Logf("the proxy's log ends:\n%s", p.Output(4000))
		}
	})
	k.Must(t, p.WaitUp())
	k.Eventually(t, "the proxy is ready", func() bool {
		_, err := p.Get("/readyz")
		return err == nil
	})
	return p
}

// Get fetches a path from the admin server. Any status but 200 is an error.
func (p *Proxy) Get(path string) (string, error) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: k.Patience}
	resp, err := client.Get("http://" + p.Admin + path)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", path, resp.Status)
	}
	return string(body), err
}

// MustGet is Get for a request that has to succeed.
func (p *Proxy) MustGet(path string) string {
	p.t.Helper()
	body, err := p.Get(path)
	k.Must(p.t, err)
	return body
}

// Metric returns the sum of a metric's series.
func (p *Proxy) Metric(name string) (sum int) {
	p.t.Helper()
	for _, series := range regexp.MustCompile(`(?m)^`+name+`(?:\{.*\})? (\S+)$`).FindAllStringSubmatch(p.MustGet("/metrics"), -1) {
		value, err := strconv.ParseFloat(series[1], 64)
		k.Must(p.t, err)
		sum += int(value)
	}
	return sum
}

// WaitForPressure waits until connections wait for memory.
func (p *Proxy) WaitForPressure() {
	p.t.Helper()
	k.Eventually(p.t, "connections wait for memory", func() bool {
		time.Sleep(100 * time.Millisecond)
		return p.Metric("batchfit_memory_waiting_connections") > 0
	})
}

// WaitForReport waits until the report holds some text.
func (p *Proxy) WaitForReport(text string) {
	p.t.Helper()
	k.Eventually(p.t, "the report holds "+text, func() bool {
		time.Sleep(100 * time.Millisecond)
		return strings.Contains(p.MustGet("/api/v1/report"), text)
	})
}

// Peak returns the most memory that the process has had resident.
func (p *Proxy) Peak() int {
	p.t.Helper()
	peak := PeakOf(p.PID())
	k.Equal(p.t, "the proxy runs", peak > 0, true)
	return peak
}

// PeakOf is Peak for any process. It returns 0 for one that has ended.
func PeakOf(pid int) (bytes int) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, _ = fmt.Sscan(rest, &bytes)
	return bytes << 10
}

// WantWithinBound fails the test unless the Peak is within the bound that the proxy states, and that within its container.
func (p *Proxy) WantWithinBound() {
	p.t.Helper()
	bound, peak := p.Metric("batchfit_memory_bound_bytes"), p.Peak()
	p.t.Logf("peak RSS %d MiB, bound %d MiB", peak>>20, bound>>20)
	k.Equal(p.t, "the peak is within the bound", peak <= bound, true)
	k.Equal(p.t, "the bound is within the container's limit", p.settings.Limit == 0 || bound <= p.settings.Limit, true)
}
