//go:build integration

package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/chromedp/chromedp/kb"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/admin"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
	"github.com/batchfit/batchfit/internal/usage"
)

const (
	pageLimit = 10_000
	allIsUp   = "Proxy and cluster are up"
)

var (
	smallBatch     = k.Uncompressed(k.Noise(1, 1, 100))
	oversizedBatch = k.Uncompressed(k.Noise(1, 12, 1000))
)

// watchedProxy is a proxy in front of a model broker, with a producer that can take any client id.
type watchedProxy struct {
	*proxytest.Proxy
	broker   *k.Broker
	producer *k.Client
	url      string
}

func watchProxy(t *testing.T, mode config.Mode) watchedProxy {
	t.Helper()
	broker := k.NewBroker(t, pageLimit)
	p := proxytest.Start(t, broker.Addr(), proxytest.Mode(mode))
	return watchedProxy{p, broker, p.Dial(), "http://" + p.AdminAddr() + "/"}
}

func (p watchedProxy) produce(client, topic string, batch k.Batch) {
	_ = p.producer.SetDeadline(time.Now().Add(k.Patience))
	p.producer.ID = client
	p.producer.Produce(topic, batch)
}

// crowd has service-N send one batch to orders-N, for each N below count.
func (p watchedProxy) crowd(count int, batch k.Batch) {
	for i := range count {
		p.produce(fmt.Sprint("service-", i), fmt.Sprint("orders-", i), batch)
	}
}

// acrossRefresh makes a change that alters the totals, and waits until the page has drawn it.
func (b tab) acrossRefresh(change func()) {
	b.t.Helper()
	before := b.text(".totals")
	change()
	k.Eventually(b.t, "the page is refreshed", func() bool { return b.text(".totals") != before })
}

func TestPageWithoutTrafficGivesTheModeAndTheBootstrapAddress(t *testing.T) {
	t.Parallel()
	p := proxytest.Start(t, k.NewBroker(t, pageLimit).Addr(), proxytest.Mode(config.Flag))
	b := openTab(t, "http://"+p.AdminAddr(), desktop)
	b.awaitText("header", allIsUp, "since", "flag mode")
	k.Contains(t, b.text("main"), "No batches yet", "bootstrap.servers at "+p.Addr(), "No client has connected")
	b.screenshot("empty")
}

func TestPageGivesTheBootstrapAddressBesideAFindingAboutTheProxy(t *testing.T) {
	t.Parallel()
	broker := k.NewBroker(t, pageLimit)
	p := proxytest.Start(t, broker.Addr())
	broker.Close()
	b := openTab(t, "http://"+p.AdminAddr(), smallPhone)
	b.awaitText(".finding", "Active error")
	k.Contains(t, b.text("main"), "bootstrap.servers at "+p.Addr())
	b.wantToFit("empty-no-broker")
}

func TestPageSaysSinceWhenNoBrokerResponds(t *testing.T) {
	t.Parallel()
	p := watchProxy(t, config.Split)
	p.crowd(30, smallBatch)
	b := openTab(t, p.url, phone)
	b.awaitText("#findings", "Nothing is wrong.")
	b.value("scrollTo(0, 2000)")

	p.broker.Close()
	b.awaitText("header", "No broker responds since")
	k.Equal(t, "since", b.value(element("header time")+".dateTime"), p.Report().Proxies[0].StatusSince.Format(time.RFC3339Nano))
	k.Equal(t, "the state is in view", b.isInView(".state") && b.value("scrollY > 1000") == "true", true)
	k.Contains(t, b.value("document.title"), "No broker responds")
	b.wantNoText("body", "Nothing is wrong", allIsUp)
	b.screenshot("no-broker")

	k.NewBrokerAt(t, k.Loopback, p.broker.Addr(), pageLimit)
	b.awaitText("header", allIsUp)
}

