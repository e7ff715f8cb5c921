package produce

import (
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/errcode"
	"github.com/batchfit/batchfit/internal/limits"
)

// This file holds when a topic's configs are looked up, and which batches wait for that.

const (
	// outdated is the age from which configs no longer show that a batch fits. Those of a busy topic never reach it.
	outdated = 2 * limits.Routine
	// soonStale is the age at which configs that have to be limits.Recent are looked up, so that no batch has to wait.
	soonStale = limits.Recent * 3 / 4
	// Topics that are due for a routine refresh are collected for routinePause, or until there are routineTopics.
	routinePause, routineTopics = time.Second, 100
	// smallBatch stands in for the brokers' message.max.bytes until that is known. It is Java's batch.size.
	smallBatch = 16 << 10
)

// topicSet may hold several entries of one name, since the table can drop one that is in use.
type topicSet map[*limits.Topic]bool

// configLookups is a connection's part in keeping the topics' configs fresh.
type configLookups struct {
	// due holds the topics for the next lookup, which leaves with the next Produce request from sendAt on. Asked holds
	// those of the lookups in flight.
	due, asked topicSet
	sendAt     time.Time
}

// wantConfigs has a topic's configs looked up. If a batch may come to depend on them it is urgent.
func (p *Pipeline) wantConfigs(topic *limits.Topic, urgent bool) {
	c := &p.configs
	if c.asked[topic] {
		return
	}
	if c.due == nil {
		c.due = topicSet{}
	}
	if c.due[topic] = true; urgent || len(c.due) >= routineTopics {
		c.sendAt, p.stirred = time.Time{}, true
	}
}

// sendConfigLookup asks for the configs that are due, ahead of what is sent for a Produce request.
func (p *Pipeline) sendConfigLookup(r *Request, now time.Time) {
	c := &p.configs
	if len(c.due) == 0 || now.Before(c.sendAt) {
		return
	}
	if c.asked == nil {
		c.asked = topicSet{}
	}
	maps.Copy(c.asked, c.due)
	names := make([]string, 0, len(c.due))
	for topic := range c.due {
		names = append(names, topic.Name)
	}
	slices.Sort(names)
	p.sendLookup(r, &lookup{request: p.broker.ConfigsRequest(slices.Compact(names)), due: c.due})
	c.due, c.sendAt = nil, now.Add(routinePause)
}

// awaitsConfigs has the topic's configs looked up if they are due, and reports whether the batch has to wait for them. It need
// not if it probably fits and the client gets a response: should the broker reject it, it is split then.
func (b *partition) awaitsConfigs(p *Pipeline, now time.Time) bool {
	refreshAge, maxAge := limits.Routine, outdated
	exceeds, acks0 := b.limit.Exceeds(b.size.Bytes), b.of.request.Acks == 0
	if exceeds || acks0 {
		refreshAge, maxAge = soonStale, limits.Recent
	}
	if b.provisional = false; !b.topic.Due(now, refreshAge) || p.cannotDescribe(b.topic, now) {
		return false
	}
	stale := b.topic.Due(now, maxAge)
	if p.wantConfigs(b.topic, stale || exceeds || acks0); !stale {
		return false
	}
	isNew := b.limit.Configs == nil && b.size.Bytes <= max(int(p.shared.inheritedLimit.Load()), smallBatch)
	switch b.policy.Mode {
	case config.Flag:
		b.provisional = !acks0
	case config.Split:
		b.provisional = !acks0 && !exceeds && (isNew || b.limit.Admits(b.size))
	default:
		b.provisional = !acks0 && b.limit.Admits(b.size)
	}
	return !b.provisional
}

// recheck has the configs looked up that a response contradicts. A lookup that is in flight will do, since it is behind that.
func (b *partition) recheck(p *Pipeline, now time.Time) {
	if b.topic.Due(now, 0) && !p.cannotDescribe(b.topic, now) {
		p.wantConfigs(b.topic, true)
	} else {
		b.configsChecked(now)
	}
}

func (p *Pipeline) cannotDescribe(topic *limits.Topic, now time.Time) bool {
	if p.broker.DescribeConfigs < 0 {
		topic.Unreadable(now, true, p.broker.DefaultLimit)
	}
	return p.broker.DescribeConfigs < 0
}

// configsChecked says that the topic's configs are as fresh as they can be had.
func (b *partition) configsChecked(now time.Time) {
	switch b.state {
	case unchecked:
		b.state, b.provisional = pending, false
	case rechecking:
		if b.state = responded; errcode.TooLarge(b.response.ErrorCode) {
			b.topic.Rejected(now, b.sent.Size, b.sent.configs)
		}
	}
}

// takeConfigs backs off for the topics that got none. So it does when the connection ends first: a service that closes
// it on DescribeConfigs must not be asked again as soon as the client is back.
func (l *lookup) takeConfigs(p *Pipeline, resources []kmsg.DescribeConfigsResponseResource, now time.Time) {
	byName := make(map[string]*kmsg.DescribeConfigsResponseResource, len(resources))
	for i := range resources {
		byName[resources[i].ResourceName] = &resources[i]
	}
	inherited := 0
	for topic := range l.due {
		delete(p.configs.asked, topic)
		resource := byName[topic.Name]
		if resource == nil {
			topic.Unreadable(now, false, p.broker.DefaultLimit)
		} else if configs, ok := p.broker.ParseConfigs(resource.Configs); !ok || resource.ErrorCode != 0 {
			topic.Unreadable(now, !errcode.Retriable(resource.ErrorCode), p.broker.DefaultLimit)
		} else if topic.Read(now, configs); configs.Source == limits.SourceBroker {
			inherited = max(inherited, configs.Bytes)
		}
	}
	if inherited > 0 {
		p.shared.inheritedLimit.Store(int64(inherited))
	}
	for _, lane := range p.lanes {
		for b := lane.first; b != nil; b = b.behind {
			if l.due[b.topic] {
				b.configsChecked(now)
			}
		}
	}
}
