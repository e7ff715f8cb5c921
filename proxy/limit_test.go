package proxy_test

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func TestBatchOverALoweredLimitIsSplitAndThoseBehindItAreReplayed(t *testing.T) {
	broker, p, client := start(t)
	tiny := k.Uncompressed(k.Noise(3, 1, 100))
	batches := []k.Batch{idempotent(small(1), 0), idempotent(small(2), 5), idempotent(tiny, 10), idempotent(small(4), 11)}
	k.WantCode(t, client.Produce(topic, batches[0]), nil)

	setLimit(broker, 3000)
	reached, open := gate(t, broker)
	client.Send(k.Produce(topic, batches[1]), k.Produce(topic, batches[2]), kmsg.NewPtrMetadataRequest(), k.Produce(topic, batches[3]))
	<-reached
	client.SendRaw([]byte{0, 0, 0, 0}) // the proxy logs this only when it has forwarded all before
	p.WantLog("bad_request")
	open()
	k.Equal(t, "offset", client.Response().BaseOffset, 5)
	k.Equal(t, "offset", client.Response().BaseOffset, 10)
	k.Receive[*kmsg.MetadataResponse](client)
	k.Equal(t, "offset", client.Response().BaseOffset, 11)
	wantStored(t, broker, batches...)
	k.Equal(t, "limit", p.Metric("batchfit_topic_limit_bytes"), 3000)
	k.Equal(t, "batches rejected behind the first", p.Metric("batchfit_broker_errors_total", "OUT_OF_ORDER")+p.Metric("batchfit_broker_errors_total", "MESSAGE_TOO_LARGE"), 3)
	k.Equal(t, "batches that were out of order", p.Metric("batchfit_broker_errors_total", "OUT_OF_ORDER"), 1)
}

func TestRejectionStandsIfSendingAgainWouldReorder(t *testing.T) {
	broker, p, client := start(t)
	k.WantCode(t, client.Produce(topic, small(1)), nil)
	setLimit(broker, 3000)
	// The rejection is held back until the request behind it has left the proxy, which the fault behind that shows.
	reached, open := gate(t, broker)
	tiny := k.Uncompressed(k.Noise(3, 1, 100))
	client.Send(k.Produce(topic, small(2)), k.Produce(topic, tiny))
	client.SendRaw([]byte{0, 0, 0, 0})
	<-reached
	p.WantLog("bad_request")
	open()
	k.WantCode(t, client.Response(), kerr.MessageTooLarge)
	k.WantCode(t, client.Response(), nil)
	wantStored(t, broker, small(1), tiny)
	p.WantLog("would reorder")
}

func TestRaisedLimitIsFollowed(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		k.WantCode(t, client.Produce(topic, large(1)), nil)
		setLimit(broker, 100_000)
		time.Sleep(time.Second)
		k.WantCode(t, client.Produce(topic, large(1)), nil)
		k.Equal(t, "batches that went whole", p.Batches("fit"), 1)
	})
}

func TestRememberedLimitNeverFailsABatchThatTheBrokerTakes(t *testing.T) {
	broker, _, client := start(t)
	k.WantCode(t, client.Produce(topic, small(1)), nil)
	setLimit(broker, 100_000)
	k.WantCode(t, client.Produce(topic, k.Uncompressed(k.Noise(2, 1, 50_000))), nil)
}

func TestLimitIsLearnedWhereConfigsMayNotBeRead(t *testing.T) {
	broker, p, client := start(t)
	denyConfigs(broker)
	var batches []k.Batch
	for i := range uint64(10) {
		batches = append(batches, large(i), small(i+100))
		client.Send(k.Produce(topic, large(i)), k.Produce(topic, small(i+100)))
	}
	for range batches {
		k.WantCode(t, client.Response(), nil)
	}
	wantStored(t, broker, batches...)
	k.Equal(t, "DescribeConfigs requests", len(broker.Requests(kmsg.DescribeConfigs)), 1)
	if learned := p.Metric("batchfit_topic_limit_bytes", `source="learned"`); learned > limit || learned < limit*8/10 {
		t.Errorf("learned a limit of %d, want close under %d", learned, limit)
	}
	if rejections := p.Metric("batchfit_broker_errors_total"); rejections > 6 {
		t.Errorf("it took %d rejections", rejections)
	}
}

