package proxy_test

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kerr"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

func TestStoppingFinishesTheBatchThatIsHalfStored(t *testing.T) {
	broker, p, client := start(t)
	reached, open := gate(t, broker)
	client.Send(k.Produce(topic, large(1)))
	<-reached
	go p.Stop()
	k.Eventually(t, "the proxy is unready", func() bool { return p.Ready() != nil })
	open()
	k.WantCode(t, client.Response(), nil)
	wantStored(t, broker, large(1))
}

// drain starts to drain the proxy, and returns how to tell whether that has ended.
func drain(ctx context.Context, p *proxytest.Proxy) (ended func() bool) {
	draining, end := context.WithCancel(context.Background())
	go func() {
		defer end()
		p.Drain(ctx)
	}()
	return func() bool {
		synctest.Wait()
		return draining.Err() != nil
	}
}

func TestDrainingProxyIsUnreadyAndServesUntilItsClientsLeave(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy, client *k.Client) {
		k.WantCode(t, client.Produce(topic, small(1)), nil)
		drained := drain(t.Context(), p)
		time.Sleep(time.Minute)
		k.Equal(t, "drained with a client connected", drained(), false)
		k.Equal(t, "ready", p.Ready() == nil, false)
		k.WantCode(t, client.Produce(topic, k.Uncompressed(k.Noise(1, 1, 2*limit))), kerr.MessageTooLarge)

		k.Must(t, client.Close())
		time.Sleep(250 * time.Millisecond)
		latecomer := p.Dial()
		k.WantCode(t, latecomer.Produce(topic, large(2)), nil)
		time.Sleep(time.Minute)
		k.Equal(t, "drained though a client came back", drained(), false)

		k.Must(t, latecomer.Close())
		time.Sleep(time.Second)
		k.Equal(t, "drained once all have left", drained(), true)
	})
}

func TestDrainingEndsWithItsContext(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy, _ *k.Client) {
		grace, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		drained := drain(grace, p)
		time.Sleep(19 * time.Second)
		k.Equal(t, "drained before the end", drained(), false)
		time.Sleep(2 * time.Second)
		k.Equal(t, "drained after it", drained(), true)
	})
}

func TestHealthFailsWhileTheWatchdogIsStuck(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		// The watchdog blocks in logging a stall, as it would on a pipe that nobody reads.
		blocked, unblock := context.WithCancel(t.Context())
		defer unblock()
		_, p := startVirtual(t, []zerolog.Hook{zerolog.HookFunc(func(_ *zerolog.Event, _ zerolog.Level, message string) {
			if message == "connection failed" {
				<-blocked.Done()
			}
		})})
		health := func() int {
			status, _ := p.Get("/healthz")
			return status
		}
		p.Dial().SendRaw([]byte{0, 0})
		time.Sleep(stallTimeout + 50*time.Second)
		k.Equal(t, "within a minute", health(), http.StatusOK)
		time.Sleep(20 * time.Second)
		k.Equal(t, "after it", health(), http.StatusServiceUnavailable)
		unblock()
		time.Sleep(2 * time.Second)
		k.Equal(t, "once it runs again", health(), http.StatusOK)
	})
}
