package proxy_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// largeFetch returns a response with partitions of very different sizes, and all that a partition can carry.
func largeFetch(version int16) *kmsg.FetchResponse {
	topic := kmsg.FetchResponseTopic{Topic: topic}
	for i, size := range []int{0, 10, 3 << 20, 5000, 40_000, 1, 300_000} {
		partition := kmsg.NewFetchResponseTopicPartition()
		partition.Partition, partition.RecordBatches = int32(i), k.Noise(uint64(i), 1, size)[0].Value
		partition.AbortedTransactions = make([]kmsg.FetchResponseTopicPartitionAbortedTransaction, i%3)
		partition.CurrentLeader.LeaderID = int32(i%2*2 - 1)
		topic.Partitions = append(topic.Partitions, partition)
	}
	return &kmsg.FetchResponse{Version: version, Topics: []kmsg.FetchResponseTopic{topic, topic}}
}

func fetchThrough(broker *k.Broker, client *k.Client, resp *kmsg.FetchResponse) *kmsg.FetchResponse {
	alwaysRespond(broker, resp)
	client.Send(k.Produce(topic, small(1)), resp.RequestKind(), k.Produce(topic, small(2)))
	client.Response()
	defer client.Response()
	return k.Receive[*kmsg.FetchResponse](client)
}

func TestLargeFetchResponsePassesUnchangedAtEveryVersion(t *testing.T) {
	broker, _, client := start(t)
	for version := range protocol.MaxVersion(kmsg.Fetch) + 1 {
		sent := largeFetch(version)
		k.Equal(t, fmt.Sprint("the same at v", version), bytes.Equal(fetchThrough(broker, client, sent).AppendTo(nil), sent.AppendTo(nil)), true)
	}
}

func TestLargeFetchResponseNamesTheProxyOrNoBroker(t *testing.T) {
	const advertised = "proxy.test"
	broker, p, client := start(t, func(c *config.Config) { c.AdvertiseHost = advertised })
	for _, length := range []int{3, 10, 11, 12, 40, 5000} {
		sent := largeFetch(protocol.MaxVersion(kmsg.Fetch))
		// The hosts are spellings of the loopback address, of different lengths.
		sent.Brokers = []kmsg.FetchResponseBroker{{NodeID: 4, Host: "::1", Port: 1, Rack: new(strings.Repeat("r", length))}}
		if length > 3 {
			sent.Brokers[0].Host = strings.Repeat("0", min(length-9, 4)) + ":0:0:0::1"
		}
		got := fetchThrough(broker, client, sent)
		k.Equal(t, "the same records", bytes.Equal(got.Topics[1].Partitions[6].RecordBatches, sent.Topics[1].Partitions[6].RecordBatches), true)
		k.Equal(t, "the real address is there", bytes.Contains(got.AppendTo(nil)[len(got.AppendTo(nil))-length-40:], []byte("::1")), false)
		if length != 3 && length != 11 { // with one byte to spare, nothing can pad it
			k.Equal(t, "address", fmt.Sprint(got.Brokers[0].Host, got.Brokers[0].Port), fmt.Sprint(advertised, p.Port()+5))
		}
	}
}
