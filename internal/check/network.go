package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/route"
	"github.com/batchfit/batchfit/protocol"
)

// clientView is how clients find the brokers.
type clientView struct {
	// column heads what they are told of each broker, and bootstrap rewrites Metadata to show it. Both are empty with --transparent.
	column    string
	bootstrap route.Route
	slots     *route.Slots
}

func advertisedPort(cfg *config.Config) (listen, advertised int) {
	_, port, _ := net.SplitHostPort(cfg.Listen)
	listen, _ = strconv.Atoi(port)
	return listen, cmp.Or(cfg.AdvertisePort, listen)
}

func newClientView(cfg *config.Config, brokers *route.Cluster) clientView {
	switch listen, advertised := advertisedPort(cfg); {
	case cfg.Transparent:
		brokers.PassesTLS = true
		return clientView{}
	case cfg.SNIHost != "":
		return clientView{column: "SERVER NAME", bootstrap: route.NewNames(brokers, &cfg.Network, advertised).Route()}
	default:
		ports := route.NewPorts(brokers, listen, advertised, cfg.BrokerPorts)
		return clientView{column: "PROXY PORT", bootstrap: ports.Route(listen, "proxy"), slots: ports.Slots}
	}
}

// printAddresses says what clients must be able to reach, which the proxy cannot try from where it is.
func printAddresses(out io.Writer, cfg *config.Config) {
	listenHost, _, _ := net.SplitHostPort(cfg.Listen)
	host := cmp.Or(cfg.AdvertiseHost, listenHost)
	if addr, _ := netip.ParseAddr(host); host == "" || addr.IsUnspecified() {
		host = "the IP address that they reached"
	}
	switch _, port := advertisedPort(cfg); {
	case cfg.Transparent:
		fmt.Fprintln(out, "\nClients keep the brokers' addresses.")
		return
	case port == 0:
	case cfg.SNIHost != "":
		fmt.Fprintf(out, "\nClients are told to dial %s at port %d. If that is published under another number, set --advertise-port.\n", cfg.SNIHost, port)
	default:
		fmt.Fprintf(out, "\nClients are told to dial %s, at ports %d to %d. If those are published under another host or other numbers, set --advertise-host and --advertise-port.\n",
			host, port+1, port+cfg.BrokerPorts)
	}
	allowed := "Limit who may connect with --allow-from."
	if len(cfg.AllowFrom) > 0 {
		allowed = "Only the clients in --allow-from may connect."
	}
	fmt.Fprintln(out, "The brokers see the proxy's address, not the client's, so ACLs by host apply to the proxy. "+allowed)
}

func addressesOf(metadata *kmsg.MetadataResponse) map[int32]string {
	addresses := map[int32]string{}
	for _, b := range metadata.Brokers {
		addresses[b.NodeID] = route.JoinAddress(b.Host, b.Port)
	}
	return addresses
}

// printUnusedMap warns of the entries of --broker-map that match no seed and no broker.
func printUnusedMap(out io.Writer, cfg *config.Config, brokers []string) {
	for from, to := range cfg.BrokerAddresses() {
		if !slices.ContainsFunc(brokers, func(address string) bool {
			_, mapped := config.AddressMap{from: to}.Dialled(address)
			return mapped
		}) {
			fmt.Fprintf(out, "\nWarning: --broker-map has %s, which no broker advertises now.\n", strings.TrimSuffix(from, ":"))
		}
	}
}

func (v clientView) printBrokers(ctx context.Context, out io.Writer, brokers *route.Cluster, metadata *kmsg.MetadataResponse, names func(host string) bool) (failures error) {
	slices.SortFunc(metadata.Brokers, func(a, b kmsg.MetadataResponseBroker) int { return cmp.Compare(a.NodeID, b.NodeID) })
	addresses, unnamed := addressesOf(metadata), []string(nil)
	heading := []string{"NODE", "BROKER", "STATE"}
	if v.bootstrap != nil {
		v.bootstrap.Rewrite("", metadata)
		heading = slices.Insert(heading, 2, v.column)
	}
	table, unreached := newTable(out, strings.Join(heading, "\t")), false
	verified := brokers.VerifyBrokers(ctx, addresses)
	for _, b := range metadata.Brokers {
		row := []string{fmt.Sprint(b.NodeID), observe.Printable(addresses[b.NodeID]), "responds"}
		if err := verified[b.NodeID]; err != nil {
			row[2], failures = "FAILED", errors.Join(failures, fmt.Errorf("node %d: %w", b.NodeID, err))
			unreached = unreached || !errors.Is(err, route.ErrAnotherCluster) && !errors.Is(err, route.ErrAnotherNode) && !errors.Is(err, broker.ErrAuthentication)
		}
		if v.slots != nil {
			row = slices.Insert(row, 2, fmt.Sprint(b.Port))
		} else if v.bootstrap != nil {
			row = slices.Insert(row, 2, b.Host)
		}
		if v.slots == nil && !names(b.Host) {
			unnamed = append(unnamed, observe.Printable(b.Host))
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	if unreached {
		failures = errors.Join(failures, errors.New("if a broker is up, but its advertised address cannot be dialled from here, reach it with --broker-map or --broker-socks5"))
	}
	if len(unnamed) > 0 {
		failures = errors.Join(failures, fmt.Errorf("--tls-cert does not name %s, so clients that verify it cannot connect there", strings.Join(unnamed, ", ")))
	}
	return errors.Join(failures, table.Flush())
}

// printHostACLs warns of the ACLs that name a host, if the principal may list them.
func printHostACLs(out io.Writer, conn *broker.Conn) {
	const mostHosts = 5
	versions, _ := conn.Versions() // known by now
	request := kmsg.NewPtrDescribeACLsRequest()
	request.ResourceType, request.ResourcePatternType = kmsg.ACLResourceTypeAny, kmsg.ACLResourcePatternTypeAny
	request.Operation, request.PermissionType = kmsg.ACLOperationAny, kmsg.ACLPermissionTypeAny
	var resp kmsg.DescribeACLsResponse
	var known bool
	if request.Version, known = protocol.NewestVersion(versions, kmsg.DescribeACLs); !known || conn.Ask(request, &resp) != nil {
		return
	}
	var hosts []string
	for _, resource := range resp.Resources {
		for _, acl := range resource.ACLs {
			if acl.Host != "*" {
				hosts = append(hosts, observe.Printable(acl.Host))
			}
		}
	}
	if slices.Sort(hosts); len(hosts) > 0 {
		if hosts = slices.Compact(hosts); len(hosts) > mostHosts {
			hosts = append(hosts[:mostHosts], "more")
		}
		fmt.Fprintf(out, "\nWarning: the cluster has ACLs by host, for %s. They cannot tell the proxy's clients apart, so a denied host gets in through it; --allow-from keeps it out.\n", strings.Join(hosts, ", "))
	}
}
