package proxy_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/proxy"
)

func state(dir string) proxytest.Setting { return func(c *config.Config) { c.State = dir } }

func journalIn(t *testing.T, dir string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(dir, "journal"))
	k.Must(t, err)
	return data
}

// copyOf returns a folder as a kill would leave it at this moment.
func copyOf(t *testing.T, dir string) string {
	t.Helper()
	copied := t.TempDir()
	k.Must(t, os.CopyFS(copied, os.DirFS(dir)))
	return copied
}

func withoutEcho(broker *k.Broker) { broker.Set(func(s *k.BrokerState) { s.NoEcho = true }) }

func TestRetryAfterAKillAtAnyPieceIsCleanOnABrokerWithoutTheEcho(t *testing.T) {
	t.Parallel()
	first, batch := idempotent(large(2), 0), idempotent(twelvePieces(1), 45)
	for piece := 1; piece <= 12; piece++ {
		broker, dir, killed := k.NewBroker(t, limit), t.TempDir(), make(chan string, 1)
		withoutEcho(broker)
		client := proxytest.Start(t, broker.Addr(), state(dir)).Dial()
		k.WantCode(t, client.Produce(topic, first), nil)
		broker.OnProduce(5+piece, func(e *k.Exchange) {
			killed <- copyOf(t, dir)
			loseResponse(e)
		})
		client.Send(k.Produce(topic, batch))
		client.WantClosed()

		p := proxytest.Start(t, broker.Addr(), state(<-killed))
		response := p.Dial().Produce(topic, batch)
		k.WantCode(t, response, nil)
		k.Equal(t, "offset", response.BaseOffset, 45)
		wantStored(t, broker, first, batch)
		if inexact := p.Metric("batchfit_interleaved_batches_total"); piece <= 5 { // the first piece is still in the broker's window
			k.Equal(t, "offsets counted as inexact", inexact, 0)
		}
	}
}

func TestOnlySplitIdempotentBatchesCauseWritesAndNoneHoldsARecord(t *testing.T) {
	dir := t.TempDir()
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		empty, sequence := journalIn(t, dir), int32(0)
		produce := func(batch k.Batch) {
			k.WantCode(t, client.Produce(topic, idempotent(batch, sequence)), nil)
			sequence += int32(len(batch.Records))
		}
		entries := func() int {
			time.Sleep(2 * time.Second)
			return p.Metric("batchfit_journal_entries_total")
		}
		produce(small(1))
		k.WantCode(t, client.Produce(topic, large(2)), nil)
		k.Equal(t, "entries", entries(), 0)
		k.Equal(t, "the file is unchanged", bytes.Equal(journalIn(t, dir), empty), true)

		for seed := range uint64(10) {
			produce(twelvePieces(seed))
		}
		k.Equal(t, "entries: one for each batch, one for the first piece of all, and the last result", entries(), 12)
		k.Equal(t, "lookups of the log end offset", len(broker.Requests(kmsg.ListOffsets)), 1)
		for seed := range uint64(10) {
			produce(small(seed))
		}
		k.Equal(t, "entries after batches that fit", entries(), 12)
		k.Equal(t, "a record is in the file", bytes.Contains(journalIn(t, dir), twelvePieces(0).Records[0].Value[:8]), false)
	}, state(dir))
}

func TestOnlyPiecesOfIdempotentBatchesWaitForAJournalThatCannotBeWritten(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		k.Must(t, os.RemoveAll(dir))
		k.Must(t, os.WriteFile(dir, nil, 0o600))
		time.Sleep(2500 * time.Millisecond)
		k.Equal(t, "up", p.Metric("batchfit_journal_up"), 0)
		k.Must(t, p.Ready())
		p.WantLog("the journal has failed", `"level":"error"`)
		k.Contains(t, findingOf(t, p, "journal_down").Evidence, "not a directory")

		batches := []k.Batch{idempotent(small(1), 0), large(2), idempotent(large(3), 5)}
		k.WantCode(t, client.Produce(topic, batches[0]), nil)
		k.WantCode(t, client.Produce(topic, batches[1]), nil)
		request := k.Produce(topic, batches[2])
		request.Version = 9 // it has error messages
		client.Send(request)
		response := client.Response()
		k.WantCode(t, response, kerr.RequestTimedOut)
		k.Contains(t, *response.ErrorMessage, "the journal cannot be written")
		wantStored(t, broker, batches[:2]...)

		k.Must(t, os.Remove(dir))
		time.Sleep(3500 * time.Millisecond)
		k.Equal(t, "up", p.Metric("batchfit_journal_up"), 1)
		k.WantCode(t, client.Produce(topic, batches[2]), nil)
		k.Equal(t, "the finding", findingOf(t, p, "journal_down").State, diagnosis.Ended)
		wantStored(t, broker, batches...)
	}, state(dir))
}

func TestRejectedPiecesRangeCanBeUsedAgainAfterARestart(t *testing.T) {
	dir := t.TempDir()
	broker, _, client := start(t, state(dir))
	withoutEcho(broker)
	broker.OnProduce(1, func(e *k.Exchange) { e.Reject(kerr.InvalidRecord) })
	k.WantCode(t, client.Produce(topic, idempotent(large(1), 0)), kerr.InvalidRecord)
	next := idempotent(k.Uncompressed(k.Noise(2, 9, 10)), 0) // it has the rejected piece's range
	restarted := proxytest.Start(t, broker.Addr(), state(copyOf(t, dir))).Dial()
	for range 2 {
		k.WantCode(t, restarted.Produce(topic, next), nil)
	}
	wantStored(t, broker, next)
}

