//go:build !race

package proxy_test

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

var allRemedies = flag.Bool("all-remedies", false, "follow the remedies for every combination, not for a sample that has every value of each factor")

// filled returns records of which so many bytes do not compress.
func filled(n, size, noise int) []k.Record {
	records := k.Noise(uint64(size), n, size)
	for _, r := range records {
		clear(r.Value[noise:])
	}
	return records
}

// failure is a way for records to fail, or to come close to that.
type failure struct {
	name    string
	records []k.Record
	configs map[string]string
	arrange func(*remedyTrial)
}

var failures = []failure{
	{name: "many records", records: filled(50, 500, 400)},
	{name: "many records that compress", records: filled(60, 500, 50)},
	{name: "a large record", records: slices.Concat(filled(2, 500, 400), filled(1, 15_000, 15_000))},
	{name: "a large record that compresses", records: slices.Concat(filled(2, 500, 400), filled(1, 21_000, 1000))},
	{name: "a large record among many", records: slices.Concat(filled(40, 500, 400), filled(1, 15_000, 15_000))},
	{name: "a large record that compresses among many", records: slices.Concat(filled(40, 500, 400), filled(1, 21_000, 1000))},
	{name: "a large record after many", records: slices.Concat(filled(40, 500, 400), filled(1, 15_000, 15_000)), arrange: func(r *remedyTrial) { r.producer.mostRecords = 40 }},
	{name: "offloaded records", records: slices.Concat(filled(40, 500, 400), filled(1, 15_000, 15_000)), arrange: (*remedyTrial).addStore},
	{name: "a rule without offload", records: slices.Concat(filled(40, 500, 400), filled(1, 15_000, 15_000)), arrange: func(r *remedyTrial) {
		r.addStore()
		r.settings.Rules = []config.Rule{{Topic: "other"}, {Topic: topic, Mode: r.settings.Mode, Offload: new(false)}}
	}},
	{name: "a record over --offload-max", records: slices.Concat(filled(2, 500, 400), filled(1, 15_000, 15_000)), arrange: func(r *remedyTrial) {
		r.addStore()
		r.settings.OffloadMax = 12_000
	}},
	{name: "no keys in records to offload", records: filled(1, 15_000, 15_000), configs: map[string]string{"cleanup.policy": "compact"}, arrange: (*remedyTrial).addStore},
	{name: "a record over --max-request-size", records: filled(1, 8000, 8000), arrange: func(r *remedyTrial) { r.settings.MaxRequestSize = 6000 }},
	{name: "close to the limit", records: filled(19, 490, 490)},
	{name: "acks=0", records: filled(50, 500, 400), arrange: func(r *remedyTrial) { r.producer.acks = 0 }},
	{name: "configs are denied", records: filled(50, 500, 400), arrange: func(r *remedyTrial) {
		denyConfigs(r.cluster.Broker)
		r.deniesConfigs = true
	}},
	{name: "segment.bytes", records: filled(50, 500, 400), configs: map[string]string{"max.message.bytes": "1000000", "segment.bytes": "10000"}},
	{name: "--limit", records: filled(14, 500, 400), arrange: func(r *remedyTrial) { r.settings.Limit = 4000 }},
	{name: "a rule's limit", records: filled(14, 500, 400), arrange: func(r *remedyTrial) {
		r.settings.Rules = []config.Rule{{Topic: "other"}, {Topic: topic, Mode: r.settings.Mode, Limit: new(config.Size(4000))}}
	}},
	{name: "a record over --limit", records: filled(1, 6000, 6000), arrange: func(r *remedyTrial) { r.settings.Limit = 4000 }},
	{name: "a record that --compress saves", records: filled(1, 21_000, 1000), arrange: func(r *remedyTrial) { r.settings.Mode, r.settings.Compress = config.Split, "gzip" }},
	{name: "--limit and the topic's", records: filled(50, 500, 400), arrange: func(r *remedyTrial) { r.settings.Limit = 4000 }},
	{name: "large requests", records: filled(60, 1000, 1000), configs: map[string]string{"max.message.bytes": "1000000", requestLimitConfig: "50000"}},
	{name: "no keys", records: filled(5, 500, 400), configs: map[string]string{"cleanup.policy": "compact"}},
	{name: "no keys in many records", records: filled(50, 500, 400), configs: map[string]string{"cleanup.policy": "compact"}},
	{name: "timestamps", records: filled(5, 500, 400), configs: map[string]string{"message.timestamp.after.max.ms": "60000"}, arrange: func(r *remedyTrial) { r.clockAhead = time.Hour }},
}

