package config_test

import (
	"fmt"
	"testing"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestSizesAreReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]config.Size{
		"1000012": 1000012, "1MiB": 1 << 20, "900 kB": 900_000, " 1.5 mib ": 3 << 19, "1,000,012": 1000012, "1_000": 1000, "64k": 64_000, "": 0,
	} {
		var got config.Size
		k.Must(t, got.UnmarshalText([]byte(text)))
		k.Equal(t, text, got, want)
	}
	for _, text := range []string{"1,5 MB", "1.000", "-1", "lots", "5 TB", "99999999999999GiB"} {
		k.Contains(t, fmt.Sprint(new(config.Size).UnmarshalText([]byte(text))), text)
	}
}

func TestEachWrongSettingIsNamedByItsFlag(t *testing.T) {
	for want, change := range map[string]func(*config.Config){
		"--brokers: give at least one":          func(c *config.Config) { c.Brokers = []string{" "} },
		`--brokers: "kafka" is not HOST:PORT`:   func(c *config.Config) { c.Brokers = []string{"kafka"} },
		"write only kafka:9092":                 func(c *config.Config) { c.Brokers = []string{"PLAINTEXT://kafka:9092"} },
		"localhost:19093 is one of the proxy's": func(c *config.Config) { c.Brokers = []string{"localhost:19093"} },
		"--admin: 127.0.0.1:19100 is one of":    func(c *config.Config) { c.Admin = "127.0.0.1:19100" },
		"--listen: the port of":                 func(c *config.Config) { c.Listen = ":99999" },
		"do not fit below 65536":                func(c *config.Config) { c.Listen = ":65500" },
		"--limit: is more than":                 func(c *config.Config) { c.Limit = 3 << 30 },
		"--memory: must be at least":            func(c *config.Config) { c.Memory = 512 },
		"--compress: \"brotli\"":                func(c *config.Config) { c.Compress = "brotli" },
		"--compress: has no effect":             func(c *config.Config) { c.Compress, c.Mode = "lz4", config.Flag },
		"--mode":                                func(c *config.Config) { c.Mode = "cut" },
		"--limit: no batch is as small":         func(c *config.Config) { c.Limit = 1 },
		"--advertise-host":                      func(c *config.Config) { c.AdvertiseHost = "proxy:19092" },
	} {
		cfg := config.Default()
		cfg.Brokers = []string{"kafka-1:9092, kafka-2:9092,"}
		k.Must(t, cfg.Check())
		change(&cfg)
		k.Contains(t, fmt.Sprint(cfg.Check()), want)
	}
}

func FuzzSize(f *testing.F) {
	for _, text := range []string{"1000012", "1.5MiB", "900 kB", "1,000"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var size config.Size
		if size.UnmarshalText([]byte(text)) == nil {
			k.Equal(t, "negative", size < 0, false)
		}
	})
}

func TestFirstMatchingRuleChangesOnlyWhatItSets(t *testing.T) {
	cfg := config.Config{Mode: config.Flag, Limit: 5000, Rules: []config.Rule{
		{Topic: "orders", ClientID: "team/*-v1", Mode: config.Reject},
		{Topic: "*ord*s", Mode: config.Split, Limit: new(config.Size), Compress: "lz4"},
	}}
	for want, pairs := range map[string][][2]string{
		"{reject 5000 }": {{"orders", "team/a/b-v1"}, {"orders", "team/-v1"}},
		"{split 0 lz4}":  {{"orders", "team/a-v2"}, {"records", ""}, {"ords", ""}},
		"{flag 5000 }":   {{"orders-2", "team/a-v1"}, {"ord", ""}},
	} {
		for _, pair := range pairs {
			k.Equal(t, fmt.Sprint(pair), fmt.Sprint(cfg.PolicyFor(pair[0], pair[1])), want)
		}
	}
}

func TestCredentialsAreLentOnlyOnAProtectedListener(t *testing.T) {
	cfg := config.Default()
	cfg.Brokers, cfg.BrokerTLSCert, cfg.BrokerTLSKey = []string{"kafka:9093"}, "cert", "key"
	k.Must(t, cfg.Check())
	cfg.Listen, cfg.TLSCert, cfg.TLSKey = ":19092", "cert", "key"
	k.Contains(t, fmt.Sprint(cfg.Check()), "--lend-to-anyone")
	cfg.TLSClientCA = "ca"
	k.Must(t, cfg.Check())
	cfg.Security = config.Security{SASLMechanism: "oauthbearer", SASLTokenFile: "token"}
	k.Contains(t, fmt.Sprint(cfg.Check()), "--lend-to-anyone")
	cfg.LendToAnyone = true
	k.Must(t, cfg.Check())
}
