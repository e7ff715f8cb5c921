package monitor

import "github.com/batchfit/batchfit/internal/observe"

// StoreRequest reports a request to the offload store, and keeps nothing that r points to.
func (m *Monitor) StoreRequest(r *observe.StoreRequest) {
	m.Metrics.StoreRequest(r)
	m.Events.StoreRequest(r)
	m.Diagnosis.StoreRequest(r)
}

// Stub reports what a consumer got for a stub, and keeps nothing that s points to.
func (m *Monitor) Stub(s *observe.Stub) {
	m.Metrics.Stub(s)
	m.Events.Stub(s)
	m.Diagnosis.Stub(s)
	m.Usage.Stub(s)
}
