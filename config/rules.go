package config

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"github.com/agext/levenshtein"

	"github.com/batchfit/batchfit/protocol"
)

// Rule gives the batches of some topics and clients settings of their own. Fields that are not set keep the
// general setting.
type Rule struct {
	// Topic and ClientID are patterns in which * stands for any text. An empty one matches everything.
	Topic, ClientID string

	Mode Mode
	// Limit is the operator's limit. A pointer to 0 lifts the general one.
	Limit    *Size
	Compress Compression
	// Offload, if it points to false, stops records from being offloaded. Their stubs are still resolved.
	Offload *bool
}

// Matches reports whether the rule is for a topic and client id.
func (r *Rule) Matches(topic, clientID string) bool {
	return matches(r.Topic, topic) && matches(r.ClientID, clientID)
}

// Policy is what applies to one batch.
type Policy struct {
	Mode     Mode
	Limit    Size
	Compress Compression
}

// PolicyFor returns the general settings, changed by the first rule that matches.
func (c *Config) PolicyFor(topic, clientID string) Policy {
	for i := range c.Rules {
		if r := &c.Rules[i]; r.Matches(topic, clientID) {
			return Policy{cmp.Or(r.Mode, c.Mode), *cmp.Or(r.Limit, &c.Limit), cmp.Or(r.Compress, c.Compress)}
		}
	}
	return Policy{c.Mode, c.Limit, c.Compress}
}

// OffloadsFor reports whether a record of a topic and client id is offloaded if it is too large even alone.
func (c *Config) OffloadsFor(topic, clientID string) bool {
	for i := range c.Rules {
		if r := &c.Rules[i]; r.Matches(topic, clientID) {
			return c.Offloads() && cmp.Or(r.Mode, c.Mode) == Split && (r.Offload == nil || *r.Offload)
		}
	}
	return c.Offloads() && c.Mode == Split
}

// matches is not path.Match, in which * stops at the slashes that client ids have.
func matches(pattern, text string) bool {
	literal, pattern, wild := strings.Cut(cmp.Or(pattern, "*"), "*")
	text, ok := strings.CutPrefix(text, literal)
	if !ok || !wild {
		return ok && text == ""
	}
	for {
		if literal, pattern, wild = strings.Cut(pattern, "*"); !wild {
			return strings.HasSuffix(text, literal)
		}
		if _, text, ok = strings.Cut(text, literal); !ok {
			return false
		}
	}
}

func (p Policy) check(wrong func(flag, problem string)) {
	if p.Mode != Split && p.Mode != Flag && p.Mode != Reject {
		wrong("mode", notOneOf(string(p.Mode), "split", "flag", "reject"))
	}
	if p.Compress.Codec() == protocol.None && p.Compress != "" && p.Compress != "none" {
		wrong("compress", notOneOf(string(p.Compress), "gzip", "snappy", "lz4", "zstd", "none"))
	}
	if p.Limit != 0 && p.Limit < smallestLimit {
		wrong("limit", fmt.Sprintf("no batch is as small as %d bytes; is a unit missing, as in %dMiB?", p.Limit, p.Limit))
	}
	if p.Limit > math.MaxInt32 {
		wrong("limit", fmt.Sprintf("is more than the %d bytes that Kafka's protocol can carry", math.MaxInt32))
	}
}

func (r *Rule) check(general *Config, wrong func(flag, problem string)) {
	Policy{cmp.Or(r.Mode, Split), *cmp.Or(r.Limit, new(Size)), r.Compress}.check(wrong)
	mode := cmp.Or(r.Mode, general.Mode)
	if r.Compress.Codec() != protocol.None && (mode == Flag || mode == Reject) {
		wrong("compress", fmt.Sprintf("has no effect in %s mode", mode))
	}
	switch {
	case r.Offload == nil || !*r.Offload:
	case !general.Offloads():
		wrong("offload", "needs a store; set --offload")
	case mode == Flag || mode == Reject:
		wrong("offload", fmt.Sprintf("has no effect in %s mode", mode))
	}
	if i := strings.IndexFunc(r.Topic, func(c rune) bool { return !strings.ContainsRune(topicCharacters, c) }); i >= 0 {
		wrong("topic", fmt.Sprintf("%q can match no topic; a pattern has only letters, digits, '.', '_', '-', and * for any text", r.Topic))
	}
}

const topicCharacters = "*._-0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

func notOneOf(given string, valid ...string) string {
	last := len(valid) - 1
	return fmt.Sprintf("%q is not %s or %s; the nearest is %s", given, strings.Join(valid[:last], ", "), valid[last], nearest(given, valid))
}

func nearest(given string, valid []string) (best string) {
	score := -1.0
	for _, candidate := range valid {
		if s := levenshtein.Match(strings.ToLower(given), candidate, nil); s > score {
			best, score = candidate, s
		}
	}
	return best
}
