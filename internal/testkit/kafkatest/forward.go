package kafkatest

import (
	"net"
	"sync"
	"testing"

	"github.com/batchfit/batchfit/internal/socket"
)

// Forward listens at an address until the test ends, and joins each connection to the one that dial returns, unless that is
// nil. It returns the address.
func Forward(t testing.TB, address string, dial func(client net.Conn) net.Conn) string {
	t.Helper()
	listener, err := net.Listen("tcp", address)
	Must(t, err)
	var running sync.WaitGroup
	ended := make(chan struct{})
	running.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			running.Go(func() {
				<-ended
				_ = client.Close()
			})
			running.Go(func() {
				defer client.Close()
				if server := dial(client); server != nil {
					socket.Join(socket.New(client), socket.New(server))
				}
			})
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		close(ended)
		running.Wait()
	})
	return listener.Addr().String()
}

// To is the dial of a Forward that always leads to one address.
func To(address string) func(net.Conn) net.Conn {
	return func(net.Conn) net.Conn {
		conn, _ := net.Dial("tcp", address)
		return conn
	}
}
