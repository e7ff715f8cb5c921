package produce_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// simClient is a producer.
type simClient struct {
	*world
	version, acks             int16
	timeout                   time.Duration
	idempotent, transactional bool
	maxInFlight               int
	codec                     int8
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
	// backfills makes stretches of records an hour old.
	backfills, lags bool

	conn         *simConn
	inFlight     []*simRequest
	streams      []*stream
	lastID       int32
	made         uint32
	backoffUntil time.Time
}

// stream is what the client writes to one partition.
type stream struct {
	at          int // in partitions
	batchesLeft int
	epoch       int16
	sequence    int32
	// Of all the batches made, pending have no final response, and sent are on the connection.
	all, pending, sent, givenUp []*k.Batch
	wasSent                     map[*k.Batch]bool
	// retrying is true from an error until all that was in flight has its response.
	retrying     bool
	acknowledged [][]byte
	// inexact holds the batches that the proxy has counted as told an inexact offset.
	inexact map[*k.Batch]bool
	// forgotten holds the batches that were pending, with records of a later one stored, when the broker restarted.
	forgotten []*k.Batch
}

func (s *stream) noteRestart(log *simLog) {
	for _, b := range s.pending {
		if next := slices.Index(s.all, b) + 1; next < len(s.all) && log.holds(s.all[next].Records[:1]) {
			s.forgotten = append(s.forgotten, b)
		}
	}
}

// simRequest is a request of the client.
type simRequest struct {
	id      int32
	key     kmsg.Key
	frame   []byte
	batches map[int]*sentBatch // by their place in partitions

	readAt, sentAt time.Time
	acks0          bool // the broker was sent it so
	// ends are the requests that the proxy held when it read this EndTxn. Those are ended once the broker has it.
	ends  []*simRequest
	epoch int16
	ended bool
}

// sentBatch is a batch as it was sent once.
type sentBatch struct {
	k.Batch
	of      *k.Batch
	data    []byte
	isRetry bool
}

// start stores one batch in each partition, since a broker accepts any sequence from a producer that it does not know.
func (c *simClient) start(streams int) {
	for at := range streams {
		s := &stream{at: at, wasSent: map[*k.Batch]bool{}, inexact: map[*k.Batch]bool{}, batchesLeft: 2 + (2+c.IntN(8))/streams}
		if !c.strictStart && c.IntN(4) == 0 {
			s.sequence = math.MaxInt32 - int32(c.IntN(100))
		}
		log := &simLog{Log: c.broker.newLog(), unsplit: map[batchRange][]string{}}
		first := c.newBatch(s, 1)
		log.Append(first.Encode(), math.MaxInt)
		s.acknowledged, c.streams, c.broker.logs = k.Values(first.Records), append(c.streams, s), append(c.broker.logs, log)
	}
	c.reconnect()
}

func (c *simClient) done() bool {
	return !slices.ContainsFunc(c.streams, func(s *stream) bool { return s.batchesLeft+len(s.pending) > 0 })
}

func (c *simClient) reconnect() {
	c.lastID++
	c.conn, c.inFlight = c.connect(true), nil
	for _, s := range c.streams {
		s.sent, s.retrying = nil, false
	}
}

func (c *simClient) newBatch(s *stream, count int) *k.Batch {
	b := &k.Batch{Magic: int8(min(max(c.version-1, 0), 2)), Codec: c.codec, Records: make([]k.Record, count)}
	for i := range b.Records {
		c.made++
		size := 16
		if !c.evenSizes {
			size = 11 + c.IntN(6)
		}
		if c.offloads { // the large ones fit under some limits, and not under others
			size = 7*size + c.IntN(8)/7*(250+c.IntN(900))
		}
		value := binary.BigEndian.AppendUint32(nil, c.made<<8)
		for len(value) < size {
			value = append(value, byte(c.Uint32())&c.noiseMask)
		}
		if c.distinctTimestamps {
			c.clock = c.clock.Add(time.Millisecond)
		}
		b.Records[i] = k.Record{Value: value, Timestamp: c.clock.UnixMilli()}
		if c.lags = c.backfills && c.lags != (c.IntN(20) == 0); c.lags {
			b.Records[i].Timestamp -= time.Hour.Milliseconds()
		}
	}
	c.number(s, b)
	s.all = append(s.all, b)
	return b
}

