package proxy

import (
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/journal"
)

// openJournal gives the ledger the journal that the settings name, or else the default one if that can be had.
func (p *Proxy) openJournal(dialer *broker.Dialer, defaultFolder string, registry prometheus.Registerer) (err error) {
	cfg, ledger := &p.config, p.shared.Produce.Ledger
	switch {
	case cfg.StateTopic() != "":
		options, err := dialer.ServiceOptions(cfg, p.cluster.Foreign)
		if err != nil {
			return err
		}
		p.journal = journal.OpenTopic(cfg.StateTopic(), options, ledger, cfg.JournalRetention(), p.log)
	case cfg.StateFolder() != "":
		if p.journal, err = journal.OpenFolder(cfg.StateFolder(), 3*time.Second, ledger, cfg.JournalRetention(), p.log); err != nil {
			return fmt.Errorf("--state: %w", err)
		}
	case cfg.State == "" && defaultFolder != "":
		// Whoever had these ports may still be finishing its requests. With a free range of ports, the folder is just another's.
		patience := finishTimeout + 5*time.Second
		if strings.HasSuffix(cfg.Listen, ":0") {
			patience = 0
		}
		if p.journal, err = journal.OpenFolder(defaultFolder, patience, ledger, cfg.JournalRetention(), p.log); err != nil {
			p.log.Warn().Err(err).Msg("running without a journal, so " + journal.RiskWithout + "; set --state")
			return journal.RegisterMissing(registry)
		}
	case cfg.State != "":
		p.log.Info().Msg("running without a journal, so " + journal.RiskWithout)
	}
	if p.journal == nil {
		return nil
	}
	if err := p.journal.Register(registry); err != nil {
		p.journal.Release()
		return fmt.Errorf("registering the metrics: %w", err)
	}
	return nil
}
