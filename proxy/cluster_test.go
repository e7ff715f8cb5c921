package proxy_test

import (
	"bytes"
	"fmt"
	"net"
	"net/http"
	"testing"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/protocol"
)

func advertised(client *k.Client) map[int32]string {
	addresses := map[int32]string{}
	for _, b := range k.Ask[*kmsg.MetadataResponse](client, kmsg.NewPtrMetadataRequest()).Brokers {
		addresses[b.NodeID] = net.JoinHostPort(b.Host, fmt.Sprint(b.Port))
	}
	return addresses
}

func formCluster(brokers map[int32]*k.Broker) {
	var nodes []kmsg.MetadataResponseBroker
	for id, b := range brokers {
		nodes = append(nodes, b.Node(id))
	}
	for _, b := range brokers {
		b.Set(func(s *k.BrokerState) { s.Nodes = nodes })
	}
}

func closedPort(t *testing.T) string {
	t.Helper()
	b := k.NewBroker(t, limit)
	b.Close()
	return b.Addr()
}

func TestEachBrokerKeepsItsPortAcrossARestart(t *testing.T) {
	t.Parallel()
	brokers := map[int32]*k.Broker{0: k.NewBroker(t, limit), 7: k.NewBroker(t, limit), 2_000_000_001: k.NewBroker(t, limit)}
	formCluster(brokers)
	before := proxytest.Start(t, brokers[0].Addr())
	addresses := advertised(before.Dial())
	before.Stop()

	proxytest.StartUnready(t, brokers[7].Addr(), proxytest.Listen(before.Addr()))
	for id, broker := range brokers {
		k.WantCode(t, k.Dial(t, addresses[id]).Produce(topic, large(uint64(id))), nil)
		wantStored(t, broker, large(uint64(id)))
	}
}

func TestBrokerThatComesBackElsewhereKeepsItsPort(t *testing.T) {
	t.Parallel()
	seed, old, replacement := k.NewBroker(t, limit), k.NewBroker(t, limit), k.NewBroker(t, limit)
	formCluster(map[int32]*k.Broker{1: seed, 2: old})
	address := advertised(proxytest.Start(t, seed.Addr()).Dial())[2]
	old.Close()
	formCluster(map[int32]*k.Broker{1: seed, 2: replacement})
	k.WantCode(t, k.Dial(t, address).Produce(topic, small(1)), nil)
	wantStored(t, replacement, small(1))
}

func TestPortOfADeadBrokerLeadsToNoOther(t *testing.T) {
	t.Parallel()
	seed, dead := k.NewBroker(t, limit), k.NewBroker(t, limit)
	formCluster(map[int32]*k.Broker{1: seed, 2: dead})
	dead.Close()
	p := proxytest.Start(t, seed.Addr())
	k.Dial(t, advertised(p.Dial())[2]).WantClosed()
	k.Equal(t, "faults", p.Faults("broker_unreachable"), 1)
}

func TestBootstrapSurvivesDeadAndSilentSeeds(t *testing.T) {
	t.Parallel()
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	k.Must(t, err)
	defer silent.Close()
	p := proxytest.Start(t, closedPort(t)+","+silent.Addr().String()+","+k.NewBroker(t, limit).Addr())
	k.WantCode(t, p.Dial().Produce(topic, small(1)), nil)
}

func TestProxyMayStartBeforeTheCluster(t *testing.T) {
	address := closedPort(t)
	p := proxytest.StartUnready(t, address)
	p.WantLog("does not respond")
	status, body := p.Get("/readyz")
	k.Equal(t, "/readyz", status, http.StatusServiceUnavailable)
	k.Contains(t, body, address)
	status, _ = p.Get("/healthz")
	k.Equal(t, "/healthz", status, http.StatusOK)

	k.NewBrokerAt(t, k.Loopback, address, limit)
	k.WantCode(t, p.Dial().Produce(topic, large(1)), nil)
	status, _ = p.Get("/readyz")
	k.Equal(t, "/readyz", status, http.StatusOK)
}

