package buffer_test

import (
	"testing"
	"time"

	"github.com/batchfit/batchfit/internal/buffer"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestLargeBufferWastesAtMostAQuarterAndIsReused(t *testing.T) {
	for _, n := range []int{1<<20 + 1, 5_000_000, 20 << 20, 32<<20 + 4} {
		b := buffer.Get(n)
		k.Equal(t, "its capacity", cap(b.B) == buffer.Capacity(n) && cap(b.B) >= n && cap(b.B) <= n+n/4, true)
		b.Release()
		k.Equal(t, "the same buffer", buffer.Get(n), b)
	}
}

func TestIdleBuffersMakeWayForOtherSizesAndExpire(t *testing.T) {
	const largest = 40 << 20
	for n := 2 << 20; n <= largest; n += 1 << 20 {
		buffer.Get(n).Release()
		k.Equal(t, "idle bytes are within the peak and the excess", buffer.IdleBytes() <= buffer.Capacity(n)+buffer.MaxExcess, true)
	}
	for range largest >> 19 {
		buffer.Get(1 << 19)
	}
	k.Equal(t, "small buffers take their place too", buffer.IdleBytes() <= buffer.MaxExcess, true)
	buffer.Get(2 << 20).Release()
	buffer.Expire(time.Now().Add(time.Minute))
	k.Equal(t, "idle bytes after a while", buffer.IdleBytes(), 0)
}

func TestDropIdleLeavesOnlyTheBuffersInUse(t *testing.T) {
	inUse := buffer.Get(3 << 20)
	inUse.B = append(inUse.B, "kept"...)
	buffer.Get(2 << 20).Release()
	buffer.DropIdle()
	k.Equal(t, "idle bytes", buffer.IdleBytes(), 0)
	k.Equal(t, "the one in use", string(inUse.B), "kept")
}

func TestReadAheadShrinksWhileItsAllowanceIsSpent(t *testing.T) {
	const least, large = 4 << 10, 256 << 10
	var last *buffer.Buffer
	for range buffer.MaxReadAhead / large {
		last = buffer.ReadAhead(large, least)
	}
	k.Equal(t, "beyond it", cap(buffer.ReadAhead(large, least).B), least)
	last.Release()
	k.Equal(t, "once one is back", cap(buffer.ReadAhead(large, least).B), large)
}

func TestBuffersOfManySizesAreAllReusedWithinWhatIsKept(t *testing.T) {
	buffer.Keep(1 << 30)
	defer buffer.Keep(0)
	first := map[int]*buffer.Buffer{}
	for _, n := range []int{6 << 20, 10 << 20, 14 << 20} {
		first[n] = buffer.Get(n)
		first[n].Release()
	}
	for n, b := range first {
		k.Equal(t, "the same buffer", buffer.Get(n), b)
	}
}
