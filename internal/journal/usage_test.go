package journal_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/journal"
	"github.com/batchfit/batchfit/internal/ledger"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/usage"
)

// recording is a process that keeps a usage record.
type recording struct {
	*process
	record *usage.Record
}

func startRecording(t *testing.T, open func(*ledger.Ledger, zerolog.Logger) *journal.Journal) recording {
	record := usage.New(new(config.Config), time.Now())
	return recording{start(t, func(l *ledger.Ledger, log zerolog.Logger) *journal.Journal {
		j := open(l, log)
		j.KeepUsage(record)
		return j
	}), record}
}

func recordingIn(t *testing.T, dir string) recording {
	return startRecording(t, func(l *ledger.Ledger, log zerolog.Logger) *journal.Journal {
		j, err := journal.OpenFolder(dir, 3*time.Second, l, time.Hour, log)
		k.Must(t, err)
		return j
	})
}

func (c cluster) recording() recording {
	return startRecording(c.t, func(l *ledger.Ledger, log zerolog.Logger) *journal.Journal {
		return journal.OpenTopic("state", c.options, l, time.Hour, log)
	})
}

func (r recording) split(clientID string) recording {
	r.record.Batches([]observe.Batch{{Time: time.Now(), ClientID: clientID, Topic: "events", Magic: 2, Records: 1, Outcome: observe.Split}})
	return r
}

func (r recording) answer() string { return r.record.Summary(time.Now(), time.Time{}).Text }

func TestUsageRecordInAFolderSurvivesARestartBesideTheJournal(t *testing.T) {
	dir := t.TempDir()
	first := recordingIn(t, dir).split("tracer")
	k.Must(t, first.plan(1))
	first.stop()
	inFolder(t, dir, time.Hour).stop() // as a release without the record
	second := recordingIn(t, dir)
	k.Contains(t, second.answer(), "No: 1 client")
	k.Equal(t, "producers", second.knows(2), "yn")
}

func TestUnreadableUsageRecordIsMovedAside(t *testing.T) {
	dir := t.TempDir()
	k.Must(t, os.WriteFile(filepath.Join(dir, "usage.json"), []byte(`{"batchfit_usage":2}`), 0o600))
	p := recordingIn(t, dir).split("tracer")
	p.wantLog("format version 2")
	k.Must(t, p.plan(1))
	p.stop()
	aside, err := filepath.Glob(filepath.Join(dir, "usage.json.unreadable-*"))
	k.Must(t, err)
	k.Equal(t, "files moved aside", len(aside), 1)
	k.Contains(t, recordingIn(t, dir).answer(), "No: 1 client")
}

func TestReplicasShareTheUsageRecordInTheJournalsTopic(t *testing.T) {
	c := newCluster(t)
	first, second := c.recording().split("tracer"), c.recording().split("uploader")
	k.Must(t, first.plan(1))
	first.stop()
	k.Must(t, second.plan(2))
	k.Contains(t, second.answer(), "No: 2 clients")
	second.stop()
	third := c.recording()
	k.Contains(t, third.answer(), "No: 2 clients")
	k.Equal(t, "producers", third.knows(3), "yyn")
}

func TestReaderThatKnowsOnlyEntriesIsNotDisturbedByTheUsageRecord(t *testing.T) {
	c := newCluster(t)
	for range 4 { // more than the stray records that a topic may start with
		c.recording().split("tracer").stop()
	}
	k.Equal(t, "records", c.end(), 4)
	_, err := journal.CheckTopic(t.Context(), "state", c.options, time.Hour)
	k.Must(t, err)
	p := c.replica()
	k.Equal(t, "producers in the journal", p.ledger.JournalState(time.Now()).Producers, 0)
	k.Must(t, p.plan(1))
	k.Equal(t, "damage is reported", strings.Contains(p.log(), "unreadable"), false)
}

func (c cluster) end() int64 {
	ends, err := kadm.NewClient(c.client).ListEndOffsets(c.t.Context(), "state")
	k.Must(c.t, err)
	return ends["state"][0].Offset
}

func TestApplicationsTopicGetsNoUsageRecord(t *testing.T) {
	c := newCluster(t)
	c.create("retention.ms", "-1")
	for range 5 {
		k.Must(t, c.client.ProduceSync(t.Context(), &kgo.Record{Topic: "state", Value: []byte("1 order")}).FirstErr())
	}
	p := c.recording().split("tracer")
	k.Contains(t, p.answer(), "has not been read")
	p.stop()
	k.Equal(t, "records", c.end(), 5)
}

func TestTopicThatIsMadeAgainGetsTheWholeUsageRecord(t *testing.T) {
	c := newCluster(t)
	c.recording().split("tracer").stop()
	p := c.recording()
	_, err := kadm.NewClient(c.client).DeleteTopic(t.Context(), "state")
	k.Must(t, err)
	p.wantLog("was recreated")
	k.Eventually(t, "the journal works again", func() bool { return p.plan(1) == nil })
	p.stop()
	k.Contains(t, c.recording().answer(), "No: 1 client")
}

func TestDeadClusterDoesNotHoldUpTheStop(t *testing.T) {
	c := newCluster(t)
	p := c.recording().split("tracer")
	c.Close()
	began := time.Now()
	p.stop()
	k.Equal(t, "it stops within seconds", time.Since(began) < 5*time.Second, true)
	k.Contains(t, p.log(), "the usage record could not be written")
}
