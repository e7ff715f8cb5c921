// Package check tries a cluster with the proxy's settings, and prints what the proxy would find.
package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/certs"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/route"
	"github.com/batchfit/batchfit/internal/socket"
	"github.com/batchfit/batchfit/protocol"
)

const timeout = 30 * time.Second

// Run fails if a file is unusable, if a broker cannot be reached or rejects the credentials, or if the brokers
// belong to more than one cluster, or if the journal or the store that the settings name cannot be used. It opens no port.
func Run(ctx context.Context, cfg config.Config, defaultState string, out io.Writer) error {
	listener, err := certs.OpenListener(&cfg, zerolog.Nop())
	if err != nil {
		return err
	}
	dialer, err := broker.NewDialer(new(socket.System), &cfg, zerolog.Nop())
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "The settings are valid.")
	printRules(out, &cfg)
	printAddresses(out, &cfg)
	brokers := route.NewCluster(cfg.Seeds(), dialer, zerolog.Nop())
	defer brokers.Close()
	names := func(host string) bool { return listener == nil || listener.Names(host) }
	err = printCluster(ctx, out, cfg, defaultState, dialer, brokers, names)
	if cfg.Transparent {
		err = errors.Join(err, printRedirect(out, &cfg, brokers.Listed()))
	}
	return errors.Join(err, printStore(ctx, out, &cfg, dialer, brokers))
}

// printCluster takes a function that tells whether the listeners' certificate, if any, is valid for a host.
func printCluster(ctx context.Context, out io.Writer, cfg config.Config, defaultState string, dialer *broker.Dialer, brokers *route.Cluster, names func(host string) bool) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	view := newClientView(&cfg, brokers)
	if err := brokers.Probe(ctx); err != nil && cfg.Transparent && !errors.Is(err, broker.ErrAuthentication) {
		return fmt.Errorf("%w\nif \"batchfit redirect\" is in force, this check is redirected too, unless it runs as the user of --skip-uid", err)
	} else if err != nil {
		return err
	}
	for i, err := range brokers.Verify(ctx, cfg.Seeds()) {
		if errors.Is(err, route.ErrAnotherCluster) {
			return fmt.Errorf("--brokers reaches more than one cluster: %s: %w", cfg.Seeds()[i], err)
		} else if err != nil {
			fmt.Fprintf(out, "\n%s in --brokers does not respond, but another does: %s\n", cfg.Seeds()[i], observe.Printable(err.Error()))
		}
	}
	journalFailure := printJournal(ctx, out, &cfg, defaultState, dialer, brokers)
	switch {
	case brokers.RequiresTLS():
		fmt.Fprintln(out, "\nThe cluster responds, and requires TLS. That will pass unread, so no batch is measured or split; to read it, set --broker-tls and --tls-cert.")
		return journalFailure
	case brokers.RequiresSASL():
		fmt.Fprintln(out, "\nThe cluster responds, and requires SASL. The clients' own authentication will pass through.\n"+
			"Listing the brokers and topics, trying their advertised addresses, and comparing the cluster ids of --brokers, needs credentials: add --sasl-mechanism for this check.")
		return journalFailure
	case dialer.Authenticates():
		fmt.Fprintf(out, "\nAuthentication with %s worked.\n", cfg.Mechanism())
	default:
		fmt.Fprintln(out, "\nThe cluster needs no SASL authentication.")
	}
	conn, err := brokers.DialAny(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	versions, err := conn.Versions()
	if err != nil {
		return err
	}
	request, metadata := protocol.BrokersRequest(versions), new(kmsg.MetadataResponse)
	request.Topics = nil // all
	if err := conn.Ask(request, metadata); err != nil {
		return fmt.Errorf("asking for the topics: %w", err)
	}
	err = errors.Join(journalFailure, view.printBrokers(ctx, out, brokers, metadata, names), printTopics(out, &cfg, conn, metadata), view.slots.Shortage())
	if brokers.Unreachable() != nil {
		err = errors.Join(errors.New("only the seed can be dialled, so the proxy would not be ready"), err)
	}
	printUnusedMap(out, &cfg, brokers.Listed())
	if !cfg.Transparent { // whose clients have the proxy's address
		printHostACLs(out, conn)
	}
	return err
}

func newTable(out io.Writer, heading string) *tabwriter.Writer {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "\n"+heading)
	return table
}

func printTopics(out io.Writer, cfg *config.Config, conn *broker.Conn, metadata *kmsg.MetadataResponse) error {
	var names []string
	for _, t := range metadata.Topics {
		if t.Topic != nil && !t.IsInternal {
			names = append(names, *t.Topic)
		}
	}
	versions, _ := conn.Versions() // known by now
	rules := limits.BrokerOf(versions, metadata.ClusterID)
	switch {
	case len(names) == 0:
		fmt.Fprintln(out, "\nThe cluster has no topics, or none that the ACLs let this principal describe.")
		return nil
	case rules.DescribeConfigs < 0:
		fmt.Fprintln(out, "\nThe broker has no DescribeConfigs, so the topics' limits will be learned.")
		return nil
	}
	var resp kmsg.DescribeConfigsResponse
	if err := conn.Ask(rules.ConfigsRequest(names), &resp); err != nil {
		return fmt.Errorf("asking for the topic configs: %w", err)
	}
	slices.SortFunc(resp.Resources, func(a, b kmsg.DescribeConfigsResponseResource) int {
		return cmp.Compare(a.ResourceName, b.ResourceName)
	})
	table := newTable(out, "TOPIC\tMODE\tLIMIT\tSOURCE")
	for _, resource := range resp.Resources {
		policy, limit := cfg.PolicyFor(resource.ResourceName, ""), "unknown\tto be learned"
		if configs, ok := rules.ParseConfigs(resource.Configs); ok {
			topic := limits.NewTable().Topic(resource.ResourceName)
			topic.Read(time.Now(), configs)
			known := topic.Limit(time.Now()).Capped(int(policy.Limit))
			limit = fmt.Sprintf("%d\t%s", known.Bytes, known.Source)
		} else if resource.ErrorCode != 0 {
			limit += " (" + kerr.TypedErrorForCode(resource.ErrorCode).Message + ")"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", observe.Printable(resource.ResourceName), policy.Mode, limit)
	}
	if slices.ContainsFunc(cfg.Rules, func(r config.Rule) bool { return r.ClientID != "" }) {
		fmt.Fprintln(table, "\nA rule with a client id can change the mode and the limit for its clients.")
	}
	return table.Flush()
}
