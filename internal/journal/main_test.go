package journal_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"go.uber.org/goleak"

	"github.com/batchfit/batchfit/internal/journal"
	"github.com/batchfit/batchfit/internal/ledger"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// process is a ledger with a running journal.
type process struct {
	t       *testing.T
	ledger  *ledger.Ledger
	journal *journal.Journal
	session *ledger.Session
	stop    func()

	mu   sync.Mutex // guards text
	text strings.Builder
}

func start(t *testing.T, open func(*ledger.Ledger, zerolog.Logger) *journal.Journal) *process {
	p := &process{t: t, ledger: ledger.New(10)}
	j := open(p.ledger, zerolog.New(p))
	p.journal = j
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { j.Run(ctx) })
	p.stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(p.stop)
	k.Eventually(t, "the journal is read", func() bool { return j.Ready() == nil })
	p.connect()
	return p
}

func (p *process) connect() {
	p.session = p.ledger.NewSession()
	p.session.InCluster("cluster")
	p.session.Responded(batchOf(0), 0)
}

func (p *process) Write(line []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.text.Write(line)
}

func (p *process) log() string {
	_ = p.journal.Watch()
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.text.String()
}

func (p *process) wantLog(part string) {
	p.t.Helper()
	k.Eventually(p.t, "the log says "+part, func() bool { return strings.Contains(p.log(), part) })
}

func batchOf(producerID int64) *ledger.PartitionBatch {
	return &ledger.PartitionBatch{Partition: ledger.Partition{Topic: "events", Index: 3}, Batch: protocol.Batch{ProducerID: producerID, Count: 320, CRC: 7}, ReadAt: time.Now()}
}

func await(ask func() (*ledger.Wait, error)) error {
	for {
		wait, err := ask()
		if wait == nil {
			return err
		}
		select {
		case <-wait.RoundEnded:
		case <-time.After(time.Until(wait.Until)):
		}
	}
}

// plan writes a plan of 32 pieces for a producer.
func (p *process) plan(producerID int64) error {
	b, next := batchOf(producerID), ledger.Plan{InOrder: true}
	for from := 0; from < b.Count; from += 10 {
		next.Pieces = append(next.Pieces, ledger.Attempt{Range: b.Range(from, from+10), Content: ledger.Content{CRC: b.CRC, Digest: uint64(from), Piece: true}})
	}
	plan := p.session.Replan(b, nil, next)
	return await(func() (*ledger.Wait, error) { return p.session.WriteAhead(b, plan, time.Now()) })
}

func (p *process) history(b *ledger.PartitionBatch) ledger.History {
	p.t.Helper()
	k.Must(p.t, await(func() (*ledger.Wait, error) { return p.session.Load(b, time.Time{}, time.Now()) }))
	return p.session.History(b, nil)
}

// knows returns, for each of the producers from 1 on, whether the journal has a plan of it.
func (p *process) knows(producers int64) (known string) {
	p.t.Helper()
	for id := range producers {
		known += map[bool]string{true: "y", false: "n"}[len(p.history(batchOf(id+1)).InDoubt) > 0]
	}
	return known
}
