package proxy

import (
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/internal/fetch"
	"github.com/batchfit/batchfit/internal/offload"
)

// openStore gives both directions the offload store that the settings name, if any.
func (p *Proxy) openStore() error {
	cfg, m := &p.config, p.shared.Monitor
	if !cfg.Offloads() {
		return nil
	}
	store, err := offload.Open(cfg, func() ([]kgo.Opt, error) { return p.dialer.ServiceOptions(cfg, p.cluster.Foreign) }, p.log)
	if err != nil {
		return err
	}
	p.log.Info().Str("store", store.URI()).Int("offload_max", cfg.LargestOffloaded()).Msg("offload is on; consumers must read through batchfit")
	p.shared.Produce.StoreURI = store.URI()
	p.shared.Fetch = &fetch.Shared{
		Store: &offload.Verified{Store: store, Observe: m.StoreRequest}, Topics: p.shared.Produce.Topics, Observe: m.Stub,
		MaxValue: cfg.LargestOffloaded(), Pool: p.shared.Memory.Fetched, PassesMissing: cfg.PassesMissing(),
	}
	return nil
}

func (p *Proxy) closeStore() {
	if p.shared.Fetch != nil {
		p.shared.Fetch.Store.Close()
	}
}
