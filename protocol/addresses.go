package protocol

import "github.com/twmb/franz-go/pkg/kmsg"

// addressesSince lists the responses that can name a broker's address, and the first version that does.
var addressesSince = map[kmsg.Key]int16{
	kmsg.Metadata:         0,
	kmsg.FindCoordinator:  0,
	kmsg.DescribeCluster:  0,
	kmsg.Produce:          10, // KIP-951
	kmsg.Fetch:            16, // KIP-951
	kmsg.ShareFetch:       0,
	kmsg.ShareAcknowledge: 0,
}

// CarriesAddresses reports whether a response of this API and version can name a broker's address.
func CarriesAddresses(key kmsg.Key, version int16) bool {
	since, ok := addressesSince[key]
	return ok && version >= since
}

// Address points at the fields of a response that hold one broker's address.
type Address struct {
	NodeID int32
	Host   *string
	Port   *int32
}

// Addresses returns every broker address in resp. Placeholders for "no broker" are left out.
func Addresses(resp kmsg.Response) []Address {
	var found []Address
	add := func(node int32, host *string, port *int32) {
		if node >= 0 && *host != "" {
			found = append(found, Address{node, host, port})
		}
	}
	switch r := resp.(type) {
	case *kmsg.MetadataResponse:
		for i, b := range r.Brokers {
			add(b.NodeID, &r.Brokers[i].Host, &r.Brokers[i].Port)
		}
	case *kmsg.FindCoordinatorResponse:
		add(r.NodeID, &r.Host, &r.Port)
		for i, c := range r.Coordinators {
			add(c.NodeID, &r.Coordinators[i].Host, &r.Coordinators[i].Port)
		}
	case *kmsg.DescribeClusterResponse:
		const controllers = 2 // KIP-919; clients do not reach controllers through the proxy
		if r.EndpointType == controllers {
			break
		}
		for i, b := range r.Brokers {
			add(b.NodeID, &r.Brokers[i].Host, &r.Brokers[i].Port)
		}
	case *kmsg.ProduceResponse:
		for i, b := range r.Brokers {
			add(b.NodeID, &r.Brokers[i].Host, &r.Brokers[i].Port)
		}
	case *kmsg.FetchResponse:
		for i, b := range r.Brokers {
			add(b.NodeID, &r.Brokers[i].Host, &r.Brokers[i].Port)
		}
	case *kmsg.ShareFetchResponse:
		for i, n := range r.NodeEndpoints {
			add(n.NodeID, &r.NodeEndpoints[i].Host, &r.NodeEndpoints[i].Port)
		}
	case *kmsg.ShareAcknowledgeResponse:
		for i, n := range r.NodeEndpoints {
			add(n.NodeID, &r.NodeEndpoints[i].Host, &r.NodeEndpoints[i].Port)
		}
	}
	return found
}
