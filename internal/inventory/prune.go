package inventory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	"github.com/batchfit/batchfit/internal/topicclient"
)

// SafeAge is how old an object must be before its stub is surely written or never will be.
const SafeAge = 24 * time.Hour

// PruneOptions say what may be deleted.
type PruneOptions struct {
	// Topics, unless empty, are the only ones whose objects are looked at.
	Topics []string
	MinAge time.Duration
	DryRun bool
	// DeletedTopics takes in the objects of topics that every broker says are gone. AssumeDeleted does so for the ids of
	// topics about which the brokers cannot be asked.
	DeletedTopics bool
	AssumeDeleted []string
	// ReadAllTopics also spares objects whose stubs were copied to another topic. The proxy does not resolve those.
	ReadAllTopics bool
}

// Pruned counts the objects of one topic.
type Pruned struct {
	// Topic is a name, or the id of a topic that is not there.
	Topic string     `json:"topic"`
	State TopicState `json:"state"`
	// Each of the Objects is Named by a stub, too Recent, Spared because its topic is not there, or Unused.
	Objects int `json:"objects"`
	Named   int `json:"named"`
	Recent  int `json:"recent"`
	Spared  int `json:"spared"`
	// Unused objects are deleted, except in a dry run.
	Unused      int   `json:"unused"`
	UnusedBytes int64 `json:"unused_bytes"`
}

// Prune deletes the objects of this cluster that no retained stub names. It deletes nothing unless it has read every topic
// concerned to its end. The objects are listed first: one that is written later may have a stub beyond that end.
func (inv *Inventory) Prune(ctx context.Context, options PruneOptions) ([]Pruned, error) {
	if inv.store == nil {
		return nil, errNoStore
	}
	pruned, unused, err := inv.findUnused(ctx, options)
	if err != nil {
		return nil, fmt.Errorf("%w\nnothing was deleted", err)
	}
	if !options.DryRun {
		if err := inv.store.Delete(ctx, unused); err != nil {
			return nil, fmt.Errorf("%w\nsome unused objects may have been deleted; run prune again", err)
		}
	}
	return pruned, nil
}

func (inv *Inventory) findUnused(ctx context.Context, options PruneOptions) (pruned []Pruned, unused []offload.Listed, err error) {
	oldEnough := time.Now().Add(-options.MinAge)
	clusterID, _, err := inv.describeAll(ctx)
	if err != nil {
		return nil, nil, err
	} else if clusterID == "" {
		return nil, nil, errors.New("the cluster has no id, so its objects cannot be told from those of another")
	}
	if err := offload.Confirm(ctx, inv.store); err != nil {
		return nil, nil, err
	}
	folders := map[folder][]offload.Listed{}
	err = inv.store.List(ctx, stub.ClusterFolder(clusterID), func(object offload.Listed) error {
		in := folder{object.Topic, object.ByName()}
		folders[in] = append(folders[in], object)
		return nil
	})
	if err != nil {
		return nil, nil, err
	}
	owners, toRead, err := inv.findOwners(ctx, clusterID, slices.Collect(maps.Keys(folders)), options)
	if err != nil {
		return nil, nil, err
	}
	named := names{}
	for _, m := range toRead {
		if err := inv.readNames(ctx, m, named); err != nil {
			return nil, nil, explain(m.Name, err)
		}
	}
	counts := map[owner]*Pruned{}
	for in, o := range owners {
		count := cmp.Or(counts[o], &Pruned{Topic: o.topic, State: o.state})
		counts[o] = count
		for _, object := range folders[in] {
			switch count.Objects++; {
			case named[object.Name]:
				count.Named++
			case !options.takesIn(o):
				count.Spared++
			case object.WrittenAt.Unix() <= 0 || object.WrittenAt.After(oldEnough): // an age that is not known may be any
				count.Recent++
			default:
				count.Unused, count.UnusedBytes, unused = count.Unused+1, count.UnusedBytes+object.Size, append(unused, object)
			}
		}
	}
	for _, count := range counts {
		pruned = append(pruned, *count)
	}
	slices.SortFunc(pruned, func(a, b Pruned) int { return cmp.Or(strings.Compare(a.Topic, b.Topic), cmp.Compare(a.State, b.State)) })
	return pruned, unused, nil
}

func (options PruneOptions) takesIn(o owner) bool {
	return o.state == TopicExists || o.state == TopicDeleted && options.DeletedTopics || slices.Contains(options.AssumeDeleted, o.topic)
}

func (inv *Inventory) describeAll(ctx context.Context) (clusterID string, topics []*topicclient.Metadata, err error) {
	clusterID, topics, err = topicclient.DescribeAll(ctx, inv.client)
	return clusterID, topics, topicclient.Explain("asking for the topics", err, "this account needs DESCRIBE on them")
}
