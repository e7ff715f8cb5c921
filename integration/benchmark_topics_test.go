//go:build integration

package integration

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func (c cluster) manyTopics(n int) []string {
	c.t.Helper()
	topics := make([]string, n)
	for i := range topics {
		topics[i] = fmt.Sprint("topic-", topicsMade.Add(1))
	}
	created, err := c.Admin.CreateTopics(c.ctx(), 1, 1, nil, topics...)
	k.Must(c.t, errors.Join(err, created.Error()))
	k.Eventually(c.t, "the topics have leaders", func() bool {
		ends, err := c.Admin.ListEndOffsets(c.ctx(), topics...)
		return err == nil && ends.Error() == nil && len(ends) == n
	})
	return topics
}

// tour is an idempotent franz-go producer that gives each request one record of 1 KB, for the next of its topics. Its
// name is the records' key.
type tour struct {
	c      cluster
	name   string
	topics []string
	client *kgo.Client

	requests atomic.Int64
	mu       sync.Mutex // guards the rest
	sent     int
	trips    []trip
}

type trip struct{ began, ended time.Time }

// newTour returns once the producer has an id and the topics' metadata, which are not what is measured.
func (c cluster) newTour(name, bootstrap string, topics []string, produceVersion int16) *tour {
	c.t.Helper()
	const requestBytes = 2000 // has no room for a second record
	versions := kversion.Stable()
	versions.SetMaxKeyVersion(kmsg.Produce.Int16(), produceVersion)
	t := &tour{c: c, name: name, topics: topics}
	t.client = c.client(bootstrap, kgo.BrokerMaxWriteBytes(requestBytes), kgo.ProducerBatchMaxBytes(requestBytes), kgo.ProducerLinger(0),
		kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.StopProducerOnDataLossDetected(), kgo.MaxVersions(versions), kgo.WithHooks(t))
	// franz-go looks a topic up when it is given a record for it, even one that it then finds too large to send.
	var tooLarge []*kgo.Record
	for _, topic := range topics {
		tooLarge = append(tooLarge, &kgo.Record{Topic: topic, Value: make([]byte, requestBytes)})
	}
	for _, result := range t.client.ProduceSync(c.ctx(), tooLarge...) {
		k.Equal(c.t, "the record is too large", errors.Is(result.Err, kerr.MessageTooLarge), true)
	}
	k.Must(c.t, t.client.ProduceSync(c.ctx(), &kgo.Record{Topic: c.topic()}).FirstErr())
	t.requests.Store(0)
	return t
}

func (t *tour) OnBrokerWrite(_ kgo.BrokerMetadata, key int16, _ int, _, _ time.Duration, _ error) {
	if key == kmsg.Produce.Int16() {
		t.requests.Add(1)
	}
}

// run keeps five requests in flight for as long as more is true of the number sent.
func (t *tour) run(more func(sent int) bool) {
	var senders sync.WaitGroup
	for range 5 {
		senders.Go(func() {
			for t.sendNext(more) {
			}
		})
	}
	senders.Wait()
	t.client.Close()
}