func TestUnknownLimitStoresNothingAheadOfARecordThatCannotFit(t *testing.T) {
	broker, _, client := start(t)
	denyConfigs(broker)
	batch := k.Uncompressed(slices.Concat(k.Noise(1, 30, 1000), k.Noise(2, 1, 12_000)))
	k.WantCode(t, client.Produce(topic, batch), kerr.MessageTooLarge)
	wantStored(t, broker)
}

func TestServiceThatHangsUpOnDescribeConfigsIsNotAskedAgainAtOnce(t *testing.T) {
	broker, p, client := start(t)
	broker.Script(func(e *k.Exchange) { e.Hangup = e.Key == kmsg.DescribeConfigs })
	client.Send(k.Produce(topic, large(1)))
	client.WantClosed()
	p.WaitIdle()
	k.WantCode(t, p.Dial().Produce(topic, large(1)), nil)
}

func TestUnknownTopicIDGetsTheBrokersError(t *testing.T) {
	_, _, client := start(t)
	req := k.Produce("", small(1))
	req.Version, req.Topics[0].TopicID = 13, [16]byte{1}
	client.Send(req)
	k.WantCode(t, client.Response(), kerr.UnknownTopicID)
}

func TestFlagModeChangesNothingAndReportsTheTrueLimitAtOnce(t *testing.T) {
	broker, p, client := start(t, proxytest.Mode(config.Flag))
	sent := client.Send(k.Produce(topic, large(1)))
	k.WantCode(t, client.Response(), kerr.MessageTooLarge)
	k.Equal(t, "the same bytes", bytes.Equal(broker.Requests(kmsg.Produce)[0].Frame, sent[4:]), true)
	p.WantLog(`"client_id":"test-client"`, `"topic":"events"`, `"partition":0`, `"batch_bytes":45466`, `"records":45`,
		`"largest_record_bytes":1007`, `"limit_bytes":10000`, `"limit_source":"topic"`, `"outcome":"flagged"`)

	setLimit(broker, 3000)
	k.WantCode(t, client.Produce(topic, small(2)), kerr.MessageTooLarge)
	k.Equal(t, "limit", p.Metric("batchfit_topic_limit_bytes"), 3000)
	k.Equal(t, "flagged", p.Batches("flagged"), 2)
}

func TestFlagModeReportsALossThatAClientWithoutAcksCannotSee(t *testing.T) {
	broker, p, client := start(t, proxytest.Mode(config.Flag))
	client.Send(withoutAcks(k.Produce(topic, large(1))))
	client.WantClosed()
	k.Equal(t, "acks", broker.Requests(kmsg.Produce)[0].Produce().Acks, 0)
	p.WantLog(`"outcome":"flagged"`)
}

func TestRejectModeRejectsOversizedPartitionsItselfAndForwardsTheRest(t *testing.T) {
	broker, p, client := start(t, proxytest.Mode(config.Reject))
	responses := k.Ask[*kmsg.ProduceResponse](client, k.Produce(topic, small(1), large(2))).Topics[0].Partitions
	k.WantCode(t, responses[0], nil)
	k.WantCode(t, responses[1], kerr.MessageTooLarge)
	k.WantCode(t, client.Produce(topic, large(3)), kerr.MessageTooLarge)
	client.Send(withoutAcks(k.Produce(topic, small(4), large(5))))
	waitStored(t, broker, 10)

	wantStored(t, broker, small(1), small(4))
	for _, sent := range broker.Requests(kmsg.Produce) {
		k.Equal(t, "partitions sent", len(sent.Produce().Topics[0].Partitions), 1)
	}
	k.Eventually(t, "three are rejected", func() bool { return p.Batches("rejected") == 3 })
}