type remedyCase struct {
	failure    failure
	library    library
	codec      int8
	topicCodec string
	mode       config.Mode
}

func remedyCases() (cases []remedyCase) {
	for _, failure := range failures {
		for _, mode := range []config.Mode{config.Flag, config.Split, config.Reject} {
			for _, codec := range []int8{k.None, k.Gzip, k.LZ4} {
				for _, topicCodec := range []string{"producer", "uncompressed", "snappy"} { // pooled zstd encoders cannot cross synctest's bubbles
					for _, library := range libraries {
						cases = append(cases, remedyCase{failure, library, codec, topicCodec, mode})
					}
				}
			}
		}
	}
	return cases
}

// Each option of each finding is followed in a world of its own.
func TestEveryRemedyGetsTheRecordsStoredAndEndsItsFinding(t *testing.T) {
	t.Parallel()
	const stride = 61 // has no factor in common with the number of values of any factor
	for i, c := range remedyCases() {
		if i%stride != 0 && !*allRemedies {
			continue
		}
		t.Run(fmt.Sprintf("%s/%s/%s/%s to %s", c.failure.name, c.mode, c.library, k.Codecs[c.codec], c.topicCodec), func(t *testing.T) {
			t.Parallel()
			var findings []diagnosis.Finding
			c.try(t, func(r *remedyTrial) {
				findings = r.findings()
				told := slices.ContainsFunc(findings, func(f diagnosis.Finding) bool { return f.Severity == "error" && f.State == diagnosis.Active })
				k.Equal(r.t, "there is an active error", told, !r.allStored)
			})
			followed := map[string]bool{}
			for _, f := range findings {
				k.Equal(t, f.Kind+" has a remedy", len(f.Options) > 0, f.State != diagnosis.Ended)
				for _, option := range f.Options {
					if key := fmt.Sprint(f.Kind, option); !followed[key] {
						followed[key] = true
						c.try(t, func(r *remedyTrial) { r.follow(f, option) })
					}
				}
			}
		})
	}
}

// remedyTrial is a producer, a proxy and a broker, of which a remedy can change any.
type remedyTrial struct {
	t        *testing.T
	network  *k.VirtualNetwork
	cluster  modelCluster
	settings config.Config
	proxy    *proxytest.Proxy
	producer modelProducer

	deniesConfigs bool

	// These are the application's.
	records    []k.Record
	clockAhead time.Duration
	// allStored is true if the broker has all that was sent last.
	allStored bool
}

func (c remedyCase) try(t *testing.T, then func(*remedyTrial)) {
	synctest.Test(t, func(t *testing.T) {
		r := &remedyTrial{t: t, network: new(k.VirtualNetwork), records: slices.Clone(c.failure.records)}
		r.cluster, r.settings.Mode = modelCluster{virtualBroker(t, r.network)}, c.mode
		r.producer = modelProducer{library: c.library, codec: c.codec, acks: -1, settings: map[string]int{}}
		r.cluster.Set(func(s *k.BrokerState) {
			s.ClusterID, s.Configs = new("cluster"), map[string]string{"compression.type": c.topicCodec}
		})
		r.cluster.Script(r.cluster.validate)
		for name, value := range c.failure.configs {
			r.cluster.configure(name, value)
		}
		if c.failure.arrange != nil {
			c.failure.arrange(r)
		}
		r.startProxy()
		for range 4 {
			r.produce()
		}
		then(r)
	})
}

