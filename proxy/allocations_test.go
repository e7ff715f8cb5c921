//go:build !race

package proxy_test

import (
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// proxyAllocations counts what the product's own goroutines allocate for each call of work. The race detector
// would make its pools drop buffers at random.
func proxyAllocations(work func()) (objects, bytes int64) {
	const calls = 100
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	total := func() (objects, bytes int64) {
		runtime.GC() // publishes the profile
		records := make([]runtime.MemProfileRecord, 50_000)
		n, _ := runtime.MemProfile(records, true)
		for _, record := range records[:n] {
			for frames, more := runtime.CallersFrames(record.Stack()), true; more; {
				var frame runtime.Frame
				if frame, more = frames.Next(); frame.Function == "github.com/batchfit/batchfit/internal/client.(*Conn).guard" {
					objects, bytes = objects+record.AllocObjects, bytes+record.AllocBytes
				}
			}
		}
		return objects, bytes
	}
	for range 10 {
		work()
	}
	objectsBefore, bytesBefore := total()
	for range calls {
		work()
	}
	objects, bytes = total()
	return (objects - objectsBefore) / calls, (bytes - bytesBefore) / calls
}

func TestTrafficThatNeedsNoSplitAllocatesLittleWhateverItsSize(t *testing.T) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // a pool keeps a buffer for each processor
	runtime.MemProfileRate = 1
	broker := k.NewBroker(t, 1<<20)
	client := proxytest.Start(t, broker.Addr()).Dial()
	fetched := largeFetch(18)
	broker.Script(func(e *k.Exchange) {
		if e.Key == kmsg.Fetch {
			fetched.Topics = fetched.Topics[:1]
			fetched.Topics[0].Partitions = fetched.Topics[0].Partitions[len(fetched.Topics[0].Partitions)-3:]
			e.Response = fetched
		}
	})
	tiny, huge := k.Uncompressed(k.Noise(1, 1, 1000)), k.Uncompressed(k.Noise(1, 1, 500_000))
	counted := false
	for name, work := range map[string]func(){
		"produce 1 KB":   func() { client.Produce(topic, tiny) },
		"produce 500 KB": func() { client.Produce(topic, huge) },
		"fetch 340 KB":   func() { k.Ask[*kmsg.FetchResponse](client, fetched.RequestKind()) },
	} {
		objects, bytes := proxyAllocations(work)
		t.Logf("%s: %d allocations, %d bytes", name, objects, bytes)
		k.Equal(t, name+" is within 10 allocations and 4 KiB", objects <= 10 && bytes <= 4<<10, true)
		counted = counted || objects > 0
	}
	k.Equal(t, "the profile shows the proxy's goroutines", counted, true)
}
