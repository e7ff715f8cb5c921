package proxy_test

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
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