func (r *remedyTrial) startProxy() {
	r.proxy = startVirtualProxy(r.t, r.network, r.cluster.Broker, nil, func(c *config.Config) {
		c.Mode, c.Limit, c.Compress, c.Rules, c.MaxRequestSize = r.settings.Mode, r.settings.Limit, r.settings.Compress, r.settings.Rules, r.settings.MaxRequestSize
		c.Offload, c.OffloadMax = r.settings.Offload, r.settings.OffloadMax
		r.settings = *c
	})
	synctest.Wait()
}

// addStore takes a folder, as a remedy allows: the model broker cannot keep a store's topic.
func (r *remedyTrial) addStore() { r.settings.Offload = r.t.TempDir() }

// storedValues has each stub's object in its place.
func (r *remedyTrial) storedValues(from int) (values [][]byte) {
	for _, record := range r.cluster.Stored(topic, 0).Records[from:] {
		if n := len(record.Headers); n > 0 && record.Headers[n-1].Key == stub.HeaderKey {
			object, err := os.ReadFile(strings.TrimPrefix(string(record.Value), "file://"))
			k.Must(r.t, err)
			record.Value = object
		}
		values = append(values, record.Value)
	}
	return values
}

// produce sends the application's records once, each batch on a new connection.
func (r *remedyTrial) produce() {
	time.Sleep(2 * time.Second)
	before := len(r.cluster.Stored(topic, 0).Records)
	for _, batch := range r.producer.batches(k.Stamped(time.Now().Add(r.clockAhead), r.records)) {
		client := r.proxy.Dial()
		if client.ID = r.producer.clientID; r.producer.software != "" {
			k.Ask[*kmsg.ApiVersionsResponse](client, &kmsg.ApiVersionsRequest{Version: 3, ClientSoftwareName: r.producer.software, ClientSoftwareVersion: r.producer.version})
		}
		req := k.Produce(topic, batch)
		req.Acks = r.producer.acks
		if client.Send(req); req.Acks != 0 {
			_, _ = k.ReadFrame(client) // the broker's log is the judge
		}
		synctest.Wait()
		_ = client.Close()
	}
	synctest.Wait()
	r.allStored = slices.EqualFunc(r.storedValues(before), k.Values(r.records), slices.Equal)
}

func (r *remedyTrial) findings() []diagnosis.Finding { return r.proxy.Report().Findings }

func (r *remedyTrial) follow(f diagnosis.Finding, option diagnosis.Option) {
	t, before, wasStored := r.t, r.findings(), r.allStored
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("after following %q\nof %s: %s", option, f.Kind, f.Evidence)
		}
	})
	changes := slices.DeleteFunc(slices.Clone(option.Changes), func(c diagnosis.Change) bool { return c.Library != "" && c.Library != r.producer.name })
	if len(changes) == 0 || slices.ContainsFunc(option.Changes, func(c diagnosis.Change) bool { return c.Library != "" }) && !slices.ContainsFunc(changes, func(c diagnosis.Change) bool { return c.Library != "" }) {
		k.Contains(t, option.Note, r.producer.name) // it is for other libraries, and has to say so
		return
	}
	for _, change := range changes {
		r.apply(change)
	}
	if strings.Contains(option.Note, "for up to a minute") {
		time.Sleep(time.Minute)
	}
	// Ending a recompression does not promise to make batches fit.
	mustStore := f.Kind != "recompression" || wasStored
	for _, pause := range []time.Duration{0, 31 * time.Second, time.Second, 5 * time.Minute} { // the batch after 31 s has the configs read again
		time.Sleep(pause)
		r.produce()
		k.Equal(t, "the records are stored", r.allStored || !mustStore, true)
		if pause == time.Second && len(changes) == 1 && changes[0].Where == "topic" && f.Kind != "recompression" && !r.deniesConfigs {
			k.Equal(t, "a topic's config ends or contains it without the wait", findingOf(t, r.proxy, f.Kind).State != diagnosis.Active, true)
		}
	}
	for _, now := range r.findings() {
		isNew := !slices.ContainsFunc(before, func(old diagnosis.Finding) bool { return old.ID == now.ID })
		switch {
		case now.State == diagnosis.Ended:
		case now.ID == f.ID && (now.State == diagnosis.Active || f.State == diagnosis.Contained),
			now.State == diagnosis.Active && mustStore && (now.Severity == "error" || isNew && f.Kind != "recompression"):
			t.Errorf("%s is %s: %s", now.Kind, now.State, now.Evidence)
		}
	}
}

