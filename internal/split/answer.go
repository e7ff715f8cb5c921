package split

import (
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Response is the verdict on one partition of a Produce request.
type Response = kmsg.ProduceResponseTopicPartition

// Failure returns an answer with an error that batchfit gives in the broker's place.
func Failure(code int16, reason string) Response {
	a := kmsg.NewProduceResponseTopicPartition()
	a.BaseOffset = -1
	fail(&a, code, reason)
	return a
}

// TimedOut returns "unknown, retry" for a batch that the proxy stopped delivering.
func TimedOut(reason string) Response { return Failure(kerr.RequestTimedOut.Code, reason) }

// fail replaces a's error and keeps the rest, such as the leader hint.
func fail(a *Response, code int16, reason string) {
	a.ErrorCode, a.ErrorMessage = code, new("batchfit: "+reason)
}

// TooLarge reports whether an error is a refusal for size: by max.message.bytes or by segment.bytes.
func TooLarge(code int16) bool {
	return code == kerr.MessageTooLarge.Code || code == kerr.RecordListTooLarge.Code
}

// OutOfOrder reports whether an error may only mean that an earlier batch of the producer is missing. Before
// Kafka 2.5 that is UNKNOWN_PRODUCER_ID if the missing batch was its first.
func OutOfOrder(code int16) bool {
	return code == kerr.OutOfOrderSequenceNumber.Code || code == kerr.UnknownProducerID.Code
}

// Stored reports whether an answer's code says that the batch is in the log. Clients take
// DUPLICATE_SEQUENCE_NUMBER for a success.
func Stored(code int16) bool { return code == 0 || code == kerr.DuplicateSequenceNumber.Code }

// InDoubt reports whether an error leaves open whether the batch is in the log. Only these two mean "unknown,
// retry" to every client.
func InDoubt(code int16) bool {
	return code == kerr.RequestTimedOut.Code || code == kerr.NotEnoughReplicasAfterAppend.Code
}

func retriable(code int16) bool {
	return code != 0 && kerr.IsRetriable(kerr.ErrorForCode(code)) || code == kerr.ConcurrentTransactions.Code
}

// showsRightToWrite reports whether a broker gives this answer only after it has checked the client's rights.
func showsRightToWrite(code int16) bool {
	return Stored(code) || InDoubt(code) || OutOfOrder(code) || TooLarge(code) ||
		code == kerr.InvalidRecord.Code || code == kerr.InvalidTimestamp.Code || code == kerr.NotEnoughReplicas.Code
}

// mayBeStored is wider than InDoubt: a broker also answers NOT_LEADER for a batch that it appended before it lost
// the partition, and the new leader may have it.
func mayBeStored(code int16) bool {
	switch code {
	case kerr.NotEnoughReplicas.Code, kerr.CorruptMessage.Code, kerr.ConcurrentTransactions.Code:
		return false
	}
	return retriable(code) || code == kerr.UnknownServerError.Code
}

// afterPartialWrite returns the error to give for a piece's error once earlier pieces are stored. It must not
// be one that a client takes to mean that nothing was written and that it may send the records again.
func afterPartialWrite(code int16) int16 {
	switch {
	case TooLarge(code), code == kerr.CorruptMessage.Code: // the latter is how Kafka 2.0 refuses a null key
		return kerr.InvalidRecord.Code
	case InDoubt(code):
		return code
	case retriable(code):
		return kerr.RequestTimedOut.Code
	}
	return code
}
