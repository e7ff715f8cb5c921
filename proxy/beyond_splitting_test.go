package proxy_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func compressWith(codec config.Compression) proxytest.Setting {
	return func(c *config.Config) { c.Compress = codec }
}

func requestLimit(c *config.Config) { c.MaxRequestSize = 8000 }
func bridging(c *config.Config)     { c.Bridge = true }

// repetitive returns a batch whose records are a tenth noise.
func repetitive(n int) k.Batch {
	records := k.Noise(1, n, 1000)
	for _, r := range records {
		clear(r.Value[100:])
	}
	return k.Uncompressed(records)
}

func lastSent(t *testing.T, broker *k.Broker) k.Batch {
	t.Helper()
	requests := broker.Requests(kmsg.Produce)
	batch, err := k.Decode(requests[len(requests)-1].Produce().Topics[0].Partitions[0].Records)
	k.Must(t, err)
	return batch
}

func TestBatchIsCompressedWholeIfThatIsEnoughAndElseSplitCompressed(t *testing.T) {
	broker, p, client := start(t, compressWith("zstd"))
	k.WantCode(t, client.Produce(topic, repetitive(50)), nil)
	k.Equal(t, "batches stored", len(broker.Stored(topic, 0).Sizes), 1)
	p.WantLog(`"outcome":"compressed"`, `"compressed_with":"zstd"`)

	k.WantCode(t, client.Produce(topic, repetitive(300)), nil)
	k.Equal(t, "codec of the pieces", lastSent(t, broker).Codec, k.Zstd)
	k.WantCode(t, client.Produce(topic, repetitive(5)), nil)
	k.Equal(t, "codec of a batch that fits", lastSent(t, broker).Codec, k.None)
	wantStored(t, broker, repetitive(50), repetitive(300), repetitive(5))
	k.Equal(t, "outcomes", fmt.Sprint(p.Batches("compressed"), p.Batches("split"), p.Batches("fit")), "1 1 1")
}

func TestCodecIsOneThatTheRequestAndTheTopicAllow(t *testing.T) {
	for name, c := range map[string]struct {
		version int16
		configs map[string]string
		want    int8
	}{
		"zstd needs v7":          {6, nil, k.Gzip},
		"the topic forces one":   {7, map[string]string{"compression.type": "lz4"}, k.LZ4},
		"the topic would undo":   {7, map[string]string{"compression.type": "uncompressed"}, k.None},
		"records would be large": {7, map[string]string{"max.decompressed.message.bytes": "500"}, k.None},
	} {
		t.Run(name, func(t *testing.T) {
			broker, _, client := start(t, compressWith("zstd"))
			broker.Set(func(s *k.BrokerState) { s.Configs = c.configs })
			req := k.Produce(topic, repetitive(50))
			req.Version = c.version
			client.Send(req)
			k.WantCode(t, client.Response(), nil)
			k.Equal(t, "codec", lastSent(t, broker).Codec, c.want)
		})
	}
}

func TestNoRequestIsOverTheRequestLimit(t *testing.T) {
	for _, magic := range []int8{1, 2} {
		t.Run(fmt.Sprint("magic ", magic), func(t *testing.T) {
			broker, p, client := start(t, requestLimit)
			batches := []k.Batch{small(1), large(2), small(3), k.Uncompressed(k.Noise(4, 400, 10)), small(5)}
			for i := range batches {
				batches[i].Magic = magic
			}
			for i, response := range k.Ask[*kmsg.ProduceResponse](client, k.Produce(topic, batches...)).Topics[0].Partitions {
				k.WantCode(t, response, nil)
				k.SameValues(t, k.Values(broker.Stored(topic, int32(i)).Records), k.Values(batches[i].Records))
			}
			for _, sent := range broker.Requests(kmsg.Produce) {
				k.Equal(t, "within the limit", len(sent.Frame)+4 <= 8000, true)
			}
			k.Equal(t, "regrouped and split", p.Batches("regrouped")+p.Batches("split"), 5)
		})
	}
}

func TestRecordOverTheRequestLimitIsRejectedWithoutBeingSent(t *testing.T) {
	broker, _, client := start(t, requestLimit)
	k.WantCode(t, client.Produce(topic, k.Uncompressed(append(k.Noise(1, 20, 1000), k.Noise(2, 1, 9000)...))), kerr.MessageTooLarge)
	k.Equal(t, "requests", len(broker.Requests(kmsg.Produce)), 0)
}

func TestRecordOverTheRequestLimitIsBlamedEvenIfTheBrokerTakesIt(t *testing.T) {
	broker, p, client := start(t, requestLimit, proxytest.Mode(config.Flag))
	setLimit(broker, 100_000)
	k.WantCode(t, client.Produce(topic, k.Uncompressed(append(k.Noise(1, 2, 100), k.Noise(2, 1, 9000)...))), nil)
	k.Eventually(t, "there is one finding", func() bool { return len(p.Report().Findings) == 1 })
	f := findingOf(t, p, "record_too_large")
	k.Contains(t, f.Evidence, "from --max-request-size", "none is known to have failed")
	k.Equal(t, "the batch is said to fail", strings.Contains(f.Evidence, "fails with it"), false)
	k.Equal(t, "severity", f.Severity, "warning")
}

