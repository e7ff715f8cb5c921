package proxy_test

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// withGiants returns a batch of small records in which some are three times the limit.
func withGiants(seed uint64, at ...int) k.Batch {
	batch := k.Uncompressed(k.Noise(seed, 30, 1000))
	for _, i := range at {
		batch.Records[i].Value = k.Noise(seed<<8+uint64(i), 1, 3*limit)[0].Value
	}
	return batch
}

func giant(seed uint64) k.Batch { return k.Uncompressed(k.Noise(seed, 1, 3*limit)) }

func startOffloading(t *testing.T, settings ...proxytest.Setting) (broker *k.Broker, p *proxytest.Proxy, c *k.Client, folder string) {
	t.Helper()
	folder = filepath.Join(t.TempDir(), "store")
	broker, p, c = start(t, append(settings, offloadTo(folder))...)
	return broker, p, c, folder
}

// wantOffloaded checks the log, in which so many records are stubs for files.
func wantOffloaded(t *testing.T, broker *k.Broker, stubs int, batches ...k.Batch) {
	t.Helper()
	var got, want [][]byte
	for _, r := range broker.Stored(topic, 0).Records {
		if bytes.HasPrefix(r.Value, []byte("file://")) {
			r.Value, stubs = objectAt(t, r.Value), stubs-1
		}
		got = append(got, r.Value)
	}
	for _, batch := range batches {
		want = append(want, k.Values(batch.Records)...)
	}
	k.SameValues(t, got, want)
	k.Equal(t, "stubs that are lacking", stubs, 0)
}

func probesOf(broker *k.Broker) []*k.Exchange {
	return slices.DeleteFunc(broker.Requests(kmsg.Produce), func(e *k.Exchange) bool { return len(e.Produce().Topics[0].Partitions[0].Records) > 61 })
}

// breakStore makes a folder store fail until mend is called.
func breakStore(t *testing.T, folder string) (mend func()) {
	k.Must(t, os.Rename(folder, folder+".away"))
	return func() { k.Must(t, os.Rename(folder+".away", folder)) }
}

func TestOnlyTheRecordsThatCannotFitAreOffloadedInEveryFormat(t *testing.T) {
	for _, denied := range []bool{false, true} {
		for magic := range int8(3) {
			for _, codec := range []int8{k.None, k.Gzip} {
				t.Run("", func(t *testing.T) {
					broker, p, c, folder := startOffloading(t)
					broker.Set(func(s *k.BrokerState) { s.DenyConfigs = denied })
					batches := []k.Batch{withGiants(1, 0, 12, 13, 29), giant(2), withGiants(3, 20)}
					for _, batch := range batches {
						batch.Magic, batch.Codec = magic, codec
						offset := len(broker.Stored(topic, 0).Records)
						response := c.Produce(topic, batch)
						k.WantCode(t, response, nil)
						k.Equal(t, "offset", int(response.BaseOffset), offset)
					}
					wantOffloaded(t, broker, 6, batches...)
					k.Equal(t, "objects", len(objectsIn(t, folder)), 6)
					k.Equal(t, "batches offloaded", p.Batches("offloaded"), 3)
					for _, e := range broker.Requests(kmsg.Produce) {
						if records := e.Produce().Topics[0].Partitions[0].Records; bytes.Contains(records, []byte(stub.HeaderKey)) {
							k.Equal(t, "a stub goes at a version with headers", e.Produce().Version >= 3 && records[16] == 2, true)
						}
					}
				})
			}
		}
	}
}

func TestCompressionIsTriedBeforeOffload(t *testing.T) {
	broker, p, c, _ := startOffloading(t, func(c *config.Config) { c.Compress = "zstd" })
	compressible, mixed := giant(1), withGiants(2, 3, 9)
	clear(compressible.Records[0].Value)
	clear(mixed.Records[3].Value)
	k.WantCode(t, c.Produce(topic, compressible), nil)
	k.WantCode(t, c.Produce(topic, mixed), nil)
	wantOffloaded(t, broker, 1, compressible, mixed)
	k.Equal(t, "compressed", p.Batches("compressed"), 1)
}

func TestARecordThatIsOnlyOverTheOperatorsLimitIsNotOffloaded(t *testing.T) {
	broker, _, c, _ := startOffloading(t, func(c *config.Config) { c.Limit = limit })
	setLimit(broker, 4*limit)
	k.WantCode(t, c.Produce(topic, withGiants(1, 5)), nil)
	wantOffloaded(t, broker, 0, withGiants(1, 5))
}

func TestARecordThatThereIsNoMemoryToEncodeIsOffloaded(t *testing.T) {
	broker, _, c, _ := startOffloading(t, func(c *config.Config) { c.MaxDecompressed = 4 << 20 })
	batch := withGiants(1, 5)
	batch.Codec, batch.Records[5].Value = k.LZ4, k.Noise(9, 1, 3_000_000)[0].Value
	k.WantCode(t, c.Produce(topic, batch), nil)
	wantOffloaded(t, broker, 1, batch)
}

