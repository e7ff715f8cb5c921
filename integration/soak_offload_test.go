//go:build integration

package integration

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// soakLine returns the record with a number. One in 331 is too large for its topic, and is offloaded.
func soakLine(number int) []byte {
	if number%331 == 0 {
		return line(number, 20_000+number%100_000)
	}
	return line(number, soakRecordBytes)
}

// isSoakLine reports whether a value is intact, and returns its number.
func isSoakLine(value []byte) (number int, intact bool) {
	number, err := strconv.Atoi(string(value[:8]))
	return number, err == nil && bytes.Equal(value, soakLine(number))
}

// storeState is how the soak's S3 server behaves.
type storeState int32

const (
	storeUp storeState = iota
	storeSlow
	storeDown
	storeFailsAfterWriting
	storeStates
)

// moodyStore is the relay to that server.
type moodyStore struct {
	state atomic.Int32
	// requests counts those that met each state.
	requests [storeStates]atomic.Int64
}

func (s *moodyStore) handle(w http.ResponseWriter, r *http.Request, server http.Handler) {
	state := storeState(s.state.Load())
	if state == storeFailsAfterWriting && r.Method != http.MethodPut {
		state = storeUp
	}
	s.requests[state].Add(1)
	switch state {
	case storeSlow:
		time.Sleep(700 * time.Millisecond)
	case storeDown:
		hangUp()
	case storeFailsAfterWriting:
		server.ServeHTTP(httptest.NewRecorder(), r)
		hangUp()
	}
	server.ServeHTTP(w, r)
}

// vary takes the store through each bad state in turn, for up to 3 s after a request has met it, and leaves it up at the end.
func (s *moodyStore) vary(choices *rand.Rand, end time.Time) {
	for turn := int32(0); time.Now().Before(end); turn++ {
		time.Sleep(time.Duration(1000+choices.IntN(4000)) * time.Millisecond)
		state := 1 + turn%(int32(storeStates)-1)
		before := s.requests[state].Load()
		s.state.Store(state)
		for s.requests[state].Load() == before && time.Now().Before(end) {
			time.Sleep(10 * time.Millisecond)
		}
		time.Sleep(time.Duration(choices.IntN(3000)) * time.Millisecond)
		s.state.Store(int32(storeUp))
	}
}

func (s *moodyStore) String() string {
	return fmt.Sprintf("of the requests to S3, %d were slow, %d found it down and %d failed after it had written",
		s.requests[storeSlow].Load(), s.requests[storeDown].Load(), s.requests[storeFailsAfterWriting].Load())
}

// follow consumes a topic through a proxy while the faults go on. It must get every offset in order, intact, and no error.
// The function that it returns waits until it has reached the end.
func (c cluster) follow(name, address, topic string) (catchUp func()) {
	consumer := c.client(address, kgo.ConsumeTopics(topic), kgo.FetchMinBytes(100_000), kgo.FetchMaxWait(500*time.Millisecond))
	ctx, stop := context.WithCancel(c.t.Context())
	var next atomic.Int64
	var running sync.WaitGroup
	running.Go(func() {
		for fetches := consumer.PollFetches(ctx); ctx.Err() == nil; fetches = consumer.PollFetches(ctx) {
			if err := fetches.Err(); err != nil {
				c.t.Errorf("%s: the consumer got an error at offset %d: %v", name, next.Load(), err)
				return
			}
			for r := range fetches.RecordsAll() {
				if _, intact := isSoakLine(r.Value); !intact || r.Offset != next.Load() {
					c.t.Errorf("%s: the consumer got offset %d for %d; intact: %t", name, r.Offset, next.Load(), intact)
					return
				}
				next.Add(1)
			}
		}
	})
	c.t.Cleanup(running.Wait)
	return func() {
		defer stop()
		end := c.end(topic, 0)
		k.Eventually(c.t, "the consumer of "+name+" is at the end", func() bool { return next.Load() == end })
	}
}
