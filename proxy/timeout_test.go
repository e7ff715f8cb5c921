package proxy_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func withTimeout(req *kmsg.ProduceRequest, timeout time.Duration) *kmsg.ProduceRequest {
	req.TimeoutMillis = int32(timeout.Milliseconds())
	return req
}

func TestShortTimeoutBoundsOnlyTheWaitForReplicas(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, _ *proxytest.Proxy, client *k.Client) {
		broker.Script(func(e *k.Exchange) {
			if e.Key == kmsg.Produce {
				time.Sleep(2 * time.Second)
			}
		})
		client.Send(withTimeout(k.Produce(topic, large(1)), 100*time.Millisecond))
		k.WantCode(t, client.Response(), nil)
		wantStored(t, broker, large(1))
		for _, piece := range broker.Requests(kmsg.Produce) {
			k.Equal(t, "timeout_ms of a piece", piece.Produce().TimeoutMillis, 100)
		}
	})
}

func TestPiecesStopAtTheDeliveryTimeout(t *testing.T) {
	for name, c := range map[string]struct {
		req  *kmsg.ProduceRequest
		want time.Duration
	}{
		"a short timeout_ms": {withTimeout(k.Produce(topic, large(1)), 500*time.Millisecond), 30 * time.Second},
		"none":               {withTimeout(k.Produce(topic, large(1)), 0), 30 * time.Second},
		"a long one":         {withTimeout(k.Produce(topic, large(1)), 45*time.Second), 45 * time.Second},
		"a transaction":      {transactional(large(1), 0, 500*time.Millisecond), 500 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
				// Only the first piece is sure to have none in flight behind it.
				broker.OnProduce(1, func(e *k.Exchange) { e.Responses().ThrottleMillis = 60_000 })
				client.Send(c.req)
				time.Sleep(c.want - time.Millisecond)
				k.Equal(t, "failed too early", p.Metric("batchfit_failed_batches_total"), 0)
				resp := k.Receive[*kmsg.ProduceResponse](client)
				k.WantCode(t, resp.Topics[0].Partitions[0], kerr.RequestTimedOut)
				k.Equal(t, "the rest of the throttle", time.Duration(resp.ThrottleMillis)*time.Millisecond, time.Minute-c.want)
				k.Equal(t, "requests", len(broker.Requests(kmsg.Produce)), 1)
			})
		})
	}
}

func TestPiecesStopWhenTheClientLeavesDuringAThrottle(t *testing.T) {
	broker, p, client := start(t)
	broker.OnProduce(2, func(e *k.Exchange) { e.Responses().ThrottleMillis = 60_000 })
	client.Send(k.Produce(topic, large(1)), k.Produce(topic, small(2)))
	waitStored(t, broker, 18)
	k.Must(t, client.Close())
	p.WaitIdle()
	k.Equal(t, "requests", len(broker.Requests(kmsg.Produce)), 2)
}

// slowFirstRequest delays the Metadata request with which the proxy checks the next connection's cluster id.
func slowFirstRequest(broker *k.Broker, delay time.Duration) {
	next := len(broker.Requests(kmsg.Metadata)) + 1
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.Metadata && e.Nth == next {
			time.Sleep(delay)
		}
	})
}

func TestFirstRequestIsDroppedIfItsClientLeavesWhileTheBrokerIsSlow(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		slowFirstRequest(broker, 10*time.Second)
		client.Send(k.Produce(topic, small(1)))
		k.Must(t, client.Close())
		p.WaitIdle()
		wantStored(t, broker)
	})
}

func TestReauthenticationWaitsForPiecesAndDoesNotHideThatTheClientLeft(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		reached, open := gate(t, broker)
		client.Send(k.Produce(topic, large(1)), k.Produce(topic, small(2)), &kmsg.SASLHandshakeRequest{Version: 1, Mechanism: "PLAIN"})
		<-reached
		k.Must(t, client.Close())
		synctest.Wait()
		open()
		p.WaitIdle()
		k.Equal(t, "Produce requests", len(broker.Requests(kmsg.Produce)), 2)
	})
}

func TestReauthenticationWaitsForABatchThatMayHaveToBeSentAgain(t *testing.T) {
	broker, _, client := start(t)
	k.WantCode(t, client.Produce(topic, small(1)), nil)
	setLimit(broker, 3000)
	broker.Script(func(e *k.Exchange) {
		e.Hangup = e.Key == kmsg.SASLHandshake && len(broker.Stored(topic, 0).Records) < 10
	})
	client.Send(k.Produce(topic, small(2)), &kmsg.SASLHandshakeRequest{Version: 1, Mechanism: "PLAIN"})
	k.WantCode(t, client.Response(), nil)
	k.Receive[*kmsg.SASLHandshakeResponse](client)
}
