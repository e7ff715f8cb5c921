// Package check tries a cluster with the proxy's settings, and prints what the proxy would find.
package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"text/tabwriter"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/certs"
	"github.com/batchfit/batchfit/internal/cluster"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/upstream"
	"github.com/batchfit/batchfit/protocol"
)

const timeout = 30 * time.Second

// Run fails if a file is unusable, or a broker cannot be reached or signed in to. It opens no port.
func Run(ctx context.Context, cfg config.Config, out io.Writer) error {
	if _, err := certs.Open(certs.Files{CA: cfg.TLSClientCA, Cert: cfg.TLSCert, Key: cfg.TLSKey}, zerolog.Nop()); err != nil {
		return fmt.Errorf("TLS on the listeners: %w", err)
	}
	dialer, err := upstream.NewDialer(cfg.Security, zerolog.Nop())
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "The settings are valid.")
	printRules(out, &cfg)

	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, port, _ := net.SplitHostPort(cfg.Listen)
	listenPort, _ := strconv.Atoi(port)
	brokers := cluster.New(cfg.Seeds(), listenPort+1, cfg.BrokerPorts, dialer, zerolog.Nop())
	if !brokers.Probe(ctx) {
		return brokers.Ready()
	}
	switch {
	case brokers.DemandsSASL():
		fmt.Fprintln(out, "\nThe cluster answers, and demands SASL. The clients' own sign-in will pass through.\n"+
			"Listing the brokers and topics needs credentials: add --sasl-mechanism for this check.")
		return nil
	case dialer.Authenticates():
		fmt.Fprintf(out, "\nSign-in with %s worked.\n", cfg.Mechanism())
	default:
		fmt.Fprintln(out, "\nThe cluster needs no SASL sign-in.")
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
	return errors.Join(printBrokers(ctx, out, brokers, dialer, metadata), printTopics(out, &cfg, conn, metadata), brokers.Ready())
}

func newTable(out io.Writer, heading string) *tabwriter.Writer {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "\n"+heading)
	return table
}

func printRules(out io.Writer, cfg *config.Config) {
	if len(cfg.Rules) == 0 {
		return
	}
	table := newTable(out, "RULE\tTOPIC\tCLIENT ID\tMODE\tLIMIT\tCOMPRESS")
	for i, r := range cfg.Rules {
		alone := *cfg
		alone.Rules = []config.Rule{{Mode: r.Mode, Limit: r.Limit, Compress: r.Compress}}
		p, limit := alone.PolicyFor("", ""), "the topic's"
		if p.Limit > 0 {
			limit = fmt.Sprint(p.Limit)
		}
		fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\t%s\n", i+1, cmp.Or(r.Topic, "*"), observe.Printable(cmp.Or(r.ClientID, "*")), p.Mode, limit, p.Compress.Codec())
	}
	_ = table.Flush()
}

func printBrokers(ctx context.Context, out io.Writer, brokers *cluster.Cluster, dialer *upstream.Dialer, metadata *kmsg.MetadataResponse) (failures error) {
	slices.SortFunc(metadata.Brokers, func(a, b kmsg.MetadataResponseBroker) int { return cmp.Compare(a.NodeID, b.NodeID) })
	originals := slices.Clone(metadata.Brokers)
	brokers.Redirect(metadata, "proxy")
	table := newTable(out, "NODE\tBROKER\tPROXY PORT\tSTATE")
	for i, b := range originals {
		address, state := net.JoinHostPort(b.Host, strconv.Itoa(int(b.Port))), "answers"
		conn, err := dialer.Dial(ctx, address)
		if err == nil {
			_ = conn.SetDeadline(time.Now().Add(timeout / 10))
			_, err = conn.Versions()
			_ = conn.Close()
		}
		if err != nil {
			state, failures = "FAILED", errors.Join(failures, fmt.Errorf("node %d: %w", b.NodeID, err))
		}
		fmt.Fprintf(table, "%d\t%s\t%d\t%s\n", b.NodeID, observe.Printable(address), metadata.Brokers[i].Port, state)
	}
	return errors.Join(failures, table.Flush())
}

func printTopics(out io.Writer, cfg *config.Config, conn *upstream.Conn, metadata *kmsg.MetadataResponse) error {
	var names []string
	for _, t := range metadata.Topics {
		if t.Topic != nil && !t.IsInternal {
			names = append(names, *t.Topic)
		}
	}
	versions, _ := conn.Versions() // known by now
	version, describes := protocol.NewestVersion(versions, kmsg.DescribeConfigs)
	if len(names) == 0 || !describes {
		fmt.Fprintln(out, "\nNo topic's settings can be listed.")
		return nil
	}
	var resp kmsg.DescribeConfigsResponse
	if err := conn.Ask(limits.ConfigsRequest(version, names), &resp); err != nil {
		return fmt.Errorf("asking for the topics' settings: %w", err)
	}
	slices.SortFunc(resp.Resources, func(a, b kmsg.DescribeConfigsResponseResource) int {
		return cmp.Compare(a.ResourceName, b.ResourceName)
	})
	table := newTable(out, "TOPIC\tMODE\tLIMIT\tSOURCE")
	for _, resource := range resp.Resources {
		policy, limit := cfg.PolicyFor(resource.ResourceName, ""), "unknown\tto be learned"
		if configs, ok := limits.ParseConfigs(resource.Configs); ok {
			topic := limits.NewTable().Topic(resource.ResourceName)
			topic.Read(time.Now(), configs)
			known := topic.Limit(time.Now()).Capped(int(policy.Limit))
			limit = fmt.Sprintf("%d\t%s", known.Bytes, known.Source)
		} else if resource.ErrorCode != 0 {
			limit += " (" + kerr.TypedErrorForCode(resource.ErrorCode).Message + ")"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", observe.Printable(resource.ResourceName), policy.Mode, limit)
	}
	return table.Flush()
}
