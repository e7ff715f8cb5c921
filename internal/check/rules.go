package check

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
)

func printRules(out io.Writer, cfg *config.Config) {
	if len(cfg.Rules) == 0 {
		return
	}
	table := newTable(out, "RULE\tTOPIC\tCLIENT ID\tMODE\tLIMIT\tCOMPRESS\tOFFLOAD")
	for i, r := range cfg.Rules {
		alone := underRule(*cfg, r)
		p, limit := alone.PolicyFor("", ""), "the topic's"
		if p.Limit > 0 {
			limit = fmt.Sprint(p.Limit)
		}
		fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\t%s\t%t\n",
			i+1, cmp.Or(r.Topic, "*"), observe.Printable(cmp.Or(r.ClientID, "*")), p.Mode, limit, p.Compress.Codec(), alone.OffloadsFor("", ""))
	}
	_ = table.Flush()
	if offloadsBeyondItsRules(cfg) {
		fmt.Fprintln(out, "\nWarning: offload: true does not limit offload to its rule; other topics are offloaded too. To stop that, add a last rule with topic: \"*\" and offload: false.")
	}
}

// underRule returns the settings in which a rule matches every batch.
func underRule(cfg config.Config, r config.Rule) *config.Config {
	r.Topic, r.ClientID = "", ""
	cfg.Rules = []config.Rule{r}
	return &cfg
}

// effectiveRules leaves out the rules behind one that matches everything. Without such a one, it adds the general settings as the last.
func effectiveRules(cfg *config.Config) []config.Rule {
	rules := slices.Concat(cfg.Rules, []config.Rule{{}})
	last := slices.IndexFunc(rules, func(r config.Rule) bool { return r.Matches("", "") })
	return rules[:last+1]
}

// offloadsBeyondItsRules reports whether rules only ever turn offload on, although it is on without them too.
func offloadsBeyondItsRules(cfg *config.Config) bool {
	var on, off, unasked bool
	for _, r := range effectiveRules(cfg) {
		switch {
		case r.Offload == nil:
			unasked = unasked || underRule(*cfg, r).OffloadsFor("", "")
		case *r.Offload:
			on = true
		default:
			off = true
		}
	}
	return on && !off && unasked
}

func splitsAny(cfg *config.Config) bool {
	return slices.ContainsFunc(effectiveRules(cfg), func(r config.Rule) bool { return cmp.Or(r.Mode, cfg.Mode) == config.Split })
}
