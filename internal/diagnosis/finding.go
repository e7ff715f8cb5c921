package diagnosis

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/batchfit/batchfit/internal/observe"
)

// Finding is one thing that is, or was, wrong with a client, a group, the cluster or the proxy.
type Finding struct {
	// ID is the same for the same finding in every report, and on every replica.
	ID   string `json:"id"`
	Kind string `json:"kind"`
	// Severity is "error" if records were not stored or cannot be read, and "warning" if they get through.
	Severity string `json:"severity"`
	State    string `json:"state"`
	// About is "traffic" or "proxy".
	About string `json:"about"`

	ClientID string `json:"client_id"`
	Address  string `json:"address"`
	User     string `json:"sasl_user,omitempty"`
	Software string `json:"software,omitempty"`
	Topic    string `json:"topic,omitempty"`
	Group    string `json:"group,omitempty"`
	// Replicas holds the admin addresses of the proxies that have the finding, in a merged report.
	Replicas []string `json:"replicas,omitempty"`

	Title    string `json:"title"`
	Evidence string `json:"evidence"`
	// Remedy says in words what Options hold. Each option is enough by itself. A finding that has ended has none.
	Remedy  string   `json:"remedy"`
	Options []Option `json:"options"`

	FirstSeen time.Time `json:"first_seen"`
	LastSeen  time.Time `json:"last_seen"`
	EndedAt   time.Time `json:"ended_at,omitzero"`

	// RecordsNotStored were rejected, and were not seen to be stored since. RecordsInDoubt may or may not be stored. Errors
	// counts both by Kafka's name for the error.
	RecordsNotStored int            `json:"records_not_stored"`
	RecordsInDoubt   int            `json:"records_in_doubt,omitempty"`
	Errors           map[string]int `json:"errors,omitempty"`
	// Record is the latest that was too large.
	Record *Record `json:"record,omitempty"`
	// Stub is the latest whose record a consumer did not get.
	Stub *Stub `json:"stub,omitempty"`

	// The figures behind the evidence, where they apply.
	Batches       int     `json:"batches,omitempty"`
	LargestBatch  int     `json:"largest_batch_bytes,omitempty"`
	LargestRecord int     `json:"largest_record_bytes,omitempty"`
	Limit         int     `json:"limit_bytes,omitempty"`
	Amplification float64 `json:"amplification,omitempty"`
}

// Record tells how to find a record in its producer's own data, with nothing of its content.
type Record struct {
	Partition int32 `json:"partition"`
	// Timestamp is absent in message format 0.
	Timestamp time.Time `json:"timestamp,omitzero"`
	// KeyHash is the first 4 bytes of the key's SHA-256, in hex. It is absent for a null key.
	KeyHash     string `json:"key_sha256_prefix,omitempty"`
	KeyBytes    int    `json:"key_bytes"`
	HeaderBytes int    `json:"header_bytes"`
	ValueBytes  int    `json:"value_bytes"`
}

// Stub tells where a stub is, and which object it names.
type Stub struct {
	Partition int32 `json:"partition"`
	Offset    int64 `json:"offset"`
	// Object is the path within the store. It and ValueBytes are absent if the stub is malformed.
	Object     string `json:"object,omitempty"`
	ValueBytes int    `json:"value_bytes,omitempty"`
	// Store is the URI of the store that the stub names, if that is not the proxy's.
	Store string `json:"store,omitempty"`
}

// The values of Severity, State and About.
const (
	isError, isWarning = "error", "warning"

	// Active means that records fail, or would without a change.
	Active = "active"
	// Contained means that batchfit saves the records.
	Contained = "contained"
	// Ended means that the cause is gone, or that the client has been healthy for healthyFor.
	Ended = "ended"

	aboutTraffic, aboutProxy = "traffic", "proxy"
)

// healthyFor is how long a client has to be healthy for its finding to end.
const healthyFor = 5 * time.Minute

// about names the client.
func (f *Finding) about(who identity, host string) {
	f.ClientID, f.Address, f.User, f.Software = observe.Text(who.id), host, observe.Text(who.user), who.label
}

// complete fills in what follows from the other fields. Variant tells apart findings of one kind on the same subject.
func (f Finding) complete(variant string) Finding {
	subject := fmt.Sprintf("%q", []string{f.Kind, variant, f.ClientID, f.Address, f.Topic, f.Group})
	if f.About = cmp.Or(f.About, aboutTraffic); f.About == aboutProxy {
		subject = f.Kind + variant
	}
	sum := sha256.Sum256([]byte(subject))
	if f.ID = hex.EncodeToString(sum[:6]); f.State == Ended {
		f.Options, f.Remedy = []Option{}, "None is needed now."
	} else {
		f.Remedy = inWords(f.Options)
	}
	return f
}

// FailsCheck reports whether --fail-on-findings counts the finding: every one about traffic, and the proxy's own errors
// while they last.
func (f *Finding) FailsCheck() bool {
	return f.About != aboutProxy || f.Severity == isError && f.State != Ended
}
