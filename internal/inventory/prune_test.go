package inventory_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/inventory"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	st "github.com/batchfit/batchfit/internal/testkit/storetest"
)

type options = inventory.PruneOptions

func (s *site) prune(o options) []inventory.Pruned {
	s.t.Helper()
	o.MinAge = inventory.SafeAge
	pruned, err := s.open().Prune(s.t.Context(), o)
	k.Must(s.t, err)
	return pruned
}

// wantKept takes a y for each object that must be there, and an n for each that must be gone.
func (s *site) wantKept(want string, objects ...*stub.Stub) {
	s.t.Helper()
	var got strings.Builder
	for _, object := range objects {
		_, err := os.Stat(s.file(object))
		got.WriteString(map[bool]string{true: "y", false: "n"}[err == nil])
	}
	k.Equal(s.t, "kept", got.String(), want)
}

// wantNothingDeleted prunes with an unused object in a topic of its own, which would be deleted if anything were.
func (s *site) wantNothingDeleted(parts ...string) {
	s.t.Helper()
	unused := s.object(s.topic("sound"))
	_, err := s.open().Prune(s.t.Context(), options{DeletedTopics: true})
	st.WantDoubt(s.t, err, append(parts, "nothing was deleted")...)
	s.wantKept("y", unused)
}

func TestPruneDeletesOnlyOldObjectsOfItsClusterThatNoRetainedStubNames(t *testing.T) {
	s := newSite(t)
	byName, foreign := stub.Topic{ClusterID: clusterID, Name: "events"}, stub.Topic{ClusterID: "another-cluster", Name: "events", ID: s.events.ID}
	objects := []*stub.Stub{
		s.offloaded(s.events, 0), s.object(s.events), s.object(byName),
		s.offloaded(s.events, 0), s.offloaded(s.events, 2), s.offloaded(byName, 1), st.Put(t, s.store, s.events, 100), s.object(foreign),
	}
	k.Must(t, s.DeleteRecords("events", 0, 1))
	want := inventory.Pruned{Topic: "events", State: inventory.TopicExists, Objects: 7, Named: 3, Recent: 1, Unused: 3, UnusedBytes: 300}
	k.Equal(t, "dry run", fmt.Sprint(s.prune(options{DryRun: true, DeletedTopics: true})), fmt.Sprint([]inventory.Pruned{want}))
	s.wantKept("yyyyyyyy", objects...)
	k.Equal(t, "run", fmt.Sprint(s.prune(options{DeletedTopics: true})), fmt.Sprint([]inventory.Pruned{want}))
	s.wantKept("nnnyyyyy", objects...)
}

func TestPruneSeesTheStubsThroughAProxyThatResolvesThem(t *testing.T) {
	s := newSite(t)
	named, unused := s.offloaded(s.events, 0), s.object(s.events)
	s.config.Brokers = []string{proxytest.Start(t, s.config.Brokers[0], func(c *config.Config) { c.Offload = s.config.Offload }).Addr()}
	s.prune(options{})
	s.wantKept("yn", named, unused)
}

func TestPruneKeepsTheObjectsOfAbortedAndOpenTransactions(t *testing.T) {
	s := newSite(t)
	aborted, open, behind, unused := s.object(s.events), s.object(s.events), s.object(s.events), s.object(s.events)
	producer := s.client(kgo.TransactionalID("id"))
	for _, object := range []*stub.Stub{aborted, open} {
		k.Must(t, producer.BeginTransaction())
		k.Must(t, producer.ProduceSync(t.Context(), st.Record(object, "events", 0)).FirstErr())
		if object == aborted {
			k.Must(t, producer.EndTransaction(t.Context(), kgo.TryAbort))
		}
	}
	s.produce(st.Record(behind, "events", 0))
	s.prune(options{})
	s.wantKept("yyyn", aborted, open, behind, unused)
}

func TestPruneKeepsWhatAnythingLikeAStubNames(t *testing.T) {
	s := newSite(t)
	elsewhere, malformed, headless, shared, unused := s.object(s.events), s.object(s.events), s.object(s.events), s.object(s.events), s.object(s.events)
	elsewhere.Store = "file:///the/same/volume/mounted/elsewhere/"
	s.produce(st.Record(elsewhere, "events", 0), withHeader(st.Record(malformed, "events", 0), "size=", "length="), &kgo.Record{Topic: "events", Value: []byte(headless.URI())})
	k.Must(t, s.client().ProduceSync(t.Context(), &kgo.Record{Topic: "events"}, st.Record(shared, "events", 0)).FirstErr())
	s.prune(options{})
	s.wantKept("yyyyn", elsewhere, malformed, headless, shared, unused)
}

