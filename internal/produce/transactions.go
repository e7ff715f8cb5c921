package produce

import (
	"strings"
	"sync"
	"time"

	"github.com/batchfit/batchfit/protocol"
)

// transactions keeps a producer's pieces from reaching a broker after its EndTxn, which goes to the coordinator on
// another connection. Before KIP-890, such a piece is committed with the next transaction, and KafkaJS gives a request
// up without closing its connection.
type transactions struct {
	mu   sync.Mutex // guards the map and its values
	open map[transactionKey]*transaction
}

type transactionKey struct {
	transactionalID string
	producerID      int64
}

// transaction exists while the proxy holds Produce or EndTxn requests of a producer. They are numbered as they are read.
type transaction struct {
	all             *transactions
	key             transactionKey
	joined, members int
	// endedAt is the number of the latest EndTxn. Sends counts the Produce requests in flight that the proxy made.
	endedAt, sends int
}

// member is a request's place in a transaction. The zero value, for any other request, is never ended.
type member struct {
	*transaction
	number int
}

// DecodeEndTxn makes an EndTxn request stop its producer's deliveries, and wait for their sends.
func (s *Shared) DecodeEndTxn(r *Request, header protocol.RequestHeader, now time.Time) {
	req := protocol.DecodeEndTxn(r.Frame.B, header)
	r.ReadAt, r.transaction = now, s.transactions.join(req.TransactionalID, req.ProducerID)
}

func (all *transactions) join(transactionalID string, producerID int64) member {
	all.mu.Lock()
	defer all.mu.Unlock()
	t := all.open[transactionKey{transactionalID, producerID}]
	if t == nil {
		if t = (&transaction{all: all, key: transactionKey{strings.Clone(transactionalID), producerID}}); all.open == nil {
			all.open = map[transactionKey]*transaction{}
		}
		all.open[t.key] = t
	}
	t.joined, t.members = t.joined+1, t.members+1
	return member{t, t.joined}
}

func (m member) locked(change func()) {
	if m.transaction != nil {
		m.all.mu.Lock()
		defer m.all.mu.Unlock()
		change()
	}
}

func (m member) leave() {
	m.locked(func() {
		if m.members--; m.members == 0 {
			delete(m.all.open, m.key)
		}
	})
}

// end ends the requests that were read before this EndTxn, and reports whether none of their sends is in flight.
func (m member) end() (quiet bool) {
	m.locked(func() { m.endedAt, quiet = max(m.endedAt, m.number), m.sends == 0 })
	return quiet
}

func (m member) ended() (ended bool) {
	m.locked(func() { ended = m.number < m.endedAt })
	return ended
}

// sending counts a send until sent is called, and fails if the transaction has ended.
func (m member) sending() bool {
	ended := false
	m.locked(func() {
		if ended = m.number < m.endedAt; !ended {
			m.sends++
		}
	})
	return !ended
}

func (m member) sent() { m.locked(func() { m.sends-- }) }
