package metrics_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/metrics"
)

// withOffloadSeries also returns a function that gives the series of offload, a line each.
func withOffloadSeries(t *testing.T, maxLabels int) (*metrics.Metrics, func() string) {
	registry := prometheus.NewRegistry()
	m, err := metrics.New(registry, maxLabels)
	k.Must(t, err)
	return m, func() string {
		families, err := registry.Gather()
		k.Must(t, err)
		var text strings.Builder
		for _, family := range families {
			if !strings.Contains(family.GetName(), "offload") && !strings.Contains(family.GetName(), "stub") {
				continue
			}
			for _, series := range family.GetMetric() {
				text.WriteString(strings.TrimPrefix(family.GetName(), "batchfit_"))
				for _, label := range series.GetLabel() {
					text.WriteString(" " + label.GetValue())
				}
				fmt.Fprintln(&text, " =", series.GetCounter().GetValue()+series.GetGauge().GetValue()+series.GetHistogram().GetSampleSum())
			}
		}
		return text.String()
	}
}

func TestOffloadHasNoSeriesUntilItDoesSomething(t *testing.T) {
	m, series := withOffloadSeries(t, 5)
	for _, outcome := range []observe.Outcome{observe.Fit, observe.Split, observe.Unsplittable} {
		m.Batch(&observe.Batch{Topic: "span", Outcome: outcome})
	}
	k.Equal(t, "series", series(), "")

	batch := observe.Batch{Topic: "span", ClientID: "app", Acks: 1, Records: 7, Outcome: observe.Offloaded, Offload: observe.Offload{Records: 2, Bytes: 500}}
	m.Batch(&batch)
	batch.Offload, batch.Error = observe.Offload{StoreError: "denied"}, kerr.RequestTimedOut.Code
	m.Batch(&batch) // its client is told
	batch.Acks = 0
	m.Batch(&batch)
	batch.Outcome, batch.Offload = observe.Rejected, observe.Offload{Forged: true}
	m.Batch(&batch)
	k.Equal(t, "series", series(), `forged_stub_batches_total app span = 1
offload_acks0_records_lost_total app span = 7
offloaded_bytes_total span = 500
offloaded_records_total span = 2
`)
}

func TestStoreIsUpForAnOperationUnlessItsLatestRequestFailed(t *testing.T) {
	m, series := withOffloadSeries(t, 5)
	m.StoreRequest(&observe.StoreRequest{Operation: observe.StorePut, Bytes: 100, Took: time.Second})
	m.StoreRequest(&observe.StoreRequest{Operation: observe.StorePut, Bytes: 30, Took: 2 * time.Second, Err: errors.New("denied")})
	m.StoreRequest(&observe.StoreRequest{Operation: observe.StoreGet, Bytes: 30, Err: errors.New("no such key"), Missing: true})
	k.Equal(t, "series", series(), `offload_store_bytes_total put = 100
offload_store_duration_seconds get = 0
offload_store_duration_seconds put = 3
offload_store_requests_total get missing = 1
offload_store_requests_total put failed = 1
offload_store_requests_total put ok = 1
offload_store_up get = 1
offload_store_up put = 0
`)
	m.StoreRequest(&observe.StoreRequest{Operation: observe.StorePut})
	k.Contains(t, series(), "offload_store_up put = 1")
}

func TestSeriesOfStubsAreCappedAndIdleOnesAreDropped(t *testing.T) {
	m, series := withOffloadSeries(t, 2)
	for i := range 10 {
		m.Stub(&observe.Stub{Time: time.Unix(0, 0), Topic: fmt.Sprint("t", i), Result: observe.StubResolved})
	}
	k.Equal(t, "at the cap", series(), "stubs_total resolved (other) = 8\nstubs_total resolved t0 = 1\nstubs_total resolved t1 = 1\n")
	m.Stub(&observe.Stub{Time: time.Unix(3600, 0), Topic: "later\xff", Result: observe.StubMissing})
	k.Equal(t, "an hour later", series(), "stubs_total missing later\uFFFD = 1\n")
}
