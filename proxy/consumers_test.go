package proxy_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func TestConsumerThatClosesOnALargeResponseIsFoundAndGetsItUnchanged(t *testing.T) {
	for name, c := range map[string]struct {
		version int16
		records int
	}{"held": {12, 20}, "streamed": {12, 300}, "streamed, with a tail for addresses": {17, 300}} {
		t.Run(name, func(t *testing.T) {
			broker, p, first := start(t)
			id, batch := broker.TopicID(topic), k.Uncompressed(k.Noise(1, c.records, 1000)).Encode()
			k.Ask[*kmsg.MetadataResponse](first, &kmsg.MetadataRequest{Version: 12, Topics: []kmsg.MetadataRequestTopic{{TopicID: id}}})
			k.Must(t, first.Close())
			alwaysRespond(broker, &kmsg.FetchResponse{Version: c.version, Topics: []kmsg.FetchResponseTopic{{
				Topic: topic, TopicID: id, Partitions: []kmsg.FetchResponseTopicPartition{{RecordBatches: batch}},
			}}})
			for range 5 {
				client := p.Dial()
				resp := k.Ask[*kmsg.FetchResponse](client, &kmsg.FetchRequest{Version: c.version, MaxBytes: 5000, Topics: []kmsg.FetchRequestTopic{{
					Topic: topic, TopicID: id, Partitions: []kmsg.FetchRequestTopicPartition{{}},
				}}})
				k.Equal(t, "the batch is unchanged", bytes.Equal(resp.Topics[0].Partitions[0].RecordBatches, batch), true)
				k.Must(t, client.Close())
				p.WaitIdle()
			}
			k.Contains(t, findingOf(t, p, string(diagnosis.ResponseTooLarge)).Evidence, "offset 0 in partition 0 of "+topic)
		})
	}
}

func TestBrokerThatClosesAfterALargeResponseIsNotTakenForTheConsumer(t *testing.T) {
	broker, p, idle := start(t)
	k.Must(t, idle.Close())
	broker.Script(func(e *k.Exchange) {
		if e.Hangup = e.Key == kmsg.Heartbeat; e.Key == kmsg.Fetch {
			e.Response = &kmsg.FetchResponse{Version: 12, Topics: []kmsg.FetchResponseTopic{{
				Topic: topic, Partitions: []kmsg.FetchResponseTopicPartition{{RecordBatches: large(1).Encode()}},
			}}}
		}
	})
	for range 6 {
		client := p.Dial()
		k.Ask[*kmsg.FetchResponse](client, &kmsg.FetchRequest{Version: 12, MaxBytes: 5000})
		client.Send(new(kmsg.HeartbeatRequest))
		client.WantClosed()
		p.WaitIdle()
	}
	k.Equal(t, "there is a finding about it", strings.Contains(fmt.Sprint(p.Report().Findings), string(diagnosis.ResponseTooLarge)), false)
}

func TestClientAndItsFindingsHaveTheUserThatTheBrokerAccepted(t *testing.T) {
	broker, p, client := start(t)
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.SASLAuthenticate && bytes.Contains(e.Frame, []byte("wrong")) {
			e.Response = &kmsg.SASLAuthenticateResponse{Version: 1, ErrorCode: kerr.SaslAuthenticationFailed.Code}
		}
	})
	authenticate := func(message string) {
		k.Ask[*kmsg.SASLHandshakeResponse](client, &kmsg.SASLHandshakeRequest{Version: 1, Mechanism: "PLAIN"})
		k.Ask[*kmsg.SASLAuthenticateResponse](client, &kmsg.SASLAuthenticateRequest{Version: 1, SASLAuthBytes: []byte(message)})
		client.Produce(topic, large(1))
	}
	authenticate("\x00admin\x00wrong-secret")
	k.Equal(t, "the user after a rejection", p.Report().Clients[0].User, "")
	authenticate("\x00app\x00right-secret")
	k.Eventually(t, "the finding has the user", func() bool { return p.Report().Batches == 2 && findingOf(t, p, "oversized_batches").User == "app" })
	k.Equal(t, "the client's user", p.Report().Clients[0].User, "app")
	_, report := p.Get("/api/v1/report")
	k.Equal(t, "a password shows", strings.Contains(report+p.Log(), "-secret"), false)
}

func TestOldVersionOnALongLivedConnectionStaysCurrent(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy, client *k.Client) {
		for range 60 {
			time.Sleep(20 * time.Second)
			k.Ask[*kmsg.FetchResponse](client, &kmsg.FetchRequest{Version: 2})
		}
		f := findingOf(t, p, "refused_by_kafka_4")
		k.Equal(t, "it was seen in the last minute", time.Since(f.LastSeen) <= time.Minute, true)
		k.Equal(t, "state", f.State, diagnosis.Active)
	})
}

func TestAdviceSuitsTheBrokerThatAConsumerHasReached(t *testing.T) {
	broker, p, client := start(t)
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.ApiVersions {
			e.Handle()
			versions, _ := e.Response.(*kmsg.ApiVersionsResponse)
			versions.ApiKeys[kmsg.Produce].MaxVersion = 6 // Kafka 2.0
		}
	})
	client.ID = "sarama"
	k.Ask[*kmsg.FetchResponse](client, &kmsg.FetchRequest{Version: 2})
	k.Contains(t, findingOf(t, p, "refused_by_kafka_4").Remedy, "V2_0_0_0")
}
