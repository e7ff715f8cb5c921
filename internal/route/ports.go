package route

// Ports gives each broker of a cluster one of the ports above the bootstrap port.
type Ports struct {
	*Slots
	// bootstrap is the port that is listened on, and advertised the one under which it is published.
	bootstrap, advertised int
}

// NewPorts returns the routes for a bootstrap port and the n ports above it.
func NewPorts(cluster *Cluster, bootstrap, advertised, n int) *Ports {
	return &Ports{bootstrap: bootstrap, advertised: advertised, Slots: newSlots(cluster, n, func(nodeID int32, address string, slot int) {
		line := cluster.log.Info().Int32("node_id", nodeID).Str("broker", address).Int("port", bootstrap+1+slot)
		if advertised != bootstrap {
			line.Int("advertised_port", advertised+1+slot)
		}
		line.Msg("broker has a port")
	})}
}

// Route returns the route of a connection to one of the ports. Its client is told to find the brokers at host.
func (p *Ports) Route(port int, host string) Route {
	return &slotRoute{Slots: p.Slots, scheme: portScheme{host: host, advertised: p.advertised, slot: port - p.bootstrap - 1}}
}

type portScheme struct {
	host             string
	advertised, slot int
}

func (s portScheme) entry(Hello) (int, Entry) {
	if s.slot == noSlot {
		return noSlot, BootstrapPort
	}
	return s.slot, OneBroker
}

func (s portScheme) address(slot int) (string, int) {
	if slot == noSlot {
		return s.host, 0
	}
	return s.host, s.advertised + 1 + slot
}
