//go:build integration

package integration

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// shareGroup sets up the group that is named as the topic, to read from the start. Each config is name=value.
func (c cluster) shareGroup(topic string, configs ...string) {
	c.t.Helper()
	group := kmsg.IncrementalAlterConfigsRequestResource{ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: topic}
	for _, line := range append(configs, "share.auto.offset.reset=earliest", "share.heartbeat.interval.ms=500") {
		name, value, _ := strings.Cut(line, "=")
		group.Configs = append(group.Configs, kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: name, Value: &value})
	}
	req := kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{group}}
	resp, err := req.RequestWith(c.ctx(), c.client(c.Addr()))
	k.Must(c.t, err)
	if result := resp.Resources[0]; result.ErrorCode != 0 {
		c.t.Fatalf("setting the group's configs: %v: %s", kerr.ErrorForCode(result.ErrorCode), *result.ErrorMessage)
	}
	settle()
}

// shareLag returns how many records of partition 0 the topic's group has neither acknowledged nor dropped.
func (c cluster) shareLag(topic string) int64 {
	c.t.Helper()
	client := c.client(c.Addr())
	defer client.Close()
	req := kmsg.DescribeShareGroupOffsetsRequest{Groups: []kmsg.DescribeShareGroupOffsetsRequestGroup{
		{GroupID: topic, Topics: []kmsg.DescribeShareGroupOffsetsRequestGroupTopic{{Topic: topic, Partitions: []int32{0}}}},
	}}
	resp, err := req.RequestWith(c.ctx(), client)
	k.Must(c.t, err)
	k.Must(c.t, kerr.ErrorForCode(resp.Groups[0].ErrorCode))
	return resp.Groups[0].Topics[0].Partitions[0].Lag
}

func shareConsumer(t *testing.T, p *proxytest.Proxy, topic string, records int, settings ...string) *driver {
	return startDriver(t, java(t, "4.4.0", "ShareConsume"), append([]string{p.Addr(), topic, fmt.Sprint(records)}, settings...)...)
}

// inOrder sorts lines by their numbers, as a share group keeps no order.
func inOrder(values [][]byte) [][]byte {
	return slices.SortedFunc(slices.Values(values), bytes.Compare)
}

func TestShareConsumerGetsEveryLargeRecord(t *testing.T) {
	t.Parallel()
	c := newKafka(t)
	p, topic, values := proxytest.Start(t, c.Addr(), offloadTo(storeOf(t, "S3"))), c.topic(), amongSmall(3_000_000, 20_000_000, 3_000_000)
	c.shareGroup(topic)
	c.write(p.Addr(), topic, values)
	c.wantStubs(topic, values)
	consumer := shareConsumer(t, p, topic, len(values)).finish()
	k.SameValues(t, inOrder(consumer.consumed()), values)
	k.Equal(t, "errors", len(consumer.printed("error")), 0)
}

func TestShareGroupDropsNothingWhileTheStoreIsDown(t *testing.T) {
	t.Parallel()
	const lock, deliveries = time.Second, 3
	c, folder := newKafka(t), storeOf(t, "folder")
	p, topic, values := proxytest.Start(t, c.Addr(), offloadTo(folder)), c.topic(), amongSmall(3_000_000, 3_000_000)
	c.shareGroup(topic, fmt.Sprint("share.record.lock.duration.ms=", lock.Milliseconds()), fmt.Sprint("share.delivery.count.limit=", deliveries))
	c.write(p.Addr(), topic, values)
	bringUp := takeDown(t, folder)
	// It gives up on a held response and asks again, which would use up the record's deliveries.
	consumer := shareConsumer(t, p, topic, len(values), "request.timeout.ms=1500")
	k.Eventually(t, "a stub is acquired", func() bool { return stubsMet(p, "unreachable") > 0 })
	time.Sleep(3 * deliveries * lock)
	k.Equal(t, "a large record was consumed", slices.ContainsFunc(consumer.consumed(), func(value []byte) bool { return len(value) != len(values[0]) }), false)

	bringUp()
	consumer.waitConsumed(len(values))
	k.SameValues(t, inOrder(consumer.consumed()), values)
}

func TestShareConsumerGetsAnErrorAtAMissingObject(t *testing.T) {
	t.Parallel()
	c, folder := newKafka(t), storeOf(t, "folder")
	p, topic := proxytest.Start(t, c.Addr(), offloadTo(folder)), c.topic()
	c.shareGroup(topic, "share.record.lock.duration.ms=1000", "share.delivery.count.limit=2")
	values, _ := c.loseObject(p, folder, topic)
	consumer := shareConsumer(t, p, topic, len(values))
	k.Eventually(t, "the application gets an error", func() bool { return len(consumer.printed("error")) > 0 })
	k.Contains(t, consumer.printed("error")[0], "KafkaException: Unexpected error code 87")
	k.Eventually(t, "the broker has dropped the record at its delivery limit", func() bool { return c.shareLag(topic) == 0 })
	consumer.waitConsumed(len(values) - 1)
	k.SameValues(t, inOrder(consumer.consumed()), slices.Delete(values, 10, 11))
}
