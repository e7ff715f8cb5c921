package proxy_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func TestWithoutAcksEverythingIsStoredThoughTheClientClosesAtOnce(t *testing.T) {
	broker, p, client := start(t)
	batches := []k.Batch{small(1), large(2), small(3), large(4), small(5)}
	for _, batch := range batches {
		req := withoutAcks(k.Produce("", batch))
		req.Version, req.Topics[0].TopicID = 13, broker.TopicID(topic)
		client.Send(req)
	}
	k.Must(t, client.Close())
	waitStored(t, broker, 105)
	wantStored(t, broker, batches...)
	p.WaitIdle()
	k.Equal(t, "split", p.Metric("batchfit_batches_total", `topic="events"`, `outcome="split"`), 2)
}

func TestWithoutAcksNothingIsWrittenBack(t *testing.T) {
	broker, _, client := start(t)
	client.Send(withoutAcks(k.Produce(topic, large(1))))
	k.Ask[*kmsg.MetadataResponse](client, kmsg.NewPtrMetadataRequest())
	wantStored(t, broker, large(1))
}

func TestWithoutAcksALostLeaderClosesTheConnectionAsABrokerWould(t *testing.T) {
	broker, _, client := start(t)
	broker.OnProduce(1, func(e *k.Exchange) { e.Reject(kerr.NotLeaderForPartition) })
	client.Send(withoutAcks(k.Produce(topic, large(1))))
	client.WantClosed()
}

func TestRequestsWithoutAcksAreNotKept(t *testing.T) {
	// A connection stops reading at 1024 requests held, so it would hang if these stayed.
	broker, _, client := start(t)
	for i := range 3000 {
		client.Send(withoutAcks(k.Produce(topic, k.Uncompressed(k.Noise(uint64(i), 1, 10)))))
	}
	waitStored(t, broker, 3000)
}

func TestWithoutAcksABatchOverALimitThatWasJustLoweredIsStored(t *testing.T) {
	broker, p, client := start(t)
	client.Send(withoutAcks(k.Produce(topic, small(1))))
	waitStored(t, broker, 5)
	setLimit(broker, 3000)
	client.Send(withoutAcks(k.Produce(topic, small(2))), withoutAcks(k.Produce(topic, small(3))))
	k.Eventually(t, "both are split", func() bool { return p.Batches("split") == 2 })
	wantStored(t, broker, small(1), small(2), small(3))
	k.Equal(t, "fit", p.Batches("fit"), 1)
}

func TestWithoutAcksABatchThatCouldOnlyBeStoredOutOfOrderIsReportedAsLost(t *testing.T) {
	broker, p, client := start(t)
	client.Send(withoutAcks(k.Produce(topic, small(1))))
	waitStored(t, broker, 5)
	setLimit(broker, 3000)
	tiny := k.Uncompressed(k.Noise(3, 1, 100))
	client.Send(withoutAcks(k.Produce(topic, small(2))), withoutAcks(k.Produce(topic, tiny)))
	p.WantLog(`"outcome":"unsplittable"`, "would reorder")
	k.Eventually(t, "the others are counted", func() bool { return p.Batches("fit") == 2 })
	wantStored(t, broker, small(1), tiny)
	k.Equal(t, "failed", p.Metric("batchfit_failed_batches_total", "MESSAGE_TOO_LARGE"), 1)
	k.Contains(t, findingOf(t, p, "unseen_loss").Evidence, "5 records")
}

func TestWithoutAcksAnyOtherRejectionIsLoggedAndLosesNoOtherBatch(t *testing.T) {
	broker, p, client := start(t)
	broker.OnProduce(1, func(e *k.Exchange) { e.Reject(kerr.InvalidRecord) })
	client.Send(withoutAcks(k.Produce(topic, small(1))), withoutAcks(k.Produce(topic, small(2))))
	p.WantLog("acks=0 rejected by the broker, and lost", "INVALID_RECORD")
	waitStored(t, broker, 5)
	wantStored(t, broker, small(2))
}

func TestWithoutAcksABurstGoesAsItIsAndALossInItIsCountedAndReported(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		for range 150 {
			client.Send(withoutAcks(k.Produce(topic, small(1))))
		}
		k.Ask[*kmsg.HeartbeatResponse](client, new(kmsg.HeartbeatRequest)) // its response confirms them
		for i, sent := range broker.Requests(kmsg.Produce) {
			k.Equal(t, "the broker is asked for a response", sent.Produce().Acks == 1, i < 100)
		}
		setLimit(broker, 3000)
		broker.OnProduce(151, func(*k.Exchange) { time.Sleep(time.Millisecond) }) // until the next has been forwarded
		client.Send(withoutAcks(k.Produce(topic, small(2))), withoutAcks(k.Produce(topic, small(3))))
		client.WantClosed()
		k.Equal(t, "records in doubt", p.Metric("batchfit_acks0_records_in_doubt_total"), 10)
		p.WantLog(`"fault":"broker_closed"`, "10 records")
		k.Contains(t, findingOf(t, p, "unseen_loss").Evidence, "10 records")

		p.Dial().Send(withoutAcks(k.Produce(topic, small(4))))
		waitStored(t, broker, 151*5)
	})
}

