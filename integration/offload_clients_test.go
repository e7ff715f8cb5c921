//go:build integration

package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/reals3"
)

// library returns the client's name without its version.
func (client matrixClient) library() string { return strings.Fields(client.name)[0] }

// capsRaisedTo returns the settings with which a producer sends a record of up to so many bytes.
func (client matrixClient) capsRaisedTo(bytes int) (settings []string) {
	names := map[string][]string{
		"Java": {"max.request.size"}, "librdkafka": {"message.max.bytes"}, "franz-go": {"batch"}, "Sarama": {"MaxMessageBytes"},
		"kafka-go": {"BatchBytes"}, "kafka-python": {"max_request_size"},
	}[client.library()]
	const defaultBuffer = 32 << 20
	if bytes > defaultBuffer && client.library() == "Java" {
		names = append(names, "buffer.memory")
	}
	if bytes > defaultBuffer && client.name == "kafka-python 2.0.2" {
		names = append(names, "buffer_memory")
	}
	for _, name := range names {
		settings = append(settings, fmt.Sprint(name, "=", bytes))
	}
	if client.name == "kafka-python 2.0.2" { // it never sends a request that it queued while a large one was half sent
		settings = append(settings, "max_in_flight_requests_per_connection=1")
	}
	return settings
}

// producer starts one with the settings of its row, and then the given ones.
func (client matrixClient) producer(t *testing.T, address, topic, codec string, settings ...string) *driver {
	return startDriver(t, client.command(t, "produce"), slices.Concat([]string{address, topic, codec}, client.settings, settings)...)
}

func TestOffloadClientMatrix(t *testing.T) {
	runMatrix(t, func(client matrixClient, t *testing.T, c cluster, codec string) {
		row := slices.IndexFunc(matrix, func(other matrixClient) bool { return other.name == client.name })
		kind := storeKinds[(row+slices.Index(k.Codecs, codec))%len(storeKinds)]
		t.Log("store:", kind)
		p, topic, values := proxytest.Start(t, c.Addr(), offloadTo(storeOf(t, kind))), c.topic(), thinned(amongSmall(3_000_000, 20_000_000))

		client.producer(t, p.Addr(), topic, codec, client.capsRaisedTo(30_000_000)...).send(values...).wantAcknowledged(len(values))
		c.wantStubs(topic, values)
		p.WantLog(`"outcome":"offloaded"`, `"codec":"`+codec+`"`)
		consumer := client.consumer(t, p.Addr(), topic, len(values)).finish()
		k.SameValues(t, consumer.consumed(), values)
		k.Equal(t, "the consumer's errors", len(consumer.printed("error")), 0)
		k.Equal(t, "findings about the consumer", stalls(p.Report()), "")
	})
}

func TestThreeLargeRecordsNoLongerTakeTheirBatchesWithThem(t *testing.T) {
	t.Parallel()
	values := lines(0, 3000, 1000)
	for _, i := range []int{500, 1500, 2500} {
		values[i] = line(i, 3_000_000)
	}
	for _, client := range []matrixClient{
		{"Java 3.9.1", newKafka, javaClient("3.9.1", nil, nil).command, nil, []string{"batch.size=4000000", "max.request.size=4000000", "linger.ms=1000"}},
		{"librdkafka", newKafka, withJob(librdkafka), nil, []string{"batch.size=4000000", "message.max.bytes=4000000", "linger.ms=1000"}},
	} {
		t.Run(client.name, func(t *testing.T) {
			t.Parallel()
			c := newKafka(t)
			topic := c.topic()
			failed := client.producer(t, proxytest.Start(t, c.Addr()).Addr(), topic, "none").send(values...).finish()
			t.Logf("without offload, %d records failed and %d are stored", len(failed.printed("error")), c.end(topic, 0))
			k.Equal(t, "most small records fail with the large ones", len(failed.printed("error")) > len(values)/2, true)
			k.Equal(t, "stored without offload", int(c.end(topic, 0)), len(values)-len(failed.printed("error")))

			p, topic := proxytest.Start(t, c.Addr(), offloadTo(storeOf(t, "folder"))), c.topic()
			client.producer(t, p.Addr(), topic, "none").send(values...).wantAcknowledged(len(values))
			c.wantStubs(topic, values)
			k.SameValues(t, client.consumer(t, p.Addr(), topic, len(values)).finish().consumed(), values)
		})
	}
}

func TestBakdatasDeserializerReadsAnS3StubWithoutTheProxy(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	p, topic, values := proxytest.Start(t, c.Addr(), offloadTo(storeOf(t, "S3"))), c.topic(), amongSmall(3_000_000)
	c.write(p.Addr(), topic, values)
	p.Stop()
	c.wantStubs(topic, values)

	command := javaWith(t, "bakdata", "Consume", "com.bakdata.kafka:large-message-serde:3.1.1", "org.apache.kafka:kafka-clients:3.9.1")
	consumer := startDriver(t, command, c.Addr(), topic, fmt.Sprint(len(values)),
		"value.deserializer=com.bakdata.kafka.LargeMessageDeserializer", "large.message.value.serde=org.apache.kafka.common.serialization.Serdes$StringSerde",
		"large.message.accept.no.headers=true", "large.message.s3.endpoint="+sharedS3(t).Endpoint, "large.message.s3.region="+reals3.Region,
		"large.message.s3.access.key="+reals3.AccessKey, "large.message.s3.secret.key="+reals3.SecretKey)
	k.SameValues(t, consumer.finish().consumed(), values)
}
