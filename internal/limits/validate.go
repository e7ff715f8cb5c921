package limits

import (
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/protocol"
)

// maxRecordErrors keeps a response small when every record of a batch has the same fault.
const maxRecordErrors = 100

// Violation is the reason why a topic would reject a batch however it is cut, and the broker's error for that.
type Violation struct {
	Code    int16
	Reason  string
	Records []kmsg.ProduceResponseTopicPartitionErrorRecord
}

// Validate returns what the broker's LogValidator would find wrong with the records, or nil. The broker checks size
// first, so it would report these only after earlier pieces were stored. Nil configs accept everything.
func (c *Configs) Validate(records *protocol.Records, now time.Time) *Violation {
	return c.ValidateBeside(records, func(int) bool { return false }, now)
}

// ValidateBeside is Validate for a batch of which some records go as stubs, so that their size does not count.
func (c *Configs) ValidateBeside(records *protocol.Records, isOffloaded func(record int) bool, now time.Time) *Violation {
	if c == nil {
		return nil
	}
	var v *Violation
	nowMillis := now.UnixMilli()
	for i := range records.Count {
		record := records.At(i)
		code, reason := c.validateRecord(record, nowMillis)
		// A broker stops decompressing at such a record, and forgets the errors before it.
		overLimit := records.Codec != protocol.None && int64(record.Bytes) > c.MaxRecordBytes && !isOffloaded(i)
		if overLimit {
			v, code, reason = nil, kerr.InvalidRecord.Code, fmt.Sprintf("decompresses to %d bytes, over max.decompressed.message.bytes of %d", record.Bytes, c.MaxRecordBytes)
		}
		if code == 0 || v != nil && len(v.Records) == maxRecordErrors && code == v.Code {
			continue
		}
		message := fmt.Sprintf("record %d %s", i, reason)
		if v == nil {
			v = &Violation{Code: code, Reason: message}
		} else if code == kerr.InvalidTimestamp.Code && v.Code != code { // it outranks the others (KIP-467)
			v.Code, v.Reason = code, message
		}
		if len(v.Records) < maxRecordErrors {
			v.Records = append(v.Records, kmsg.ProduceResponseTopicPartitionErrorRecord{RelativeOffset: int32(i), ErrorMessage: &message})
		}
		if overLimit || c.stopsAtFirstError {
			break
		}
	}
	return v
}

func (c *Configs) validateRecord(r protocol.Record, now int64) (code int16, reason string) {
	switch timed := r.Timestamp != protocol.NoTimestamp; {
	case r.NullKey && c.Compacted:
		return kerr.InvalidRecord.Code, "has no key, and the topic is compacted"
	case timed && r.Timestamp < now && now-r.Timestamp > c.MaxAgeMillis:
		return kerr.InvalidTimestamp.Code, fmt.Sprintf("has a timestamp more than the topic's %d ms in the past", c.MaxAgeMillis)
	case timed && r.Timestamp > now && r.Timestamp-now > c.MaxAheadMillis:
		return kerr.InvalidTimestamp.Code, fmt.Sprintf("has a timestamp more than the topic's %d ms in the future", c.MaxAheadMillis)
	}
	return 0, ""
}