func (t *tour) sendNext(more func(sent int) bool) bool {
	t.mu.Lock()
	number, goOn := t.sent, more(t.sent)
	if goOn {
		t.sent++
	}
	t.mu.Unlock()
	if !goOn {
		return false
	}
	record, began := &kgo.Record{Topic: t.topics[number%len(t.topics)], Key: []byte(t.name), Value: line(number, 1000)}, time.Now()
	if err := t.client.ProduceSync(t.c.t.Context(), record).FirstErr(); err != nil {
		t.c.t.Error(err)
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.trips = append(t.trips, trip{began, time.Now()})
	return true
}

// rate returns the requests a second.
func (t *tour) rate() float64 {
	return float64(len(t.trips)) / t.trips[len(t.trips)-1].ended.Sub(t.trips[0].began).Seconds()
}

// latencies returns the milliseconds that the requests after a time took, in ascending order.
func (t *tour) latencies(after time.Time) (millis []float64) {
	for _, trip := range t.trips {
		if trip.began.After(after) {
			millis = append(millis, trip.ended.Sub(trip.began).Seconds()*1000)
		}
	}
	slices.Sort(millis)
	return millis
}

// wantToursStored compares the topics with what the tours sent, which must be all that they hold.
func (c cluster) wantToursStored(topics []string, tours ...*tour) {
	c.t.Helper()
	type source struct{ tour, topic string }
	got, want, sent := map[source][][]byte{}, map[source][][]byte{}, 0
	for _, t := range tours {
		k.Equal(c.t, "Produce requests of "+t.name, int(t.requests.Load()), t.sent)
		for number := range t.sent {
			from := source{t.name, topics[number%len(topics)]}
			want[from] = append(want[from], line(number, 1000))
		}
		sent += t.sent
	}
	ends, err := c.Admin.ListEndOffsets(c.ctx(), topics...)
	k.Must(c.t, err)
	stored := 0
	for _, partitions := range ends {
		stored += int(partitions[0].Offset)
	}
	k.Equal(c.t, "stored", stored, sent)
	consumer := c.client(c.Addr(), kgo.ConsumeTopics(topics...), kgo.FetchMaxWait(50*time.Millisecond))
	defer consumer.Close()
	for read := 0; read < stored; {
		fetches := consumer.PollFetches(c.ctx())
		k.Must(c.t, fetches.Err())
		for r := range fetches.RecordsAll() {
			from := source{string(r.Key), r.Topic}
			got[from], read = append(got[from], r.Value), read+1
		}
	}
	for from, values := range want {
		k.SameValues(c.t, got[from], values)
	}
}

// sideBySide runs a tour straight to the distant broker, and others through new proxies: with each kind of journal, and
// with topics given by name and by id. They wait for the link and take little CPU, so they run at the same time. It returns
// the direct one first, and when they began.
func (c cluster) sideBySide(topics []string, more func(sent int, elapsed time.Duration) bool) (tours []*tour, began time.Time) {
	const byName, byID = 12, 13 // versions of Produce (KIP-516)
	tours = []*tour{c.newTour("direct", c.DistantAddr(), topics, byID)}
	for _, kind := range journals {
		for naming, version := range map[string]int16{"names": byName, "ids": byID} {
			p := c.proxyWithJournal(c.DistantAddr(), kind)
			defer p.Stop(os.Kill)
			tours = append(tours, c.newTour(naming+"-"+kind, p.Address, topics, version))
		}
	}
	var running sync.WaitGroup
	began = time.Now()
	for _, t := range tours {
		running.Go(func() { t.run(func(sent int) bool { return more(sent, time.Since(began)) }) })
	}
	running.Wait()
	c.wantToursStored(topics, tours...)
	return tours, began
}

// BenchmarkNewTopics gives the requests a second over a slow link, as a share of direct, when each is for a topic that the
// proxy has not seen.
func BenchmarkNewTopics(b *testing.B) {
	const topics, longest = 300, 4 * time.Second
	c, results := benchmarkCluster(b), figures{}
	for b.Loop() {
		tours, _ := c.sideBySide(c.manyTopics(topics), func(sent int, elapsed time.Duration) bool { return sent < topics && elapsed < longest })
		results.add("direct-requests/s", tours[0].rate())
		for _, t := range tours[1:] {
			results.add(t.name+"/direct", t.rate()/tours[0].rate())
		}
	}
	results.report(b)
}

// BenchmarkManyTopics gives the latency over a slow link, over that of direct, for a producer that goes round 2000 topics.
// It measures from when the proxy's first configs are due for a refresh.
func BenchmarkManyTopics(b *testing.B) {
	const topics, unmeasured, measured = 2000, 30 * time.Second, 6 * time.Second
	c, results := benchmarkCluster(b), figures{}
	for b.Loop() {
		tours, began := c.sideBySide(c.manyTopics(topics), func(_ int, elapsed time.Duration) bool { return elapsed < unmeasured+measured })
		direct := tours[0].latencies(began.Add(unmeasured))
		results.add("direct-median-ms", median(direct))
		for _, t := range tours[1:] {
			through := t.latencies(began.Add(unmeasured))
			results.add(t.name+"-median/direct", median(through)/median(direct))
			results.add(t.name+"-p99/direct", through[len(through)*99/100]/direct[len(direct)*99/100])
		}
	}
	results.report(b)
}
