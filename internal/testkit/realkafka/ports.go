package realkafka

import (
	"fmt"
	"net"
	"sync"
)

// Ports are handed out in order, from below those that systems give to outgoing connections, so that one stays
// free while its process restarts. Test processes run side by side, so each claims a block by listening on its first port.
const firstPort, blockPorts, blocks = 10000, 500, 18

var ports struct {
	mu     sync.Mutex // guards the rest
	claims [blocks]net.Listener
	// next is the next port to hand out, and end that of its block.
	next, end int
}

// FreeAddress returns a loopback address whose port, and the extra ports above it, are free.
func FreeAddress(extra int) string {
	ports.mu.Lock()
	defer ports.mu.Unlock()
next:
	for {
		if ports.next+extra >= ports.end {
			claimBlock()
		}
		first := ports.next
		ports.next += extra + 1
		for port := first; port <= first+extra; port++ {
			listener, err := net.Listen("tcp", loopback(port))
			if err != nil {
				continue next
			}
			_ = listener.Close()
		}
		return loopback(first)
	}
}

// claimBlock moves on to the next block that no other process has.
func claimBlock() {
	for i := range blocks {
		block := (max(ports.end-firstPort, 0)/blockPorts + i) % blocks
		first := firstPort + block*blockPorts
		if ports.claims[block] == nil {
			ports.claims[block], _ = net.Listen("tcp", loopback(first))
		}
		if ports.claims[block] != nil {
			ports.next, ports.end = first+1, first+blockPorts
			return
		}
	}
	panic("other processes hold every block of test ports")
}

func loopback(port int) string { return fmt.Sprint("127.0.0.1:", port) }
