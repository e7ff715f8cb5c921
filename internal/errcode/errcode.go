// Package errcode says what the error code in a Produce response means for the batch.
package errcode

import (
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Response is one partition's entry in a Produce response.
type Response = kmsg.ProduceResponseTopicPartition

// New returns an error response that batchfit gives in the broker's place.
func New(code int16, reason string) Response {
	resp := kmsg.NewProduceResponseTopicPartition()
	resp.BaseOffset = -1
	Set(&resp, code, reason)
	return resp
}

// Set replaces a response's error and keeps the rest, such as the leader hint.
func Set(resp *Response, code int16, reason string) {
	resp.ErrorCode, resp.ErrorMessage = code, new("batchfit: "+reason)
}

// Stored reports whether the batch is in the log. Most clients take DUPLICATE_SEQUENCE_NUMBER as a success.
func Stored(code int16) bool { return code == 0 || code == kerr.DuplicateSequenceNumber.Code }

// TooLarge reports whether the batch is over max.message.bytes or segment.bytes.
func TooLarge(code int16) bool {
	return code == kerr.MessageTooLarge.Code || code == kerr.RecordListTooLarge.Code
}

// OutOfOrder reports whether the error may only mean that an earlier batch of the producer is missing. Before
// Kafka 2.5 that is UNKNOWN_PRODUCER_ID if the missing batch was its first.
func OutOfOrder(code int16) bool {
	return code == kerr.OutOfOrderSequenceNumber.Code || code == kerr.UnknownProducerID.Code
}

// InDoubt reports whether the error is one of the two that every client takes as "may be stored, retry".
func InDoubt(code int16) bool {
	return code == kerr.RequestTimedOut.Code || code == kerr.NotEnoughReplicasAfterAppend.Code
}

// Retriable reports whether clients send the batch again.
func Retriable(code int16) bool {
	return code != 0 && kerr.IsRetriable(kerr.ErrorForCode(code)) || code == kerr.ConcurrentTransactions.Code
}

// MayBeStored covers more errors than InDoubt: a broker also returns NOT_LEADER_OR_FOLLOWER for a batch that it
// appended before it lost the partition, and the new leader may have it.
func MayBeStored(code int16) bool {
	switch code {
	case kerr.NotEnoughReplicas.Code, kerr.CorruptMessage.Code, kerr.ConcurrentTransactions.Code:
		return false
	}
	return Retriable(code) || code == kerr.UnknownServerError.Code
}

// Authorized reports whether a broker returns this code only after the client has passed its ACL check.
func Authorized(code int16) bool {
	return Stored(code) || InDoubt(code) || OutOfOrder(code) || TooLarge(code) ||
		code == kerr.InvalidRecord.Code || code == kerr.InvalidTimestamp.Code || code == kerr.NotEnoughReplicas.Code
}

// AfterPartialWrite returns the error to give the client when a piece fails after earlier ones were stored. It is
// never one that a client takes to mean that nothing was written.
func AfterPartialWrite(code int16) int16 {
	switch {
	case TooLarge(code), code == kerr.CorruptMessage.Code: // Kafka 2.0 returns the latter for a null key
		return kerr.InvalidRecord.Code
	case Retriable(code) && !InDoubt(code):
		return kerr.RequestTimedOut.Code
	}
	return code
}
