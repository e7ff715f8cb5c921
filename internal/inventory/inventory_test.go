package inventory_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"go.uber.org/goleak"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/inventory"
	"github.com/batchfit/batchfit/internal/offload"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	st "github.com/batchfit/batchfit/internal/testkit/storetest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const clusterID = "this-cluster"

// site is a cluster with the topic "events", and a folder store.
type site struct {
	*kfake.Cluster
	t      *testing.T
	config config.Config
	store  offload.Store
	events stub.Topic
}

func newSite(t *testing.T, options ...kfake.Opt) *site {
	t.Parallel()
	c, err := kfake.NewCluster(append([]kfake.Opt{kfake.ClusterID(clusterID)}, options...)...)
	k.Must(t, err)
	t.Cleanup(c.Close)
	s := &site{Cluster: c, t: t, config: config.Default()}
	s.config.Brokers, s.config.Offload = c.ListenAddrs(), t.TempDir()
	s.store, s.events = st.Open(t, s.config.Offload), s.topic("events")
	return s
}

func (s *site) topic(name string) stub.Topic {
	k.Must(s.t, s.CreateTopic(name, 3, nil))
	return stub.Topic{ClusterID: clusterID, Name: name, ID: s.TopicInfo(name).TopicID}
}

func (s *site) open() *inventory.Inventory {
	inv, err := inventory.Open(&s.config, zerolog.Nop())
	k.Must(s.t, err)
	s.t.Cleanup(inv.Close)
	return inv
}

func (s *site) client(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(s.ListenAddrs()...), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0))...)
	k.Must(s.t, err)
	s.t.Cleanup(client.Close)
	return client
}

// produce writes each record in a batch of its own.
func (s *site) produce(records ...*kgo.Record) {
	client := s.client()
	for _, record := range records {
		k.Must(s.t, client.ProduceSync(s.t.Context(), record).FirstErr())
	}
}

func (s *site) file(object *stub.Stub) string {
	return filepath.Join(s.config.Offload, object.Object.Path())
}

// object stores one that is two days old, and writes no stub.
func (s *site) object(topic stub.Topic) *stub.Stub {
	object := st.Put(s.t, s.store, topic, 100)
	k.Must(s.t, os.Chtimes(s.file(object), time.Time{}, time.Now().Add(-48*time.Hour)))
	return object
}

func (s *site) offloaded(topic stub.Topic, partition int32) *stub.Stub {
	object := s.object(topic)
	s.produce(st.Record(object, topic.Name, partition))
	return object
}

func withHeader(record *kgo.Record, from, to string) *kgo.Record {
	record.Headers[0].Value = []byte(strings.Replace(string(record.Headers[0].Value), from, to, 1))
	return record
}

// oneOfEachState fills partition 0 with an ordinary record and then six stubs, and returns the first.
func (s *site) oneOfEachState() *stub.Stub {
	s.produce(&kgo.Record{Topic: "events", Value: []byte("ordinary")})
	present, missing, elsewhere := s.offloaded(s.events, 0), s.offloaded(s.events, 0), s.object(s.events)
	k.Must(s.t, os.Remove(s.file(missing)))
	elsewhere.Store = "file:///elsewhere/"
	s.produce(st.Record(elsewhere, "events", 0), st.Record(s.object(s.topic("private")), "events", 0),
		withHeader(st.Record(present, "events", 0), "size=", "length="), withHeader(st.Record(present, "events", 0), "v1", "v2"))
	return present
}

func TestListGivesEachStubWithItsState(t *testing.T) {
	s := newSite(t)
	present := s.oneOfEachState()
	s.offloaded(s.events, 2)
	for depth, want := range map[inventory.Depth]string{
		inventory.StubsOnly: "0/1 unchecked, 0/2 unchecked, 0/3 other-store, 0/4 other-topic, 0/5 malformed, 0/6 unknown-version, 2/0 unchecked",
		inventory.Sizes:     "0/1 present, 0/2 missing, 0/3 other-store, 0/4 other-topic, 0/5 malformed, 0/6 unknown-version, 2/0 present",
	} {
		var got []string
		k.Must(t, s.open().List(t.Context(), "events", depth, func(e *inventory.Entry) error {
			if got = append(got, fmt.Sprintf("%d/%d %s", e.Partition, e.Offset, e.State)); len(got) == 1 {
				k.Equal(t, "entry", fmt.Sprintln(e.Size, e.SHA256, e.Object), fmt.Sprintf("100 %x %s\n", present.SHA256, present.Object.Path()))
				k.Equal(t, "its time is the record's", time.Since(e.Time).Abs() < time.Hour, true)
			}
			return nil
		}))
		k.Equal(t, "entries", strings.Join(got, ", "), want)
	}
}

func TestListFailsWhileTheStoreIsUnreachable(t *testing.T) {
	s := newSite(t)
	s.offloaded(s.events, 0)
	inv := s.open()
	k.Must(t, os.RemoveAll(s.config.Offload))
	st.WantDoubt(t, inv.List(t.Context(), "events", inventory.Sizes, func(*inventory.Entry) error { return errors.New("visited") }), "offset 0 in partition 0", "mounted")

	_, err := inventory.Open(&s.config, zerolog.Nop())
	k.Equal(t, "a folder that is not there is not made", errors.Is(err, os.ErrNotExist), true)
}

func TestGetReturnsOnlyASoundObjectOfThatTopic(t *testing.T) {
	s := newSite(t)
	present, inv := s.oneOfEachState(), s.open()
	want, err := os.ReadFile(s.file(present))
	k.Must(t, err)
	got, err := inv.Get(t.Context(), "events", 0, 1)
	k.Must(t, err)
	k.Equal(t, "value", string(got), string(want))

	fails := func(topic string, partition int32, offset int64, part string) {
		t.Helper()
		value, err := inv.Get(t.Context(), topic, partition, offset)
		k.Equal(t, "bytes returned", len(value), 0)
		k.Contains(t, fmt.Sprint(err), part)
	}
	for offset, part := range map[int64]string{0: "no stub", 2: "missing", 3: "names the store file:///elsewhere/, not file:///", 4: "not an object of this topic", 5: "malformed", 6: "upgrade", 7: "no stub", 99: "no stub"} {
		fails("events", 0, offset, part)
	}
	fails("events", 3, 0, "no partition 3")
	fails("absent\x1b", 0, 0, `"absent\x1b": `)
	want[0]++
	k.Must(t, os.WriteFile(s.file(present), want, 0o600))
	fails("events", 0, 1, "SHA-256 differs")
	s.config.OffloadMax = 99
	fails("events", 0, 1, "--offload-max")
}

func TestStubsStoreIsNamedAsAUsersText(t *testing.T) {
	s := newSite(t)
	long := "file:///" + strings.Repeat("x", 300) + "/"
	for _, store := range []string{"file:///\x1b/", long, "a record's contents/"} {
		object := s.object(s.events)
		object.Store = store
		s.produce(st.Record(object, "events", 0))
	}
	var got []string
	k.Must(t, s.open().List(t.Context(), "events", inventory.StubsOnly, func(e *inventory.Entry) error {
		got = append(got, e.PrintableStore())
		return nil
	}))
	k.Equal(t, "stores", strings.Join(got, " "), `"file:///\x1b/" `+long[:255]+" (not a store's URI)")
}
