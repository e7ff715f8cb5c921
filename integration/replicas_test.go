//go:build integration

package integration

import (
	"fmt"
	"io"
	"math"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// replicas are two proxies that share a journal topic, behind a round-robin balancer as a Kubernetes Service is one. The
// balancer is on 127.0.0.1, and the proxies have the same ports on two other loopback addresses.
type replicas struct {
	address   string
	processes []*realkafka.Process

	mu    sync.Mutex // guards the rest
	turns map[int]int
	conns map[net.Conn]bool
}

var replicaHosts = []string{"127.0.0.2", "127.0.0.3"}

func journalTopic() string { return fmt.Sprint("kafka://journal-", topicsMade.Add(1)) }

func waitForJournal(t testing.TB, p *realkafka.Process) {
	t.Helper()
	k.Eventually(t, "the journal is open", func() bool { return strings.Contains(p.Output(math.MaxInt32), "the journal is open") })
}

func (c cluster) twoReplicas(brokers string) *replicas {
	c.t.Helper()
	return c.twoReplicasWith(nil, brokers)
}

func (c cluster) twoReplicasWith(env []string, brokers string, flags ...string) *replicas {
	c.t.Helper()
	r := &replicas{address: realkafka.FreeAddress(brokerPorts), turns: map[int]int{}, conns: map[net.Conn]bool{}}
	_, portText, _ := net.SplitHostPort(r.address)
	first, _ := strconv.Atoi(portText)
	state := journalTopic()
	for _, host := range replicaHosts {
		p := proxyProcessWith(c.t, env, net.JoinHostPort(host, portText), brokers, append([]string{"--state", state, "--advertise-host", "127.0.0.1"}, flags...)...)
		waitForJournal(c.t, p)
		r.processes = append(r.processes, p)
	}
	for port := first; port <= first+brokerPorts; port++ {
		listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port))
		k.Must(c.t, err)
		c.t.Cleanup(func() { _ = listener.Close() })
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go r.relay(conn, port)
			}
		}()
	}
	c.t.Cleanup(r.cutConnections)
	return r
}

// relay takes a connection to the next replica that accepts it.
func (r *replicas) relay(client net.Conn, port int) {
	defer client.Close()
	for range replicaHosts {
		r.mu.Lock()
		r.turns[port]++
		host := replicaHosts[r.turns[port]%len(replicaHosts)]
		r.conns[client] = true
		r.mu.Unlock()
		if replica, err := net.Dial("tcp", net.JoinHostPort(host, strconv.Itoa(port))); err == nil {
			go func() {
				_, _ = io.Copy(replica, client)
				_ = replica.Close()
			}()
			_, _ = io.Copy(client, replica)
			return
		}
	}
}

func (r *replicas) cutConnections() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for conn := range r.conns {
		_ = conn.Close()
	}
	clear(r.conns)
}

func (r *replicas) log() (both string) {
	for _, p := range r.processes {
		both += p.Output(math.MaxInt32)
	}
	return both
}
