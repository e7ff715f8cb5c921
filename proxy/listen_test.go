package proxy

import (
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// failingListener runs out of file descriptors a number of times, and is then closed.
type failingListener struct {
	net.Listener
	failures int
}

func (l *failingListener) Accept() (net.Conn, error) {
	if l.failures--; l.failures >= 0 {
		return nil, syscall.EMFILE
	}
	return nil, net.ErrClosed
}

func TestFailedAcceptIsReportedOnceAndTriedAgain(t *testing.T) {
	cfg := config.Default()
	cfg.Brokers, cfg.Listen, cfg.Admin, cfg.BrokerPorts = []string{"127.0.0.1:1"}, "127.0.0.1:0", "127.0.0.1:0", 1
	var log strings.Builder
	p, err := Listen(cfg, Options{Log: zerolog.New(&log)})
	k.Must(t, err)
	defer closeAll(append(p.listeners, p.adminListener))

	listener := &failingListener{failures: 3}
	p.accept(listener, new(sync.WaitGroup))
	k.Equal(t, "failures left", listener.failures, -1)
	k.Equal(t, "lines", strings.Count(log.String(), "accept_failed"), 1)
}
