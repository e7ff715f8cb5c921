package produce

import (
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// lookup asks the broker for the names or the configs of a request's topics. It goes over the client's own connection,
// so the client's ACLs apply; a Produce request shows that the client has authenticated.
type lookup struct {
	request kmsg.Request
	of      *produceRequest
	topics  *limits.Table
	broker  limits.Broker
	due     map[string]*limits.Topic // those whose configs are asked for
}

// newLookup returns what has to be asked before a request can go on, or nil.
func newLookup(of *produceRequest, p *Pipeline, now time.Time) *lookup {
	const firstMetadataByID = 12 // every broker with Produce v13 has it
	if of == nil {
		return nil
	}
	l := lookup{of: of, topics: p.shared.Topics, broker: p.Broker, due: map[string]*limits.Topic{}}
	var ids []kmsg.MetadataRequestTopic
	for i := range of.partitions {
		switch b := &of.partitions[i]; {
		case b.state > doubted, b.decide(p.budget, now) != lookUp:
		case b.state != unnamed:
			l.due[b.topic.Name] = b.topic
		case len(ids) == 0 || ids[len(ids)-1].TopicID != b.name.topicID:
			ids = append(ids, kmsg.MetadataRequestTopic{TopicID: b.name.topicID})
		}
	}
	switch {
	case len(ids) > 0:
		l.request, l.due = &kmsg.MetadataRequest{Version: firstMetadataByID, Topics: ids}, nil
	case len(l.due) > 0 && l.broker.DescribeConfigs >= 0:
		l.request = l.broker.ConfigsRequest(slices.Sorted(maps.Keys(l.due)))
	default:
		l.takeConfigs(nil, now)
		return nil
	}
	return new(l)
}

func (l *lookup) take(frame []byte, now time.Time) error {
	resp := l.request.ResponseKind()
	if err := protocol.DecodeResponse(frame, resp); err != nil {
		return err
	}
	switch resp := resp.(type) {
	case *kmsg.MetadataResponse:
		l.takeNames(resp)
	case *kmsg.DescribeConfigsResponse:
		l.takeConfigs(resp.Resources, now)
	}
	return nil
}

func (l *lookup) takeNames(resp *kmsg.MetadataResponse) {
	l.topics.NameAll(resp)
	for i := range l.of.partitions {
		if b := &l.of.partitions[i]; b.state == unnamed {
			if b.findTopic(l.topics); b.state == unnamed {
				b.state = pending // the broker does not know the id, and is left to say so
			}
		}
	}
}

func (l *lookup) takeConfigs(resources []kmsg.DescribeConfigsResponseResource, now time.Time) {
	for _, resource := range resources {
		topic := l.due[resource.ResourceName]
		if topic == nil {
			continue
		}
		delete(l.due, resource.ResourceName)
		if configs, ok := l.broker.ParseConfigs(resource.Configs); ok && resource.ErrorCode == 0 {
			topic.Read(now, configs)
		} else {
			topic.Unreadable(now, !errcode.Retriable(resource.ErrorCode), l.broker.DefaultLimit)
		}
	}
	l.failed(now)
	for i := range l.of.partitions {
		l.of.partitions[i].configsChecked(now)
	}
}

// failed backs off for the topics that got no configs. A service that closes the connection on DescribeConfigs must
// not be asked again as soon as the client is back.
func (l *lookup) failed(now time.Time) {
	for _, topic := range l.due {
		topic.Unreadable(now, l.broker.DescribeConfigs < 0, l.broker.DefaultLimit)
	}
}
