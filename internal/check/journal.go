package check

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/journal"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/route"
)

// printJournal fails only for a journal that the settings name, as serve does.
func printJournal(ctx context.Context, out io.Writer, cfg *config.Config, defaultState string, dialer *broker.Dialer, brokers *route.Cluster) (err error) {
	var state string
	switch {
	case cfg.StateTopic() != "":
		options, failure := dialer.ServiceOptions(cfg, brokers.Foreign)
		if err = failure; err == nil {
			state, err = journal.CheckTopic(ctx, cfg.StateTopic(), options, cfg.JournalRetention())
		}
	case cfg.StateFolder() != "", cfg.State == "" && defaultState != "":
		state, err = journal.CheckFolder(cmp.Or(cfg.State, defaultState))
	default:
		fmt.Fprintf(out, "\nThere will be no journal, so %s.\n", journal.RiskWithout)
		return nil
	}
	switch {
	case err == nil:
		fmt.Fprintf(out, "\nThe journal in %s %s.\n", observe.Printable(cmp.Or(cfg.State, defaultState)), state)
	case cfg.State == "":
		fmt.Fprintf(out, "\nThere will be no journal, since %s; so %s. Set --state.\n", observe.Printable(err.Error()), journal.RiskWithout)
	default:
		return fmt.Errorf("--state %s: %w", cfg.State, err)
	}
	return nil
}
