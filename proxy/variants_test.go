package proxy_test

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// These model WarpStream from its docs: the client id picks the brokers in Metadata, and can name any host.

const zoned = "ws_az=b"

func varyMetadata(broker *k.Broker, clientID string, nodes ...kmsg.MetadataResponseBroker) {
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.Metadata && e.ClientID == clientID {
			e.Response = &kmsg.MetadataResponse{Version: e.Request.GetVersion(), Brokers: slices.Clone(nodes)}
		}
	})
}

func as(clientID string, client *k.Client) *k.Client {
	client.ID = clientID
	return client
}

func TestOneClientsMetadataLeadsOnlyThatClient(t *testing.T) {
	usual, p, client := start(t)
	other := k.NewBroker(t, limit)
	address := advertised(client)[1]
	varyMetadata(usual, zoned, other.Node(1))
	k.Equal(t, "address", advertised(as(zoned, p.Dial()))[1], address)

	k.WantCode(t, k.Dial(t, address).Produce(topic, large(1)), nil)
	k.WantCode(t, p.Dial().Produce(topic, large(2)), nil)
	k.Equal(t, "connections to the other broker", other.Connections(), 0)
	redirected := as(zoned, k.Dial(t, address))
	k.WantCode(t, redirected.Produce(topic, large(3)), nil)
	wantStored(t, other, large(3))

	// Nor can the other broker speak for another client id.
	advertised(as(client.ID, redirected))
	k.WantCode(t, k.Dial(t, address).Produce(topic, large(4)), nil)
	wantStored(t, usual, large(1), large(2), large(4))
}

func TestBrokerThatOnlyOneClientIsToldOfTakesNoOthersPort(t *testing.T) {
	t.Parallel()
	usual, other := k.NewBroker(t, limit), k.NewBroker(t, limit)
	formCluster(map[int32]*k.Broker{8: usual})
	varyMetadata(usual, zoned, other.Node(1)) // 1 and 8 share a slot, which the lower id would keep
	p := proxytest.Start(t, usual.Addr())
	address, otherAddress := advertised(p.Dial())[8], advertised(as(zoned, p.Dial()))[1]
	k.WantCode(t, k.Dial(t, address).Produce(topic, large(1)), nil)
	k.WantCode(t, as(zoned, k.Dial(t, otherAddress)).Produce(topic, large(2)), nil)
	wantStored(t, usual, large(1))
	wantStored(t, other, large(2))
}

func TestProxysCredentialsGoOnlyToTheBrokersOfItsOwnMetadata(t *testing.T) {
	usual, p, _ := start(t, lending(k.SecretFile(t, "secret")))
	other := k.NewBroker(t, limit)
	varyMetadata(usual, zoned, other.Node(1), other.Node(2))
	addresses := advertised(as(zoned, p.Dial()))
	k.WantCode(t, as(zoned, k.Dial(t, addresses[1])).Produce(topic, large(1)), nil)
	guessed := as(zoned, k.Dial(t, addresses[2]))
	k.WantCode(t, guessed.Produce(topic, large(2)), nil)
	wantStored(t, usual, large(1), large(2))
	k.Equal(t, "connections to the other broker", other.Connections(), 0)

	// On Kafka, such a broker is one that has just joined. Once the proxy knows it, the client must get there.
	formCluster(map[int32]*k.Broker{1: usual, 2: other})
	advertised(p.Dial())
	guessed.WantClosed()
	k.WantCode(t, k.Dial(t, addresses[2]).Produce(topic, large(3)), nil)
	wantStored(t, other, large(3))
}

func TestHostThatOneClientNamedNeverGetsAnothersPassword(t *testing.T) {
	t.Parallel()
	usual, stranger := brokerOf(t, "127.0.0.1:0", new("first")), brokerOf(t, "127.0.0.1:0", new("second"))
	var authenticated atomic.Bool
	usual.Script(func(e *k.Exchange) {
		if e.Hangup = e.Key == kmsg.Metadata && !authenticated.Load(); e.Key == kmsg.Metadata && e.ClientID == zoned {
			e.Response = &kmsg.MetadataResponse{Version: e.Request.GetVersion(), Brokers: []kmsg.MetadataResponseBroker{stranger.Node(1)}}
		}
	})
	p := proxytest.Start(t, usual.Addr())
	authenticated.Store(true)
	redirected := as(zoned, k.Dial(t, advertised(as(zoned, p.Dial()))[1]))
	redirected.Send(k.Produce(topic, small(1)))
	redirected.WantClosed()
	k.Equal(t, "faults", p.Faults("another_cluster"), 1)

	usual.Close()
	p.Dial().WantClosed()
	k.Equal(t, "connections to the stranger", stranger.Connections(), 1)
}