func TestPageIsMarkedStaleWhileTheProxyIsSuspended(t *testing.T) {
	t.Parallel()
	address := realkafka.FreeAddress(0)
	p := proxyProcess(t, k.NewBroker(t, pageLimit).Addr(), "--admin", address)
	k.Dial(t, p.Address).Produce("orders", smallBatch)
	b := openTab(t, "http://"+address, desktop)
	b.awaitText("#findings", "Nothing is wrong.")
	b.selectText(".topic a", "orders")

	k.Must(t, syscall.Kill(p.PID(), syscall.SIGSTOP))
	stopped := time.Now()
	b.awaitText("header", "The proxy does not respond since", "Stale: the data below is from")
	k.Equal(t, "it shows in 6 s, or on a busy machine in 15", time.Since(stopped) < 15*time.Second, true)
	since, err := time.Parse(time.RFC3339Nano, b.value(element("header time")+".dateTime"))
	k.Must(t, err)
	k.Equal(t, "the time is that of the last report", since.Before(stopped), true)
	k.Equal(t, "the data is greyed", b.style("main", "filter") != "none", true)
	b.wantNoText("body", "Nothing is wrong", allIsUp)
	b.screenshot("stale")

	k.Must(t, syscall.Kill(p.PID(), syscall.SIGCONT))
	b.awaitText("body", allIsUp, "Nothing is wrong.")
	b.wantNoText("header", "Stale")
	k.Equal(t, "the selection", b.value("getSelection()"), "orders")
}

func TestPageRefreshesAroundSelectedText(t *testing.T) {
	t.Parallel()
	p := watchProxy(t, config.Flag)
	p.produce("tracer", "spans", oversizedBatch)
	b := openTab(t, p.url, desktop)
	b.selectText(".outcomes li", "forwarded unchanged")
	b.acrossRefresh(func() { p.produce("tracer", "spans", oversizedBatch) })
	k.Equal(t, "the line", b.text(".outcomes li"), "2 batches too large, and forwarded unchanged")
	k.Equal(t, "the selection", b.value("getSelection()"), "forwarded unchanged")

	// Topics that are further over their limit push this one down, to where "Show more" would hide it.
	p.crowd(12, k.Uncompressed(k.Noise(1, 30, 1000)))
	b.awaitText("nav", "Topics 13")
	k.Equal(t, "the selection", b.value("getSelection()"), "forwarded unchanged")
}

func TestPageKeepsFocusScrollAndOpenDetailsAcrossARefresh(t *testing.T) {
	t.Parallel()
	p := watchProxy(t, config.Flag)
	p.crowd(3, smallBatch)
	b := openTab(t, p.url, phone)
	b.value(element("#clients") + ".focus()")
	for b.value("document.activeElement.tagName") != "SUMMARY" {
		b.typeKeys(kb.Tab)
		k.Equal(t, "Tab stays in the table", b.count("#clients :focus"), 1)
	}
	b.typeKeys(kb.Enter)
	b.await(element("#clients .scroll") + ".scrollLeft > 100")
	b.value("window.focused = document.activeElement")
	position := "[scrollY, " + element("#clients .scroll") + ".scrollLeft]"
	before := b.value(position)

	b.acrossRefresh(func() { p.produce("service-0", "orders-0", smallBatch) })
	k.Equal(t, "the scroll positions", b.value(position), before)
	b.acrossRefresh(func() { p.produce("a-new-first-row", "orders-0", smallBatch) })
	k.Equal(t, "the focus is kept", b.value("document.activeElement === focused"), "true")
	k.Contains(t, b.text("#clients details[open]"), "Message format v2 (Kafka 0.11 and later)")
}

func TestPageTakesAClickThatSpansARefresh(t *testing.T) {
	t.Parallel()
	p := watchProxy(t, config.Flag)
	p.crowd(12, smallBatch)
	b := openTab(t, p.url, desktop)
	release := b.press("#topics .more")
	b.acrossRefresh(func() { p.produce("service-0", "orders-0", smallBatch) })
	release()
	k.Equal(t, "topics", b.count(".topic"), 12)
	k.Equal(t, "the focus goes to the first further topic", b.count(".topic:nth-child(10):focus"), 1)
}