func (c *simClient) number(s *stream, b *k.Batch) {
	if c.idempotent {
		b.Producer = &k.Producer{ID: 1, Epoch: s.epoch, Sequence: s.sequence, Transactional: c.transactional}
		s.sequence = (s.sequence + int32(len(b.Records))) & math.MaxInt32
	}
}

// steps appends what the client can do next.
func (c *simClient) steps(enabled []func()) []func() {
	switch {
	case len(c.conn.toClient) > 0:
		enabled = append(enabled, c.receive)
	case c.conn.closed && !c.done():
		return append(enabled, c.reconnect)
	case c.done() && !c.conn.clientClosed:
		return append(enabled, func() { c.conn.clientClosed = true })
	}
	if len(c.inFlight) < c.maxInFlight && !c.clock.Before(c.backoffUntil) && slices.ContainsFunc(c.streams, c.canSend) {
		enabled = append(enabled, c.send)
	}
	return enabled
}

func (c *simClient) canSend(s *stream) bool {
	if s.retrying = s.retrying && len(s.sent) > 0; s.retrying {
		return false
	}
	return len(s.sent) < len(s.pending) || s.batchesLeft > 0 && (len(s.pending) == 0 || len(s.all)-slices.Index(s.all, s.pending[0]) < c.maxInFlight)
}

func (c *simClient) send() {
	if c.IntN(10) == 0 {
		c.inFlight = append(c.inFlight, c.request(c.conn, kmsg.NewPtrHeartbeatRequest(), nil))
		return
	}
	batches := map[int]*k.Batch{}
	for _, s := range c.streams {
		if c.canSend(s) && c.IntN(4) > 0 {
			batches[s.at] = c.nextBatch(s)
		}
	}
	if len(batches) == 0 {
		return
	}
	if r := c.produce(c.conn, batches); c.acks != 0 {
		c.inFlight = append(c.inFlight, r)
		return
	}
	for _, s := range c.streams {
		s.pending, s.sent = nil, nil
	}
}

func (c *simClient) nextBatch(s *stream) *k.Batch {
	i := slices.IndexFunc(s.pending, func(b *k.Batch) bool { return !slices.Contains(s.sent, b) })
	if i < 0 {
		count := 12 + c.IntN(25)
		if !c.alwaysOversized && c.IntN(3) > 0 {
			count = 1 + c.IntN([]int{3, 6}[c.IntN(2)])
		}
		i, s.pending, s.batchesLeft = len(s.pending), append(s.pending, c.newBatch(s, count)), s.batchesLeft-1
	}
	b := s.pending[i]
	for j := 0; c.renewsTimestamps && j < len(b.Records); j++ {
		b.Records[j].Timestamp = c.clock.UnixMilli()
	}
	s.sent = append(s.sent, b)
	return b
}

func (c *simClient) produce(conn *simConn, batches map[int]*k.Batch) *simRequest {
	req := &kmsg.ProduceRequest{Version: c.version, Acks: c.acks, TimeoutMillis: int32(c.timeout.Milliseconds())}
	if c.transactional {
		req.TransactionID = new("txn")
	}
	sent := map[int]*sentBatch{}
	for at, p := range partitions {
		if batches[at] == nil {
			continue
		}
		sent[at] = &sentBatch{*batches[at], batches[at], batches[at].Encode(), c.streams[at].wasSent[batches[at]]}
		c.streams[at].wasSent[batches[at]] = true
		if len(req.Topics) == 0 || req.Topics[len(req.Topics)-1].Topic != p.topic {
			req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{Topic: p.topic, TopicID: topicID(p.topic)})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.ProduceRequestTopicPartition{Partition: p.index, Records: sent[at].data})
		c.note(func() string {
			return fmt.Sprint("client sends: ", conn, " ", describe(at, sent[at].data, k.Response{}))
		})
	}
	r := c.request(conn, req, sent)
	if first := sent[slices.Min(slices.Collect(maps.Keys(sent)))]; c.transactional {
		r.epoch = first.Producer.Epoch
	}
	return r
}

