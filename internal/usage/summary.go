// Package usage keeps which clients have needed the proxy, across restarts, and so tells whether it can be removed.
package usage

import "time"

// Summary answers "Can I remove the proxy?". It is part of the report's JSON, so its field names are a promise to users.
type Summary struct {
	// Answer is "no" if a client needed the proxy in the window, "yes" if none did, and "unknown" if too little was seen.
	Answer string `json:"answer"`
	// Text gives the answer and its grounds in a sentence or two.
	Text string `json:"text"`
	// WatchingSince is the start of the record. WatchedSeconds leaves out the time in which no proxy ran.
	WatchingSince  time.Time `json:"watching_since"`
	WatchedSeconds int64     `json:"watched_seconds"`
	// Needs come latest first.
	Needs []Need `json:"needs"`
}

// Need is one client's use of one thing that only the proxy does, on one topic.
type Need struct {
	ClientID string `json:"client_id"`
	Address  string `json:"address"`
	User     string `json:"sasl_user,omitempty"`
	Topic    string `json:"topic"`
	// Reason is "split", "compressed", "regrouped" or "bridged".
	Reason string `json:"reason"`
	// SoftLimit is true if the batches were over only the operator's limit, so that the broker would have taken them whole.
	SoftLimit bool      `json:"soft_limit,omitempty"`
	Batches   int       `json:"batches"`
	FirstAt   time.Time `json:"first_needed"`
	LastAt    time.Time `json:"last_needed"`
}
