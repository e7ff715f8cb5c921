package usage

import (
	"time"

	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/internal/observe"
)

// resolved is the reason of a consumer that got a record for a stub.
const resolved = string(observe.StubResolved)

// Stub notes what a consumer got for a stub, and keeps nothing that s points to.
func (r *Record) Stub(s *observe.Stub) {
	if s.Result == observe.StubResolved {
		r.count(key{observe.Text(s.Client.ID), observe.Text(s.Client.Host), observe.Text(s.Client.User), observe.Text(s.Topic), resolved, false}, s.Time)
	}
}

// offloadCaveats is for a record of a time with --offload. A stub needs the proxy for as long as its topic retains it, which
// no traffic shows.
func offloadCaveats(offloadAt time.Time) []string {
	if offloadAt.IsZero() {
		return nil
	}
	return []string{"The proxy runs or has run with --offload, and without it consumers get a stub in place of each offloaded record that a topic still retains; " +
		"\"batchfit offload list\" shows those."}
}

// warnOfStubs logs, and returns true, if this proxy has no --offload and the record says that one had.
func (r *Record) warnOfStubs(log zerolog.Logger) bool {
	r.mu.Lock()
	offloadAt := r.offloadAt
	r.mu.Unlock()
	if r.offloads || offloadAt.IsZero() {
		return false
	}
	log.Warn().Time("last_offload_setting", offloadAt).
		Msg("--offload is not set, but a proxy with this --state has had it; consumers get a stub in place of each offloaded record that a topic still retains")
	return true
}