func (c *simClient) request(conn *simConn, req kmsg.Request, batches map[int]*sentBatch) *simRequest {
	c.lastID++
	r := &simRequest{id: c.lastID, key: kmsg.Key(req.Key()), frame: requestFrame(req, c.lastID), batches: batches}
	conn.toProxy = append(conn.toProxy, r)
	return r
}

func (c *simClient) receive() {
	conn, r, frame := c.conn, c.inFlight[0], c.conn.toClient[0]
	c.inFlight, conn.toClient = c.inFlight[1:], conn.toClient[1:]
	if c.require(int32(binary.BigEndian.Uint32(frame[4:])) == r.id, "responses come out of order"); r.key != kmsg.Produce {
		return
	}
	resp, entries := kmsg.ProduceResponse{Version: c.version}, 0
	c.require(protocol.DecodeResponse(frame, &resp) == nil, "a response is malformed")
	for _, t := range resp.Topics {
		for _, entry := range t.Partitions {
			at := partitionAt(t.Topic, t.TopicID, entry.Partition)
			c.note(func() string { return fmt.Sprint("client gets: ", describe(at, r.batches[at].data, entry)) })
			if entries++; c.conn == conn {
				c.take(c.streams[at], r.batches[at].of, entry)
			}
		}
	}
	c.require(entries == len(r.batches), "a partition is left out of a response")
}

func (c *simClient) take(s *stream, b *k.Batch, resp k.Response) {
	s.sent = s.sent[1:]
	switch code := resp.ErrorCode; {
	case code == 0:
		s.pending = slices.DeleteFunc(s.pending, func(other *k.Batch) bool { return other == b })
		log, at := c.broker.logs[s.at], int(resp.BaseOffset)
		c.require(log.holds(b.Records) || log.mistook(b), "an acknowledgement is false")
		c.require(c.guarantee == honest || s.inexact[b] || at < len(log.Records) && bytes.Equal(log.Records[at].Value, b.Records[0].Value), "an offset is wrong")
		s.acknowledged = append(s.acknowledged, k.Values(b.Records)...)
	case errcode.Retriable(code):
		c.require(c.guarantee != noRetry, "the client has to retry")
		if s.retrying = true; c.conn.store != nil && c.clock.Before(c.conn.store.stalledUntil) || c.clock.Before(c.offload.downUntil) {
			c.backoffUntil = c.clock.Add(time.Second) // other errors pass at once, and a prompt retry meets more races
		}
	case !c.idempotent: // checkObservation decides whether it may fail
		s.pending = slices.DeleteFunc(s.pending, func(other *k.Batch) bool { return other == b })
	case c.guarantee != honest && c.renewsTimestamps && c.lives > 1 && len(c.broker.logs[s.at].unsplit[batchRange{*b.Producer, len(b.Records)}]) > 0:
		c.guarantee = honest // another process sent it unsplit, with other timestamps, and left no entry
		s.retrying = true
	case c.guarantee != honest && errcode.OutOfOrder(code) && slices.Contains(s.forgotten, b):
		c.guarantee, s.retrying = honest, true // as without a proxy
	case c.guarantee != honest:
		c.require(false, "the client got "+observe.ErrorName(code))
	case b != s.pending[0]:
		s.retrying = true
	case errcode.OutOfOrder(code) || code == kerr.InvalidProducerEpoch.Code:
		if s.retrying = c.reusesSequences && c.IntN(2) == 0; !s.retrying { // KafkaJS tries the same again
			s.epoch++
			c.renumberFrom(s, 0)
		}
	default:
		c.giveUp(s)
	}
}