func TestNoResponseNamesARealBrokerAddress(t *testing.T) {
	broker, p, client := start(t, func(c *config.Config) { c.AdvertiseHost = "proxy.test" })
	n := broker.Node(1)
	for _, resp := range []kmsg.Response{
		&kmsg.FindCoordinatorResponse{Version: 2, NodeID: 1, Host: n.Host, Port: n.Port},
		&kmsg.FindCoordinatorResponse{Version: 4, Coordinators: []kmsg.FindCoordinatorResponseCoordinator{{NodeID: 1, Host: n.Host, Port: n.Port}}},
		&kmsg.DescribeClusterResponse{Version: 1, EndpointType: 1, Brokers: []kmsg.DescribeClusterResponseBroker{{NodeID: 1, Host: n.Host, Port: n.Port}}},
		&kmsg.ProduceResponse{Version: 10, Brokers: []kmsg.ProduceResponseBroker{{NodeID: 1, Host: n.Host, Port: n.Port}}},
		&kmsg.FetchResponse{Version: 16, Brokers: []kmsg.FetchResponseBroker{{NodeID: 1, Host: n.Host, Port: n.Port}}},
		&kmsg.ShareFetchResponse{Version: 1, NodeEndpoints: []kmsg.ShareFetchResponseNodeEndpoint{{NodeID: 1, Host: n.Host, Port: n.Port}}},
		&kmsg.ShareAcknowledgeResponse{Version: 1, NodeEndpoints: []kmsg.ShareAcknowledgeResponseNodeEndpoint{{NodeID: 1, Host: n.Host, Port: n.Port}}},
	} {
		alwaysRespond(broker, resp)
		req := resp.RequestKind()
		if produce, ok := req.(*kmsg.ProduceRequest); ok {
			produce.Acks = 1
		}
		client.Send(req)
		address := protocol.Addresses(client.Receive())[0]
		k.Equal(t, kmsg.NameForKey(resp.Key()), fmt.Sprint(*address.Host, *address.Port), fmt.Sprint("proxy.test", p.Port()+2))
	}
}

func TestLeaderHintOfAPieceReachesTheClientRewritten(t *testing.T) {
	broker, p, client := start(t)
	broker.OnProduce(2, func(e *k.Exchange) {
		e.Reject(kerr.NotLeaderForPartition)
		e.Responses().Topics[0].Partitions[0].CurrentLeader = kmsg.ProduceResponseTopicPartitionCurrentLeader{LeaderID: 3, LeaderEpoch: 9}
		e.Responses().Brokers = []kmsg.ProduceResponseBroker{{NodeID: 3, Host: "127.0.0.1", Port: 1}}
	})
	req := k.Produce(topic, large(1))
	req.Version = 12
	resp := k.Ask[*kmsg.ProduceResponse](client, req)
	k.Equal(t, "leader", resp.Topics[0].Partitions[0].CurrentLeader.LeaderID, 3)
	k.Equal(t, "port", int(resp.Brokers[0].Port), p.Port()+4)
}

func TestAgreedVersionsAreOnesThatTheProxyCanRead(t *testing.T) {
	broker, _, client := start(t)
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.ApiVersions {
			e.Response = &kmsg.ApiVersionsResponse{Version: e.Request.GetVersion(), ApiKeys: []kmsg.ApiVersionsResponseApiKey{
				{ApiKey: 0, MaxVersion: 99}, {ApiKey: kmsg.JoinGroup.Int16(), MaxVersion: 99}, {ApiKey: 10001, MaxVersion: 99},
			}}
		}
	})
	var got []int16
	for _, api := range k.Ask[*kmsg.ApiVersionsResponse](client, &kmsg.ApiVersionsRequest{Version: 3}).ApiKeys {
		got = append(got, api.MinVersion, api.MaxVersion)
	}
	k.Equal(t, "versions", fmt.Sprint(got), "[0 13 0 99 0 99]")
}

func rawRequest(key, version int16, body string) []byte {
	frame := kbin.AppendInt16(kbin.AppendInt16(nil, key), version)
	return kbin.AppendBytes(nil, append(kbin.AppendString(kbin.AppendInt32(frame, 42), "raw"), body...))
}

func TestAPIVersionsThatIsTooNewGetsABrokersResponse(t *testing.T) {
	_, _, client := start(t)
	client.SendRaw(rawRequest(kmsg.ApiVersions.Int16(), 99, "from the future"))
	resp := kmsg.NewPtrApiVersionsResponse()
	k.Must(t, resp.ReadFrom(client.ReceiveRaw()[4:]))
	k.Equal(t, "error", resp.ErrorCode, kerr.UnsupportedVersion.Code)
	k.Equal(t, "version to try", resp.ApiKeys[0].MaxVersion, protocol.MaxVersion(kmsg.ApiVersions))
}

func TestVendorAPIsPass(t *testing.T) {
	broker, _, client := start(t)
	response := append(kbin.AppendInt32(nil, 42), "vendor response"...)
	broker.Script(func(e *k.Exchange) {
		if e.Key == 10001 {
			e.Raw = kbin.AppendBytes(nil, response)
		}
	})
	request := rawRequest(10001, 3, "vendor request")
	client.SendRaw(request)
	k.Equal(t, "response", string(client.ReceiveRaw()), string(response))
	k.Equal(t, "the same request", bytes.Equal(broker.Requests(10001)[0].Frame, request[4:]), true)
}
