package monitor

import "github.com/batchfit/batchfit/internal/observe"

// StoreRequest reports a request to the offload store.
func (m *Monitor) StoreRequest(r *observe.StoreRequest) {
	m.Log.Debug().Str("operation", string(r.Operation)).Int("bytes", r.Bytes).Err(r.Err).Msg("offload store request")
}

// Stub reports what a consumer got for a stub.
func (m *Monitor) Stub(s *observe.Stub) {
	m.Log.Debug().Str("topic", observe.Text(s.Topic)).Int32("partition", s.Partition).Int64("offset", s.Offset).Str("result", string(s.Result)).Msg("stub")
}
