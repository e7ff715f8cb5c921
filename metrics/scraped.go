package metrics

import (
	"cmp"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/batchfit/batchfit/internal/observe"
)

var (
	clusterUpDesc = prometheus.NewDesc("batchfit_cluster_up", "1 if the cluster responded to the last probe and a broker can be reached at its advertised address, and otherwise 0.", nil, nil)
	kafka4Desc    = prometheus.NewDesc("batchfit_clients_rejected_by_kafka4",
		"1 for a client id that uses a version of the API that Kafka 4 rejects. Under (other), how many further ones do.", []string{"client_id", "api"}, nil)
)

// OldAPI is a client's use of an API in a version that Kafka 4 rejects.
type OldAPI struct{ ClientID, API string }

// Sources are asked at each scrape.
type Sources struct {
	ClusterUp        func() bool
	RejectedByKafka4 func() []OldAPI
}

// ReadAtScrape adds the series that have Sources.
func (m *Metrics) ReadAtScrape(sources Sources) { m.sources.Store(&sources) }

type scraped struct{ *Metrics }

func (scraped) Describe(descs chan<- *prometheus.Desc) {
	descs <- clusterUpDesc
	descs <- kafka4Desc
}

func (s scraped) Collect(series chan<- prometheus.Metric) {
	sources := s.sources.Load()
	if sources == nil {
		return
	}
	up := 0.0
	if sources.ClusterUp() {
		up = 1
	}
	series <- prometheus.MustNewConstMetric(clusterUpDesc, prometheus.GaugeValue, up)

	var pairs [][2]string
	for _, old := range sources.RejectedByKafka4() {
		pairs = append(pairs, [2]string{observe.Text(old.ClientID), old.API})
	}
	// In order, the same clients have series of their own at every scrape.
	slices.SortFunc(pairs, func(a, b [2]string) int { return cmp.Or(cmp.Compare(a[0], b[0]), cmp.Compare(a[1], b[1])) })
	clients := map[[2]string]float64{}
	for i, pair := range slices.Compact(pairs) {
		if i >= s.maxLabels {
			pair[0] = otherLabel
		}
		clients[pair]++
	}
	for pair, n := range clients {
		series <- prometheus.MustNewConstMetric(kafka4Desc, prometheus.GaugeValue, n, pair[:]...)
	}
}
