package broker

import (
	"context"
	"net"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
)

// ServiceOptions returns the options of a client for the proxy's own topics. It has the dialer's TLS and tunnel, but authenticates only
// with the service account, and dials only the seeds and the brokers of its own Metadata responses. Check may reject an address.
func (d *Dialer) ServiceOptions(cfg *config.Config, check func(address string) error) ([]kgo.Opt, error) {
	anonymous := *d
	anonymous.mechanism = nil
	options := []kgo.Opt{kgo.SeedBrokers(cfg.Seeds()...), kgo.ClientID("batchfit"), kgo.DisableClientMetrics(), kgo.Dialer(func(ctx context.Context, _, address string) (net.Conn, error) {
		if err := check(address); err != nil {
			return nil, err
		}
		conn, err := anonymous.Dial(ctx, address)
		if err != nil {
			return nil, err
		}
		return conn.Conn, nil
	})}
	mechanism, err := newMechanism(cfg.ServiceAccount())
	if mechanism != nil {
		options = append(options, kgo.SASL(mechanism))
	}
	return options, err
}
