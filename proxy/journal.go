package proxy

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/journal"
)

// openJournal gives the ledger the journal that the settings name, or else the default one if that can be had. The usage
// record is kept beside it.
func (p *Proxy) openJournal(from Options, registry prometheus.Registerer) (err error) {
	cfg, ledger, defaultFolder := &p.config, p.shared.Produce.Ledger, from.DefaultState
	without := func(cause error) {
		p.shared.Monitor.Diagnosis.NoJournal(diagnosis.MissingJournal{Cause: cause, Risk: journal.RiskWithout, Since: p.startedAt})
	}
	switch {
	case cfg.StateTopic() != "":
		options, err := p.dialer.ServiceOptions(cfg, p.cluster.Foreign)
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
			without(err)
			return journal.RegisterMissing(registry)
		}
	case cfg.State != "":
		p.log.Info().Msg("running without a journal, so " + journal.RiskWithout)
		without(errors.New("--state is " + cfg.State))
	default:
		if without(from.NoDefaultState); from.NoDefaultState != nil {
			p.log.Warn().Err(from.NoDefaultState).Msg("running without a journal, so " + journal.RiskWithout + "; set --state")
		}
	}
	if p.journal == nil {
		return nil
	}
	if err := p.journal.Register(registry); err != nil {
		p.journal.Release()
		return fmt.Errorf("registering the metrics: %w", err)
	}
	p.journal.KeepUsage(p.shared.Monitor.Usage)
	return nil
}
