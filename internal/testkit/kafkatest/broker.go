package kafkatest

import (
	"crypto/sha256"
	"encoding/binary"
	"net"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/socket"
)

// Broker is a scriptable model of a broker, on loopback. Every topic and partition exists. It is for placing
// faults exactly; what it accepts proves nothing about Kafka.
type Broker struct {
	listener net.Listener

	mu       sync.Mutex // guards the rest
	state    BrokerState
	script   func(*Exchange)
	conns    map[net.Conn]bool
	logs     map[partition]*Log
	ids      map[[16]byte]string
	requests []*Exchange
}

// BrokerState is what a test can set.
type BrokerState struct {
	Limit int
	// Configs are further topic configs.
	Configs map[string]string
	// DenyConfigs makes DescribeConfigs fail as it does without the ACL.
	DenyConfigs bool
	// NoEcho is as for a Log.
	NoEcho    bool
	ClusterID *string
	// ReadsAhead makes later connections read requests while an earlier one is being handled, so that Requests shows all
	// that are in flight. Kafka leaves them in the socket.
	ReadsAhead bool
	// OldestFetch is the lowest Fetch version that ApiVersions gives.
	OldestFetch int16
	// Nodes are the brokers that Metadata lists. At first that is this one, as node 1.
	Nodes []kmsg.MetadataResponseBroker
}

type partition struct {
	topic string
	index int32
}

// Exchange is one request to a Broker. A script may fill in any of the last fields.
type Exchange struct {
	Key           kmsg.Key
	CorrelationID int32
	ClientID      string
	// Frame is the request without its length. Request is nil if its API or version is unknown.
	Frame   []byte
	Request kmsg.Request
	// Nth counts the broker's requests of this API, from 1.
	Nth int

	// Response replaces the broker's handling; Raw does too, and is written as it is.
	Response kmsg.Response
	Raw      []byte
	// Hangup closes the connection in place of a response.
	Hangup bool

	broker *Broker
}

// NewBroker starts a broker with a limit. It stops when the test ends.
func NewBroker(t testing.TB, limit int) *Broker {
	return NewBrokerAt(t, Loopback, "127.0.0.1:0", limit)
}

// NewBrokerAt is NewBroker on a given network and address.
func NewBrokerAt(t testing.TB, network socket.Network, address string, limit int) *Broker {
	t.Helper()
	listener, err := network.Listen("tcp", address)
	Must(t, err)
	b := &Broker{listener: listener, conns: map[net.Conn]bool{}, logs: map[partition]*Log{}, ids: map[[16]byte]string{}}
	b.state = BrokerState{Limit: limit, Nodes: []kmsg.MetadataResponseBroker{b.Node(1)}}
	var running sync.WaitGroup
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			b.mu.Lock()
			if b.conns == nil {
				_ = conn.Close()
			} else {
				b.conns[conn] = true
				running.Go(func() { b.serve(conn) })
			}
			b.mu.Unlock()
		}
	})
	t.Cleanup(func() {
		b.Close()
		running.Wait()
	})
	return b
}

// Addr returns the broker's address.
func (b *Broker) Addr() string { return b.listener.Addr().String() }

// Node describes the broker as Metadata does.
func (b *Broker) Node(id int32) kmsg.MetadataResponseBroker {
	host, port, _ := net.SplitHostPort(b.Addr())
	number, _ := strconv.Atoi(port)
	return kmsg.MetadataResponseBroker{NodeID: id, Host: host, Port: int32(number)}
}

// Close closes the port and every connection.
func (b *Broker) Close() {
	_ = b.listener.Close()
	b.mu.Lock()
	defer b.mu.Unlock()
	for conn := range b.conns {
		_ = conn.Close()
	}
	b.conns = nil
}

// Set changes the broker's state.
func (b *Broker) Set(change func(*BrokerState)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change(&b.state)
}

// Script has each request shown to script first, on its connection's goroutine.
func (b *Broker) Script(script func(*Exchange)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.script = script
}

// OnProduce is Script for the nth Produce request alone.
func (b *Broker) OnProduce(nth int, script func(*Exchange)) {
	b.Script(func(e *Exchange) {
		if e.Key == kmsg.Produce && e.Nth == nth {
			script(e)
		}
	})
}

// Requests returns the requests of one API that have arrived.
func (b *Broker) Requests(key kmsg.Key) []*Exchange {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(b.requests), func(e *Exchange) bool { return e.Key != key })
}

// Connections returns how many connections the broker has accepted.
func (b *Broker) Connections() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.conns)
}

// Stored returns a snapshot of a partition.
func (b *Broker) Stored(topic string, index int32) Log {
	b.mu.Lock()
	defer b.mu.Unlock()
	return *b.log(topic, index)
}

