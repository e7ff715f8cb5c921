// Package config holds the proxy's settings as one validated value. The struct tags define the flags of
// "batchfit serve" and their BATCHFIT_ variables.
package config

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/batchfit/batchfit/protocol"
)

// Mode says what to do with a batch that is too large.
type Mode string

// The modes.
const (
	// Split sends it in pieces that fit.
	Split Mode = "split"
	// Flag reports it and forwards it unchanged.
	Flag Mode = "flag"
	// Reject answers MESSAGE_TOO_LARGE without sending it.
	Reject Mode = "reject"
)

// Compression names a codec. Empty and "none" mean no compression.
type Compression string

// Codec returns the codec of that name, or protocol.None.
func (c Compression) Codec() protocol.Codec {
	for codec := protocol.Gzip; codec <= protocol.Zstd && c != ""; codec++ {
		if string(c) == codec.String() {
			return codec
		}
	}
	return protocol.None
}

const (
	// smallestLimit is the size of a batch that holds one empty record.
	smallestLimit   = 68
	smallestRequest = 1 << 10
	smallestGuard   = 4 << 10
)

// Config is the proxy's settings. Start from Default: the zero value is not valid.
type Config struct {
	Brokers        []string    `placeholder:"HOST:PORT" help:"Brokers to bootstrap from. Required; one that answers is enough."`
	Listen         string      `placeholder:"HOST:PORT" default:"127.0.0.1:19092" help:"Bootstrap address for clients (default ${default}). Port 0 picks a free range."`
	Admin          string      `placeholder:"HOST:PORT" default:"127.0.0.1:19090" help:"Address of /metrics, /healthz and /readyz (default ${default})."`
	Mode           Mode        `placeholder:"split|flag|reject" default:"split" help:"What to do with an oversized batch (default ${default})."`
	Limit          Size        `placeholder:"SIZE" help:"Hold batches to this size, even where a topic takes more. By default each topic's own limit is found."`
	Compress       Compression `placeholder:"gzip|snappy|lz4|zstd" help:"In split mode, compress an oversized batch, and split it only if it still does not fit. Consumers must know the codec."`
	MaxRequestSize Size        `placeholder:"SIZE" help:"Send no Produce request larger than this, for brokers that close the connection on one."`
	Bridge         bool        `help:"Convert Produce v0 to v2, which Kafka 4 refuses, so that old producers can write to it."`
	BrokerPorts    int         `placeholder:"N" default:"97" help:"How many ports above --listen are opened for brokers (default ${default}). A prime keeps node ids apart best."`
	AdvertiseHost  string      `placeholder:"HOST" help:"Host that clients are told to dial. By default, the one they reached the proxy at."`
	Pprof          bool        `help:"Serve Go's profiles at /debug/pprof/ on the admin address."`
	MaxLabels      int         `placeholder:"N" default:"500" help:"Most topics, and most pairs of topic and client id, with metric series of their own (default ${default})."`

	MaxClientRequest Size          `group:"Guards:" placeholder:"SIZE" default:"128MiB" help:"Largest request that a client may send (default ${default})."`
	MaxDecompressed  Size          `group:"Guards:" placeholder:"SIZE" default:"256MiB" help:"Most that one batch may decompress to, if it has to be opened (default ${default})."`
	MaxConnections   int           `group:"Guards:" placeholder:"N" default:"10000" help:"Most client connections (default ${default})."`
	MaxProducers     int           `group:"Guards:" placeholder:"N" default:"50000" help:"Most pairs of idempotent producer and partition whose retries are recognised (default ${default})."`
	Memory           Size          `group:"Guards:" placeholder:"SIZE" default:"512MiB" help:"Memory for the data of all connections; reading pauses when it is spent (default ${default})."`
	StallTimeout     time.Duration `group:"Guards:" placeholder:"DURATION" default:"2m" help:"How long a client or broker may stall before its connection is closed (default ${default})."`
}

// Default returns the settings that the flags default to. Only Brokers is missing.
func Default() Config {
	var c struct{ Config }
	if err := kong.ApplyDefaults(&c); err != nil {
		panic(err) // the struct tags are wrong
	}
	return c.Config
}

