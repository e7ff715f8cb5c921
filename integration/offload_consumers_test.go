//go:build integration

package integration

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

var allConsumers = flag.Bool("all-consumers", false, "have every client of the matrix meet a missing object and a store that is down, not only Java and librdkafka")

func consumersToTry() []matrixClient {
	return slices.DeleteFunc(slices.Clone(matrix), func(client matrixClient) bool {
		return !*allConsumers && client.name != "Java 4.4.0" && client.library() != "librdkafka"
	})
}

// loseObject writes one large record among small ones, and moves its object out of the folder. Restore puts it back.
func (c cluster) loseObject(p *proxytest.Proxy, folder, topic string) (values [][]byte, restore func()) {
	c.t.Helper()
	values = amongSmall(3_000_000)
	c.write(p.Addr(), topic, values)
	object, elsewhere := filesIn(c.t, folder)[0], folder+"-object"
	k.Must(c.t, os.Rename(object, elsewhere))
	return values, func() { k.Must(c.t, os.Rename(elsewhere, object)) }
}

// invalidRecord is how each library names INVALID_RECORD to its application.
var invalidRecord = map[string]string{
	"Java": "IllegalStateException: Unexpected error code 87", "librdkafka": "INVALID_RECORD", "franz-go": "INVALID_RECORD",
	"Sarama": "failed the validation on broker", "kafka-go": "[87] Invalid Record", "kafka-python": "InvalidRecordError", "KafkaJS": "failed the validation on broker",
}

// beforeInvalidRecord are the clients that do not know that code. They log it as an unknown error, and fetch again.
var beforeInvalidRecord = []string{"Java 0.10.2.2", "Java 1.1.1", "kafka-python 2.0.2"}

func TestConsumerGetsAnErrorAtAMissingObjectAndSkipsNothing(t *testing.T) {
	t.Parallel()
	for _, client := range consumersToTry() {
		t.Run(client.name, func(t *testing.T) {
			t.Parallel()
			c, folder := client.kafka(t), storeOf(t, "folder")
			p, topic := proxytest.Start(t, c.Addr(), offloadTo(folder)), c.topic()
			values, restore := c.loseObject(p, folder, topic)
			consumer := client.consumer(t, p.Addr(), topic, len(values))
			if slices.Contains(beforeInvalidRecord, client.name) {
				k.Eventually(t, "the client logs an error", func() bool { return strings.Contains(consumer.stderr.String(), "Unknown error fetching data") })
			} else {
				k.Eventually(t, "the application gets an error", func() bool { return len(consumer.printed("error")) > 0 })
				t.Log(consumer.printed("error")[0])
				k.Contains(t, consumer.printed("error")[0], invalidRecord[client.library()])
			}
			consumer.waitConsumed(10)
			k.SameValues(t, consumer.consumed(), values[:10])

			restore()
			if client.library() == "KafkaJS" { // its consumer has crashed, and the next one starts at the group's offset
				consumer.finish()
				values = values[10:]
				consumer = client.consumer(t, p.Addr(), topic, len(values))
			}
			consumer.waitConsumed(len(values))
			k.SameValues(t, consumer.consumed(), values)
		})
	}
}

func TestConsumerGetsTheStubOfAMissingObjectIfThatIsAskedFor(t *testing.T) {
	t.Parallel()
	for _, client := range consumersToTry() {
		t.Run(client.name, func(t *testing.T) {
			t.Parallel()
			c, folder := client.kafka(t), storeOf(t, "folder")
			p, topic := proxytest.Start(t, c.Addr(), offloadTo(folder), func(c *config.Config) { c.OffloadMissing = config.MissingPasses }), c.topic()
			values, _ := c.loseObject(p, folder, topic)
			values[10] = c.wantStubs(topic, values)[0].Value
			consumer := client.consumer(t, p.Addr(), topic, len(values)).finish()
			k.SameValues(t, consumer.consumed(), values)
			k.Equal(t, "errors", len(consumer.printed("error")), 0)
		})
	}
}

// takeDown renames a folder store away, as if its volume were not mounted.
func takeDown(t *testing.T, folder string) (bringUp func()) {
	t.Helper()
	k.Must(t, os.Rename(folder, folder+"-down"))
	return func() { k.Must(t, os.Rename(folder+"-down", folder)) }
}

func TestConsumerWaitsWithoutAnErrorWhileTheStoreIsDown(t *testing.T) {
	t.Parallel()
	for _, client := range consumersToTry() {
		t.Run(client.name, func(t *testing.T) {
			t.Parallel()
			c, folder := client.kafka(t), storeOf(t, "folder")
			p, topic, values := proxytest.Start(t, c.Addr(), offloadTo(folder)), c.topic(), amongSmall(3_000_000)
			c.write(p.Addr(), topic, values)
			bringUp := takeDown(t, folder)
			consumer := client.consumer(t, p.Addr(), topic, len(values))
			consumer.waitConsumed(10)
			k.Eventually(t, "it has asked again and again", func() bool { return stubsMet(p, "unreachable") >= 4 })
			k.SameValues(t, consumer.consumed(), values[:10])

			bringUp()
			k.SameValues(t, consumer.finish().consumed(), values)
			k.Equal(t, "errors", len(consumer.printed("error")), 0)
			k.Equal(t, "findings about the consumer's settings", stalls(p.Report()), "")
		})
	}
}

// stubsMet returns how many stubs in responses to consumers had a result.
func stubsMet(p *proxytest.Proxy, result string) int {
	return p.Metric("batchfit_stubs_total", `result="`+result+`"`)
}