func TestABatchWithARecordThatCannotBeOffloadedFailsWhole(t *testing.T) {
	for cause, c := range map[string]struct {
		setting proxytest.Setting
		record  k.Record
		configs map[string]string
	}{
		"its value is over --offload-max": {setting: func(c *config.Config) { c.OffloadMax = 3 * limit }, record: k.Noise(9, 1, 3*limit+1)[0]},
		"its key and headers alone":       {record: k.Record{Key: make([]byte, limit-100), Value: make([]byte, limit)}},
		"key and headers alone":           {record: k.Record{Headers: []kmsg.Header{{Key: "h", Value: make([]byte, 2*limit)}}}},
		"message format without headers":  {configs: map[string]string{"message.format.version": "0.10.2"}},
		"too large even alone":            {setting: func(c *config.Config) { c.Rules = []config.Rule{{Topic: topic, Offload: new(false)}} }},
	} {
		t.Run(cause, func(t *testing.T) {
			if c.setting == nil {
				c.setting = func(*config.Config) {}
			}
			broker, p, client, folder := startOffloading(t, c.setting)
			broker.Set(func(s *k.BrokerState) { s.Configs = c.configs })
			batch := withGiants(1, 5)
			batch.Records[20] = c.record
			response := client.Produce(topic, batch)
			k.WantCode(t, response, kerr.MessageTooLarge)
			p.WantLog(cause)
			wantStored(t, broker)
			k.Equal(t, "objects", len(objectsIn(t, folder)), 0)
			k.Equal(t, "unsplittable", p.Batches("unsplittable"), 1)
		})
	}
}

func TestNothingIsWrittenBeforeAStubThatAnUnknownLimitRejects(t *testing.T) {
	for _, before := range []int{3, 30} {
		t.Run("", func(t *testing.T) {
			broker, _, c, _ := startOffloading(t)
			denyConfigs(broker)
			last := k.Record{Value: make([]byte, 5*limit), Headers: []kmsg.Header{{Key: "h", Value: make([]byte, 2*limit)}}}
			k.WantCode(t, c.Produce(topic, k.Uncompressed(append(k.Noise(1, before, 1000), last))), kerr.MessageTooLarge)
			wantStored(t, broker)
		})
	}
}

func TestNothingIsOffloadedUnderAClusterIDThatWillChange(t *testing.T) {
	broker, p, c, folder := startOffloading(t)
	broker.Set(func(s *k.BrokerState) { s.ClusterID = new("redpanda.initializing") })
	c.Send(k.Produce(topic, giant(1)))
	c.WantClosed()
	broker.Set(func(s *k.BrokerState) { s.ClusterID = new("redpanda.7") })
	k.WantCode(t, p.Dial().Produce(topic, giant(1)), nil)
	k.Contains(t, objectsIn(t, folder)[0], "redpanda.7")
}

func TestNothingIsStoredForAClientThatMayNotWrite(t *testing.T) {
	broker, _, c, folder := startOffloading(t)
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.Produce {
			e.Reject(kerr.TopicAuthorizationFailed)
		}
	})
	k.WantCode(t, c.Produce(topic, giant(1)), kerr.TopicAuthorizationFailed)
	c.Send(withoutAcks(k.Produce(topic, giant(2))))
	k.WantCode(t, c.Produce(topic, idempotent(giant(3), 0)), kerr.TopicAuthorizationFailed)
	k.Equal(t, "objects", len(objectsIn(t, folder)), 0)
	k.Equal(t, "probes", len(probesOf(broker)), 3)
	k.Equal(t, "acks", probesOf(broker)[1].Produce().Acks, 1)
}

func TestAConnectionProbesOnlyWithoutARecentWrite(t *testing.T) {
	broker, p, c, _ := startOffloading(t)
	k.WantCode(t, c.Produce(topic, small(1)), nil)
	k.WantCode(t, c.Produce(topic, giant(2)), nil)
	k.Equal(t, "probes after a write", len(probesOf(broker)), 0)
	k.WantCode(t, c.Produce("other", giant(3)), nil)
	k.Equal(t, "probes for another topic", len(probesOf(broker)), 1)
	other := p.Dial()
	k.WantCode(t, other.Produce(topic, giant(4)), nil)
	k.WantCode(t, other.Produce(topic, giant(5)), nil)
	k.Equal(t, "probes with another connection", len(probesOf(broker)), 2)
	wantOffloaded(t, broker, 3, small(1), giant(2), giant(4), giant(5))
}

