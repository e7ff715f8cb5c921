package diagnosis

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
)

// software is what is known of a client library's settings.
type software struct {
	name string
	// reported matches the name that it gives in ApiVersions (KIP-511), and defaultID its default client id.
	reported, defaultID *regexp.Regexp
	// batchCap is the setting that bounds a batch, if it has one, and leastCap the lowest value that it takes.
	batchCap string
	leastCap int
	// capsRecords is true if that setting also makes the client reject a record that is larger uncompressed.
	capsRecords bool
	// defaultCap is its default, if that is close to Kafka's limit.
	defaultCap int
	// requestCap, compression and acks name those settings. Codecs has the values of the second, by protocol.Codec.
	requestCap, compression, acks string
	codecs                        [5]string
}

var codecNames = [5]string{"none", "gzip", "snappy", "lz4", "zstd"}

var (
	java = &software{
		name: "Java", reported: regexp.MustCompile(`^apache-kafka-java$`), defaultID: regexp.MustCompile(`^(producer|consumer|adminclient)-(.+-)?\d+$|^console-producer$`),
		batchCap: "batch.size", requestCap: "max.request.size", compression: "compression.type", codecs: codecNames, acks: "acks=all",
	}
	librdkafka = &software{
		name: "librdkafka", reported: regexp.MustCompile(`rdkafka|^confluent-kafka`), defaultID: regexp.MustCompile(`^rdkafka$`),
		batchCap: "batch.size", defaultCap: 1_000_000, requestCap: "message.max.bytes", compression: "compression.codec", codecs: codecNames, acks: "acks=all",
	}
	sarama = &software{
		name: "Sarama", reported: regexp.MustCompile(`^sarama$`), defaultID: regexp.MustCompile(`^sarama$`),
		batchCap: "Producer.MaxMessageBytes", capsRecords: true, defaultCap: 1 << 20, requestCap: "sarama.MaxRequestSize",
		compression: "Producer.Compression", acks: "Producer.RequiredAcks = WaitForAll",
		codecs: [5]string{"CompressionNone", "CompressionGZIP", "CompressionSnappy", "CompressionLZ4", "CompressionZSTD"},
	}
	franzGo = &software{
		name: "franz-go", reported: regexp.MustCompile(`^kgo$`), defaultID: regexp.MustCompile(`^kgo$`),
		batchCap: "ProducerBatchMaxBytes", leastCap: 512, capsRecords: true, defaultCap: 1_000_012, requestCap: "BrokerMaxWriteBytes",
		compression: "ProducerBatchCompression", acks: "RequiredAcks(AllISRAcks())",
		codecs: [5]string{"NoCompression()", "GzipCompression()", "SnappyCompression()", "Lz4Compression()", "ZstdCompression()"},
	}
	kafkaGo = &software{
		name: "kafka-go", reported: regexp.MustCompile(`^kafka-go$`), defaultID: regexp.MustCompile(`^$|segmentio/kafka-go`), // a Writer sends no id
		batchCap: "Writer.BatchBytes", capsRecords: true, defaultCap: 1 << 20, compression: "Writer.Compression", acks: "Writer.RequiredAcks = RequireAll",
		codecs: [5]string{"0", "kafka.Gzip", "kafka.Snappy", "kafka.Lz4", "kafka.Zstd"},
	}
	kafkaPython = &software{
		name: "kafka-python", reported: regexp.MustCompile(`^kafka-python`), defaultID: regexp.MustCompile(`^kafka-python-`),
		batchCap: "batch_size", requestCap: "max_request_size", compression: "compression_type", acks: `acks="all"`,
		codecs: [5]string{"None", "gzip", "snappy", "lz4", "zstd"},
	}
	kafkaJS = &software{ // its other codecs need packages of their own
		name: "KafkaJS", reported: regexp.MustCompile(`^kafkajs$`), defaultID: regexp.MustCompile(`^kafkajs$`),
		compression: "compression", acks: "acks: -1 in send()", codecs: [5]string{"CompressionTypes.None", "CompressionTypes.GZIP"},
	}
	libraries = []*software{java, librdkafka, sarama, franzGo, kafkaGo, kafkaPython, kafkaJS}
	unknown   = &software{acks: "acks=all"}
	// unmaintained ones are recognised, but too rare to be likely. They never came to send message format v2.
	unmaintained = []*software{
		{name: "kafka-node", reported: regexp.MustCompile(`^kafka-node$`), defaultID: regexp.MustCompile(`^kafka-node-client$`), acks: "requireAcks: -1"},
		{name: "no-kafka", reported: regexp.MustCompile(`^no-kafka$`), defaultID: regexp.MustCompile(`^no-kafka-client$`), acks: "requiredAcks: -1"},
	}
)

// identity is a client as a finding speaks of it.
type identity struct {
	*software
	id string
	// label is its software and version, or "" if nothing is known. Guessed is true if only the id tells.
	label   string
	guessed bool
	version string
	user    string
	// broker is what it talks to.
	broker limits.Broker
}

func identify(id string, c *client) identity {
	who := identity{software: unknown, id: id, label: strings.TrimSpace(c.software + " " + c.version), version: c.version, user: c.user}
	for _, s := range slices.Concat(libraries, unmaintained) {
		switch {
		case s.reported.MatchString(c.software):
			if who.software = s; s != librdkafka || c.software == s.name { // a wrapper gives its own version
				who.label = strings.TrimSuffix(s.name+" "+c.version, " unknown")
			} else {
				who.label = s.name + ", in " + who.label
			}
			return who
		case id == "" && len(c.oldVersions.timeline) > 0: // any library can leave it empty, and kafka-go would use newer versions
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

// likely returns the client itself if its library is known, and otherwise one for each library that it may use.
func (who identity) likely() (all []identity) {
	if who.software != unknown {
		return []identity{who}
	}
	for _, s := range libraries {
		if s != franzGo || who.label != "" { // which always gives a name
			all = append(all, identity{software: s, broker: who.broker})
		}
	}
	return all
}

var (
	majorAndMinor   = regexp.MustCompile(`^v?(\d+)\.(\d+)`)
	inWrapper       = regexp.MustCompile(`rdkafka-(\d+)\.(\d+)`)
	confluentsBuild = regexp.MustCompile(`-(ccs|ce|cp\d*)\b`)
)

// isAtLeast reports whether the library is known to be of that release or a later one.
func (who identity) isAtLeast(major, minor int) bool {
	pattern := majorAndMinor
	if who.software == librdkafka && !strings.HasPrefix(who.label, "librdkafka "+who.version) {
		pattern = inWrapper
	}
	match := pattern.FindStringSubmatch(who.version)
	if match == nil {
		return false
	}
	own := [2]int{}
	own[0], _ = strconv.Atoi(match[1])
	own[1], _ = strconv.Atoi(match[2])
	if who.software == java && own[0] >= 5 && confluentsBuild.MatchString(who.version) {
		own = kafkaInConfluentPlatform(own[0], own[1])
	}
	return slices.Compare(own[:], []int{major, minor}) >= 0
}

func kafkaInConfluentPlatform(major, minor int) [2]int {
	switch major {
	case 5:
		return [2]int{2, minor}
	case 6:
		return [2]int{2, 6 + minor}
	}
	return [2]int{major - 4, minor}
}

// sendCalls names the calls whose records make one batch, for a library that has no batchCap.
func (who identity) sendCalls() string {
	if who.software == kafkaJS {
		return "each send() or sendBatch()"
	}
	return "each send()"
}

// loops reports whether the client is a Java producer that resends an oversized batch without end.
func (who identity) loops() bool { return who.software == java && !who.isAtLeast(4, 2) }
