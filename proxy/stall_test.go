package proxy_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

var stallTimeout = config.Default().StallTimeout

func TestClientThatStallsOnTheWholeBudgetIsCutOff(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy, hog *k.Client) {
		hog.SendRaw(append(kbin.AppendInt32(nil, 100_000_000), make([]byte, 2<<20)...))
		k.Eventually(t, "the budget is spent", func() bool { return p.Metric("batchfit_memory_bytes") > 1<<20 })
		client := p.Dial()
		k.Ask[*kmsg.MetadataResponse](client, kmsg.NewPtrMetadataRequest())
		k.Equal(t, "faults while only small requests come", p.Faults("client_stalled"), 0)
		k.WantCode(t, client.Produce(topic, large(1)), nil)
		k.Equal(t, "faults while only light requests come", p.Faults("client_stalled"), 0)
		k.WantCode(t, client.Produce(topic, k.Uncompressed(k.Noise(1, 1000, 1000))), nil)
		wantOneFault(t, p, "client_stalled", "in the middle of a request")
	}, func(c *config.Config) { c.Memory = 1 << 20 })
}

func TestClientThatNeverReadsIsCutOff(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		broker.Script(func(e *k.Exchange) {
			if e.Key == 10001 {
				e.Raw = kbin.AppendBytes(nil, append(kbin.AppendInt32(nil, 42), make([]byte, 32<<20)...))
			}
		})
		client.SendRaw(rawRequest(10001, 0, ""))
		time.Sleep(stallTimeout)
		k.Equal(t, "faults before the timeout", p.Faults("client_stalled"), 0)
		wantOneFault(t, p, "client_stalled", "has not read")
	})
}

func TestBrokerThatStallsIsGivenUp(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		gate(t, broker)
		client.Send(withTimeout(k.Produce(topic, large(1)), 500*time.Millisecond))
		time.Sleep(stallTimeout)
		k.Equal(t, "faults before the timeout", p.Faults("broker_stalled"), 0)
		client.WantClosed()
		wantOneFault(t, p, "broker_stalled", "has not responded to Produce")
	})
}

func TestIdleConnectionAndLongPollAreNoStall(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, idle *k.Client) {
		broker.Script(func(e *k.Exchange) {
			if e.Key == kmsg.JoinGroup {
				<-t.Context().Done()
			}
		})
		k.WantCode(t, idle.Produce(topic, small(1)), nil)
		polling := p.Dial()
		polling.Send(kmsg.NewPtrJoinGroupRequest())
		k.Must(t, polling.SetReadDeadline(time.Now().Add(3*stallTimeout)))
		_, err := polling.Read(make([]byte, 1))
		k.Equal(t, "the long poll is still open", errors.Is(err, os.ErrDeadlineExceeded), true)
		k.WantCode(t, idle.Produce(topic, small(1)), nil)
	})
}

// readSlowly reads a response in steps, with a pause after each.
func readSlowly(t *testing.T, client *k.Client, steps, stepBytes int, pause time.Duration) {
	t.Helper()
	k.Must(t, client.SetReadDeadline(time.Time{}))
	var prefix [4]byte
	_, err := io.ReadFull(client, prefix[:])
	k.Must(t, err)
	left := int64((&kbin.Reader{Src: prefix[:]}).Int32())
	for ; steps > 0; steps, left = steps-1, left-int64(stepBytes) {
		_, err = io.CopyN(io.Discard, client, int64(stepBytes))
		k.Must(t, err)
		time.Sleep(pause)
	}
	_, err = io.CopyN(io.Discard, client, left)
	k.Must(t, err)
}

// respondWith makes the broker give a response, and sends the request for it.
func respondWith(broker *k.Broker, client *k.Client, resp kmsg.Response) {
	alwaysRespond(broker, resp)
	client.Send(resp.RequestKind())
}

func TestClientThatReadsALargeResponseSlowlyButSteadilyIsNoStall(t *testing.T) {
	partitions := []kmsg.ShareFetchResponseTopicPartition{{Records: make([]byte, 1<<20)}}
	// The last is held whole, and the others are streamed.
	held := &kmsg.FindCoordinatorResponse{Version: 4, Coordinators: slices.Repeat([]kmsg.FindCoordinatorResponseCoordinator{{Key: string(make([]byte, 10_000))}}, 100)}
	for _, resp := range []kmsg.Response{largeFetch(12), largeFetch(18), &kmsg.ShareFetchResponse{Version: 1, Topics: []kmsg.ShareFetchResponseTopic{{Partitions: partitions}}}, held} {
		t.Run(fmt.Sprint(kmsg.NameForKey(resp.Key()), " v", resp.GetVersion()), func(t *testing.T) {
			inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
				respondWith(broker, client, resp)
				readSlowly(t, client, 20, 32<<10, stallTimeout/4)
				k.Equal(t, "faults", p.Metric("batchfit_connection_faults_total"), 0)
			})
		})
	}
}

func TestBrokerThatHangsIsGivenUpThoughTheClientKeepsSending(t *testing.T) {
	broker, p, client := start(t, func(c *config.Config) { c.StallTimeout = time.Second }) // over TCP, whose buffers take the requests
	broker.OnProduce(1, func(*k.Exchange) { <-t.Context().Done() })
	frame := kmsg.NewRequestFormatter().AppendRequest(nil, withTimeout(k.Produce(topic, k.Uncompressed(k.Noise(1, 1, 10))), time.Millisecond), 1)
	k.Eventually(t, "the broker is given up", func() bool {
		_, _ = client.Write(frame)
		time.Sleep(100 * time.Millisecond)
		return p.Faults("broker_stalled") > 0
	})
}
