package slowlink_test

import (
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/slowlink"
)

const roundTrip = 40 * time.Millisecond

func start(t *testing.T) (*k.Broker, *slowlink.Link, *k.Client) {
	broker := k.NewBroker(t, 10<<20)
	link, err := slowlink.New(broker.Addr(), roundTrip)
	k.Must(t, err)
	t.Cleanup(func() { _ = link.Close() })
	return broker, link, k.Dial(t, link.Addr().String())
}

func TestNoResponseComesSoonerThanTheRoundTrip(t *testing.T) {
	_, _, client := start(t)
	began := time.Now()
	k.Ask[*kmsg.MetadataResponse](client, kmsg.NewPtrMetadataRequest())
	k.Equal(t, "it took a round trip", time.Since(began) >= roundTrip, true)
}

func TestLinkHoldsMoreThanSocketsDoAndCountsTheProduceRequests(t *testing.T) {
	broker, link, client := start(t)
	gate, records := k.NewGate(t), k.Noise(1, 70, 500_000)
	broker.OnProduce(1, func(*k.Exchange) { gate.Hold() })
	for i := range 7 {
		client.Send(k.Produce("events", k.Uncompressed(records[10*i:][:10])), kmsg.NewPtrMetadataRequest())
	}
	k.Eventually(t, "all are in flight", func() bool { return link.InFlight() == 7 })
	gate.Open()
	for range 7 {
		k.WantCode(t, client.Response(), nil)
		k.Receive[*kmsg.MetadataResponse](client)
	}
	k.Equal(t, "in flight", link.InFlight(), 0)
	k.Equal(t, "most in flight", link.MostInFlight(), 7)
	k.SameValues(t, k.Values(broker.Stored("events", 0).Records), k.Values(records))
}

func TestRequestArrivesAfterItsClientHasClosed(t *testing.T) {
	broker, _, client := start(t)
	client.Send(k.Produce("events", k.Uncompressed(k.Noise(1, 1, 10))))
	k.Must(t, client.Close())
	k.Eventually(t, "the record is stored", func() bool { return len(broker.Stored("events", 0).Records) == 1 })
}