func TestPruneReadsOtherTopicsWhenAskedOrWhenTheyCanShareAFolder(t *testing.T) {
	s := newSite(t)
	copied, sameButForCase := s.object(s.events), s.object(stub.Topic{ClusterID: clusterID, Name: "events"})
	s.produce(st.Record(copied, s.topic("copy").Name, 0), st.Record(sameButForCase, s.topic("EVENTS").Name, 0))
	s.prune(options{ReadAllTopics: true})
	s.wantKept("yy", copied, sameButForCase)
	s.prune(options{})
	s.wantKept("ny", copied, sameButForCase)
}

func TestPruneListsObjectsBeforeItReadsStubs(t *testing.T) {
	s := newSite(t)
	s.offloaded(s.events, 0)
	late, value := make(chan *stub.Stub, 1), []byte("written while prune reads")
	s.ControlKey(kmsg.Fetch.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		s.DropControl()
		object := st.StubOf(s.store, s.events, value)
		if err := s.store.Put(t.Context(), object, value); err != nil {
			t.Error(err)
		}
		late <- object
		return nil, nil, false
	})
	pruned, err := s.open().Prune(t.Context(), options{})
	k.Must(t, err)
	k.Equal(t, "objects", pruned[0].Objects, 1)
	s.wantKept("y", <-late)
}

func TestPruneTouchesADeletedTopicsObjectsOnlyWhenAsked(t *testing.T) {
	s := newSite(t)
	old, oldByName := s.offloaded(s.events, 0), s.object(stub.Topic{ClusterID: clusterID, Name: "gone"})
	k.Must(t, s.DeleteTopic("events"))
	current := s.offloaded(s.topic("events"), 0)
	k.Contains(t, fmt.Sprint(s.prune(options{})), "{"+old.Object.Topic+" deleted 1 0 0 1 0 0}", "{gone deleted 1 0 0 1 0 0}")
	s.wantKept("yyy", old, oldByName, current)
	s.prune(options{DeletedTopics: true})
	s.wantKept("nny", old, oldByName, current)
}

func TestTopicThatOldBrokersLeaveOutIsNotTakenForDeleted(t *testing.T) {
	versions := kversion.Stable()
	versions.SetMaxKeyVersion(kmsg.Metadata.Int16(), 11)
	s := newSite(t, kfake.MaxVersions(versions))
	object := s.object(s.events)
	k.Must(t, s.DeleteTopic("events"))
	k.Equal(t, "state", s.prune(options{DeletedTopics: true})[0].State, inventory.TopicUnknown)
	s.wantKept("y", object)
	s.prune(options{AssumeDeleted: []string{object.Object.Topic}})
	s.wantKept("n", object)
}

func TestTopicThatAnACLHidesIsNotTakenForDeleted(t *testing.T) {
	sound := kfake.ACL{Resource: kmsg.ACLResourceTypeTopic, Name: "sound", Pattern: kmsg.ACLResourcePatternTypeLiteral, Operation: kmsg.ACLOperationRead, Allow: true}
	s := newSite(t, kfake.EnableSASL(), kfake.EnableACLs(), kfake.User("PLAIN", "pruner", "password", sound))
	s.config.SASLMechanism, s.config.SASLUser, s.config.SASLPasswordFile = "plain", "pruner", t.TempDir()+"/password"
	k.Must(t, os.WriteFile(s.config.SASLPasswordFile, []byte("password"), 0o600))
	hidden := s.object(stub.Topic{ClusterID: clusterID, Name: "events"})
	s.wantNothingDeleted("TOPIC_AUTHORIZATION_FAILED", "needs DESCRIBE and READ")

	k.Equal(t, "unused in the one topic that is named", s.prune(options{Topics: []string{"sound"}})[0].Unused, 1)
	s.wantKept("y", hidden)
	_, err := s.open().Prune(t.Context(), options{Topics: []string{"events"}})
	st.WantDoubt(t, err, "may not describe it")
}

func TestPruneDeletesNothingAfterAStubOfALaterVersion(t *testing.T) {
	s := newSite(t)
	s.produce(withHeader(st.Record(s.object(s.events), "events", 2), "v1", "v2"))
	s.wantNothingDeleted("events", "partition 2: offset 0", "format version")
}