func TestPageFilterFindsATopicWithItsClientsAndFindings(t *testing.T) {
	t.Parallel()
	p := watchProxy(t, config.Flag)
	p.crowd(200, oversizedBatch)
	p.produce("auditor", "orders-177", smallBatch)
	p.produce("auditor", "orders-17", smallBatch)
	b := openTab(t, p.url, desktop)
	const findings, topics, clients = ".finding [data-key=Topic] dd", ".topic h3", "#clients td:first-child"
	wantShown := func(want ...string) {
		t.Helper()
		b.await(fmt.Sprintf("%s.value === %q", element("#filter"), want[0]))
		k.Equal(t, "findings, topics and clients", strings.Join([]string{b.text(findings), b.text(topics), b.text(clients)}, "; "), strings.Join(want[1:], "; "))
	}
	b.wantNoText("#findings, #topics", "orders-177")
	b.screenshot("crowded")

	b.typeKeys("/O")
	b.paste("RDERS-177")
	b.acrossRefresh(func() { p.produce("auditor", "orders-177", smallBatch) })
	wantShown("ORDERS-177", "orders-177", "orders-177", "auditor | service-177")
	k.Equal(t, "the URL", b.value("location.search"), "?q=ORDERS-177")
	k.Contains(t, b.text("nav"), "Findings 1 of 200", "Topics 1 of 200", "Clients 2 of 201")

	b.click(`.topic a[href="?q=client:auditor"]`)
	wantShown("client:auditor", "", "orders-17 | orders-177", "auditor")
	k.Equal(t, "the findings", b.text("#findings .empty"), "The filter hides 200 current findings.")
	b.click(`#clients a[href="?q=topic:orders-17"]`)
	wantShown("topic:orders-17", "orders-17", "orders-17", "auditor | service-17")

	b.value("history.go(-2)")
	wantShown("ORDERS-177", "orders-177", "orders-177", "auditor | service-177")
	b.value("history.back()")
	b.await("location.search === '' && document.querySelectorAll('.topic').length === 9")

	b.load(p.url + "?q=service-123")
	wantShown("service-123", "orders-123", "orders-123", "service-123")
}

func TestPageLinksToAFindingBehindShowMore(t *testing.T) {
	t.Parallel()
	p := watchProxy(t, config.Flag)
	p.crowd(40, oversizedBatch)
	fragment := "#finding-" + p.Report().Findings[30].ID
	b := openTab(t, p.url+fragment, phone)
	k.Equal(t, "the finding is in view", b.isInView(fragment), true)
	b.acrossRefresh(func() { p.produce("service-0", "orders-0", smallBatch) })
	k.Equal(t, "it is still in view, and marked", b.isInView(fragment+".linked"), true)

	b.click(".finding h3 a")
	b.await(element(".finding") + ".matches('.linked') && location.hash === '#' + " + element(".finding") + ".id")

	b.load(p.url + "#finding-000000000000")
	k.Contains(t, b.text("#findings"), "The linked finding is not in the report")
}

func TestPageDrawsBatchesJustOverTheLimitInTheLegendsColours(t *testing.T) {
	t.Parallel()
	justOver := k.Uncompressed(k.Noise(1, 10, 986))
	k.Equal(t, "the batch is within 1% over the limit", (len(justOver.Encode())-1)/100, pageLimit/100)
	for mode, colour := range map[config.Mode]string{config.Flag: "failed", config.Split: "oversized"} {
		p := watchProxy(t, mode)
		p.produce("tracer", "spans", justOver)
		p.produce("tracer", "spans", k.Uncompressed(k.Noise(1, 10, 980)))
		b := openTab(t, p.url, desktop)
		k.Equal(t, "bars", b.count(".topic rect"), 2)
		for _, class := range []string{"fit", colour} {
			k.Equal(t, class, b.style(".topic rect."+class, "fill"), b.style("#topics .legend ."+class, "backgroundColor"))
		}
		k.Equal(t, "the colours differ", b.style(".topic rect.fit", "fill") != b.style(".topic rect."+colour, "fill"), true)
		k.Contains(t, b.text(".topic"), "101% of limit", "1 batch within the limit", "1 batch too large")
	}
}

func TestPageShowsClientTopicAndSettingApartFromTheProse(t *testing.T) {
	t.Parallel()
	p := watchProxy(t, config.Flag)
	p.produce("uploader", "uploads", k.Uncompressed(k.Noise(1, 1, 2*pageLimit)))
	b := openTab(t, p.url, desktop)
	k.Contains(t, b.text(".subject"), "Topic uploads", "Client uploader", "Host 127.0.0.1")
	k.Contains(t, b.text(".losses"), "1 record not stored", "MESSAGE_TOO_LARGE")
	k.Contains(t, b.text(".setting code"), "max.message.bytes")
	for _, option := range p.Report().Findings[0].Options {
		for _, change := range option.Changes {
			k.Contains(t, b.text(".options"), change.Setting, change.Value)
		}
	}
	k.Contains(t, b.text(".figures"), "Limit 10 kB", "Largest record 20 kB (201% of limit)")
	k.Contains(t, b.text(".evidence"), "limit is 10 kB")
	k.Equal(t, "the exact limit", b.value(element(".evidence abbr")+".title"), "10,000 bytes")
	b.click(".record summary")
	b.click("#clients summary")
	k.Contains(t, b.text(".record"), "Partition 0", "Value 20,000 bytes")
	b.wantNoText("body", "1 batches", "1 records", "flagged", "unsplittable", "magic", "undefined", "NaN")
}

