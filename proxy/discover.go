package proxy

import (
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// This file asks the broker about topics, over the client's own connection and so with the client's rights. It
// does so only while it holds a Produce request, which shows that the client has signed in.

// brokerVersions is what the proxy needs of a broker's ApiVersions answer.
type brokerVersions struct {
	metadata        *kmsg.MetadataRequest // asks for the brokers
	describeConfigs int16                 // -1 if the broker has none that the proxy can read
	defaultLimit    int
}

func (c *conn) noteVersions(resp *kmsg.ApiVersionsResponse) {
	if resp.ErrorCode != 0 {
		return
	}
	v := &brokerVersions{metadata: protocol.BrokersRequest(resp), describeConfigs: -1, defaultLimit: limits.DefaultOf(resp)}
	if version, ok := protocol.NewestVersion(resp, kmsg.DescribeConfigs); ok {
		v.describeConfigs = version
	}
	c.update(func() { c.versions = v })
}

// refresh reads the settings of the topics for which they are older than maxAge allows, and measures again.
func (c *conn) refresh(r *request, maxAge func(*part) time.Duration) error {
	p := r.produce
	now := time.Now()
	due := map[string]*limits.Topic{}
	for i := range p.parts {
		pt := &p.parts[i]
		if pt.measure(&c.workerRoom, now); !pt.unnamed && pt.topic.Due(now, maxAge(pt)) {
			due[pt.topic.Name] = pt.topic
		}
	}
	if len(due) == 0 {
		return nil
	}
	err := c.readConfigs(r, due)
	now = time.Now()
	for i := range p.parts {
		p.parts[i].measure(&c.workerRoom, now)
	}
	return err
}

func (c *conn) resolveTopicIDs(r *request) error {
	const firstByID = 12 // every broker with Produce v13 has it
	req := kmsg.NewPtrMetadataRequest()
	req.Version = firstByID
	now, parts := time.Now(), r.produce.parts
	for i := range parts {
		pt := &parts[i]
		if pt.unnamed {
			pt.findTopic(c.proxy.topics)
		}
		if pt.unnamed && pt.topic.Due(now, 0) {
			pt.topic.Unreadable(now, false, limits.Default) // an id that stays unknown is not asked for each time
			req.Topics = append(req.Topics, kmsg.MetadataRequestTopic{TopicID: pt.name.topicID})
		}
	}
	if len(req.Topics) == 0 {
		return nil
	}
	resp := kmsg.NewPtrMetadataResponse()
	if err := c.ask(r, req, resp); err != nil {
		return err
	}
	c.proxy.topics.NameAll(resp)
	for i := range parts {
		if parts[i].unnamed {
			parts[i].findTopic(c.proxy.topics)
		}
	}
	return nil
}

// readConfigs asks for the settings of the due topics. Whatever goes wrong, each is marked as tried: a service
// that closes the connection on the question must not be asked again when the client comes back.
func (c *conn) readConfigs(r *request, due map[string]*limits.Topic) error {
	versions := &brokerVersions{defaultLimit: limits.Default}
	defer func() {
		for _, topic := range due {
			topic.Unreadable(time.Now(), versions.describeConfigs < 0, versions.defaultLimit)
		}
	}()
	known, err := c.brokerVersions(r)
	if err != nil {
		return err
	}
	if versions = known; versions.describeConfigs < 0 {
		return nil
	}

	req := limits.ConfigsRequest(versions.describeConfigs, slices.Sorted(maps.Keys(due)))
	resp := kmsg.NewPtrDescribeConfigsResponse()
	if err := c.ask(r, req, resp); err != nil {
		return err
	}
	now := time.Now()
	for _, resource := range resp.Resources {
		topic := due[resource.ResourceName]
		if topic == nil {
			continue
		}
		delete(due, resource.ResourceName)
		if configs, ok := limits.ParseConfigs(resource.Configs); ok && resource.ErrorCode == 0 {
			topic.Read(now, configs)
		} else {
			passing := resource.ErrorCode != 0 && kerr.IsRetriable(kerr.ErrorForCode(resource.ErrorCode))
			topic.Unreadable(now, !passing, versions.defaultLimit)
		}
	}
	return nil
}

// brokerVersions asks if the client has not: some never do, and KafkaJS asks one broker only.
func (c *conn) brokerVersions(r *request) (*brokerVersions, error) {
	known := func() *brokerVersions {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.versions
	}
	if known() == nil {
		resp := kmsg.NewPtrApiVersionsResponse()
		if err := c.ask(r, kmsg.NewPtrApiVersionsRequest(), resp); err != nil {
			return nil, err
		}
		resp.ErrorCode = 0 // no better answer will come
		c.noteVersions(resp)
	}
	return known(), nil
}

// ask makes a request under the client's id. The answer can point into its frame, so that is not released.
func (c *conn) ask(r *request, req kmsg.Request, resp kmsg.Response) error {
	frame := kmsg.NewRequestFormatter(kmsg.FormatterClientID(r.clientID)).AppendRequest(nil, req, r.correlationID)
	own, err := c.sendOwn(r, kmsg.Key(req.Key()), req.GetVersion(), frame)
	if err != nil {
		return err
	}
	response, err := c.ownResponse(own)
	if err != nil {
		return err
	}
	resp.SetVersion(req.GetVersion())
	if err := protocol.DecodeResponse(response.B, resp); err != nil {
		return c.fail(observe.BadResponse, err)
	}
	return nil
}
