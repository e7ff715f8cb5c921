package diagnosis

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/observe"
)

// software is what is known of a client library's settings.
type software struct {
	name string
	// reported matches the name that it gives in ApiVersions (KIP-511), and defaultID its default client id.
	reported, defaultID *regexp.Regexp
	// batchCap is the setting that bounds a batch, if it has one.
	batchCap string
	// capsRecords is true if that setting also makes the client reject a record that is larger uncompressed.
	capsRecords bool
	// defaultCap is its default, if that is close to Kafka's limit.
	defaultCap int
	// requestCap, compression and acks name those settings.
	requestCap, compression, acks string
}

var (
	java = &software{
		name: "Java", reported: regexp.MustCompile(`^apache-kafka-java$`), defaultID: regexp.MustCompile(`^(producer|consumer|adminclient)-(.+-)?\d+$|^console-producer$`),
		batchCap: "batch.size", requestCap: "max.request.size", compression: "compression.type", acks: "acks=all",
	}
	libraries = []*software{java, {
		name: "librdkafka", reported: regexp.MustCompile(`rdkafka|^confluent-kafka`), defaultID: regexp.MustCompile(`^rdkafka$`),
		batchCap: "batch.size", defaultCap: 1_000_000, requestCap: "message.max.bytes", compression: "compression.type", acks: "acks=all",
	}, {
		name: "Sarama", reported: regexp.MustCompile(`^sarama$`), defaultID: regexp.MustCompile(`^sarama$`),
		batchCap: "Producer.MaxMessageBytes", capsRecords: true, defaultCap: 1 << 20,
		requestCap: "sarama.MaxRequestSize", compression: "Producer.Compression", acks: "Producer.RequiredAcks = WaitForAll",
	}, {
		name: "franz-go", reported: regexp.MustCompile(`^kgo$`), defaultID: regexp.MustCompile(`^kgo$`),
		batchCap: "ProducerBatchMaxBytes", capsRecords: true, defaultCap: 1_000_012,
		requestCap: "BrokerMaxWriteBytes", compression: "ProducerBatchCompression", acks: "RequiredAcks(AllISRAcks())",
	}, {
		name: "kafka-go", reported: regexp.MustCompile(`^kafka-go$`), defaultID: regexp.MustCompile(`^$|segmentio/kafka-go`), // a Writer sends no id
		batchCap: "Writer.BatchBytes", capsRecords: true, defaultCap: 1 << 20, compression: "Writer.Compression", acks: "Writer.RequiredAcks = RequireAll",
	}, {
		name: "kafka-python", reported: regexp.MustCompile(`^kafka-python`), defaultID: regexp.MustCompile(`^kafka-python-`),
		batchCap: "batch_size", requestCap: "max_request_size", compression: "compression_type", acks: `acks="all"`,
	}, {
		name: "KafkaJS", reported: regexp.MustCompile(`^kafkajs$`), defaultID: regexp.MustCompile(`^kafkajs$`),
		compression: "compression in send()", acks: "acks: -1 in send()",
	}}
	unknown = &software{batchCap: "the client's batch size", capsRecords: true, compression: "the client's compression", acks: "acks=all"}
)

// identity is a client as a finding speaks of it.
type identity struct {
	*software
	id string
	// label is its software and version, or "" if nothing is known. Guessed is true if only the id tells.
	label   string
	guessed bool
	version string
}

func identify(id string, c *client) identity {
	who := identity{software: unknown, id: id, label: strings.TrimSpace(c.software + " " + c.version), version: c.version}
	for _, s := range libraries {
		switch {
		case s.reported.MatchString(c.software):
			if who.software = s; !strings.HasPrefix(c.software, "confluent-") { // whose version is not librdkafka's
				who.label = strings.TrimSuffix(s.name+" "+c.version, " unknown")
			} else {
				who.label = s.name + ", in " + who.label
			}
			return who
		case c.software == "" && s.defaultID.MatchString(id):
			who.software, who.label, who.guessed = s, s.name, true
			return who
		}
	}
	return who
}

func (who identity) String() string {
	name := observe.Printable(observe.Text(who.id))
	if who.id == "" {
		name = "A client without an id"
	}
	switch {
	case who.guessed:
		return fmt.Sprintf("%s (%s, guessed from its client id)", name, who.label)
	case who.label != "":
		return fmt.Sprintf("%s (%s)", name, observe.Printable(who.label))
	}
	return name
}

// loops reports whether the client is a Java producer that resends an oversized batch without end.
func (who identity) loops() bool {
	var major, minor int
	_, _ = fmt.Sscanf(who.version, "%d.%d", &major, &minor)
	return who.software == java && (major < 4 || major == 4 && minor < 2)
}

// OldestOnKafka4 holds the oldest version that Kafka 4.4 accepts of each client API that has lost some (KIP-896).
var OldestOnKafka4 = map[kmsg.Key]int16{
	kmsg.Produce: 3, kmsg.Fetch: 4, kmsg.ListOffsets: 1, kmsg.OffsetCommit: 2, kmsg.OffsetFetch: 1,
	kmsg.CreateTopics: 2, kmsg.DeleteTopics: 1, kmsg.OffsetForLeaderEpoch: 2,
	kmsg.DescribeACLs: 1, kmsg.CreateACLs: 1, kmsg.DeleteACLs: 1, kmsg.DescribeConfigs: 1,
	kmsg.AlterReplicaLogDirs: 1, kmsg.DescribeLogDirs: 1,
	kmsg.CreateDelegationToken: 1, kmsg.RenewDelegationToken: 1, kmsg.ExpireDelegationToken: 1, kmsg.DescribeDelegationToken: 1,
}
