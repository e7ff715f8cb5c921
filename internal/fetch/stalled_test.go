package fetch_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/batchfit/batchfit/internal/buffer"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestAnObjectForWhichTheStoreHangsHoldsUpOneResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newConsumer(t)
		hung, other := c.offloaded(0, 1000), c.offloaded(1, 1000)
		c.store.hangs = map[string]bool{hung.object: true}
		for _, wait := range []time.Duration{5 * time.Second, 0, 0, 0} {
			start := time.Now()
			c.reconnect()
			got, _ := c.fetch(hung.stored, other.stored)
			k.SameValues(t, [][]byte{got[0].RecordBatches, got[1].RecordBatches}, [][]byte{nil, other.want})
			k.Equal(t, "the response waits", time.Since(start), wait)
			k.Equal(t, "results", c.results(), "0 unreachable, 1 resolved")
			k.Contains(t, c.observed[0].Cause, "has not finished with 1000 bytes in 5s")
			time.Sleep(time.Minute)
		}
		c.store.set(func() { clear(c.store.hangs) })
		c.wantFetched(hung.stored, nil, 0, "0 unreachable")
		synctest.Wait()
		c.wantFetched(hung.stored, hung.want, 0, "0 resolved")
	})
}

func TestChecksOfHungObjectsTakeTheMemoryOfOneAndEachGetsItsTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newConsumer(t)
		hung := []batch{c.offloaded(0, maxValue), c.offloaded(0, maxValue), c.offloaded(0, maxValue)}
		c.store.hangs = map[string]bool{hung[0].object: true, hung[1].object: true, hung[2].object: true}
		fetchAll := func() {
			for i := range 4 * len(hung) {
				c.reconnect()
				c.fetch(hung[i%len(hung)].stored)
			}
			synctest.Wait()
		}
		for range 20 {
			fetchAll()
			k.Equal(t, "memory held", c.shared.Pool.Usage().Held, buffer.Capacity(maxValue))
			time.Sleep(time.Second)
		}
		c.store.set(func() { delete(c.store.hangs, hung[1].object) })
		for range 16 { // a round of checks
			fetchAll()
			time.Sleep(time.Second)
		}
		c.wantFetched(hung[1].stored, hung[1].want, 0, "0 resolved")
	})
}

func TestAnObjectThatOnceHungIsNotReportedUnreachableLater(t *testing.T) {
	for name, since := range map[string]func(*consumer, batch){
		"after some minutes": func(*consumer, batch) { time.Sleep(5 * time.Minute) },
		"after a share group has read it": func(c *consumer, b batch) {
			c.request("queue")
			c.wantShared(b.stored, 0, b.want, "[0-0]", 0)
			c.version, c.terms = 17, protocol.FetchTerms{MaxBytes: maxBytes}
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := newConsumer(t)
				b := c.offloaded(0, 1000)
				c.store.hangs = map[string]bool{b.object: true}
				c.wantFetched(b.stored, nil, 0, "0 unreachable")
				clear(c.store.hangs)
				since(c, b)
				c.wantFetched(b.stored, b.want, 0, "0 resolved")
			})
		})
	}
}
