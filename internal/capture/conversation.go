package capture

import (
	"cmp"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/consume"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// maxAwaited bounds a connection's requests without a response, for a capture that has only one direction.
const maxAwaited = 1000

// conversation is the Kafka side of a stream.
type conversation struct {
	who     observe.Client
	awaited []*request
	// early holds small responses that came before their requests, which a gap was holding up.
	early map[int32][]byte
	// broker follows from its versions and cluster id, as far as the connection has shown them.
	broker   limits.Broker
	versions kmsg.ApiVersionsResponse
	// sentOversizedAcks0 is true once the broker has a reason of its own to close the connection.
	sentOversizedAcks0 bool

	consumer consume.Watcher

	sasl      protocol.SASLExchange
	mechanism string
	// These count the SASL messages without a Kafka header that each side has yet to send, after SaslHandshake v0.
	bareRequests, bareResponses int
}

type request struct {
	key           kmsg.Key
	version       int16
	correlationID int32
	bytes         int
	batches       []batch
}

// memory returns about what the request takes while it awaits its response.
func (r *request) memory() int { return 64 + 512*cap(r.batches) }

func (s *stream) takeOldest() *request {
	r := s.talk.awaited[0]
	s.talk.awaited[0] = nil
	s.talk.awaited, s.buffered = s.talk.awaited[1:], s.buffered-r.memory()
	return r
}

func (c *conversation) find(correlationID int32) int {
	return slices.IndexFunc(c.awaited, func(r *request) bool { return r.correlationID == correlationID })
}

func (c *conversation) awaits(correlationID int32) bool { return c.find(correlationID) >= 0 }

// needs returns, from its first eight bytes, how much of a frame has to be kept.
func (c *conversation) needs(fromClient bool, head []byte, length int) int {
	const start = 64 << 10 // has a token, or a Fetch's partitions up to its first records
	key, version := keyOf(head), int16(binary.BigEndian.Uint16(head[6:]))
	switch i := c.find(int32(binary.BigEndian.Uint32(head[4:]))); {
	case fromClient && c.bareRequests > 0:
		return start
	case fromClient:
	case i < 0:
		return headBytes
	default:
		key, version = c.awaited[i].key, c.awaited[i].version
	}
	switch {
	case key == kmsg.Produce:
		return length
	case !fromClient && (key == kmsg.Metadata || key == kmsg.DescribeConfigs || key == kmsg.ApiVersions || key == kmsg.OffsetCommit || key == kmsg.TxnOffsetCommit):
		return length
	case key == kmsg.Fetch && !fromClient && version < protocol.FirstWholeFetch:
		return length
	case key == kmsg.Fetch, key == kmsg.SASLAuthenticate:
		return start
	}
	return headBytes
}

func keyOf(request []byte) kmsg.Key { return kmsg.Key(binary.BigEndian.Uint16(request[4:])) }

func (s *stream) frameEnded(from *side) {
	frame := from.frame.B
	if from == s.client && s.talk.bareRequests > 0 {
		s.talk.bareRequests, s.talk.bareResponses = s.talk.bareRequests-1, s.talk.bareResponses+1
		s.talk.sasl.Request(intact(from, frame[4:]))
		return
	}
	if from == s.client {
		s.request(from)
		return
	}
	if s.talk.bareResponses > 0 {
		s.talk.bareResponses--
		s.talk.authenticated(frame[4:], !from.damaged)
		return
	}
	id := int32(binary.BigEndian.Uint32(frame[4:]))
	if from.damaged {
		return
	}
	if !s.response(id, frame, from.length) && len(frame) == from.length && len(s.talk.early) < maxAwaited && s.buffered < maxBuffered {
		if s.talk.early == nil {
			s.talk.early = map[int32][]byte{}
		}
		s.buffered += len(frame) - len(s.talk.early[id])
		s.talk.early[id] = slices.Clone(frame)
	}
}

// intact returns nil for a message with a gap: the zeros in its place could make a password look like a user.
func intact(from *side, message []byte) []byte {
	if from.damaged {
		return nil
	}
	return message
}

func (c *conversation) authenticated(message []byte, ok bool) {
	if user := c.sasl.Response(message, ok); user != "" {
		c.who.User = observe.Text(user)
	}
}

func (s *stream) request(from *side) {
	c, frame := &s.talk, from.frame.B
	h, err := protocol.ParseRequestHeader(frame)
	if err != nil || h.Version > 100 || h.Key > kmsg.MaxKey && h.Key < 10_000 { // such as a bare SASL token whose handshake was not captured
		return
	}
	c.who.ID, c.who.Host = observe.Text(string(h.ClientID[:min(len(h.ClientID), observe.MaxText)])), from.host
	switch h.Key {
	case kmsg.ApiVersions:
		c.who.Software, c.who.SoftwareVersion = protocol.ClientSoftware(frame, h)
	case kmsg.SASLHandshake:
		c.mechanism = strings.Clone(observe.Text(protocol.SASLMechanism(frame, h)))
		c.sasl.Handshake(c.mechanism)
	case kmsg.SASLAuthenticate:
		c.sasl.Request(intact(from, protocol.SASLRequestMessage(frame, h)))
	}
	if !from.damaged {
		c.consumer.Request(c.who, frame, h, s.now)
	}
	s.engine.Request(c.who, h.Key, h.Version, s.now)
	r := &request{key: h.Key, version: h.Version, correlationID: h.CorrelationID, bytes: from.length}
	if h.Key == kmsg.Produce {
		if acks, ok := s.produce(r, h, frame, from.damaged || s.snapped); !ok {
			s.unreadRequests++
		} else if acks == 0 {
			s.conclude(r, nil)
			return
		}
	}
	c.awaited, s.buffered = append(c.awaited, r), s.buffered+r.memory()
	for len(c.awaited) > maxAwaited || s.buffered > maxBuffered && len(c.awaited) > 0 {
		s.conclude(s.takeOldest(), nil)
	}
	if response, ok := c.early[h.CorrelationID]; ok {
		delete(c.early, h.CorrelationID)
		s.buffered -= len(response)
		s.response(h.CorrelationID, response, len(response))
	}
}

// response takes a frame from the broker, or the start of one of that length, and reports whether a request awaited it.
func (s *stream) response(correlationID int32, frame []byte, length int) bool {
	c := &s.talk
	i := c.find(correlationID)
	if i < 0 {
		return false
	}
	for range i { // those were overtaken
		s.conclude(s.takeOldest(), nil)
	}
	r := s.takeOldest()
	s.watch(frame, length)
	resp := r.key.Response()
	if resp != nil {
		resp.SetVersion(r.version)
	}
	decodes := func() bool { return r.version <= resp.MaxVersion() && protocol.DecodeResponse(frame, resp) == nil }
	switch resp := resp.(type) {
	case *kmsg.ProduceResponse:
		s.largestResponded = max(s.largestResponded, r.bytes)
		if s.closings.Responded(r.bytes); !decodes() {
			resp = nil
		}
		s.conclude(r, resp)
	case *kmsg.SASLHandshakeResponse:
		if r.version == 0 && decodes() && resp.ErrorCode == 0 {
			c.bareRequests = protocol.SASLRoundTrips(c.mechanism)
		}
	case *kmsg.SASLAuthenticateResponse:
		c.authenticated(protocol.SASLResponseMessage(frame, r.version))
	case *kmsg.MetadataResponse:
		if decodes() {
			s.topics.NameAll(resp)
			c.broker = limits.BrokerOf(&c.versions, resp.ClusterID)
			s.noteCluster(nil, resp.ClusterID)
		}
	case *kmsg.ApiVersionsResponse:
		if decodes() && resp.ErrorCode == 0 {
			c.versions.ApiKeys, c.broker = resp.ApiKeys, limits.BrokerOf(resp, nil)
			c.consumer.Broker(resp)
			s.noteCluster(resp, nil)
		}
	case *kmsg.DescribeConfigsResponse:
		if s.limit == 0 && decodes() {
			for _, resource := range resp.Resources {
				if configs, ok := c.broker.ParseConfigs(resource.Configs); ok && resource.ResourceType == kmsg.ConfigResourceTypeTopic {
					s.topics.Topic(resource.ResourceName).Read(s.start, configs)
				}
			}
		}
	}
	return true
}

// cluster is the latest that any connection has shown of the brokers. Many show only one of the two.
type cluster struct {
	versions *kmsg.ApiVersionsResponse
	id       *string
}

// noteCluster tells the diagnosis of the broker, once its versions are known. Either argument may be nil.
func (r *reader) noteCluster(versions *kmsg.ApiVersionsResponse, id *string) {
	if r.cluster = (cluster{cmp.Or(versions, r.cluster.versions), cmp.Or(id, r.cluster.id)}); r.cluster.versions != nil {
		r.engine.Broker(limits.BrokerOf(r.cluster.versions, r.cluster.id))
	}
}

func (s *stream) watch(frame []byte, length int) {
	if r, wanted := s.talk.consumer.Response(int32(binary.BigEndian.Uint32(frame[4:])), length); wanted {
		s.talk.consumer.Read(r, new(protocol.CursorIn(frame)), s.now)
	}
}

// clientClosed shows the consumer's watcher as much as has come of a response that the client did not wait for.
func (s *stream) clientClosed(broker *side) {
	if broker.length > 0 && !broker.damaged && len(broker.frame.B) >= 8 {
		s.watch(broker.frame.B, broker.length)
	}
	s.talk.consumer.Closed(s.now)
}

// brokerClosed looks for the reason, if the broker closed the connection on a Produce request.
func (s *stream) brokerClosed() {
	c, from := &s.talk, s.client
	closing := observe.Closing{RejectsOldProduce: c.broker.RejectsOldProduce, AfterOversizedAcks0: c.sentOversizedAcks0, OpenedAt: s.openedAt, ClosedAt: s.now}
	switch {
	case len(c.awaited) > 0 && c.awaited[0].key == kmsg.Produce:
		closing.Version, closing.Bytes = c.awaited[0].version, c.awaited[0].bytes
	case s.inProduce():
		h, _ := protocol.ParseRequestHeader(from.frame.B) // as much as there is
		c.who.ID, c.who.Host = observe.Text(string(h.ClientID)), from.host
		closing.Version, closing.Bytes = h.Version, from.length
	default:
		return
	}
	if closing.Bytes > s.largestResponded && s.closings.Explain(closing) == observe.RequestTooLarge {
		s.closedOn = c.who
	}
}

// inProduce reports whether the client is in the middle of a Produce request.
func (s *stream) inProduce() bool {
	return s.client.length > 0 && s.talk.bareRequests == 0 && keyOf(s.client.frame.B) == kmsg.Produce
}

// end accounts for what the connection left unfinished.
func (s *stream) end() {
	for len(s.talk.awaited) > 0 {
		s.conclude(s.takeOldest(), nil)
	}
	if s.inProduce() {
		s.unreadRequests++
	}
}
