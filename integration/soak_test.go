//go:build integration

package integration

import (
	"flag"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

var (
	soakTime = flag.Duration("soak", 30*time.Second, "how long the soak test kills brokers and replicas of the proxy")
	soakSeed = flag.Uint64("soak-seed", 1, "the seed of the soak test's choices")
)

const (
	soakRecordBytes = 1000
	// soakBacklog bounds a producer's queue, as buffer.memory would. On a busy machine the far ones cannot keep up.
	soakBacklog = 10_000
)

// TestSoak runs alone: its kills need the machine's full attention to stay as short as they are in production.
func TestSoak(t *testing.T) {
	started, err := realkafka.Start(realkafka.Options{Version: "4.4.0", Brokers: 3, RoundTrip: roundTrip, Properties: []string{"min.insync.replicas=2"}})
	k.Must(t, err)
	defer started.Close()
	c := cluster{started, t}
	// Half of the producers are far from the brokers, so that the faults meet pipelined pieces. The near ones offload to
	// S3, which has faults of its own, and the far ones to a topic on the brokers that are killed.
	var bucket moodyStore
	pairs := []*replicas{
		c.twoReplicasWith(beforeS3(t, bucket.handle), c.Addr(), "--offload", storeOf(t, "S3")),
		c.twoReplicasWith(nil, c.DistantAddr(), "--offload", storeOf(t, "topic")),
	}

	topics, addresses, producers, consumers := map[string]string{}, map[string]string{}, map[string]*driver{}, map[string]func(){}
	for i, client := range slices.Sorted(maps.Keys(strictProducers)) {
		for j, timestamps := range timestampTypes {
			pair := (i + j) % 2
			name := client + ", " + timestamps + ", " + []string{"near", "far"}[pair]
			topics[name] = c.topic(tenRecords, "message.timestamp.type="+timestamps)
			addresses[name] = pairs[pair].address
			producers[name] = strictProducers[client](t, addresses[name], topics[name])
			consumers[name] = c.follow(name, addresses[name], topics[name])
		}
	}
	end := time.Now().Add(*soakTime)
	var feeders sync.WaitGroup
	for _, producer := range producers {
		feeders.Go(func() {
			for next := 0; time.Now().Before(end); time.Sleep(200 * time.Millisecond) {
				records := 100
				if next-producer.linesPrinted() >= soakBacklog {
					records = 1 // librdkafka's driver polls for results only when it has input
				}
				for range records {
					producer.send(soakLine(next))
					next++
				}
			}
		})
	}
	feeders.Go(func() { bucket.vary(rand.New(rand.NewPCG(*soakSeed, 1)), end) })

	choices := rand.New(rand.NewPCG(*soakSeed, 0))
	brokerKills, proxyKills, cuts := 0, 0, 0
	for time.Now().Before(end) {
		time.Sleep(time.Duration(1000+choices.IntN(3000)) * time.Millisecond)
		k.Eventually(t, "five sends are in flight", func() bool {
			return slices.ContainsFunc(c.Nodes, func(node *realkafka.Broker) bool { return node.Link.InFlight() >= 5 }) || time.Now().After(end)
		})
		switch fault := choices.IntN(6); {
		case fault == 0:
			for _, pair := range pairs {
				pair.cutConnections()
			}
			cuts++
			continue
		case fault < 4:
			victim := choices.IntN(2)
			for _, pair := range slices.Backward(pairs) { // the far one first, while its sends are in flight
				k.Must(t, pair.processes[victim].Restart(os.Kill))
				proxyKills++
			}
			continue
		}
		k.Must(t, c.Nodes[choices.IntN(3)].Restart(os.Kill))
		brokerKills++
		for _, topic := range topics {
			k.Eventually(t, "all replicas are in sync", func() bool { return len(c.describe(topic).Partitions[0].ISR) == 3 })
		}
	}
	feeders.Wait()
	t.Logf("%d kills of a broker, %d of a replica, and %d cuts of all connections; at least %d retries were found partly or wholly stored",
		brokerKills, proxyKills, cuts, strings.Count(pairs[0].log()+pairs[1].log(), `"recovered":true`))
	t.Log(&bucket)
	for name, producer := range producers {
		c.audit(name, addresses[name], topics[name], producer.finish())
		consumers[name]()
	}
	most := 0
	for _, node := range c.Nodes {
		most = max(most, node.Link.MostInFlight())
	}
	k.Equal(t, "most sends in flight", most, 5)
}

// audit checks a producer's acknowledged records against the log, which it reads through a proxy.
func (c cluster) audit(name, address, topic string, producer *driver) {
	stored := map[string]int{}
	offloaded, doubled, reordered, last := 0, 0, 0, -1
	c.scanAt(address, topic, 0, func(r *kgo.Record) {
		id := string(r.Value[:8])
		number, intact := isSoakLine(r.Value)
		if !intact {
			c.t.Errorf("%s: record %s was changed", name, id)
		}
		if len(r.Value) > soakRecordBytes {
			offloaded++
		}
		if stored[id]++; stored[id] > 1 {
			doubled++
		} else if number < last {
			reordered++
		}
		last = max(last, number)
	})
	acknowledged, lost := producer.printed("ok"), 0
	for _, report := range acknowledged {
		if stored[report[:8]] == 0 {
			lost++
		}
	}
	failed := len(producer.printed("error"))
	c.t.Logf("%s: %d acknowledged, %d of them offloaded, %d failed, %d lost, %d doubled, %d reordered", name, len(acknowledged), offloaded, failed, lost, doubled, reordered)
	if len(acknowledged) == 0 || offloaded == 0 || failed+lost+doubled+reordered > 0 || !producer.cmd.ProcessState.Success() {
		c.t.Errorf("%s did not get through cleanly", name)
	}
}