var bytesInText = regexp.MustCompile(`at most (\d+) bytes`)

func (r *remedyTrial) apply(c diagnosis.Change) {
	if share := "90% of the topic's max.message.bytes"; c.Value == "" && strings.Contains(c.Text, share) {
		c.Value = strconv.Itoa(limit * 9 / 10)
		c.Text = strings.Replace(c.Text, share, c.Value+" bytes", 1)
	}
	number, _ := strconv.Atoi(c.Value)
	switch {
	case c.Where == "client" && c.Setting != "":
		r.producer.set(r.t, c.Setting, c.Value)
	case c.Where == "client" && strings.Contains(c.Text, "sees its errors"):
		r.producer.acks = -1
	case (c.Where == "topic" || c.Where == "broker") && c.Setting != "":
		r.cluster.configure(c.Setting, c.Value)
	case c.Where == "batchfit":
		r.changeProxy(c.Setting, c.Value)
	case strings.HasPrefix(c.Text, "pass at most") && strings.Contains(c.Text, "like these"):
		r.producer.mostRecords = number
	case strings.HasPrefix(c.Text, "pass at most"):
		r.producer.mostBytes, _ = strconv.Atoi(bytesInText.FindStringSubmatch(c.Text)[1])
	case strings.HasPrefix(c.Text, "keep each record"):
		for i, record := range r.records {
			r.records[i].Value = record.Value[:min(len(record.Value), number)]
		}
	case strings.HasPrefix(c.Text, "give every record a key"):
		for i := range r.records {
			r.records[i].Key = []byte{byte(i)}
		}
	case strings.HasPrefix(c.Text, "give the records timestamps"):
		r.clockAhead = 0
	default:
		r.t.Fatalf("%q cannot be followed", c.Text)
	}
}

func (r *remedyTrial) changeProxy(name, value string) {
	var size config.Size
	_ = size.UnmarshalText([]byte(value))
	r.settings.Rules = slices.Clone(r.settings.Rules)
	changes := map[string]func(){
		"--mode":             func() { r.settings.Mode = config.Mode(value) },
		"--compress":         func() { r.settings.Compress = config.Compression(value) },
		"--limit":            func() { r.settings.Limit = size },
		"--max-request-size": func() { r.settings.MaxRequestSize = size },
		"--offload":          r.addStore,
		"--offload-max":      func() { r.settings.OffloadMax = size },
		"rule 2: offload":    func() { r.settings.Rules[1].Offload = new(value == "true") },
		"rule 2: mode":       func() { r.settings.Rules[1].Mode = config.Mode(value) },
		"rule 2: compress":   func() { r.settings.Rules[1].Compress = config.Compression(value) },
		"rule 2: limit":      func() { r.settings.Rules[1].Limit = &size },
	}
	k.Contains(r.t, strings.Join(slices.Collect(maps.Keys(changes)), ","), name)
	if changes[name](); name == "--max-request-size" || strings.HasPrefix(name, "--offload") {
		r.proxy.Stop()
		r.startProxy()
		return
	}
	k.Must(r.t, r.proxy.Reload(r.settings))
}