func TestOtherRecordsAreCutDifferentlyFromAPieceInDoubtAndSoAreStored(t *testing.T) {
	broker, p, client := start(t)
	k.WantCode(t, client.Produce(topic, idempotent(small(1), 0)), nil)
	broker.OnProduce(2, func(e *k.Exchange) { e.Reject(kerr.RequestTimedOut) })
	k.WantCode(t, client.Produce(topic, idempotent(large(2), 5)), kerr.RequestTimedOut)
	k.WantCode(t, p.Dial().Produce(topic, idempotent(large(3), 5)), nil)
	wantStored(t, broker, small(1), large(3))
}

func TestDuplicateOfOtherRecordsIsToldByTheLogEndOffsetWithoutAJournal(t *testing.T) {
	broker, _, client := start(t)
	withoutEcho(broker)
	halfStore(t, broker, client)
	k.WantCode(t, proxytest.Start(t, broker.Addr()).Dial().Produce(topic, idempotent(large(3), 0)), kerr.OutOfOrderSequenceNumber)
	k.Equal(t, "records", len(broker.Stored(topic, 0).Records), 18)
	lookup, _ := broker.Requests(kmsg.ListOffsets)[0].Request.(*kmsg.ListOffsetsRequest)
	k.Equal(t, "replica id", lookup.ReplicaID, -2)
}

func TestNoPieceLeavesWhileTheLeaderCannotGiveItsLogEndOffset(t *testing.T) {
	broker, _, client := start(t)
	alwaysRespond(broker, &kmsg.ListOffsetsResponse{Version: kmsg.ListOffsets.Request().MaxVersion(), Topics: []kmsg.ListOffsetsResponseTopic{{
		Topic: topic, Partitions: []kmsg.ListOffsetsResponseTopicPartition{{ErrorCode: kerr.OffsetNotAvailable.Code}},
	}}})
	k.WantCode(t, client.Produce(topic, idempotent(large(1), 0)), kerr.NotLeaderForPartition)
	wantStored(t, broker)
}

func TestRetryThatAnotherProcessSentUnsplitIsRecognised(t *testing.T) {
	broker, _, client := start(t, func(c *config.Config) { c.Limit = limit })
	setLimit(broker, 100_000)
	batch := idempotent(large(1), 0)
	k.WantCode(t, k.Dial(t, broker.Addr()).Produce(topic, batch), nil)
	k.WantCode(t, client.Produce(topic, batch), nil)
	wantStored(t, broker, batch)
}

func TestEvictionIsCountedAndLogged(t *testing.T) {
	inBubble(t, func(t *testing.T, _ *k.Broker, p *proxytest.Proxy, client *k.Client) {
		for id := range int64(4) {
			batch := idempotent(small(1), 0)
			batch.Producer.ID = id
			k.WantCode(t, client.Produce(topic, batch), nil)
		}
		p.WantLog("evicted", `"producers":2`, "--max-producers")
		k.Equal(t, "evictions", p.Metric("batchfit_ledger_evictions_total"), 2)
	}, func(c *config.Config) { c.MaxProducers = 2 })
}

func TestFolderThatCannotBeUsedIsAnErrorUnlessItIsOnlyTheDefault(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "file")
	k.Must(t, os.WriteFile(file, nil, 0o600))
	broker := k.NewBroker(t, limit)
	p := proxytest.StartWith(t, func(cfg config.Config, options proxy.Options) (*proxy.Proxy, error) {
		asked := cfg
		asked.State = file
		_, err := proxy.Listen(asked, options)
		k.Contains(t, err.Error(), "--state", "not a directory")
		options.DefaultState = file
		return proxy.Listen(cfg, options)
	}, k.Loopback, broker.Addr())
	p.WantLog(`"level":"warn"`, "without a journal", "twice")
	k.WantCode(t, p.Dial().Produce(topic, idempotent(large(1), 0)), nil)
	k.Equal(t, "the series for an alert", strings.Join(p.Series("batchfit_journal_up"), ""), "batchfit_journal_up 0\n")
}

func TestOffsetThatIsDerivedFromALaterPieceCountsAsInexact(t *testing.T) {
	broker, _, client := start(t)
	batch := idempotent(twelvePieces(1), 0)
	k.WantCode(t, client.Produce(topic, batch), nil)
	p := proxytest.Start(t, broker.Addr())
	response := p.Dial().Produce(topic, batch)
	k.WantCode(t, response, nil)
	k.Equal(t, "offset", response.BaseOffset, 0)
	k.Equal(t, "offsets counted as inexact", p.Metric("batchfit_interleaved_batches_total"), 1)
}

func TestProducerThatWasNeverSplitGoesOnAsWithoutAJournalInALongOutage(t *testing.T) {
	inBubble(t, func(t *testing.T, broker *k.Broker, p *proxytest.Proxy, client *k.Client) {
		withoutEcho(broker)
		broker.Truncate(topic, 0, idempotent(small(1), 0))
		for _, want := range [][2]*kerr.Error{{kerr.RequestTimedOut, kerr.RequestTimedOut}, {nil, kerr.OutOfOrderSequenceNumber}} {
			k.WantCode(t, p.Dial().Produce(topic, idempotent(small(1), 0)), want[0])
			k.WantCode(t, p.Dial().Produce(topic, idempotent(small(2), 50)), want[1])
			time.Sleep(40 * time.Second)
		}
		k.WantCode(t, client.Produce(topic, idempotent(large(3), 5)), kerr.RequestTimedOut)
	}, state("kafka://state")) // the model broker cannot hold a journal
}