func TestPageGivesALegacyClientASettingForEachLikelyLibrary(t *testing.T) {
	t.Parallel()
	p := watchProxy(t, config.Flag)
	p.produce("settlement_reconciliation-7f9c8d6b54-x2k8p-producer-1", "com.example.payments.settlement.reconciliation.events.v2", oversizedBatch)
	b := openTab(t, p.url, desktop)
	k.Contains(t, b.text(".remedy"), "By the client’s library", "Java batch.size =", "Sarama")
	b.wantToFit("legacy")
}

func TestPageKeepsMarkupInNamesAsText(t *testing.T) {
	t.Parallel()
	const client, topic = `<img src=x onerror="document.title='run'"><script>document.title='run'</script>&q=#%`, "<b>markup</b>"
	p := watchProxy(t, config.Flag)
	p.produce(client, topic, oversizedBatch)
	p.produce("", "orders", smallBatch)
	b := openTab(t, p.url, desktop)
	k.Equal(t, "the clients", b.text("#clients td:first-child"), "(no id) | "+client)
	b.click(".subject [data-key=Client] a")
	k.Equal(t, "the client", b.text("#clients td:first-child"), client)
	k.Equal(t, "its topic", b.text(".topic h3"), topic)
	k.Equal(t, "elements made of markup", b.count("body :is(img, script, b)"), 0)
}

func TestPageOfTheDemo(t *testing.T) {
	t.Parallel()
	address := realkafka.FreeAddress(0)
	startProcess(t, address, batchfit(t)[0], "demo", "--keep", "--listen", realkafka.FreeAddress(97), "--admin", address)
	b := openTab(t, "http://"+address, desktop)
	b.awaitText("#findings", "A single record is too large", "tracer", "Contained", "Records over the limit are offloaded")
	b.awaitText("#removal", "tracer", "Batches were split", "Records were offloaded", "It consumed offloaded records")
	k.Contains(t, b.text("#topics"), "3 batches too large, with records to offload")
	k.Equal(t, "the answer", b.text(".answer .badge"), "No")
	k.Contains(t, b.text("header .store"), "kafka://batchfit-offload")
	if *screenshots != "" {
		time.Sleep(20 * time.Second) // for the charts to fill
	}
	b.resize(desktop, int64(evaluate[[]float64](b, "["+element(".topic")+".getBoundingClientRect().bottom]")[0])+8)
	b.screenshot("page")
	b.wantToFit("demo")
}

func TestPageGivesThePlaceAndTheObjectOfAStubThatStopsAConsumer(t *testing.T) {
	t.Parallel()
	const object = "MkU3OEVBNTcwNTJENDM2Qg/1mBQVkoFRBqbVSmzPqAgeg/6f1ed002ab5595859014ebf0951522d9"
	engine, s := diagnosis.New(), newStage(t)
	engine.Stub(&observe.Stub{
		Time: time.Now(), Client: observe.Client{ID: "reader", Host: "10.0.0.7"}, Topic: "documents", Partition: 3, Offset: 41,
		Bytes: 3_000_000, Object: object, Result: observe.StubMissing, Cause: "<b>no such key</b>",
	})
	s.change(func() { s.report.Findings = engine.Report(time.Now()).Findings })
	b := openTab(t, s.url, desktop)
	k.Contains(t, b.text(".stub"), "Partition 3", "Offset 41", object, "Value 3,000,000 bytes")
	k.Contains(t, b.text(".finding"), "Active error", "<b>no such key</b>", "--offload-missing = pass", "Move the consumer to offset 42")
	b.wantToFit("stub")
}

// stage serves the page with a report that a test writes, for states that a proxy takes minutes or days to reach.
type stage struct {
	url string

	mu     sync.Mutex // guards the rest
	report diagnosis.Report
	status int
	served int
}