func TestPruneDeletesNothingIfAPartitionCannotBeRead(t *testing.T) {
	s := newSite(t)
	s.offloaded(s.events, 1)
	s.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Partitions: []int32{1}, Err: kerr.TopicAuthorizationFailed, Count: -1})
	s.wantNothingDeleted("partition 1", "needs DESCRIBE and READ")
}

// respondToFetches has every Fetch get these bytes.
func (s *site) respondToFetches(batches []byte) {
	s.ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
		s.KeepControl()
		resp, entry := r.ResponseKind().(*kmsg.FetchResponse), kmsg.NewFetchResponseTopicPartition()
		entry.RecordBatches = batches
		resp.Topics = []kmsg.FetchResponseTopic{{TopicID: s.events.ID, Partitions: []kmsg.FetchResponseTopicPartition{entry}}}
		return resp, nil, true
	})
}

func TestPruneDeletesNothingAfterABatchThatCannotBeDecoded(t *testing.T) {
	s := newSite(t)
	s.offloaded(s.events, 0)
	damaged := k.Uncompressed(k.Noise(1, 1, 100)).Encode()
	binary.BigEndian.PutUint32(damaged[len(damaged)-8:], 0)
	s.respondToFetches(damaged)
	s.wantNothingDeleted("offset 0 cannot be decoded")
}

func TestPruneDeletesNothingIfRecordsBelowTheEndStayUnread(t *testing.T) {
	s := newSite(t)
	s.offloaded(s.events, 0)
	s.respondToFetches(nil)
	s.wantNothingDeleted("not yet readable")
}

func TestPruneGoesOnWhenRetentionOvertakesIt(t *testing.T) {
	s := newSite(t)
	expired, retained := s.offloaded(s.events, 0), s.offloaded(s.events, 0)
	deleted := make(chan error, 1)
	s.ControlKey(kmsg.Fetch.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		s.DropControl()
		s.SleepControl(func() { deleted <- s.DeleteRecords("events", 0, 1) })
		return nil, nil, false
	})
	s.prune(options{})
	k.Must(t, <-deleted)
	s.wantKept("ny", expired, retained)
}

func TestPruneNeedsAClusterID(t *testing.T) {
	s := newSite(t, kfake.ClusterID(""))
	object := s.object(stub.Topic{Name: "events"})
	_, err := s.open().Prune(t.Context(), options{})
	st.WantDoubt(t, err, "the cluster has no id")
	s.wantKept("y", object)
}

func TestPruneFailsOnWhatIsDefinitelyNoStore(t *testing.T) {
	s := newSite(t)
	for _, name := range []string{"customers", "new-store", "used-store"} {
		k.Must(t, s.CreateTopic(name, 3, map[string]string{"cleanup.policy": "compact"}))
	}
	s.produce(&kgo.Record{Topic: "customers", Partition: 2, Key: []byte("key"), Value: []byte("value")})
	st.Put(t, st.Open(t, "kafka://used-store", kgo.SeedBrokers(s.ListenAddrs()...)), s.events, 10)
	for store, want := range map[string]string{
		"kafka://absent": "there is no such topic", "kafka://customers": "seems to be an application's", "kafka://events": "not compacted", t.TempDir(): "has no file batchfit+layout-v1",
	} {
		s.config.Offload = store
		_, err := s.open().Prune(t.Context(), options{})
		st.WantDoubt(t, err, want, "nothing was deleted")
	}
	for store, want := range map[string]int{"kafka://new-store": 0, "kafka://used-store": 1} {
		s.config.Offload = store
		k.Equal(t, "topics with objects in "+store, len(s.prune(options{})), want)
	}
}

func TestDeniedTopicIsNamedIfTheBrokerGivesItsName(t *testing.T) {
	for name, want := range map[string]string{"private": "the topic private (id %s)", "": "the topic with the id %s (kafka-topics.sh"} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			object := s.object(stub.Topic{ClusterID: clusterID, ID: [16]byte{1}})
			s.ControlKey(kmsg.Metadata.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
				s.KeepControl()
				resp := r.ResponseKind().(*kmsg.MetadataResponse)
				resp.ClusterID, resp.Topics = new(clusterID), []kmsg.MetadataResponseTopic{{Topic: &name, ErrorCode: kerr.TopicAuthorizationFailed.Code}}
				return resp, nil, len(r.(*kmsg.MetadataRequest).Topics) == 1
			})
			s.wantNothingDeleted(fmt.Sprintf(want, object.Object.Topic), "TOPIC_AUTHORIZATION_FAILED")
		})
	}
}
