package check

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/redirect"
)

// printRedirect compares the rules in force with the settings and the addresses of the seeds and the brokers, if it may read them.
func printRedirect(out io.Writer, cfg *config.Config, brokers []string) (failures error) {
	rules, err := redirect.Installed()
	switch {
	case err != nil:
		fmt.Fprintln(out, "\n\"batchfit redirect\" must cover every broker's port, and skip the proxy's user. Run this check as root to compare its rules.")
		return nil //nolint:nilerr // only root may read them
	case len(rules.Ports) == 0:
		fmt.Fprintln(out, "\nWarning: \"batchfit redirect\" has not been run in this network namespace, so clients go straight to the brokers.")
		return nil
	}
	fmt.Fprintf(out, "\nConnections are redirected to port %d, except those of uid %d, which must run the proxy and no client.\n", rules.To, rules.SkipUID)
	if listen, _ := advertisedPort(cfg); listen != int(rules.To) {
		failures = fmt.Errorf("\"batchfit redirect --to\" is %d, and the port of --listen is %d, so redirected clients reach no broker", rules.To, listen)
	}
	var missed []int
	for _, address := range brokers {
		_, portText, _ := net.SplitHostPort(address)
		port, _ := strconv.Atoi(portText)
		if !slices.Contains(missed, port) && !slices.ContainsFunc(rules.Ports, func(p redirect.Ports) bool { return int(p.First) <= port && port <= int(p.Last) }) {
			missed = append(missed, port)
			failures = errors.Join(failures, fmt.Errorf("\"batchfit redirect --ports\" lacks %d, so connections to %s go past the proxy", port, observe.Printable(address)))
		}
	}
	return failures
}