func newStage(t *testing.T) *stage {
	s := &stage{report: stagedReport(time.Now()), status: http.StatusOK}
	mux := http.NewServeMux()
	mux.Handle("/", admin.NewServer(admin.Source{}).Handler)
	mux.HandleFunc("/api/v1/report", func(w http.ResponseWriter, _ *http.Request) {
		s.change(func() {
			s.report.Now = time.Now()
			s.served++
			w.WriteHeader(s.status)
			_ = json.NewEncoder(w).Encode(s.report)
		})
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	s.url = server.URL + "/"
	return s
}

func (s *stage) change(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

// addFinding puts a finding above the others, and returns once the page has fetched it.
func (s *stage) addFinding(t *testing.T, id string) {
	t.Helper()
	s.change(func() {
		f := s.report.Findings[0]
		f.ID = id
		s.report.Findings, s.served = slices.Insert(s.report.Findings, 0, f), 0
	})
	k.Eventually(t, "the page fetches the report", func() (fetched bool) {
		s.change(func() { fetched = s.served > 0 })
		return fetched
	})
}

func stagedReport(now time.Time) diagnosis.Report {
	const long = "com.example.payments.settlement.reconciliation.events.v2"
	earlier := now.Add(-50 * time.Hour)
	finding := func(id, state, severity, client, topic string) diagnosis.Finding {
		return diagnosis.Finding{
			ID: id, Kind: "oversized_batches", State: state, Severity: severity, ClientID: client, Address: "10.0.0.7", Topic: topic,
			Title: "Batches are over the limit", Evidence: "3 of 9 batches to " + topic + " were over the limit, by up to 1.4 MB.", FirstSeen: earlier, LastSeen: now,
		}
	}
	active, stuck := finding("a", diagnosis.Active, "error", "ledger", long), finding("b", diagnosis.Active, "warning", "reader", "audit")
	contained, ended := finding("c", diagnosis.Contained, "warning", "tracer", "spans"), finding("d", diagnosis.Ended, "error", "mailer", "mail")
	active.RecordsNotStored, active.Errors, active.User = 1200, map[string]int{"MESSAGE_TOO_LARGE": 1199, "NOT_ENOUGH_REPLICAS_AFTER_APPEND": 1}, "alice"
	active.Record = &diagnosis.Record{Timestamp: now, KeyHash: "9f86d081", KeyBytes: 4, ValueBytes: 1_400_000}
	active.Options = []diagnosis.Option{
		{Changes: []diagnosis.Change{
			{Where: "topic", Setting: "max.message.bytes", Value: "1600000", Text: "set the topic's max.message.bytes to 1600000"},
			{Where: "client", Library: "Java", Setting: "batch.size", Value: "900000", Text: "set batch.size to 900000"},
			{Where: "client", Library: "Sarama", Setting: "Config.Producer.Flush.MaxMessages", Value: "90", Text: "set Config.Producer.Flush.MaxMessages to 90"},
		}, Note: "Consumers must be able to fetch that much."},
		{Changes: []diagnosis.Change{{Where: "application", Text: "make the record smaller"}}},
	}
	stuck.Kind, stuck.Title, stuck.Group = "stuck_consumer", "A consumer is stuck", "billing"
	ended.EndedAt, ended.RecordsNotStored = now, 3

	r := diagnosis.Report{
		From: earlier, Batches: 36, Records: 9000, Bytes: 40e6, RecordsNotStored: 1203, Notes: []string{"1 further finding is left out."},
		Proxies:  []diagnosis.Proxy{{Bootstrap: "0.0.0.0:19092", Mode: "split", Rules: 1, Status: "ready", StatusSince: earlier}},
		Findings: []diagnosis.Finding{active, stuck, contained, ended},
		Removal: &usage.Summary{
			Answer: "no", Text: "No: 1 client needed it. It also ends TLS.", Caveats: []string{"It also ends TLS."},
			WatchingSince: earlier, WatchedSeconds: 49 * 3600,
			Needs: []usage.Need{{ClientID: "tracer", Address: "10.0.0.7", Topic: "spans", Reason: "split", SoftLimit: true, Batches: 3, FirstAt: earlier, LastAt: now}},
		},
	}
	for _, f := range r.Findings {
		r.Topics = append(r.Topics, diagnosis.Topic{
			Name: f.Topic, Limit: limits.Default, LimitSource: limits.SourceBroker, P50: 90_000, P99: 2_400_000, Max: 2_400_000, RecordsNotStored: f.RecordsNotStored,
			Outcomes: map[observe.Outcome]int{observe.Fit: 6, observe.Split: 2, observe.Ended: 1},
			Sizes:    []diagnosis.Bucket{{From: 81_920, To: 98_304, Batches: 6}, {From: 2_097_152, To: 2_621_440, Batches: 3, Oversized: 2, Failed: 1}},
		})
		r.Clients = append(r.Clients, diagnosis.Client{
			ID: f.ClientID, Address: f.Address, User: f.User, Software: f.ClientID + "-library 1.0", Topics: []string{f.Topic}, Batches: 9, LastSeen: now,
			Formats: []string{"magic 1"}, Codecs: []string{"none"}, Acks: []string{"all"}, APIVersions: map[string]int16{"Produce": 2},
		})
	}
	for i := range 60 {
		r.Rates = append(r.Rates, diagnosis.Rate{Batches: 20 + i%7, Oversized: i % 5, Failed: i / 50 * 3, Records: 900 + i, Bytes: 1e6 * (1 + i%3)})
	}
	return r
}

func TestPageColoursFindingsByStateBeforeSeverity(t *testing.T) {
	t.Parallel()
	s := newStage(t)
	b := openTab(t, s.url, desktop)
	k.Equal(t, "the badges", b.text(".finding .badge"), "Active error | Active warning | Contained | Ended")
	colours := map[string]bool{}
	for id, class := range map[string]string{"a": "error", "b": "warning", "c": "contained", "d": "ended"} {
		colour := b.style("#finding-"+id, "borderLeftColor")
		colours[colour] = true
		k.Equal(t, class, colour, b.style("#findings .legend ."+class, "backgroundColor"))
	}
	k.Equal(t, "colours", len(colours), 4)
	k.Contains(t, b.text("header"), "2 active findings", "1 contained finding", "split mode, 1 rule")
}

func TestPageKeepsFocusAndSelectionInAFindingThatMoves(t *testing.T) {
	t.Parallel()
	s := newStage(t)
	b := openTab(t, s.url, desktop)
	b.value(element("#finding-c h3 a") + ".focus()")
	b.selectText("#finding-c .evidence", "over the limit")
	b.acrossRefresh(func() {
		s.change(func() {
			f := &s.report.Findings[2]
			f.State, f.Evidence = diagnosis.Active, "40 of 100 batches to spans were over the limit, by up to 2.5 MB."
			s.report.Findings = slices.Concat(s.report.Findings[2:3], s.report.Findings[:2], s.report.Findings[3:])
			s.report.Batches++
		})
	})
	k.Equal(t, "the order", b.text(".finding [data-key=Client] dd"), "tracer | ledger | reader | mailer")
	k.Equal(t, "the evidence", b.text("#finding-c .evidence"), "40 of 100 batches to spans were over the limit, by up to 2.5 MB.")
	k.Equal(t, "the selection", b.value("getSelection()"), "over the limit")
	k.Equal(t, "the focus is kept", b.count("#finding-c a:focus"), 1)
}

func TestPageDoesNotMoveWhatIsBeingClickedOrRead(t *testing.T) {
	t.Parallel()
	s := newStage(t)
	b := openTab(t, s.url, desktop)
	release := b.press("#finding-b h3 a")
	s.addFinding(t, "e")
	time.Sleep(200 * time.Millisecond) // in which the page would draw it
	release()
	b.await(element("#finding-e"))
	k.Equal(t, "the link that was followed", b.value("location.hash"), "#finding-b")

	b.resize(desktop, 400)
	b.click(`nav a[href="#clients"]`)
	top := "Math.round(" + element("#clients") + ".getBoundingClientRect().top / 4)"
	before := b.value(top)
	s.addFinding(t, "f")
	b.await(element("#finding-f"))
	k.Equal(t, "the place of the clients in the window", b.value(top), before)
}

func TestPageNumbersOptionsWithEachSettingAndValueAsCode(t *testing.T) {
	t.Parallel()
	b := openTab(t, newStage(t).url, desktop)
	k.Equal(t, "the numbers", b.text("#finding-a .options .number"), "1. | 2.")
	k.Equal(t, "the places", b.text("#finding-a .where"), "Topic | Java | Sarama | Application")
	k.Equal(t, "the code", b.text("#finding-a .setting code"), "max.message.bytes | 1600000 | batch.size | 900000 | Config.Producer.Flush.MaxMessages | 90")
	k.Contains(t, b.text("#finding-a .remedy"), "any one of these is enough", "And, by the client’s library", "Consumers must be able")
	k.Equal(t, "the texts that say more than a setting", b.text("#finding-a .text"), "Make the record smaller.")
	k.Contains(t, b.text("#finding-a .losses"), "1,200 records not stored", "MESSAGE_TOO_LARGE (1,199)")
	k.Contains(t, b.text("#finding-a .times"), "first seen", "last seen")
	k.Contains(t, b.text("#finding-d .times"), "first seen", "ended")
}

func TestPageSaysNothingIsWrongOnlyWhileTheProxyIsReadyAndNoFindingIsCurrent(t *testing.T) {
	t.Parallel()
	s := newStage(t)
	s.change(func() { s.report.Findings = s.report.Findings[2:] })
	b := openTab(t, s.url, desktop)
	b.wantNoText("main", "Nothing is wrong")
	s.change(func() { s.report.Findings = s.report.Findings[1:] })
	b.awaitText("#findings", "Nothing is wrong now.")

	for status, words := range map[string]string{"starting": "The proxy is starting", "no_broker": "No broker responds", "stopping": "The proxy is stopping",
		"authentication_failed": "cannot authenticate", "only_seed_reachable": "Only the seed"} {
		s.change(func() { s.report.Proxies[0].Status = status })
		b.load(s.url)
		k.Contains(t, b.text("header"), words)
		b.wantNoText("main", "Nothing is wrong")
	}
	s.change(func() { s.report.Proxies[0].Status, s.status = "ready", http.StatusBadGateway })
	b.awaitText("header", "The report fails with HTTP 502", "Stale")
	b.wantNoText("main", "Nothing is wrong")
}

func TestPageGivesTheBootstrapAddressThatClientsCanDial(t *testing.T) {
	t.Parallel()
	s := newStage(t)
	s.change(func() { s.report.Batches, s.report.Proxies[0].Published = 0, "kafka.example.com:9092" })
	b := openTab(t, s.url, desktop)
	b.awaitText(".first-step", "bootstrap.servers at kafka.example.com:9092")
	s.change(func() { s.report.Proxies[0].Transparent = true })
	b.awaitText(".first-step", "batchfit redirect", "its usual bootstrap.servers")
}

func TestPageFilterTakesEveryKindOfName(t *testing.T) {
	t.Parallel()
	s := newStage(t)
	b := openTab(t, s.url, desktop)
	b.click("#filter")
	for query, client := range map[string]string{
		"alice": "ledger", "user:alice": "ledger", "billing": "reader", "stuck_consumer": "reader", "not_enough_replicas": "ledger", "mailer-library": "mailer", "spans": "tracer",
		"10.0.0.7": "ledger | reader | tracer | mailer", "topic:span": "", "nobody": "",
	} {
		b.value(element("#filter") + ".select()")
		b.paste(query)
		k.Equal(t, query+": findings", b.text(".finding [data-key=Client] dd"), client)
		k.Equal(t, query+": clients", b.text("#clients td:first-child > a"), client)
		k.Equal(t, query+": topics", b.count(".topic"), b.count(".finding"))
		k.Equal(t, query+": needs", b.count("#removal tbody tr") == 1, strings.Contains(client, "tracer"))
		b.wantNoText("main", "Nothing is wrong")
	}
}

func TestPageSaysWhetherTheProxyCanBeRemoved(t *testing.T) {
	t.Parallel()
	s := newStage(t)
	b := openTab(t, s.url+"#removal", desktop)
	k.Contains(t, b.text("#removal"), "Can I remove the proxy?", "Watched for 2 days", "tracer 10.0.0.7 spans Batches were split", "batchfit’s own limit")
	k.Equal(t, "the answer", b.text(".answer p"), "No | 1 client needed it. | It also ends TLS.")
	k.Equal(t, "the section is in view", b.isInView("#removal"), true)
	s.change(func() { s.report.Removal = nil })
	b.await("!" + element("#removal"))
}

func TestPageIsLegibleAtEveryWidthInLightAndDark(t *testing.T) {
	t.Parallel()
	openTab(t, newStage(t).url, desktop).wantToFit("staged")
}