// checkObservation holds what the proxy reports of a batch against the log.
func (c *simClient) checkObservation(at int, b *sentBatch, o *observe.Batch, sentAcks0 bool) {
	log, s := c.broker.logs[at], c.streams[at]
	c.note(func() string {
		return fmt.Sprint("    observed: ", o.Outcome, " ", o.Cause, " ", describe(at, b.data, k.Response{ErrorCode: o.Error}))
	})
	switch s.inexact[b.of] = s.inexact[b.of] || o.Interleaved; {
	case o.NoResponse:
		c.require(c.guarantee != noRetry || c.broker.rejectedAcks0, "a batch is abandoned")
	case o.Error == 0:
		c.require(sentAcks0 || log.holds(b.Records) || log.mistook(&b.Batch), "a batch that is not stored is reported as stored")
		if c.acks == 0 {
			s.acknowledged = append(s.acknowledged, k.Values(b.Records)...)
		}
	case c.idempotent:
	case c.guarantee != honest:
		c.require(strings.Contains(o.Cause, "would reorder"), "a batch fails with "+observe.ErrorName(o.Error))
	case o.Error == kerr.MessageTooLarge.Code || o.Error == kerr.NotEnoughReplicas.Code:
		c.require(o.Pieces == 0, "after a partial write, the client is told that nothing was written")
	}
}

func (c *simClient) checkLogs() {
	for _, s := range c.streams {
		stored := slices.DeleteFunc(k.Values(c.broker.logs[s.at].Records), func(value []byte) bool { return value == nil })
		slices.SortFunc(s.acknowledged, bytes.Compare)       // batches behind a retried one can be acknowledged before it
		if c.guarantee != honest && c.broker.rejectedAcks0 { // package client reports that loss
			s.acknowledged = slices.CompactFunc(slices.SortedFunc(slices.Values(stored), bytes.Compare), bytes.Equal)
		}
		c.require(c.guarantee == honest || slices.EqualFunc(stored, s.acknowledged, bytes.Equal),
			fmt.Sprintf("the log's %d records are not the %d that were acknowledged, in order", len(stored), len(s.acknowledged)))
	}
}

// hasReused reports whether the sequence numbers that a batch was sent with have since gone to other records.
func (c *simClient) hasReused(at int, b *sentBatch) bool {
	s := c.streams[at]
	return *b.of.Producer != *b.Producer || slices.Contains(s.givenUp, b.of)
}

// giveUp fails the oldest batch.
func (c *simClient) giveUp(s *stream) {
	if len(s.pending) == 0 {
		return
	}
	failed := s.pending[0]
	if s.pending, s.givenUp = s.pending[1:], append(s.givenUp, failed); c.reusesSequences {
		c.renumberFrom(s, failed.Producer.Sequence)
	} else {
		s.epoch++
		c.renumberFrom(s, 0)
	}
}

func (c *simClient) renumberFrom(s *stream, sequence int32) {
	s.sequence = sequence
	for _, b := range s.pending {
		c.number(s, b)
	}
	c.reconnect()
}

// endTransaction aborts on a connection of its own, and leaves that of the batches open, as KafkaJS does.
func (c *simClient) endTransaction() {
	epoch := c.streams[0].epoch
	c.request(c.connect(true), &kmsg.EndTxnRequest{Version: 3, TransactionalID: "txn", ProducerID: 1, ProducerEpoch: epoch}, nil).epoch = epoch
	for _, s := range c.streams {
		s.pending, s.epoch, s.sequence = nil, s.epoch+1, 0
	}
	c.reconnect()
}

// impersonate sends other records under the numbers of the producer's batches.
func (c *simClient) impersonate(conn *simConn) {
	for _, s := range c.streams {
		for _, b := range s.pending {
			forged := *b
			forged.Records = slices.Clone(b.Records)
			for i, r := range forged.Records {
				forged.Records[i] = k.Record{Value: slices.Concat([]byte{0xff}, r.Value[1:]), Timestamp: 1}
			}
			c.produce(conn, map[int]*k.Batch{s.at: &forged})
		}
	}
}
