package observe

import "time"

// Offload is what offload did for a batch, or why it did nothing.
type Offload struct {
	// Records counts the stubs that were stored, and Bytes sums the values that they stand for. A retry that finds its stubs
	// stored counts them again, as it does its other records.
	Records, Bytes int
	// StoreError, unless empty, is why a value could not be put in the store. The client then got REQUEST_TIMED_OUT.
	StoreError string
	// BehindStoreFailure is true if the batch got REQUEST_TIMED_OUT from the proxy only because an earlier batch of its
	// idempotent producer, which the store failed, has to be sent again first.
	BehindStoreFailure bool
	// Interrupted is true if the connection ended while values went to the store, with nothing of the batch sent.
	Interrupted bool
	// Obstacle is why a record that is too large even alone was not offloaded, though the settings allow it for the batch.
	Obstacle Obstacle
	// Forged is true if the batch has a record that would pass for a stub, and got INVALID_RECORD for that. Its outcome is
	// Rejected whatever its size, or Unsplittable.
	Forged bool
}

// Obstacle is a reason not to offload a record. Its values are sentences about the record.
type Obstacle string

// The obstacles.
const (
	OverOffloadMax   Obstacle = "its value is over --offload-max"
	LargeKeyOrHeader Obstacle = "its key and headers alone are too large for a stub"
	NoHeaders        Obstacle = "its topic has a message format without headers, which a stub needs"
)

// StoreOperation is a kind of request to the offload store. Its values are metric labels.
type StoreOperation string

// The operations.
const (
	StorePut StoreOperation = "put"
	StoreGet StoreOperation = "get"
)

// StoreRequest is one request to the offload store that has ended, other than by its client's leaving.
type StoreRequest struct {
	Time      time.Time
	Operation StoreOperation
	Bytes     int
	Took      time.Duration
	// Err is nil for a success. Missing is true if the store responded, and has no such object or a damaged one.
	Err     error
	Missing bool
}

// StubResult is what a consumer got for a stub. Its values are metric labels.
type StubResult string

// The results. With all but the first two, the consumer stays at the stub.
const (
	StubResolved    StubResult = "resolved"    // the record
	StubPassed      StubResult = "passed"      // the stub itself, as its object is missing and --offload-missing is pass
	StubMissing     StubResult = "missing"     // INVALID_RECORD
	StubUnreachable StubResult = "unreachable" // nothing, as the store or the broker did not respond
	StubTooLarge    StubResult = "too_large"   // nothing, as the object is there and is over --offload-max
)

// StubResults lists them all.
var StubResults = []StubResult{StubResolved, StubPassed, StubMissing, StubUnreachable, StubTooLarge}

// StubFlaw is why a well-formed stub counts as missing without the store being asked, if it does.
type StubFlaw uint8

// The flaws.
const (
	OtherTopic  StubFlaw = iota + 1 // it names an object of another topic or cluster
	OtherStore                      // it was written with another --offload
	LaterFormat                     // a later release wrote it
)

// Stub is one stub in one response to a consumer. One that is only left for a later response is not observed. It holds
// nothing of the record's contents.
type Stub struct {
	Time      time.Time
	Client    Client
	Topic     string
	Partition int32
	Offset    int64
	// Bytes is the size that the stub gives, and Object its object's path. Both are zero if it is malformed.
	Bytes  int
	Object string
	Result StubResult
	// Cause is empty for StubResolved.
	Cause string
	Flaw  StubFlaw
	// Store is the one that the stub names, with OtherStore and if it passes StoreURI. It is a user's text.
	Store string
	// ShareGroup is set for a ShareFetch, and Deliveries is then the record's delivery count. At the group's limit, the broker
	// drops the record.
	ShareGroup string
	Deliveries int
	// GroupWaits is true if the share group acquires nothing until the object can be read.
	GroupWaits bool
}
