package route

import (
	"context"
	"maps"
	"math"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"
)

const (
	maxBookEntries = 4096
	// noteLifetime is twice the time after which clients refresh their metadata.
	noteLifetime = 10 * time.Minute
	// foreignLifetime is longer, since with SASL it costs a client a connection to find that out again.
	foreignLifetime = 24 * time.Hour
	// A name is resolved again for a destination that matches nothing, and in any case after a while.
	resolveOnMiss, resolveAlways = 5 * time.Second, time.Minute
	resolveTimeout               = 2 * time.Second
)

// owner says whose broker is at an address.
type owner uint8

const (
	unknown owner = iota
	// secured is a broker that tells its cluster only to a client that has authenticated.
	secured
	// undecided is a Kafka broker whose cluster could not be compared with the proxy's.
	undecided
	ours
	foreign
)

// book maps the addresses by which brokers are known to the IP addresses that clients dial.
type book struct {
	// listed returns the addresses that are the cluster's, whatever has been noted.
	listed func() []string

	mu      sync.Mutex // guards entries
	entries map[string]*bookEntry
}

type bookEntry struct {
	host    string
	port    uint16
	noted   owner
	notedAt time.Time
	listed  bool

	ips        []netip.Addr
	resolvedAt time.Time
	// resolving is closed when the lookup that is under way ends, and nil without one.
	resolving chan struct{}
}

func (e *bookEntry) owner(now time.Time) (o owner) {
	if age := now.Sub(e.notedAt); age < noteLifetime || age < foreignLifetime && e.noted == foreign && !e.listed {
		o = e.noted
	}
	if e.listed {
		return max(o, ours)
	}
	return o
}

func (b *book) entry(address string) *bookEntry {
	if b.entries[address] == nil {
		host, portText, _ := net.SplitHostPort(address)
		port, _ := strconv.ParseUint(portText, 10, 16)
		b.entries[address] = &bookEntry{host: host, port: uint16(port)}
	}
	return b.entries[address]
}

func (b *book) note(o owner, addresses ...string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, address := range addresses {
		if b.entries[address] != nil || len(b.entries) < maxBookEntries {
			e := b.entry(address)
			e.noted, e.notedAt = o, time.Now()
		}
	}
}

// find returns whose a destination is, and the address by which it is known. Unless it is the cluster's, it resolves the names
// that have not been within maxAge.
func (b *book) find(ctx context.Context, destination netip.AddrPort, maxAge time.Duration) (string, owner) {
	b.update(b.listed())
	if address, o := b.match(destination, resolveAlways); o == ours {
		return address, o
	}
	b.resolve(ctx, destination.Port(), maxAge)
	return b.match(destination, math.MaxInt64)
}

func (b *book) update(listed []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, e := range b.entries {
		e.listed = false
	}
	for _, address := range listed {
		b.entry(address).listed = true
	}
	now := time.Now()
	maps.DeleteFunc(b.entries, func(_ string, e *bookEntry) bool { return e.owner(now) == unknown })
}

// match looks among the names that were resolved within maxAge. It prefers one that is listed, as IP addresses are reused; then the
// highest owner; and then a name to an IP address, since TLS verifies it.
func (b *book) match(destination netip.AddrPort, maxAge time.Duration) (address string, o owner) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now, best := time.Now(), 0
	for candidate, e := range b.entries {
		if e.port != destination.Port() || now.Sub(e.resolvedAt) > maxAge || !slices.Contains(e.ips, destination.Addr()) {
			continue
		}
		rank := 2 * int(e.owner(now))
		if e.listed {
			rank += 2 * int(foreign)
		}
		if candidate != destination.String() {
			rank++
		}
		if rank > best || rank == best && candidate < address {
			address, o, best = candidate, e.owner(now), rank
		}
	}
	return address, o
}

// resolve looks up the names with a port. One that fails keeps its addresses.
func (b *book) resolve(ctx context.Context, port uint16, maxAge time.Duration) {
	var lookups []chan struct{}
	b.mu.Lock()
	for _, e := range b.entries {
		if e.port == port && e.resolving == nil && time.Since(e.resolvedAt) >= maxAge {
			e.resolving = make(chan struct{})
			go b.lookUp(ctx, e)
		}
		if e.port == port && e.resolving != nil {
			lookups = append(lookups, e.resolving)
		}
	}
	b.mu.Unlock()
	for _, done := range lookups {
		<-done
	}
}

func (b *book) lookUp(ctx context.Context, e *bookEntry) {
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", e.host)
	for i := range ips {
		ips[i] = ips[i].Unmap().WithZone("")
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if err == nil {
		e.ips = ips
	}
	close(e.resolving)
	e.resolvedAt, e.resolving = time.Now(), nil
}
