package main

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/batchfit/batchfit/internal/redirect"
)

type redirectCommand struct {
	Ports   []string `placeholder:"PORT|FIRST-LAST" help:"The brokers' ports, whose outgoing connections are redirected."`
	To      string   `placeholder:"PORT" default:"19092" help:"The port of the proxy's --listen (default ${default})."`
	SkipUID string   `name:"skip-uid" placeholder:"UID" help:"The user that runs the proxy, and no client. Its connections are not redirected."`
	Remove  bool     `help:"Take the rules away."`
}

func (*redirectCommand) Help() string {
	return `It writes the nftables table "inet ` + redirect.Table + `" of this network namespace, for IPv4 and IPv6, and touches no other. Running it again replaces the rules. It needs root, or the capability NET_ADMIN.

Examples:

  batchfit redirect --ports 9092 --to 19092 --skip-uid 65532
  batchfit serve --transparent --brokers kafka:9092    # as user 65532
  batchfit redirect --remove`
}

func (c *redirectCommand) Run() error {
	if c.Remove {
		existed, err := redirect.Remove()
		if existed {
			fmt.Println("The rules are removed. New connections go straight to the brokers.")
		} else if err == nil {
			fmt.Println("There were no rules to remove.")
		}
		return err
	}
	rules, err := c.rules()
	if err != nil {
		return usageError{err}
	}
	if err := redirect.Install(rules); err != nil {
		return err
	}
	fmt.Printf("New connections to port %s now go to port %d on loopback, except those of uid %d. Run \"batchfit serve --transparent\" as that user.\n",
		strings.Join(strings.Fields(strings.Join(c.Ports, " ")), ", "), rules.To, rules.SkipUID)
	return nil
}

func (c *redirectCommand) rules() (rules redirect.Rules, err error) {
	const mostRanges = 256
	wrong := func(flag, problem string) { err = errors.Join(err, fmt.Errorf("--%s: %s", flag, problem)) }
	if rules.To = parsePort(c.To); rules.To == 0 {
		wrong("to", fmt.Sprintf("%q is not a port, from 1 to 65535", c.To))
	}
	entries := strings.Fields(strings.Join(c.Ports, " "))
	for _, text := range entries {
		first, last, isRange := strings.Cut(text, "-")
		if !isRange {
			last = first
		}
		switch ports := (redirect.Ports{First: parsePort(first), Last: parsePort(last)}); {
		case ports.First == 0 || ports.Last < ports.First:
			wrong("ports", fmt.Sprintf("%q is not a port, or a range such as 9092-9094", text))
		case ports.First <= rules.To && rules.To <= ports.Last:
			wrong("ports", fmt.Sprintf("%s has %d, the proxy's own port in --to", text, rules.To))
		default:
			rules.Ports = append(rules.Ports, ports)
		}
	}
	if len(entries) == 0 {
		wrong("ports", "give the brokers' ports, such as 9092")
	} else if len(entries) > mostRanges {
		wrong("ports", fmt.Sprintf("has more than %d entries; write ranges, such as 9092-9094", mostRanges))
	}
	uid, uidErr := strconv.ParseUint(strings.TrimSpace(c.SkipUID), 10, 32)
	if rules.SkipUID = uint32(uid); uidErr != nil || uid == math.MaxUint32 {
		wrong("skip-uid", "give the number of the user that runs the proxy, as \"id -u NAME\" prints it; otherwise the proxy would dial itself")
	}
	return rules, err
}

// parsePort returns 0 for what is no port.
func parsePort(text string) uint16 {
	port, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	if err != nil {
		return 0
	}
	return uint16(port)
}
