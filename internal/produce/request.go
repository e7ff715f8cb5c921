package produce

import (
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/budget"
	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// leastDeliveryTimeout is Java's request.timeout.ms, and how long kafka-node waits.
const leastDeliveryTimeout = 30 * time.Second

// Request is one request of the client, of any API. A Produce request must go through DecodeProduce before it is
// added to a pipeline, and an EndTxn through DecodeEndTxn.
type Request struct {
	Key           kmsg.Key
	Version       int16
	CorrelationID int32
	ClientID      string
	// BeforeAuthentication is true if a broker accepts the request from a client that has not authenticated. Any other
	// request shows that the client has, so the first waits until the broker is identified.
	BeforeAuthentication bool
	// Fetch is set if the response may hold stubs. Such a request is sent once earlier batches are finished, and nothing follows
	// it until it is, so the caller can wait for memory and make requests of its own for it. If it sets Resolving before it gives
	// the pipeline the response, the request is finished only by Resolved, and the client gets Parts.
	Fetch     *protocol.FetchTerms
	Resolving bool
	Parts     [][]byte
	// ReadAt is set by DecodeProduce and DecodeEndTxn.
	ReadAt time.Time

	// Frame is the request and Response the broker's response to it, if the caller keeps that. Both count in Memory.
	// A request that is added with a Response is not sent.
	Frame, Response *buffer.Buffer
	Memory          budget.Holder

	state       requestState
	produce     *produceRequest // nil for other APIs
	transaction transactionRef
}

type requestState uint8

const (
	queued     requestState = iota
	waiting                 // held before anything of it was sent: for a lookup, or for earlier batches of its partitions
	forwarded               // in flight as the client wrote it
	watched                 // the same, but held: its topics' configs were not known, so no batch may follow it yet
	delivering              // held while its batches are sent in requests that the proxy makes
	resolving               // its response has come, and the caller is replacing the stubs in it
	finished                // its response is ready
	dropped                 // never sent, since its client had gone
	retired                 // the client has its response
)

func (s requestState) isHeld() bool { return s == waiting || s == watched || s == delivering }

// Release frees the request's memory, after which only its exported fields may be used. The pipeline does that itself for
// the requests that it retires.
func (r *Request) Release() {
	r.Frame.Release()
	r.Response.Release()
	r.Memory.Release()
	if r.produce != nil {
		r.produce.recycle()
	}
	r.Frame, r.Response, r.Parts, r.produce = nil, nil, nil, nil
}

// Acks0 reports whether it is a Produce request to which the client expects no response.
func (r *Request) Acks0() bool { return r.Key == kmsg.Produce && r.produce.request.Acks == 0 }

// HasResponse reports whether the client gets a response to a finished request.
func (r *Request) HasResponse() bool { return r.state == finished && !r.Acks0() }

// timeout returns the timeout_ms of a Produce request, and 0 for other APIs.
func (r *Request) timeout() time.Duration {
	if r.Key != kmsg.Produce {
		return 0
	}
	return time.Duration(max(r.produce.request.TimeoutMillis, 1)) * time.Millisecond
}

// deliveryTimeout returns how long pieces are sent for. timeout_ms bounds only the broker's wait for replicas: a client
// may wait far longer, and a delivery that stops half way doubles records at every retry. But before KIP-890, a piece
// that comes after a transactional client has given up is committed with its next transaction.
func (r *Request) deliveryTimeout() time.Duration {
	if r.produce.request.TransactionID != nil && r.produce.request.TimeoutMillis > 0 {
		return r.timeout()
	}
	return max(r.timeout(), leastDeliveryTimeout)
}

const (
	clientLeftReason       = "the client left"
	transactionEndedReason = "the producer ended its transaction"
)

func (r *Request) timeoutReason() string {
	return fmt.Sprintf("the delivery reached its timeout of %s", r.deliveryTimeout())
}

// deadline returns when the delivery stops, or zero. With acks=0 nobody would retry, so it never does.
func (r *Request) deadline() time.Time {
	start := r.produce.sentAt
	if r.produce.request.TransactionID != nil {
		start = r.ReadAt // the client's own timer has run at least since then
	}
	if r.Acks0() || start.IsZero() {
		return time.Time{}
	}
	return start.Add(r.deliveryTimeout())
}

// LostLeader reports whether a batch with acks=0 failed in a way that fresh metadata may fix. Closing the connection
// is the only way to make such a client look for the new leader, and is what a broker does.
func (r *Request) LostLeader() bool {
	for i := 0; r.Acks0() && i < len(r.produce.partitions); i++ {
		for _, code := range r.produce.partitions[i].brokerErrors {
			if errcode.Retriable(code) && code != kerr.CorruptMessage.Code {
				return true
			}
		}
	}
	return false
}

// review makes the last changes to the responses of a finished Produce request. It makes a repeated
// MESSAGE_TOO_LARGE final, and gives bridged clients errors they know.
func (r *Request) review(repeats *repeats, mutedUntil time.Time) {
	p := r.produce
	p.mutedUntil = mutedUntil
	for i := range p.partitions {
		b := &p.partitions[i]
		if b.state != done {
			continue
		}
		if b.response.ErrorCode == kerr.MessageTooLarge.Code && b.policy.Mode != config.Flag && !r.Acks0() {
			repeats.tooLarge(b)
		}
		if p.bridged {
			b.response.ErrorCode = legacyError(b.response.ErrorCode, r.Version)
		}
	}
}

// ProduceResponse returns the response to a finished Produce request. Changed is false if it is the broker's own.
func (r *Request) ProduceResponse(now time.Time) (resp *kmsg.ProduceResponse, changed bool) {
	p := r.produce
	if !p.changed {
		return &p.response, false
	}
	resp = &kmsg.ProduceResponse{Version: r.Version, ThrottleMillis: p.response.ThrottleMillis, Brokers: p.response.Brokers}
	if r.Version >= limits.FirstWithEarlyThrottle {
		resp.ThrottleMillis = int32(max(p.mutedUntil.Sub(now).Milliseconds(), 0))
	}
	var last *partition
	for i := range p.partitions {
		b := &p.partitions[i]
		if b.state != done { // the broker left it out
			continue
		}
		if last == nil || !sameTopic(&last.name, &b.name) {
			resp.Topics = append(resp.Topics, kmsg.ProduceResponseTopic{Topic: b.name.Topic, TopicID: b.name.TopicID})
		}
		topic := &resp.Topics[len(resp.Topics)-1]
		b.response.Partition, last = b.name.Index, b
		topic.Partitions = append(topic.Partitions, b.response)
	}
	return resp, true
}
