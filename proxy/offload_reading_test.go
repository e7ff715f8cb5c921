package proxy_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// serveFetches makes the broker respond to each Fetch with some records, and with its own address.
func serveFetches(broker *k.Broker, records []byte) {
	node := broker.Node(1)
	broker.Script(func(e *k.Exchange) {
		if req, ok := e.Request.(*kmsg.FetchRequest); ok {
			e.Response = &kmsg.FetchResponse{
				Version: req.Version, Brokers: []kmsg.FetchResponseBroker{{NodeID: 1, Host: node.Host, Port: node.Port}},
				Topics: []kmsg.FetchResponseTopic{{Topic: topic, TopicID: req.Topics[0].TopicID, Partitions: []kmsg.FetchResponseTopicPartition{{RecordBatches: records}}}},
			}
		}
	})
}

func fetchAs(broker *k.Broker, version int16, replica int32) *kmsg.FetchRequest {
	req := kmsg.NewPtrFetchRequest()
	req.Version, req.ReplicaID, req.ReplicaState.ID = version, replica, replica
	req.Topics = []kmsg.FetchRequestTopic{{Topic: topic, TopicID: broker.TopicID(topic), Partitions: []kmsg.FetchRequestTopicPartition{{}}}}
	return req
}

func recordsIn(resp *kmsg.FetchResponse) [][]byte {
	return [][]byte{resp.Topics[0].Partitions[0].RecordBatches}
}

// lastStub returns the batch of the latest stub that the broker was sent.
func lastStub(t *testing.T, broker *k.Broker) []byte {
	produced := broker.Requests(kmsg.Produce)
	batch := produced[len(produced)-1].Produce().Topics[0].Partitions[0].Records
	k.Equal(t, "it is a stub", bytes.Contains(batch, []byte(stub.HeaderKey)), true)
	return batch
}

func TestAConsumerGetsTheRecordAndAReplicaItsStub(t *testing.T) {
	broker, p, c, _ := startOffloading(t, func(c *config.Config) { c.Rules = []config.Rule{{ClientID: "reader", Offload: new(false)}} })
	k.WantCode(t, c.Produce(topic, giant(1)), nil)
	stored := lastStub(t, broker)
	serveFetches(broker, stored)
	c.ID = "reader"
	for _, version := range []int16{4, 12, 17} {
		k.SameValues(t, recordsIn(k.Ask[*kmsg.FetchResponse](c, fetchAs(broker, version, 2))), [][]byte{stored})
		resp := k.Ask[*kmsg.FetchResponse](c, fetchAs(broker, version, -1))
		if k.SameValues(t, recordsIn(resp), [][]byte{giant(1).Encode()}); version == 17 {
			k.Equal(t, "the broker's own address is given", resp.Brokers[0].Port == broker.Node(1).Port, false)
		}
	}
	c.ID = stub.ReaderID
	k.SameValues(t, recordsIn(k.Ask[*kmsg.FetchResponse](c, fetchAs(broker, 12, -1))), [][]byte{stored})
	k.Must(t, c.Close())
	k.Eventually(t, "all memory is given back", func() bool { return p.Metric("batchfit_connections")+p.Metric("batchfit_memory_bytes") == 0 })
}

func TestResponsesKeepTheirOrderAroundOnesWithStubs(t *testing.T) {
	broker, _, c, _ := startOffloading(t)
	k.WantCode(t, c.Produce(topic, giant(1)), nil)
	serveFetches(broker, slices.Concat(small(2).Encode(), lastStub(t, broker)))
	for range 10 {
		c.Send(k.Produce(topic, withGiants(3, 7)), fetchAs(broker, 12, -1), fetchAs(broker, 17, -1), kmsg.NewPtrHeartbeatRequest(), k.Produce(topic, small(4)))
	}
	for range 10 {
		k.WantCode(t, c.Response(), nil)
		for range 2 {
			k.SameValues(t, recordsIn(k.Receive[*kmsg.FetchResponse](c)), [][]byte{slices.Concat(small(2).Encode(), giant(1).Encode())})
		}
		k.Receive[*kmsg.HeartbeatResponse](c)
		k.WantCode(t, c.Response(), nil)
	}
}

func TestAFetchAsksForNoMoreThanCanBeHeld(t *testing.T) {
	broker, p, c, _ := startOffloading(t, func(c *config.Config) { c.Memory, c.MaxClientRequest = 8<<20, 3<<20 })
	records := k.Uncompressed(k.Noise(1, 2, 1_400_000)).Encode()
	serveFetches(broker, records)
	k.SameValues(t, recordsIn(k.Ask[*kmsg.FetchResponse](c, fetchAs(broker, 12, -1))), [][]byte{records})
	k.Equal(t, "max_bytes", broker.Requests(kmsg.Fetch)[0].Request.(*kmsg.FetchRequest).MaxBytes, 112<<10)

	serveFetches(broker, slices.Concat(records, records))
	c.Send(fetchAs(broker, 12, -1))
	c.WantClosed()
	p.WantLog("response_not_held", "raise --max-client-request")
}

func TestConsumersThatDoNotReadHoldUpNoOther(t *testing.T) {
	broker, p, c, _ := startOffloading(t, func(c *config.Config) { c.Memory = 256 << 20 })
	batch := k.Uncompressed(k.Noise(1, 2, 50_000)).Encode()
	broker.Script(func(e *k.Exchange) {
		if req, ok := e.Request.(*kmsg.FetchRequest); ok {
			partition := kmsg.FetchResponseTopicPartition{RecordBatches: bytes.Repeat(batch, min(int(req.MaxBytes), 50<<20)/len(batch))}
			e.Response = &kmsg.FetchResponse{Version: req.Version, Topics: []kmsg.FetchResponseTopic{{Topic: topic, Partitions: []kmsg.FetchResponseTopicPartition{partition}}}}
		}
	})
	for range 12 {
		slow := p.Dial()
		slow.Send(fetchAs(broker, 12, -1))
		_, err := slow.Read(make([]byte, 1))
		k.Must(t, err)
	}
	k.Equal(t, "it gets records", len(recordsIn(k.Ask[*kmsg.FetchResponse](c, fetchAs(broker, 12, -1)))[0]) >= len(batch), true)
	k.Equal(t, "consumers that were disconnected", p.Faults("client_stalled"), 0)
}

func TestAHeldShareFetchEndsWithItsClient(t *testing.T) {
	broker, p, c, folder := startOffloading(t)
	k.WantCode(t, c.Produce(topic, giant(1)), nil)
	partition := kmsg.ShareFetchResponseTopicPartition{Records: lastStub(t, broker), AcquiredRecords: []protocol.Acquired{{DeliveryCount: 1}}}
	alwaysRespond(broker, &kmsg.ShareFetchResponse{Version: 1, Topics: []kmsg.ShareFetchResponseTopic{{TopicID: broker.TopicID(topic), Partitions: []kmsg.ShareFetchResponseTopicPartition{partition}}}})
	breakStore(t, folder)
	c.Send(&kmsg.ShareFetchRequest{Version: 1, GroupID: new("queue"), MaxRecords: 1}, kmsg.NewPtrHeartbeatRequest(), withoutAcks(k.Produce(topic, small(2))))
	k.Eventually(t, "the response is held", func() bool { return p.Metric("batchfit_stubs_total", "unreachable") > 0 })
	k.Must(t, c.Close())
	p.WaitIdle()
	waitStored(t, broker, 6)
}
