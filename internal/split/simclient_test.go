package split_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/split"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// simClient is an idempotent producer.
type simClient struct {
	*world
	maxInFlight int
	codec       int8
	// noiseMask is 0 if the values compress well.
	noiseMask byte
	// renewsTimestamps is KafkaJS's way to retry.
	renewsTimestamps bool
	// reusesSequences gives a failed batch's numbers to the next, as franz-go, KafkaJS and older Java do.
	// Otherwise a failure starts a new epoch.
	reusesSequences bool
	// alwaysOversized leaves out batches that any of the first limits would fit.
	alwaysOversized bool
	// evenSizes makes the pieces of different batches share their ranges.
	evenSizes bool
	// distinctTimestamps gives each record a millisecond of its own, as against each batch.
	distinctTimestamps bool

	conn        *simConn
	batchesLeft int
	made        uint32
	epoch       int16
	sequence    int32
	// Of all the batches made, unanswered have no final answer, and sent are on the connection.
	all, pending, sent []*k.Batch
	// retrying is true from an error until all that was in flight has been answered.
	retrying     bool
	acknowledged [][]byte
}

// start stores one batch, since a broker takes any sequence from a producer that it does not know.
func (c *simClient) start() {
	first := c.newBatch(1)
	c.log.Append(first.Encode(), math.MaxInt)
	c.acknowledged = k.Values(first.Records)
	c.reconnect()
}

func (c *simClient) done() bool { return c.batchesLeft == 0 && len(c.pending) == 0 }

func (c *simClient) reconnect() { c.conn, c.sent, c.retrying = c.proxy.connect(true), nil, false }

func (c *simClient) newBatch(count int) *k.Batch {
	b := &k.Batch{Magic: 2, Codec: c.codec, Records: make([]k.Record, count)}
	for i := range b.Records {
		c.made++
		size := 16
		if !c.evenSizes {
			size = 11 + c.IntN(6)
		}
		value := binary.BigEndian.AppendUint32(nil, c.made<<8)
		for len(value) < size {
			value = append(value, byte(c.Uint32())&c.noiseMask)
		}
		if c.distinctTimestamps {
			c.clock = c.clock.Add(time.Millisecond)
		}
		b.Records[i] = k.Record{Value: value, Timestamp: c.clock.UnixMilli()}
	}
	c.number(b)
	c.all = append(c.all, b)
	return b
}

func (c *simClient) number(b *k.Batch) {
	b.Producer = &k.Producer{ID: 1, Epoch: c.epoch, Sequence: c.sequence}
	c.sequence = (c.sequence + int32(len(b.Records))) & math.MaxInt32
}

func (c *simClient) step() error {
	if len(c.conn.responses) > 0 && c.IntN(3) > 0 {
		return c.receive()
	}
	if c.retrying = c.retrying && len(c.sent) > 0; c.retrying || len(c.sent) == c.maxInFlight {
		return nil
	}
	i := slices.IndexFunc(c.pending, func(b *k.Batch) bool { return !slices.Contains(c.sent, b) })
	if i < 0 {
		if c.batchesLeft == 0 || len(c.pending) > 0 && len(c.all)-slices.Index(c.all, c.pending[0]) >= c.maxInFlight {
			return nil
		}
		count := 12 + c.IntN(25)
		if !c.alwaysOversized && c.IntN(2) == 0 {
			count = 1 + c.IntN(3)
		}
		i, c.pending, c.batchesLeft = len(c.pending), append(c.pending, c.newBatch(count)), c.batchesLeft-1
	}
	b := c.pending[i]
	for j := range b.Records {
		if c.renewsTimestamps {
			b.Records[j].Timestamp = c.clock.UnixMilli()
		}
	}
	c.sent, c.conn.inbox = append(c.sent, b), append(c.conn.inbox, batchOf(b.Encode(), c.clock))
	c.conn.inbox[len(c.conn.inbox)-1].Compression.Codec = c.compress
	return nil
}

func (c *simClient) receive() error {
	b, response := c.sent[0], c.conn.responses[0]
	c.sent, c.conn.responses = c.sent[1:], c.conn.responses[1:]
	c.note("client: %s", described{b.Encode(), response})
	switch code := response.ErrorCode; {
	case code == 0:
		c.pending = slices.DeleteFunc(c.pending, func(other *k.Batch) bool { return other == b })
		return c.checkAcknowledgement(b, response)
	case kerr.IsRetriable(kerr.ErrorForCode(code)):
		c.retrying = true
	case c.exact:
		return fmt.Errorf("the client got %w", kerr.ErrorForCode(code))
	case b != c.pending[0]:
		c.retrying = true
	case split.OutOfOrder(code) || code == kerr.InvalidProducerEpoch.Code:
		if c.reusesSequences && c.IntN(2) == 0 { // KafkaJS tries the same again
			c.retrying = true
			break
		}
		c.epoch++
		c.renumberFrom(0)
	default:
		c.giveUp()
	}
	return nil
}

func (c *simClient) checkAcknowledgement(b *k.Batch, response split.Response) error {
	values := k.Values(b.Records)
	if !c.holds(values) && !c.brokerMistook(b) {
		return fmt.Errorf("a false acknowledgement of %s", described{b.Encode(), response})
	}
	if at := int(response.BaseOffset); c.exact && !slices.Contains(c.faults, proxyKilled) && !bytes.Equal(c.log.Records[at].Value, values[0]) {
		return fmt.Errorf("a wrong offset for %s", described{b.Encode(), response})
	}
	// Batches behind a retried one can be acknowledged before it.
	c.acknowledged = append(c.acknowledged, values...)
	slices.SortFunc(c.acknowledged, bytes.Compare)
	return nil
}

// giveUp fails the oldest batch.
func (c *simClient) giveUp() {
	if len(c.pending) == 0 {
		return
	}
	failed := c.pending[0]
	c.pending = c.pending[1:]
	if c.reusesSequences {
		c.renumberFrom(failed.Producer.Sequence)
	} else {
		c.epoch++
		c.renumberFrom(0)
	}
}

func (c *simClient) renumberFrom(sequence int32) {
	c.sequence = sequence
	for _, b := range c.pending {
		c.number(b)
	}
	c.reconnect()
}

// impersonate sends other records under the numbers of the producer's batches.
func (c *simClient) impersonate(conn *simConn) {
	for _, b := range c.pending {
		forged := *b
		forged.Records = slices.Clone(b.Records)
		for i, r := range forged.Records {
			forged.Records[i] = k.Record{Value: slices.Concat([]byte{0xff}, r.Value[1:]), Timestamp: 1}
		}
		conn.inbox = append(conn.inbox, batchOf(forged.Encode(), c.clock))
	}
}
