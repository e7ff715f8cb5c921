package config

import (
	"cmp"
	"fmt"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const bucketScheme, longestBucket = "s3://", 63

const (
	// DefaultOffloadMax leaves space below the 100000000 bytes of a response at which librdkafka and kafka-python stall.
	DefaultOffloadMax = 95_000_000
	// HighestOffloadMax keeps a response that holds such a record within what Kafka's protocol can carry.
	HighestOffloadMax = 1 << 30
)

// The values of OffloadMissing.
const (
	// MissingFails gives the consumer INVALID_RECORD.
	MissingFails = "fail"
	// MissingPasses gives it the stub.
	MissingPasses = "pass"
)

var (
	bucketSyntax = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]+[a-z0-9]$`)
	// prefixSyntax allows only what stands in a URI as it is, so that every reader of a stub finds the same key.
	prefixSyntax = regexp.MustCompile(`^[a-zA-Z0-9._=-]+(/[a-zA-Z0-9._=-]+)*$`)
	likeBucket   = regexp.MustCompile(`^(?i)(s3:|s3//|arn:)`)
)

// Offloading holds the settings for records that are too large even alone.
type Offloading struct {
	// Offload is kafka://TOPIC, s3://BUCKET/PREFIX or a folder, as a path or as file:///DIR. Empty and "none" turn offload off.
	Offload        string `placeholder:"kafka://TOPIC|s3://BUCKET/PREFIX|DIR|none" help:"In split mode, keep the value of a record that is too large even alone in this store, and write a stub in its place. Consumers that read through batchfit get the record back. The default, none, turns offload off."`
	OffloadMax     Size   `placeholder:"SIZE" default:"95MB" help:"Largest value that is offloaded, or read back (default ${default})."`
	OffloadMissing string `placeholder:"fail|pass" default:"fail" help:"What a consumer gets for a stub whose object is missing or damaged: INVALID_RECORD, or the stub itself (default ${default})."`
}

// Offloads reports whether there is a store.
func (o *Offloading) Offloads() bool {
	return o.Offload != "" && !strings.EqualFold(o.Offload, NoState)
}

// OffloadTopic returns the topic that Offload names, or "".
func (o *Offloading) OffloadTopic() string { return (&Journal{State: o.Offload}).StateTopic() }

// OffloadBucket returns the bucket that Offload names, or "", and the prefix without slashes at its ends.
func (o *Offloading) OffloadBucket() (bucket, prefix string) {
	if len(o.Offload) < len(bucketScheme) || !strings.EqualFold(o.Offload[:len(bucketScheme)], bucketScheme) {
		return "", ""
	}
	bucket, prefix, _ = strings.Cut(o.Offload[len(bucketScheme):], "/")
	return bucket, strings.Trim(prefix, "/")
}

// OffloadFolder returns the folder that Offload names, or "".
func (o *Offloading) OffloadFolder() string {
	if likeBucket.MatchString(o.Offload) {
		return ""
	}
	if strings.HasPrefix(strings.ToLower(o.Offload), "file:") {
		return folderOfURI(o.Offload)
	}
	return (&Journal{State: o.Offload}).StateFolder()
}

// folderOfURI returns the folder of file:///DIR, as stubs give it, or "" for any other form.
func folderOfURI(text string) string {
	uri, err := url.Parse(text)
	if err != nil || !strings.HasPrefix(strings.ToLower(text), "file:///") || strings.ContainsAny(text, "?#") {
		return ""
	}
	if filepath.VolumeName(uri.Path[1:]) != "" { // file:///C:/DIR
		return filepath.Clean(uri.Path[1:])
	}
	return filepath.Clean(uri.Path)
}

// LargestOffloaded returns OffloadMax, or its default if that is 0.
func (o *Offloading) LargestOffloaded() int { return int(cmp.Or(o.OffloadMax, DefaultOffloadMax)) }

// PassesMissing reports whether a consumer gets the stub whose object is missing.
func (o *Offloading) PassesMissing() bool { return strings.EqualFold(o.OffloadMissing, MissingPasses) }

// storeProblem says why Offload names no store, if so.
func (o *Offloading) storeProblem() string {
	const forms = "kafka://TOPIC, s3://BUCKET/PREFIX or a folder"
	bucket, prefix := o.OffloadBucket()
	switch topic, folder := o.OffloadTopic(), o.OffloadFolder(); {
	case !o.Offloads():
	case topic != "":
		return topicProblem(topic, "the store")
	case bucket != "" && (!bucketSyntax.MatchString(bucket) || len(bucket) > longestBucket):
		return fmt.Sprintf("%q is not a bucket's name; write s3://BUCKET/PREFIX, and give another server's address in AWS_ENDPOINT_URL_S3", bucket)
	case bucket != "" && prefix != "" && (!prefixSyntax.MatchString(prefix) || slices.ContainsFunc(strings.Split(prefix, "/"), isDots)):
		return fmt.Sprintf("the prefix %q may have only letters, digits, '.', '_', '=' and '-', between single slashes", prefix)
	case bucket != "":
	case folder == "":
		return fmt.Sprintf("%q is not %s", o.Offload, forms)
	case strings.EqualFold(folder, "s3"):
		return fmt.Sprintf("%q would be a folder; write s3://BUCKET/PREFIX, or ./%s for a folder of that name", folder, folder)
	default:
		return folderProblem(folder, "none, kafka://TOPIC, s3://BUCKET/PREFIX")
	}
	return ""
}

// isPath reports whether Offload is a folder's path, and not a URI.
func (o *Offloading) isPath() bool { return o.OffloadFolder() == o.Offload && o.storeProblem() == "" }

func (c *Config) checkOffload(wrong func(flag, problem string)) {
	switch problem, topic := c.storeProblem(), c.OffloadTopic(); {
	case problem != "":
		wrong("offload", problem)
	case topic != "" && topic == c.StateTopic():
		wrong("offload", fmt.Sprintf("%s is the journal's topic; the store needs one of its own, which is compacted", topic))
	case topic != "" && c.SASLMechanism != "" && c.ServiceSASLMechanism == "":
		wrong("offload", "a topic needs --service-sasl-mechanism on a cluster with SASL; the account that is lent to clients is not used for the store")
	}
	switch largest := c.LargestOffloaded(); {
	case largest < smallestGuard:
		wrong("offload-max", fmt.Sprintf("must be at least 4KiB; is a unit missing, as in %dMB?", largest))
	case largest > HighestOffloadMax:
		wrong("offload-max", "must be at most 1GiB")
	}
	if missing := strings.ToLower(c.OffloadMissing); missing != "" && missing != MissingFails && missing != MissingPasses {
		wrong("offload-missing", notOneOf(c.OffloadMissing, MissingFails, MissingPasses))
	}
}
