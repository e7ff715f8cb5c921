package protocol

import (
	"encoding/binary"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// This file reads the usual Produce request and response without allocating, where kmsg makes a slice for each topic.
// Whatever is unusual, such as a tagged field, is left to kmsg.

// ProducePartition names a partition as Produce does: its topic has a name, or from v13 an id.
type ProducePartition struct {
	// Topic may point into the frame.
	Topic   string
	TopicID [16]byte
	Index   int32
}

// WalkProduce is DecodeProduce, except that it gives each partition's records to visit, in order, and leaves
// req.Topics empty. The entries that admit is told of are at least as many as the partitions. After an error, what was
// visited is void.
func WalkProduce(frame []byte, h RequestHeader, req *kmsg.ProduceRequest, admit func(entries int) error, visit func(ProducePartition, []byte)) (header []byte, err error) {
	body, tagged, err := admitProduce(frame, h, req, admit)
	if err != nil {
		return nil, err
	}
	if tagged {
		err = visitDecodedProduce(body, req, visit)
	} else {
		err = visitProduce(body, req, visit)
	}
	if err != nil {
		return nil, produceCutOff(frame, h)
	}
	return frame[4 : len(frame)-len(body)], nil
}

func visitDecodedProduce(body []byte, req *kmsg.ProduceRequest, visit func(ProducePartition, []byte)) error {
	if err := req.UnsafeReadFrom(body); err != nil {
		return err
	}
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			visit(ProducePartition{t.Topic, t.TopicID, p.Partition}, p.Records)
		}
	}
	req.Topics = nil
	return nil
}

func visitProduce(body []byte, req *kmsg.ProduceRequest, visit func(ProducePartition, []byte)) error {
	w := produceWalker{Reader: kbin.Reader{Src: body}, version: req.Version, flexible: req.IsFlexible()}
	switch {
	case w.flexible:
		req.TransactionID = w.UnsafeCompactNullableString()
	case w.version >= firstWithTransactions:
		req.TransactionID = w.UnsafeNullableString()
	}
	req.Acks, req.TimeoutMillis = w.Int16(), w.Int32()
	for topics := w.arrayLen(); topics > 0 && w.Ok(); topics-- {
		name := w.topic()
		for partitions := w.arrayLen(); partitions > 0 && w.Ok(); partitions-- {
			name.Index = w.Int32()
			visit(name, w.records())
			w.noTags()
		}
		w.noTags()
	}
	w.noTags()
	return w.Complete()
}

// WalkProduceResponse is DecodeResponse for a Produce response, whose version must be set. It gives each partition's
// entry to visit, in order, or none if the response is malformed. It may leave resp.Topics empty, but not if the response
// names Brokers, so one whose addresses are rewritten can be encoded again.
func WalkProduceResponse(frame []byte, resp *kmsg.ProduceResponse, visit func(ProducePartition, kmsg.ProduceResponseTopicPartition)) error {
	if len(frame) >= 8 {
		w := produceWalker{Reader: kbin.Reader{Src: skipTags(frame[8:], resp.IsFlexible())}, version: resp.Version, flexible: resp.IsFlexible()}
		if trial := w; trial.response(resp, nil) {
			w.response(resp, visit)
			return nil
		}
	}
	if err := DecodeResponse(frame, resp); err != nil {
		return err
	}
	for _, t := range resp.Topics {
		for _, entry := range t.Partitions {
			visit(ProducePartition{t.Topic, t.TopicID, entry.Partition}, entry)
		}
	}
	return nil
}

// produceWalker reads the fields of a Produce request or response. It fails at a tagged field.
type produceWalker struct {
	kbin.Reader
	version  int16
	flexible bool
}

// response reports whether the response is whole, and has no record errors, error messages or tagged fields. Each
// partition's entry then has the same length. Visit may be nil.
func (w *produceWalker) response(resp *kmsg.ProduceResponse, visit func(ProducePartition, kmsg.ProduceResponseTopicPartition)) bool {
	const (
		errorCodeAt, baseOffsetAt, appendTimeAt, startOffsetAt, recordErrorsAt = 4, 6, 14, 22, 30

		firstWithThrottle, firstWithAppendTime, firstWithStartOffset, firstWithRecordErrors = 1, 2, 5, 8
	)
	numbers, rest := appendTimeAt, ""
	switch {
	case w.flexible:
		numbers, rest = recordErrorsAt, "\x01\x00\x00" // an empty array, a null string and no tags
	case w.version >= firstWithRecordErrors:
		numbers, rest = recordErrorsAt, "\x00\x00\x00\x00\xff\xff" // an empty array and a null string
	case w.version >= firstWithStartOffset:
		numbers = recordErrorsAt
	case w.version >= firstWithAppendTime:
		numbers = startOffsetAt
	}
	entry := kmsg.NewProduceResponseTopicPartition()
	for topics := w.arrayLen(); topics > 0 && w.Ok(); topics-- {
		name := w.topic()
		for range w.arrayLen() {
			b := w.Span(numbers + len(rest))
			if visit == nil {
				if !w.Ok() || string(b[numbers:]) != rest {
					return false
				}
				continue
			}
			name.Index = int32(binary.BigEndian.Uint32(b))
			entry.Partition, entry.ErrorCode = name.Index, int16(binary.BigEndian.Uint16(b[errorCodeAt:]))
			entry.BaseOffset = int64(binary.BigEndian.Uint64(b[baseOffsetAt:]))
			if numbers > appendTimeAt {
				entry.LogAppendTime = int64(binary.BigEndian.Uint64(b[appendTimeAt:]))
			}
			if numbers > startOffsetAt {
				entry.LogStartOffset = int64(binary.BigEndian.Uint64(b[startOffsetAt:]))
			}
			visit(name, entry)
		}
		w.noTags()
	}
	if w.version >= firstWithThrottle {
		resp.ThrottleMillis = w.Int32()
	}
	w.noTags()
	return w.Ok()
}

func (w *produceWalker) arrayLen() int32 {
	if w.flexible {
		return w.CompactArrayLen()
	}
	return w.ArrayLen()
}

func (w *produceWalker) topic() (name ProducePartition) {
	switch {
	case ProduceHasTopicIDs(w.version):
		name.TopicID = w.Uuid()
	case w.flexible:
		name.Topic = w.UnsafeCompactString()
	default:
		name.Topic = w.UnsafeString()
	}
	return name
}

func (w *produceWalker) records() []byte {
	if w.flexible {
		return w.CompactNullableBytes()
	}
	return w.NullableBytes()
}

func (w *produceWalker) noTags() {
	if w.flexible && w.Uvarint() != 0 {
		w.Span(-1)
	}
}
