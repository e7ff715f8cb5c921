//go:build integration

package integration

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/batchfit/batchfit/internal/inventory"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
	st "github.com/batchfit/batchfit/internal/testkit/storetest"
)

// commandLine runs the real binary with some variables.
type commandLine struct {
	t   *testing.T
	env []string
}

func (l commandLine) try(args ...string) (stdout string, err error) {
	command, stderr := realkafka.Command(batchfit(l.t)[0], args...), new(bytes.Buffer)
	command.Env, command.Stderr = slices.Concat(os.Environ(), l.env, []string{"BATCHFIT_STATE=none"}), stderr
	out, err := command.Output()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, stderr)
	}
	return string(out), err
}

func (l commandLine) run(args ...string) string {
	l.t.Helper()
	out, err := l.try(args...)
	k.Must(l.t, err)
	return out
}

var pruneAtOnce = []string{"offload", "prune", "--min-age", "0s", "--writers-stopped"}

func TestOffloadCommandsOnWhatTheProxyWrote(t *testing.T) {
	t.Parallel()
	for _, run := range []struct {
		kind  string
		kafka func(*testing.T) cluster
	}{{"folder", oldKafka}, {"topic", oldKafka}, {"topic", newKafka}, {"S3", newKafka}} {
		t.Run(run.kind, func(t *testing.T) {
			t.Parallel()
			c, store := run.kafka(t), storeOf(t, run.kind)
			cli := commandLine{t, append(sharedS3(t).Env(), "BATCHFIT_BROKERS="+c.Addr(), "BATCHFIT_OFFLOAD="+store)}
			topic, doomed, values := c.topic("compression.type=gzip"), c.topic(), [][]byte{st.Noise(2_100_000), []byte("small"), st.Noise(2_200_000)}
			p := proxytest.Start(t, c.Addr(), offloadTo(store))
			c.write(p.Addr(), topic, values)
			c.write(p.Addr(), doomed, values[:1])

			k.Contains(t, cli.run("offload", "list", topic), "OFFSET", " 2100000  unchecked", " 2200000  unchecked")
			_, err := c.Admin.DeleteRecords(c.ctx(), kadm.Offsets{topic: {0: {At: 1}}})
			k.Must(t, err)
			_, err = c.Admin.DeleteTopic(c.ctx(), doomed)
			k.Must(t, err)
			k.Eventually(t, "the topic is deleted", func() bool {
				out, err := cli.try("offload", "prune")
				return err == nil && strings.Contains(out, "spared without --deleted-topics") && strings.Contains(out, "Deleted 0 unused objects")
			})
			k.Contains(t, cli.run(append(pruneAtOnce, "--dry-run", "--deleted-topics")...), "Would delete 2 unused objects, 4.2 MB.")
			k.Contains(t, cli.run(pruneAtOnce...), "Deleted 1 unused object, 2.1 MB.")
			k.Contains(t, cli.run(append(pruneAtOnce, "--deleted-topics")...), "Deleted 1 unused object, 2.1 MB.")
			var left struct{ Topics []inventory.Pruned }
			k.Must(t, json.Unmarshal([]byte(cli.run(append(pruneAtOnce, "--json")...)), &left))
			k.Equal(t, "left", fmt.Sprint(left.Topics), fmt.Sprint([]inventory.Pruned{{Topic: topic, State: inventory.TopicExists, Objects: 1, Named: 1}}))

			var entry inventory.Entry
			k.Must(t, json.Unmarshal([]byte(cli.run("offload", "list", topic, "--check", "--json")), &entry))
			k.Equal(t, "entry", fmt.Sprintln(entry.Offset, entry.Size, entry.State), "2 2200000 present\n")
			file := filepath.Join(t.TempDir(), "value")
			cli.run("offload", "get", topic, "0", "2", "--output", file)
			written, err := os.ReadFile(file)
			k.Must(t, err)
			k.SameValues(t, [][]byte{written, []byte(cli.run("offload", "get", topic, "0", "2"))}, [][]byte{values[2], values[2]})
		})
	}
}

func TestPruneNeverTakesATopicThatAnACLHidesForDeleted(t *testing.T) {
	c := secureKafka(t)
	name, folder := fmt.Sprint("private-", topicsMade.Add(1)), t.TempDir()
	created, err := c.Admin.CreateTopic(c.ctx(), 1, 1, nil, name)
	k.Must(t, err)
	c.awaitMetadata(name)
	metadata, err := c.Admin.BrokerMetadata(c.ctx())
	k.Must(t, err)
	store, topic := st.Open(t, folder), stub.Topic{ClusterID: metadata.Cluster, Name: name, ID: created.ID}
	named, unused := st.Put(t, store, topic, 10), st.Put(t, store, topic, 10)
	k.Must(t, c.client(c.Addr()).ProduceSync(c.ctx(), st.Record(named, name, 0)).FirstErr())

	prune := slices.Concat(pruneAtOnce, []string{"--deleted-topics", "--offload", folder, "--brokers", c.seed("SASL_SSL"), "--broker-tls-ca", c.ca.CertFile})
	asLent := commandLine{t, []string{"BATCHFIT_SASL_MECHANISM=scram-sha-512", "BATCHFIT_SASL_USER=app", "BATCHFIT_SASL_PASSWORD=" + password}}
	asOwn := commandLine{t, []string{"BATCHFIT_SERVICE_SASL_MECHANISM=plain", "BATCHFIT_SERVICE_SASL_USER=app", "BATCHFIT_SERVICE_SASL_PASSWORD=" + password}}
	for _, cli := range []commandLine{asLent, asOwn} {
		_, err = cli.try(prune...)
		st.WantDoubt(t, err, named.Object.Topic, "TOPIC_AUTHORIZATION_FAILED", "nothing was deleted")
	}
	k.Must(t, st.Read(t.Context(), store, unused))

	c.allowApp(name, kadm.OpRead)
	k.Eventually(t, "the ACL lets prune through", func() bool {
		_, err := asLent.try(prune...)
		return err == nil
	})
	st.WantMissing(t, store, unused)
	k.Must(t, st.Read(t.Context(), store, named))
}
