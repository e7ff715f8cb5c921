package kafkatest

import (
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// duplicateWindow is how many of a producer's batches a broker remembers for each partition.
const duplicateWindow = 5

// Log models one partition of a broker: the size check, and the rules for idempotent producers.
type Log struct {
	// StrictStart makes a producer without state start at sequence 0, as before Kafka 2.5.
	StrictStart bool
	// AppendTime, if not 0, makes it a LogAppendTime topic with that clock.
	AppendTime int64
	// NoEcho leaves the stored batch's timestamp out of the response to a duplicate, as Redpanda does.
	NoEcho bool

	Records []Record
	// open holds the first offset of each producer's open transaction.
	open map[int64]int64
	// Sizes holds the size of each stored batch.
	Sizes     []int
	producers map[int64]*producerState
}

type producerState struct {
	epoch  int16
	recent []storedBatch
}

type storedBatch struct {
	first, next       int32
	offset, timestamp int64
}

// Rejection returns a response with an error.
func Rejection(err *kerr.Error) Response {
	a := kmsg.NewProduceResponseTopicPartition()
	a.ErrorCode, a.BaseOffset = err.Code, -1
	return a
}

// Append stores a batch if a broker with that limit would.
func (l *Log) Append(data []byte, limit int) Response {
	if len(data) > limit {
		return Rejection(kerr.MessageTooLarge)
	}
	b, err := Decode(data)
	if err != nil {
		return Rejection(kerr.CorruptMessage)
	}
	a := kmsg.NewProduceResponseTopicPartition()
	a.BaseOffset, a.LogStartOffset = int64(len(l.Records)), 0
	if l.AppendTime != 0 {
		a.LogAppendTime = l.AppendTime
	}
	if p := b.Producer; p != nil {
		stored := storedBatch{first: p.Sequence, next: int32((int64(p.Sequence) + int64(len(b.Records))) % (1 << 31)), offset: a.BaseOffset}
		for _, r := range b.Records {
			stored.timestamp = max(stored.timestamp, r.Timestamp)
		}
		if l.AppendTime != 0 {
			stored.timestamp = l.AppendTime
		}
		if earlier, ok := l.duplicateOf(p, stored); ok {
			if a.BaseOffset = earlier.offset; !l.NoEcho {
				a.LogAppendTime = earlier.timestamp
			}
			return a
		}
		if err := l.admit(p, stored); err != nil {
			return Rejection(err)
		}
		if _, begun := l.open[p.ID]; p.Transactional && !begun {
			if l.open == nil {
				l.open = map[int64]int64{}
			}
			l.open[p.ID] = a.BaseOffset
		}
	}
	l.Records, l.Sizes = append(l.Records, b.Records...), append(l.Sizes, len(data))
	return a
}

// duplicateOf goes by the exact range, never by content.
func (l *Log) duplicateOf(p *Producer, batch storedBatch) (storedBatch, bool) {
	if state := l.producers[p.ID]; state != nil && state.epoch == p.Epoch {
		for _, earlier := range state.recent {
			if earlier.first == batch.first && earlier.next == batch.next {
				return earlier, true
			}
		}
	}
	return storedBatch{}, false
}

func (l *Log) admit(p *Producer, batch storedBatch) *kerr.Error {
	state := l.producers[p.ID]
	switch {
	case state == nil && l.StrictStart && p.Sequence != 0:
		return kerr.UnknownProducerID
	case state == nil:
	case p.Epoch < state.epoch:
		return kerr.InvalidProducerEpoch
	case p.Epoch > state.epoch && p.Sequence != 0, p.Epoch == state.epoch && p.Sequence != state.recent[len(state.recent)-1].next:
		return kerr.OutOfOrderSequenceNumber
	}
	if state == nil || p.Epoch > state.epoch {
		state = &producerState{epoch: p.Epoch}
		if l.producers == nil {
			l.producers = map[int64]*producerState{}
		}
		l.producers[p.ID] = state
	}
	state.recent = append(state.recent[max(len(state.recent)+1-duplicateWindow, 0):], batch)
	return nil
}

// EndTransaction appends a producer's marker, as a record with no value. Its epoch stays, as before KIP-890.
func (l *Log) EndTransaction(producerID int64) {
	if _, begun := l.open[producerID]; begun {
		l.Records = append(l.Records, Record{})
		delete(l.open, producerID)
	}
}

// End returns the log end offset, or for read_committed the last stable offset.
func (l *Log) End(readCommitted bool) int64 {
	end := int64(len(l.Records))
	for _, first := range l.open {
		if readCommitted {
			end = min(end, first)
		}
	}
	return end
}

// Restart leaves each producer only its last batch, which is all that a broker's snapshot holds.
func (l *Log) Restart() {
	for _, state := range l.producers {
		state.recent = state.recent[len(state.recent)-1:]
	}
}

// ExpireProducers drops the state of producers whose last batch has a timestamp before a time, unless a transaction is open.
func (l *Log) ExpireProducers(before int64) {
	for id, state := range l.producers {
		if _, open := l.open[id]; !open && state.recent[len(state.recent)-1].timestamp < before {
			delete(l.producers, id)
		}
	}
}

// ForgetProducers drops the state of all producers.
func (l *Log) ForgetProducers() { l.producers = nil }
