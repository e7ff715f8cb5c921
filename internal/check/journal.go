package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/journal"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/route"
)

// printJournal fails only for a journal that the settings name, as serve does.
func printJournal(ctx context.Context, out io.Writer, cfg *config.Config, defaultState string, dialer *broker.Dialer, brokers *route.Cluster) (err error) {
	var state, place, untried string
	switch folder := cmp.Or(cfg.State, defaultState); {
	case cfg.StateTopic() != "":
		options, failure := dialer.ServiceOptions(cfg, brokers.Foreign)
		if err = failure; err == nil {
			state, err = journal.CheckTopic(ctx, cfg.StateTopic(), options, cfg.JournalRetention())
		}
		place, untried = "topic "+cfg.StateTopic(), " The proxy's own account needs READ and WRITE on it, which this check cannot show."
	case folder == "":
		err = errors.New("none of STATE_DIRECTORY, XDG_STATE_HOME and HOME is set")
	case cfg.State == "" || cfg.StateFolder() != "":
		place = "folder " + observe.Printable(folder)
		state, err = journal.CheckFolder(folder)
	default:
		fmt.Fprintf(out, "\nThere will be no journal, so %s.\n", journal.RiskWithout)
		return nil
	}
	switch {
	case err == nil:
		fmt.Fprintf(out, "\nThe journal's %s %s.%s\n", place, state, untried)
	case cfg.State == "":
		fmt.Fprintf(out, "\nThere will be no working journal, since %s. Without one, %s. Set --state.\n", strings.TrimRight(observe.Printable(err.Error()), ".?"), journal.RiskWithout)
	default:
		return fmt.Errorf("--state %s: %w", cfg.State, err)
	}
	return nil
}
