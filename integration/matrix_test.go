//go:build integration

package integration

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

var allCodecs = flag.Bool("all-codecs", false, "have the client matrix try every codec, not one for each client")

// matrixClient is a row of the matrix.
type matrixClient struct {
	name  string
	kafka func(*testing.T) cluster
	// command returns the driver's command line for "produce" or "consume".
	command func(t *testing.T, job string) []string
	codecs  []string
	// settings make the client send oversized batches.
	settings []string
}

func javaClient(version string, kafka func(*testing.T) cluster, codecs []string) matrixClient {
	classes := map[string]string{"produce": "Produce", "consume": "Consume"}
	return matrixClient{"Java " + version, kafka, func(t *testing.T, job string) []string { return java(t, version, classes[job]) },
		codecs, []string{"batch.size=1000000", "linger.ms=1000"}}
}

// withJob adapts a driver that takes the job as an argument.
func withJob(command func(*testing.T) []string, args ...string) func(*testing.T, string) []string {
	return func(t *testing.T, job string) []string { return slices.Concat(command(t), args, []string{job}) }
}

func kafkaPython(version string) func(*testing.T, string) []string {
	return withJob(func(t *testing.T) []string { return python(t, "with_kafka_python.py", version) })
}

var beforeZstd = k.Codecs[:k.Zstd]

var matrix = []matrixClient{
	javaClient("0.10.2.2", oldKafka, beforeZstd),
	javaClient("1.1.1", oldKafka, beforeZstd),
	javaClient("4.4.0", newKafka, k.Codecs),
	{"librdkafka (confluent-kafka 2.16.2)", newKafka, withJob(librdkafka), k.Codecs, []string{"linger.ms=500", "enable.idempotence=true"}},
	{"franz-go 1.22.3", newKafka, withJob(goClients, "franz-go"), k.Codecs, nil},
	{"Sarama 1.62.0", newKafka, withJob(goClients, "sarama"), k.Codecs, nil},
	{"kafka-go 0.4.51", newKafka, withJob(goClients, "kafka-go"), k.Codecs, []string{"acks=-1", "BatchSize=10000", "BatchBytes=5000000"}},
	{"kafka-python 2.0.2", oldKafka, kafkaPython("2.0.2"), beforeZstd, []string{"batch_size=1000000", "linger_ms=500"}},
	{"kafka-python " + newKafkaPython, newKafka, kafkaPython(newKafkaPython), k.Codecs, []string{"batch_size=1000000", "linger_ms=500"}},
	{"KafkaJS 2.2.4", newKafka, withJob(kafkaJS), beforeZstd, nil},
}

func TestClientMatrix(t *testing.T) { runMatrix(t, matrixClient.roundTrip) }

// runMatrix runs a test for each cell of the matrix, and logs the results as a table.
func runMatrix(t *testing.T, test func(client matrixClient, t *testing.T, c cluster, codec string)) {
	t.Parallel()
	var mu sync.Mutex
	passed, brokers := map[string]bool{}, map[string]string{}
	t.Cleanup(func() {
		var table strings.Builder
		fmt.Fprintf(&table, "| Client | Kafka | %s |\n|---|---|---|---|---|---|---|\n", strings.Join(k.Codecs, " | "))
		for _, client := range matrix {
			fmt.Fprintf(&table, "| %s | %s |", client.name, brokers[client.name])
			for _, codec := range k.Codecs {
				ok, ran := passed[client.name+codec]
				table.WriteString(map[[2]bool]string{{true, true}: " pass |", {false, true}: " FAIL |", {}: " |"}[[2]bool{ok, ran}])
			}
			table.WriteString("\n")
		}
		t.Log("\n" + table.String())
	})
	for row, client := range matrix {
		for _, codec := range client.codecsToTry(row) {
			t.Run(client.name+"/"+codec, func(t *testing.T) {
				t.Parallel()
				c := client.kafka(t)
				defer func() {
					mu.Lock()
					defer mu.Unlock()
					passed[client.name+codec], brokers[client.name] = !t.Failed(), c.Version
				}()
				test(client, t, c, codec)
			})
		}
	}
}

func (client matrixClient) codecsToTry(row int) []string {
	if *allCodecs {
		return client.codecs
	}
	return []string{client.codecs[row%len(client.codecs)]}
}

// produce sends oversized batches through the proxy, and checks the log.
func (client matrixClient) produce(t *testing.T, c cluster, p *proxytest.Proxy, codec string) (topic string, values [][]byte) {
	values = thinned(lines(0, 1000, 1000))
	topic = c.topic("max.message.bytes=50000")
	startDriver(t, client.command(t, "produce"), append([]string{p.Addr(), topic, codec}, client.settings...)...).send(values...).wantAcknowledged(len(values))
	stored := c.read(topic, 0)
	k.SameValues(t, valuesOf(stored), values)
	k.Equal(t, "codec", k.Codecs[stored[len(stored)/2].Attrs.CompressionType()], codec)
	k.Equal(t, "batches were split", p.Batches("split") > 0, true)
	k.Equal(t, "records sent", p.Metric("batchfit_records_total"), len(values))
	return topic, values
}

// roundTrip also consumes in a group through the proxy.
func (client matrixClient) roundTrip(t *testing.T, c cluster, codec string) {
	p := proxytest.Start(t, c.Addr())
	topic, values := client.produce(t, c, p, codec)
	report := p.Report()
	k.Contains(t, client.name, strings.FieldsFunc(report.Clients[0].Software+" ?", func(r rune) bool { return r == ' ' || r == ',' })[0])
	k.Contains(t, fmt.Sprint(report.Findings), "oversized_batches")
	k.SameValues(t, client.consumer(t, p.Addr(), topic, len(values)).finish().consumed(), values)
	k.Equal(t, "findings about the consumer", stalls(p.Report()), "")
}

// consumer starts a consumer in a group, which ends once it has read so many records.
func (client matrixClient) consumer(t *testing.T, address, topic string, records int, settings ...string) *driver {
	c := client.kafka(t)
	k.Eventually(t, "the group's coordinator is ready", func() bool { // KafkaJS reports a crash while it loads
		_, err := c.Admin.FetchOffsets(c.ctx(), topic)
		return err == nil
	})
	return startDriver(t, client.command(t, "consume"), append([]string{address, topic, fmt.Sprint(records)}, settings...)...)
}
