package observe

import (
	"sync"
	"time"
)

// A client that cannot connect to a leader refreshes its metadata about once a second, or faster. A healthy one does so for a
// moment at its start, so it takes refreshes in each of stuckWindows windows in a row.
const refreshes, stuckWindows = 4, 2

// Leaders notices a broker whose address no client can reach, though they reach others. It is safe for concurrent use, and the
// zero value is ready.
type Leaders struct {
	mu      sync.Mutex // guards the rest
	reached map[string]bool
	wanted  map[string]*wantedLeader
}

type wantedLeader struct {
	Stranded
	since         time.Time
	asks, windows int
}

// Reached notes a connection to a broker's address at the proxy, and returns the host that was stranded for it, if any.
func (l *Leaders) Reached(address string) (host string, wasStranded bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.reached == nil {
		l.reached = map[string]bool{}
	}
	if len(l.reached) < maxHosts {
		l.reached[address] = true
	}
	if w := l.wanted[address]; w != nil && w.windows >= stuckWindows {
		host, wasStranded = w.Host, true
	}
	delete(l.wanted, address)
	return host, wasStranded
}

// IsMissed reports whether clients have connected to some brokers, but never to this one.
func (l *Leaders) IsMissed(address string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.reached) > 0 && len(l.reached) < maxHosts && !l.reached[address]
}

// Wanted notes that a client was told of such a broker as a leader of the topics that it asked for.
func (l *Leaders) Wanted(who Client, address string, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.wanted == nil {
		l.wanted = map[string]*wantedLeader{}
	}
	if l.wanted[address] == nil && len(l.wanted) < maxHosts && !l.reached[address] {
		l.wanted[address] = &wantedLeader{since: now}
	}
	if w := l.wanted[address]; w != nil {
		w.Stranded, w.asks = Stranded{Client: who, Told: address, ReachesOthers: true}, w.asks+1
	}
}

// Review returns a client for each broker that has been wanted for a further StrandedAfter.
func (l *Leaders) Review(now time.Time) (stranded []Stranded) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for address, w := range l.wanted {
		switch {
		case now.Sub(w.since) < StrandedAfter:
		case w.asks < refreshes:
			delete(l.wanted, address)
		default:
			if w.since, w.asks, w.windows = now, 0, w.windows+1; w.windows >= stuckWindows {
				w.IsNew = w.windows == stuckWindows
				stranded = append(stranded, w.Stranded)
			}
		}
	}
	return stranded
}
