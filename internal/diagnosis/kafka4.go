package diagnosis

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/observe"
)

// The newest Produce version of some releases of Kafka.
const produceOfKafka10, produceOfKafka20, produceOfKafka21 = 5, 6, 7

// OldestOnKafka4 holds the oldest version that Kafka 4.4 accepts of each client API that has lost some (KIP-896).
var OldestOnKafka4 = map[kmsg.Key]int16{
	kmsg.Produce: 3, kmsg.Fetch: 4, kmsg.ListOffsets: 1, kmsg.OffsetCommit: 2, kmsg.OffsetFetch: 1,
	kmsg.CreateTopics: 2, kmsg.DeleteTopics: 1, kmsg.OffsetForLeaderEpoch: 2,
	kmsg.DescribeACLs: 1, kmsg.CreateACLs: 1, kmsg.DeleteACLs: 1, kmsg.DescribeConfigs: 1,
	kmsg.AlterReplicaLogDirs: 1, kmsg.DescribeLogDirs: 1,
	kmsg.CreateDelegationToken: 1, kmsg.RenewDelegationToken: 1, kmsg.ExpireDelegationToken: 1, kmsg.DescribeDelegationToken: 1,
}

// OldAPI is a client's use of a version that Kafka 4 rejects.
type OldAPI struct {
	ClientID, API string
	Version       int16
}

// RejectedByKafka4 returns those of the findings that have not ended, each once, in order.
func (e *Engine) RejectedByKafka4(now time.Time) (old []OldAPI) {
	e.mu.Lock()
	namesakes := e.namesakes()
	for key, c := range e.clients {
		if len(c.oldVersions.timeline) == 0 || !c.endedAt(&c.oldVersions, namesakes[key.id], now).IsZero() {
			continue
		}
		for _, api := range c.oldAPIs() {
			old = append(old, OldAPI{observe.Text(key.id), api.Name(), c.apis[api]})
		}
	}
	e.mu.Unlock()
	slices.SortFunc(old, func(a, b OldAPI) int {
		return cmp.Or(cmp.Compare(a.ClientID, b.ClientID), cmp.Compare(a.API, b.API), cmp.Compare(a.Version, b.Version))
	})
	return slices.Compact(old)
}

func (c *client) oldAPIs() []kmsg.Key {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c.apis)), func(key kmsg.Key) bool { return c.apis[key] >= OldestOnKafka4[key] })
}

func (e *Engine) bridges() bool { return e.settings != nil && e.settings.Bridge }

func (e *Engine) rejectsProduceOf(c *client) bool {
	return e.broker.RejectsOldProduce && !e.bridges() && slices.Contains(c.oldAPIs(), kmsg.Produce)
}

func (v *clientView) rejectedByKafka4() Finding {
	f, _ := v.outline(&v.oldVersions, "refused_by_kafka_4", "Kafka 4 rejects this client")
	old, isKafka4 := v.oldAPIs(), v.engine.broker.RejectsOldProduce
	names := make([]string, len(old))
	for i, key := range old {
		names[i] = fmt.Sprintf("%s v%d (it needs v%d)", key.Name(), v.apis[key], OldestOnKafka4[key])
	}
	var formats, now string
	if old[0] == kmsg.Produce {
		formats = "It also rejects the message formats of those Produce versions, v0 and v1."
	}
	lost, onlyProduces := new(losses), slices.Equal(old, []kmsg.Key{kmsg.Produce})
	if v.engine.rejectsProduceOf(v.client) {
		lost = v.unanswered(func(*trouble) bool { return true })
	}
	switch lost.into(&f); {
	case onlyProduces && v.engine.bridges():
		if now = "batchfit converts its requests, as --bridge is on."; f.State == Active {
			f.State = Contained
		}
	case isKafka4:
		f.Severity, now = isError, "This cluster is Kafka 4."
	case v.engine.broker.NewestProduce > 0:
		now = "This cluster still accepts it."
	}
	f.Options = offered(v.who.newerVersions(old))
	if onlyProduces && !v.engine.bridges() {
		f.Options = append(f.Options, Option{Changes: []Change{{Where: inProxy, Setting: "--bridge", Value: "true", Text: "run batchfit with --bridge"}}, Note: "It carries producers only."})
	}
	f.Evidence = sentences(fmt.Sprintf("%s uses %s. Kafka 4 closes the connection on that.", v.who, strings.Join(names, ", ")), formats, now, lost.String())
	return f.complete("")
}

// newerVersions moves the client to API versions that both Kafka 4 and today's broker accept.
func (who identity) newerVersions(old []kmsg.Key) Option {
	release := [3]int{2, 1, 0}
	switch produce := who.broker.NewestProduce; {
	case produce == 0 || produce >= produceOfKafka21:
	case produce == produceOfKafka20:
		release = [3]int{2, 0, 0}
	case produce == produceOfKafka10:
		release = [3]int{1, 0, 0}
	case produce >= OldestOnKafka4[kmsg.Produce]:
		release = [3]int{0, 11, 0}
	default:
		return step(inBroker, "upgrade the cluster to Kafka 2.1 or later first").noting("Clients cannot use versions that their broker lacks.")
	}
	upgrade := func(name, version string) Option {
		return Option{Changes: []Change{{Where: inClient, Setting: name, Value: version, Text: fmt.Sprintf("use %s %s or later", name, version)}}}
	}
	return who.inEachLibrary(func(who identity) Option {
		switch who.software {
		case java:
			o := upgrade("kafka-clients", "3.9.1")
			if who.broker.NewestProduce < produceOfKafka21 {
				o.Changes[0].Text = "use kafka-clients 3.9.1, as 4.0 needs a broker of 2.1 or later"
			}
			return o
		case librdkafka:
			return upgrade("librdkafka", "2.6.1").with(setting(inClient, "", "api.version.request", "true"))
		case sarama:
			o := setting(inClient, "", "Config.Version", fmt.Sprintf("V%d_%d_%d_0", release[0], release[1], release[2]))
			if slices.Contains(old, kmsg.OffsetCommit) { // older ones commit with v1, whatever their Version
				return upgrade("Sarama", "1.42.0").with(o)
			}
			return o
		case kafkaPython:
			o := setting(inClient, "", "api_version", fmt.Sprintf("(%d, %d, %d)", release[0], release[1], release[2]))
			return upgrade("kafka-python", "2.1.0").with(o)
		case franzGo:
			return step(inClient, "remove the MaxVersions option")
		case kafkaGo:
			return upgrade("kafka-go", "0.4.48")
		case kafkaJS:
			return upgrade("KafkaJS", "2.2.4")
		}
		return step(inApplication, "move to another library, such as KafkaJS 2.2.4, as no release of "+who.name+" has those versions")
	})
}