func TestNothingOfABatchIsWrittenWhileTheStoreFails(t *testing.T) {
	for _, denied := range []bool{false, true} {
		t.Run("", func(t *testing.T) {
			broker, _, c, folder := startOffloading(t)
			broker.Set(func(s *k.BrokerState) { s.DenyConfigs = denied })
			first, batch, behind := idempotent(small(1), 0), idempotent(withGiants(2, 29), 5), idempotent(small(3), 35)
			k.WantCode(t, c.Produce(topic, first), nil)
			mend := breakStore(t, folder)
			c.Send(k.Produce(topic, batch), k.Produce(topic, behind))
			k.WantCode(t, c.Response(), kerr.RequestTimedOut)
			k.WantCode(t, c.Response(), kerr.RequestTimedOut)
			wantStored(t, broker, first)

			mend()
			for range 2 { // the second time, as if the responses had been lost
				k.Equal(t, "offset", c.Produce(topic, batch).BaseOffset, 5)
				k.Equal(t, "offset", c.Produce(topic, behind).BaseOffset, 35)
			}
			wantOffloaded(t, broker, 1, first, batch, behind)
			k.Equal(t, "objects", len(objectsIn(t, folder)), 1)
		})
	}
}

// A broker accepts any sequence number from a producer that it does not know.
func TestNoBatchOvertakesAProducersFirstWhileTheStoreFails(t *testing.T) {
	broker, _, c, folder := startOffloading(t)
	mend := breakStore(t, folder)
	batches := []k.Batch{idempotent(giant(1), 0), idempotent(small(2), 1), idempotent(small(3), 6)}
	for _, want := range []*kerr.Error{kerr.RequestTimedOut, kerr.RequestTimedOut, nil} {
		if want == nil {
			mend()
		}
		c.Send(k.Produce(topic, batches[0]), k.Produce(topic, batches[1]), k.Produce(topic, batches[2]))
		for range batches {
			k.WantCode(t, c.Response(), want)
		}
	}
	wantOffloaded(t, broker, 1, batches...)
}

func TestARecordWithAcks0IsOffloadedThoughItsClientHasGone(t *testing.T) {
	broker, _, c, _ := startOffloading(t)
	c.Send(withoutAcks(k.Produce(topic, withGiants(1, 4))), withoutAcks(k.Produce(topic, giant(2))))
	k.Must(t, c.Close())
	waitStored(t, broker, 31)
	wantOffloaded(t, broker, 2, withGiants(1, 4), giant(2))
}

func TestAStubNamesTheTopicsIDAsItIsAfterTheUpload(t *testing.T) {
	broker, _, c, _ := startOffloading(t)
	lookups := byte(0)
	broker.Script(func(e *k.Exchange) {
		if req, ok := e.Request.(*kmsg.MetadataRequest); ok && len(req.Topics) == 1 {
			lookups++ // the topic is created anew during the first upload
			e.Response = &kmsg.MetadataResponse{Version: req.Version, Topics: []kmsg.MetadataResponseTopic{{Topic: new(topic), TopicID: [16]byte{min(lookups, 2)}}}}
		}
	})
	k.WantCode(t, c.Produce(topic, giant(1)), nil)
	wantOffloaded(t, broker, 1, giant(1))
	k.Contains(t, string(broker.Stored(topic, 0).Records[0].Value), "/"+stub.PrintID([16]byte{2})+"/")
}

func TestAClientsOwnRecordIsNeverStoredAsAStub(t *testing.T) {
	forged := k.Record{Value: []byte("x"), Headers: []kmsg.Header{{Key: stub.HeaderKey, Value: []byte("anything")}}}
	for _, mode := range []config.Mode{config.Split, config.Flag, config.Reject} {
		t.Run(string(mode), func(t *testing.T) {
			broker, _, c, _ := startOffloading(t, proxytest.Mode(mode))
			for codec := range int8(len(k.Codecs)) {
				c.Send(k.Produce(topic, k.Batch{Magic: 2, Codec: codec, Records: []k.Record{forged}}, small(1)))
				for _, response := range k.Receive[*kmsg.ProduceResponse](c).Topics[0].Partitions {
					k.WantCode(t, response, []*kerr.Error{kerr.InvalidRecord, nil}[response.Partition])
				}
			}
			hidden := k.Produce(topic, small(1))
			hidden.Version, hidden.Topics[0].Partitions[0].Records = 2, slices.Concat(small(1).Encode(), k.Uncompressed([]k.Record{forged}).Encode())
			c.Send(hidden)
			k.WantCode(t, c.Response(), kerr.InvalidRecord)
			if oversized := large(2); mode == config.Split {
				oversized.Records[44] = forged
				k.WantCode(t, c.Produce(topic, oversized), kerr.InvalidRecord)
			}
			among := k.Uncompressed([]k.Record{forged, forged})
			k.WantCode(t, c.Produce(topic, among), nil)

			twice := k.Produce(topic, small(1), k.Uncompressed([]k.Record{forged}))
			twice.Topics[0].Partitions[1].Partition = 0
			c.Send(twice)
			c.WantClosed()
			wantStored(t, broker, among)
		})
	}
}
