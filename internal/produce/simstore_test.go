package produce_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// This file holds the offload store of the simulation. Every replica shares it, and it outlives them.

const (
	storeSlow       fault = "the offload store is slow" // perhaps for longer than a delivery may take
	storeDown       fault = "the offload store is down"
	storeFailsAfter fault = "the offload store fails after it has written"
	killedUploading fault = "the proxy is killed at the next upload's end, written or not"

	storeURI = "file:///s/"
)

var storeFaults = []fault{storeSlow, storeDown, storeFailsAfter}

type simObjects struct {
	objects map[string]simObject // by URI
	// topicLife counts how often the topics were created anew.
	topicLife            byte
	slowUntil, downUntil time.Time
	next                 fault
	offloaded            int
}

type simObject struct {
	value []byte
	// acknowledged is true if the proxy was told that it is durable. TopicLife is as it was then.
	acknowledged bool
	topicLife    byte
}

type simUpload struct {
	*produce.Upload
	valueAtStart []byte
}

// withOffload makes records and limits large enough for a stub to fit, and adds the store's faults to those that a client
// may notice.
func withOffload(w *world) {
	w.offloads, w.offload.objects = true, map[string]simObject{}
	if w.client.alwaysOversized { // compressed, such a batch could fit
		w.client.noiseMask = 0xff
	}
	if w.maxRequestSize > 0 {
		w.maxRequestSize += 400
	}
	if w.guarantee != noRetry {
		w.faults = slices.Concat(w.faults, storeFaults, storeFaults)
	}
	if slices.Contains(w.faults, proxyKilled) {
		w.faults = append(w.faults, killedUploading, killedUploading)
	}
}

func (w *world) injectInStore(f fault) {
	switch f {
	case storeSlow:
		w.offload.slowUntil = w.clock.Add([]time.Duration{50 * time.Millisecond, 2 * time.Second, 40 * time.Second}[w.IntN(3)])
	case storeDown:
		w.offload.downUntil = w.clock.Add(time.Duration(1+w.IntN(3000)) * time.Millisecond)
	default:
		w.offload.next = f
	}
}

func (c *simConn) beginUploads() {
	for _, u := range c.pipeline.Uploads() {
		_, used := c.offload.objects[u.Stub.URI()]
		c.require(!used, "an object's name is used twice")
		c.require(c.authorized && (c.probed || slices.Contains(c.hasWritten[:], true)), "a value is stored before the broker has shown that the connection may write")
		c.require(!c.gone || u.Acks0, "an upload begins after its client has gone")
		c.uploads = append(c.uploads, simUpload{u, slices.Clone(u.Value)})
	}
}

// endUpload ends any one of the connection's uploads.
func (c *simConn) endUpload() {
	store, at := &c.offload, c.IntN(len(c.uploads))
	u, f := c.uploads[at], store.next
	if store.next = ""; f == killedUploading && c.killsLeft > 0 {
		c.killsLeft--
		c.kill(slices.Index(c.replicas, c.simProxy))
		return
	}
	c.uploads = slices.Delete(c.uploads, at, at+1)
	switch {
	case c.gone && !u.Acks0 && c.IntN(2) == 0:
		c.uploaded(u, c.IntN(2) == 0, context.Canceled)
	case c.clock.Before(store.downUntil):
		c.uploaded(u, false, errors.New("the store is down"))
	case f == storeFailsAfter:
		c.uploaded(u, true, errors.New("the store has not responded"))
	default:
		c.uploaded(u, true, nil)
	}
}

func (c *simConn) uploaded(u simUpload, written bool, err error) {
	c.note(func() string {
		return fmt.Sprintf("        store: %s, %x: written %t, %v", c, u.Value[:3], written, err)
	})
	c.require(bytes.Equal(u.Value, u.valueAtStart), "a value changed while it was uploaded")
	if u.Stub.SHA256 = sha256.Sum256(u.Value); written {
		c.offload.objects[u.Stub.URI()] = simObject{u.valueAtStart, err == nil, c.offload.topicLife}
	}
	c.pipeline.Uploaded(u.Upload, err)
}

func (c *simConn) cancelUploads() {
	for _, u := range c.uploads {
		c.uploaded(u, c.IntN(2) == 0, context.Canceled)
	}
	c.uploads = nil
}

func isStub(r k.Record) bool { return len(r.Headers) > 0 }

// resolve gives the stubs among a partition's records their values, as a consumer would get them.
func (w *world) resolve(at int, records []k.Record) {
	for i, r := range records {
		if !isStub(r) {
			continue
		}
		object, found := w.offload.objects[string(r.Value)]
		w.require(found && object.acknowledged, "a stub is sent before its object is durable")
		w.require(len(records) == 1, "a stub shares its batch")
		w.require(bytes.Contains(r.Headers[0].Value, fmt.Appendf(nil, "size=%d sha256=%x", len(object.value), sha256.Sum256(object.value))), "a stub does not describe its object")
		named, _ := stub.ParseObject(string(r.Value[len(storeURI):]))
		topic := stub.Topic{ClusterID: kafka.ClusterID, ID: topicID(partitions[at].topic)}
		for life := object.topicLife; w.client.version < 13 && life <= w.offload.topicLife && (life == object.topicLife || !topic.Owns(named)); life++ {
			topic.ID[15] = life // the model's clients keep the first id for ever
		}
		w.require(topic.Owns(named), "a stub names an object of another topic, or of one that was deleted before the upload ended")
		records[i] = k.Record{Value: object.value, Timestamp: r.Timestamp}
	}
}

func isProbe(req *kmsg.ProduceRequest) bool { return len(req.Topics[0].Partitions[0].Records) == 0 }

func (b *simBroker) probe(c *simConn, req *kmsg.ProduceRequest) kmsg.Response {
	b.require(req.Acks == 1, "a probe does not have acks=1")
	return k.RespondToEach(req, func(kmsg.ProduceRequestTopic, kmsg.ProduceRequestTopicPartition) k.Response {
		if !c.authorized {
			return k.Rejection(kerr.TopicAuthorizationFailed)
		}
		c.probed = true
		return k.Rejection(kerr.InvalidRecord)
	})
}
