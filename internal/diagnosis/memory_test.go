//go:build !race

package diagnosis_test

import (
	"encoding/json"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/observe"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestEngineAndItsReportStayWithinTheirMemory(t *testing.T) {
	for within, followed := range map[int]string{diagnosis.FullBytes / 4: "500 500 125", diagnosis.FullBytes / 28: "71 71 17"} { // the latter is the least that it gets
		fillEngine(t, within, followed)
	}
}

func fillEngine(t *testing.T, within int, followed string) {
	clients := 2400 * within / diagnosis.FullBytes
	before, now := liveHeap(), time.Unix(1_700_000_000, 0)
	e := diagnosis.NewWithin(within)
	for i := range clients {
		who := observe.Client{ID: fmt.Sprintf("%0255d", i), Host: "127.0.0.1", Software: strings.Repeat("s", 255), SoftwareVersion: strings.Repeat("v", 255)}
		for key := range kmsg.Key(kmsg.MaxKey) {
			e.Request(who, key, 0, now)
		}
		e.Stub(&observe.Stub{Time: now, Client: who, Topic: fmt.Sprintf("%0249d", i), Result: observe.StubMissing, Object: strings.Repeat("o", 533), Cause: strings.Repeat("c", 1000), Flaw: observe.OtherStore, Store: strings.Repeat("s", observe.MaxText)})
		for flow := range 5 {
			topic := fmt.Sprintf("%0249d", (i+flow)%clients)
			for n := range 130 { // every kind of trouble, at sizes in every bucket
				e.Batch(&observe.Batch{
					Time: now.Add(time.Duration(n) * time.Second), ClientID: who.ID, Host: who.Host, Topic: topic, Codec: protocol.Gzip, Records: 1, Checksum: uint32(n),
					Bytes: (4 + n%4) << (n / 5), Limit: (4 + n%4) << (n / 5), Error: []int16{kerr.MessageTooLarge.Code, int16(n % 11)}[n/2%2], Acks: int16(n % 5 % 2),
					Outcome: []observe.Outcome{observe.Fit, observe.Flagged}[n%2], UnfitRecord: n % 3,
				})
			}
		}
	}
	engine := liveHeap() - before
	report := e.Report(now)
	text, err := json.Marshal(report)
	k.Must(t, err)
	// A report is made from a copy of the engine. Once that is dropped, there is the text, and the admin server's copy of it.
	all := liveHeap() - before + max(engine-len(text), len(text))
	t.Logf("the engine takes %d KiB, and %d with a report of %d", engine>>10, all>>10, len(text)>>10)
	k.Equal(t, "they are within the bound", all <= within, true)
	k.Equal(t, "topics, clients and findings", fmt.Sprint(len(report.Topics), len(report.Clients), len(report.Findings)), followed)
	k.Contains(t, strings.Join(report.Notes, " "), "counted only in the totals", "further findings are left out", "are in no finding")
	runtime.KeepAlive(e)
	runtime.KeepAlive(text)
}
