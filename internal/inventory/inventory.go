// Package inventory compares the stubs in a cluster with the objects in a store, for the offload commands. It reads straight
// from the brokers.
package inventory

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/broker"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/socket"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
)

const (
	fetchBytes = 8 << 20
	// largestResponse is the most that kgo allows. A topic's limit, and so one batch, can be far above fetchBytes.
	largestResponse = 1 << 30
)

var errNoStore = errors.New("--offload: name the store, as for serve")

// Inventory is a cluster and its store.
type Inventory struct {
	config *config.Config
	client *kgo.Client
	// store is nil without --offload.
	store offload.Store
}

// Open dials nothing yet. Topics are read with the account of --sasl-mechanism, or without one with the proxy's own.
func Open(cfg *config.Config, log zerolog.Logger) (*Inventory, error) {
	dialer, err := broker.NewDialer(new(socket.System), cfg, log)
	if err != nil {
		return nil, err
	}
	options, err := readerOptions(*cfg, dialer)
	if err != nil {
		return nil, err
	}
	inv := &Inventory{config: cfg}
	if inv.client, err = topicclient.NewClient(append(options, kgo.ClientID(stub.ReaderID), kgo.BrokerMaxReadBytes(largestResponse))...); err != nil {
		return nil, err
	}
	if dir := cfg.OffloadFolder(); dir != "" {
		if _, err = os.Stat(dir); err != nil { // opening the store would create it
			err = fmt.Errorf("--offload: %w", err)
		}
	}
	if err == nil && cfg.Offloads() {
		inv.store, err = offload.Open(cfg, func() ([]kgo.Opt, error) { return dialer.ServiceOptions(cfg, anyAddress) }, log)
	}
	if err != nil {
		inv.Close()
		return nil, err
	}
	return inv, nil
}

func anyAddress(string) error { return nil }

func readerOptions(cfg config.Config, dialer *broker.Dialer) ([]kgo.Opt, error) {
	if !dialer.Authenticates() {
		return dialer.ServiceOptions(&cfg, anyAddress)
	}
	cfg.ServiceSASLMechanism = ""
	options, err := dialer.ServiceOptions(&cfg, anyAddress)
	return append(options, kgo.Dialer(func(ctx context.Context, _, address string) (net.Conn, error) {
		conn, err := dialer.Dial(ctx, address) // a session that expires closes it, and the request is made again
		if err != nil {
			return nil, err
		}
		return conn.Conn, nil
	})), err
}

// StoreURI names the store, which there must be.
func (inv *Inventory) StoreURI() string { return inv.store.URI() }

// Close closes its connections.
func (inv *Inventory) Close() {
	inv.client.Close()
	if inv.store != nil {
		inv.store.Close()
	}
}

func ownerOf(m *topicclient.Metadata) stub.Topic {
	return stub.Topic{ClusterID: m.ClusterID, Name: m.Name, ID: m.ID}
}

// explain names the topic that could not be read, and the likely remedy. It returns nil for nil.
func explain(topic string, err error) error {
	return topicclient.Explain("reading the topic "+observe.Printable(topic), err, "this account needs DESCRIBE and READ on it")
}
