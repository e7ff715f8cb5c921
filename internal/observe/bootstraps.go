package observe

import (
	"sync"
	"time"
)

const (
	// StrandedAfter is how long a client may take from its bootstrap to a broker's address.
	StrandedAfter = 10 * time.Second
	// So many Metadata requests within that time show a client that keeps refreshing its metadata. A tool that lists the
	// cluster makes fewer.
	asksOfConnection, asksOfHost = 3, 10
	maxHosts                     = 4096
)

// Stranded is a host whose clients have bootstrapped, and have never connected to a broker's address.
type Stranded struct {
	Client
	// Told is one of the addresses that they were given.
	Told string
	// ReachesOthers is true if that is the only address that they miss.
	ReachesOthers bool
	// IsNew is true the first time that Review returns it.
	IsNew bool
}

// Bootstraps notices clients that cannot reach the addresses that they are told. The proxy sees only that they do not come. It
// is safe for concurrent use, and the zero value is ready.
type Bootstraps struct {
	// Replicated, if set before use, says that a client's other connections may be at another replica.
	Replicated bool

	mu      sync.Mutex // guards the rest
	reached map[string]bool
	waiting map[string]*waitingHost
}

type waitingHost struct {
	Stranded
	since      time.Time
	asks       int
	refreshing bool
	// open holds the bootstrap connections that have asked for named topics, as a client does that means to use them.
	open     map[string]bool
	reported bool
}

// Told notes the nth Metadata response on the bootstrap connection from peer.
func (b *Bootstraps) Told(who Client, peer, address string, nth int, namesTopics bool, now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	w := b.waiting[who.Host]
	if w == nil {
		if b.reached[who.Host] || len(b.reached) >= maxHosts || len(b.waiting) >= maxHosts {
			return
		}
		if b.waiting == nil {
			b.waiting = map[string]*waitingHost{}
		}
		w = &waitingHost{since: now, open: map[string]bool{}}
		b.waiting[who.Host] = w
	}
	w.Client, w.Told, w.asks = who, address, w.asks+1
	w.refreshing = w.refreshing || w.asks >= asksOfHost || min(nth, w.asks) >= asksOfConnection
	if namesTopics && !b.Replicated {
		w.open[peer] = true
	}
}

// Left notes the end of a bootstrap connection.
func (b *Bootstraps) Left(host, peer string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if w := b.waiting[host]; w != nil {
		delete(w.open, peer)
	}
}

// Reached notes that a host has got through to a broker, and reports whether it had been returned as stranded.
func (b *Bootstraps) Reached(host string) (wasStranded bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.reached == nil {
		b.reached = map[string]bool{}
	}
	if len(b.reached) < maxHosts {
		b.reached[host] = true
	}
	w := b.waiting[host]
	delete(b.waiting, host)
	return w != nil && w.reported
}

// Review returns the hosts that have been stranded for a further StrandedAfter.
func (b *Bootstraps) Review(now time.Time) (stranded []Stranded) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for host, w := range b.waiting {
		switch {
		case now.Sub(w.since) < StrandedAfter:
		case w.refreshing || len(w.open) > 0 || w.reported && w.asks > 0:
			w.IsNew, w.reported, w.since, w.asks, w.refreshing = !w.reported, true, now, 0, false
			stranded = append(stranded, w.Stranded)
		case !w.reported || now.Sub(w.since) >= time.Minute:
			delete(b.waiting, host)
		}
	}
	return stranded
}