// Check returns an error that names each setting that is wrong, by its flag.
func (c *Config) Check() error {
	var problems []error
	wrong := func(flag, problem string) { problems = append(problems, fmt.Errorf("--%s: %s", flag, problem)) }

	listenHost, listenPort, err := splitAddress(c.Listen)
	if err != nil {
		wrong("listen", err.Error())
	}
	lastPort := listenPort + c.BrokerPorts
	isOwn := func(host string, port int) bool {
		return listenPort != 0 && port >= listenPort && port <= lastPort && sameHost(host, listenHost)
	}
	ownPorts := fmt.Sprintf("the proxy's own ports, %d to %d; change --listen or --broker-ports", listenPort, lastPort)

	if len(c.Seeds()) == 0 {
		wrong("brokers", "give at least one broker as HOST:PORT, or set BATCHFIT_BROKERS")
	}
	for _, seed := range c.Seeds() {
		switch host, port, err := splitAddress(seed); {
		case err != nil:
			wrong("brokers", err.Error())
		case host == "" || port == 0:
			wrong("brokers", fmt.Sprintf("%q needs both a host and a port", seed))
		case isOwn(host, port):
			wrong("brokers", fmt.Sprintf("%s is one of %s", seed, ownPorts))
		}
	}
	switch host, port, err := splitAddress(c.Admin); {
	case err != nil:
		wrong("admin", err.Error())
	case isOwn(host, port):
		wrong("admin", fmt.Sprintf("%s is one of %s", c.Admin, ownPorts))
	}
	if c.Mode != Split && c.Mode != Flag && c.Mode != Reject {
		wrong("mode", fmt.Sprintf("%q is not split, flag or reject", c.Mode))
	}
	if c.Limit != 0 && c.Limit < smallestLimit {
		wrong("limit", fmt.Sprintf("no batch is as small as %d bytes; is a unit missing, as in %dMiB?", c.Limit, c.Limit))
	}
	switch compresses := c.Compress.Codec() != protocol.None; {
	case !compresses && c.Compress != "" && c.Compress != "none":
		wrong("compress", fmt.Sprintf("%q is not gzip, snappy, lz4, zstd or none", c.Compress))
	case compresses && c.Mode != Split:
		wrong("compress", fmt.Sprintf("has no effect in %s mode", c.Mode))
	}
	if c.MaxRequestSize != 0 && c.MaxRequestSize < smallestRequest {
		wrong("max-request-size", fmt.Sprintf("must be at least 1KiB; is a unit missing, as in %dMiB?", c.MaxRequestSize))
	}
	if c.Limit > math.MaxInt32 {
		wrong("limit", fmt.Sprintf("is more than the %d bytes that Kafka's protocol can carry", math.MaxInt32))
	}
	switch {
	case c.BrokerPorts < 1:
		wrong("broker-ports", "must be at least 1")
	case c.BrokerPorts > math.MaxUint16-listenPort:
		wrong("broker-ports", fmt.Sprintf("%d ports above %d do not fit below 65536; lower it, or --listen", c.BrokerPorts, listenPort))
	}
	if addr, err := netip.ParseAddr(c.AdvertiseHost); err == nil && addr.IsUnspecified() || err != nil && strings.ContainsAny(c.AdvertiseHost, ":/ []") {
		wrong("advertise-host", fmt.Sprintf("%q is not a name or address that clients can dial; give no port or brackets", c.AdvertiseHost))
	}
	for _, count := range []struct {
		flag  string
		value int
	}{{"max-labels", c.MaxLabels}, {"max-connections", c.MaxConnections}, {"max-producers", c.MaxProducers}} {
		if count.value < 1 {
			wrong(count.flag, "must be at least 1")
		}
	}
	for _, size := range []struct {
		flag  string
		value Size
	}{{"max-client-request", c.MaxClientRequest}, {"max-decompressed", c.MaxDecompressed}, {"memory", c.Memory}} {
		if size.value < smallestGuard {
			wrong(size.flag, fmt.Sprintf("must be at least 4KiB; is a unit missing, as in %dMiB?", size.value))
		}
	}
	if c.StallTimeout < time.Second {
		wrong("stall-timeout", "must be at least 1s")
	}
	return errors.Join(problems...)
}

// Seeds returns Brokers without the spaces and empty entries that typed lists have.
func (c *Config) Seeds() []string {
	return strings.Fields(strings.ReplaceAll(strings.Join(c.Brokers, " "), ",", " "))
}

func splitAddress(address string) (host string, port int, err error) {
	if scheme, rest, found := strings.Cut(address, "://"); found {
		return "", 0, fmt.Errorf("%q starts with %s://; write only %s", address, scheme, rest)
	}
	host, portText, err := net.SplitHostPort(address)
	if err != nil {
		return "", 0, fmt.Errorf("%q is not HOST:PORT", address)
	}
	number, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return "", 0, fmt.Errorf("the port of %q is not a number up to 65535", address)
	}
	return host, int(number), nil
}

// sameHost reports whether a listener on listenHost is sure to be the one that host reaches.
func sameHost(host, listenHost string) bool {
	isLocal := func(h string) bool {
		return h == "localhost" || h == "127.0.0.1" || h == "" || h == "0.0.0.0" || h == "::"
	}
	return host == listenHost || isLocal(host) && isLocal(listenHost)
}
