package main

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	st "github.com/batchfit/batchfit/internal/testkit/storetest"
)

// Each script gets a cluster with the topic "events", whose one stub names the file $OBJECT in the folder "store".
func TestOffloadCommandsOnAStub(t *testing.T) {
	testscript.Run(t, testscript.Params{Dir: "testdata/offload", Setup: func(env *testscript.Env) error {
		cluster, err := kfake.NewCluster(kfake.ClusterID("cluster"), kfake.SeedTopics(1, "events"))
		if err != nil {
			return err
		}
		env.Defer(cluster.Close)
		client, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...))
		if err != nil {
			return err
		}
		defer client.Close()
		folder := filepath.Join(env.WorkDir, "store")
		object := st.Put(t, st.Open(t, folder), stub.Topic{ClusterID: "cluster", Name: "events", ID: cluster.TopicInfo("events").TopicID}, 100)
		env.Setenv("OBJECT", filepath.Join(folder, object.Object.Path()))
		env.Setenv("BATCHFIT_BROKERS", strings.Join(cluster.ListenAddrs(), ","))
		env.Setenv("BATCHFIT_STATE", "none")
		return client.ProduceSync(t.Context(), st.Record(object, "events", 0)).FirstErr()
	}})
}

func TestAgeCanBeInDays(t *testing.T) {
	for text, want := range map[string]time.Duration{"7d": 168 * time.Hour, "1.5d": 36 * time.Hour, "90m": 90 * time.Minute, "d": 0, "1h2d": 0, "7": 0, "999999d": 0} {
		var got age
		k.Equal(t, text+" is rejected", got.UnmarshalText([]byte(text)) != nil, want == 0)
		k.Equal(t, text, time.Duration(got), want)
	}
}