func TestBrokerThatKeepsClosingOnLargeRequestsGetsTheFlagNamed(t *testing.T) {
	broker, p, _ := start(t)
	broker.Script(func(e *k.Exchange) { e.Hangup = len(e.Frame) > 20_000 })
	for range 3 {
		k.Equal(t, "named too early", strings.Contains(p.Log(), "--max-request-size"), false)
		client := p.Dial()
		k.WantCode(t, client.Produce(topic, small(1)), nil)
		client.Send(k.Produce(topic, small(1), small(2), small(3), small(4), small(5)))
		client.WantClosed()
	}
	p.WantLog(`"fault":"request_too_large"`, "--max-request-size")
}

func TestClosingsOnOversizedBatchesWithoutAcksAreNotBlamedOnTheRequestLimit(t *testing.T) {
	broker, p, _ := start(t, proxytest.Mode(config.Flag))
	broker.Script(func(e *k.Exchange) {
		if e.Hangup = e.Key == kmsg.Produce; e.Hangup {
			p.WantLog(`"outcome":"flagged"`)
		}
	})
	for range 5 {
		client := p.Dial()
		client.Send(withoutAcks(k.Produce(topic, large(1))))
		client.WantClosed()
	}
	p.WantLog(`"fault":"broker_closed"`)
	k.Equal(t, "the request limit is blamed", strings.Contains(p.Log(), "request_too_large"), false)
}

func TestSameBatchThatKeepsComingBackGetsAFinalError(t *testing.T) {
	for mode, last := range map[config.Mode]*kerr.Error{config.Split: kerr.RecordListTooLarge, config.Reject: kerr.RecordListTooLarge, config.Flag: kerr.MessageTooLarge} {
		t.Run(string(mode), func(t *testing.T) {
			_, _, client := start(t, proxytest.Mode(mode))
			batch := k.Uncompressed(append(k.Noise(1, 5, 100), k.Noise(2, 1, 20_000)...))
			for range 3 {
				k.WantCode(t, client.Produce(topic, batch), kerr.MessageTooLarge)
			}
			k.WantCode(t, client.Produce(topic, k.Uncompressed(batch.Records[1:])), kerr.MessageTooLarge)
			k.WantCode(t, client.Produce(topic, batch), last)
		})
	}
}

func TestBatchWithoutIdempotenceThatKeepsTimingOutHalfStoredIsEnded(t *testing.T) {
	broker, p, client := start(t)
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.Produce && e.Nth%2 == 0 {
			e.Reject(kerr.RequestTimedOut)
		}
	})
	for range 3 {
		k.WantCode(t, client.Produce(topic, large(1)), kerr.RequestTimedOut)
	}
	k.WantCode(t, client.Produce(topic, large(1)), kerr.RecordListTooLarge)
	k.Equal(t, "requests", len(broker.Requests(kmsg.Produce)), 6)
	k.Equal(t, "ended", p.Batches("ended"), 1)
}

func TestBridgeSendsRecordBatchesAndRespondsInTheClientsVersion(t *testing.T) {
	broker, p, client := start(t, bridging)
	var sent []k.Batch
	for version := range int16(3) {
		for _, batch := range []k.Batch{small(1), large(2)} {
			batch.Magic, batch.Codec = int8(version/2), int8(version)
			req := k.Produce(topic, batch)
			req.Version = version
			client.Send(req)
			k.Equal(t, "offset", client.Response().BaseOffset, int64(len(broker.Stored(topic, 0).Records)-len(batch.Records)))
			got := lastSent(t, broker)
			k.Equal(t, "format and codec", fmt.Sprint(got.Magic, got.Codec), fmt.Sprint(2, batch.Codec))
			k.Equal(t, "without a timestamp", got.Records[0].Timestamp == -1, batch.Magic == 0)
			sent = append(sent, batch)
		}
	}
	wantStored(t, broker, sent...)
	for _, request := range broker.Requests(kmsg.Produce) {
		k.Equal(t, "version", request.Produce().Version, 3)
	}
	k.Equal(t, "outcomes", fmt.Sprint(p.Batches("bridged"), p.Batches("split")), "3 3")
}

func TestBridgeGivesErrorsThatOldClientsKnow(t *testing.T) {
	broker, _, client := start(t, bridging)
	old := k.Batch{Records: k.Noise(1, 2, 100)}
	for given, want := range map[*kerr.Error]*kerr.Error{
		kerr.KafkaStorageError: kerr.NotLeaderForPartition, kerr.InvalidRecord: kerr.UnknownServerError, kerr.NotEnoughReplicas: kerr.NotEnoughReplicas,
	} {
		broker.Script(func(e *k.Exchange) {
			if e.Key == kmsg.Produce {
				e.Reject(given)
			}
		})
		k.WantCode(t, client.Produce(topic, old), want)
	}

	broker.Script(nil)
	req := k.Produce(topic, old, old)
	req.Topics[0].Partitions[1].Records = bytes.Replace(old.Encode(), old.Records[1].Value, make([]byte, 100), 1)
	responses := k.Ask[*kmsg.ProduceResponse](client, req).Topics[0].Partitions
	k.WantCode(t, responses[0], nil)
	k.WantCode(t, responses[1], kerr.CorruptMessage)
}
