// Package config holds the proxy's settings as one validated value. The struct tags define the flags of
// "batchfit serve" and their BATCHFIT_ variables.
package config

import (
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
	// Reject returns MESSAGE_TOO_LARGE without sending it.
	Reject Mode = "reject"
)

// UnmarshalText takes a name in any letter case. Check judges it.
func (m *Mode) UnmarshalText(text []byte) error {
	*m = Mode(named(string(text)))
	return nil
}

// named returns the spelling of a named value that the constants have.
func named(text string) string { return strings.ToLower(strings.TrimSpace(text)) }

// Compression names a codec. Empty and "none" mean no compression.
type Compression string

// UnmarshalText takes a name in any letter case. Check judges it.
func (c *Compression) UnmarshalText(text []byte) error {
	*c = Compression(named(string(text)))
	return nil
}

// Codec returns the codec of that name, or protocol.None.
func (c Compression) Codec() protocol.Codec {
	for codec := protocol.Gzip; codec <= protocol.Zstd && c != ""; codec++ {
		if string(c) == codec.String() {
			return codec
		}
	}
	return protocol.None
}

// Config is the proxy's settings. Start from Default: the zero value is not valid.
type Config struct {
	Brokers []string `placeholder:"HOST:PORT" help:"Brokers to bootstrap from. Required; one that responds is enough."`
	Listen  string   `placeholder:"HOST:PORT" default:"127.0.0.1:19092" help:"Bootstrap address for clients (default ${default}). Port 0 picks a free range."`
	Admin   string   `placeholder:"HOST:PORT" default:"127.0.0.1:19090" help:"Address of the live page, the report, /metrics and the probes (default ${default})."`
	Mode    Mode     `placeholder:"split|flag|reject" default:"split" help:"What to do with an oversized batch (default ${default})."`
	Limit   Size     `placeholder:"SIZE" help:"Hold batches to this size, even where a topic takes more. By default each topic's own limit is found."`

	Compress       Compression `group:"Beyond splitting:" placeholder:"gzip|snappy|lz4|zstd" help:"In split mode, compress an oversized batch, and split it only if it still does not fit. Consumers must know the codec."`
	MaxRequestSize Size        `group:"Beyond splitting:" placeholder:"SIZE" help:"Send no Produce request larger than this, for brokers that close the connection on one."`
	Bridge         bool        `group:"Beyond splitting:" help:"Convert Produce v0 to v2, which Kafka 4 rejects, so that old producers can write to it."`

	BrokerPorts   int    `group:"Network:" placeholder:"N" default:"97" help:"How many ports above --listen are opened for brokers (default ${default}). A prime keeps node ids apart best."`
	AdvertiseHost string `group:"Network:" placeholder:"HOST" help:"Host that clients are told to dial. By default, the one they reached the proxy at."`
	Network       `embed:"" group:"Network:"`

	Security   `embed:""`
	Journal    `embed:"" group:"Journal:"`
	Offloading `embed:"" group:"Offload:"`

	MaxClientRequest Size          `group:"Guards:" placeholder:"SIZE" default:"128MiB" help:"Largest request that a client may send (default ${default})."`
	MaxDecompressed  Size          `group:"Guards:" placeholder:"SIZE" default:"256MiB" help:"Most that one batch may decompress to, if it has to be opened (default ${default})."`
	MaxConnections   int           `group:"Guards:" placeholder:"N" default:"10000" help:"Most client connections (default ${default})."`
	MaxProducers     int           `group:"Guards:" placeholder:"N" default:"50000" help:"Most pairs of idempotent producer and partition in memory (default ${default})."`
	Memory           Size          `group:"Guards:" placeholder:"SIZE" default:"512MiB" help:"Memory for the data of all connections; the heaviest wait when it is spent (default ${default})."`
	StallTimeout     time.Duration `group:"Guards:" placeholder:"DURATION" default:"2m" help:"How long a client or broker may stall before its connection is closed (default ${default})."`

	AdminHosts []string `group:"Monitoring and stopping:" placeholder:"HOST" help:"Names, beside localhost, at which the page and the report are served while --admin is on loopback."`
	Pprof      bool     `group:"Monitoring and stopping:" help:"Serve Go's profiles at /debug/pprof/ on the admin address."`
	MaxLabels  int      `group:"Monitoring and stopping:" placeholder:"N" default:"500" help:"Most topics, and most pairs of topic and client id, with metric series of their own (default ${default})."`

	// Rules come from a settings file, not from flags. The first that matches a batch applies.
	Rules []Rule `kong:"-"`
}

// Default returns the settings that the flags default to. Only Brokers is missing.
func Default() Config {
	var c struct{ Config }
	if err := kong.ApplyDefaults(&c); err != nil {
		panic(err) // the struct tags are wrong
	}
	return c.Config
}

// Seeds returns Brokers without the spaces and empty entries that typed lists have.
func (c *Config) Seeds() []string { return entries(c.Brokers) }
