package capture

import (
	"encoding/binary"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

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

// needs reports, from its first eight bytes, whether all of a frame has to be kept.
func (c *conversation) needs(fromClient bool, head []byte) bool {
	if fromClient {
		return kmsg.Key(binary.BigEndian.Uint16(head[4:])) == kmsg.Produce
	}
	i := c.find(int32(binary.BigEndian.Uint32(head[4:])))
	return i >= 0 && slices.Contains([]kmsg.Key{kmsg.Produce, kmsg.Metadata, kmsg.DescribeConfigs, kmsg.ApiVersions}, c.awaited[i].key)
}

func (s *stream) frameEnded(from *side) {
	frame := from.frame.B
	if from == s.client {
		s.request(from)
		return
	}
	id := int32(binary.BigEndian.Uint32(frame[4:]))
	if from.damaged {
		return
	}
	if !s.response(id, frame) && len(frame) == from.length && len(s.talk.early) < maxAwaited && s.buffered < maxBuffered {
		if s.talk.early == nil {
			s.talk.early = map[int32][]byte{}
		}
		s.buffered += len(frame) - len(s.talk.early[id])
		s.talk.early[id] = slices.Clone(frame)
	}
}

func (s *stream) request(from *side) {
	c, frame := &s.talk, from.frame.B
	h, err := protocol.ParseRequestHeader(frame)
	if err != nil || h.Version > 100 || h.Key > kmsg.MaxKey && h.Key < 10_000 { // such as a bare SASL token
		return
	}
	c.who.ID, c.who.Host = observe.Text(string(h.ClientID[:min(len(h.ClientID), observe.MaxText)])), from.host
	if h.Key == kmsg.ApiVersions {
		c.who.Software, c.who.SoftwareVersion = protocol.ClientSoftware(frame, h)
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
		s.response(h.CorrelationID, response)
	}
}

// response takes a frame from the broker, and reports whether a request awaited it.
func (s *stream) response(correlationID int32, frame []byte) bool {
	c := &s.talk
	i := c.find(correlationID)
	if i < 0 {
		return false
	}
	for range i { // those were overtaken
		s.conclude(s.takeOldest(), nil)
	}
	r := s.takeOldest()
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
	case *kmsg.MetadataResponse:
		if decodes() {
			s.topics.NameAll(resp)
			c.broker = limits.BrokerOf(&c.versions, resp.ClusterID)
		}
	case *kmsg.ApiVersionsResponse:
		if decodes() && resp.ErrorCode == 0 {
			c.versions.ApiKeys, c.broker = resp.ApiKeys, limits.BrokerOf(resp, nil)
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
func (s *stream) inProduce() bool { return s.client.length > 0 && s.talk.needs(true, s.client.frame.B) }

// end accounts for what the connection left unfinished.
func (s *stream) end() {
	for len(s.talk.awaited) > 0 {
		s.conclude(s.takeOldest(), nil)
	}
	if s.inProduce() {
		s.unreadRequests++
	}
}
