package split

import (
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// maxRecordErrors keeps an answer small when every record of a batch has the same fault.
const maxRecordErrors = 100

// fault is the reason why a batch is not split.
type fault struct {
	code    int16
	reason  string
	records []kmsg.ProduceResponseTopicPartitionErrorRecord
}

// checkRecords finds the records that the topic is sure to refuse whatever their batch's size. The broker
// checks size first, so it would show these only after earlier pieces were stored.
func checkRecords(records *protocol.Records, configs *limits.Configs, now time.Time) *fault {
	if configs == nil {
		return nil
	}
	var f *fault
	for i := 0; i < records.Count && (f == nil || len(f.records) < maxRecordErrors); i++ {
		code, reason := checkRecord(records.At(i), records.Codec, configs, now.UnixMilli())
		if code == 0 {
			continue
		}
		message := fmt.Sprintf("record %d %s", i, reason)
		if f == nil {
			f = &fault{code: code, reason: message}
		}
		f.records = append(f.records, kmsg.ProduceResponseTopicPartitionErrorRecord{RelativeOffset: int32(i), ErrorMessage: &message})
	}
	return f
}

func checkRecord(r protocol.Record, codec protocol.Codec, s *limits.Configs, now int64) (code int16, reason string) {
	switch timed := r.Timestamp != protocol.NoTimestamp; {
	case r.NullKey && s.Compacted:
		return kerr.InvalidRecord.Code, "has no key, and the topic is compacted"
	case timed && r.Timestamp < now && now-r.Timestamp > s.MaxAgeMillis:
		return kerr.InvalidTimestamp.Code, fmt.Sprintf("has a timestamp more than the topic's %d ms in the past", s.MaxAgeMillis)
	case timed && r.Timestamp > now && r.Timestamp-now > s.MaxAheadMillis:
		return kerr.InvalidTimestamp.Code, fmt.Sprintf("has a timestamp more than the topic's %d ms in the future", s.MaxAheadMillis)
	case codec != protocol.None && int64(r.Bytes) > s.MaxRecordBytes:
		return kerr.InvalidRecord.Code, fmt.Sprintf("decompresses to %d bytes, over max.decompressed.message.bytes of %d", r.Bytes, s.MaxRecordBytes)
	}
	return 0, ""
}

func recordTooLarge(index, alone int) *fault {
	return &fault{code: kerr.MessageTooLarge.Code, reason: fmt.Sprintf("record %d is too large even alone, as a batch of %d bytes", index, alone)}
}
