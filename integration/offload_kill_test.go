//go:build integration

package integration

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"testing"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// offloadStep is a moment in the delivery of a batch that has a small record, a large one and a small one.
type offloadStep struct {
	name string
	// objects and records are how many the store and the topic have by then.
	objects, records int64
	// inUpload is true if only a part of the object has been sent.
	inUpload bool
}

var offloadSteps = []offloadStep{
	{name: "during the upload", inUpload: true},
	{name: "before the store's response", objects: 1},
	{name: "before the stub is sent", objects: 1, records: 1},
	{name: "before the response to the stub", objects: 1, records: 2},
	{name: "before the response to the last piece", objects: 1, records: 3},
}

func TestLargeRecordIsStoredOnceWhenTheProxyIsKilledAtAnyStep(t *testing.T) {
	t.Parallel()
	// Both linger until their input ends, so that the three records are one batch.
	for _, client := range []matrixClient{
		{name: "Java", command: javaClient("4.4.0", nil, nil).command, settings: []string{"batch.size=4000000", "max.request.size=4000000", "linger.ms=60000"}},
		{name: "librdkafka", command: withJob(librdkafka), settings: []string{"batch.size=4000000", "message.max.bytes=4000000", "linger.ms=60000", "enable.idempotence=true"}},
	} {
		for _, step := range offloadSteps {
			t.Run(client.name+"/"+step.name, func(t *testing.T) {
				t.Parallel()
				step.killAt(t, newKafka(t), client)
			})
		}
	}
}

func (step offloadStep) killAt(t *testing.T, c cluster, client matrixClient) {
	gate := k.NewGate(t)
	var uploads, objects atomic.Int64
	env := beforeS3(t, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Method != http.MethodPut {
			server.ServeHTTP(w, r)
			return
		}
		held := uploads.Add(1) == 1 && step.records == 0
		if held {
			w = httptest.NewRecorder()
		}
		if held && step.inUpload {
			r.Body = io.NopCloser(io.LimitReader(r.Body, r.ContentLength/2))
		} else {
			objects.Add(1)
		}
		if server.ServeHTTP(w, r); held {
			gate.Hold()
			hangUp()
		}
	})
	brokers := c.tapAt(int(step.records), func() k.Verdict {
		gate.Hold()
		return k.Cut
	})
	p := proxyProcessWith(t, env, realkafka.FreeAddress(brokerPorts), brokers, "--offload", storeOf(t, "S3"))
	topic, values := c.topic(), [][]byte{line(0, 1000), line(1, 3_000_000), line(2, 1000)}
	producer := client.producer(t, p.Address, topic, "none").send(values...)
	k.Must(t, producer.in.Close())

	select {
	case <-gate.Reached:
	case <-producer.exited:
		t.Fatal("the producer ended before the step")
	}
	k.Must(t, p.Restart(os.Kill))
	k.Equal(t, "objects at the kill", objects.Load(), step.objects)
	k.Equal(t, "records at the kill", c.end(topic, 0), step.records)
	gate.Open()

	producer.wantAcknowledged(len(values))
	c.wantStubs(topic, values)
	k.SameValues(t, valuesOf(c.readAt(p.Address, topic, 0)), values)
}
