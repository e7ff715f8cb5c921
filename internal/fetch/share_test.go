package fetch_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func shareResponse(records []byte, acquired ...protocol.Acquired) *kmsg.ShareFetchResponse {
	partitions := []kmsg.ShareFetchResponseTopicPartition{{Records: records, AcquiredRecords: acquired}}
	return &kmsg.ShareFetchResponse{Version: 1, Topics: []kmsg.ShareFetchResponseTopic{{TopicID: events.ID, Partitions: partitions}}}
}

// request sends a ShareFetch of a group, and returns the max_records that the broker gets.
func (c *consumer) request(group string) int32 {
	req := &kmsg.ShareFetchRequest{Version: 1, GroupID: &group, MaxWaitMillis: 500, MaxBytes: 1, MaxRecords: 500, BatchSize: 500}
	frame := kmsg.NewRequestFormatter().AppendRequest(nil, req, 1)
	header, _ := protocol.ParseRequestHeader(frame)
	c.version, c.terms = 1, *c.shared.Limit(frame, header)
	return k.ParseExchange(frame[4:]).Request.(*kmsg.ShareFetchRequest).MaxRecords
}

// wantShared has the offsets from 0 to last acquired for the second time.
func (c *consumer) wantShared(records []byte, last int64, want []byte, acquired string, code int16) {
	c.t.Helper()
	frame, err := c.pass(shareResponse(records, protocol.Acquired{LastOffset: last, DeliveryCount: 2}))
	k.Must(c.t, err)
	resp := kmsg.ShareFetchResponse{Version: 1}
	k.Must(c.t, protocol.DecodeResponse(frame, &resp))
	p, ranges := resp.Topics[0].Partitions[0], ""
	for _, a := range p.AcquiredRecords {
		ranges += fmt.Sprintf("[%d-%d]", a.FirstOffset, a.LastOffset)
		k.Equal(c.t, "delivery count", a.DeliveryCount, 2)
	}
	k.Equal(c.t, "acquired", ranges, acquired)
	k.Equal(c.t, "error", p.ErrorCode, code)
	k.SameValues(c.t, [][]byte{p.Records}, [][]byte{want})
}

func TestAShareFetchAcquiresOnlyWhatFitsAndIsNotCut(t *testing.T) {
	c := newConsumer(t)
	k.Equal(t, "max_records", c.request("queue"), maxBytes/maxValue)
	batches := []batch{c.offloaded(0, maxValue), plain(1, 10), c.offloaded(2, maxValue)}
	c.wantShared(stored(append(batches, c.offloaded(3, 10))...), 2, wanted(batches...), "[0-2]", 0)
	k.Equal(t, "objects opened", len(c.store.opened), 2)
}

func TestARecordThatAShareConsumerDoesNotGetIsNotAcquiredEither(t *testing.T) {
	c := newConsumer(t)
	c.request("queue")
	first, missing, last := plain(0, 10), c.offloaded(1, 10), c.offloaded(2, 10)
	delete(c.store.objects, missing.object)
	c.wantShared(stored(first, missing, last), 2, wanted(first, last), "[0-0][2-2]", 0)
	k.Equal(t, "reported", fmt.Sprint(c.observed[0].Result, " ", c.observed[0].ShareGroup, " ", c.observed[0].Deliveries), "missing queue 2")

	alone := c.offloaded(0, 10)
	delete(c.store.objects, alone.object)
	c.wantShared(alone.stored, 0, nil, "", invalidRecord)
	c.shared.PassesMissing = true
	c.wantShared(alone.stored, 0, alone.stored, "[0-0]", 0)

	// A broker that ignores max_records.
	var batches []batch
	for offset := range int64(10_000) {
		batches = append(batches, c.offloaded(offset, 10))
	}
	c.wantShared(stored(batches...), 9999, wanted(batches[:1024]...), "[0-1023]", 0)
	for offset := range int64(100) {
		batches[offset] = c.offloaded(offset, maxValue)
	}
	c.wantShared(stored(batches[:100]...), 99, wanted(batches[:35]...), "[0-34]", 0)
	left := c.observed[len(c.observed)-1]
	k.Equal(t, "a record that was left out, and whether the group waits for it", fmt.Sprint(left.Result, " ", left.GroupWaits), "unreachable false")
}

func TestAShareGroupWaitsUntilItsObjectHasReallyBeenRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newConsumer(t)
		b := c.offloaded(0, 1000)
		c.store.hangs = map[string]bool{b.object: true}
		for _, records := range [][]byte{b.stored, nil, nil} {
			ctx, giveUp := context.WithTimeout(t.Context(), 30*time.Second)
			c.ctx = ctx
			c.request("queue")
			_, _ = c.pass(shareResponse(records, protocol.Acquired{DeliveryCount: 1}))
			giveUp()
			k.Equal(t, "max_records", c.request("queue"), 0)
		}

		c.ctx = t.Context()
		for range 10 {
			c.reconnect()
			start := time.Now()
			_, err := c.pass(shareResponse(nil))
			k.Must(t, err)
			k.Equal(t, "each member's empty response is held for", time.Since(start), 500*time.Millisecond)
			k.Equal(t, "the members check it once", c.shared.Pool.Usage().Held <= buffer.Capacity(1000), true)
		}
		c.store.set(func() { clear(c.store.hangs) })
		time.Sleep(5 * time.Second)
		_, _ = c.pass(shareResponse(nil))
		k.Equal(t, "max_records once it has been read", c.request("queue"), 2)
	})
}

func TestAShareGroupAcquiresNothingWhileTheStoreIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newConsumer(t)
		b := c.offloaded(0, 1000)
		c.store.fails[""] = errDown
		c.request("queue")
		var giveUp context.CancelFunc
		c.ctx, giveUp = context.WithTimeout(t.Context(), 30*time.Second)
		defer giveUp()
		_, err := c.pass(shareResponse(b.stored, protocol.Acquired{DeliveryCount: 1}))
		k.Equal(t, "the response is held until the consumer gives up", errors.Is(err, context.DeadlineExceeded), true)
		k.Equal(t, "result", c.observed[0].Result, observe.StubUnreachable)
		k.Equal(t, "the group waits", c.observed[0].GroupWaits, true)

		c.ctx = t.Context()
		c.reconnect()
		k.Equal(t, "max_records of another group", c.request("other"), 2)
		for _, results := range []string{"0 unreachable", ""} {
			k.Equal(t, "max_records", c.request("queue"), 0)
			start := time.Now()
			_, err = c.pass(shareResponse(nil))
			k.Must(t, err)
			k.Equal(t, "the empty response is held for", time.Since(start), 500*time.Millisecond)
			k.Equal(t, "results", c.results(), results)
			clear(c.store.fails)
		}
		k.Equal(t, "max_records once the store is back", c.request("queue"), 2)

		c.store.fails[""] = errDown
		time.AfterFunc(10*time.Second, func() { c.store.set(func() { clear(c.store.fails) }) })
		c.wantShared(b.stored, 0, b.want, "[0-0]", 0)
		k.Equal(t, "max_records after a held response", c.request("queue"), 2)
	})
}
