// Package topicclient makes the requests of batchfit's own Kafka clients, one at a time and with no buffering: for the
// journal's topic, the store's topic, and the commands that read stubs.
package topicclient

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Replicas is the replication factor of a topic that is created, if as many brokers are up.
const Replicas = 3

// ErrNoEntry is for a response that leaves out what was asked for, as one does under a quota.
var ErrNoEntry = errors.New("the response leaves out the partition")

// NewTopic describes a topic to create in a cluster with so many Brokers up.
type NewTopic struct {
	Name                string
	Partitions, Brokers int
	Configs             map[string]string
	Timeout             time.Duration
	ValidateOnly        bool
}

// Create sends CreateTopics.
func (t NewTopic) Create(ctx context.Context, to kmsg.Requestor) error {
	topic := kmsg.CreateTopicsRequestTopic{Topic: t.Name, NumPartitions: int32(t.Partitions), ReplicationFactor: int16(min(t.Brokers, Replicas))}
	for _, name := range slices.Sorted(maps.Keys(t.Configs)) {
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: name, Value: new(t.Configs[name])})
	}
	req := kmsg.NewPtrCreateTopicsRequest()
	req.TimeoutMillis, req.ValidateOnly, req.Topics = int32(t.Timeout.Milliseconds()), t.ValidateOnly, []kmsg.CreateTopicsRequestTopic{topic}
	resp, err := req.RequestWith(ctx, to)
	for i := 0; err == nil && i < len(resp.Topics); i++ {
		if err = kerr.ErrorForCode(resp.Topics[i].ErrorCode); err != nil && resp.Topics[i].ErrorMessage != nil {
			err = fmt.Errorf("%w (%s)", err, *resp.Topics[i].ErrorMessage)
		}
	}
	return err
}

// Configs returns those of the named topic configs that have a value.
func Configs(ctx context.Context, from kmsg.Requestor, topic string, names ...string) (map[string]string, error) {
	req := kmsg.NewPtrDescribeConfigsRequest()
	req.Resources = []kmsg.DescribeConfigsRequestResource{{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: names}}
	resp, err := req.RequestWith(ctx, from)
	if err != nil {
		return nil, err
	} else if len(resp.Resources) != 1 {
		return nil, ErrNoEntry
	}
	configs := map[string]string{}
	for _, config := range resp.Resources[0].Configs {
		if config.Value != nil {
			configs[config.Name] = *config.Value
		}
	}
	return configs, kerr.ErrorForCode(resp.Resources[0].ErrorCode)
}

// Explain names what failed, and the likely remedy: acls for a denial. It returns nil for nil.
func Explain(doing string, err error, acls string) error {
	remedy := ""
	_, closed := errors.AsType[*kgo.ErrFirstReadEOF](err)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, kerr.SaslAuthenticationFailed): // the broker's message can quote a token
		return errors.New("the broker rejected the credentials of --service-sasl-mechanism; check --service-sasl-user and --service-sasl-password-file, or the token")
	case Denied(err):
		remedy = "; " + acls
	case errors.Is(err, kerr.IllegalSaslState):
		remedy = "; if the listener does not use SASL, drop --service-sasl-mechanism"
	case errors.Is(err, kerr.UnsupportedSaslMechanism):
		remedy = "; set --service-sasl-mechanism to one of the broker's sasl.enabled.mechanisms"
	case closed, errors.Is(err, io.EOF):
		remedy = "; if the cluster requires SASL, set --service-sasl-mechanism"
	}
	return fmt.Errorf("%s: %w%s", doing, err, remedy)
}

// Denied reports whether an error is for want of an ACL.
func Denied(err error) bool {
	return errors.Is(err, kerr.TopicAuthorizationFailed) || errors.Is(err, kerr.ClusterAuthorizationFailed)
}
