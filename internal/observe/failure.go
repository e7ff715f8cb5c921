package observe

import (
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/limits"
)

// NoResponse stands in for an error's name where the connection ended first. It is a metric label.
const NoResponse = "NO_RESPONSE"

// Failure is what became of the records of a batch that are not known to be stored. The zero value means that all are.
type Failure struct {
	Records int
	// Code is the broker's error, or the proxy's own where the broker's does not give the cause. It is 0 without a response.
	Code int16
	// InDoubt is true if the records may be stored all the same.
	InDoubt bool
}

// Name returns Kafka's name for the error, or NoResponse.
func (f Failure) Name() string {
	if f.Code == 0 {
		return NoResponse
	}
	return ErrorName(f.Code)
}

// Failure tells what is not stored of the batch.
func (b *Batch) Failure() Failure {
	if b.Error == 0 && !b.NoResponse && b.Outcome != Flagged {
		return Failure{}
	}
	return b.failure()
}

func (b *Batch) failure() Failure {
	f := Failure{Records: max(b.Records-b.StoredRecords, 1), Code: b.Error}
	var last int16
	if n := len(b.BrokerErrors); n > 0 {
		last = b.BrokerErrors[n-1]
	}
	switch {
	case b.NoResponse:
		f.Code, f.InDoubt = 0, b.Outcome != Unsent && !b.Offload.Interrupted
	case b.Error == 0 && b.Acks == 0 && (!b.OverOperatorLimitOnly || b.Bytes > b.TopicLimit): // the broker rejects it by closing the connection
		f.Code, f.InDoubt = kerr.MessageTooLarge.Code, b.TopicSource == limits.SourceAssumed
	case errcode.Stored(b.Error):
		return Failure{}
	case b.Outcome == Ended && !errcode.InDoubt(last) && b.Cause == "", b.Outcome == Ended && errcode.TooLarge(last):
		f.Code = kerr.MessageTooLarge.Code // the client got RECORD_LIST_TOO_LARGE only to end its retries
	case last != 0 && !errcode.TooLarge(last) && !errcode.Stored(last) && (!errcode.OutOfOrder(last) || last == b.Error):
		f.Code, f.InDoubt = last, errcode.InDoubt(last)
	}
	return f
}

// OverSoftLimitOnly reports whether the batch is oversized only by --limit or a rule, so that the broker takes it whole.
func (b *Batch) OverSoftLimitOnly() bool {
	if b.LimitSource != limits.SourceOperator || !b.OverOperatorLimitOnly || !b.Outcome.Oversized() {
		return false
	}
	for _, code := range b.BrokerErrors {
		if errcode.TooLarge(code) {
			return false
		}
	}
	switch {
	case b.Outcome == Flagged && b.Acks != 0 && b.Error == 0 && !b.NoResponse: // the broker has taken it whole
		return true
	case b.Configs == nil && (b.Outcome == Split || b.Outcome == Compressed): // the broker's limit may be anything above the pieces
		return b.Bytes <= b.Accepted
	}
	return b.Bytes <= b.TopicLimit
}