// Truncate replaces a partition's log, as an unclean election or a new topic does.
func (b *Broker) Truncate(topic string, index int32, batches ...Batch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.logs, partition{topic, index})
	for _, batch := range batches {
		b.log(topic, index).Append(batch.Encode(), b.state.Limit)
	}
}

// EndTransaction writes a producer's marker to a partition.
func (b *Broker) EndTransaction(topic string, index int32, producerID int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.log(topic, index).EndTransaction(producerID)
}

// ForgetProducers drops a partition's state for all producers, as its expiry does.
func (b *Broker) ForgetProducers(topic string, index int32) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.log(topic, index).ForgetProducers()
}

// TopicID returns a topic's id, and makes it known to the broker.
func (b *Broker) TopicID(topic string) [16]byte {
	sum := sha256.Sum256([]byte(topic))
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ids[[16]byte(sum[:])] = topic
	return [16]byte(sum[:])
}

func (b *Broker) log(topic string, index int32) *Log {
	if b.logs[partition{topic, index}] == nil {
		b.logs[partition{topic, index}] = new(Log)
	}
	b.logs[partition{topic, index}].NoEcho = b.state.NoEcho
	return b.logs[partition{topic, index}]
}

func (b *Broker) serve(conn net.Conn) {
	defer conn.Close()
	b.mu.Lock()
	readsAhead := b.state.ReadsAhead
	b.mu.Unlock()
	next := func() *Exchange { return b.receive(conn) }
	if readsAhead {
		arrived := make(chan *Exchange, 1024)
		go func() {
			defer close(arrived)
			for e := b.receive(conn); e != nil; e = b.receive(conn) {
				arrived <- e
			}
		}()
		next = func() *Exchange { return <-arrived }
	}
	for e := next(); e != nil && b.respond(conn, e); {
		e = next()
	}
}

// receive returns nil when the connection has ended.
func (b *Broker) receive(conn net.Conn) *Exchange {
	frame, err := ReadFrame(conn)
	if err != nil {
		return nil
	}
	e := ParseExchange(frame)
	e.broker, e.Nth = b, len(b.Requests(e.Key))+1
	b.mu.Lock()
	defer b.mu.Unlock()
	b.requests = append(b.requests, e)
	return e
}

// respond reports whether the connection stays open.
func (b *Broker) respond(conn net.Conn, e *Exchange) bool {
	b.mu.Lock()
	script := b.script
	b.mu.Unlock()
	if script != nil {
		script(e)
	}
	if e.Response == nil && e.Raw == nil && !e.Hangup {
		e.Handle()
	}
	switch produce := e.Produce(); {
	case e.Hangup:
		return false
	case e.Raw != nil:
		_, _ = conn.Write(e.Raw)
	case produce == nil || produce.Acks != 0:
		_, _ = conn.Write(ResponseFrame(e.CorrelationID, e.Response))
	case e.Responses().Topics[0].Partitions[0].ErrorCode != 0:
		return false
	}
	return true
}

// ParseExchange reads a request frame without its length.
func ParseExchange(frame []byte) *Exchange {
	r := kbin.Reader{Src: frame}
	key, version := kmsg.Key(r.Int16()), r.Int16()
	e := &Exchange{Key: key, CorrelationID: r.Int32(), Frame: frame}
	if id := r.NullableString(); id != nil {
		e.ClientID = *id
	}
	if req := key.Request(); req != nil && version <= req.MaxVersion() {
		if req.SetVersion(version); req.IsFlexible() {
			kmsg.SkipTags(&r)
		}
		if req.ReadFrom(r.Src) == nil {
			e.Request = req
		}
	}
	return e
}

// ResponseFrame encodes a response.
func ResponseFrame(correlationID int32, resp kmsg.Response) []byte {
	frame := kbin.AppendInt32(make([]byte, 4), correlationID)
	if resp.IsFlexible() && resp.Key() != kmsg.ApiVersions.Int16() {
		frame = append(frame, 0)
	}
	frame = resp.AppendTo(frame)
	binary.BigEndian.PutUint32(frame, uint32(len(frame)-4))
	return frame
}

// Produce returns the request if it is a Produce request.
func (e *Exchange) Produce() *kmsg.ProduceRequest {
	req, _ := e.Request.(*kmsg.ProduceRequest)
	return req
}

// Responses returns the response to a Produce request, for a script to change. It handles the request if need be.
func (e *Exchange) Responses() *kmsg.ProduceResponse {
	if e.Response == nil {
		e.Handle()
	}
	resp, _ := e.Response.(*kmsg.ProduceResponse)
	return resp
}

// Reject responds to every partition of a Produce request with an error, and stores nothing.
func (e *Exchange) Reject(err *kerr.Error) {
	e.Response = RespondToEach(e.Produce(), func(kmsg.ProduceRequestTopic, kmsg.ProduceRequestTopicPartition) Response { return Rejection(err) })
}
