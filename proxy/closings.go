package proxy

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/observe"
)

const maxWarnedClients = 1000

// closings finds out why a broker closes connections, which it does without a word.
type closings struct {
	// smallest is the smallest request that was closed on since one as large was last answered, or 0.
	smallest atomic.Int64

	mu     sync.Mutex // guards the rest
	count  int
	lastAt time.Time
	warned map[string]bool // the ids of the clients known to be too old
}

// lostProduce describes the Produce request on which a broker closed a connection.
type lostProduce struct {
	version int16
	bytes   int
}

// responded notes that the broker took a Produce request of this size.
func (s *closings) responded(bytes int) {
	if smallest := s.smallest.Load(); smallest > 0 && int64(bytes) >= smallest {
		s.smallest.Store(0)
	}
}

// suspectsSize notes a closing, and returns the size to blame, or 0. Connections that were open at the last
// closing do not count: a broker that dies closes them all.
func (s *closings) suspectsSize(bytes int, openedAt time.Time) (times int, smallest int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if smallest = s.smallest.Load(); smallest == 0 {
		s.count, smallest = 0, int64(bytes)
	}
	if s.count == 0 || openedAt.After(s.lastAt) {
		s.count, s.lastAt = s.count+1, time.Now()
	}
	smallest = min(smallest, int64(bytes))
	if s.smallest.Store(smallest); s.count < observe.SuspectClosings {
		return 0, 0
	}
	return s.count, smallest
}

// isNews reports whether a client has not been warned about yet.
func (s *closings) isNews(clientID string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if clientID = observe.Text(clientID); s.warned[clientID] || len(s.warned) >= maxWarnedClients {
		return false
	}
	if s.warned == nil {
		s.warned = map[string]bool{}
	}
	s.warned[clientID] = true
	return true
}

// explainClosing reports the likely reason why the broker closed on a Produce request, if there is one.
func (c *conn) explainClosing(lost lostProduce) (explained bool) {
	p, clientID := c.proxy, *c.clientID.Load()
	if lost.version < bridgeVersion && p.cluster.RejectsOldProduce() {
		p.metrics.Fault(observe.LegacyProduce)
		if p.closings.isNews(clientID) {
			p.log.Warn().Str("fault", string(observe.LegacyProduce)).Str("client", c.peer).Str("client_id", observe.Text(clientID)).
				Int16("produce_version", lost.version).
				Msg("this client can write nothing: Kafka 4 closes the connection on Produce v0 to v2; run batchfit with --bridge, or upgrade the client to Kafka 0.11 or later")
		}
		return true
	}
	if lost.bytes < observe.SmallestSuspectRequest {
		return false
	}
	times, smallest := p.closings.suspectsSize(lost.bytes, c.openedAt)
	if smallest > 0 {
		p.diagnosis.RequestsRejected(observe.Client{ID: clientID, Host: c.peerHost}, times, int(smallest), time.Now())
		c.report(observe.RequestTooLarge, fmt.Errorf("the broker keeps closing the connection on %s requests of %d bytes or more; "+
			"it likely limits their size (socket.request.max.bytes, or 1046528 on Event Hubs), so set --max-request-size to that limit", kmsg.Produce.Name(), smallest))
	}
	return smallest > 0
}
