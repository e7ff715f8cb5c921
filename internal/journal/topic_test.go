package journal_test

import (
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/journal"
	"github.com/batchfit/batchfit/internal/ledger"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// cluster is kfake, which is quick. The tests on real Kafka repeat what matters.
type cluster struct {
	*kfake.Cluster
	t       *testing.T
	options []kgo.Opt
	client  *kgo.Client
}

func newCluster(t *testing.T) cluster {
	t.Parallel()
	fake, err := kfake.NewCluster(kfake.NumBrokers(1))
	k.Must(t, err)
	t.Cleanup(fake.Close)
	c := cluster{Cluster: fake, t: t, options: []kgo.Opt{kgo.SeedBrokers(fake.ListenAddrs()...)}}
	c.client, err = kgo.NewClient(c.options...)
	k.Must(t, err)
	t.Cleanup(c.client.Close)
	return c
}

func (c cluster) replica() *process {
	return start(c.t, func(l *ledger.Ledger, log zerolog.Logger) *journal.Journal {
		return journal.OpenTopic("state", c.options, l, time.Hour, log)
	})
}

func (c cluster) create(config, value string) {
	_, err := kadm.NewClient(c.client).CreateTopic(c.t.Context(), 1, 1, map[string]*string{config: &value}, "state")
	k.Must(c.t, err)
}

func TestReplicasShareATopicThatTheFirstCreates(t *testing.T) {
	c := newCluster(t)
	first, second := c.replica(), c.replica()
	k.Contains(t, first.log(), "created the journal's topic")
	k.Must(t, first.plan(1))
	k.Must(t, second.plan(2))
	k.Must(t, first.plan(3))
	for _, p := range []*process{first, second, c.replica()} {
		p.connect()
		k.Equal(t, "producers", p.knows(4), "yyyn")
	}
}

func TestRecordThatIsNoEntryIsReportedAndSkipped(t *testing.T) {
	c := newCluster(t)
	c.create("retention.ms", "1000000")
	k.Must(t, c.client.ProduceSync(t.Context(), &kgo.Record{Topic: "state", Value: []byte("hello")}).FirstErr())
	p := c.replica()
	k.Must(t, p.plan(1))
	p.wantLog("unreadable")
	p.wantLog("raise it to 3600000")
	k.Equal(t, "producers", c.replica().knows(1), "y")
}

func TestApplicationsTopicIsNotWrittenTo(t *testing.T) {
	c := newCluster(t)
	c.create("retention.ms", "-1")
	for range 5 {
		k.Must(t, c.client.ProduceSync(t.Context(), &kgo.Record{Topic: "state", Value: []byte("1 order")}).FirstErr())
	}
	_, err := journal.CheckTopic(t.Context(), "state", c.options, time.Hour)
	k.Contains(t, err.Error(), "not a journal's")
	k.Contains(t, c.replica().plan(1).Error(), "not a journal's")
}

func TestCompactedTopicIsNotUsed(t *testing.T) {
	c := newCluster(t)
	c.create("cleanup.policy", "compact")
	k.Contains(t, c.replica().plan(1).Error(), "set cleanup.policy=delete")
}

func TestJournalFailsWhileItsTopicRejectsWritesAndThenRecovers(t *testing.T) {
	c := newCluster(t)
	p, denied := c.replica(), true
	allow := make(chan struct{})
	c.ControlKey(kmsg.Produce.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		c.KeepControl()
		select {
		case <-allow:
			denied = false
		default:
		}
		produce, _ := req.(*kmsg.ProduceRequest)
		return k.RespondToEach(produce, func(kmsg.ProduceRequestTopic, kmsg.ProduceRequestTopicPartition) k.Response {
			return k.Rejection(kerr.TopicAuthorizationFailed)
		}), nil, denied
	})
	k.Contains(t, p.plan(1).Error(), "TOPIC_AUTHORIZATION_FAILED", "needs READ and WRITE")
	p.wantLog("the journal has failed")
	time.Sleep(500 * time.Millisecond) // it tries again a few times
	k.Equal(t, "times that it was announced as open", strings.Count(p.log(), "the journal is open"), 1)
	close(allow)
	k.Eventually(t, "the journal works again", func() bool { return p.plan(2) == nil })
}

func TestTopicThatIsDeletedIsMadeAgain(t *testing.T) {
	c := newCluster(t)
	p := c.replica()
	k.Must(t, p.plan(1))
	_, err := kadm.NewClient(c.client).DeleteTopic(t.Context(), "state")
	k.Must(t, err)
	p.wantLog("was recreated")
	k.Eventually(t, "the journal works again", func() bool { return p.plan(2) == nil })
	k.Equal(t, "producers", c.replica().knows(2), "ny")
}
