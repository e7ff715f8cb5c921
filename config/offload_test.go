package config_test

import (
	"fmt"
	"testing"

	"github.com/batchfit/batchfit/config"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func offloading(store string) *config.Config {
	cfg := config.Default()
	cfg.Brokers, cfg.Offload = []string{"kafka:9092"}, store
	return &cfg
}

func TestStoresAreReadAsPeopleTypeThem(t *testing.T) {
	for store, want := range map[string]string{
		"": "|||", "None": "|||", "kafka://large": "large|||", "KAFKA://large/": "large|||",
		"file:///var/large/": "|||/var/large", "FILE:///a%20b": "|||/a b",
		"s3://bucket": "|bucket||", "S3://my.bucket/a/b=1/": "|my.bucket|a/b=1|", "large": "|||large", `C:\large`: `|||C:\large`,
	} {
		cfg := offloading(store)
		k.Must(t, cfg.Check())
		bucket, prefix := cfg.OffloadBucket()
		k.Equal(t, store, fmt.Sprint(cfg.OffloadTopic(), "|", bucket, "|", prefix, "|", cfg.OffloadFolder()), want)
		k.Equal(t, "offload is on", cfg.Offloads(), want != "|||")
	}
}

func TestWhatIsNoStoreIsNotTakenForAFolder(t *testing.T) {
	for store, want := range map[string]string{
		"kafka://kafka:9092/large":        "with no host",
		"kafka://__consumer_offsets":      "Kafka's own topic",
		"kafka:large":                     "is not kafka://TOPIC, s3://BUCKET/PREFIX or a folder",
		"s3:/bucket":                      "is not kafka://",
		"s3://":                           "is not kafka://",
		"s3a://bucket":                    "is not kafka://",
		"arn:aws:s3:::bucket":             "is not kafka://",
		"file://host/large":               "is not kafka://",
		"file:large":                      "is not kafka://",
		"file:///large#1":                 "is not kafka://",
		"https://bucket.s3.amazonaws.com": "is not kafka://",
		"s3://minio:9000/bucket":          "AWS_ENDPOINT_URL_S3",
		"s3://bucket/a b":                 "the prefix",
		"s3://bucket/a/../b":              "the prefix",
		"s3://bucket/a//b":                "the prefix",
		"s3":                              "would be a folder",
		"true":                            "would be a folder",
		"~/large":                         "is not expanded",
	} {
		k.Contains(t, fmt.Sprint(offloading(store).Check()), "--offload: ", want)
	}
}

func TestEachWrongOffloadSettingIsNamed(t *testing.T) {
	for want, change := range map[string]func(*config.Config){
		"is the journal's topic":          func(c *config.Config) { c.State = "kafka://large" },
		"needs --service-sasl-mechanism":  func(c *config.Config) { c.SASLMechanism = config.AWSMSKIAM },
		"--offload-max: must be at least": func(c *config.Config) { c.OffloadMax = 95 },
		"--offload-max: must be at most":  func(c *config.Config) { c.OffloadMax = 2 << 30 },
		`--offload-missing: "skip"`:       func(c *config.Config) { c.OffloadMissing = "skip" },
		"rule 1: offload: needs a store":  func(c *config.Config) { c.Offload, c.Rules = "", []config.Rule{{Topic: "a", Offload: new(true)}} },
		"rule 1: offload: has no effect":  func(c *config.Config) { c.Rules = []config.Rule{{Topic: "a", Mode: config.Flag, Offload: new(true)}} },
	} {
		cfg := offloading("kafka://large")
		change(cfg)
		k.Contains(t, fmt.Sprint(cfg.Check()), want)
	}
}

func TestRecordsAreOffloadedInSplitModeUnlessARuleSaysOtherwise(t *testing.T) {
	cfg := offloading("large")
	cfg.Rules = []config.Rule{{Topic: "plain", Offload: new(false)}, {Topic: "watched", Mode: config.Flag}, {Topic: "capped", Limit: new(config.Size(1000))}}
	for topic, want := range map[string]bool{"plain": false, "watched": false, "capped": true, "other": true} {
		k.Equal(t, topic, cfg.OffloadsFor(topic, "client"), want)
	}
	cfg.Offload = ""
	k.Equal(t, "without a store", cfg.OffloadsFor("other", "client"), false)
}
