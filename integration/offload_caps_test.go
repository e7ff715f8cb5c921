//go:build integration

package integration

import (
	"flag"
	"fmt"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// These tests hold the figures of docs/offload-clients.md against the clients.

var clientCaps = flag.Bool("client-caps", false, "find where each client of the matrix stops sending and receiving a record, with records of up to 120 MB")

// sizeCap is a client's own default limit. The zero value is none.
type sizeCap struct {
	bytes int
	// complaint is part of what the client prints or logs over the limit.
	complaint string
	// settings undo the driver's own for a producer, and raise the limit for a consumer.
	settings []string
}

const largestTried = 120_000_000

var producerCaps = map[string]sizeCap{
	"Java":         {1 << 20, "RecordTooLargeException", nil},
	"librdkafka":   {1_000_000, "MSG_SIZE_TOO_LARGE", nil},
	"franz-go":     {1_000_012, "MESSAGE_TOO_LARGE", []string{"batch=0"}},
	"Sarama":       {1 << 20, "Producer.MaxMessageBytes", []string{"MaxMessageBytes=0"}},
	"kafka-go":     {1 << 20, "Message Size Too Large", []string{"BatchBytes=0"}},
	"kafka-python": {1 << 20, "MessageSizeTooLargeError", nil},
}

var consumerCeilings = map[string]sizeCap{
	"librdkafka (confluent-kafka 2.16.2)": {100_000_000, "receive.message.max.bytes", []string{"receive.message.max.bytes=130000000"}},
	"franz-go 1.22.3":                     {100 << 20, "invalid large response size", []string{"BrokerMaxReadBytes=130000000"}},
	"Sarama 1.62.0":                       {100 << 20, "too large or too small", []string{"MaxResponseSize=130000000"}},
	"kafka-python " + newKafkaPython:      {100_000_000, "Invalid frame length", []string{"receive_message_max_bytes=130000000"}},
}

// margin is more than a record's, a batch's and a response's own bytes.
const margin = 1000

func forEachClient(t *testing.T, test func(*testing.T, cluster, matrixClient)) {
	if !*clientCaps {
		t.Skip("needs -client-caps")
	}
	for _, client := range matrix {
		t.Run(client.name, func(t *testing.T) {
			t.Parallel()
			test(t, client.kafka(t), client)
		})
	}
}

// said returns the errors that the client has printed, and the end of its log.
func (d *driver) said() string { return strings.Join(d.printed("error"), "\n") + d.stderr.String() }

func TestProducerStopsAtItsOwnCapUntilThatIsRaised(t *testing.T) {
	forEachClient(t, func(t *testing.T, c cluster, client matrixClient) {
		p, limit := proxytest.Start(t, c.Addr(), offloadTo(storeOf(t, "folder"))), producerCaps[client.library()]
		if limit.bytes > 0 {
			client.producer(t, p.Addr(), c.topic(), "none", limit.settings...).send(line(0, limit.bytes-margin)).wantAcknowledged(1)
			topic := c.topic()
			k.Contains(t, client.producer(t, p.Addr(), topic, "none", limit.settings...).send(line(0, limit.bytes+margin)).finish().said(), limit.complaint)
			k.Equal(t, "stored", c.end(topic, 0), 0)
		}
		topic, values := c.topic(), [][]byte{line(0, int(config.Default().OffloadMax))}
		client.producer(t, p.Addr(), topic, "none", client.capsRaisedTo(100_000_000)...).send(values...).wantAcknowledged(1)
		c.wantStubs(topic, values)
		k.SameValues(t, client.consumer(t, p.Addr(), topic, 1).finish().consumed(), values)
	})
}

func TestConsumerStopsAtItsCeilingUntilThatIsRaised(t *testing.T) {
	forEachClient(t, func(t *testing.T, c cluster, client matrixClient) {
		p := proxytest.Start(t, c.Addr(), offloadTo(storeOf(t, "folder")), func(c *config.Config) { c.OffloadMax = largestTried })
		producer := c.largeProducer(p.Addr(), kgo.ProducerBatchMaxBytes(128<<20), kgo.BrokerMaxWriteBytes(128<<20))
		topicWith := func(bytes int) (string, [][]byte) {
			topic, values := c.topic(), [][]byte{line(0, bytes)}
			k.Must(t, producer.ProduceSync(c.ctx(), toRecords(topic, 0, values)...).FirstErr())
			return topic, values
		}
		ceiling := consumerCeilings[client.name]
		if ceiling.bytes > 0 {
			topic, values := topicWith(ceiling.bytes - margin)
			k.SameValues(t, client.consumer(t, p.Addr(), topic, 1).finish().consumed(), values)
			topic, _ = topicWith(ceiling.bytes + margin)
			stuck := client.consumer(t, p.Addr(), topic, 1)
			k.Eventually(t, "the client says "+ceiling.complaint, func() bool { return strings.Contains(stuck.said(), ceiling.complaint) })
			stuck.kill()
			t.Logf("errors that reached the application: %.300s", fmt.Sprint(stuck.printed("error")))
			k.Equal(t, "records consumed", len(stuck.consumed()), 0)
		}
		topic, values := topicWith(largestTried)
		k.SameValues(t, client.consumer(t, p.Addr(), topic, 1, ceiling.settings...).finish().consumed(), values)
	})
}
