package stub

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"strings"
)

const (
	randomBytes = 16
	// byNameMark starts the name of an object whose Topic is a name. Without it, a topic that is named as another's id
	// would share that one's objects.
	byNameMark = "n"
	// noClusterID stands for the id of a cluster that gives none.
	noClusterID = "no-cluster-id"
)

// Object names an offloaded value within a store. Each part is safe in a path and in a URI.
type Object struct {
	// Cluster is from ClusterFolder. Topic is a topic id as Kafka prints it, or the topic's name if ByName.
	Cluster, Topic, Name string
}

// Topic is a topic of one cluster. Its ID is zero where brokers have no ids.
type Topic struct {
	ClusterID, Name string
	ID              [16]byte
}

// ClusterFolder returns the folder of a cluster's objects. It is the cluster id, unless that is empty or unfit for a path.
func ClusterFolder(clusterID string) string {
	switch {
	case clusterID == "":
		return noClusterID
	case isSegment(clusterID):
		return clusterID
	}
	sum := sha256.Sum256([]byte(clusterID))
	return hex.EncodeToString(sum[:randomBytes])
}

// PrintID returns a topic id as Kafka prints it.
func PrintID(id [16]byte) string { return base64.RawURLEncoding.EncodeToString(id[:]) }

// NewObject returns an object of the topic with a new random name.
func (t Topic) NewObject() Object {
	var random [randomBytes]byte
	_, _ = rand.Read(random[:])
	if t.ID == [16]byte{} {
		return Object{ClusterFolder(t.ClusterID), t.Name, byNameMark + hex.EncodeToString(random[:])}
	}
	return Object{ClusterFolder(t.ClusterID), PrintID(t.ID), hex.EncodeToString(random[:])}
}

// Owns reports whether an object is one of the topic's. Those from before its brokers had ids stay so.
func (t Topic) Owns(o Object) bool {
	if o.ByName() {
		return o.Cluster == ClusterFolder(t.ClusterID) && o.Topic == t.Name
	}
	return o.Cluster == ClusterFolder(t.ClusterID) && t.ID != [16]byte{} && o.Topic == PrintID(t.ID)
}

// ByName reports whether the object's Topic is a name.
func (o Object) ByName() bool { return strings.HasPrefix(o.Name, byNameMark) }

// Path returns CLUSTER/TOPIC/NAME.
func (o Object) Path() string { return o.Cluster + "/" + o.Topic + "/" + o.Name }

// ParseObject reads a Path. It fails for anything that NewObject could not have made.
func ParseObject(path string) (o Object, ok bool) {
	var rest string
	o.Cluster, rest, _ = strings.Cut(path, "/")
	o.Topic, o.Name, _ = strings.Cut(rest, "/")
	random := strings.TrimPrefix(o.Name, byNameMark)
	if !isSegment(o.Cluster) || !isSegment(o.Topic) || len(random) != 2*randomBytes || strings.Trim(random, "0123456789abcdef") != "" {
		return Object{}, false
	}
	return o, true
}

// isSegment is true of what Kafka allows as a topic's name.
func isSegment(s string) bool {
	const longest, allowed = 249, "._-0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	return s != "" && s != "." && s != ".." && len(s) <= longest && strings.Trim(s, allowed) == ""
}
