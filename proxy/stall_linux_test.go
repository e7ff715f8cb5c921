package proxy_test

import (
	"net"
	"testing"
	"time"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// Over TCP the proxy's write stays blocked all the while, and only the kernel knows of the progress.
func TestSlowReaderIsNoStallThoughTheSendBufferStaysFull(t *testing.T) {
	broker, p, client := start(t, func(c *config.Config) { c.StallTimeout = 2 * time.Second })
	tcp, _ := client.Conn.(*net.TCPConn)
	k.Must(t, tcp.SetReadBuffer(128<<10))
	fetched := largeFetch(18)
	fetched.Topics[0].Partitions[2].RecordBatches = make([]byte, 32<<20)
	respondWith(broker, client, fetched)
	readSlowly(t, client, 45, 24<<10, 100*time.Millisecond)
	k.Equal(t, "faults", p.Metric("batchfit_connection_faults_total"), 0)
}
