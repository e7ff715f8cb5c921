package route

import "github.com/batchfit/batchfit/config"

// Names serves all brokers of a cluster on one port, and tells them apart by the server name of the TLS handshake.
type Names struct {
	*Slots
	settings *config.Network
	port     int
}

// NewNames returns the routes for --sni-host, with the port that clients are told.
func NewNames(cluster *Cluster, settings *config.Network, port int) *Names {
	return &Names{settings: settings, port: port, Slots: newSlots(cluster, 0, func(nodeID int32, address string, _ int) {
		cluster.log.Info().Int32("node_id", nodeID).Str("broker", address).Str("server_name", settings.BrokerName(nodeID)).Msg("broker has a server name")
	})}
}

// Route returns the route of a new connection.
func (n *Names) Route() Route { return &slotRoute{Slots: n.Slots, scheme: n} }

func (n *Names) entry(hello Hello) (int, Entry) {
	if id, ok := n.settings.NodeOf(hello.ServerName); ok {
		return int(id), OneBroker
	}
	return noSlot, BootstrapName
}

func (n *Names) address(slot int) (string, int) { return n.settings.BrokerName(int32(slot)), n.port }
