package inventory

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
)

// This file finds out whose objects a store has.

// TopicState says what became of the topic that objects were written for.
type TopicState string

// The states. A topic is TopicUnknown if Metadata leaves it out and the brokers cannot say whether an ACL is the reason.
const (
	TopicExists  TopicState = "exists"
	TopicDeleted TopicState = "deleted"
	TopicUnknown TopicState = "unknown"
)

var errTwoClusters = errors.New("--brokers reaches more than one cluster")

// folder is the part of an object's path that stands for its topic.
type folder struct {
	topic  string
	byName bool
}

// mayHold ignores case, as some file systems do: there, two topics can share a folder.
func (f folder) mayHold(m *topicclient.Metadata) bool {
	return strings.EqualFold(f.topic, f.wordFor(m))
}

func (f folder) wordFor(m *topicclient.Metadata) string {
	if f.byName {
		return m.Name
	}
	return stub.PrintID(m.ID)
}

// describe names the folder's topic. Kafka gives no name for an id to an account that may not describe the topic.
func (f folder) describe(name string) string {
	switch {
	case f.byName:
		return f.topic
	case name != "":
		return fmt.Sprintf("%s (id %s)", name, f.topic)
	}
	return fmt.Sprintf("with the id %s (kafka-topics.sh --describe shows its name to an account that may see it)", f.topic)
}

type owner struct {
	topic string
	state TopicState
}

// findOwners returns the owner of each folder that is to be pruned, and the topics whose stubs can name its objects.
func (inv *Inventory) findOwners(ctx context.Context, clusterID string, folders []folder, options PruneOptions) (owners map[folder]owner, toRead []*topicclient.Metadata, err error) {
	id, topics, err := inv.describeAll(ctx)
	if err != nil {
		return nil, nil, err
	} else if id != clusterID {
		return nil, nil, errTwoClusters
	}
	for _, name := range options.Topics {
		if !slices.ContainsFunc(topics, func(m *topicclient.Metadata) bool { return m.Name == name }) {
			return nil, nil, explain(name, errors.New("there is no such topic, or this account may not describe it"))
		}
	}
	owners = map[folder]owner{}
	for _, f := range folders {
		switch i := slices.IndexFunc(topics, func(m *topicclient.Metadata) bool { return f.topic == f.wordFor(m) }); {
		case i >= 0 && (len(options.Topics) == 0 || slices.Contains(options.Topics, topics[i].Name)):
			owners[f] = owner{topics[i].Name, TopicExists}
		case len(options.Topics) == 0:
			state, err := inv.stateOfAbsent(ctx, clusterID, f)
			if err != nil {
				return nil, nil, err
			}
			owners[f] = owner{f.topic, state}
		}
	}
	return owners, slices.DeleteFunc(topics, func(m *topicclient.Metadata) bool {
		for f := range owners {
			if f.mayHold(m) {
				return false
			}
		}
		return !options.ReadAllTopics || m.Internal || m.Name == inv.config.OffloadTopic() || m.Name == inv.config.StateTopic()
	}), nil
}

// stateOfAbsent asks every broker about a topic that the list of all topics leaves out. One that the ACLs hide gives an error.
func (inv *Inventory) stateOfAbsent(ctx context.Context, clusterID string, f folder) (TopicState, error) {
	ask := func(from kmsg.Requestor) (*topicclient.Metadata, error) {
		return topicclient.Describe(ctx, from, f.topic)
	}
	if !f.byName {
		id, _ := base64.RawURLEncoding.DecodeString(f.topic)
		if len(id) != len(stub.Topic{}.ID) || [16]byte(id) == [16]byte{} {
			return TopicUnknown, nil
		}
		ask = func(from kmsg.Requestor) (*topicclient.Metadata, error) {
			return topicclient.DescribeID(ctx, from, [16]byte(id))
		}
	}
	var name string
	isGone := func(from kmsg.Requestor) (*topicclient.Metadata, error) {
		m, err := ask(from)
		if m != nil {
			name = cmp.Or(name, m.Name)
		}
		switch {
		case m != nil && m.ClusterID != clusterID:
			return nil, errTwoClusters
		case errors.Is(err, kerr.UnknownTopicOrPartition), errors.Is(err, kerr.UnknownTopicID):
			return m, nil
		case err == nil:
			return nil, errors.New("the brokers disagree on whether it exists; try again")
		default:
			return nil, err
		}
	}
	m, err := isGone(inv.client)
	if err == nil && len(m.Brokers) == 0 {
		err = kerr.BrokerNotAvailable
	}
	for i := 0; err == nil && i < len(m.Brokers); i++ {
		if _, err = isGone(inv.client.Broker(int(m.Brokers[i]))); err != nil {
			err = fmt.Errorf("node %d: %w", m.Brokers[i], err)
		}
	}
	if errors.Is(err, topicclient.ErrNoLookupByID) {
		return TopicUnknown, nil
	}
	return TopicDeleted, explain(f.describe(name), err)
}
