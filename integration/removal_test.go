//go:build integration

package integration

import (
	"encoding/json"
	"os"
	"syscall"
	"testing"

	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
	"github.com/batchfit/batchfit/internal/usage"
)

func TestWhoNeededTheProxyIsKnownAfterAKillAndOnAnotherReplica(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		topic, state := c.topic(tenRecords), journalTopic()
		replica := func() (*realkafka.Process, func() *usage.Summary) {
			admin := realkafka.FreeAddress(0)
			p := proxyProcess(t, c.Addr(), "--state", state, "--admin", admin, "--grace", "0s")
			waitForJournal(t, p)
			return p, func() *usage.Summary {
				out, err := realkafka.Command(batchfit(t)[0], "report", "--json", "--admin", admin).Output()
				k.Must(t, err)
				var report diagnosis.Report
				k.Must(t, json.Unmarshal(out, &report))
				return report.Removal
			}
		}
		split := func(p *realkafka.Process, clientID string) {
			client := k.Dial(t, p.Address)
			client.ID = clientID
			k.WantCode(t, c.produce(client, topic, batchAt(c.newProducer(), 0, k.Noise(1, 50, 1000))), nil)
		}
		first, askFirst := replica()
		second, askSecond := replica()
		split(first, "nightly")
		k.Eventually(t, "the other replica knows", func() bool { return askSecond().Answer == usage.No })
		before := askFirst()
		first.Stop(os.Kill)
		split(second, "tracer")
		second.Stop(syscall.SIGTERM)

		_, askThird := replica()
		after := askThird()
		k.Equal(t, "needs", len(after.Needs), 2)
		k.Equal(t, "the latest", after.Needs[0].ClientID, "tracer")
		k.Equal(t, "the earlier", after.Needs[1], before.Needs[0])
		k.Equal(t, "watching since", after.WatchingSince, before.WatchingSince)
		k.Equal(t, "caveats", len(after.Caveats), 0)
	})
}