func TestWithoutAcksALossIsReportedThoughTheClientHasClosed(t *testing.T) {
	for lost, newLimit := range map[int]int{0: limit, 5: 3000} {
		t.Run(fmt.Sprint(lost, " lost"), func(t *testing.T) {
			inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
				broker.OnProduce(1, func(*k.Exchange) {
					time.Sleep(10 * time.Second)
					setLimit(broker, newLimit)
				})
				client.Send(withoutAcks(k.Produce(topic, small(1))))
				k.Must(t, client.Close())
				p.WaitIdle()
				k.Equal(t, "records in doubt", p.Metric("batchfit_acks0_records_in_doubt_total"), lost)
				k.Equal(t, "records stored", len(broker.Stored(topic, 0).Records), 5-lost)
			}, proxytest.Mode(config.Flag))
		})
	}
}

func TestWithoutAcksOnlyUnconfirmedRecordsAreInDoubt(t *testing.T) {
	for name, c := range map[string]struct {
		script func(*testing.T, *k.Exchange)
		want   int
	}{
		"the broker stores both, and later stops": {func(*testing.T, *k.Exchange) {}, 0},
		"it is slow to reject the first":          {func(_ *testing.T, e *k.Exchange) { time.Sleep(time.Minute); e.Hangup = true }, 10},
		"it hangs, and the proxy gives it up":     {func(t *testing.T, e *k.Exchange) { <-t.Context().Done(); e.Hangup = true }, 10},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
				denyConfigs(broker)
				broker.OnProduce(1, func(e *k.Exchange) { c.script(t, e) })
				client.Send(withoutAcks(k.Produce(topic, small(1))), withoutAcks(k.Produce(topic, small(2))))
				time.Sleep(2 * stallTimeout)
				broker.Close()
				client.WantClosed()
				p.WaitIdle()
				k.Equal(t, "records in doubt", p.Metric("batchfit_acks0_records_in_doubt_total"), c.want)
				k.Equal(t, "there is a finding", len(p.Report().Findings) > 0, c.want > 0)
			}, proxytest.Mode(config.Flag))
		})
	}
}

// burst sends n tiny batches with acks=0, and returns them once they are stored.
func burst(client *k.Client, n int) (sent []k.Batch) {
	for i := range n {
		sent = append(sent, k.Uncompressed(k.Noise(uint64(100+i), 1, 10)))
		client.Send(withoutAcks(k.Produce(topic, sent[i])))
	}
	synctest.Wait()
	return sent
}

func TestWithoutAcksABatchInABurstDoesNotOvertakeOneThatAwaitsItsResponse(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, _ *proxytest.Proxy, client *k.Client) {
		sent, tiny := burst(client, 99), k.Uncompressed(k.Noise(2, 1, 10))
		setLimit(broker, 3000)
		broker.OnProduce(100, func(*k.Exchange) { time.Sleep(time.Millisecond) })
		client.Send(withoutAcks(k.Produce(topic, small(1))), withoutAcks(k.Produce(topic, tiny)))
		time.Sleep(time.Second)
		wantStored(t, broker, append(sent, small(1), tiny)...)
	})
}

func TestWithoutAcksOrConfigsASizeThatFittedLongAgoGetsAResponseEvenInABurst(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, _ *proxytest.Proxy, client *k.Client) {
		denyConfigs(broker)
		k.WantCode(t, client.Produce(topic, small(1)), nil)
		setLimit(broker, 3000)
		time.Sleep(2 * time.Second)
		sent := append([]k.Batch{small(1)}, burst(client, 150)...)
		client.Send(withoutAcks(k.Produce(topic, small(2))))
		synctest.Wait()
		wantStored(t, broker, append(sent, small(2))...)
	})
}

func TestWithoutAcksASplitThatIsCutShortIsInDoubt(t *testing.T) {
	broker, p, client := start(t)
	broker.OnProduce(3, func(e *k.Exchange) { e.Hangup = true })
	client.Send(withoutAcks(k.Produce(topic, large(1))))
	client.WantClosed()
	p.WaitIdle()
	k.Equal(t, "records in doubt", p.Metric("batchfit_acks0_records_in_doubt_total"), 45)
	k.Contains(t, findingOf(t, p, "unseen_loss").Evidence, "45 records")
}
