// Package usage keeps which clients have needed the proxy, across restarts, and so tells whether it can be removed.
package usage

import "time"

// The answers.
const (
	Yes     = "yes"
	No      = "no"
	Unknown = "unknown"
)

// Summary answers "Can I remove the proxy?". It is part of the report's JSON, so its field names are a promise to users.
// Lists are never null.
type Summary struct {
	// Answer is "no" if a client needed the proxy in the window, "yes" if none did, and "unknown" if too little was seen
	// or topics may retain stubs.
	Answer string `json:"answer"`
	// Text gives the answer and its grounds, and ends with the Caveats.
	Text string `json:"text"`
	// Now is the end of the window. Since is its start, if one was asked for.
	Now   time.Time `json:"now"`
	Since time.Time `json:"since,omitzero"`
	// WatchingSince is the start of the record. WatchedSeconds is the length of Watched: the parts of the window in which a
	// proxy ran.
	WatchingSince  time.Time `json:"watching_since"`
	WatchedSeconds int64     `json:"watched_seconds"`
	Watched        []Period  `json:"watched"`
	// LastBatchAt is when any batch was last stored through the proxy, to the second.
	LastBatchAt time.Time `json:"last_batch,omitzero"`
	// OffloadAt is when a proxy last ran with --offload, whatever the window. With it, the answer is never "yes".
	OffloadAt time.Time `json:"last_offload_setting,omitzero"`
	// Needs are those of the window, and Earlier those from before it. They come latest first.
	Needs   []Need `json:"needs"`
	Earlier []Need `json:"earlier_needs"`
	// RecordID is the same for replicas that share their record.
	RecordID string `json:"record_id,omitempty"`
	// Caveats say what the record lacks, and what else the proxy does for its clients.
	Caveats []string `json:"caveats"`
}

// Need is one client's use of one thing that only the proxy does, on one topic.
type Need struct {
	ClientID string `json:"client_id"`
	Address  string `json:"address"`
	User     string `json:"sasl_user,omitempty"`
	Topic    string `json:"topic"`
	// Reason is "split", "compressed", "regrouped", "bridged" or "offloaded"; or "resolved" for a consumer of stubs.
	Reason string `json:"reason"`
	// SoftLimit is true if the batches were over only the operator's limit, so that the broker would have taken them whole.
	SoftLimit bool `json:"soft_limit,omitempty"`
	// Batches is a lower bound of the count since FirstAt, whatever the window.
	Batches int       `json:"batches"`
	FirstAt time.Time `json:"first_needed"`
	LastAt  time.Time `json:"last_needed"`
}

// Period is a time in which a proxy ran.
type Period struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
}
