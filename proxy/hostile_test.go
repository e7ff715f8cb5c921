package proxy_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// wantOneFault checks that trouble got its counter and its log line, and that the proxy still serves.
func wantOneFault(t *testing.T, p *proxytest.Proxy, fault, cause string) {
	t.Helper()
	p.WantLog(`"fault":"`+fault+`"`, cause)
	k.Equal(t, "faults", p.Metric("batchfit_connection_faults_total"), 1)
	k.Equal(t, "lines", strings.Count(p.Log(), `"fault":`), 1)
	k.WantCode(t, p.Dial().Produce("healthy", large(1)), nil)
}

func TestLengthsThatAreOnlyClaimedCostLittleAndBlockNobody(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		for range 200 {
			p.Dial().SendRaw(append(kbin.AppendInt32(nil, 100_000_000), "and then nothing"...))
		}
		k.Eventually(t, "all are counted", func() bool { return p.Metric("batchfit_memory_bytes") == 200*16<<10 })
		k.WantCode(t, client.Produce(topic, large(1)), nil)
		wantStored(t, broker, large(1))
		k.Equal(t, "faults", p.Metric("batchfit_connection_faults_total"), 0)
	}, func(c *config.Config) { c.Memory = 32 << 20 })
}

func TestSpentBudgetSlowsClientsDownWithoutDeadlock(t *testing.T) {
	broker, p, _ := start(t, func(c *config.Config) { c.Memory = 64 << 10 })
	var clients sync.WaitGroup
	batch := k.Batch{Magic: 2, Codec: k.Gzip, Records: k.Noise(1, 200, 1000)}
	for i := range 20 {
		client, req := p.Dial(), k.Produce(fmt.Sprint("topic-", i), batch, batch)
		clients.Go(func() {
			client.Send(req, req, req)
			for range 3 {
				client.Receive()
			}
			_ = client.Close()
		})
	}
	clients.Wait()
	for i := range 20 {
		k.SameValues(t, k.Values(broker.Stored(fmt.Sprint("topic-", i), 1).Records), k.Values(batch.Records, batch.Records, batch.Records))
	}
	k.Eventually(t, "all memory is given back", func() bool { return p.Metric("batchfit_memory_bytes") == 0 })
}

func TestRequestOverTheLimitIsRejectedAtOnce(t *testing.T) {
	_, p, client := start(t, func(c *config.Config) { c.MaxClientRequest = 100_000 })
	client.SendRaw(kbin.AppendInt32(nil, 100_001))
	client.WantClosed()
	wantOneFault(t, p, "bad_request", "--max-client-request")
}

func TestConnectionsBeyondTheLimitAreRejectedAtOnce(t *testing.T) {
	_, p, first := start(t, func(c *config.Config) { c.MaxConnections = 1 })
	k.WantCode(t, first.Produce(topic, small(1)), nil)
	p.Dial().WantClosed()
	k.Must(t, first.Close())
	p.WaitIdle()
	wantOneFault(t, p, "too_many_connections", "--max-connections")
}

func TestCompressionBombIsNotOpened(t *testing.T) {
	for codec := int8(k.Gzip); codec <= k.Zstd; codec++ {
		t.Run(k.Codecs[codec], func(t *testing.T) {
			broker, p, client := start(t, func(c *config.Config) { c.MaxDecompressed = 1 << 20 })
			bomb := k.Batch{Magic: 2, Codec: codec, Records: append(k.Noise(1, 20, 1000), k.Record{Value: make([]byte, 4<<20)})}
			k.WantCode(t, client.Produce(topic, bomb), kerr.MessageTooLarge)
			wantStored(t, broker)
			wantOneFault(t, p, "decompression_limit", "--max-decompressed")
		})
	}
}

func TestAbsurdCountIsRejectedBeforeAnythingIsAllocated(t *testing.T) {
	_, p, client := start(t)
	body := kbin.AppendInt32([]byte("\xff\xff\x00\x01\x00\x00\x00\x00"), 1_000_000)
	client.SendRaw(rawRequest(0, 7, string(body)+strings.Repeat("\x00", 6_000_000)))
	client.WantClosed()
	wantOneFault(t, p, "bad_request", "counts more than")
}

func TestCutOffFrameIsNeverForwarded(t *testing.T) {
	broker, p, client := start(t)
	client.SendRaw(rawRequest(0, 7, "never finished")[:20])
	k.Must(t, client.Close())
	wantOneFault(t, p, "bad_request", "cut off after 20 bytes")
	wantStored(t, broker)
}

func TestBrokerThatRespondsWithGarbageIsGivenUp(t *testing.T) {
	broker, p, client := start(t)
	broker.OnProduce(1, func(e *k.Exchange) { e.Raw = []byte("HTTP/1.1 400 Bad Request\r\n\r\n") })
	client.Send(k.Produce(topic, small(1)))
	client.WantClosed()
	wantOneFault(t, p, "bad_response", "speaks HTTP")
}

func TestPartitionThatWaitsForMemoryGetsItsResponseThoughTheOneThatHoldsItFails(t *testing.T) {
	// The first batch takes over half of this once it is open, so the second has to wait.
	broker, _, client := start(t, func(c *config.Config) { c.MaxDecompressed = 200 << 10 })
	hopeless := k.Batch{Magic: 2, Codec: k.Gzip, Records: append(k.Noise(1, 100, 1000), k.Noise(2, 1, 2*limit)...)}
	waiting := k.Batch{Magic: 2, Codec: k.Gzip, Records: k.Noise(3, 45, 1000)}
	responses := k.Ask[*kmsg.ProduceResponse](client, k.Produce(topic, hopeless, waiting)).Topics[0].Partitions
	k.Equal(t, "partitions in the response", len(responses), 2)
	k.WantCode(t, responses[0], kerr.MessageTooLarge)
	k.WantCode(t, responses[1], nil)
	k.SameValues(t, k.Values(broker.Stored(topic, 1).Records), k.Values(waiting.Records))
}

func TestRequestOverTheGuardIsAFinding(t *testing.T) {
	_, p, client := start(t, func(c *config.Config) { c.MaxClientRequest = 20_000 })
	k.WantCode(t, client.Produce(topic, small(1)), nil)
	client.Send(k.Produce(topic, large(2)))
	client.WantClosed()
	k.Contains(t, findingOf(t, p, "over_max_client_request").Evidence, "20000")
}
