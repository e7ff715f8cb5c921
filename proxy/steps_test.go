package proxy_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// steps is a proxy whose broker responds to each Produce request only when the test says so. Between two responses the
// test sees all that the proxy sends without waiting for another.
type steps struct {
	t       *testing.T
	network *k.VirtualNetwork
	broker  *k.Broker
	proxy   *proxytest.Proxy
	client  *k.Client

	turns     chan func(*k.Exchange)
	responded int
}

func inSteps(t *testing.T, test func(*testing.T, *steps), settings ...proxytest.Setting) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := &steps{t: t, network: new(k.VirtualNetwork), turns: make(chan func(*k.Exchange))}
		s.broker = virtualBroker(t, s.network)
		s.proxy = startVirtualProxy(t, s.network, s.broker, nil, settings...)
		s.broker.Set(func(state *k.BrokerState) { state.ReadsAhead = true })
		s.broker.Script(func(e *k.Exchange) {
			if e.Key != kmsg.Produce {
				return
			}
			select {
			case script := <-s.turns:
				if script != nil {
					script(e)
				}
			case <-t.Context().Done():
			}
		})
		synctest.Wait()
		s.client = s.proxy.Dial()
		test(t, s)
	})
}

// withAndWithoutJournal is inSteps for both.
func withAndWithoutJournal(t *testing.T, test func(*testing.T, *steps)) {
	t.Parallel()
	t.Run("no journal", func(t *testing.T) { inSteps(t, test) })
	t.Run("journal", func(t *testing.T) { inSteps(t, test, state(t.TempDir())) })
}

// inFlight returns the Produce requests without a response, once the proxy has nothing more to do.
func (s *steps) inFlight() []*k.Exchange {
	synctest.Wait()
	return s.broker.Requests(kmsg.Produce)[s.responded:]
}

func (s *steps) wantInFlight(n int) {
	s.t.Helper()
	k.Equal(s.t, "Produce requests in flight", len(s.inFlight()), n)
}

// respond has the broker handle the oldest of them, after the script if there is one.
func (s *steps) respond(script func(*k.Exchange)) {
	s.t.Helper()
	k.Equal(s.t, "a request is in flight", len(s.inFlight()) > 0, true)
	s.turns <- script
	s.responded++
	synctest.Wait()
}

// drain responds to n requests, and fails the test if anything is sent, or the client gets a response, before the last.
func (s *steps) drain(n int) {
	s.t.Helper()
	for ; n > 0; n-- {
		s.wantInFlight(n)
		s.client.WantNoResponse()
		s.respond(nil)
	}
}

// letGo has the broker respond at once from now on.
func (s *steps) letGo() { close(s.turns) }

// current returns an idempotent batch whose records are of the present.
func current(batch k.Batch, sequence int32) k.Batch {
	k.Stamped(time.Now(), batch.Records)
	return idempotent(batch, sequence)
}
