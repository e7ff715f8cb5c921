package observe

import (
	"sync"
	"sync/atomic"
	"time"
)

// A limit on the size of requests is suspected when a broker has closed suspectClosings connections in a row on requests
// of at least smallestSuspectRequest bytes, which is below any limit seen in practice.
const (
	suspectClosings        = 3
	smallestSuspectRequest = 16 << 10
)

// Closing is a connection that a broker closed in place of responding to a Produce request.
type Closing struct {
	Version int16
	Bytes   int
	// RejectsOldProduce is true if the broker is known to have dropped Produce v0 to v2.
	RejectsOldProduce bool
	// AfterOversizedAcks0 is true if the connection has carried a batch that ClosesConnection.
	AfterOversizedAcks0 bool
	OpenedAt, ClosedAt  time.Time
}

// ClosesConnection reports whether the batch went to the broker with acks=0 and over its topic's limit. With no response to put
// the error in, the broker closes the connection.
func (b *Batch) ClosesConnection() bool {
	return b.Acks == 0 && b.Outcome == Flagged && (!b.OverOperatorLimitOnly || b.Bytes > b.TopicLimit) && !b.OverRequestLimit()
}

// Closings works out why brokers close connections, since they give no error. It is safe for concurrent use, and the
// zero value is ready.
type Closings struct {
	// smallest is the smallest request that was closed on since one as large last got a response, or 0.
	smallest atomic.Int64

	mu     sync.Mutex // guards the rest
	count  int
	lastAt time.Time
}

// Responded notes that a broker responded to a Produce request of this size.
func (s *Closings) Responded(bytes int) {
	if smallest := s.smallest.Load(); smallest > 0 && int64(bytes) >= smallest {
		s.smallest.Store(0)
	}
}

// Explain notes a closing and returns its likely cause: LegacyProduce, RequestTooLarge, or else BrokerClosed.
func (s *Closings) Explain(c Closing) Fault {
	const firstOnKafka4 = 3
	switch {
	case c.Version < firstOnKafka4 && c.RejectsOldProduce:
		return LegacyProduce
	case c.AfterOversizedAcks0, c.Bytes < smallestSuspectRequest:
		return BrokerClosed
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	smallest := s.smallest.Load()
	if smallest == 0 {
		s.count, smallest = 0, int64(c.Bytes)
	}
	// Connections that were open at the last closing do not count: a broker that dies closes them all.
	if s.count == 0 || !c.OpenedAt.Before(s.lastAt) {
		s.count, s.lastAt = s.count+1, c.ClosedAt
	}
	if s.smallest.Store(min(smallest, int64(c.Bytes))); s.count < suspectClosings {
		return BrokerClosed
	}
	return RequestTooLarge
}

// TooLarge returns the smallest request size that is suspected, and how many closings show it. Both are 0 if none is.
func (s *Closings) TooLarge() (bytes, closings int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if bytes = int(s.smallest.Load()); bytes == 0 || s.count < suspectClosings {
		return 0, 0
	}
	return bytes, s.count
}
