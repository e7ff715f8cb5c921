package metrics_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/metrics"
)

// newMetrics also returns a function that lists the series of a name, with the labels' values in the order of their names.
func newMetrics(t *testing.T, maxLabels int) (*metrics.Metrics, func(name string) string) {
	registry := prometheus.NewPedanticRegistry()
	m, err := metrics.New(registry, maxLabels)
	k.Must(t, err)
	return m, func(name string) string {
		families, err := registry.Gather()
		k.Must(t, err)
		var list []string
		for _, family := range families {
			for _, series := range family.GetMetric() {
				var labels []string
				for _, label := range series.GetLabel() {
					labels = append(labels, label.GetValue())
				}
				if family.GetName() == "batchfit_"+name {
					list = append(list, fmt.Sprint(strings.Join(labels, "/"), "=", series.GetCounter().GetValue()+series.GetGauge().GetValue()))
				}
			}
		}
		return strings.Join(list, " ")
	}
}

func TestRecordsThatAreNotStoredCountOnce(t *testing.T) {
	m, series := newMetrics(t, 1)
	b := observe.Batch{Time: time.Unix(0, 0), Topic: "span", ClientID: "tracer", Acks: -1, Records: 100, Outcome: observe.Split}
	m.Batch(&b)
	k.Equal(t, "a stored batch", series("records_not_stored_total"), "")
	b.Error, b.StoredRecords = kerr.InvalidRecord.Code, 30
	m.Batch(&b)
	b.FailedBefore = true
	m.Batch(&b)
	m.Batch(&b)
	b.FailedBefore = false
	for i := range 50 {
		b.ClientID = fmt.Sprint("client-", i)
		m.Batch(&b)
	}
	k.Equal(t, "not stored", series("records_not_stored_total"), "(other)/INVALID_RECORD/span=3500 tracer/INVALID_RECORD/span=70")
	k.Equal(t, "resends", series("failed_resends_total"), "tracer/INVALID_RECORD/span=2")

	m.Batch(&observe.Batch{Time: time.Unix(3600, 0), Topic: "later", Outcome: observe.Fit})
	k.Equal(t, "once the idle series are dropped", series("records_not_stored_total")+series("failed_resends_total"), "")
}

func TestBatchesOverOnlyASoftLimitAreCountedApartToo(t *testing.T) {
	m, series := newMetrics(t, 10)
	b := observe.Batch{Topic: "span", ClientID: "tracer", Acks: -1, Records: 9, Outcome: observe.Flagged, Bytes: 500, Limit: 100, TopicLimit: 1000}
	b.LimitSource, b.OverOperatorLimitOnly = limits.SourceOperator, true
	m.Batch(&b)
	b.Bytes, b.OverOperatorLimitOnly, b.Error = 5000, false, kerr.MessageTooLarge.Code
	m.Batch(&b)
	k.Equal(t, "all", series("batches_total"), "tracer/flagged/span=2")
	k.Equal(t, "soft", series("soft_limit_batches_total"), "tracer/flagged/span=1")
	k.Equal(t, "not stored", series("records_not_stored_total"), "tracer/MESSAGE_TOO_LARGE/span=9")
}

func TestClientsThatKafka4RejectsAreCappedAndGoWithTheirCause(t *testing.T) {
	m, series := newMetrics(t, 2)
	up, old := true, []metrics.OldAPI{{ClientID: "\xfe", API: "Fetch"}, {ClientID: "b", API: "Produce"}, {ClientID: "a", API: "Fetch"},
		{ClientID: "a", API: "Fetch"}, {ClientID: "c", API: "Fetch"}}
	m.ReadAtScrape(metrics.Sources{ClusterUp: func() bool { return up }, RejectedByKafka4: func() []metrics.OldAPI { return old }})
	k.Equal(t, "series", series("cluster_up")+" "+series("clients_rejected_by_kafka4"), "=1 Fetch/(other)=2 Fetch/a=1 Produce/b=1")
	up, old = false, nil
	k.Equal(t, "series", series("cluster_up")+series("clients_rejected_by_kafka4"), "=0")
}
