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
	epoch           int16 // so that a fenced producer stops nothing of its successor's
}

// transaction exists while the proxy holds Produce or EndTxn requests of a producer.
type transaction struct {
	all *transactions
	key transactionKey
	// Each request gets the next number when it is read. Members counts those that the proxy still holds.
	joined, members int
	// lastEndTxn is the number of the latest EndTxn. Sends counts the requests in flight that it has to wait for.
	lastEndTxn, sends int
}

// transactionRef is a request's transaction and its number there. The zero value, for any other request, never ends.
type transactionRef struct {
	*transaction
	number int
}

// DecodeEndTxn makes an EndTxn request stop its producer's deliveries, and wait for their sends.
func (s *Shared) DecodeEndTxn(r *Request, header protocol.RequestHeader, now time.Time) {
	req := protocol.DecodeEndTxn(r.Frame.B, header)
	r.ReadAt, r.transaction = now, s.transactions.join(transactionKey{req.TransactionalID, req.ProducerID, req.ProducerEpoch})
}

func (all *transactions) join(key transactionKey) transactionRef {
	all.mu.Lock()
	defer all.mu.Unlock()
	t := all.open[key]
	if t == nil {
		if all.open == nil {
			all.open = map[transactionKey]*transaction{}
		}
		key.transactionalID = strings.Clone(key.transactionalID) // it points into a frame
		t = &transaction{all: all, key: key}
		all.open[key] = t
	}
	t.joined, t.members = t.joined+1, t.members+1
	return transactionRef{t, t.joined}
}

func (m transactionRef) locked(change func()) {
	if m.transaction != nil {
		m.all.mu.Lock()
		defer m.all.mu.Unlock()
		change()
	}
}

func (m transactionRef) leave() {
	m.locked(func() {
		if m.members--; m.members == 0 {
			delete(m.all.open, m.key)
		}
	})
}

// end ends the requests that were read before this EndTxn, and reports whether none of their sends is in flight.
func (m transactionRef) end() (quiet bool) {
	m.locked(func() { m.lastEndTxn, quiet = max(m.lastEndTxn, m.number), m.sends == 0 })
	return quiet
}

func (m transactionRef) ended() (ended bool) {
	m.locked(func() { ended = m.number < m.lastEndTxn })
	return ended
}

// sending counts a send until sent is called, and fails if the transaction has ended.
func (m transactionRef) sending() bool {
	ended := false
	m.locked(func() {
		if ended = m.number < m.lastEndTxn; !ended {
			m.sends++
		}
	})
	return !ended
}

func (m transactionRef) sent() { m.locked(func() { m.sends-- }) }
