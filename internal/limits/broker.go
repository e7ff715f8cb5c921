package limits

import (
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/protocol"
)

// FirstWithEarlyThrottle is the Produce version of Kafka 2.0. From then on a broker that throttles responds at once and
// then mutes the connection, whatever the request's version (KIP-219).
const FirstWithEarlyThrottle = 6

// Broker is what a broker's API versions and cluster id tell of the rules that it applies.
type Broker struct {
	// ClusterID is empty if the broker gives none.
	ClusterID string
	// DescribeConfigs and ListOffsets are the versions to ask with, or -1 if the broker has none that the proxy can use.
	DescribeConfigs, ListOffsets int16
	// MetadataWithIDs is the version to ask for a topic's id with, or 0 if the broker has no ids (KIP-516).
	MetadataWithIDs int16
	DefaultLimit    int
	// NewestProduce tells its release: 3 is Kafka 0.11, 5 is 1.0, 6 is 2.0 and 7 is 2.1. It is 0 if that is not known.
	NewestProduce int16
	// RejectsOldProduce is true if it closes the connection on Produce v0 to v2, as Kafka 4 does.
	RejectsOldProduce bool
	// DelaysResponses is true if it throttles by holding a response back.
	DelaysResponses bool

	before24, redpanda bool
}

// MayBeEventHubs reports whether the broker takes magic 2 and yet gives no cluster id, as Event Hubs does.
func (b Broker) MayBeEventHubs() bool { return b.ClusterID == "" && b.NewestProduce >= 3 }

// HasHeaders is false if the broker is known to have only message formats without headers.
func (b Broker) HasHeaders() bool { return b.NewestProduce == 0 || b.NewestProduce >= 3 }

// ClosesOnEmptyRecords reports whether the broker may close the connection on a partition without a batch, as Kafka 2.0 does.
func (b Broker) ClosesOnEmptyRecords() bool { return b.before24 }

// KnownClusterID returns the cluster id of a Metadata response, or "" if it says nothing: Event Hubs and Kafka 0.10.0 give
// none, and a new Redpanda cluster gives a placeholder.
func KnownClusterID(id *string) string {
	if id == nil || IsPlaceholder(id) {
		return ""
	}
	return *id
}

// IsPlaceholder reports whether a cluster id will soon be replaced.
func IsPlaceholder(id *string) bool { return id != nil && *id == "redpanda.initializing" }

// BrokerOf describes a broker. The cluster id may be nil.
func BrokerOf(versions *kmsg.ApiVersionsResponse, clusterID *string) Broker {
	const produceOfKafka24, initProducerIDOfKafka25, metadataWithIDs = 8, 3, 10
	b := Broker{ClusterID: KnownClusterID(clusterID), DescribeConfigs: -1, ListOffsets: -1, DefaultLimit: DefaultBefore25}
	b.redpanda = clusterID != nil && strings.HasPrefix(*clusterID, "redpanda.")
	if version, ok := protocol.NewestVersion(versions, kmsg.ListOffsets); ok && version > 0 { // v0 lists segments
		b.ListOffsets = version
	}
	if version, ok := protocol.NewestVersion(versions, kmsg.DescribeConfigs); ok {
		b.DescribeConfigs = version
	}
	if version, ok := protocol.NewestVersion(versions, kmsg.Metadata); ok && version >= metadataWithIDs {
		b.MetadataWithIDs = version
	}
	if version, _ := protocol.NewestVersion(versions, kmsg.InitProducerID); version >= initProducerIDOfKafka25 {
		b.DefaultLimit = Default
	}
	produce, known := protocol.NewestVersion(versions, kmsg.Produce)
	b.NewestProduce = produce
	b.DelaysResponses, b.before24 = known && produce < FirstWithEarlyThrottle, known && produce < produceOfKafka24
	// Redpanda's Fetch starts at v4, as Kafka 4's does, but it accepts Produce v0.
	b.RejectsOldProduce = protocol.RefusesOldProduce(versions) && !b.redpanda
	return b
}
